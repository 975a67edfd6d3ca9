"""Notices when background processes have left a container no room to start another, and kills them."""

import _signal as signal
import posix as os
import resource

BY_MEMORY, BY_PROCESSES = 8, 9
# About what it takes to start Python.
MIN_FREE_BYTES, MIN_FREE_PROCESSES = 12 << 20, 4
# With this many, each is smaller than the runner, which the kernel would then kill first.
MANY_PROCESSES = 100
# A crowd goes on growing while the runner waits among it for the processor, so each member widens the margin.
MARGIN_A_PROCESS = 48 << 10
# Faster than new processes can take memory.
BYTES_A_SECOND = 500 << 20


def read_cgroup(*names):
    """The words in the first of these files that there is: cgroup v2's, or else v1's."""
    for name in names:
        try:
            with open(f"/sys/fs/cgroup/{name}", "rb") as file:
                return file.read().split()
        except OSError:
            pass
    return []


def headroom(limit, used):
    return int(limit[0]) - int(used[0]) if limit and used and limit[0].isdigit() else float("inf")


def free_memory():
    free = headroom(
        read_cgroup("memory.max", "memory/memory.limit_in_bytes"),
        read_cgroup("memory.current", "memory/memory.usage_in_bytes"),
    )
    words = read_cgroup("memory.stat", "memory/memory.stat") if free < BYTES_A_SECOND else []
    return free + sum(
        int(words[at + 1]) for at, word in enumerate(words) if word in (b"inactive_file", b"active_file")
    )


def count_processes():
    return sum(map(str.isdigit, os.listdir("/proc")))


def is_crowded(free):
    """Whether many processes are about to use up the `free` bytes."""
    count = count_processes() if free < BYTES_A_SECOND else 0
    return count >= MANY_PROCESSES and free < MIN_FREE_BYTES + count * MARGIN_A_PROCESS


def free_threads():
    """What is left of the user's own limit, which is bubblewrap's. A high one is not worth the count."""
    limit, count = resource.getrlimit(resource.RLIMIT_NPROC)[0], 0
    if not 0 < limit <= 1 << 14:
        return float("inf")
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:  # noqa: SIM105 (contextlib is slow to import)
            count += len(os.listdir(f"/proc/{pid}/task"))
        except OSError:
            pass
    return limit - count


def starved_by():
    if free_memory() < MIN_FREE_BYTES:
        return BY_MEMORY
    processes = headroom(
        read_cgroup("pids.max", "pids/pids.max"), read_cgroup("pids.current", "pids/pids.current")
    )
    return BY_PROCESSES if min(processes, free_threads()) < MIN_FREE_PROCESSES else 0


def kill_group(group):
    try:  # noqa: SIM105 (contextlib is slow to import)
        os.killpg(group, signal.SIGKILL)
    except OSError:
        pass


def links():
    """The egress proxy's relays. Any process can take their name, so only the first few count."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/comm", "rb") as file:
                found += [int(pid)] if file.read() == b"ak-link\n" else []
        except OSError:
            pass
    return found[:2]


def kill_background(spared):
    """Kill all but `spared`, links and the first process's session, which no call can join. Return how many."""
    spared, killed = {*spared, *links()}, set()
    for _ in range(20):
        found = set()
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            try:
                if pid not in spared and pid != 1 and os.getsid(pid) != 1:
                    found.add(pid)
                    os.kill(pid, signal.SIGKILL)
            except OSError:
                pass
        if found <= killed:
            break
        killed |= found
    return len(killed)
