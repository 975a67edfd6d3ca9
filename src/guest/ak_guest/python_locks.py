"""Puts source archives back in the lock files where an agent's own uv, Poetry or PDM has named what was built from them.

Such a wheel exists only at the gateway, so the file would work nowhere else.
"""

from __future__ import annotations

import itertools
import json
import os
import re
import sys
from typing import Iterator

from ak_guest.places import replace

LOCK_FILES = ("uv.lock", "poetry.lock", "pdm.lock")
BUILT = r"[\w.!+]+-[\w.!+]+-0built-py3-none-any\.whl"
MAX_FOLDERS = 2000
MAX_BYTES = 16 << 20


def is_readable(entry: os.DirEntry[str]) -> bool:
    is_small_file = entry.is_file(follow_symlinks=False) and entry.stat().st_size <= MAX_BYTES
    return is_small_file and os.access(entry.path, os.R_OK)


def lock_files() -> Iterator[str]:
    """Those of the workspace, the shallowest first."""
    folders = ["."]
    for folder in itertools.islice(folders, MAX_FOLDERS):
        for entry in os.scandir(folder) if os.access(folder, os.R_OK | os.W_OK | os.X_OK) else ():
            if entry.is_dir(follow_symlinks=False):
                if not entry.name.startswith(".") and entry.name not in ("node_modules", "site-packages"):
                    folders.append(entry.path)
            elif entry.name in LOCK_FILES and is_readable(entry):
                yield entry.path


def with_archive(text: str, wheel: str, archive: dict[str, str]) -> str:
    name, digest = re.escape(wheel), json.dumps(archive["hash"])

    def address(folder: str) -> str:
        return json.dumps(archive["url"] or folder + archive["file"], ensure_ascii=False)

    def of_uv(found: re.Match[str]) -> str:
        # Wheels for other platforms stay.
        others = found["before"] + found["after"]
        wheels = f"wheels = [\n{others}]\n" if others else ""
        return f"sdist = {{ url = {address(found['folder'])}, hash = {digest} }}\n{wheels}"

    def of_others(found: re.Match[str]) -> str:
        value = address(found["folder"]) if found["key"] == "url" else json.dumps(archive["file"])
        return f"{{{found['key']} = {value}, hash = {digest}}}"

    lines, own = r"(?:    \{.*\n)*", rf'"(?P<folder>[^"\n]*/|){name}"'
    text = re.sub(
        rf"(?m)^wheels = \[\n(?P<before>{lines})    \{{ url = {own}.*\n(?P<after>{lines})\]\n", of_uv, text
    )
    return re.sub(rf'\{{(?P<key>file|url) = {own}, hash = "[^"\n]*"\}}', of_others, text)


def main() -> None:
    """Take the archives by their wheels' names. Print the wheels that a lock file still names."""
    archives, named = json.load(sys.stdin), set()
    for path in lock_files():
        with open(path, "rb") as file:
            before = text = os.fsdecode(file.read())
        if "-0built-" not in text:
            continue
        for wheel, archive in archives.items():
            text = with_archive(text, wheel, archive)
        if text != before:
            replace(path, os.fsencode(text), os.stat(path).st_mode & 0o777)
        named.update(re.findall(rf'["/]({BUILT})"', text))
    json.dump(sorted(named), sys.stdout)
