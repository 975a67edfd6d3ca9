"""One call of the stateful interpreter, as the runner makes it. `interpreter` is the other end."""

from __future__ import annotations

import _signal as signal
import _socket as socket
import marshal
import posix as os
import select
import time

from ak_guest.conda_places import ROOT, python_of
from ak_guest.frames import INTERPRETER, ready, send
from ak_guest.sockets import send_descriptors
from ak_guest.system import attempt, kill_marked, read_file

# What a call can find of the interpreter. frame.rs has the same codes.
ABSENT, BUSY, ENDED = 0, 1, 2
INTERRUPTS, INTERRUPT_SECONDS = 4, 0.5


class UnavailableError(Exception):
    """Nothing was run. Its argument is `ABSENT` or `BUSY`."""


class Cell:
    def __init__(
        self,
        request: int,
        paths: list[str],
        streams: list[int],
        environment: dict[bytes, bytes],
        mark: int,
        size: int,
    ) -> None:
        address, self.state, used = paths
        self.request = request
        self.used = environment[b"HOME"] + used[1:].encode()
        self.mark = mark
        self.connection = socket.socket(socket.AF_UNIX)
        self.lock = os.open(address + "-lock", os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o600)
        cause = BUSY
        try:
            os.lockf(self.lock, os.F_TLOCK, 0)
            cause = ABSENT
            self.end_if_other_python(address, python_of(environment[b"HOME"] + b"/.ak-sandbox/project"))
            message = marshal.dumps((environment, mark, size))
            self.connection.settimeout(1)
            self.connection.connect(address)
            send_descriptors(self.connection, len(message).to_bytes(4, "big"), streams)
            self.connection.sendall(message)
        except OSError:
            self.close()
            raise UnavailableError(cause) from None

    def end_if_other_python(self, address: str, wanted: bytes) -> None:
        """End an interpreter that cannot import what the last project has, so that another is started."""
        if not os.access(ROOT, os.F_OK) or not os.access(address, os.F_OK) or not (pid := self.recorded(0)):
            return
        running = f"/proc/{pid}/exe"
        is_other = (
            os.stat(running)[1:3] != os.stat(wanted)[1:3]
            if wanted
            else os.readlink(running).startswith(f"{ROOT}/")
        )
        if is_other:
            os.unlink(address)
            os.kill(pid, signal.SIGKILL)

    def close(self) -> None:
        self.connection.close()
        os.close(self.lock)

    def recorded(self, index: int) -> int | None:
        """The interpreter's id, or at index 1 its exit code. Its parent may need a moment to write either."""
        for _ in range(100):
            try:
                return int(read_file(self.state, 64).split()[index])
            except (IndexError, ValueError):
                time.sleep(0.002)
        return None

    def answer(self) -> int | None:
        """The call's exit code, or None if the interpreter has ended."""
        try:
            return (self.connection.recv(1) or [None])[0]
        except OSError:
            return None

    def finish(self) -> int:
        """Return the call's exit code, and tell the worker if the variables have gone with it."""
        code = self.answer()
        if code is None:
            send(INTERPRETER, self.request, bytes([ENDED]))
            attempt(os.unlink, self.used)  # The next call need not say so again.
            code = self.recorded(1)
        return 137 if code is None else code & 0xFF

    def kill_started(self, interpreter: int | None) -> bool:
        """Kill the processes that have the call's mark, and return whether there were any."""
        return kill_marked(self.mark, interpreter)

    def interrupt(self) -> bool:
        """End the call, by ending the interpreter if need be. Return whether nothing of it is left."""
        pid, code = self.recorded(0), None
        if not pid or pid <= 1:
            return False
        try:
            for _ in range(INTERRUPTS):
                os.kill(pid, signal.SIGINT)
                self.kill_started(pid)
                if ready([(self.connection.fileno(), select.POLLIN, bool)], INTERRUPT_SECONDS * 1000):
                    code = self.answer()
                    break
            else:
                os.kill(pid, signal.SIGKILL)
        except OSError:
            pass
        if code is None:
            send(INTERPRETER, self.request, bytes([ENDED]))
        deadline = time.monotonic() + 0.5
        while self.kill_started(None if code is None else pid):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
        return True
