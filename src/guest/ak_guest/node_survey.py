"""Lists a sandbox's node packages, lock file and manifest, and prepares its workspace for an install.

It runs with -I -S, and runs no code of any package.
"""

from __future__ import annotations

import glob
import hashlib
import json
import os
import re
import shutil
import sys

from ak_guest import install_files, journal, node_runtime, node_settings
from ak_guest.node_packages import (
    INSTALL_SCRIPTS,
    MAX_DEPTH,
    as_object,
    identity,
    installed,
    read,
    read_object,
)
from ak_guest.places import OWN, link
from ak_guest.shims import add_tool

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

    Object = dict[str, Any]

DEPENDENCY_FIELDS = ("dependencies", "devDependencies", "optionalDependencies", "peerDependencies")
LOCK_FILES = ("package-lock.json", "npm-shrinkwrap.json")
# What an installer may change in a project's folder.
CHANGED = (
    *LOCK_FILES,
    "node_modules",
    "package.json",
    "pnpm-lock.yaml",
    "yarn.lock",
    ".pnp.cjs",
    ".pnp.loader.mjs",
    ".yarn/install-state.gz",
    ".yarn/unplugged",
)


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
    """The usual path for each other address in a lock file, since a registry lays out its tarballs as it likes."""
    entries = as_object(lock.get("packages"))
    # The registry's package of the same name must not stand in for one that is wanted by its URL.
    by_url = {name for name, wanted in wanted_by(entries) if "://" in str(wanted)}
    for path, entry in entries.items():
        folder = path.rpartition("node_modules/")[2]
        found = re.match(r"https?://[^/]+(/[^?#]*)", str(as_object(entry).get("resolved")))
        if (
            found
            and folder not in by_url
            and not found[1].endswith(usual := tarball_path(*identity(entry, folder)))
        ):
            yield entry["resolved"], usual


def other_addresses() -> Iterator[tuple[str, str]]:
    """The same for the lock files of pnpm and Yarn. An entry that is wanted by its URL has no version in these places."""
    from urllib.parse import unquote, urlsplit

    name, version = r"""((?:@[^/@\s]+/)?[^/@\s'"]+)""", r"(\d[\w.+-]*)"
    of_pnpm = rf"(?m)^  ['/]?{name}@{version}'?:\n    resolution: .*tarball: ([^\s,}}]+)"
    of_yarn = rf"""(?m)^"?{name}@(?!npm:)[^:\n]*:\n  version "{version}"\n  resolved "(.*)\""""
    of_later_yarn = rf"""(?m)^  resolution: "{name}@npm:{version}::__archiveUrl=([^&"]+)"""
    yarn_lock = read("yarn.lock")
    found = [*re.findall(of_pnpm, read("pnpm-lock.yaml")), *re.findall(of_yarn, yarn_lock)]
    found += [(name, version, unquote(url)) for name, version, url in re.findall(of_later_yarn, yarn_lock)]
    for package, release, url in found:
        if not urlsplit(url).path.endswith(usual := tarball_path(package, release)):
            yield url, usual


def linked(modules: str) -> Iterator[str]:
    return filter(os.path.islink, [*glob.glob(f"{modules}/*"), *glob.glob(f"{modules}/@*/*")])


def project_folders(installer: list[str], own: Iterable[str]) -> list[str]:
    """The workspace, the places that the installer is told, the npm workspaces of each, and the project's `own`."""
    named = [token.rpartition("=")[2] for token in installer[1:]]
    projects = [".", *filter(os.path.isdir, named)]
    if {"-g", "--global", "--location=global"} & set(installer):
        configured = [value for name, value in os.environ.items() if name.lower() == "npm_config_prefix"]
        prefixes = [*projects[1:], *configured, node_settings.node_prefix()]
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


def tool_of(request: Object) -> str:
    """Which of the tools that differ in their variables is to run."""
    names = " ".join(
        map(os.path.basename, [request["program"]] if request["program"] else request["installer"])
    )
    if "yarn" in names:
        manager = str(read_object("package.json").get("packageManager"))
        is_later = (
            re.match(r"yarn@(?!1\.)", manager)
            or "\n__metadata:" in read("yarn.lock")
            or "yarnPath:" in read(".yarnrc.yml")
        )
        return (
            "later yarn"
            if is_later or (os.path.isfile(".yarnrc.yml") and not os.path.isfile("yarn.lock"))
            else "yarn"
        )
    return "pnpm" if "pnpm" in names else "npm"


def platform(request: Object) -> dict[str, str]:
    machine = os.uname().machine
    return {
        "cpu": {"x86_64": "x64", "aarch64": "arm64"}.get(machine, machine),
        "libc": "musl" if glob.glob("/lib/ld-musl-*") else "glibc",
        "temporary": install_files.temporary_folder(request),
        "logs": f"{OWN}/npm-logs",
        "tool": tool_of(request),
        "store": node_settings.pnpm_store(),
        "yarn_folder": node_settings.yarn_folder(),
        "node_headers": node_settings.node_headers(),
        "default_index": node_settings.default_registry(),
        "own_registry": node_settings.own_registry(),
    }


def state(request: Object) -> str | None:
    """What npm goes by, if the working directory is one that it has never installed into, as a new sandbox's is."""
    program, *arguments = request["installer"]
    line = r"install( --(?!global|location|prefix|.*workspace|.*config)[a-z-]+(=\w+)?)*"
    is_plain = program == "npm" and re.fullmatch(line, " ".join(arguments))
    is_new = not any(
        os.path.lexists(path) and (not os.path.isdir(path) or os.listdir(path))
        for path in (*CHANGED, ".npmrc")
    )
    # npm takes a folder for a member of any project above it that says so.
    parts = os.getcwd().split("/")
    is_alone = not any(os.path.exists("/".join([*parts[:n], "package.json"])) for n in range(1, len(parts)))
    programs = [os.path.realpath(shutil.which(name) or "/") for name in ("node", "npm")]
    if not (is_plain and is_new and is_alone):
        return None
    umask = os.umask(0)
    os.umask(umask)
    options = sorted(
        entry for entry in os.environ.items() if re.match("(?i)npm_config_|NODE_(ENV|OPTIONS)$", entry[0])
    )
    prefix = node_settings.node_prefix()
    files = [
        os.path.expanduser("~/.npmrc"),
        f"{prefix}/etc/npmrc",
        f"{os.path.dirname(programs[1])}/../package.json",
    ]
    facts = [
        os.getcwd(),
        os.geteuid() == 0,
        umask,
        options,
        [[path, journal.facts(path)] for path in programs],
    ]
    return json.dumps([facts, hashlib.sha256(json.dumps(list(map(read, files))).encode()).hexdigest()])


def before(request: Object, projects: list[str]) -> Object:
    manifests = [read_object(os.path.join(project, "package.json")) for project in projects]
    locks = [read_object(os.path.join(project, name)) for project in projects for name in LOCK_FILES]
    scripts = {name for manifest in manifests for name in as_object(manifest.get("scripts"))}
    scopes = node_settings.scopes_of_image()
    return {
        "platform": platform(request),
        "state": None if request["only_looks"] else state(request),
        "own_scripts": [name for name in (*INSTALL_SCRIPTS, "prepublish", "prepare") if name in scripts],
        "scopes": scopes,
        "registry_variables": node_settings.registry_variables(scopes),
        "locked": [
            *(release for lock in locks for release in locked(lock)),
            *(release for project in projects for release in pnpm_locked(project)),
        ],
        "addresses": dict([*(pair for lock in locks for pair in addresses(lock)), *other_addresses()]),
        "manifest": [
            f"{name}@{wanted}"
            for manifest in manifests
            for field in DEPENDENCY_FIELDS
            for name, wanted in as_object(manifest.get(field)).items()
        ],
    }


def offer(program: str) -> None:
    """Give the tool that was fetched into the working directory its place in `bin`."""
    # From version 12, pnpm's command is a script that only its install script makes into a program.
    launcher = os.path.abspath("node_modules/pnpm/bin/pnpm.mjs")
    if os.path.isfile(launcher):
        os.chmod(launcher, 0o755)
    link(
        launcher if os.path.isfile(launcher) else os.path.abspath(f"node_modules/.bin/{program}"),
        f"bin/{program}",
    )


def mark_own(packages: list[Object], folders: list[str]) -> None:
    """Tell the copies that pnpm and Yarn make of a project's own folders from the registry's packages."""
    own = {
        tuple(identity(read_object(os.path.join(folder, "package.json")), "")): folder for folder in folders
    }
    for package in packages:
        package["folder"] = own.get((package["name"], package["version"]))


def set_up(request: Object, own: list[str]) -> None:
    """Prepare the install's folder, which becomes the working directory."""
    kept = list(map(os.path.realpath, request["kept_files"]))
    os.makedirs(request["folder"] or ".", exist_ok=True)
    os.chdir(request["folder"] or ".")
    if request["has_journal"]:
        projects = project_folders(request["installer"], map(os.path.relpath, own))
        roots = [os.path.realpath(f"{project}/{name}") for project in projects for name in CHANGED]
        journal.begin([*roots, *kept, node_settings.OWN_STORE], writes_into_files=tool_of(request) == "yarn")
    if request["target"]["kind"] != "project":
        # Without it, npm looks for a project further up.
        os.makedirs("node_modules", exist_ok=True)


def main() -> None:
    request = json.loads(sys.stdin.readline())
    workspace, folder = os.getcwd(), request["folder"] or "."
    if not request["only_looks"]:
        (install_files.set_up if request["is_before"] else install_files.put_back)(request)
        # A store would give files without the rules, and node_modules has its own links or copies.
        shutil.rmtree(node_settings.OWN_STORE, ignore_errors=True)
    own = list(map(os.path.abspath, request["own_folders"]))
    usual_path, runtime = os.environ.get("PATH", os.defpath), node_runtime.of_install(request)
    variables = {"PATH": f"{runtime}/bin:{usual_path}"} if runtime else {}
    if request["has_succeeded"] and request["target"]["kind"] == "project":
        node_runtime.keep_for_project(folder, runtime)
    os.environ.update(variables)
    if (request["program"] or "").startswith(f"{OWN}/"):
        # A project's plug-in may call its tool by name.
        variables["PATH"] = f"{os.path.dirname(request['program'])}:{os.environ.get('PATH', os.defpath)}"
    if request["is_before"] and not request["only_looks"]:
        set_up(request, own)
    os.chdir(workspace)
    os.chdir(folder)
    for failed in request["discard"]:
        shutil.rmtree(failed, ignore_errors=True)
    if request["has_succeeded"] and request["target"]["kind"] == "tool":
        offer(request["target"]["program"])
    elif request["has_succeeded"] and request["program"]:
        add_tool(request["program"], ".", node_settings.for_pnpm() if tool_of(request) == "pnpm" else {})
    projects = project_folders(request["installer"], map(os.path.relpath, own))
    packages = installed(projects)
    survey = before(request, projects) if request["is_before"] else {}
    if request["rehearses"]:
        journal.mark_surveyed()
    os.chdir(workspace)
    mark_own(packages, request["own_folders"])
    sys.stdout.write(json.dumps({"installed": packages, "variables": variables, **survey}))
