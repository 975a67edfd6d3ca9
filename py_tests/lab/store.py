"""Follows what a worker says of its store."""

import asyncio
import logging

from lab.servers import wait_until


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

    async def compressed(self, count=1):
        await asyncio.to_thread(wait_until, lambda: self.count("is compressed") >= count)

    async def remembered(self, count=1):
        """Waits until the worker has remembered `count` installs in all."""
        await asyncio.to_thread(wait_until, lambda: self.count("is remembered") >= count)
