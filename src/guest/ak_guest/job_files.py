"""What a sandbox keeps of each job: a folder with its lock, the end of its output, and how it ended.

The job's supervisor holds the lock, so a job that has neither that nor an end has been lost.
"""

from __future__ import annotations

import fcntl
import posix as os

from ak_guest.system import attempt, read_file, write_file

# Output is kept in files of this size, each named for its offset, so a reader needs no lock.
SEGMENT_BYTES, KEPT_SEGMENTS = 512 << 10, 3
# A local sandbox's home folder is the application's. The number is the version of the format.
LOCAL = os.environ.get(b"AK_SANDBOX_DIRECTORY")
ROOT = LOCAL + b"/.ak-jobs-1" if LOCAL else os.environ.get(b"HOME", b"/tmp") + b"/.ak-sandbox/jobs-1"


def names_in(folder: bytes) -> list[bytes]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


class Job:
    def __init__(self, name: bytes) -> None:
        self.folder = ROOT + b"/" + name
        self.lock = self.folder + b"/lock"

    def is_supervised(self) -> bool:
        try:
            lock = os.open(self.lock, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return False
        is_free = attempt(fcntl.flock, lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        os.close(lock)
        return not is_free

    def state(self) -> bytes:
        """A word of `jobs.rs`, and an exit code."""
        # The lock first, since a supervisor writes the end before it lets that go.
        otherwise = b"running 0" if self.is_supervised() else b"lost 0"
        return read_file(self.folder + b"/end", 32).strip() or otherwise

    def is_running(self) -> bool:
        return self.state().startswith(b"running")

    def note_end(self, state: bytes, code: int = 0) -> None:
        """The first end stands. Its file has had room since the start, so a full disk does not lose it."""
        if not read_file(self.folder + b"/end", 32).strip():
            try:
                end = os.open(self.folder + b"/end", os.O_WRONLY | os.O_NONBLOCK)
            except OSError:
                return
            attempt(os.write, end, b"%s %d" % (state, code))
            os.close(end)

    def create(self) -> int:
        """Make its folder, and return its lock, which is held."""
        for folder in (ROOT.rpartition(b"/")[0], ROOT):
            attempt(os.mkdir, folder)
        write_file(ROOT + b"/.gitignore", b"*\n")
        os.mkdir(self.folder)
        lock = os.open(self.lock, os.O_WRONLY | os.O_CREAT, 0o666)
        fcntl.flock(lock, fcntl.LOCK_EX)
        write_file(self.folder + b"/end", b" " * 32)
        return lock

    def segment(self, offset: int) -> bytes:
        return b"%s/%d" % (self.folder, offset)

    def segments(self) -> list[int]:
        return sorted(int(name) for name in names_in(self.folder) if name.isdigit())

    def size(self) -> int:
        """How much it has written in all."""
        for offset in reversed(self.segments()):
            try:
                return offset + os.stat(self.segment(offset)).st_size
            except OSError:
                pass
        return 0

    def drop_output(self) -> None:
        """An empty segment stays, whose name says how much there was."""
        size = self.size()
        write_file(self.segment(size), b"")
        for offset in self.segments()[:-1]:
            attempt(os.unlink, self.segment(offset))

    def remove(self) -> None:
        for name in names_in(self.folder):
            attempt(os.unlink, self.folder + b"/" + name)
        attempt(os.rmdir, self.folder)


def all_jobs() -> list[Job]:
    return [Job(name) for name in names_in(ROOT) if not name.startswith(b".")]
