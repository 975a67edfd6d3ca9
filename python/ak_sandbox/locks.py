"""A lock for each key, usable from any thread and event loop."""

import asyncio
import contextlib
import os
import threading
from collections import deque
from collections.abc import AsyncIterator, Hashable
from concurrent.futures import Future


class KeyedLocks:
    """First come, first served. A key that nobody holds takes no memory."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._guard = threading.Lock()
        self._queues: dict[Hashable, deque[Future[None] | None]] = {}

    @contextlib.asynccontextmanager
    async def hold(self, key: Hashable) -> AsyncIterator[None]:
        """Wait for the lock of `key`, and keep it until the block ends."""
        if self._process != os.getpid():
            self._reset()  # Whoever held a lock at the fork is not in this process.
        waiter: Future[None] | None = None  # Only one who must wait needs it.
        with self._guard:
            queue = self._queues.setdefault(key, deque())
            if queue:
                waiter = Future()
                waiter.set_running_or_notify_cancel()  # So a waiter's cancellation leaves it settable.
            queue.append(waiter)
        try:
            if waiter is not None:
                await asyncio.wrap_future(waiter)
            yield
        finally:
            with self._guard:
                was_first = queue[0] is waiter
                queue.remove(waiter)
                if not queue:
                    self._queues.pop(key, None)
                elif was_first and queue[0] is not None:
                    queue[0].set_result(None)
