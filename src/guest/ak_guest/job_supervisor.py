"""Starts a job, and stays to keep its output and its time limit. It belongs to no runner and no worker."""

from __future__ import annotations

import _signal as signal
import posix as os
import resource
import select
import sys
import time

from ak_guest.descendants import adopt_orphans, groups_of_children, kill_descendants, prctl, reap
from ak_guest.frames import CHUNK, IGNORED
from ak_guest.job_files import KEPT_SEGMENTS, LOCAL, SEGMENT_BYTES, Job, all_jobs
from ak_guest.spawn import spawn
from ak_guest.system import RLIMIT_LOCKS, attempt, exit_code, own_environment

PR_SET_NAME = 15
# `jobs.rs` has the same code.
TOO_MANY = 69
# Of the jobs that have ended, so many keep their output, and so many their end.
KEPT_OUTPUTS, KEPT_JOBS = 16, 256
# The time that a job has to end by itself once it is asked to.
GRACE_SECONDS = 1
# A container stops by itself if this file gets old. `container/mod.rs` has it too.
USED_STAMP, STAMP_SECONDS = "/dev/shm/.ak-sandbox-used", 2


class Log:
    """Writes a job's output, and removes all but its end."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.total = self.room = 0
        self.file: int | None = None

    def write(self, chunk: bytes) -> None:
        """What the disk has no room for is dropped, and still counts, so that a reader is told of the gap."""
        end = self.total + len(chunk)
        try:
            if self.file is None or self.room < len(chunk):
                self.file = self.next_segment()
            is_whole = os.write(self.file, chunk) == len(chunk)
            self.room = self.room - len(chunk) if is_whole else 0
        except OSError:
            self.room = 0
        self.total = end

    def next_segment(self) -> int:
        if self.file is not None:
            os.close(self.file)
        self.file, self.room = None, SEGMENT_BYTES
        for offset in self.job.segments()[: 1 - KEPT_SEGMENTS]:
            attempt(os.unlink, self.job.segment(offset))
        return os.open(self.job.segment(self.total), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)


class Supervisor:
    def __init__(self, job: Job, argv: list[bytes]) -> None:
        self.job = job
        self.log = Log(job)
        self.is_cancelled = False
        self.code: int | None = None
        self.wakeup, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGUSR1, lambda *_: setattr(self, "is_cancelled", True))
        # So that an agent's `pkill -f python` does not end every job.
        for number in IGNORED:
            signal.signal(number, signal.SIG_IGN)
        adopt_orphans()
        prctl(PR_SET_NAME, b"ak-job", 0, 0, 0)
        # Its input stays open, since watchers such as esbuild's take the end of that as their own.
        (stdin, _), (output, child_output) = os.pipe(), os.pipe()
        self.output: int | None = output
        # Python holds back what it prints to a pipe.
        environment = {b"PYTHONUNBUFFERED": b"1", **own_environment()}
        self.command = spawn(argv, environment, [stdin, child_output, child_output])
        os.close(child_output)

    def step(self, seconds: float) -> bool:
        """Wait for something to happen, and return whether any of the job's processes is left."""
        watched = [self.wakeup] if self.output is None else [self.wakeup, self.output]
        for descriptor in select.select(watched, [], [], max(seconds, 0))[0]:
            chunk = os.read(descriptor, CHUNK)
            if descriptor == self.output and chunk:
                self.log.write(chunk)
            elif descriptor == self.output:
                self.output = None
        has_children, status = reap(self.command)
        if status is not None:
            self.code = exit_code(status)
        return has_children

    def supervise(self, seconds: float) -> None:
        """As in a shell's `$(...)`, a job has ended once its command has and its output is closed.

        What it leaves running with no output is still ended at its limit.
        """
        deadline, next_stamp, has_children = time.monotonic() + seconds, 0.0, True
        while has_children or self.output is not None:
            if self.is_cancelled or (now := time.monotonic()) >= deadline:
                self.stop()
                return self.job.note_end(b"cancelled" if self.is_cancelled else b"timed_out")
            has_ended = self.code is not None and self.output is None
            if now >= next_stamp:
                next_stamp = now + STAMP_SECONDS
                if not LOCAL and not has_ended:
                    attempt(os.utime, USED_STAMP)
            has_children = self.step(min(deadline, next_stamp) - now)
            if self.code is not None and self.output is None:
                self.job.note_end(b"exited", self.code)

    def stop(self) -> None:
        for group in {*groups_of_children()}:
            attempt(os.killpg, group, signal.SIGTERM)
        deadline = time.monotonic() + GRACE_SECONDS
        while (left := deadline - time.monotonic()) > 0 and (self.step(left) or self.output is not None):
            pass
        kill_descendants(30)


def forget_old_jobs() -> None:
    ended = [job for job in all_jobs() if not job.is_supervised()]
    ended.sort(key=lambda job: os.stat(job.folder + b"/end").st_mtime)
    for job in ended[:-KEPT_JOBS]:
        job.remove()
    for job in ended[-KEPT_JOBS:-KEPT_OUTPUTS]:
        job.drop_output()


def main(name: str, argv: list[str], max_jobs: int, seconds: float) -> None:
    job = Job(name.encode())
    attempt(forget_old_jobs)
    try:
        lock = job.create()
        # Counted with this one among them, so that two which start at once cannot both take the last place.
        if sum(other.is_running() for other in all_jobs()) > max_jobs:
            job.remove()
            sys.exit(TOO_MANY)
        is_ready, says_ready = os.pipe()
        if os.fork():
            os.close(says_ready)
            os._exit(0 if os.read(is_ready, 1) else 1)
        os.setsid()
        os.write(lock, b"%d %d" % (os.getpid(), resource.getrlimit(RLIMIT_LOCKS)[0]))
        supervisor = Supervisor(job, [word.encode() for word in argv])
    except OSError as error:
        job.remove()
        sys.exit(error.strerror)
    for stream in (0, 1, 2):
        os.dup2(os.open("/dev/null", os.O_RDWR), stream)
    os.write(says_ready, b".")
    supervisor.supervise(seconds)
    os._exit(0)
