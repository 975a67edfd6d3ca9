"""Keeps a reserve on the disk that the workspace is on, which the application may share, by stopping what would use it up."""

from __future__ import annotations

import posix as os
import resource

from ak_guest.system import attempt, kill, name_of, pids, read_file

# Whoever stops a writer leaves this, for the runner to tell of.
DISK_MARK = "/dev/shm/.ak-disk-stopped"
MAX_RESERVE_BYTES = 1 << 30
# Well above what one machine writes, so that several looks come before the room is gone.
DISK_BYTES_A_SECOND = 8 << 30
# A sandbox that has been stopped may still write files of this size, and a process this much between two looks.
SMALL_FILE_BYTES = 1 << 20
SMALL_WRITE_BYTES = 64 << 10


def file_system_of(mount_point: str) -> bytes | None:
    """The type of what is mounted at `mount_point`, or None if nothing is."""
    with open("/proc/self/mounts", "rb") as file:
        types = [fields[2] for fields in map(bytes.split, file) if fields[1] == mount_point.encode()]
    return types[-1] if types else None


def limit_file_size(size: int | None) -> None:
    """Set the soft limit of every process, and so of those that they start. With no `size`, lift it."""
    for pid in pids():
        try:
            hard = resource.prlimit(pid, resource.RLIMIT_FSIZE)[1]
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (size or hard, hard))
        except (OSError, ValueError):
            pass


def is_file_size_limited() -> bool:
    return resource.getrlimit(resource.RLIMIT_FSIZE)[0] == SMALL_FILE_BYTES


class DiskWatch:
    """Once the free space is under twice the reserve, each sandbox may use only a part of what is left.

    What a sandbox has used is the lesser of what its processes wrote and what the disk lost. So the one that fills the
    disk is stopped while the others still have room, and deleting files lets it go on.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.counter: bytes | None = None
        self.is_stopped = is_file_size_limited()
        self.forget()

    def forget(self) -> None:
        self.free_at_first: int | None = None
        self.free_at_count = self.written = 0
        self.counts: dict[int, int] = {}
        self.suspects: set[int] = set()

    def look(self) -> float:
        """Stop this sandbox's writers if they must be. Return the seconds until the next look."""
        try:
            state = os.statvfs(self.folder)
        except OSError:
            return 1
        size, free = state.f_blocks * state.f_frsize, state.f_bavail * state.f_frsize
        if state.f_files:
            free = min(free, size * state.f_favail // state.f_files)
        reserve = min(size // 10, MAX_RESERVE_BYTES)
        if free >= 2 * reserve:
            self.forget()
            self.set_stopped(False)
        elif self.free_at_first is None:
            self.free_at_first = self.free_at_count = free
            self.counts = self.count_writes()
        elif abs(self.free_at_count - free) > SMALL_WRITE_BYTES:
            self.judge(free, allowance=reserve // (4 if free > reserve else 64))
        return min(
            max((free - reserve // 2) / DISK_BYTES_A_SECOND, reserve / 4 / DISK_BYTES_A_SECOND, 0.002), 1
        )

    def judge(self, free: int, allowance: int) -> None:
        counts, has_shrunk = self.count_writes(), free < self.free_at_count
        # The sum, since a process's count passes to its parent when it ends.
        self.written += max(sum(counts.values()) - sum(self.counts.values()), 0)
        writers = {
            pid for pid, count in counts.items() if count - self.counts.get(pid, 0) > SMALL_WRITE_BYTES
        }
        self.counts, self.free_at_count = counts, free
        self.free_at_first = max(self.free_at_first or 0, free)
        was_stopped = self.is_stopped
        self.set_stopped(min(self.written, self.free_at_first - free) > allowance)
        # At first a write only fails, which a program can report. Many small files get past that.
        if was_stopped and self.is_stopped and has_shrunk:
            self.kill(writers - {1, os.getpid()})

    def kill(self, writers: set[int]) -> None:
        # A runner's count jumps when it reaps a writer. Any process can take its name, so a second jump is not excused.
        excused = {pid for pid in writers - self.suspects if name_of(pid) == b"ak-runner"}
        self.suspects = excused
        for pid in writers - excused:
            self.mark()
            kill(pid)

    def set_stopped(self, is_stopped: bool) -> None:
        if is_stopped != self.is_stopped:
            self.is_stopped = is_stopped
            if is_stopped:
                self.mark()
            limit_file_size(SMALL_FILE_BYTES if is_stopped else None)

    def mark(self) -> None:
        attempt(
            lambda: os.close(
                os.open(DISK_MARK, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK | os.O_NOFOLLOW, 0o666)
            )
        )

    def count_writes(self) -> dict[int, int]:
        """What each process has written, with the children that it has reaped."""
        if self.counter is None:
            # These do not count writes to a disk, so all writes stand in.
            self.counter = b"wchar:" if file_system_of(self.folder) in (b"tmpfs", b"zfs") else b"write_bytes:"
        counts = {}
        for pid in pids():
            words = read_file(f"/proc/{pid}/io").split()
            if self.counter in words:
                counts[pid] = int(words[words.index(self.counter) + 1])
        # The first process of a bubblewrap sandbox cannot read its own.
        counts.setdefault(os.getpid(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock * 512)
        return counts
