"""Seeded dependency graphs, each with releases that a rule forbids and a sequence of installs."""

import random
from dataclasses import dataclass, field

# Why a release is forbidden.
DENIED_NAME, DENIED_VERSION, YOUNG, SOURCE_ONLY = "denied name", "denied version", "young", "source only"


@dataclass
class Release:
    name: str
    version: str
    fields: dict = field(default_factory=dict)
    mentions: list = field(default_factory=list)
    flaw: str | None = None


@dataclass
class Step:
    """An install of `specs`, after the shell command `before`. `names` are those that either asks for."""

    specs: list
    names: list
    before: str = ""


class Graph:
    """Releases are in ascending order. Most dependencies point down `names`, so most graphs have no cycle."""

    def __init__(self, seed):
        self.random = random.Random(f"{self.ecosystem} {seed}")
        self.names = self.NAMES[: self.random.randint(5, len(self.NAMES))]
        self.versions = {name: self.some_of(self.VERSIONS, 3, 5) for name in self.names}
        has_flaws = self.chance(0.8)
        self.denied = self.random.choice(self.names[3:]) if has_flaws and self.chance(0.4) else None
        self.releases = [self.release(name, v) for name in self.names for v in self.versions[name]]
        if has_flaws:
            self.forbid()
        self.steps = []
        for _ in range(self.random.choice([2, 3, 3, 4])):
            self.steps.append(self.step())

    def chance(self, probability):
        return self.random.random() < probability

    def some_of(self, items, fewest, most):
        chosen = self.random.sample(items, min(len(items), self.random.randint(fewest, most)))
        return [item for item in items if item in chosen]

    def targets(self, name):
        others = [other for other in self.names if other != name]
        targets = self.some_of(
            others if self.chance(0.08) else self.names[self.names.index(name) + 1 :], 1, 2
        )
        # If every release needed the denied name, most installs would only fail.
        return [target for target in targets if target != self.denied or self.chance(0.4)]

    def version_of(self, name):
        """More often the oldest, which is seldom forbidden, so that ranges can mostly be met."""
        return self.versions[name][0] if self.chance(0.4) else self.random.choice(self.versions[name])

    def requested(self):
        """Names near the top, often one that was asked for before."""
        if self.steps and self.chance(0.35):
            return self.random.choice(self.steps).names[:1]
        return self.some_of(self.names[:3] if self.chance(0.8) else self.names, 1, 1 + self.chance(0.3))

    def forbid(self):
        for release in self.releases:
            is_oldest = release.version == self.versions[release.name][0]
            if release.name == self.denied:
                release.flaw = DENIED_NAME
            elif self.chance(0.03 if is_oldest else 0.25):
                release.flaw = self.random.choice(self.FLAWS)

    def tags_of(self, name):
        return {}

    def rules(self):
        """A graph with no flaw has rules too, which must then go unnoticed."""
        names = sorted({r.name for r in self.releases if r.flaw == DENIED_NAME})
        versions = [f"{r.name}{self.PIN}{r.version}" for r in self.releases if r.flaw == DENIED_VERSION]
        return {"deny": {self.ecosystem: ["lab-unused*", *names, *versions]}, "min_release_age": "7d"}

    def flawed_within_reach(self, steps):
        """The names with a forbidden release, among all that `steps` could lead an installer to."""
        reached = [name for step in steps for name in step.names]
        for name in reached:
            reached += {m for r in self.releases if r.name == name for m in r.mentions} - set(reached)
        return {r.name for r in self.releases if r.flaw and r.name in reached}

    def __str__(self):
        lines = [
            f"{r.name} {r.version} {r.fields}" + (f" [{r.flaw}]" if r.flaw else "") for r in self.releases
        ]
        lines += [f"tags of {name}: {tags}" for name in self.names if (tags := self.tags_of(name))]
        lines += [f"rules: {self.rules()}"]
        lines += [f"step {number}: {step}" for number, step in enumerate(self.steps)]
        return "\n".join(lines)


class PythonGraph(Graph):
    ecosystem, PIN = "python", "=="
    NAMES = tuple(f"lab-{letter}" for letter in "abcdefgh")
    VERSIONS = ("1.0", "1.1", "1.2.post1", "2.0rc1", "2.0", "2.1", "3.0.dev3")
    FLAWS = (DENIED_VERSION, YOUNG, SOURCE_ONLY)
    MARKERS = (
        'extra == "x"',
        'extra == "x"',
        'extra == "y"',
        'python_version >= "3"',
        'python_version < "3"',
        'sys_platform == "win32"',
        'python_version >= "3" or extra == "x"',
        'sys_platform != "win32" and extra == "y"',
        '(os_name == "nt" or python_full_version >= "3.8.1") and extra == "x"',
    )

    def spec(self, name, *, extras):
        spelling = name.title().replace("-", "_") if self.chance(0.1) else name
        wanted = self.random.choice(["[x]", "[x]", "[y]", "[x,y]"]) if self.chance(extras) else ""
        if self.chance(0.5):
            return spelling + wanted
        operator = self.random.choice([">=", ">=", "==", "==", "<=", "!=", "~="])
        return f"{spelling}{wanted}{operator}{self.version_of(name)}"

    def release(self, name, version):
        mentions = self.targets(name)
        requires = [
            self.spec(other, extras=0.25)
            + (f"; {self.random.choice(self.MARKERS)}" if self.chance(0.5) else "")
            for other in mentions
        ]
        rare = {"yanked": "broken", "requires-python": "<3", "with_source": True}
        fields = {key: value for key, value in rare.items() if self.chance(0.07)}
        if self.chance(0.5):
            fields["with_metadata"] = True
        return Release(name, version, {"requires": requires} | fields, mentions)

    def step(self):
        names = self.requested()
        return Step([self.spec(name, extras=0.6 if self.steps else 0.2) for name in names], names)


class NodeGraph(Graph):
    ecosystem, PIN = "node", "@"
    NAMES = ("lab-a", "@lab/b", "lab-c", "lab-d", "@lab/e", "lab-f", "lab-g", "lab-h")
    VERSIONS = ("1.0.0", "1.0.1", "1.1.0", "2.0.0-rc.1", "2.0.0", "2.1.0", "3.0.0-beta.2")
    FLAWS = (DENIED_VERSION, YOUNG)

    def selector(self, name):
        if self.chance(0.35):
            return self.random.choice(["*", "*", "latest", "latest", *self.tags_of(name)])
        return self.random.choice(["^", "^", "~", "", ">=", "<="]) + self.version_of(name)

    def tags_of(self, name):
        stable = [version for version in self.versions[name] if "-" not in version]
        early = [version for version in self.versions[name] if "-" in version]
        # One package's `latest` is not its highest release.
        latest = (stable or early)[0 if name == "lab-d" else -1]
        return {"latest": latest} | ({"next": early[-1]} if early else {})

    def release(self, name, version):
        mentions, fields = self.targets(name), {}
        for other in mentions:
            kind = self.random.choice(
                ["plain"] * 4 + ["optional", "optional", "peer", "optional peer", "alias", "dev"]
            )
            key, selector = other, self.selector(other)
            if kind == "alias":
                key, selector = f"alias-{other[-1]}", f"npm:{other}@{selector}"
            if kind == "optional peer":
                fields.setdefault("peerDependenciesMeta", {})[other] = {"optional": True}
            group = "dependencies" if kind in ("plain", "alias") else f"{kind.split()[-1]}Dependencies"
            fields.setdefault(group, {})[key] = selector
        if self.chance(0.07):
            fields["deprecated"] = "use another"
        if name == self.names[-1] and self.chance(0.15):
            fields["os"] = ["win32"]
        return Release(name, version, fields, mentions)

    def step(self):
        names, before = self.requested(), ""
        specs = [f"{name}@{self.selector(name)}" if self.chance(0.5) else name for name in names]
        if self.steps:
            before = self.random.choice(
                ["", "", "rm -rf node_modules", "rm -rf node_modules", "rm -f package-lock.json"]
            )
        elif self.chance(0.3):
            other = self.random.choice(self.names)
            before = f"""echo '{{"dependencies": {{"{other}": "{self.selector(other)}"}}}}' > package.json"""
            names = [*names, other]
        return Step(specs, names, before)
