"""A subreaper's processes. Orphans come to it, so once it has no children, nothing that it started is left."""

from __future__ import annotations

import posix as os
import time

from ak_guest.libc import c_function
from ak_guest.system import Process, kill_group, pids

PR_SET_CHILD_SUBREAPER = 36

prctl = c_function("prctl")


def adopt_orphans() -> bool:
    """Make this process a subreaper, and return whether that could be done."""
    return prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def reap(command: int | None = None) -> tuple[bool, int | None]:
    """Return whether any child is left, and the wait status of `command` if it has ended."""
    ended = None
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return False, ended
        if pid == 0:
            return True, ended
        if pid == command:
            ended = status


def groups_of_children() -> list[int]:
    return [process.group for process in map(Process, reversed(pids())) if process.parent == os.getpid()]


def kill_descendants(seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while reap()[0]:
        if time.monotonic() > deadline:
            return False
        for process in map(Process, reversed(pids())):
            if process.parent == os.getpid():
                kill_group(process.group)
        time.sleep(0.001)
    return True
