"""Compiles wheels on a spare core while pip installs them, so that the first import has less to compile.

It runs none of their code, and writes nothing until pip has succeeded. `session/early_bytecode.rs` is the other end.
Its input is lines of JSON: pip's temporary folder, the name of each package as pip fetches it, and at last null.
"""

from __future__ import annotations

import contextlib
import glob
import json
import marshal
import os
import select
import signal
import sys
import time
import warnings
import zipfile
from importlib.util import MAGIC_NUMBER, cache_from_source

from ak_guest import python_journal
from ak_guest.python_folders import is_worth_compiling, project_of
from ak_guest.python_import_order import ImportOrder
from ak_guest.spare_room import has_spare_room
from ak_guest.starvation import free_memory

# The install waits for the module that is being compiled when pip ends.
MAX_SOURCE_BYTES, MAX_SECONDS_A_MODULE = 1 << 20, 2
MAX_HELD_BYTES = 64 << 20
# What must stay free for pip, and what the compiler can take for a byte of source.
RESERVED_BYTES, COST_A_BYTE = 128 << 20, 300
MAX_OPEN_WHEELS = 200
# An engine carries a download through several processes, which keep this many cores busy. Our lower priority counts
# only within the sandbox, so with no core left over, compiling would hold pip up.
DOWNLOAD_CORES = 2
POLL_SECONDS = 0.02


class Orders:
    """What the worker has said so far."""

    def __init__(self) -> None:
        self.unread = b""
        self.folder = ""
        self.names: list[str] = []
        self.has_pip_ended = False

    def read(self, seconds: float) -> None:
        if not select.select([sys.stdin], [], [], seconds)[0]:
            return
        if not (more := os.read(sys.stdin.fileno(), 1 << 16)):
            sys.exit()
        *lines, self.unread = (self.unread + more).split(b"\n")
        for order in map(json.loads, lines):
            if order is None:
                self.has_pip_ended = True
            elif self.folder:
                self.names.append(order)
            else:
                self.folder = order


class Wheels:
    """The modules of the named packages that pip has downloaded whole."""

    def __init__(self) -> None:
        self.opened: list[zipfile.ZipFile] = []
        self.wheel_of: dict[str, zipfile.ZipFile] = {}
        self.order = ImportOrder()
        self.is_downloading = False
        self.next_look = 0.0

    def look(self, orders: Orders) -> None:
        if not orders.names or time.monotonic() < self.next_look:
            return
        paths = {project_of(path): path for path in glob.glob(f"{glob.escape(orders.folder)}/*/*.whl")}
        self.is_downloading = False
        for name in [name for name in orders.names if name in paths]:
            if zipfile.is_zipfile(paths[name]):
                orders.names.remove(name)
                self.open(paths[name])
            else:
                self.is_downloading = True
        self.next_look = time.monotonic() + POLL_SECONDS

    def open(self, path: str) -> None:
        if len(self.opened) >= MAX_OPEN_WHEELS:
            return
        # pip says what is wrong with a wheel, and may have removed it by now.
        with contextlib.suppress(Exception):
            self.opened.append(wheel := zipfile.ZipFile(path))
            for member in wheel.infolist():
                name, size = member.filename, member.file_size
                if size <= MAX_SOURCE_BYTES and is_worth_compiling(name, size):
                    self.wheel_of[name] = wheel
                    self.order.add(name)

    def compile(self, name: str, room: float) -> tuple[bytes, bytes] | None:
        """The source and the bytecode of a module, if it compiles in `room` bytes of memory."""
        # As for pip, a file that does not compile is no error.
        with contextlib.suppress(Exception), self.wheel_of[name].open(name) as file:
            source = file.read(MAX_SOURCE_BYTES)
            if len(source) * COST_A_BYTE < room:
                code = compile(source, name, "exec", dont_inherit=True)
                self.order.follow_imports(name, source, set(code.co_names))
                return source, marshal.dumps(code)
        return None

    def close(self) -> None:
        """Give back the disk space of those that pip has removed."""
        for wheel in self.opened:
            wheel.close()


def compile_until_pip_ends(wheels: Wheels, has_few_cores: bool) -> dict[str, tuple[bytes, bytes]]:
    """The source and the bytecode of each module that there was time for, by its name in its wheel."""
    orders, held = Orders(), 0
    compiled: dict[str, tuple[bytes, bytes]] = {}
    while not orders.has_pip_ended:
        if (room := free_memory() - RESERVED_BYTES) < 0:
            sys.exit()
        wheels.look(orders)
        must_wait = held >= MAX_HELD_BYTES or (wheels.is_downloading and has_few_cores)
        if name := None if must_wait else wheels.order.take():
            signal.alarm(MAX_SECONDS_A_MODULE)
            if found := wheels.compile(name, room):
                compiled[name] = found
                held += sum(map(len, found))
            signal.alarm(0)
        orders.read(0 if name else POLL_SECONDS)
    return compiled


def write_bytecode(module: str, source: bytes, code: bytes) -> None:
    """Write it only if `module` has that source, since another wheel may have put its own there."""
    with open(module, "rb", buffering=0) as file:
        changed = int(os.fstat(file.fileno()).st_mtime) & 0xFFFFFFFF
        if file.read(len(source) + 1) != source or not has_spare_room(module):
            return
    path = cache_from_source(module)
    if not os.access(os.path.dirname(path), os.F_OK):
        os.mkdir(os.path.dirname(path))
    content = b"".join([bytes(8), changed.to_bytes(4, "little"), len(source).to_bytes(4, "little"), code])
    # Half a file would break every import of its module, but Python passes over one with no magic number.
    with open(path, "xb", buffering=0) as file, contextlib.suppress(OSError):
        if file.write(content) == len(content):
            os.pwrite(file.fileno(), MAGIC_NUMBER, 0)
            return
    os.unlink(path)


def main() -> None:
    if (cores := len(os.sched_getaffinity(0))) < 2:
        return
    os.nice(5)
    warnings.simplefilter("ignore")
    with contextlib.closing(Wheels()) as wheels:
        compiled = compile_until_pip_ends(wheels, has_few_cores=cores <= DOWNLOAD_CORES)
    for folder, module in python_journal.new_modules() if compiled else ():
        if found := compiled.get(module[len(folder) + 1 :]):
            with contextlib.suppress(OSError):
                write_bytecode(module, *found)
