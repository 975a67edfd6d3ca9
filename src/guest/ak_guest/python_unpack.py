"""Writes the files of the wheels that pip was given skeletons of, or compiles one wheel for the store.

While pip runs, it unpacks each wheel into a folder of its own. Once pip has finished, it moves them into place.
It runs with -I -S, and runs no code of any package. gateway/parcels.rs is the other end.
"""

from __future__ import annotations

import contextlib
import csv
import json
import marshal
import os
import shutil
import site
import socket
import sys
import sysconfig
import tempfile
import warnings
import zipfile
from importlib.util import MAGIC_NUMBER, cache_from_source

from ak_guest.python_environment import Environment
from ak_guest.python_folders import (
    OVERLAY,
    PENDING,
    STAGING,
    is_writable,
    package_folders,
    pending,
    read_lines,
    site_folders,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from io import BufferedIOBase
    from typing import IO

BLOCK = 1 << 20
MAX_PROCESSES = 4
KEY_BYTES = 32
# Asks for whichever wheel comes next. The answer starts with its key, and is empty once pip has finished.
NEXT = "*" * KEY_BYTES
# Beyond this a file is data that only looks like a module, and Python can compile it if it is ever imported.
MAX_SOURCE_BYTES = 8 << 20


def ask(key: str) -> BufferedIOBase:
    connection = socket.create_connection(("127.0.0.1", int(os.environ["AK_PARCELS_PORT"])))
    stream = connection.makefile("rwb")
    stream.write(key.encode())
    stream.flush()
    return stream


def receive(stream: BufferedIOBase) -> zipfile.ZipFile | None:
    """The next archive, or None if there is none."""
    header = stream.read(8)
    left, file = int.from_bytes(header, "big"), tempfile.TemporaryFile()  # noqa: SIM115 (the archive owns it)
    while left and (block := stream.read(min(left, BLOCK))):
        left -= file.write(block)
    if left or len(header) < 8:
        raise OSError("the worker did not send it")
    return zipfile.ZipFile(file) if file.tell() else None


def receive_wheel(stream: BufferedIOBase) -> zipfile.ZipFile:
    wheel = receive(stream)
    if wheel is None:
        raise OSError("the worker did not send it")
    return wheel


def left_out(wheel: zipfile.ZipFile) -> Iterator[zipfile.ZipInfo]:
    """The members that a skeleton does not have."""
    for member in wheel.infolist():
        parts = member.filename.split("/")
        if not member.is_dir() and not (len(parts) > 1 and parts[0].endswith((".dist-info", ".data"))):
            if not {"", ".", ".."}.isdisjoint(parts):
                raise OSError(f"its path {member.filename!r} leaves its folder")
            yield member


def compiled(wheel: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes | None:
    # Tests are most of some wheels' modules, and are seldom imported.
    if member.file_size <= MAX_SOURCE_BYTES and "tests" not in member.filename.split("/"):
        # As for pip, a file that does not compile is no error.
        with contextlib.suppress(Exception):
            return marshal.dumps(compile(wheel.read(member), member.filename, "exec", dont_inherit=True))
    return None


def compile_for_store(key: str) -> None:
    stream = ask(key)
    with receive_wheel(stream) as wheel, tempfile.TemporaryFile() as file:
        receive(stream)
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as bytecode:
            bytecode.comment = MAGIC_NUMBER
            for member in left_out(wheel):
                if member.filename.endswith(".py") and (code := compiled(wheel, member)):
                    bytecode.writestr(member.filename, code)
        stream.write(file.tell().to_bytes(8, "big"))
        file.seek(0)
        shutil.copyfileobj(file, stream, BLOCK)
    stream.flush()
    sys.exit(0 if stream.read(1) else "the worker did not take the bytecode")


def stage(stream: BufferedIOBase, folder: str, must_compile: bool) -> None:
    """Unpack the wheel that `stream` has into `folder`, which then exists only if it is whole."""
    partial, made = folder + ".partial", set()

    def create(name: str) -> IO[bytes]:
        path = os.path.join(partial, name)
        if (parent := os.path.dirname(path)) not in made:
            os.makedirs(parent, exist_ok=True)
            made.add(parent)
        return open(path, "wb")

    try:
        wheel, offered = receive_wheel(stream), receive(stream)
        bytecode = offered if offered and offered.comment == MAGIC_NUMBER else None
        stored = set(bytecode.namelist() if bytecode else ())
        members = list(left_out(wheel))
        # pip compiles every module, over any bytecode that the wheel brings.
        stale = {cache_from_source(member.filename) for member in members if member.filename.endswith(".py")}
        for member in (member for member in members if member.filename not in stale):
            name, mode, code = member.filename, member.external_attr >> 16, None
            with create(name) as file, wheel.open(member) as source:
                shutil.copyfileobj(source, file, BLOCK)
                file.flush()
                status = os.fstat(file.fileno())
                if mode & 0o170000 == 0o100000 and mode & 0o111:
                    os.fchmod(file.fileno(), status.st_mode | 0o111)
            if bytecode and name in stored:
                code = bytecode.read(name)
            elif must_compile and not bytecode and name.endswith(".py"):
                code = compiled(wheel, member)
            if code:
                facts = (0, int(status.st_mtime), status.st_size)
                with create(cache_from_source(name)) as file:
                    file.write(
                        MAGIC_NUMBER + b"".join((n & 0xFFFFFFFF).to_bytes(4, "little") for n in facts) + code
                    )
        os.rename(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def stage_as_they_come(staging: str, must_compile: bool) -> None:
    def work() -> None:
        while key := (stream := ask(NEXT)).read(KEY_BYTES).decode():
            # One that fails is tried again, if pip installs it.
            with contextlib.suppress(Exception), stream:
                stage(stream, os.path.join(staging, key), must_compile)

    os.nice(5)  # Nothing can finish before pip does.
    children = []
    with contextlib.suppress(OSError):
        for _ in range(min(len(os.sched_getaffinity(0)), MAX_PROCESSES) - 1):
            if (child := os.fork()) == 0:
                try:
                    work()
                finally:
                    os._exit(0)
            children.append(child)
    work()
    for child in children:
        os.waitpid(child, 0)


class Package:
    """One whose skeleton pip has installed."""

    def __init__(self, info: str) -> None:
        self.info, self.root, self.mark = info, os.path.dirname(info), os.path.join(info, PENDING)
        self.key, self.installed_at = "".join(read_lines(self.mark)), os.stat(self.mark).st_ctime_ns
        self.record = {row[0]: row for row in csv.reader(read_lines(os.path.join(info, "RECORD"))) if row}
        self.record.pop(os.path.relpath(self.mark, self.root), None)

    def complete(self, staged: str, moved: set[str], shared: set[str]) -> None:
        """Move its files into place, and add their paths to `moved`. Add those that another package has too to `shared`."""
        for folder, _, files in os.walk(staged):
            for name in (os.path.join(folder, file)[len(staged) + 1 :] for file in files):
                self.record.setdefault(name, [name, "", ""])
        self.merge(staged, self.root, moved, shared)
        with open(os.path.join(self.info, "RECORD"), "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(sorted(self.record.values()))
        os.unlink(self.mark)

    def merge(self, source: str, target: str, moved: set[str], shared: set[str]) -> None:
        for entry in list(os.scandir(source)):
            path = os.path.join(target, entry.name)
            if not os.path.lexists(path):
                shutil.move(entry.path, path)
                moved.add(path)
            elif entry.is_dir():
                self.merge(entry.path, path, moved, shared)
            else:
                shared.add(path)
                # Of two packages with one file, the one that pip installed later has it.
                if is_within(path, moved) or os.lstat(path).st_ctime_ns <= self.installed_at:
                    os.unlink(path)
                    shutil.move(entry.path, path)
                    moved.add(path)


def is_within(path: str, places: set[str]) -> bool:
    return path in places or (path != "/" and is_within(os.path.dirname(path), places))


def likely_destination() -> str:
    """Where pip will install. If it is wrong, files are copied in place of being renamed."""
    overlay, own = os.path.join(OVERLAY, "site"), sysconfig.get_path("purelib")
    return overlay if os.path.exists(overlay) else own if is_writable(own) else site.getusersitepackages()


def unpack_all(installer: list[str], environment: str | None, key_prefix: str, must_compile: bool) -> None:
    site_folders()
    sites = Environment(environment).sites() if environment else []
    staging = os.path.join(sites[0] if sites else likely_destination(), STAGING + key_prefix)
    has_failed = False
    moved: set[str] = set()
    shared: set[str] = set()
    stage_as_they_come(staging, must_compile)
    packages = map(Package, pending(sites or package_folders(installer, site_folders())))
    ours = (package for package in packages if package.key.startswith(key_prefix))
    for package in sorted(ours, key=lambda package: package.installed_at):
        try:
            if not os.path.isdir(staged := os.path.join(staging, os.path.basename(package.key))):
                stage(ask(package.key), staged, must_compile)
            package.complete(staged, moved, shared)
        except Exception as error:
            has_failed, name = True, os.path.basename(package.info).rpartition(".")[0]
            print(f"ERROR: could not unpack {name}: {error}", file=sys.stderr)
    # Python knows a module's bytecode by a size and a second, which two packages' copies of it can share.
    for module in (path for path in shared if path.endswith(".py")):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(cache_from_source(module))
    shutil.rmtree(staging, ignore_errors=True)
    sys.exit(has_failed)


def main() -> None:
    request = json.load(sys.stdin)
    warnings.simplefilter("ignore")
    if "compile" in request:
        compile_for_store(request["compile"])
    # Where Python keeps no bytecode of its own, every import would compile again.
    unpack_all(
        request["installer"],
        request["environment"],
        request["key_prefix"],
        request["must_compile"] or bool(os.environ.get("PYTHONDONTWRITEBYTECODE")),
    )
