"""Lists a sandbox's node packages, lock file and manifest, and prepares its workspace for npm.

It runs with -I -S on Python 3.8 or later, and runs no code of any package.
"""

import glob
import json
import os
import re
import shutil
import sys

MAX_FILE_CHARS = 32 << 20
MAX_DEPTH = 64
DEPENDENCY_FIELDS = ("dependencies", "devDependencies", "optionalDependencies", "peerDependencies")
CACHE = os.path.abspath("node_modules/.ak-cache")


def read(path):
    try:
        if os.path.isfile(path):
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                return file.read(MAX_FILE_CHARS)
    except OSError:
        pass
    return ""


def read_object(path):
    try:
        return as_object(json.loads(read(path) or "{}"))
    except (ValueError, RecursionError):
        return {}


def as_object(value):
    return value if isinstance(value, dict) else {}


def identity(entry, folder):
    """The name and the version in a manifest or a lock file's entry."""
    entry = as_object(entry)
    name, version = str(entry.get("name") or folder), str(entry.get("version", ""))
    if version.startswith("npm:"):
        name, _, version = version[4:].rpartition("@")
    return [name, version]


def folders(parent):
    """Links are left out: they lead to the workspace's own code, or to a store that is listed anyway."""
    try:
        return [entry for entry in os.scandir(parent) if entry.is_dir(follow_symlinks=False)]
    except OSError:
        return []


def packages(project, recorded, depth=0):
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
                    (name, version), status = identity(read_object(manifest), folder), os.stat(manifest)
                    record = recorded.get(os.path.normpath(package.path))
                    yield {
                        "name": name,
                        "version": version,
                        "stamp": f"{status.st_ino}:{status.st_ctime_ns}",
                        "recorded_as": identity(record, folder) if record else None,
                    }
                yield from packages(package.path, recorded, depth + 1)


def locked(lock, depth=0):
    for path, entry in as_object(lock.get("packages")).items():
        if "node_modules/" in path:
            yield identity(entry, path.rpartition("node_modules/")[2])
    if "packages" not in lock and depth < MAX_DEPTH:
        for name, entry in as_object(lock.get("dependencies")).items():
            yield identity(entry, name)
            yield from locked(as_object(entry), depth + 1)


def node_prefix():
    node = shutil.which("node")
    return os.path.dirname(os.path.dirname(os.path.realpath(node))) if node else "/usr/local"


def project_folders(installer):
    """The workspace, the places that the installer is told, and the npm workspaces of each."""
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
            projects += glob.glob(os.path.join(project, str(pattern)))
    return list(dict.fromkeys(map(os.path.normpath, projects)))


def registry_variables():
    """A variable for each scope that has a registry of its own, which would outrank the gateway."""
    named = [
        value
        for name, value in os.environ.items()
        if re.fullmatch(r"(?i)npm_config_(user|global)config", name)
    ]
    prefix = node_prefix()
    files = [
        ".npmrc",
        os.path.expanduser("~/.npmrc"),
        "/etc/npmrc",
        f"{prefix}/etc/npmrc",
        f"{prefix}/lib/node_modules/npm/npmrc",
        *named,
    ]
    scopes = {scope for path in files for scope in re.findall(r"(?m)^\W*?(@[\w.-]+):registry", read(path))}
    inherited = [name for name in os.environ if re.fullmatch(r"(?i)npm_config_@[\w.-]+:registry", name)]
    return [
        *inherited,
        *(f"{tool}_config_{scope}:registry" for scope in sorted(scopes)[:100] for tool in ("npm", "pnpm")),
    ]


def platform():
    machine = os.uname().machine
    return {
        "cpu": {"x86_64": "x64", "aarch64": "arm64"}.get(machine, machine),
        "libc": "musl" if glob.glob("/lib/ld-musl-*") else "glibc",
        "cache": CACHE,
    }


def main():
    request = json.load(sys.stdin)
    shutil.rmtree(CACHE, ignore_errors=True)
    projects = project_folders(request["installer"])
    recorded = as_object(read_object("node_modules/.package-lock.json").get("packages"))
    survey = {"installed": [package for project in projects for package in packages(project, recorded)]}
    if request["is_before"]:
        # npm installs into the nearest folder that has one of these, which could be the image's root.
        if not os.path.lexists("node_modules"):
            os.mkdir("node_modules")
        manifests = [read_object(os.path.join(project, "package.json")) for project in projects]
        locks = [
            read_object(os.path.join(project, name))
            for project in projects
            for name in ("package-lock.json", "npm-shrinkwrap.json")
        ]
        survey["platform"] = platform()
        survey["registry_variables"] = registry_variables()
        survey["locked"] = [release for lock in locks for release in locked(lock)]
        survey["manifest"] = [
            f"{name}@{wanted}"
            for manifest in manifests
            for field in DEPENDENCY_FIELDS
            for name, wanted in as_object(manifest.get(field)).items()
        ]
    sys.stdout.write(json.dumps(survey))


main()
