"""Relays connections on the sandbox's loopback as numbered streams. tunnel.rs is the other end."""

# ruff: noqa: F821 (frames.py is sent ahead of this file)
import _socket as socket
import select
import sys

# How much of a stream may be unacknowledged, in each direction.
WINDOW = 256 << 10


def listen_at(address, family=socket.AF_INET):
    """A listening socket, or None if `address` cannot be had."""
    listener = socket.socket(family)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(256)
    except OSError:
        listener.close()
        return None
    listener.setblocking(False)
    return listener


class Stream:
    def __init__(self, name, client):
        self.name, self.client, self.unsent = name, client, bytearray()
        self.credit, self.unacknowledged = WINDOW, 0
        self.is_reading, self.is_writing, self.is_finishing, self.is_closing = True, True, False, False

    def events(self):
        can_read = self.is_reading and self.credit > 0
        return (select.POLLIN if can_read else 0) | (select.POLLOUT if self.unsent else 0)

    def write(self):
        if self.unsent:
            sent = self.client.send(self.unsent)
            del self.unsent[:sent]
            self.unacknowledged += sent
        if self.unacknowledged >= WINDOW // 4:
            post(b"W", self.name + self.unacknowledged.to_bytes(4, "big"))
            self.unacknowledged = 0
        if self.is_finishing and self.is_writing and not self.unsent:
            self.is_writing = False
            self.client.shutdown(socket.SHUT_WR)

    def read(self):
        if self.events() & select.POLLIN:
            received = self.client.recv(min(self.credit, CHUNK - 4))
            self.credit -= len(received)
            self.is_reading = bool(received)
            post(b"D" if received else b"F", self.name + received)
        elif self.is_writing:
            self.client.getpeername()  # It fails once the client has reset the connection.


class Relay:
    # Whether a client past the limit is closed at once, or waits its turn.
    refuses_excess = False

    def __init__(self, max_streams):
        self.max_streams, self.listener, self.count, self.streams = max_streams, None, 0, {}
        self.handlers = {b"L": self.listen}
        self.handlers.update(
            {kind: lambda body, kind=kind: self.take(kind, body) for kind in (b"D", b"W", b"F", b"C", b"Z")}
        )

    def listen(self, _):
        self.listener = self.listener or listen_at(("127.0.0.1", 0))
        post(b"L", (self.listener.getsockname()[1] if self.listener else 0).to_bytes(2, "big"))

    def watched(self):
        if self.listener and (self.refuses_excess or len(self.streams) < self.max_streams):
            yield self.listener.fileno(), select.POLLIN, self.accept
        for stream in self.streams.values():
            # With no events it still wakes on a reset, but also, for ever, once both sides have finished.
            if stream.events() or stream.is_writing:
                yield (
                    stream.client.fileno(),
                    stream.events(),
                    lambda _, s=stream: self.pump(s, s.write, s.read),
                )

    def accept(self, _):
        try:
            client = socket.socket(fileno=self.listener._accept()[0])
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
        name = self.count.to_bytes(4, "big")
        self.streams[name] = stream = Stream(name, client)
        post(b"A", name)
        self.pump(stream, stream.read)
        return True

    def take(self, kind, body):
        stream = self.streams.get(body[:4])
        if stream is None:
            return
        if kind == b"D":
            stream.unsent += memoryview(body)[4:]
        elif kind == b"W":
            stream.credit += int.from_bytes(body[4:], "big")
        elif kind == b"Z":
            stream.is_closing = True
            stream.client.setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, (1).to_bytes(4, sys.byteorder) + bytes(4)
            )
        else:
            stream.is_finishing, stream.is_closing = True, kind == b"C"
        self.pump(stream, stream.write)

    def pump(self, stream, *steps):
        """Take those of `steps` that need no waiting. Return whether the stream has ended."""
        if stream.name not in self.streams:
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
        self.streams.pop(stream.name).client.close()
        post(b"C", stream.name)
        return True

    def close(self):
        for held in filter(None, (self.listener, *(stream.client for stream in self.streams.values()))):
            held.close()
        self.listener, self.streams = None, {}
