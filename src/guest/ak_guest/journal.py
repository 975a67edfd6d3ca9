"""What an install may change, as it was before, so that the install can be undone.

The journal lists each tree. Files are saved as hard links, since installers replace a file and do not write into it.
Every step of an undo can be taken again, so one that is killed is finished by the next.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import time

from ak_guest.places import OWN

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

    # For a folder its mode, for a link its target, and for a file None.
    Entry = int | str | None

# The number is the version of the format.
FOLDER = f"{OWN}/undo-1"
OPEN, CLOSED, SAVED = f"{FOLDER}/open.json", f"{FOLDER}/closed.json", f"{FOLDER}/saved.jsonl"
# Takes the links of a tree that is on another mount than FOLDER.
BESIDE = ".ak-sandbox-undo"
# The agent's own programs write in the caches at any time.
SKIPPED = (f"/{BESIDE}", "/node_modules/.cache", "/node_modules/.vite")


def walk(path: str) -> Iterator[tuple[str, Entry]]:
    """`path` and all below it, each folder before its content. The caller may remove what it is given."""
    if os.path.islink(path):
        yield path, os.readlink(path)
    elif os.path.isfile(path):
        yield path, None
    elif os.path.isdir(path):
        yield path, os.stat(path).st_mode & 0o7777
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(path)):
                if entry.is_file(follow_symlinks=False):
                    yield entry.path, None
                elif not entry.path.endswith(SKIPPED) and entry.path != OWN:
                    yield from walk(entry.path)


def remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            os.unlink(path)


def facts(path: str) -> list[int] | None:
    """What differs once a file has been written to, and is the same for a copy."""
    try:
        status = os.lstat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


def is_written_into(path: str, root: str) -> bool:
    """Whether an installer opens the file to change it, which would change a link to it too."""
    folder, _, name = path.rpartition("/")
    return path == root or name.endswith(".pth") or (folder == root and name.startswith((".", "pyvenv")))


def beside(root: str) -> str:
    return f"{os.path.dirname(root)}/{BESIDE}"


def link_in(folders: list[str], path: str, name: str) -> str | None:
    """Link `path` into the first of `folders` that can take it, which then comes first."""
    for folder in folders[:]:
        with contextlib.suppress(OSError):
            if folder is not folders[0]:
                os.makedirs(folder, exist_ok=True)
            os.link(path, f"{folder}/{name}")
            folders.sort(key=lambda other: other != folder)
            return f"{folder}/{name}"
    return None


def save(paths: Iterable[str], root: str) -> None:
    folders, prefix, lines = [FOLDER, beside(root)] if root else [FOLDER], os.urandom(4).hex(), []
    for number, path in enumerate(paths):
        name = f"{prefix}-{number}"
        with contextlib.suppress(FileNotFoundError, PermissionError):
            copy = None if is_written_into(path, root) else link_in(folders, path, name)
            copy = copy or shutil.copy2(path, f"{FOLDER}/{name}")
            lines.append([path, copy, facts(copy)])
    with open(SAVED, "a") as file:
        # A line that a full disk cut short must not spoil the next.
        file.write(f"\n{json.dumps(lines)}\n")


def save_older(paths: Iterable[str]) -> None:
    """Save those of the files at `paths` that were there before the install, and have no copy yet."""
    paths = [path for path in dict.fromkeys(paths) if os.path.isfile(path) and not os.path.islink(path)]
    if paths:
        now = time.time_ns()
        known, began = saved(), (read() or {})["began"]
        save(
            (path for path in paths if path not in known and not began < os.stat(path).st_mtime_ns <= now), ""
        )


def mark_surveyed() -> None:
    """Note the time after which all that is written is the installer's."""
    os.utime(OPEN)


def saved() -> dict[str, tuple[str, list[int]]]:
    """The first copy of each file that has one, with its facts."""
    found: dict[str, tuple[str, list[int]]] = {}
    with contextlib.suppress(FileNotFoundError), open(SAVED, "rb") as file:
        for line in file:
            with contextlib.suppress(ValueError, TypeError):
                for path, copy, was in json.loads(line):
                    found.setdefault(path, (copy, was))
    return found


def absent_parents(path: str) -> Iterator[str]:
    while (path := os.path.dirname(path)) and not os.path.lexists(path):
        yield path


def begin(roots: Iterable[str], *, listed: Iterable[str] = (), **notes: object) -> None:
    """Save the trees or files at `roots`, which need not exist. Those in `listed` are saved only as they are asked for."""
    roots = list(dict.fromkeys(roots))
    trees = {root: dict(walk(root)) for root in dict.fromkeys([*roots, *listed])}
    os.makedirs(FOLDER, exist_ok=True)
    absent = sorted({parent for root in trees for parent in absent_parents(root)}, reverse=True)
    with open(CLOSED, "w") as file:
        # The file system's clock is coarser than the system's.
        began = os.fstat(file.fileno()).st_mtime_ns
        file.write(json.dumps({"trees": trees, "whole": roots, "absent": absent, "began": began, **notes}))
    for root in roots:
        save((path for path, entry in trees[root].items() if entry is None), root)
    os.rename(CLOSED, OPEN)


def read(path: str = OPEN) -> dict[str, Any] | None:
    try:
        with open(path) as file:
            return dict(json.load(file))
    except (FileNotFoundError, ValueError, TypeError):
        return None


def close() -> None:
    """Keep what is there now, and remove the journal."""
    with contextlib.suppress(FileNotFoundError):
        os.rename(OPEN, CLOSED)
    for root in (read(CLOSED) or {}).get("whole", ()):
        remove(beside(root))
    remove(FOLDER)


class Undo:
    def __init__(self, journal: dict[str, Any], until: int | None) -> None:
        """A file that was written after the time `until` is the agent's work, and stays."""
        self.journal, self.until, self.saved = journal, until, saved()
        self.has_changed, self.is_whole = False, True

    def run(self) -> None:
        trees = self.journal["trees"]
        # First, since that makes room.
        for root, tree in trees.items():
            self.remove_new(root, tree)
        for root, tree in trees.items():
            self.put_back_tree(root, tree)
        for path in set(self.saved).difference(*trees.values()):
            self.put_back_file(path)
        # Each comes before its parent, and goes only if it is empty.
        for folder in self.journal.get("absent", ()):
            with contextlib.suppress(OSError):
                os.rmdir(folder)

    def has_later_work(self, place: str) -> bool:
        if self.until is None:
            return False
        files = (path for path, entry in walk(place) if entry is None and not path.endswith(".pyc"))
        return any(now[1] > self.until for now in filter(None, map(facts, files)))

    def remove_new(self, root: str, tree: dict[str, Entry]) -> None:
        for path, entry in walk(root):
            was = tree.get(path)
            if path not in tree or type(was) is not type(entry) or (isinstance(was, str) and was != entry):
                if self.has_later_work(path):
                    self.is_whole &= path == root and entry is None
                    continue
                self.has_changed |= not path.endswith(("/__pycache__", ".pyc"))
                remove(path)

    def put_back_tree(self, root: str, tree: dict[str, Entry]) -> None:
        is_spoilt = False
        for path, entry in tree.items():
            if entry is None and path in self.saved:
                is_spoilt |= not self.put_back_file(path)
            elif entry is None:
                self.check_unsaved(path)
            elif os.path.lexists(path):
                continue
            elif isinstance(entry, str):
                os.symlink(entry, path)
            else:
                os.makedirs(path, entry)
        # Yarn 1 and Poetry write into files. Any other installer has left that to the agent's own programs.
        if is_spoilt and self.journal.get("writes_into_files"):
            self.is_whole = False
            if not self.has_later_work(root):
                remove(root)

    def put_back_file(self, path: str) -> bool:
        """Return False if it has been written into, so that its copy is spoilt too."""
        copy, was = self.saved[path]
        if self.has_later_work(path):
            return True
        if facts(copy) not in (was, None):
            return False
        if facts(copy) and (facts(path) != was or (os.stat(copy).st_nlink == 1 and not is_same(path, copy))):
            self.has_changed |= not path.endswith(".pyc")
            os.makedirs(os.path.dirname(path), exist_ok=True)
            shutil.move(copy, path)
        return True

    def check_unsaved(self, path: str) -> None:
        now = facts(path)
        if now is None or self.journal["began"] < now[1] <= time.time_ns():
            if path.endswith(".pyc"):
                remove(path)
            else:
                self.is_whole = False


def is_same(path: str, copy: str) -> bool:
    import filecmp

    return filecmp.cmp(path, copy, shallow=False)
