"""What lets workers, and runs in other checkouts, share one machine and one engine."""

import contextlib
import fcntl
import os
import tempfile
import uuid
from pathlib import Path

import pytest

# Each worker is a process, so each has its own.
DEPLOYMENT = f"test-{uuid.uuid4().hex[:12]}"


@contextlib.contextmanager
def locked(name, mode=fcntl.LOCK_EX):
    with Path(tempfile.gettempdir(), f"ak-lab-{os.getuid()}-{name}.lock").open("w") as file:
        fcntl.flock(file, mode)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough if a forked child has the file too.


# Outermost, so that the wait does not count against the test's timeout.
@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Keeps every other test off the engine while one that is marked `whole_engine` runs."""
    with contextlib.ExitStack() as stack:
        if item.get_closest_marker("engine"):
            mode = fcntl.LOCK_EX if item.get_closest_marker("whole_engine") else fcntl.LOCK_SH
            # Without the queue, overlapping shared holders would keep an exclusive one waiting for ever.
            with locked("engine-queue"):
                stack.enter_context(locked("engine", mode))
        return (yield)
