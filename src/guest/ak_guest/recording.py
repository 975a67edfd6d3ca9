"""Sends the worker what an installer has written in a rehearsal, and prints where. It runs no code of any package.

It is told the members of each file that the store keeps unpacked, and leaves out those that are there unchanged.
"""

from __future__ import annotations

import json
import os
import shutil
import sys
import zlib

from ak_guest import journal, packs, python_journal
from ak_guest.handover import handover

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Any

STAGING = ".ak-sandbox-staging"


def written(found: dict[str, Any]) -> dict[str, os.stat_result]:
    """The files and links that are newer than the survey, the oldest first, so that their times keep their order."""
    surveyed = os.stat(journal.OPEN).st_ctime_ns
    paths = [path for root in found["trees"] for path, _ in journal.walk(root)]
    for folder, info in python_journal.new_packages(found):
        for path in python_journal.files_of(info):
            is_below = path.startswith(f"{python_journal.prefix_of(folder)}/")
            if not path.startswith(f"{folder}/") and not (is_below and os.path.isfile(path)):
                sys.exit(f"a package's record has {path!r}, which is not among the installer's files")
            paths += [path] * os.path.lexists(path)
    files = ((path, os.lstat(path)) for path in paths if os.path.islink(path) or not os.path.isdir(path))
    # The installer's own modules are compiled as it imports them.
    is_python = bool(python_journal.sites_of(found))
    new = (
        (path, status)
        for path, status in files
        if status.st_ctime_ns > surveyed and not (is_python and python_journal.is_bytecode_of_ours(path))
    )
    return dict(sorted(new, key=lambda file: file[1].st_mtime_ns))


def checksum(path: str) -> int:
    crc = 0
    with open(path, "rb") as file:
        while block := file.read(packs.BLOCK):
            crc = zlib.crc32(block, crc)
    return crc


def add(pack: IO[bytes], path: str, status: os.stat_result) -> None:
    name = os.fsencode(path)[1:]
    if os.path.islink(path):
        target = os.fsencode(os.readlink(path))
        pack.write(packs.header(packs.LINK, 0, name, len(target)) + target)
        return
    pack.write(packs.header(packs.FILE, status.st_mode & 0o777, name, status.st_size))
    with open(path, "rb") as file:
        shutil.copyfileobj(file, pack, packs.BLOCK)


def main() -> None:
    archives, found = json.load(sys.stdin), journal.read() or {}
    files = written(found)
    marks = {os.path.basename(info): folder for folder, info in python_journal.new_packages(found)}
    roots = [marks.get(archive["mark"]) for archive in archives]
    plain, changed = set(), set()
    for archive, root in zip(archives, roots):
        for name, crc, is_program in archive["plain"] if root else ():
            path = f"{root}/{name}"
            if path not in files:
                sys.exit(f"the installer did not write {path!r}")
            plain.add(path)
            if checksum(path) != crc or bool(files[path].st_mode & 0o111) != is_program:
                changed.add(path)
    folders = (root for root in found["trees"] if any(path.startswith(f"{root}/") for path in files))
    home = next(filter(None, roots), None) or next(folders)
    with handover() as (_, pack):
        for path, status in files.items():
            if path in changed or path not in plain:
                add(pack, path, status)
    print(json.dumps({"staging": f"{home}/{STAGING}", "roots": roots}))
