"""Relays connections on the sandbox's loopback as numbered streams. tunnel.rs is the other end."""

from __future__ import annotations

import _socket as socket
import select
import sys

from ak_guest.frames import CHUNK, CLOSE, DATA, DELIVERED, FINISH, LISTEN, OPENED, RESET, post
from ak_guest.sockets import accept, listen_at

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from ak_guest.frames import Watch

# How much of a stream may be unacknowledged, in each direction. The worker may send more on one stream.
WINDOW = 256 << 10


class Stream:
    def __init__(self, number: int, client: socket.socket) -> None:
        self.number = number
        self.client = client
        self.unsent = bytearray()
        self.credit = WINDOW
        self.unacknowledged = 0
        self.is_reading = self.is_writing = True
        self.is_finishing = self.is_closing = False

    def events(self) -> int:
        can_read = self.is_reading and self.credit > 0
        return (select.POLLIN if can_read else 0) | (select.POLLOUT if self.unsent else 0)

    def write(self) -> None:
        if self.unsent:
            sent = self.client.send(self.unsent)
            del self.unsent[:sent]
            self.unacknowledged += sent
        if self.unacknowledged >= WINDOW // 4:
            post(DELIVERED, self.number, self.unacknowledged.to_bytes(4, "big"))
            self.unacknowledged = 0
        if self.is_finishing and self.is_writing and not self.unsent:
            self.is_writing = False
            self.client.shutdown(socket.SHUT_WR)

    def read(self) -> None:
        if self.events() & select.POLLIN:
            received = self.client.recv(min(self.credit, CHUNK))
            self.credit -= len(received)
            self.is_reading = bool(received)
            post(DATA if received else FINISH, self.number, received)
        elif self.is_writing:
            self.client.getpeername()  # It fails once the client has reset the connection.


class Relay:
    # Whether a client past the limit is closed at once, or waits its turn.
    refuses_excess = False

    def __init__(self, max_streams: int) -> None:
        self.max_streams = max_streams
        self.listener: socket.socket | None = None
        self.count = 0
        self.streams: dict[int, Stream] = {}

    def listen(self, number: int) -> None:
        self.listener = self.listener or listen_at(("127.0.0.1", 0))
        post(LISTEN, number, (self.listener.getsockname()[1] if self.listener else 0).to_bytes(2, "big"))

    def watched(self) -> Iterator[Watch]:
        if self.listener and (self.refuses_excess or len(self.streams) < self.max_streams):
            yield self.listener.fileno(), select.POLLIN, self.accept
        for stream in self.streams.values():
            # With no events it still wakes on a reset, but also, for ever, once both sides have finished.
            if stream.events() or stream.is_writing:
                yield stream.client.fileno(), stream.events(), self.action_for(stream)

    def action_for(self, stream: Stream) -> Callable[[int], bool]:
        return lambda _: self.pump(stream, stream.write, stream.read)

    def accept(self, _: int) -> bool:
        if not self.listener:
            return False
        try:
            client = accept(self.listener)
        except OSError:
            return False
        if len(self.streams) >= self.max_streams:
            client.close()
            return False
        client.setblocking(False)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Only a probe tells a client that has gone from one that has finished sending.
        client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 15)
        self.count = (self.count + 1) % (1 << 32)
        self.streams[self.count] = stream = Stream(self.count, client)
        post(OPENED, self.count)
        self.pump(stream, stream.read)
        return True

    def take(self, kind: bytes, number: int, body: bytes) -> None:
        if kind == LISTEN:
            self.listen(number)
            return
        stream = self.streams.get(number)
        if stream is None:
            return
        if kind == DATA:
            stream.unsent += body
        elif kind == DELIVERED:
            stream.credit += int.from_bytes(body, "big")
        elif kind == RESET:
            stream.is_closing = True
            stream.client.setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, (1).to_bytes(4, sys.byteorder) + bytes(4)
            )
        else:
            stream.is_finishing = True
            stream.is_closing = kind == CLOSE
        self.pump(stream, stream.write)

    def pump(self, stream: Stream, *steps: Callable[[], None]) -> bool:
        """Take those of `steps` that need no waiting. Return whether the stream has ended."""
        if stream.number not in self.streams:
            return True
        has_failed = False
        for step in steps:
            try:
                step()
            except BlockingIOError:
                pass
            except OSError:
                has_failed = True
        if not has_failed and (stream.unsent or not stream.is_closing):
            return False
        self.streams.pop(stream.number).client.close()
        post(CLOSE, stream.number)
        return True

    def close(self) -> None:
        for held in filter(None, (self.listener, *(stream.client for stream in self.streams.values()))):
            held.close()
        self.listener = None
        self.streams = {}
