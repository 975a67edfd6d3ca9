"""Where a sandbox has what is ours."""

from __future__ import annotations

import os

# A local sandbox's home folder is the application's.
_LOCAL = os.environ.get("AK_SANDBOX_DIRECTORY")
OWN = f"{_LOCAL}/.venv/ak-sandbox" if _LOCAL else os.path.expanduser("~/.ak-sandbox")
# A link to the environment of the last project that was installed, which the agent's programs use.
PROJECT = f"{OWN}/project"
# A link to this folder itself, which shows whether it has been carried to another path.
PLACE_MARK = f"{OWN}/.ak-place"


def link(target: str, path: str) -> None:
    """Make `path` a link to `target`, in one step."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    partial = f"{path}.{os.getpid()}"
    os.symlink(target, partial)
    os.replace(partial, path)


def replace(path: str, content: bytes, mode: int = 0o644) -> None:
    """Write `path` in one step, since a program may be reading the old file, and the journal may have a link to it."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(partial := f"{path}.{os.getpid()}", "wb") as file:
        file.write(content)
        os.fchmod(file.fileno(), mode)
    os.replace(partial, path)
