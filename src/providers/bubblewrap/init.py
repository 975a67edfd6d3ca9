"""The first process of a bubblewrap sandbox. bwrap cannot start a program in a live one, so this does.

Workers connect to the socket that is its standard input. It exits when none has been for LINGER_SECONDS, which ends every
process in the sandbox. Nothing inside can signal it, trace it or reach the socket.
"""

# ruff: noqa: F821 (runner/libc.py and runner/disk.py come ahead of this file)
import _signal as signal
import _socket as socket
import posix as os
import resource
import select
import sys
import time

PR_SET_DUMPABLE, PR_SET_NAME, PR_CAPBSET_DROP = 4, 15, 24
LANDLOCK_CREATE_RULESET, LANDLOCK_RESTRICT_SELF, SCOPE_ABSTRACT_SOCKETS = 444, 446, 1
RLIMIT_LOCKS = 10
WORKSPACE = "/workspace"
USER, GROUP, MAX_PROCESSES, SHARES_NETWORK, LINGER_SECONDS = map(int, sys.argv[1:6])

prctl, capset, syscall = map(c_function, ("prctl", "capset", "syscall"))


def close_all_but_streams():
    # Not as one range: a Python that was built for an old C library, as conda's is, would try every number.
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2:
            os.closerange(descriptor, descriptor + 1)


def confine():
    # The application may have left descriptors open to its children, such as a server's socket.
    close_all_but_streams()
    if os.getuid() != USER:
        for capability in range(64):
            prctl(PR_CAPBSET_DROP, capability, 0, 0, 0)
        try:
            os.setgroups([])
            os.setresgid(GROUP, GROUP, GROUP)
            os.setresuid(USER, USER, USER)
        except OSError as error:
            sys.exit(f"could not change user: {error.strerror}")
        # A change of user keeps the inheritable capabilities.
        if capset((0x20080522).to_bytes(4, sys.byteorder) + bytes(4), bytes(24)) != 0:
            sys.exit("could not drop capabilities")
    if SHARES_NETWORK:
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


def become(connection, streams, is_runner):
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
    most = MAX_PROCESSES if allowed == resource.RLIM_INFINITY else min(MAX_PROCESSES, allowed)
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


def start(connection, streams, is_runner):
    """Return the new process's id, or None if there is no room for one."""
    try:
        child = os.fork()
    except OSError:
        child = None
    if child == 0:
        try:
            become(connection, streams, is_runner)
        except BaseException as error:
            os.write(2, f"{error}\n".encode(errors="replace"))
        finally:
            os._exit(127)
    return child


def answer(connection, data):
    try:  # noqa: SIM105 (contextlib is slow to import)
        connection.send(data, socket.MSG_DONTWAIT)
    except OSError:
        pass


class Init:
    def __init__(self):
        self.listener, self.connections, self.children = socket.socket(fileno=0), {}, {}
        self.wakeup, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self.disk, self.next_look = DiskWatch(WORKSPACE), 0
        self.poll = select.poll()
        for descriptor in (0, self.wakeup):
            self.poll.register(descriptor, select.POLLIN)

    def serve(self):
        self.accept()
        while self.connections or self.is_joined():
            for descriptor, _ in self.poll.poll(self.keep_watch()):
                if descriptor == 0:
                    self.accept()
                elif descriptor == self.wakeup:
                    self.reap()
                else:
                    self.take_request(self.connections[descriptor])

    def keep_watch(self):
        """Look at the disk when that is due, and end if the sandbox's directory is gone. Return the milliseconds to wait."""
        if time.monotonic() >= self.next_look:
            if os.stat(WORKSPACE).st_nlink == 0:
                os._exit(0)
            self.next_look = time.monotonic() + self.disk.look()
        return max(self.next_look - time.monotonic(), 0) * 1000

    def is_joined(self):
        """Wait for another worker, while only reaping."""
        deadline = time.monotonic() + LINGER_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            if 0 in dict(self.poll.poll(min(left * 1000, self.keep_watch()))):
                return True
            self.reap()
        return False

    def accept(self):
        descriptor, _ = self.listener._accept()
        self.connections[descriptor] = socket.socket(fileno=descriptor)
        self.poll.register(descriptor, select.POLLIN)

    def take_request(self, connection):
        """A request starts with a byte for its kind: to stay attached, to kill all, to end, or to start a program."""
        try:
            kind, rights, _, _ = connection.recvmsg(1, socket.CMSG_SPACE(12))
        except OSError:
            kind, rights = b"", []
        streams = [stream for _, _, data in rights for stream in memoryview(data).cast("i")]
        if kind == b"A":
            answer(connection, kind)
        elif kind == b"Q":
            os._exit(0)
        elif kind == b"K":
            try:  # noqa: SIM105
                os.kill(-1, signal.SIGKILL)
            except OSError:
                pass
            answer(connection, kind)
        elif kind in (b"E", b"R") and (child := start(connection, streams, kind == b"R")):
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

    def reap(self):
        try:
            os.read(self.wakeup, 4096)
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if connection := self.children.pop(ended[0], None):
                    code = os.waitstatus_to_exitcode(ended[1])
                    answer(connection, (code if code >= 0 else 128 - code).to_bytes(4, "big"))
        except (ChildProcessError, BlockingIOError):
            pass


confine()
# The worker has stopped reading them by the time that anything else could write.
for stream in (1, 2):
    os.dup2(os.open("/dev/null", os.O_WRONLY), stream)
Init().serve()
os._exit(0)
