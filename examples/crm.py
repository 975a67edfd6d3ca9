"""The demo's service, which knows its key and is careless enough to send it back."""

import http.server
import secrets
import ssl
import subprocess
import threading
from pathlib import Path

ADDRESS = "127.0.0.7"
KEY = f"real-key-{secrets.token_hex(8)}"


class Service(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        given = self.headers["Authorization"]
        body = f"The key is {'right' if given == KEY else 'wrong'}: {given}".encode()
        self.send_response(200 if given == KEY else 401)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *arguments: object) -> None:
        pass


def start(folder: Path) -> tuple[str, dict[str, str]]:
    """Give its URL, and the variables with which the application has its key and trusts its certificate."""
    key, certificate, trusted = (folder / name for name in ("key.pem", "certificate.pem", "trusted.pem"))
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=crm"
    extensions = [f"-addext=subjectAltName=IP:{ADDRESS}", "-addext=basicConstraints=critical,CA:FALSE"]
    subprocess.run(
        [*request.split(), *extensions, "-keyout", key, "-out", certificate], check=True, capture_output=True
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server = http.server.ThreadingHTTPServer((ADDRESS, 0), Service)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    # The package index must stay trusted too.
    usual = ssl.get_default_verify_paths()
    trusted.write_bytes(b"\n".join(Path(path).read_bytes() for path in (certificate, usual.cafile) if path))
    variables = {"CRM_KEY": KEY, "SSL_CERT_FILE": str(trusted), "SSL_CERT_DIR": usual.capath or str(folder)}
    return f"https://{ADDRESS}:{server.server_port}/", variables
