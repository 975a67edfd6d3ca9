"""A TCP relay on loopback that a test can freeze, cut or make answer by itself."""

import contextlib
import select
import socket
import threading
import time

from lab.backends import docker_cli
from lab.servers import unavailable


class Relay:
    def __init__(self, connect, tls=None):
        self._connect, self._tls = connect, tls
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = []
        self.port = self._listener.getsockname()[1]
        self.is_frozen = False
        self.is_refusing = False
        self.canned_status = None
        self.upgrades_to_cut = 0  # How many more connections are dropped once the server has upgraded them.

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *error):
        self.is_frozen = False
        self._sockets.append(self._listener)
        self.cut()
        self._listener.close()

    def cut(self):
        """Drops every open connection."""
        while self._sockets:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(self._sockets.pop(), socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, client):
        with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as stack:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client = stack.enter_context(
                self._tls.wrap_socket(client, server_side=True) if self._tls else client
            )
            if self.is_refusing:
                return
            if self.canned_status:
                client.recv(1 << 16)
                head = (
                    f"HTTP/1.1 {self.canned_status} Canned\r\nContent-Length: 6\r\nConnection: close\r\n\r\n"
                )
                return client.sendall(head.encode() + b"canned")
            server = stack.enter_context(self._connect())
            self._sockets += [client, server]
            upgrade = b""
            while True:
                for source in select.select([client, server], [], [])[0]:
                    while self.is_frozen:
                        time.sleep(0.02)
                    if not (data := source.recv(1 << 18)):
                        return self._tls and client.unwrap()
                    (server if source is client else client).sendall(data)
                    if self.upgrades_to_cut and (upgrade or data.startswith(b"HTTP/1.1 101")):
                        upgrade += data
                    if b"\r\n\r\n" in upgrade:
                        self.upgrades_to_cut -= 1
                        return


def dial_engine():
    """What a relay needs to connect to the Docker engine."""
    address = docker_cli("context", "inspect", "--format", "{{.Endpoints.docker.Host}}")
    if not address.startswith("unix://"):
        unavailable("a relay needs the engine's unix socket")

    def dial():
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address.removeprefix("unix://"))
        return connection

    return dial
