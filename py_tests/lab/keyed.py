"""A service that takes a key, and gives it back in as many ways as it can. It also serves a private git repository."""

import base64
import contextlib
import gzip
import json
import os
import subprocess
import zlib
from urllib.parse import parse_qsl, quote, urlsplit

from lab.outside import ADDRESS, NAME, make_certificate
from lab.servers import Handler, serve

KEY = "s3cret/Key+0123456789abcdef"
CODINGS = {"gzip": gzip.compress, "deflate": zlib.compress, "br": bytes}


class Keyed:
    def __init__(self, folder):
        self.folder, self.key, self.requests, self.stored = folder, KEY, [], b""

    def keys_seen(self):
        return [key for _, _, key in self.requests]

    def add_repository(self):
        script = """git init -qb main work && git -C work -c user.name=a -c user.email=a@example.com commit -qm private --allow-empty
            git clone -q --bare work repo.git && git -C repo.git config http.receivepack true"""
        subprocess.run(script, shell=True, cwd=self.folder, check=True)

    def handler(site):
        class Site(Handler):
            def key(self):
                scheme, _, login = (self.headers["Authorization"] or "").partition(" ")
                if scheme == "Basic":
                    return base64.b64decode(login).decode().partition(":")[2]
                return login or self.headers["X-Api-Key"]

            def do_GET(self):
                url, body = urlsplit(self.path), self.rfile.read(int(self.headers["Content-Length"] or 0))
                site.requests.append((self.command, url.path, self.key()))
                if url.path == "/stored":
                    return self.reply(200, site.stored)
                if self.key() != site.key:
                    return self.reply(401, WWW_Authenticate='Basic realm="lab"')
                if url.path.startswith("/repo.git/"):
                    return self.git(url, body)
                site.stored = site.key.encode()
                if url.path == "/hang-up":
                    # Python's server sends no close_notify.
                    self.close_connection = True
                    length = f"Content-Length: {url.query}\r\n" if url.query else ""
                    return self.wfile.write(f"HTTP/1.0 200 OK\r\n{length}\r\nall of it".encode())
                if url.path.endswith("/echo"):
                    return self.echo(dict(parse_qsl(url.query)))
                self.reply(200, body or b"welcome")

            do_POST = do_DELETE = do_GET

            def echo(self, options):
                key = site.key
                forms = [
                    key,
                    quote(key, safe=""),
                    key.replace("/", "\\/"),
                    base64.b64encode(f"a{key}b".encode()).decode(),
                ]
                body = " ".join([*forms, json.dumps(dict(self.headers))]).encode()
                if self.headers["Range"]:
                    return self.reply(206, body[:10])
                self.send_response(200, f"OK {key}")
                self.send_header("Location", f"https://other.lab.test/?key={key}")
                self.send_header("Transfer-Encoding", "chunked")
                if coding := options.get("coding"):
                    self.send_header("Content-Encoding", coding)
                    body = CODINGS[coding](body)
                self.end_headers()
                size = int(options.get("piece", 1 << 16))
                for start in range(0, len(body), size):
                    piece = body[start : start + size]
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
                self.wfile.write(b"0\r\nX-Key: %s\r\n\r\n" % key.encode())

            def git(self, url, body):
                variables = {
                    "GIT_PROJECT_ROOT": str(site.folder),
                    "GIT_HTTP_EXPORT_ALL": "1",
                    "PATH_INFO": url.path,
                    "QUERY_STRING": url.query,
                    "REQUEST_METHOD": self.command,
                    "CONTENT_TYPE": self.headers["Content-Type"] or "",
                }
                done = subprocess.run(
                    ["git", "http-backend"], input=body, env=os.environ | variables, capture_output=True
                )
                head, _, answer = done.stdout.partition(b"\r\n\r\n")
                headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
                self.reply(200, answer, Content_Type=headers["Content-Type"])

        return Site


@contextlib.contextmanager
def serve_keyed(folder):
    """The worker trusts it if SSL_CERT_FILE is its `certificate`."""
    folder.mkdir()
    site = Keyed(folder)
    tls, _ = make_certificate(folder, f"DNS:{NAME},DNS:other.lab.test", "basicConstraints=critical,CA:FALSE")
    site.certificate = str(folder / "certificate.pem")
    with serve(site.handler(), (ADDRESS, 0), tls) as url, serve(site.handler(), (ADDRESS, 0)) as plain:
        site.url, site.plain = url.replace(ADDRESS, NAME), plain.replace(ADDRESS, NAME)
        yield site
