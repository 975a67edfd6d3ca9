"""A conda channel of made-up packages, with the real micromamba in it."""

import bz2
import functools
import hashlib
import io
import json
import platform
import subprocess
import tarfile
import tempfile
import time
import zipfile
from pathlib import Path

import zstandard

from lab import installers
from lab.servers import Handler

FOLDER = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}[platform.machine()]
# An installer puts the prefix in its place.
PREFIX = "/opt/anaconda1anaconda2anaconda3"
PYTHON = "3.12"


def tar_of(members):
    """A value is text or bytes, or a tuple that has a link's target."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for path, content in members.items():
            member = tarfile.TarInfo(path)
            member.mode = 0o755 if path.startswith("bin/") else 0o644
            if isinstance(content, tuple):
                member.type, (member.linkname,) = tarfile.SYMTYPE, content
                tar.addfile(member)
            else:
                content = content.encode() if isinstance(content, str) else content
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
    return archive.getvalue()


def described(path, content):
    if isinstance(content, tuple):
        return {"_path": path, "path_type": "softlink", "size_in_bytes": 0}
    data = content.encode() if isinstance(content, str) else content
    entry = {
        "_path": path,
        "path_type": "hardlink",
        "size_in_bytes": len(data),
        "sha256": hashlib.sha256(data).hexdigest(),
    }
    has_prefix = isinstance(content, str) and PREFIX in content
    return entry | ({"file_mode": "text", "prefix_placeholder": PREFIX} if has_prefix else {})


def package(record, files, ending=".conda"):
    """The name and the bytes of a package's file."""
    stem = f"{record['name']}-{record['version']}-{record['build']}"
    paths = {"paths_version": 1, "paths": [described(*file) for file in files.items()]}
    info = {"info/index.json": json.dumps(record), "info/paths.json": json.dumps(paths)}
    if ending == ".tar.bz2":
        return stem + ending, bz2.compress(tar_of(info | files), 1)
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as outer:
        outer.writestr("metadata.json", '{"conda_pkg_format_version": 2}')
        for part, members in (("pkg", files), ("info", info)):
            outer.writestr(f"{part}-{stem}.tar.zst", zstandard.compress(tar_of(members), 1))
    return stem + ending, archive.getvalue()


def micromamba(name="micromamba"):
    return installers.folder(name) / "package/bin/micromamba"


@functools.cache
def packed_micromamba(name, version):
    record = {"name": "micromamba", "version": version, "build": "0", "build_number": 0}
    return record, *package(record, {"bin/micromamba": micromamba(name).read_bytes()})


@functools.cache
def packed_python():
    """A real Python with its pip, as one package with no dependencies."""
    root = installers.folder("conda") / "package"
    libraries = ("z", "ssl", "crypto", "ffi", "expat", "bz2", "lzma", "uuid")
    paths = [
        *root.glob("bin/python*"),
        *(path for name in libraries for path in root.glob(f"lib/lib{name}.so*")),
        *(root / f"lib/python{PYTHON}").rglob("*"),
    ]
    left_out = {
        "__pycache__",
        "test",
        "idlelib",
        "ensurepip",
        "setuptools",
        "lib2to3",
        "tkinter",
        "pydoc_data",
    }
    files = {
        str(path.relative_to(root)): (str(path.readlink()),) if path.is_symlink() else path.read_bytes()
        for path in paths
        if path.is_file() and left_out.isdisjoint(path.parts) and path.suffix != ".a"
    }
    files["bin/pip"] = (
        f"#!{PREFIX}/bin/python3\nimport sys\nfrom pip._internal.cli.main import main\nsys.exit(main())\n"
    )
    record = {"name": "python", "version": f"{PYTHON}.0", "build": "0", "build_number": 0}
    return record, *package(record, files)


@functools.cache
def library_files():
    """liblab, whose `lab_answer` needs a second library that is beside it."""
    with tempfile.TemporaryDirectory() as folder:
        for name, source, options in (
            ("labbase", "int lab_base(void) { return 40; }", ""),
            (
                "lab",
                "int lab_base(void); int lab_answer(void) { return lab_base() + 2; }",
                "-L. -l:liblabbase.so.1",
            ),
        ):
            command = f"gcc -shared -fPIC -xc - -o lib{name}.so.1 -Wl,-soname,lib{name}.so.1,--disable-new-dtags,-rpath,'$ORIGIN/.' {options}"
            subprocess.run(command, shell=True, input=source, text=True, cwd=folder, check=True)
        built = {f"lib/{path.name}": path.read_bytes() for path in Path(folder).iterdir()}
    return built | {"lib/liblab.so": ("liblab.so.1",), "include/lab.h": "int lab_answer(void);\n"}


class Channel:
    """`status` answers every request, if it is set. `tampered` are the files that are not as they are listed."""

    def __init__(self):
        self.url = self.status = None
        self.records, self.files, self.requests, self.tampered = {}, {}, [], set()
        self.list_file(*packed_micromamba("micromamba", "2.9.0"))

    def list_file(self, record, filename, content, age=100):
        folder = "noarch" if "noarch" in record else FOLDER
        digest = hashlib.sha256(content).hexdigest()
        self.files[f"{folder}/{filename}"] = content
        facts = {"sha256": digest, "size": len(content), "timestamp": int((time.time() - age * 86400) * 1000)}
        self.records[folder, filename] = record | facts
        return f"sha256:{digest}"

    def add(self, name, version, depends=(), files=None, *, build="0", age=100, ending=".conda", **fields):
        """Unless it is given `files`, it has a program of its name that prints its version and its prefix."""
        record = {
            "name": name,
            "version": version,
            "build": build,
            "build_number": 0,
            "depends": list(depends),
        } | fields
        program = {f"bin/{name}": f"#!/bin/sh\necho {name} {version} {PREFIX}\n"}
        return self.list_file(record, *package(record, program if files is None else files, ending), age)

    def add_python(self):
        self.list_file(*packed_python())
        self.add("pip", "1.0", files={"share/pip": ""})

    def remove(self, name):
        self.records = {key: record for key, record in self.records.items() if record["name"] != name}

    def downloads(self):
        return sorted(path.partition("/")[2] for path in self.requests if path in self.files)

    def repodata(self, folder):
        listed = {name: record for (own, name), record in self.records.items() if own == folder}
        sections = {"packages": ".tar.bz2", "packages.conda": ".conda"}
        lists = {
            key: {name: one for name, one in listed.items() if name.endswith(end)}
            for key, end in sections.items()
        }
        return json.dumps({"info": {"subdir": folder}} | lists, indent=1).encode()

    def handler(channel):
        class Request(Handler):
            def do_GET(self):
                path = self.path.removeprefix("/channel/")
                folder, _, name = path.partition("/")
                channel.requests.append(path)
                if channel.status:
                    self.reply(channel.status)
                elif path == "noarch/repodata.json":
                    self.reply(200, channel.repodata(folder))
                elif path == f"{FOLDER}/repodata.json.zst":
                    self.reply(200, zstandard.compress(channel.repodata(folder)))
                elif path in channel.files:
                    content = channel.files[path]
                    self.reply(200, content[:-1] + b"!" if name in channel.tampered else content)
                else:
                    self.reply(404)

            do_HEAD = do_GET

        return Request
