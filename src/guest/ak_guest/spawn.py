"""Starts a command in a session of its own, which is how a killer tells its processes from the runner's."""

from __future__ import annotations

import _signal as signal
import posix as os

from ak_guest.frames import IGNORED


def spawn(argv: list[bytes], environment: dict[bytes, bytes], streams: list[int]) -> int:
    """Return the new process's id."""
    try:
        return os.posix_spawnp(
            argv[0],
            argv,
            environment,
            file_actions=[(os.POSIX_SPAWN_DUP2, stream, number) for number, stream in enumerate(streams)],
            setsid=True,
            setsigdef=(*IGNORED, signal.SIGPIPE, signal.SIGXFSZ),
        )
    except NotImplementedError:
        # A Python that was built for an old C library, as conda's and uv's are, has no `setsid` there.
        return spawn_by_fork(argv, environment, *streams)


def spawn_by_fork(
    argv: list[bytes], environment: dict[bytes, bytes], stdin: int, stdout: int, stderr: int
) -> int:
    import subprocess

    process = subprocess.Popen(
        argv,
        env=environment,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        start_new_session=True,
        preexec_fn=lambda: [signal.signal(number, signal.SIG_DFL) for number in IGNORED],
    )
    process.returncode = 0  # So that it leaves the reaping to the runner.
    return process.pid
