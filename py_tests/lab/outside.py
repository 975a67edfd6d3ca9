"""Servers outside a sandbox, on loopback addresses that `with-names` gives names to."""

import contextlib
import json
import socket
import ssl
import subprocess
from pathlib import Path

from lab.servers import Handler, serve, unavailable

ADDRESS, NAME = "127.0.0.7", "api.lab.test"


def make_certificate(folder, names=f"DNS:{NAME},DNS:*.{NAME},DNS:other.lab.test,IP:{ADDRESS}", *extensions):
    """Gives a server's TLS context, and its certificate as text."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=lab"
    files = ["-keyout", key, "-out", certificate, *(f"-addext={extension}" for extension in extensions)]
    subprocess.run(
        [*request.split(), "-addext", f"subjectAltName={names}", *files], check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    return context, certificate.read_text()


class Outside:
    """One site, by HTTP and by HTTPS. It answers with what it was sent, unless its path says otherwise."""

    def __init__(self):
        self.requests, self.files = [], {}

    def policy(self, *entries, **keys):
        return {"network_egress": "allowlist", "network_allow": list(entries or (NAME, ADDRESS)), **keys}

    def handler(site):
        class Site(Handler):
            was_challenged = False

            def body(self):
                if self.headers["Transfer-Encoding"] != "chunked":
                    return self.rfile.read(int(self.headers["Content-Length"] or 0))
                chunks = []
                while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
                    chunks.append(chunk)
                return b"".join(chunks)

            def do_GET(self):
                site.requests.append(self.path)
                if (path := self.path.partition("?")[0]) in site.files:
                    return self.reply(200, site.files[path], Content_Type="text/plain")
                if path == "/login":
                    # As in NTLM, only the connection that was challenged is let in.
                    was_challenged, self.was_challenged = self.was_challenged, True
                    return self.reply(200 if was_challenged else 401)
                if self.headers["Upgrade"]:
                    self.reply(101, Upgrade="websocket", Connection="Upgrade")
                    return self.shout()
                seen = {"path": self.path, "headers": dict(self.headers), "body": self.body().decode()}
                self.reply(200, json.dumps(seen).encode(), Connection="x-private", X_Private="1")

            do_POST = do_GET

            def shout(self):
                for line in self.rfile:
                    self.wfile.write(line.upper())
                self.close_connection = True

        return Site


class Lines(Handler):
    """Not HTTP: it greets, repeats each line, and counts them once the client has finished."""

    def handle(self):
        self.wfile.write(b"hello\n")
        count = 0
        for line in self.rfile:
            count += 1
            self.wfile.write(line)
        self.wfile.write(b"%d lines\n" % count)


class Flood(Handler):
    """Sends without end, and reads nothing."""

    def handle(self):
        while True:
            self.wfile.write(bytes(1 << 16))


@contextlib.contextmanager
def serve_outside(folder):
    if NAME not in Path("/etc/hosts").read_text() or socket.gethostbyname(NAME) != ADDRESS:
        unavailable("the lab's servers have no names; run under py_tests/lab/with-names")
    site = Outside()
    tls, site.certificate = make_certificate(folder)
    with contextlib.ExitStack() as stack:

        def port(handler, **keys):
            return int(stack.enter_context(serve(handler, (ADDRESS, 0), **keys)).rpartition(":")[2])

        site.http, site.https = port(site.handler()), port(site.handler(), tls=tls)
        site.lines, site.flood = port(Lines), port(Flood)
        yield site
