"""The sandbox's end of a link: a relay that stays between calls. link.rs is the other end.

Each worker starts its own. They hand one listening socket on to the worker that has the latest call, so the
port that a background process was given goes on working.
"""

from __future__ import annotations

import _signal as signal
import _socket as socket
import posix as os
import select
import sys
import time

from ak_guest.frames import HANDED_OVER, PING, greet, next_frame, ready, send
from ak_guest.relay import Relay
from ak_guest.setup_files import SetupFiles
from ak_guest.sockets import LINK_ADDRESS, accept, displace_link, listen_at, send_descriptors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from ak_guest.frames import Watch

READ_AHEAD = 4096


class Link(Relay):
    refuses_excess = True

    def __init__(
        self, port: int, max_streams: int, silence_seconds: int, rules: bytes, setup: SetupFiles
    ) -> None:
        super().__init__(max_streams)
        self.port = port
        self.silence_seconds = silence_seconds
        self.rules = rules
        self.setup = setup
        self.control: socket.socket | None = None

    def listen(self, number: int) -> None:
        if not self.listener:
            self.take_over()
        self.setup.restore()
        super().listen(number)

    def take_over(self) -> None:
        """If the port cannot be had, as when its holder is stopped, `listen` takes any other."""
        for _ in range(2):
            held = displace_link(self.rules)
            if len(held) == 2:
                self.control, self.listener = held
                for listener in held:
                    listener.setblocking(False)
                return
            self.control = listen_at(LINK_ADDRESS, socket.AF_UNIX)
            if self.control:
                self.listener = listen_at(("127.0.0.1", self.port))
                return
            time.sleep(0.05)

    def hand_over(self, _: int) -> None:
        if not (self.control and self.listener):
            return
        try:
            caller = accept(self.control)
        except OSError:
            return
        try:
            caller.settimeout(1)
            rules = caller.recv(len(self.rules))
            send_descriptors(caller, b".", [self.control.fileno(), self.listener.fileno()])
        except OSError:
            return
        finally:
            caller.close()
        if rules != self.rules:
            os._exit(0)
        self.control.close()
        self.listener.close()
        self.control = self.listener = None
        send(HANDED_OVER, 0)

    def answer_ping(self, number: int) -> None:
        if not self.listener and not self.streams:
            os._exit(0)
        self.setup.restore()
        send(PING, number)

    def take_requests(self, _: int) -> None:
        """No other process reads this stream, so one read can take several small frames."""
        unread = os.read(0, READ_AHEAD)
        if not unread:
            raise EOFError
        while unread:
            kind, number, body, unread = next_frame(unread)
            if kind == PING:
                self.answer_ping(number)
            else:
                self.take(kind, number, body)
        signal.alarm(self.silence_seconds)

    def watched(self) -> Iterator[Watch]:
        yield 0, select.POLLIN, self.take_requests
        yield from super().watched()
        # Last, since it closes the listener.
        if self.control and self.listener:
            yield self.control.fileno(), select.POLLIN, self.hand_over

    def serve(self) -> None:
        signal.alarm(self.silence_seconds)
        while True:
            for descriptor, action in ready(self.watched()):
                action(descriptor)


def main() -> None:
    os.chdir("/")
    greet(b"ak-link")
    port, max_streams, silence_seconds = map(int, sys.argv[1:4])
    try:
        Link(port, max_streams, silence_seconds, sys.argv[4].encode(), SetupFiles(sys.argv[5:])).serve()
    except (EOFError, BrokenPipeError):
        os._exit(0)
