"""A Python index and an npm registry for the gateway to front, with faults to inject."""

import base64
import hashlib
import html
import json
import time
from datetime import UTC, datetime, timedelta
from urllib.parse import unquote

from lab import packages
from lab.servers import Handler

# A build backend that needs nothing from the registry, so that it can stand in for setuptools.
BACKEND = """
import glob, shutil, os
def build_wheel(directory, config_settings=None, metadata_directory=None):
    (wheel,) = glob.glob("*.whl")
    shutil.copy(wheel, directory)
    return wheel
"""


def days_ago(days):
    return (datetime.now(UTC) - timedelta(days=days)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class Upstream:
    """`faults` maps part of a path to a status, or to "hang", "cut", "tamper" or "endless"."""

    def __init__(self):
        self.url = self.files_url = self.authorization = None
        self.projects, self.documents, self.files = {}, {}, {}
        self.requests, self.faults, self.serves_json = [], {}, True

    @property
    def registries(self):
        return {"python": f"{self.url}/simple/", "node": f"{self.url}/npm"}

    def downloads(self):
        return [path for path, _ in self.requests if path.startswith("/files/")]

    def list_file(self, project, filename, content, *, age=100, **fields):
        self.files[filename] = content
        digest = hashlib.sha256(content).hexdigest()
        entry = {"filename": filename, "url": f"../../files/{filename}", "hashes": {"sha256": digest}}
        self.projects.setdefault(project, []).append(entry | {"upload-time": days_ago(age)} | fields)
        return f"sha256:{digest}"

    def add_wheel(self, name, version, requires=(), *, files=None, with_metadata=False, **fields):
        filename, content = packages.wheel(name, version, requires, files)
        if with_metadata:
            metadata = self.files[f"{filename}.metadata"] = packages.python_metadata(
                name, version, requires
            ).encode()
            fields["core-metadata"] = {"sha256": hashlib.sha256(metadata).hexdigest()}
        return self.list_file(name, filename, content, **fields)

    def add_source(self, name, version, requires=()):
        """A source archive that builds only with the lab-backend package."""
        self.add_wheel("lab-backend", "1.0", files={"lab_build.py": BACKEND})
        root, (filename, wheel) = (
            f"{name.replace('-', '_')}-{version}",
            packages.wheel(name, version, requires),
        )
        members = {
            f"{root}/pyproject.toml": '[build-system]\nrequires = ["lab-backend"]\nbuild-backend = "lab_build"',
            f"{root}/PKG-INFO": packages.python_metadata(name, version, requires),
            f"{root}/{filename}": wheel,
        }
        self.list_file(name, f"{root}.tar.gz", packages.tarball(members))

    def add_npm(self, name, version, *, age=100, tag="latest", **fields):
        manifest, content = packages.npm_package(name, version, **fields)
        filename = f"{name.replace('/', '-')}-{version}.tgz"
        self.files[filename], digest = content, hashlib.sha512(content).digest()
        manifest["dist"] = {
            "tarball": f"{self.url}/files/{filename}",
            "integrity": f"sha512-{base64.b64encode(digest).decode()}",
        }
        document = self.documents.setdefault(
            name, {"name": name, "versions": {}, "time": {}, "dist-tags": {}}
        )
        document["versions"][version], document["time"][version], document["dist-tags"][tag] = (
            manifest,
            days_ago(age),
            version,
        )
        return f"sha512:{digest.hex()}"

    def project_page(self, entries):
        if self.serves_json:
            return json.dumps(
                {"meta": {"api-version": "1.1"}, "files": entries}
            ), "application/vnd.pypi.simple.v1+json"
        yanked = [
            f' data-yanked="{html.escape(entry["yanked"])}"' if "yanked" in entry else "" for entry in entries
        ]
        links = (
            f"<A HREF='{e['url']}#sha256={e['hashes']['sha256']}'{y}>x</A>"
            for e, y in zip(entries, yanked, strict=True)
        )
        return "".join(links), "text/html"

    def handler(upstream):
        class Request(Handler):
            def do_GET(self):
                path, is_elsewhere = unquote(self.path), f"//{self.headers['Host']}" not in upstream.url
                upstream.requests.append((path, self.headers["Authorization"]))
                fault = next((fault for part, fault in upstream.faults.items() if part in path), None)
                _, area, name = path.removeprefix("/elsewhere").rstrip("/").split("/", 2)
                if isinstance(fault, int):
                    self.reply(fault)
                elif fault == "hang":
                    while upstream.faults:
                        time.sleep(0.05)
                elif fault == "endless":
                    self.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
                    for _ in range(4096):
                        self.wfile.write(b" " * 2**20)
                elif upstream.authorization not in (None, self.headers["Authorization"]) and not is_elsewhere:
                    self.reply(401)
                elif area == "moved":
                    self.reply(301, Location=f"/simple/{name}/")
                elif area == "files" and upstream.files_url and not is_elsewhere:
                    self.reply(302, Location=f"{upstream.files_url}/elsewhere{self.path}")
                elif area == "files" and name in upstream.files:
                    self.send_file(upstream.files[name], fault)
                elif area == "simple" and name in upstream.projects:
                    page, kind = upstream.project_page(upstream.projects[name])
                    self.reply(200, page.encode(), Content_Type=kind)
                elif area == "npm" and name in upstream.documents:
                    self.reply(
                        200, json.dumps(upstream.documents[name]).encode(), Content_Type="application/json"
                    )
                else:
                    self.reply(404)

            def send_file(self, content, fault):
                self.close_connection = fault == "cut"
                body = (
                    {"cut": content[: len(content) // 2], "tamper": content[:-1] + b"!"}[fault]
                    if fault
                    else content
                )
                self.reply(200, body, Content_Length=len(content))

        return Request
