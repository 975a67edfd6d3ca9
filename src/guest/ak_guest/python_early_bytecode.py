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
import re
import select
import signal
import sys
import warnings
import zipfile
from importlib.util import MAGIC_NUMBER, cache_from_source

from ak_guest import python_journal
from ak_guest.python_folders import is_worth_compiling
from ak_guest.spare_room import has_spare_room
from ak_guest.starvation import free_memory

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

# The install waits for the module that is being compiled when pip ends.
MAX_SOURCE_BYTES, MAX_SECONDS_A_MODULE = 1 << 20, 2
MAX_HELD_BYTES = 64 << 20
# What must stay free for pip, and what the compiler can take for a byte of source.
RESERVED_BYTES, COST_A_BYTE = 128 << 20, 300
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


def next_wheel(orders: Orders) -> str | None:
    """The path of the first of the named packages that pip has downloaded whole."""
    paths = glob.glob(f"{glob.escape(orders.folder)}/*/*.whl") if orders.names else []
    by_name = {
        re.sub(r"[_.]+", "-", os.path.basename(path).partition("-")[0]).lower(): path for path in paths
    }
    for name in orders.names:
        if name in by_name and zipfile.is_zipfile(by_name[name]):
            orders.names.remove(name)
            return by_name[name]
    return None


def sources_in(path: str) -> Iterator[tuple[str, bytes]]:
    # pip says what is wrong with a wheel, and may have removed it by now.
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as wheel:
        for member in wheel.infolist():
            if member.file_size <= MAX_SOURCE_BYTES and is_worth_compiling(member.filename, member.file_size):
                with wheel.open(member) as file:
                    yield member.filename, file.read(MAX_SOURCE_BYTES)


def compile_until_pip_ends() -> dict[str, tuple[bytes, bytes]]:
    """The source and the bytecode of each module that there was time for, by its name in its wheel."""
    orders, held = Orders(), 0
    sources: Iterator[tuple[str, bytes]] = iter(())
    compiled: dict[str, tuple[bytes, bytes]] = {}
    while not orders.has_pip_ended:
        if (room := free_memory() - RESERVED_BYTES) < 0:
            sys.exit()
        name, source = next(sources, ("", b"")) if held < MAX_HELD_BYTES else ("", b"")
        if name and len(source) * COST_A_BYTE < room:
            signal.alarm(MAX_SECONDS_A_MODULE)
            # As for pip, a file that does not compile is no error.
            with contextlib.suppress(Exception):
                compiled[name] = source, marshal.dumps(compile(source, name, "exec", dont_inherit=True))
                held += sum(map(len, compiled[name]))
            signal.alarm(0)
        elif not name and (wheel := next_wheel(orders)):
            sources = sources_in(wheel)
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
    if len(os.sched_getaffinity(0)) < 2:
        return
    os.nice(5)
    warnings.simplefilter("ignore")
    compiled = compile_until_pip_ends()
    for folder, module in python_journal.new_modules() if compiled else ():
        if found := compiled.get(module[len(folder) + 1 :]):
            with contextlib.suppress(OSError):
                write_bytecode(module, *found)
