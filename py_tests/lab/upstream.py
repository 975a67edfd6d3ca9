"""A Python index and an npm registry for the gateway to front, with faults to inject."""

import base64
import hashlib
import html
import json
import socket
import struct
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
    """`faults` maps part of a path to a fault, or to a list of which each request takes one.

    A fault is a status, or "hang", "reset", "cut", "tamper", "endless" or "throttle". The last answers 429
    until the two seconds that its Retry-After names have passed. Everything is also served below /repository.
    """

    def __init__(self):
        self.url = self.files_url = self.authorization = None
        self.projects, self.documents, self.files = {}, {}, {}
        self.requests, self.faults, self.serves_json = [], {}, True
        self.pages = {}  # A path's own body and content type.
        self.file_headers, self.serves_ranges, self.ranges = {}, True, []
        self.absent_status, self.throttled_until = 404, None

    @property
    def registries(self):
        return {"python": f"{self.url}/simple/", "node": f"{self.url}/npm"}

    def downloads(self):
        return [path for path, _ in self.requests if path.startswith("/files/")]

    def fault_for(self, path):
        fault = next((fault for part, fault in self.faults.items() if part in path), None)
        if isinstance(fault, list):
            return fault.pop(0) if fault else None
        if fault == "throttle":
            self.throttled_until = self.throttled_until or time.monotonic() + 2
            return fault if time.monotonic() < self.throttled_until else None
        return fault

    def remove_dates(self):
        for entries in self.projects.values():
            for entry in entries:
                entry.pop("upload-time", None)
        for document in self.documents.values():
            document["time"] = {}

    def lock_entry(self, name, version, registry=None):
        """A release as npm's lock files have it, resolved at `registry` if one is given."""
        manifest = self.documents[name]["versions"][version]
        entry = {"version": version, "integrity": manifest["dist"]["integrity"]}
        entry |= {"resolved": f"{registry}/{name}/-/{name}-{version}.tgz"} if registry else {}
        return entry | {"dependencies": manifest.get("dependencies", {})}

    def list_file(self, project, filename, content, *, age=100, **fields):
        self.files[filename] = content
        digest = hashlib.sha256(content).hexdigest()
        entry = {"filename": filename, "url": f"../../files/{filename}", "hashes": {"sha256": digest}}
        self.projects.setdefault(project, []).append(entry | {"upload-time": days_ago(age)} | fields)
        return f"sha256:{digest}"

    def add_wheel(
        self, name, version, requires=(), *, files=None, with_metadata=False, tag="py3-none-any", **fields
    ):
        filename, content = packages.wheel(name, version, requires, files, tag)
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

    def add_buildable(self, name, version, code="", *, tools=(), late_tools=(), requires=(), **fields):
        """A source archive with a backend of its own, which runs `code`. What that leaves in `FACTS` is in the module."""
        root = f"{name.replace('-', '_')}-{version}"
        members = packages.project_with_backend(name, version, code, tools, late_tools, requires)
        archive = packages.tarball({f"{root}/{path}": text for path, text in members.items()})
        return self.list_file(name, f"{root}.tar.gz", archive, **fields)

    def add_npm(self, name, version, *, age=100, tag="latest", content=None, **fields):
        manifest, made = packages.npm_package(name, version, **fields)
        content = content or made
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

    def add_both(self, name, version, needs=(), *, age=100):
        """The same release for pip and for npm. It needs any version of each of `needs`."""
        self.add_wheel(name, version, needs, age=age)
        self.add_npm(name, version, age=age, dependencies=dict.fromkeys(needs, "*"))

    def project_page(self, entries):
        if self.serves_json:
            return json.dumps(
                {"meta": {"api-version": "1.1"}, "files": entries}
            ), "application/vnd.pypi.simple.v1+json"
        yanked = [
            f' data-yanked="{html.escape(entry["yanked"])}"' if "yanked" in entry else "" for entry in entries
        ]
        hashes = ["".join(f"#{kind}={value}" for kind, value in e["hashes"].items()) for e in entries]
        links = (f"<A HREF='{e['url']}{h}'{y}>x</A>" for e, h, y in zip(entries, hashes, yanked, strict=True))
        return "".join(links), "text/html"

    def handler(upstream):
        class Request(Handler):
            def do_GET(self):
                path, is_elsewhere = unquote(self.path), f"//{self.headers['Host']}" not in upstream.url
                upstream.requests.append((path, self.headers["Authorization"]))
                fault = upstream.fault_for(path)
                area, _, name = (
                    path.removeprefix("/elsewhere").removeprefix("/repository").strip("/").partition("/")
                )
                tarball = name.partition("/-/")[2] if area == "npm" else None
                if isinstance(fault, int):
                    self.reply(fault)
                elif fault == "throttle":
                    self.reply(429, Retry_After=2)
                elif fault == "reset":
                    self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                    self.close_connection = True
                    self.connection.close()
                elif fault == "hang":
                    while upstream.faults:
                        time.sleep(0.05)
                elif fault == "endless":
                    self.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n")
                    for _ in range(4096):
                        self.wfile.write(b" " * 2**20)
                elif upstream.authorization not in (None, self.headers["Authorization"]) and not is_elsewhere:
                    self.reply(401)
                elif path in upstream.pages:
                    self.reply(200, upstream.pages[path][0], Content_Type=upstream.pages[path][1])
                elif (area, name) == ("simple", ""):
                    links = "".join(f'<a href="{project}/">{project}</a>' for project in upstream.projects)
                    self.reply(200, links.encode(), Content_Type="text/html")
                elif (area, name) == ("npm", "-/ping"):
                    self.reply(200, b"{}", Content_Type="application/json")
                elif tarball in upstream.files:
                    self.send_file(upstream.files[tarball], fault)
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
                    self.reply(upstream.absent_status)

            do_HEAD = do_GET

            def send_file(self, content, fault):
                self.close_connection = fault == "cut"
                status, headers = 200, dict(upstream.file_headers)
                if upstream.serves_ranges and self.headers.get("Range", "").endswith("-"):
                    start, size = int(self.headers["Range"].removeprefix("bytes=")[:-1]), len(content)
                    upstream.ranges.append(start)
                    status, content = 206, content[start:]
                    headers["Content_Range"] = f"bytes {start}-{size - 1}/{size}"
                body = (
                    {"cut": content[: len(content) // 2], "tamper": content[:-1] + b"!"}[fault]
                    if fault
                    else content
                )
                self.reply(status, body, Content_Length=len(content), **headers)

        return Request
