"""Helpers for the servers and processes that tests start."""

import contextlib
import errno
import http.server
import os
import random
import socket
import ssl
import threading
import time

import pytest

_claims = []


def unavailable(reason):
    """A missing service is a skip on a user's machine and a failure in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def free_port():
    """A port that stays free: the kernel hands out none this low, and other workers see the claim on it."""
    while True:
        port, claim = random.randrange(20000, 30000), socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0ak-lab-port-{port}")
            socket.create_server(("127.0.0.1", port)).close()
        except OSError as error:
            claim.close()
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            _claims.append(claim)
            return port


def wait_until(condition, patience=60):
    deadline = time.monotonic() + patience
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return outcome


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, address):
        with contextlib.suppress(ConnectionError, ssl.SSLError):  # Tests make clients hang up.
            raise


@contextlib.contextmanager
def serve(handler, address=("127.0.0.1", 0), tls=None):
    """Serves `handler` on loopback, and yields the URL."""
    with _Server(address, handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http{'s' if tls else ''}://{address[0]}:{server.server_port}"
        finally:
            server.shutdown()
