"""Sends the worker the files and folders of a project that it asks for.

It runs with -I -S, in the workspace.
"""

from __future__ import annotations

import base64
import fnmatch
import itertools
import json
import os
import re
import shutil
import sys

from ak_guest.places import OWN

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

ROOT = os.getcwd()


def fetch(path: str, most: int) -> tuple[str, bytes]:
    """What is at `path`, and the bytes of a file if `most` is not 0."""
    real = os.path.realpath(path)
    if os.path.commonpath([ROOT, real]) != ROOT:
        return "outside", b""
    if not os.path.exists(real):
        return "absent", b""
    if not os.path.isfile(real):
        return "folder" if os.path.isdir(real) else "unreadable", b""
    if not most:
        return "file", b""
    try:
        with open(real, "rb") as file:
            content = file.read(most + 1)
    except OSError:
        return "unreadable", b""
    return ("file", content) if len(content) <= most else ("too_large", b"")


def children(folder: str, part: str) -> list[str]:
    """The folders in `folder` that one part of a pattern matches."""
    try:
        names = [entry.name for entry in os.scandir(folder) if entry.is_dir(follow_symlinks=part != "**")]
    except OSError:
        return []
    shown = (name for name in names if name != "node_modules" and (part[0] == "." or name[0] != "."))
    return sorted(fnmatch.filter(shown, part))


def alternatives(pattern: str) -> Iterator[str]:
    found = re.search(r"\{([^{}]*,[^{}]*)\}", pattern)
    if not found:
        yield pattern
        return
    for one in found[1].split(","):
        yield from alternatives(pattern[: found.start()] + one + pattern[found.end() :])


def matches(folder: str, parts: list[str]) -> Iterator[str]:
    if not parts:
        yield os.path.normpath(folder)
    elif not re.search(r"[*?\[]", parts[0]):
        yield from matches(os.path.join(folder, parts[0]), parts[1:])
    else:
        if parts[0] == "**":
            yield from matches(folder, parts[1:])
        for name in children(folder, parts[0]):
            yield from matches(os.path.join(folder, name), parts if parts[0] == "**" else parts[1:])


def folders(glob: dict[str, str], most: int) -> list[str]:
    patterns = (pattern.split("/") for pattern in alternatives(glob["pattern"]))
    found = (folder for parts in patterns for folder in matches(glob["base"] or ".", parts))
    return list(itertools.islice((one for one in found if os.path.isfile(f"{one}/{glob['manifest']}")), most))


def program(name: str) -> tuple[str, str] | None:
    """The path and the version of the image's own copy of a tool."""
    if not (path := shutil.which(name)):
        return None
    import subprocess

    # Outside any project, so that it does not hand over to the version which that asks for.
    environment = {**os.environ, "COREPACK_ENABLE_NETWORK": "0", "PDM_CHECK_UPDATE": "false"}
    try:
        said = subprocess.check_output(
            [path, "--version"], cwd="/", env=environment, stdin=subprocess.DEVNULL, timeout=60
        )
    except (OSError, subprocess.SubprocessError):
        return None
    version = re.search(rb"\d+\.\d+(\.\d+)?", said)
    return (os.path.abspath(path), version[0].decode()) if version else None


def main() -> None:
    request = json.load(sys.stdin)
    fetched = itertools.starmap(fetch, request["paths"])
    answer = {
        "root": ROOT,
        "own_folder": OWN,
        "program": request["program"] and program(request["program"]),
        "paths": [[kind, base64.b64encode(content).decode()] for kind, content in fetched],
        "globs": [folders(glob, request["most"]) for glob in request["globs"]],
    }
    sys.stdout.write(json.dumps(answer))
