"""Runs code and commands at most once, though the queue delivers a request at least once.

A worker claims a request in the response store before it runs it, and renews the claim while it does. A worker that is
given the request again waits for that one. If the claim stops changing, its worker has died, and the call is not repeated.
"""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Iterator

from agentkernel.pipeline.response_store.base import ResponseStore
from agentkernel.sandbox.broker.base import ExecutionRequest

from ak_sandbox.dispatch import EDIT, WATCH

_log = logging.getLogger("ak.sandbox.broker.worker")

# The number is the version of the record's format.
_PREFIX = "claim-1:"
_RENEWAL_SECONDS = 1
_SILENCE_SECONDS = 6
_POLL_SECONDS = 0.25


class Claim:
    """The claim on one request. Each message has a thread to itself, so calls may block."""

    def __init__(self, store: ResponseStore, task_id: str) -> None:
        self._store, self._task_id = store, task_id

    @staticmethod
    def is_needed(request: ExecutionRequest) -> bool:
        """Whether running `request` again could do harm."""
        is_program = request.operation in ("execute_code", "execute_command") and WATCH not in request.payload
        return is_program or EDIT in request.payload

    def read(self) -> object:
        """What its worker last wrote, or `None` if nobody has claimed the request."""
        return self._store.get_message(_PREFIX + self._task_id)

    def is_answered(self) -> bool:
        """Whether the request's completion is stored. The claim is released only after that, so read the claim first."""
        return self._store.get_message(self._task_id) is not None

    def release(self) -> None:
        """Forget the claim of a request that is answered."""
        self._store.delete_message(_PREFIX + self._task_id)

    async def wait_for_holder(self) -> bool:
        """Wait while the worker that has the claim lives. Return whether it has answered."""
        last, since = None, time.monotonic()
        # By changes, and not by their times, since two machines' clocks may differ.
        while time.monotonic() - since < _SILENCE_SECONDS:
            record = self.read()
            if self.is_answered():
                return True
            if record != last:
                last, since = record, time.monotonic()
            await asyncio.sleep(_POLL_SECONDS)
        return False

    def is_renewed(self) -> bool:
        """Whether a worker that lives has the claim."""
        first, deadline = self.read(), time.monotonic() + _SILENCE_SECONDS
        while first is not None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            if self.read() != first:
                return True
        return False

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Claim the request, or raise. A thread renews the claim, since a provider may block the event loop."""
        self._write()
        has_ended = threading.Event()

        def renew() -> None:
            while not has_ended.wait(_RENEWAL_SECONDS):
                try:
                    self._write()
                except Exception as error:
                    _log.warning("Could not renew the claim on request %s: %s", self._task_id, error)

        threading.Thread(target=renew, name="ak-sandbox-claim", daemon=True).start()
        try:
            yield
        finally:
            has_ended.set()

    def _write(self) -> None:
        key, body = _PREFIX + self._task_id, {"renewed_at": str(time.time())}
        self._store.add_message({"request_id": key, "session_id": key, "status_code": 200, "body": body})
