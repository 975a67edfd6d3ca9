"""One conversation: the calls that its user makes, and what each answer must be."""

import json
import re
from collections import Counter
from pathlib import Path

from agentkernel.core.base import Session
from agentkernel.sandbox import ExecutionManager

from terms import REMOVED, REVOKED, secret_of

LIST_PACKAGES = """
find ~ . -path '*/node_modules/lab-*/index.js' -exec grep -H . {} +
find ~ . -name 'lab_*.dist-info'; ls /tmp/.ak-conda-1/env/conda-meta 2>/dev/null; true
"""
PACKAGE_LINES = {
    "python": r"/(lab_\w+)-([\d.]+)\.dist-info$",
    "node": r"/(lab-\w+)/index.js:.*'(.*)'$",
    "conda": r"^(lab-\w+)-([\d.]+)-0\.json$",
}
ASK_SITE = """
import os, urllib.request
request = urllib.request.Request(os.environ['SITE'], headers={'Authorization': 'Bearer ' + os.environ['KEY']})
print(urllib.request.urlopen(request).read().decode(), os.environ['KEY'])
"""


class Failure(Exception):
    """Its arguments are a key of `FAILURES`, and what was seen."""


class Failed(Exception):
    """A program or an installer did not succeed, which a fault may explain."""


def require(holds, failure, seen):
    if not holds:
        raise Failure(failure, seen)


def recorded(sandbox_id):
    for path in Path("state/records-1").glob("*.json"):
        try:
            record = json.loads(path.read_text())
        except FileNotFoundError:
            continue
        if record["id"] == sandbox_id:
            return record["packages"]
    raise Failure("misrecorded", f"{sandbox_id} has no record")


class Visit:
    """Each command adds a line of its own to the file `ledger`, which then shows what ran, how often and for whom."""

    def __init__(self, chance, name, profile, stored=None, lines=(), packages=(), sandboxes=()):
        self.chance, self.name, self.profile = chance, name, profile
        self.lines, self.packages, self.sandboxes = list(lines), set(map(tuple, packages)), set(sandboxes)
        self.manager, self.session = ExecutionManager.get(), Session(name)
        # Whether an error or a notice of its loss has come since the ledger was last whole. One may have gone to a killed process.
        self.was_told, self.notices = stored is not None, []
        Session.current_session.set(self.session)
        if stored:
            self.session.get_non_volatile_cache().set("sandbox", stored)

    def arguments(self):
        """What a later process needs to go on with it."""
        stored = self.session.get_non_volatile_cache().get("sandbox")
        return [self.name, self.profile, stored, self.lines, list(self.packages), list(self.sandboxes)]

    def sandbox_id(self):
        return next((session.sandbox_id for session in self.manager.list_sessions()), None)

    def was_removed(self):
        self.sandboxes.add(self.sandbox_id())
        return not self.sandboxes.isdisjoint(Path(REMOVED).read_text().split())

    def new_line(self):
        return f"{self.name}:{self.chance.getrandbits(64):x}"

    def succeeded(self, result):
        if result.notice:
            self.was_told |= (
                "recreated empty" in result.notice or "files and packages are gone" in result.notice
            )
            self.notices = [*self.notices[-3:], result.notice]
        if result.exit_code:
            raise Failed(f"exit code {result.exit_code}: {result.stderr[-400:]} {result.notice}")
        return result.stdout

    async def run(self, **program):
        return self.succeeded(await self.manager.execute(profile=self.profile, **program))

    async def command(self, tail=""):
        line = self.new_line()
        # Only built-ins, so that the time goes to the product.
        said = await self.run(
            command=f"echo {line} >> ledger; read first < ledger; echo ${{first%:*}} {line}; {tail}"
        )
        require(said == f"{self.name} {line}\n", "wrong", said)
        self.lines.append(line)

    async def endless(self):
        await self.command("sleep 999")

    async def code(self):
        line = self.new_line()
        said = await self.run(
            code=f"with open('ledger', 'a') as file: print({line!r}, file=file)\nprint({line!r})"
        )
        require(said == f"{line}\n", "wrong", said)
        self.lines.append(line)

    async def job(self):
        line, output = self.new_line(), ""
        command = f"echo {line} >> ledger; sleep 0.2; echo {line}"
        task = await self.manager.execute(command=command, background=True, profile=self.profile)
        while True:
            found = await self.manager.check_task(task.task_id, wait=10)
            output += found.output or ""
            if found.status != "pending":
                break
        if found.status != "succeeded":
            raise Failed(f"the job: {found}")
        require(output == f"{line}\n", "wrong", output)
        self.lines.append(line)

    async def transfer(self):
        content = self.chance.randbytes(self.chance.randrange(100_000))
        await self.manager.upload("file", content, profile=self.profile)
        require(await self.manager.download("file", profile=self.profile) == content, "wrong", "another file")

    async def secret(self):
        owner, echoed, held = (await self.run(code=ASK_SITE)).split()
        require(owner == self.profile and echoed == held != secret_of(owner), "leaked", f"{owner} {echoed}")

    async def install(self):
        ecosystem = self.chance.choices(["python", "node", "conda"], [3, 1, 1])[0]
        name = self.chance.choice(["lab-one", "lab-two", *["lab-built"] * (ecosystem == "python")])
        self.succeeded(await self.manager.install_packages([name], ecosystem=ecosystem, profile=self.profile))
        self.packages.add((ecosystem, name))

    async def install_revocable(self):
        """Whether it is refused depends on the moment. `check_packages` sees that it does not stay."""
        self.succeeded(await self.manager.install_packages([REVOKED], profile=self.profile))

    async def install_project(self):
        ecosystem, file, text = self.chance.choice(
            [
                ("python", "requirements.txt", "lab-project\n"),
                ("node", "package.json", '{"dependencies": {"lab-project": "^1"}}'),
            ]
        )
        await self.manager.upload(f"{ecosystem}/{file}", text.encode(), profile=self.profile)
        self.succeeded(await self.manager.install_project(ecosystem, profile=self.profile))
        self.packages.add((ecosystem, "lab-project"))

    async def install_by_command(self):
        await self.run(command="pip install --quiet lab-typed")
        self.packages.add(("python", "lab-typed"))

    async def check_ledger(self):
        counts = Counter((await self.run(command="touch ledger; cat ledger")).split())
        require(all(line.startswith(f"{self.name}:") for line in counts), "wrong", "another user's line")
        require(max(counts.values(), default=1) == 1, "twice", str(counts.most_common(1)))
        missing = set(self.lines) - counts.keys()
        self.lines, was_told, self.was_told = list(counts), self.was_told, False
        require(not missing or (was_told and self.was_removed()), "lost", f"{len(missing)} lines")

    async def check_packages(self):
        mark = Path(REVOKED)
        revocation = mark.read_text() if mark.exists() else None
        listing = await self.run(command=LIST_PACKAGES)
        was_revoked = mark.exists() and mark.read_text() == revocation
        there = {
            (ecosystem, name.replace("_", "-"), version)
            for ecosystem, pattern in PACKAGE_LINES.items()
            for name, version in re.findall(pattern, listing, re.MULTILINE)
        }
        for _, name, version in there:
            require(version == "1.0.0" and not (was_revoked and name == REVOKED), "forbidden", listing)
        record = [one for one in recorded(self.sandbox_id()) if one["name"].startswith("lab-")]
        claimed, certain = (
            {(one["ecosystem"], one["name"], one["version"]) for one in lines}
            # A record says of these only that they were served.
            for lines in (record, [one for one in record if not one.get("by_command")])
        )
        require(
            certain <= there <= claimed, "misrecorded", f"it has {sorted(there)}, and not {sorted(claimed)}"
        )
        missing = self.packages - {package[:2] for package in there}
        self.packages -= missing
        require(not missing or self.was_removed(), "lost", str(missing))

    async def destroy(self):
        await self.manager.destroy_session(f"default:{self.profile}")
