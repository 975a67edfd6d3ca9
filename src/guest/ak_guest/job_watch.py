"""Says how a job is doing, with a part of its output, and cancels one. `jobs.rs` reads the answer."""

from __future__ import annotations

import _signal as signal
import posix as os
import time

from ak_guest.job_files import Job, all_jobs
from ak_guest.system import attempt, kill_marked, read_file

POLL_SECONDS = 0.01
# A job often prints and then exits, and one answer can have both.
SETTLE_SECONDS = 0.02
CANCEL_SECONDS = 2
# Any other value of the limit is not a mark of ours, and most processes may have it.
MARKS = range(1 << 30, 1 << 31)


def read(job: Job, start: int, most: int) -> tuple[int, bytes]:
    """The first unbroken output that is kept from `start` on, with its offset."""
    found = b""
    for offset in job.segments():
        at = start + len(found)
        if len(found) >= most or (found and offset > at):
            break
        try:
            with open(os.open(job.segment(offset), os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                file.seek(max(at - offset, 0))
                part = file.read(most - len(found)) or b""
        except OSError:
            continue
        start = offset if part and not found and offset > start else start
        found += part
    return start, found


def wait_for_news(job: Job, beyond: int | None, seconds: float) -> None:
    """Wait until it has ended, or has written more than `beyond` bytes."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline and job.is_running():
        if beyond is not None and job.size() > beyond:
            deadline, beyond = min(deadline, time.monotonic() + SETTLE_SECONDS), None
        time.sleep(POLL_SECONDS)


def cancel(job: Job) -> None:
    numbers = [int(word) for word in read_file(job.lock, 64).split() if word.isdigit()]
    supervisor, mark = [*numbers, 0, 0][:2]
    deadline = time.monotonic() + CANCEL_SECONDS
    if supervisor > 1 and job.is_supervised():
        attempt(os.kill, supervisor, signal.SIGUSR1)
        while job.is_supervised() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
    # Its supervisor may have been killed or stopped, with the rest running on.
    while mark in MARKS and kill_marked(mark) and time.monotonic() < deadline + CANCEL_SECONDS:
        job.note_end(b"cancelled")
        time.sleep(POLL_SECONDS)


def main(name: str, cancels: bool, offset: int, most: int, beyond: int | None, seconds: float) -> None:
    job = Job(name.encode())
    if cancels:
        cancel(job)
    wait_for_news(job, beyond, seconds)
    # The state first, so that the output of a job that is said to have ended is whole.
    state, size = job.state(), job.size()
    start, output = read(job, min(offset, size) if offset >= 0 else max(size + offset, 0), most)
    is_first_word = not state.startswith(b"running") and attempt(os.symlink, ".", job.folder + b"/told")
    has_others = any(other.is_running() for other in all_jobs())
    numbers = (start, max(size, start + len(output)), is_first_word, has_others)
    with open(1, "wb") as answer:
        answer.write(state + b" %d %d %d %d\n" % numbers + output)
