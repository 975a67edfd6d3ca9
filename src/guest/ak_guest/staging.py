"""Moves an install that has been staged into place. `session/store.rs` has had it written."""

from __future__ import annotations

import os
import shutil

from ak_guest import journal, python_journal


def merge(source: str, target: str, replaced: list[str]) -> None:
    """Move what `source` has into `target`, and note the files that were there."""
    for entry in list(os.scandir(source)):
        path = os.path.join(target, entry.name)
        if os.path.lexists(path) and entry.is_dir(follow_symlinks=False):
            merge(entry.path, path, replaced)
            continue
        if os.path.lexists(path):
            journal.save_older([path])
            os.unlink(path)
            replaced.append(path)
        shutil.move(entry.path, path)


def commit(staging: str, roots: list[str] | None) -> None:
    """Move each numbered folder to its place in `roots`, and the rest over those. With no `roots`, move nothing."""
    replaced: list[str] = []
    npms_record = f"{os.path.dirname(staging)}/.package-lock.json"
    has_npms_record = roots is not None and os.path.isfile(f"{staging}/rest{npms_record}")
    if roots is not None:
        for number, root in enumerate(roots):
            os.makedirs(root, exist_ok=True)
            merge(f"{staging}/{number}", root, replaced)
        # A package's record comes first, since an undo finds its other files by that.
        for root in [*dict.fromkeys(roots), "/"]:
            if os.path.isdir(rest := f"{staging}/rest{root}"):
                merge(rest, root, replaced)
    if roots:
        python_journal.drop_bytecode(replaced)
    journal.remove(staging)
    # npm ignores its record if a folder is newer, as those that have just been filled are.
    if has_npms_record:
        os.utime(npms_record)
