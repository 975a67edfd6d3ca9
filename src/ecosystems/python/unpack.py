"""Writes the files of the wheels that pip was given skeletons of, or compiles one wheel for the store.

It runs with -I -S on Python 3.8 or later, and runs no code of any package. gateway/parcels.rs is the other end.
"""

# ruff: noqa: F821 (folders.py is sent ahead of this file)
import contextlib
import csv
import json
import marshal
import os
import shutil
import socket
import sys
import tempfile
import warnings
import zipfile
from importlib.util import MAGIC_NUMBER, cache_from_source

BLOCK = 1 << 20
MAX_PROCESSES = 4
# Beyond this a file is data that only looks like a module, and Python can compile it if it is ever imported.
MAX_SOURCE_BYTES = 8 << 20


def ask(key):
    connection = socket.create_connection(("127.0.0.1", int(os.environ["AK_PARCELS_PORT"])))
    stream = connection.makefile("rwb")
    stream.write(key.encode())
    stream.flush()
    return stream


def receive(stream):
    """The next archive, or None if there is none."""
    header = stream.read(8)
    left, file = int.from_bytes(header, "big"), tempfile.TemporaryFile()  # noqa: SIM115 (the archive owns it)
    while left and (block := stream.read(min(left, BLOCK))):
        left -= file.write(block)
    if left or len(header) < 8:
        raise OSError("the worker did not send it")
    return zipfile.ZipFile(file) if file.tell() else None


def left_out(wheel):
    """The members that a skeleton does not have."""
    for member in wheel.infolist():
        parts = member.filename.split("/")
        if not member.is_dir() and not (len(parts) > 1 and parts[0].endswith((".dist-info", ".data"))):
            if not {"", ".", ".."}.isdisjoint(parts):
                raise OSError(f"its path {member.filename!r} leaves its folder")
            yield member


def compiled(wheel, member):
    if member.file_size <= MAX_SOURCE_BYTES:
        # As for pip, a file that does not compile is no error.
        with contextlib.suppress(Exception):
            return marshal.dumps(compile(wheel.read(member), member.filename, "exec", dont_inherit=True))
    return None


def compile_for_store(key):
    stream = ask(key)
    with receive(stream) as wheel, tempfile.TemporaryFile() as file:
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


class Package:
    """One whose skeleton pip has installed."""

    def __init__(self, info):
        self.info, self.root, self.mark = info, os.path.dirname(info), os.path.join(info, PENDING)
        self.key, self.installed_at = "".join(read_lines(self.mark)), os.stat(self.mark).st_mtime_ns
        self.record = {row[0]: row for row in read_record(info)}
        self.record.pop(os.path.relpath(self.mark, self.root), None)
        self.folders = set()

    def create(self, name, mode):
        """Open a new file. Return None where a package that pip installed later has one."""
        path = os.path.join(self.root, name)
        if (folder := os.path.dirname(path)) not in self.folders:
            os.makedirs(folder, exist_ok=True)
            self.folders.add(folder)
        self.record.setdefault(name, [name, "", ""])
        while True:
            try:
                return open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb")
            except FileExistsError:
                if os.lstat(path).st_mtime_ns > self.installed_at:
                    return None
                os.unlink(path)

    def unpack(self, owners, must_compile):
        stream = ask(self.key)
        wheel, bytecode = receive(stream), receive(stream)
        is_stored = bytecode is not None and bytecode.comment == MAGIC_NUMBER
        stored = set(bytecode.namelist()) if is_stored else ()
        for member in left_out(wheel):
            name, mode = member.filename, member.external_attr >> 16
            file = self.create(name, 0o666) if owners.get((self.root, name), self) is self else None
            if file is None:
                continue
            with file, wheel.open(member) as source:
                shutil.copyfileobj(source, file, BLOCK)
                file.flush()
                status = os.fstat(file.fileno())
                if mode & 0o170000 == 0o100000 and mode & 0o111:
                    os.fchmod(file.fileno(), status.st_mode | 0o111)
            if name in stored:
                self.write_bytecode(name, status, bytecode.read(name))
            elif must_compile and not is_stored and name.endswith(".py"):
                self.write_bytecode(name, status, compiled(wheel, member))
        with open(os.path.join(self.info, "RECORD"), "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(sorted(self.record.values()))
        os.unlink(self.mark)

    def write_bytecode(self, name, source, code):
        facts = (0, int(source.st_mtime), source.st_size)
        header = MAGIC_NUMBER + b"".join((fact & 0xFFFFFFFF).to_bytes(4, "little") for fact in facts)
        if file := code and self.create(cache_from_source(name), 0o666):
            with file:
                file.write(header + code)


def unpack_all(installer, must_compile):
    packages = [Package(info) for info in pending(package_folders(installer, site_folders()))]
    # Of two packages with one file, the one that pip installed later has it.
    packages.sort(key=lambda package: package.installed_at)
    owners = {(package.root, name): package for package in packages for name in package.record}
    packages.sort(key=lambda package: -len(package.record))
    queue, feed = os.pipe()
    os.write(feed, b"".join(number.to_bytes(2, "big") for number in range(len(packages))))
    os.close(feed)

    def work():
        has_failed = False
        while number := os.read(queue, 2):
            package = packages[int.from_bytes(number, "big")]
            try:
                package.unpack(owners, must_compile)
            except Exception as error:
                has_failed, name = True, os.path.basename(package.info).rpartition(".")[0]
                discard(package.info, package.record)
                print(f"ERROR: could not unpack {name}: {error}", file=sys.stderr, flush=True)
        return has_failed

    children = []
    with contextlib.suppress(OSError):
        for _ in range(min(len(os.sched_getaffinity(0)), MAX_PROCESSES, len(packages)) - 1):
            if (child := os.fork()) == 0:
                os._exit(work())
            children.append(child)
    sys.exit(any([work(), *(os.waitpid(child, 0)[1] for child in children)]))


def main():
    request = json.load(sys.stdin)
    warnings.simplefilter("ignore")
    if "compile" in request:
        compile_for_store(request["compile"])
    # Where Python keeps no bytecode of its own, every import would compile again.
    unpack_all(
        request["installer"], request["must_compile"] or bool(os.environ.get("PYTHONDONTWRITEBYTECODE"))
    )


main()
