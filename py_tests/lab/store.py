"""Follows what a worker says of its store, and reads its packs."""

import asyncio
import logging
import struct

import zstandard

from lab.servers import wait_until


def first_records(cache):
    """The content of each pack's first block, by the pack's path."""
    found = {}
    for path in cache.glob("pack-2-*"):
        pack = path.read_bytes()
        payload_bytes, content_bytes = struct.unpack(">II", pack[:8])
        payload = pack[12 : 12 + payload_bytes]
        found[path] = payload if payload_bytes == content_bytes else zstandard.decompress(payload)
    return found


class StoreLog(logging.Handler):
    def __enter__(self):
        self.lines, self.logger = [], logging.getLogger("ak.sandbox.installs.store")
        self.logger.setLevel(logging.INFO)
        self.logger.addHandler(self)
        return self

    def __exit__(self, *error):
        self.logger.removeHandler(self)
        self.logger.setLevel(logging.NOTSET)

    def emit(self, record):
        self.lines.append(record.getMessage())

    def count(self, words):
        return sum(words in line for line in self.lines)

    @property
    def recalled(self):
        return self.count("came from the store")

    async def remembered(self, count=1):
        """Waits until the worker has remembered `count` installs in all."""
        await asyncio.to_thread(wait_until, lambda: self.count("is remembered") >= count)
