"""The first process of a bubblewrap sandbox. bwrap cannot start a program in a live one, so this does.

Workers connect to the socket that is its standard input. It exits when none has been for its linger time and no job
is running, which ends every process in the sandbox. Nothing inside can signal it, trace it or reach the socket.
"""

from __future__ import annotations

import _signal as signal
import _socket as socket
import posix as os
import resource
import select
import sys
import time

from ak_guest.disk import DiskWatch
from ak_guest.libc import c_function
from ak_guest.sockets import accept, receive_descriptors
from ak_guest.system import RLIMIT_LOCKS, attempt, exit_code, kill, name_of, pids

PR_SET_DUMPABLE, PR_SET_NAME, PR_CAPBSET_DROP = 4, 15, 24
LANDLOCK_CREATE_RULESET, LANDLOCK_RESTRICT_SELF, SCOPE_ABSTRACT_SOCKETS = 444, 446, 1
WORKSPACE = "/workspace"
LOOK_MILLISECONDS = 1000

prctl, capset, syscall = map(c_function, ("prctl", "capset", "syscall"))


def close_all_but_streams() -> None:
    # Not as one range: a Python that was built for an old C library, as conda's is, would try every number.
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2:
            os.closerange(descriptor, descriptor + 1)


def confine(user: int, group: int, shares_network: bool) -> None:
    # The application may have left descriptors open to its children, such as a server's socket.
    close_all_but_streams()
    if os.getuid() != user:
        for capability in range(64):
            prctl(PR_CAPBSET_DROP, capability, 0, 0, 0)
        try:
            os.setgroups([])
            os.setresgid(group, group, group)
            os.setresuid(user, user, user)
        except OSError as error:
            sys.exit(f"could not change user: {error.strerror}")
        # A change of user keeps the inheritable capabilities.
        if capset((0x20080522).to_bytes(4, sys.byteorder) + bytes(4), bytes(24)) != 0:
            sys.exit("could not drop capabilities")
    if shares_network:
        # Abstract sockets belong to the network. Linux 6.12 and later can hide them.
        scope = bytes(16) + SCOPE_ABSTRACT_SOCKETS.to_bytes(8, sys.byteorder)
        ruleset = syscall(LANDLOCK_CREATE_RULESET, scope, len(scope), 0)
        if ruleset >= 0:
            syscall(LANDLOCK_RESTRICT_SELF, ruleset, 0)
            os.close(ruleset)
    if prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) != 0:
        sys.exit("this Python has no ctypes, which confining a sandbox needs")
    prctl(PR_SET_NAME, b"ak-init", 0, 0, 0)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.umask(0o022)
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def become(connection: socket.socket, streams: list[int], is_runner: bool, max_processes: int) -> None:
    """In a new child: read a request, and become its program. A runner is this interpreter, to start sooner."""
    size, request = int.from_bytes(connection.recv(4, socket.MSG_WAITALL), "big"), b""
    while len(request) < size:
        request += connection.recv(size - len(request)) or os._exit(126)
    lock_limit, *argv = request.split(b"\0")
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    close_all_but_streams()
    os.setsid()
    # Not for this process's parent, which must be able to start a killer.
    allowed = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    most = max_processes if allowed == resource.RLIM_INFINITY else min(max_processes, allowed)
    resource.setrlimit(resource.RLIMIT_NPROC, (most, most))
    if is_runner:
        resource.setrlimit(RLIMIT_LOCKS, (int(lock_limit), resource.getrlimit(RLIMIT_LOCKS)[1]))
        prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)
        loader, *sys.argv[1:] = (word.decode() for word in argv)
        exec(loader, {"__name__": "__main__"})
        os._exit(0)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    from os import execvp  # Only here, since it would add 2 ms to the sandbox's start.

    execvp(argv[0], argv)


def start(connection: socket.socket, streams: list[int], is_runner: bool, max_processes: int) -> int | None:
    """Return the new process's id, or None if there is no room for one."""
    try:
        child = os.fork()
    except OSError:
        child = None
    if child == 0:
        try:
            become(connection, streams, is_runner, max_processes)
        except BaseException as error:
            os.write(2, f"{error}\n".encode(errors="replace"))
        finally:
            os._exit(127)
    return child


def answer(connection: socket.socket, data: bytes) -> None:
    attempt(connection.send, data, socket.MSG_DONTWAIT)


class Init:
    def __init__(self, max_processes: int, linger_seconds: int, job_seconds: int) -> None:
        self.job_seconds = job_seconds
        self.max_processes = max_processes
        self.linger_seconds = linger_seconds
        self.listener = socket.socket(fileno=0)
        self.connections: dict[int, socket.socket] = {}
        self.children: dict[int, socket.socket] = {}
        self.wakeup, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self.disk = DiskWatch(WORKSPACE)
        self.next_look = 0.0
        self.poll = select.poll()
        for descriptor in (0, self.wakeup):
            self.poll.register(descriptor, select.POLLIN)

    def serve(self) -> None:
        self.accept()
        while self.connections or self.is_joined():
            for descriptor, _ in self.poll.poll(self.keep_watch()):
                if descriptor == 0:
                    self.accept()
                elif descriptor == self.wakeup:
                    self.reap()
                else:
                    self.take_request(self.connections[descriptor])

    def keep_watch(self) -> float:
        """Look at the disk when that is due, and end if the sandbox's directory is gone. Return the milliseconds to wait."""
        if time.monotonic() >= self.next_look:
            if os.stat(WORKSPACE).st_nlink == 0:
                os._exit(0)
            self.next_look = time.monotonic() + self.disk.look()
        return max(self.next_look - time.monotonic(), 0) * 1000

    def is_joined(self) -> bool:
        """Wait for another worker, while only reaping."""
        began = time.monotonic()
        # Any process can take a supervisor's name, so that counts only for as long as a job may run.
        while (waited := time.monotonic() - began) < self.linger_seconds or (
            waited < self.job_seconds and b"ak-job" in map(name_of, pids())
        ):
            if 0 in dict(self.poll.poll(min(LOOK_MILLISECONDS, self.keep_watch()))):
                return True
            self.reap()
        return False

    def accept(self) -> None:
        connection = accept(self.listener)
        self.connections[connection.fileno()] = connection
        self.poll.register(connection.fileno(), select.POLLIN)

    def take_request(self, connection: socket.socket) -> None:
        """A request starts with a byte for its kind: to stay attached, to kill all, to end, or to start a program."""
        try:
            kind, streams = receive_descriptors(connection, 1)
        except OSError:
            kind, streams = b"", []
        if kind == b"A":
            answer(connection, kind)
        elif kind == b"Q":
            os._exit(0)
        elif kind == b"K":
            kill(-1)
            answer(connection, kind)
        elif kind in (b"E", b"R") and (child := start(connection, streams, kind == b"R", self.max_processes)):
            self.children[child] = connection
            # The child reads the rest. With no events, a hang-up still wakes the loop.
            self.poll.modify(connection.fileno(), 0)
        else:
            answer(connection, (126).to_bytes(4, "big"))
            self.poll.unregister(connection.fileno())
            del self.connections[connection.fileno()]
            connection.close()
        for stream in streams:
            os.close(stream)

    def reap(self) -> None:
        try:
            os.read(self.wakeup, 4096)
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if connection := self.children.pop(ended[0], None):
                    answer(connection, exit_code(ended[1]).to_bytes(4, "big"))
        except (ChildProcessError, BlockingIOError):
            pass


def main() -> None:
    user, group, max_processes, shares_network, linger_seconds, job_seconds = map(int, sys.argv[1:7])
    confine(user, group, bool(shares_network))
    # The worker has stopped reading them by the time that anything else could write.
    for stream in (1, 2):
        os.dup2(os.open("/dev/null", os.O_WRONLY), stream)
    Init(max_processes, linger_seconds, job_seconds).serve()
    os._exit(0)
