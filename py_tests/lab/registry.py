"""An image registry that wants a password and has one image. It runs in a container, beside the engine.

Arguments: a port, and the password of the user `lab`. The image's one layer is /layer.tar.
"""

import base64
import gzip
import hashlib
import http.server
import json
import platform
import sys
from pathlib import Path

blobs = {}


def digest(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()


def blob(kind, content):
    blobs[digest(content)] = content
    return {"mediaType": f"application/vnd.docker.{kind}", "size": len(content), "digest": digest(content)}


layer = Path("/layer.tar").read_bytes()
image = {
    "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
    "os": "linux",
    "rootfs": {"type": "layers", "diff_ids": [digest(layer)]},
}
MANIFEST = "application/vnd.docker.distribution.manifest.v2+json"
manifest = {
    "schemaVersion": 2,
    "mediaType": MANIFEST,
    "config": blob("container.image.v1+json", json.dumps(image).encode()),
    "layers": [blob("image.rootfs.diff.tar.gzip", gzip.compress(layer, 1))],
}
blobs["latest"] = blobs[digest(json.dumps(manifest).encode())] = json.dumps(manifest).encode()


class Registry(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        is_allowed = (
            self.headers["Authorization"]
            == "Basic " + base64.b64encode(f"lab:{sys.argv[2]}".encode()).decode()
        )
        body = blobs.get(self.path.rpartition("/")[2], b"{}") if is_allowed else b"{}"
        self.send_response(200 if is_allowed else 401)
        self.send_header("WWW-Authenticate", 'Basic realm="lab"')
        self.send_header("Content-Type", MANIFEST if is_allowed else "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


server = http.server.ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Registry)
print("ready", flush=True)
server.serve_forever()
