"""Adds a tar archive to a folder of the workspace, or prints that folder as one. `session/folders.rs` is the other end."""

from __future__ import annotations

import json
import os
import shutil
import sys
import tarfile
from fnmatch import fnmatchcase

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import NoReturn

MISSING, ESCAPES = 64, 67


def fail(code: int, message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(code)


def is_within(path: str, folder: str) -> bool:
    return f"{os.path.realpath(path)}/".startswith(f"{folder}/")


def extract(staging: str) -> None:
    links = []
    with tarfile.open(fileobj=sys.stdin.buffer, mode="r|") as archive:
        for member in archive:
            path = os.path.join(staging, member.name)
            if not is_within(path, staging):
                fail(ESCAPES, f"{member.name!r} leaves its folder")
            os.makedirs(path if member.isdir() else os.path.dirname(path), exist_ok=True)
            if member.issym():
                os.symlink(member.linkname, path)
                links.append((path, member.name))
            elif member.isfile() and (content := archive.extractfile(member)):
                with open(path, "wb") as file:
                    shutil.copyfileobj(content, file, 1 << 20)
                os.chmod(path, member.mode & 0o777)
                os.utime(path, (member.mtime, member.mtime))
            elif not member.isdir():
                fail(1, f"{member.name!r} is not a file, a folder or a symbolic link")
    for path, name in links:
        if not is_within(path, staging):
            fail(ESCAPES, f"the link {name!r} leaves its folder")


def moves(source: str, target: str) -> Iterator[tuple[str, str]]:
    """The renames that add what `source` has to `target`."""
    is_folder = [os.path.isdir(path) and not os.path.islink(path) for path in (source, target)]
    if not os.path.lexists(target) or not any(is_folder):
        yield source, target
    elif all(is_folder):
        for name in os.listdir(source):
            yield from moves(f"{source}/{name}", f"{target}/{name}")
    else:
        fail(1, f"{os.path.relpath(target)!r} is there already, and only one of the two is a folder")


def require_writable(folder: str) -> None:
    while not os.path.lexists(folder):
        folder = os.path.dirname(folder)
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)):
        fail(1, f"{os.path.relpath(folder)!r} is not a folder that can be written, so nothing was changed")


def upload(folder: str, staging: str) -> None:
    require_writable(os.path.dirname(staging))
    try:
        os.mkdir(staging)
        extract(staging)
        # All are known to be possible before the first is made.
        planned = list(moves(staging, folder))
        for parent in {os.path.dirname(target) for _, target in planned}:
            require_writable(parent)
        for source, target in planned:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.replace(source, target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def download(folder: str, exclude: list[str]) -> None:
    if not os.path.isdir(folder):
        sys.exit(MISSING)

    def as_plain(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        # So that a file with two names is sent under each.
        archive.inodes.clear()  # type: ignore[attr-defined]
        if member.name != "." and any(
            fnmatchcase(os.path.basename(member.name), pattern) for pattern in exclude
        ):
            return None
        return member if member.isfile() or member.isdir() or member.issym() else None

    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|", bufsize=1 << 16) as archive:
        archive.add(folder, ".", filter=as_plain)


def main() -> None:
    request = json.loads(sys.stdin.buffer.readline())
    folder, staging = os.path.realpath(request["folder"]), os.path.abspath(request["staging"])
    if not is_within(folder, os.getcwd()):
        fail(ESCAPES, f"path {request['folder']!r} leaves the workspace")
    try:
        if request["action"] == "download":
            download(folder, request["exclude"])
        elif request["action"] == "upload":
            upload(folder, staging)
        else:
            shutil.rmtree(staging, ignore_errors=True)
    except (OSError, tarfile.TarError) as error:
        fail(1, str(error))
