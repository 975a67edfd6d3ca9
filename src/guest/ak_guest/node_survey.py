"""Lists a sandbox's node packages, lock file and manifest, and prepares its workspace for npm.

It runs with -I -S, and runs no code of any package.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import shutil
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

    Object = dict[str, Any]

MAX_FILE_CHARS = 32 << 20
MAX_DEPTH = 64
DEPENDENCY_FIELDS = ("dependencies", "devDependencies", "optionalDependencies", "peerDependencies")
LOCK_FILES = ("package-lock.json", "npm-shrinkwrap.json")
RECORD = "node_modules/.package-lock.json"
STAND_IN = "http://gateway.invalid"
CACHE = "node_modules/.ak-cache"
INSTALL_SCRIPTS = ("preinstall", "install", "postinstall")


def read(path: str) -> str:
    try:
        if os.path.isfile(path):
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                return file.read(MAX_FILE_CHARS)
    except OSError:
        pass
    return ""


def read_object(path: str) -> Object:
    try:
        return as_object(json.loads(read(path) or "{}"))
    except (ValueError, RecursionError):
        return {}


def as_object(value: object) -> Object:
    return value if isinstance(value, dict) else {}


def identity(entry: Any, folder: str) -> list[str]:
    """The name and the version in a manifest or a lock file's entry."""
    entry = as_object(entry)
    name, version = str(entry.get("name") or folder), str(entry.get("version", ""))
    if version.startswith("npm:"):
        name, _, version = version[4:].rpartition("@")
    return [name, version]


def folders(parent: str) -> list[os.DirEntry[str]]:
    """Links are left out: they lead to the workspace's own code, or to a store that is listed anyway."""
    try:
        return [entry for entry in os.scandir(parent) if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []


def has_build(folder: str, manifest: Object) -> bool:
    is_gyp = os.path.isfile(os.path.join(folder, "binding.gyp")) and manifest.get("gypfile") is not False
    return is_gyp or any(map(as_object(manifest.get("scripts")).get, INSTALL_SCRIPTS))


def is_certain(path: str, recorded: Object) -> bool:
    """Whether npm chose the release at `path`, and not a package above it by a bundle or a shrinkwrap."""
    above = [path[: found.start()] for found in re.finditer("/node_modules/", path)]
    return (
        path in recorded
        and not as_object(recorded[path]).get("inBundle")
        and not any(as_object(recorded.get(folder)).get("hasShrinkwrap") for folder in above)
    )


def packages(project: str, recorded: Object, depth: int = 0) -> Iterator[Object]:
    for entry in folders(os.path.join(project, "node_modules")) if depth < MAX_DEPTH else ():
        if entry.name == ".pnpm":
            for stored in folders(entry.path):
                yield from packages(stored.path, recorded, depth + 1)
        elif not entry.name.startswith("."):
            for package in folders(entry.path) if entry.name.startswith("@") else [entry]:
                manifest, folder = (
                    os.path.join(package.path, "package.json"),
                    package.path.rpartition("node_modules/")[2],
                )
                if os.path.isfile(manifest):
                    fields, status = read_object(manifest), os.stat(manifest)
                    name, version = identity(fields, folder)
                    path = os.path.relpath(package.path)
                    record = recorded.get(path)
                    yield {
                        "name": name,
                        "version": version,
                        "stamp": f"{status.st_ino}:{status.st_ctime_ns}",
                        "has_build": has_build(package.path, fields),
                        "recorded_as": identity(record, folder) if record else None,
                        "recorded_at": os.path.abspath(path) if is_certain(path, recorded) else None,
                    }
                yield from packages(package.path, recorded, depth + 1)


def locked(lock: Object, depth: int = 0) -> Iterator[list[str]]:
    for path, entry in as_object(lock.get("packages")).items():
        if "node_modules/" in path:
            yield identity(entry, path.rpartition("node_modules/")[2])
    if "packages" not in lock and depth < MAX_DEPTH:
        for name, entry in as_object(lock.get("dependencies")).items():
            yield identity(entry, name)
            yield from locked(as_object(entry), depth + 1)


def pnpm_locked(project: str) -> Iterable[tuple[str, str]]:
    found = re.findall(
        r"(?m)^  ['/]?(@?[^@\s']+)@(\d[\w.+-]*)", read(os.path.join(project, "pnpm-lock.yaml"))
    )
    return dict.fromkeys(found)


def tarball_path(name: str, version: str) -> str:
    return f"/{name}/-/{name.rpartition('/')[2]}-{version}.tgz"


def wanted_by(entries: Object) -> Iterator[tuple[str, object]]:
    """Each name and spec that a lock file's entries depend on."""
    for entry in entries.values():
        for field in DEPENDENCY_FIELDS:
            yield from as_object(as_object(entry).get(field)).items()


def addresses(lock: Object) -> Iterator[tuple[str, str]]:
    """The usual path for each path in a lock file, since a registry lays out its tarballs as it likes."""
    entries = as_object(lock.get("packages"))
    # The registry's package of the same name must not stand in for one that is wanted by its URL.
    by_url = {name for name, wanted in wanted_by(entries) if "://" in str(wanted)}
    for path, entry in entries.items():
        folder = path.rpartition("node_modules/")[2]
        found = re.match(r"https?://[^/]+(/[^?#]*)", str(as_object(entry).get("resolved")))
        if found and folder not in by_url and found[1] != (usual := tarball_path(*identity(entry, folder))):
            yield found[1], usual


def pnpm_store() -> str:
    """A store that is emptied for each install, unless pnpm would refuse it for not being the project's own."""
    current = re.search(r"storeDir\W+(/[^\"'\n]*)", read("node_modules/.modules.yaml"))
    cache = os.path.abspath(CACHE)
    return f"{cache}/store" if not current or current[1].startswith(cache) else ""


def node_prefix() -> str:
    node = shutil.which("node")
    return os.path.dirname(os.path.dirname(os.path.realpath(node))) if node else "/usr/local"


def linked(modules: str) -> Iterator[str]:
    return filter(os.path.islink, [*glob.glob(f"{modules}/*"), *glob.glob(f"{modules}/@*/*")])


def project_folders(installer: list[str], own: Iterable[str]) -> list[str]:
    """The workspace, the places that the installer is told, the npm workspaces of each, and the project's `own`."""
    named = [token.rpartition("=")[2] for token in installer[1:]]
    projects = [".", *filter(os.path.isdir, named)]
    if {"-g", "--global", "--location=global"} & set(installer):
        configured = [value for name, value in os.environ.items() if name.lower() == "npm_config_prefix"]
        prefixes = [*projects[1:], *configured, node_prefix()]
        projects += [os.path.join(prefix, "lib") for prefix in prefixes]
    for project in projects[:]:
        patterns = read_object(os.path.join(project, "package.json")).get("workspaces")
        patterns = as_object(patterns).get("packages", patterns)
        for pattern in patterns if isinstance(patterns, list) else ():
            found = glob.glob(os.path.join(project, str(pattern)), recursive=True)
            projects += [folder for folder in found if "node_modules" not in folder.split("/")]
    # npm also installs the dependencies of a folder that the project links to.
    links = (os.path.relpath(os.path.realpath(path)) for path in linked("node_modules"))
    projects += [folder for folder in links if "node_modules" not in folder.split("/")]
    return list(dict.fromkeys(map(os.path.normpath, [*projects, *own])))


def registry_scopes() -> list[str]:
    """The scopes to which a file gives a registry of their own, which would outrank the gateway."""
    named = [
        value
        for name, value in os.environ.items()
        if re.fullmatch(r"(?i)npm_config_(user|global)config", name)
    ]
    prefix = node_prefix()
    files = [
        ".npmrc",
        "etc/npmrc",
        os.path.expanduser("~/.npmrc"),
        "/etc/npmrc",
        f"{prefix}/etc/npmrc",
        f"{prefix}/lib/node_modules/npm/npmrc",
        *named,
    ]
    scopes = {scope for path in files for scope in re.findall(r"(?m)^\W*?(@[\w.-]+):registry", read(path))}
    scopes.update(re.findall(r"""(?m)^\s+["'](@[\w.-]+)["']\s*:""", read("pnpm-workspace.yaml")))
    return sorted(scopes)[:100]


def registry_variables(scopes: list[str]) -> list[str]:
    inherited = [name for name in os.environ if re.fullmatch(r"(?i)npm_config_@[\w.-]+:registry", name)]
    return inherited + [f"{tool}_config_{scope}:registry" for scope in scopes for tool in ("npm", "pnpm")]


@contextlib.contextmanager
def keeping_times(*paths: str) -> Iterator[None]:
    """npm trusts its record of node_modules only while nothing there is newer than the record."""
    before = {path: os.stat(path) for path in paths if os.path.exists(path)}
    yield
    for path, status in before.items():
        with contextlib.suppress(OSError):
            os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def hold_tags(path: str, is_before: bool) -> None:
    """Gives an address to what a lock file has from a registry, for the length of the install.

    Without one, npm resolves again whatever is wanted by a tag, also by a package that is yet to come.
    It writes none itself, since the gateway's port changes.
    """
    with open(path, encoding="utf-8", newline="") as file:
        old = file.read(MAX_FILE_CHARS)
        if file.read(1):
            return
    new = re.sub(f'"resolved": "{STAND_IN}/[^"]*",', "", old)
    entries = as_object(json.loads(new.lstrip("\ufeff"))["packages"]) if is_before else {}
    tagged = {
        name for name, wanted in wanted_by(entries) if re.fullmatch(r"(npm:.+@)?[A-Za-z][\w.-]*", str(wanted))
    }

    def with_address(found: re.Match[str]) -> str:
        entry, folder = as_object(entries.get(found[1])), found[1].rpartition("node_modules/")[2]
        name, version = identity(entry, folder)
        address = STAND_IN + tarball_path(name, version)
        is_held = (folder in tagged or "integrity" in entry) and version and "resolved" not in entry
        return found[0] + (f'"resolved": {json.dumps(address)},' if is_held else "")

    new = re.sub(r'"([^"\n]+)":\s*\{', with_address, new)
    if new != old:
        with open(f"{path}.ak", "w", encoding="utf-8", newline="") as file:
            file.write(new)
        shutil.copymode(path, file.name)
        os.replace(file.name, path)


def platform() -> dict[str, str]:
    machine = os.uname().machine
    return {
        "cpu": {"x86_64": "x64", "aarch64": "arm64"}.get(machine, machine),
        "libc": "musl" if glob.glob("/lib/ld-musl-*") else "glibc",
        "project": os.getcwd(),
        "cache": os.path.abspath(CACHE),
        "store": pnpm_store(),
    }


def prepare(projects: list[str], is_before: bool) -> None:
    """Sets the workspace up for an install, or puts it back after one."""
    with keeping_times("node_modules", RECORD):
        shutil.rmtree(CACHE, ignore_errors=True)
        if is_before:
            # This also makes node_modules, without which npm looks for a project further up.
            with contextlib.suppress(OSError):
                os.makedirs(CACHE)
        for path in [RECORD, *(os.path.join(project, name) for project in projects for name in LOCK_FILES)]:
            if os.path.isfile(path) and not os.path.islink(path):
                # A lock file that cannot be read is npm's to report.
                with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
                    hold_tags(path, is_before)


def main() -> None:
    request = json.load(sys.stdin)
    own = list(map(os.path.abspath, request["own_folders"]))
    os.chdir(request["folder"] or ".")
    for folder in request["discard"]:
        shutil.rmtree(folder, ignore_errors=True)
    projects = project_folders(request["installer"], map(os.path.relpath, own))
    recorded = as_object(read_object(RECORD).get("packages"))
    installed = [package for project in projects for package in packages(project, recorded)]
    survey: dict[str, Any] = {"installed": installed}
    if request["is_before"]:
        manifests = [read_object(os.path.join(project, "package.json")) for project in projects]
        locks = [read_object(os.path.join(project, name)) for project in projects for name in LOCK_FILES]
        survey["platform"] = platform()
        scripts = {name for manifest in manifests for name in as_object(manifest.get("scripts"))}
        survey["own_scripts"] = [name for name in (*INSTALL_SCRIPTS, "prepare") if name in scripts]
        survey["scopes"] = registry_scopes()
        survey["registry_variables"] = registry_variables(survey["scopes"])
        survey["locked"] = [release for lock in locks for release in locked(lock)]
        survey["locked"] += [release for project in projects for release in pnpm_locked(project)]
        survey["addresses"] = {path: usual for lock in locks for path, usual in addresses(lock)}
        survey["manifest"] = [
            f"{name}@{wanted}"
            for manifest in manifests
            for field in DEPENDENCY_FIELDS
            for name, wanted in as_object(manifest.get(field)).items()
        ]
    if not request["only_looks"]:
        prepare(projects, request["is_before"])
    sys.stdout.write(json.dumps(survey))
