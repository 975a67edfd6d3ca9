"""The sandbox's processes and small files. A process may end, and its files go, between any two steps."""

from __future__ import annotations

import _signal as signal
import posix as os
import resource

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

# A limit that Linux does not enforce, which marks the processes of a call.
RLIMIT_LOCKS = 10


def attempt(action: Callable[..., object], *arguments: object) -> bool:
    """Return whether the system let `action` be done."""
    try:
        action(*arguments)
    except (OSError, ValueError):
        return False
    return True


def read_file(path: str | bytes, most: int = -1) -> bytes:
    """Nothing, if it cannot be read. A pipe that has been put in its place is not waited for."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            return file.read(most) or b""
    except OSError:
        return b""


def write_file(path: str | bytes, content: bytes) -> None:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK, 0o666)
    except OSError:
        return
    attempt(os.write, descriptor, content)
    os.close(descriptor)


def own_environment() -> dict[bytes, bytes]:
    """The variables that this process was given. Python has changed its own copy, to set a locale."""
    entries = read_file("/proc/self/environ").split(b"\0")
    return dict(entry.split(b"=", 1) for entry in entries if entry.find(b"=") > 0)


def pids() -> list[int]:
    """Every process, the oldest first."""
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def name_of(pid: int) -> bytes:
    return read_file(f"/proc/{pid}/comm").rstrip(b"\n")


class Process:
    """What `/proc` says of one process. One that has gone does not `exist`, and its numbers are 0."""

    def __init__(self, pid: int) -> None:
        name, _, rest = read_file(f"/proc/{pid}/stat").partition(b"(")[2].rpartition(b")")
        fields = rest.split() or [b"0"] * 20
        self.pid = pid
        self.name = name
        self.exists = bool(rest)
        self.is_running = self.exists and fields[0] != b"Z"
        self.parent, self.group, self.session = map(int, fields[1:4])
        self.threads = int(fields[17])
        self.began = fields[19]

    def is_of_a_call(self) -> bool:
        """No call can join the first process's session."""
        return self.exists and self.pid != 1 and self.session != 1


def kill(pid: int) -> bool:
    return attempt(os.kill, pid, signal.SIGKILL)


def kill_group(group: int) -> bool:
    return attempt(os.killpg, group, signal.SIGKILL)


def kill_marked(mark: int, spared: int | None = None) -> bool:
    """Kill the other processes that have a call's `mark`, and return whether there were any."""
    found = False
    for pid in pids():
        try:
            if pid not in (spared, os.getpid()) and resource.prlimit(pid, RLIMIT_LOCKS)[0] == mark:
                found |= Process(pid).is_running
                kill(pid)
        except OSError:
            pass
    return found


def exit_code(status: int) -> int:
    """A wait status as a shell gives it."""
    return os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status)
