"""The resident runner: serves commands on its standard streams, in the frames of frame.rs.

It uses only the standard library of Python 3.8, and little of that, to start fast and stay small.
That is why `os` here is `posix`, which takes 2 ms less to import.

It is two processes. The server runs commands, as their subreaper, so that every descendant of a call
stays its own. When a call leaves processes behind, the server hands their pipes to its parent and
exits, and the parent forks a new one: so no later kill can reach them, and they can go on writing.

libc.py, frames.py, relay.py, spawn.py, starvation.py, disk.py, jobs.py and cell.py are sent ahead of this file, which uses their names.
"""

# ruff: noqa: F821
import _signal as signal
import _socket as socket
import posix as os
import resource
import select
import sys
import time

PIPE_CAPACITY = 1 << 20
PR_SET_CHILD_SUBREAPER = 36
DISK_WATCHER_ADDRESS = "\0ak-sandbox-disk-1"
DISK_IS_LOW, JOBS_ENDED = b"\0", b"\1"
IDLE_SECONDS, MAX_STREAMS = map(int, sys.argv[1:3])
WORKSPACE, SCRATCH, USED_STAMP = sys.argv[3:6]
INTERPRETER_PATHS = sys.argv[6:9]

prctl = c_function("prctl")


def reap(command=None):
    """Return whether any child is left, and the wait status of `command` if it has ended."""
    ended = None
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return False, ended
        if pid == 0:
            return True, ended
        if pid == command:
            ended = status


def kill_descendants(seconds):
    """Orphans come to the subreaper, so once it has no children, nothing of the call is left."""
    deadline, me = time.monotonic() + seconds, str(os.getpid()).encode()
    while reap()[0]:
        if time.monotonic() > deadline:
            return False
        for name in filter(str.isdigit, reversed(os.listdir("/proc"))):
            try:
                with open(f"/proc/{name}/stat", "rb") as file:
                    _, parent, group = file.read().rpartition(b")")[2].split()[:3]
                if parent == me:
                    os.killpg(int(group), signal.SIGKILL)
            except (OSError, ValueError):
                pass
        time.sleep(0.001)
    return True


class Server:
    def __init__(self, parent, environment, has_background):
        # The home folder of a call whose result the agent reads, and whether such a call has looked for ended jobs.
        self.agents_home, self.knows_jobs = None, False
        self.parent, self.environment, self.has_background = parent, environment, has_background
        self.is_subreaper = prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
        self.handlers = {b"P": lambda _: send(b"P"), b"R": self.run, b"I": self.take_input, b"K": self.kill}
        self.relay = Relay(MAX_STREAMS)
        self.handlers.update(self.relay.handlers)
        self.command, self.outputs, self.input, self.backlog, self.input_left = None, {}, None, bytearray(), 0
        self.cell = None
        self.wakeup, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGALRM, self.give_up)

    def is_idle(self):
        return self.command is None and self.cell is None

    def give_up(self, *_):
        """The worker has gone, or has been silent for longer than it ever would be."""
        try:
            self.kill_call(30)
        finally:
            os._exit(1)

    def watched(self):
        """Each descriptor to wait for, with its events and what to do then."""
        # With no events it still wakes on a hang-up.
        yield 0, select.POLLIN if len(self.backlog) < 4 * CHUNK else 0, self.take_request
        yield self.wakeup, select.POLLIN, self.check_exit
        if self.cell:
            yield self.cell.connection.fileno(), select.POLLIN, lambda _: self.finish(self.cell.finish())
        for pipe in self.outputs:
            yield pipe, select.POLLIN, self.forward
        if self.backlog:
            yield self.input, select.POLLOUT, self.feed
        yield from self.relay.watched()

    def serve(self):
        signal.alarm(IDLE_SECONDS)
        try:
            while True:
                for descriptor, action in ready(self.watched(), self.watch_memory()):
                    # An action that opens or closes descriptors makes the rest of the list stale.
                    if action(descriptor):
                        break
        finally:
            self.give_up()

    def watch_memory(self):
        """Kill a crowd of processes before the kernel kills the container. Return the milliseconds to wait."""
        if self.is_idle():
            return None
        if time.monotonic() >= self.next_look:
            free = free_memory()
            if is_crowded(free):
                # One system call, so it stops the growth at once.
                kill_group(self.command or self.cell.recorded(0) or 1 << 30)
                send(b"S", bytes([BY_MEMORY]))
                kill_background({os.getpid(), os.getppid()})
            self.next_look = time.monotonic() + min(max(free / BYTES_A_SECOND, 0.01), 60)
        return max(self.next_look - time.monotonic(), 0) * 1000

    def take_request(self, _):
        header = receive(5)
        self.handlers[header[:1]](receive(int.from_bytes(header[1:], "big")))
        if self.is_idle():
            signal.alarm(IDLE_SECONDS)
        return True

    def run(self, body):
        lock_limit, seconds, is_sealed, is_agents, input_size, count, *fields = body.split(b"\0")
        # Another worker may still serve the sandbox under an earlier policy.
        for held in displace_link(b"-") if int(is_sealed) else ():
            held.close()
        environment = dict(self.environment)
        prepare(environment, int(lock_limit))
        self.agents_home = environment[b"HOME"] if int(is_agents) else None
        if self.agents_home and not self.knows_jobs:
            self.knows_jobs = True
            if have_jobs_ended(self.agents_home):
                post(b"N", JOBS_ENDED)
        for name, value in (entry.split(b"=", 1) for entry in fields[: int(count)]):
            environment[name] = value
            if not value:
                del environment[name]
        argv = fields[int(count) :]
        signal.alarm(int(seconds))
        if self.has_background and argv:
            self.kill_background_if_exhausted()
        self.input_left, self.next_look = int(input_size), time.monotonic() + 0.02
        stdin, self.input = os.pipe() if self.input_left else (os.open("/dev/null", os.O_RDONLY), None)
        (stdout, child_stdout), (stderr, child_stderr) = os.pipe(), os.pipe()
        self.outputs = {stdout: b"O", stderr: b"E"}
        for descriptor in filter(None, (stdout, stderr, self.input)):
            os.set_blocking(descriptor, False)
        streams = (stdin, child_stdout, child_stderr)
        try:
            if argv:
                self.command = spawn(argv, environment, streams)
                # So that the command, and not the container or the runner, goes when memory runs out.
                write_file(f"/proc/{self.command}/oom_score_adj", b"1000")
            else:
                self.cell = Cell(INTERPRETER_PATHS, streams, environment, int(lock_limit), self.input_left)
            stamp(b"running")
        except UnavailableError as cause:
            send(b"V", bytes(cause.args))
            self.end_call()
            send(b"X", bytes(4))
        except OSError as error:
            send(
                b"E", b"could not start %.200s: %s\n" % ((argv or [b"the code"])[0], error.strerror.encode())
            )
            self.end_call()
            send(b"X", (127 if isinstance(error, FileNotFoundError) else 126).to_bytes(4, "big"))
        for descriptor in streams:
            os.close(descriptor)

    def kill_background_if_exhausted(self):
        cause = starved_by()
        if cause and kill_background({os.getpid(), os.getppid()}):
            send(b"S", bytes([cause]))
            kill_descendants(1)
            # The first process needs a moment to reap the rest.
            deadline = time.monotonic() + 1
            while starved_by() and time.monotonic() < deadline:
                time.sleep(0.01)

    def take_input(self, chunk):
        if self.input is not None:
            self.backlog += chunk

    def feed(self, _):
        try:
            written = os.write(self.input, self.backlog)
        except BlockingIOError:
            return False
        except OSError:
            written = self.input_left
        del self.backlog[:written]
        self.input_left -= written
        if self.input_left <= 0:
            self.close_input()
        return True

    def close_input(self):
        if self.input is not None:
            os.close(self.input)
        self.input, self.backlog = None, bytearray()

    def forward(self, pipe):
        """Send what `pipe` has. Return whether it has ended, or None if it had nothing yet."""
        try:
            chunk = os.read(pipe, CHUNK)
        except BlockingIOError:
            return None
        if chunk:
            send(self.outputs[pipe], chunk)
        else:
            del self.outputs[pipe]
            os.close(pipe)
        return not chunk

    def drain(self, grace):
        """Send what the command left. Output may trail its exit by `grace`, as from `> >(tee log)`."""
        deadline = time.monotonic() + grace
        for pipe in list(self.outputs):
            for _ in range(PIPE_CAPACITY // CHUNK + 2):
                ended = self.forward(pipe)
                if ended is None:
                    poll = select.poll()
                    poll.register(pipe, select.POLLIN)
                    ended = not poll.poll(max(deadline - time.monotonic(), 0) * 1000)
                if ended:
                    break

    def check_exit(self, _):
        os.read(self.wakeup, CHUNK)
        _, status = reap(self.command)
        if status is None:
            return False
        return self.finish(os.WEXITSTATUS(status) if os.WIFEXITED(status) else 128 + os.WTERMSIG(status))

    def finish(self, code):
        self.drain(0.05)
        # The interpreter may fill the memory, since the kernel kills that first.
        if not self.cell and (self.has_background or reap()[0]):
            self.kill_background_if_exhausted()
        leaves_something = bool(self.outputs) or reap()[0]
        self.take_stock(code, leaves_something)
        if leaves_something:
            pipes = b"".join(pipe.to_bytes(4, sys.byteorder) for pipe in self.outputs)
            self.parent.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, pipes)] if pipes else [])
        send(b"X", code.to_bytes(4, "big"))
        self.end_call()
        if leaves_something:
            os._exit(0)
        return True

    def take_stock(self, code, leaves_something):
        """Tell of a writer that was stopped, and keep the note of background processes true."""
        if (self.agents_home and remove(DISK_MARK)) or (code and is_file_size_limited()):
            post(b"N", DISK_IS_LOW)
        if self.agents_home and leaves_something:
            note_jobs(self.agents_home)
        elif self.agents_home and self.has_background:
            forget_finished_jobs(self.agents_home)

    def kill_call(self, seconds):
        if self.cell is None:
            return kill_descendants(seconds) and self.is_subreaper
        # So that the interpreter does not wait for its output to be read.
        self.close_streams()
        return self.cell.interrupt()

    def kill(self, _):
        is_confirmed = self.is_idle() or self.kill_call(1)
        if is_confirmed:
            self.end_call()
        send(b"K", bytes([is_confirmed]))

    def close_streams(self):
        while self.outputs:
            os.close(self.outputs.popitem()[0])
        self.close_input()

    def end_call(self):
        self.close_streams()
        if self.cell:
            self.cell.close()
        self.relay.close()
        stamp(b"")
        self.command = self.cell = None
        signal.alarm(IDLE_SECONDS)


def prepare(environment, lock_limit):
    """What the launcher of a plain exec does, in toolbox.rs."""
    if not os.access(environment.get(b"HOME", b""), os.W_OK):
        environment[b"HOME"] = SCRATCH.encode()
    for step in (
        lambda: os.access(WORKSPACE, os.F_OK) or os.mkdir(WORKSPACE),
        lambda: os.access(WORKSPACE, os.X_OK) or os.chmod(WORKSPACE, os.stat(WORKSPACE).st_mode | 0o700),
        lambda: os.chdir(WORKSPACE),
        lambda: resource.setrlimit(RLIMIT_LOCKS, (lock_limit, resource.getrlimit(RLIMIT_LOCKS)[1])),
    ):
        try:  # noqa: SIM105 (contextlib is slow to import)
            step()
        except (OSError, ValueError):
            pass
    home, path = environment[b"HOME"], environment.get(b"PATH", b"/bin:/usr/bin").split(b":")
    overlay = home + b"/.ak-sandbox/venv"
    if is_folder(overlay + b"/site") and overlay + b"/bin" not in path:
        path.insert(0, overlay + b"/bin")
        environment[b"PYTHONPATH"] = b":".join(
            filter(None, (overlay + b"/site", environment.get(b"PYTHONPATH")))
        )
    scripts = (home + b"/.local/bin", WORKSPACE.encode() + b"/node_modules/.bin")
    path += [folder for folder in scripts if is_folder(folder) and folder not in path]
    # `posix_spawnp` searches this process's own PATH.
    os.putenv(b"PATH", b":".join(path))
    environment[b"PATH"] = b":".join(path)


def is_folder(path):
    return os.access(path + b"/", os.F_OK)


def stamp(content):
    """Record the start or the end of a call, by which its idle time is told."""
    write_file(USED_STAMP, content)


def disk_watch():
    """A workspace in memory has a size of its own, and in bubblewrap the first process keeps the watch."""
    if read_process(1, "comm") == b"ak-init\n" or file_system_of(WORKSPACE) == b"tmpfs":
        return None
    return DiskWatch(WORKSPACE)


def keep_pipes(pipes, disk, server=None):
    """Discard what background processes write, until `server` exits or, with none, until they all have."""
    next_look = 0
    while server or pipes or (disk and has_jobs()):
        if disk and time.monotonic() >= next_look:
            next_look = time.monotonic() + disk.look()
        poll = select.poll()
        for descriptor in [*pipes, server.fileno()] if server else pipes:
            poll.register(descriptor, select.POLLIN)
        for descriptor, _ in poll.poll(max(next_look - time.monotonic(), 0) * 1000 if disk else None):
            if descriptor not in pipes:
                message, rights, _, _ = server.recvmsg(1, socket.CMSG_SPACE(8))
                if not message:
                    return
                pipes.update(pipe for _, _, data in rights for pipe in memoryview(data).cast("i"))
                continue
            try:
                if not os.read(descriptor, CHUNK):
                    pipes.remove(descriptor)
                    os.close(descriptor)
            except BlockingIOError:
                pass


def main():
    if not hasattr(os, "posix_spawnp"):
        sys.exit("the runner needs Python 3.8")
    # Python has changed its own copy, to set a locale.
    with open("/proc/self/environ", "rb") as file:
        environment = dict(entry.split(b"=", 1) for entry in file.read().split(b"\0") if entry.find(b"=") > 0)
    greet(b"ak-runner")
    # The first process, its sleep and the runner are always there.
    pipes, status, has_background = set(), 0, count_processes() > 3
    disk = disk_watch()
    while status == 0:
        ours, theirs = socket.socketpair()
        server = os.fork()
        if server == 0:
            ours.close()
            for pipe in pipes:
                os.close(pipe)
            Server(theirs, environment, has_background).serve()
        theirs.close()
        keep_pipes(pipes, disk, ours)
        ours.close()
        status, has_background = os.waitpid(server, 0)[1], True
    try:
        send(b"B")
    finally:
        # Background processes may write for long after this channel has closed. One runner stays to watch them.
        watcher = listen_at(DISK_WATCHER_ADDRESS, socket.AF_UNIX)
        keep_pipes(pipes, disk if watcher else None)


main()
