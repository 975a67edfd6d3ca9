"""Notices when background processes have left a container no room to start another, and kills them."""

from __future__ import annotations

import posix as os
import resource

from ak_guest.system import Process, kill, name_of, pids, read_file

BY_MEMORY, BY_PROCESSES = 8, 9
# About what it takes to start Python.
MIN_FREE_BYTES, MIN_FREE_PROCESSES = 12 << 20, 4
# With this many, each is smaller than the runner, which the kernel would then kill first.
MANY_PROCESSES = 100
# A crowd goes on growing while the runner waits among it for the processor, so each member widens the margin.
MARGIN_A_PROCESS = 48 << 10
# Faster than new processes can take memory.
BYTES_A_SECOND = 500 << 20


def read_cgroup(*names: str) -> list[bytes]:
    """The words in the first of these files that there is: cgroup v2's, or else v1's."""
    return next(filter(None, (read_file(f"/sys/fs/cgroup/{name}").split() for name in names)), [])


def headroom(limit: list[bytes], used: list[bytes]) -> float:
    return int(limit[0]) - int(used[0]) if limit and used and limit[0].isdigit() else float("inf")


def free_memory() -> float:
    free = headroom(
        read_cgroup("memory.max", "memory/memory.limit_in_bytes"),
        read_cgroup("memory.current", "memory/memory.usage_in_bytes"),
    )
    words = read_cgroup("memory.stat", "memory/memory.stat") if free < BYTES_A_SECOND else []
    return free + sum(
        int(words[at + 1]) for at, word in enumerate(words) if word in (b"inactive_file", b"active_file")
    )


def is_crowded(free: float) -> bool:
    """Whether many processes are about to use up the `free` bytes."""
    count = len(pids()) if free < BYTES_A_SECOND else 0
    return count >= MANY_PROCESSES and free < MIN_FREE_BYTES + count * MARGIN_A_PROCESS


def free_threads() -> float:
    """What is left of the user's own limit, which is bubblewrap's. A high one is not worth the count."""
    limit = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    return limit - sum(Process(pid).threads for pid in pids()) if 0 < limit <= 1 << 14 else float("inf")


def starved_by() -> int:
    if free_memory() < MIN_FREE_BYTES:
        return BY_MEMORY
    processes = headroom(
        read_cgroup("pids.max", "pids/pids.max"), read_cgroup("pids.current", "pids/pids.current")
    )
    return BY_PROCESSES if min(processes, free_threads()) < MIN_FREE_PROCESSES else 0


def kill_background(spared: set[int]) -> int:
    """Kill every call's processes but `spared` and the egress proxy's links. Return how many."""
    # Any process can take a link's name, so only the first few count.
    spared = {*spared, *[pid for pid in pids() if name_of(pid) == b"ak-link"][:2]}
    killed: set[int] = set()
    for _ in range(20):
        found = set()
        for pid in pids():
            # The session by a system call, since memory may be too short to open a file.
            try:
                if pid not in spared and pid != 1 and os.getsid(pid) != 1:
                    found.add(pid)
                    kill(pid)
            except OSError:
                pass
        if found <= killed:
            break
        killed |= found
    return len(killed)
