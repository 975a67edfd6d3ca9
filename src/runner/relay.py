"""The runner's end of the registry gateway: relays connections on the loopback over its frames."""

import _socket as socket
import select

MAX_CONNECTIONS = 64


class Relay:
    """Listens only from the request to do so until the call ends."""

    def __init__(self, send):
        self.send, self.listener, self.count = send, None, 0
        self.sockets, self.unsent, self.closing = {}, {}, set()
        self.handlers = {b"L": self.listen, b"D": self.take_data, b"C": self.take_close}

    def listen(self, _):
        try:
            self.listener = socket.socket()
            self.listener.bind(("127.0.0.1", 0))
            self.listener.listen(128)
            self.listener.setblocking(False)
            port = self.listener.getsockname()[1]
        except OSError:
            self.listener, port = None, 0
        self.send(b"L", port.to_bytes(2, "big"))

    def watched(self):
        if self.listener and len(self.sockets) < MAX_CONNECTIONS:
            yield self.listener.fileno(), select.POLLIN, self.accept
        for name, connection in self.sockets.items():
            events = select.POLLIN | (select.POLLOUT if self.unsent[name] else 0)
            yield connection.fileno(), events, lambda _, name=name: self.pump(name)

    def accept(self, _):
        try:
            connection = socket.socket(fileno=self.listener._accept()[0])
        except OSError:
            return False
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.count += 1
        name = self.count.to_bytes(4, "big")
        self.sockets[name], self.unsent[name] = connection, bytearray()
        self.send(b"A", name)
        return True

    def take_data(self, body):
        """The worker sends only so much more than has been acknowledged, which bounds `unsent`."""
        if body[:4] in self.sockets:
            self.unsent[body[:4]] += memoryview(body)[4:]
            self.pump(body[:4])

    def take_close(self, name):
        if name in self.sockets:
            self.closing.add(name)
            self.pump(name)

    def pump(self, name):
        """Move what can be moved in both directions. Return whether the connection has ended."""
        connection, unsent, received = self.sockets[name], self.unsent[name], None
        try:
            if unsent:
                sent = connection.send(unsent)
                del unsent[:sent]
                self.send(b"W", name + sent.to_bytes(4, "big"))
            received = connection.recv(16384)
        except BlockingIOError:
            pass
        except OSError:
            received = b""
        if received:
            self.send(b"D", name + received)
        if received != b"" and (unsent or name not in self.closing):
            return False
        self.sockets.pop(name).close()
        del self.unsent[name]
        self.closing.discard(name)
        self.send(b"C", name)
        return True

    def close(self):
        for connection in filter(None, (self.listener, *self.sockets.values())):
            connection.close()
        self.listener, self.sockets, self.unsent, self.closing = None, {}, {}, set()
