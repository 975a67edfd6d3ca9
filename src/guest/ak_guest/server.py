"""Runs one command at a time, as its subreaper, so that every descendant of a call stays its own."""

from __future__ import annotations

import _signal as signal
import _socket as socket
import posix as os
import select
import time

from ak_guest import frames
from ak_guest.background import forget_finished, has_background_ended, has_other_processes, note_background
from ak_guest.cell import Cell, UnavailableError
from ak_guest.conda_places import hook_python, prepare_interpreter
from ak_guest.descendants import adopt_orphans, kill_descendants, reap
from ak_guest.disk import DISK_MARK, is_file_size_limited
from ak_guest.frames import CHUNK
from ak_guest.relay import Relay
from ak_guest.sockets import displace_link, send_descriptors
from ak_guest.spawn import spawn
from ak_guest.starvation import (
    BY_MEMORY,
    BYTES_A_SECOND,
    free_memory,
    is_crowded,
    kill_background,
    starved_by,
)
from ak_guest.surroundings import (
    Settings,
    choose_shell,
    give_git_an_identity,
    prepare,
    use_project,
    use_script_shell,
)
from ak_guest.system import attempt, exit_code, kill_group, write_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

PIPE_CAPACITY = 1 << 20
DISK_IS_LOW, BACKGROUND_ENDED = b"\0", b"\1"


class Server:
    def __init__(
        self, settings: Settings, parent: socket.socket, environment: dict[bytes, bytes], has_background: bool
    ) -> None:
        self.settings = settings
        self.parent = parent
        self.environment = environment
        self.has_background = has_background
        self.has_counted = False
        self.is_subreaper = adopt_orphans()
        self.relay = Relay(settings.max_streams)
        # The home folder of a call whose result the agent reads, and whether such a call has looked for background processes that a restart ended.
        self.agents_home: bytes | None = None
        self.knows_background = False
        # The id of the latest request to run, and what runs for it: a process, or the interpreter.
        self.request = 0
        self.command: int | None = None
        self.cell: Cell | None = None
        self.outputs: dict[int, bytes] = {}
        self.input: int | None = None
        self.backlog = bytearray()
        self.input_left = 0
        self.next_look = 0.0
        self.wakeup, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGALRM, self.give_up)

    def send(self, kind: bytes, body: bytes) -> None:
        frames.send(kind, self.request, body)

    def is_idle(self) -> bool:
        return self.command is None and self.cell is None

    def give_up(self, *_: object) -> None:
        """The worker has gone, or has been silent for longer than it ever would be."""
        try:
            self.kill_call(30)
        finally:
            os._exit(1)

    def watched(self) -> Iterator[frames.Watch]:
        """Each descriptor to wait for, with its events and what to do then."""
        # With no events it still wakes on a hang-up.
        yield 0, select.POLLIN if len(self.backlog) < 4 * CHUNK else 0, self.take_request
        yield self.wakeup, select.POLLIN, self.check_exit
        if cell := self.cell:
            yield cell.connection.fileno(), select.POLLIN, lambda _: self.finish(cell.finish())
        for pipe in self.outputs:
            yield pipe, select.POLLIN, self.forward
        if self.backlog and self.input is not None:
            yield self.input, select.POLLOUT, self.feed
        yield from self.relay.watched()

    def serve(self) -> None:
        signal.alarm(self.settings.idle_seconds)
        try:
            while True:
                for descriptor, action in frames.ready(self.watched(), self.watch_memory()):
                    # An action that opens or closes descriptors makes the rest of the list stale.
                    if action(descriptor):
                        break
        finally:
            self.give_up()

    def watch_memory(self) -> float | None:
        """Kill a crowd of processes before the kernel kills the container. Return the milliseconds to wait."""
        if self.is_idle():
            return None
        if time.monotonic() >= self.next_look:
            free = free_memory()
            if is_crowded(free):
                # One system call, so it stops the growth at once.
                if group := self.cell.recorded(0) if self.cell else self.command:
                    kill_group(group)
                self.send(frames.STARVED, bytes([BY_MEMORY]))
                kill_background({os.getpid(), os.getppid()})
            self.next_look = time.monotonic() + min(max(free / BYTES_A_SECOND, 0.01), 60)
        return max(self.next_look - time.monotonic(), 0) * 1000

    def take_request(self, _: int) -> bool:
        kind, number, body, _unread = frames.next_frame()
        if kind == frames.PING:
            frames.send(frames.PING, number)
        elif kind == frames.RUN:
            self.request = number
            self.run(frames.read_fields(body))
        elif kind == frames.INPUT:
            self.take_input(number, body)
        elif kind == frames.KILL:
            self.kill(number)
        else:
            self.relay.take(kind, number, body)
        if self.is_idle():
            signal.alarm(self.settings.idle_seconds)
        return True

    def run(self, fields: dict[bytes, list[bytes]]) -> None:
        lock_limit = int(fields[b"mark"][0])
        # Another worker may still serve the sandbox under an earlier policy.
        for held in displace_link(b"-") if b"is_sealed" in fields else ():
            held.close()
        environment = dict(self.environment)
        prepare(self.settings, environment, lock_limit)
        self.agents_home = environment[b"HOME"] if b"is_agents" in fields else None
        if self.agents_home and not self.knows_background:
            self.knows_background = True
            give_git_an_identity(self.agents_home)
            if has_background_ended(self.agents_home):
                frames.post(frames.LOST, self.request, BACKGROUND_ENDED)
        for name, value in (entry.split(b"=", 1) for entry in fields.get(b"variable", ())):
            environment[name] = value
            if not value:
                del environment[name]
        argv = fields.get(b"argument", [])
        if self.agents_home:
            use_project(environment, argv)
            use_script_shell(environment)
            hook_python(environment)
            choose_shell(environment, argv)
        prepare_interpreter(environment, argv)
        # `posix_spawnp` searches this process's own PATH.
        os.putenv(b"PATH", environment.get(b"PATH", b""))
        signal.alarm(int(fields[b"seconds"][0]))
        if self.has_background and argv:
            self.kill_background_if_exhausted()
        self.input_left = int(fields[b"input_bytes"][0])
        self.next_look = time.monotonic() + 0.02
        stdin, self.input = os.pipe() if self.input_left else (os.open("/dev/null", os.O_RDONLY), None)
        (stdout, child_stdout), (stderr, child_stderr) = os.pipe(), os.pipe()
        self.outputs = {stdout: frames.STDOUT, stderr: frames.STDERR}
        for descriptor in filter(None, (stdout, stderr, self.input)):
            os.set_blocking(descriptor, False)
        streams = [stdin, child_stdout, child_stderr]
        try:
            for folder in fields.get(b"folder", ()):
                os.chdir(folder)
            if argv:
                self.command = spawn(argv, environment, streams)
                # So that the command, and not the container or the runner, goes when memory runs out.
                write_file(f"/proc/{self.command}/oom_score_adj", b"1000")
            else:
                self.cell = Cell(
                    self.request,
                    self.settings.interpreter_paths,
                    streams,
                    environment,
                    lock_limit,
                    self.input_left,
                )
            self.settings.stamp(b"running")
        except UnavailableError as cause:
            self.send(frames.INTERPRETER, bytes(cause.args))
            self.end_call()
            self.send(frames.EXIT, bytes(4))
        except OSError as error:
            self.send(
                frames.STDERR,
                b"could not start %.200s: %s\n" % ((argv or [b"the code"])[0], str(error.strerror).encode()),
            )
            self.end_call()
            self.send(frames.EXIT, (127 if isinstance(error, FileNotFoundError) else 126).to_bytes(4, "big"))
        for descriptor in streams:
            os.close(descriptor)

    def kill_background_if_exhausted(self) -> None:
        cause = starved_by()
        if cause and kill_background({os.getpid(), os.getppid()}):
            self.send(frames.STARVED, bytes([cause]))
            kill_descendants(1)
            # The first process needs a moment to reap the rest.
            deadline = time.monotonic() + 1
            while starved_by() and time.monotonic() < deadline:
                time.sleep(0.01)

    def take_input(self, request: int, chunk: bytes) -> None:
        if request == self.request and self.input is not None:
            self.backlog += chunk

    def feed(self, pipe: int) -> bool:
        try:
            written = os.write(pipe, self.backlog)
        except BlockingIOError:
            return False
        except OSError:
            written = self.input_left
        del self.backlog[:written]
        self.input_left -= written
        if self.input_left <= 0:
            self.close_input()
        return True

    def close_input(self) -> None:
        if self.input is not None:
            os.close(self.input)
        self.input = None
        self.backlog = bytearray()

    def forward(self, pipe: int) -> bool | None:
        """Send what `pipe` has. Return whether it has ended, or None if it had nothing yet."""
        try:
            chunk = os.read(pipe, CHUNK)
        except BlockingIOError:
            return None
        if chunk:
            self.send(self.outputs[pipe], chunk)
        else:
            del self.outputs[pipe]
            os.close(pipe)
        return not chunk

    def drain(self, grace: float) -> None:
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

    def check_exit(self, _: int) -> bool:
        os.read(self.wakeup, CHUNK)
        _, status = reap(self.command)
        if status is None:
            return False
        return self.finish(exit_code(status))

    def finish(self, code: int) -> bool:
        self.drain(0.05)
        # The interpreter may fill the memory, since the kernel kills that first.
        if not self.cell and (self.has_background or reap()[0]):
            self.kill_background_if_exhausted()
        leaves_something = bool(self.outputs) or reap()[0]
        self.take_stock(code, leaves_something)
        if leaves_something:
            send_descriptors(self.parent, b".", list(self.outputs))
        self.send(frames.EXIT, code.to_bytes(4, "big"))
        self.end_call()
        if leaves_something:
            os._exit(0)
        # A link that started beside the runner may not have had its name yet.
        if self.has_background and not self.has_counted:
            self.has_background = has_other_processes(runners=2)
        self.has_counted = True
        return True

    def take_stock(self, code: int, leaves_something: bool) -> None:
        """Tell of a writer that was stopped, and keep the note of background processes true."""
        if (self.agents_home and attempt(os.unlink, DISK_MARK)) or (code and is_file_size_limited()):
            frames.post(frames.LOST, self.request, DISK_IS_LOW)
        if self.agents_home and leaves_something:
            note_background(self.agents_home)
        elif self.agents_home and self.has_background:
            forget_finished(self.agents_home)

    def kill_call(self, seconds: float) -> bool:
        if self.cell is None:
            return kill_descendants(seconds) and self.is_subreaper
        # So that the interpreter does not wait for its output to be read.
        self.close_streams()
        return self.cell.interrupt()

    def kill(self, request: int) -> None:
        # A request that was never run has nothing to kill, and nothing else is running either.
        is_confirmed = self.is_idle() or (request == self.request and self.kill_call(1))
        if is_confirmed:
            self.end_call()
        frames.send(frames.KILL, request, bytes([is_confirmed]))

    def close_streams(self) -> None:
        while self.outputs:
            os.close(self.outputs.popitem()[0])
        self.close_input()

    def end_call(self) -> None:
        self.close_streams()
        if self.cell:
            self.cell.close()
        self.relay.close()
        self.settings.stamp(b"")
        self.command = self.cell = None
        signal.alarm(self.settings.idle_seconds)
