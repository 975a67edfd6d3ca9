"""Remembers on disk that a sandbox has background processes, so that their end with the sandbox's own can be told."""

from __future__ import annotations

import posix as os

from ak_guest.system import Process, attempt, name_of, pids, read_file, write_file

MARK = b"/.ak-sandbox/has-jobs-1"


def this_start() -> bytes:
    """What tells this start of the sandbox from any other: the machine's boot, and when its first process began."""
    return b" ".join([read_file("/proc/sys/kernel/random/boot_id").strip(), Process(1).began])


def has_background_ended(home: bytes) -> bool:
    """Whether an earlier start of the sandbox had background processes. It says so once."""
    start = read_file(home + MARK, 256)
    return start not in (b"", this_start()) and attempt(os.unlink, home + MARK)


def note_background(home: bytes) -> None:
    attempt(os.mkdir, home + MARK.rpartition(b"/")[0])
    write_file(home + MARK, this_start())


def forget_finished(home: bytes) -> None:
    if os.access(home + MARK, os.F_OK) and not is_any_running():
        attempt(os.unlink, home + MARK)


def is_any_running() -> bool:
    """Our own programs do not count."""
    return any(
        process.is_of_a_call() and process.name not in (b"ak-runner", b"ak-link")
        for process in map(Process, pids())
    )


def has_other_processes(runners: int) -> bool:
    """Whether there is any beside the first process, its sleep, links, and that many of this runner's."""
    return sum(name_of(pid) != b"ak-link" for pid in pids()) > 2 + runners
