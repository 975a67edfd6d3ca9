"""Runs another of our programs as a fork of this one, which saves the start of Python. `session/holder.rs` is the other end."""

from __future__ import annotations

import _signal as signal
import contextlib
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from typing import NoReturn


def run(program: str, connection: socket.socket) -> NoReturn:
    """Give `program` the connection as its input and output. A NUL and a line follow, which is empty unless it failed."""
    try:
        sys.stdin = connection.makefile("r", encoding="utf-8")
        sys.stdout = connection.makefile("w", encoding="utf-8", errors="backslashreplace")
        failure = ""
        try:
            sys.modules[program].main()
        except SystemExit as ending:
            failure = str(ending.code or "")
        except Exception as error:
            failure = f"{type(error).__name__}: {error}"
        print("\0" + " ".join(failure.split()), flush=True)
    finally:
        os._exit(0)


class Forked:
    """At most one such program at a time."""

    def __init__(self) -> None:
        self.pid = 0

    def start(self, program: str, source: str, connection: socket.socket) -> None:
        """`source` imports the module `program`. Any earlier one must have been stopped."""
        if program not in sys.modules:
            exec(source, {})
        self.pid = os.fork()
        # Both do this, so that the group is there whichever runs first.
        with contextlib.suppress(OSError):
            os.setpgid(self.pid, self.pid)
        if self.pid == 0:
            run(program, connection)

    def stop(self) -> None:
        if self.pid:
            with contextlib.suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
        self.pid = 0
