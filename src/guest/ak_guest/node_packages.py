"""Lists the packages that npm, pnpm or Yarn has installed in a project."""

from __future__ import annotations

import json
import os
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

    Object = dict[str, Any]

MAX_FILE_CHARS = 32 << 20
MAX_DEPTH = 64
RECORD = "node_modules/.package-lock.json"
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


class Placements:
    """Which folders have a release that the installer chose, and not one that a package has put there or named so."""

    def __init__(self) -> None:
        self.of_npm = as_object(read_object(RECORD).get("packages"))
        self.of_yarn = read("node_modules/.yarn-integrity")
        self.aliased = set(re.findall(r'"([^\s"]+?)@npm:', self.of_yarn))
        entries = re.findall(
            r'(?m)^"(.+?)@(?:.*#)?npm:([^":]+).*\n  locations:\n((?:    - .*\n)*)',
            read("node_modules/.yarn-state.yml"),
        )
        self.of_later_yarn = {
            path: [name, version] for name, version, paths in entries for path in re.findall('"(.*)"', paths)
        }

    def identity(self, path: str, folder: str, version: str) -> tuple[list[str] | None, bool]:
        """What the installer's record says is at `path`, and whether that is certain."""
        if stored := re.fullmatch(
            r"(?:.*/)?node_modules/\.pnpm/(@?[^@/]+)@([^_(/]+)[^/]*/node_modules/(.*)", path
        ):
            name = stored[1].replace("+", "/")
            return ([name, stored[2]], True) if name == stored[3] else (None, False)
        if path in self.of_later_yarn:
            return self.of_later_yarn[path], True
        if self.of_yarn and path not in self.of_npm:
            is_certain = path.count("node_modules/") == 1 and folder not in self.aliased
            return ([folder, version] if is_certain else None), is_certain
        if path not in self.of_npm:
            return None, False
        above = [path[: found.start()] for found in re.finditer("/node_modules/", path)]
        has_shrinkwrap = any(as_object(self.of_npm.get(folder)).get("hasShrinkwrap") for folder in above)
        return identity(self.of_npm[path], folder), not (
            has_shrinkwrap or as_object(self.of_npm[path]).get("inBundle")
        )


def stamp(path: str) -> str:
    status = os.stat(path)
    return f"{status.st_ino}:{status.st_mtime_ns}"


def in_node_modules(project: str, placements: Placements, depth: int = 0) -> Iterator[Object]:
    for entry in folders(os.path.join(project, "node_modules")) if depth < MAX_DEPTH else ():
        if entry.name in (".pnpm", ".store"):
            for stored in folders(entry.path):
                yield from in_node_modules(stored.path, placements, depth + 1)
        elif not entry.name.startswith("."):
            for package in folders(entry.path) if entry.name.startswith("@") else [entry]:
                manifest = os.path.join(package.path, "package.json")
                folder = package.path.rpartition("node_modules/")[2]
                if os.path.isfile(manifest):
                    fields = read_object(manifest)
                    name, version = identity(fields, folder)
                    recorded, is_certain = placements.identity(os.path.relpath(package.path), folder, version)
                    yield {
                        "name": name,
                        "version": version,
                        "stamp": stamp(manifest),
                        "has_build": has_build(package.path, fields),
                        "recorded_as": recorded,
                        "recorded_at": os.path.abspath(package.path) if is_certain else None,
                    }
                yield from in_node_modules(package.path, placements, depth + 1)


def in_plug_and_play() -> Iterator[Object]:
    """Yarn's way with no node_modules, in which a map gives each package's archive."""
    table = "".join(map(read, (".pnp.cjs", ".pnp.js", ".pnp.data.json")))
    entry = (
        r"""\["(?:[^"]*#)?npm:([^"#:]+)[^"]*", \{\\?\s*"packageLocation": "([^"]*?)/node_modules/([^"]+)/\""""
    )
    # A patched release has its own version after its patch's name.
    table = re.sub(
        r'\["patch:[^"]*?::version=([^&"]+)[^"]*"', r'["npm:\1"', re.sub(r'\["virtual:\w+#', '["', table)
    )
    for version, place, name in dict.fromkeys(re.findall(entry, table)):
        if os.path.exists(place):
            yield {"name": name, "version": version, "stamp": stamp(place)}


def installed(projects: Iterable[str]) -> list[Object]:
    placements = Placements()
    return [
        *(package for project in projects for package in in_node_modules(project, placements)),
        *in_plug_and_play(),
    ]
