"""Writes the files of the store's packs, which come on its input. `ecosystems/pack.rs` has the format.

It imports almost nothing, since every repeated install waits for it to start.
"""

from __future__ import annotations

import io
import posix as os
import sys

from ak_guest.blocks import Blocks, load_zstd
from ak_guest.spare_room import has_spare_room

FILE, LINK, BYTECODE, STAGE, SEARCH, END = b"FLBDPE"
# The exit code at which the worker sends the packs again, decompressed.
LACKS_ZSTD = 3
HEADER_BYTES = 13
BLOCK = 1 << 20
F_SETPIPE_SZ = 1031
NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC


def header(kind: int, mode: int, name: bytes, size: int) -> bytes:
    return b"%c%b%b%b%b" % (
        kind,
        mode.to_bytes(2, "big"),
        len(name).to_bytes(2, "big"),
        size.to_bytes(8, "big"),
        name,
    )


class Writer:
    def __init__(self, source: Blocks) -> None:
        self.source = source
        self.umask = os.umask(0)
        os.umask(self.umask)
        self.folders = {b""}
        self.staging = b""
        self.searched: list[bytes] = []
        self.suffix = f".{sys.implementation.cache_tag}.pyc".encode()

    def make_folder(self, folder: bytes) -> None:
        if folder not in self.folders:
            self.make_folder(folder.rpartition(b"/")[0])
            try:
                os.mkdir(folder)
            except OSError:
                # It is there already, unless this fails too.
                os.stat(folder)
            self.folders.add(folder)

    def copy(self, size: int, file: int | None) -> None:
        while size:
            block = self.source.take(size)
            size -= len(block)
            while block and file is not None:
                block = block[os.write(file, block) :]

    def write(self, path: bytes, mode: int, size: int, first: bytes = b"") -> None:
        self.make_folder(path.rpartition(b"/")[0])
        file = os.open(path, NEW_FILE, mode)
        # As for pip, a program is one for everybody.
        if mode & self.umask & 0o111:
            os.fchmod(file, mode & (~self.umask | 0o111))
        if first and os.write(file, first) < len(first):
            raise OSError("the disk is full")
        self.copy(size, file)
        os.close(file)

    def find_source(self, name: bytes, facts: bytes) -> bytes | None:
        """The module that has the CRC-32 and the size in `facts`. Another package may have put its own in that place."""
        import zlib

        for path in (b"%b/%b" % (folder, name) for folder in self.searched):
            if os.access(path, os.R_OK) and os.stat(path).st_size == int.from_bytes(facts[4:], "little"):
                with open(path, "rb") as file:
                    if zlib.crc32(file.read()) == int.from_bytes(facts[:4], "little"):
                        return path
        return None

    def write_bytecode(self, name: bytes, mode: int, size: int) -> None:
        start = self.source.read(16)
        source = b"%b/%b" % (self.staging, name) if self.staging else self.find_source(name, start[8:])
        if source is None or not (self.staging or has_spare_room(source)):
            self.copy(size - 16, None)
            return
        folder, _, module = source[:-3].rpartition(b"/")
        path = b"%b/__pycache__/%b%b" % (folder, module, self.suffix)
        start = start[:8] + (int(os.stat(source).st_mtime) & 0xFFFFFFFF).to_bytes(4, "little") + start[12:]
        if self.staging:
            self.write(path, mode, size - 16, start)
            return
        # Half a file would break every import of its module.
        try:
            self.write(path + b".new", mode, size - 16, start)
        except OSError:
            os.unlink(path + b".new")
            raise
        os.rename(path + b".new", path)

    def follow(self) -> bool:
        """Do as the records say. Return whether the last says that all is there."""
        while True:
            fields = self.source.read(HEADER_BYTES)
            kind, mode, size = (
                fields[0],
                int.from_bytes(fields[1:3], "big"),
                int.from_bytes(fields[5:], "big"),
            )
            name = self.source.read(int.from_bytes(fields[3:5], "big"))
            if b"/../" in b"/%b/" % name:
                return False
            if kind == FILE and self.staging:
                self.write(b"%b/%b" % (self.staging, name), mode, size)
            elif kind == BYTECODE:
                self.write_bytecode(name, mode, size)
            elif kind == LINK and self.staging:
                path = b"%b/%b" % (self.staging, name)
                self.make_folder(path.rpartition(b"/")[0])
                os.symlink(self.source.read(size), path)
            elif kind == STAGE:
                self.staging = name
                self.make_folder(name)
            elif kind == SEARCH:
                self.searched.append(name)
            else:
                return kind == END


def main(is_compressed: bool) -> None:
    decompress = load_zstd() if is_compressed else None
    if is_compressed and decompress is None:
        os._exit(LACKS_ZSTD)
    try:
        import fcntl

        fcntl.fcntl(0, F_SETPIPE_SZ, BLOCK)
    except OSError:
        pass
    os._exit(not Writer(Blocks(io.BufferedReader(io.FileIO(0)), decompress)).follow())
