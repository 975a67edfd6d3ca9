"""Keeps bytecode, which an install can do without, from taking the last of a file system."""

from __future__ import annotations

import posix as os

RESERVED_BYTES = 16 << 20


def has_spare_room(module: str | bytes) -> bool:
    found = os.statvfs(module)
    # A file system that does not know its size says that it has no blocks.
    return not found.f_blocks or found.f_bavail * found.f_frsize > RESERVED_BYTES
