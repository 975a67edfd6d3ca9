"""One call of the stateful interpreter, as the runner makes it. exec/python/interpreter.py is the other end."""

# ruff: noqa: F821 (frames.py and starvation.py are sent ahead of this file)
import _signal as signal
import _socket as socket
import marshal
import posix as os
import resource
import select
import sys
import time

# What a call can find of the interpreter. frame.rs has the same codes.
ABSENT, BUSY, ENDED = 0, 1, 2
RLIMIT_LOCKS = 10
INTERRUPTS, INTERRUPT_SECONDS = 4, 0.5


class UnavailableError(Exception):
    """Nothing was run. Its argument is `ABSENT` or `BUSY`."""


class Cell:
    def __init__(self, paths, streams, environment, mark, size):
        address, self.state, used = paths
        self.used, self.mark = environment[b"HOME"] + used[1:].encode(), mark
        self.connection = socket.socket(socket.AF_UNIX)
        self.lock = os.open(address + "-lock", os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o600)
        cause = BUSY
        try:
            os.lockf(self.lock, os.F_TLOCK, 0)
            cause, request = ABSENT, marshal.dumps((environment, mark, size))
            self.connection.settimeout(1)
            self.connection.connect(address)
            rights = b"".join(stream.to_bytes(4, sys.byteorder) for stream in streams)
            self.connection.sendmsg(
                [len(request).to_bytes(4, "big")], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)]
            )
            self.connection.sendall(request)
        except OSError:
            self.close()
            raise UnavailableError(cause) from None

    def close(self):
        self.connection.close()
        os.close(self.lock)

    def recorded(self, index):
        """The interpreter's id, or at index 1 its exit code. Its parent may need a moment to write either."""
        for _ in range(100):
            try:
                with open(os.open(self.state, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                    return int(file.read(64).split()[index])
            except (OSError, IndexError, ValueError, AttributeError):
                time.sleep(0.002)
        return None

    def answer(self):
        """The call's exit code, or None if the interpreter has ended."""
        try:
            return (self.connection.recv(1) or [None])[0]
        except OSError:
            return None

    def finish(self):
        """Return the call's exit code, and tell the worker if the variables have gone with it."""
        code = self.answer()
        if code is None:
            send(b"V", bytes([ENDED]))
            try:  # noqa: SIM105 (contextlib is slow to import)
                os.unlink(self.used)  # The next call need not say so again.
            except OSError:
                pass
            code = self.recorded(1)
        return 137 if code is None else code & 0xFF

    def kill_started(self, interpreter):
        """Kill the processes that have the call's mark, and return whether there were any."""
        found = False
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            try:
                if (
                    pid not in (interpreter, os.getpid())
                    and resource.prlimit(pid, RLIMIT_LOCKS)[0] == self.mark
                ):
                    with open(f"/proc/{pid}/stat", "rb") as file:
                        found |= file.read().rpartition(b")")[2].split()[0] != b"Z"
                    os.kill(pid, signal.SIGKILL)
            except (OSError, IndexError):
                pass
        return found

    def interrupt(self):
        """End the call, by ending the interpreter if need be. Return whether nothing of it is left."""
        pid, code = self.recorded(0), None
        if not pid or pid <= 1:
            return False
        try:
            for _ in range(INTERRUPTS):
                os.kill(pid, signal.SIGINT)
                self.kill_started(pid)
                if ready([(self.connection.fileno(), select.POLLIN, None)], INTERRUPT_SECONDS * 1000):
                    code = self.answer()
                    break
            else:
                os.kill(pid, signal.SIGKILL)
        except OSError:
            pass
        if code is None:
            send(b"V", bytes([ENDED]))
        deadline = time.monotonic() + 0.5
        while self.kill_started(None if code is None else pid):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.001)
        return True
