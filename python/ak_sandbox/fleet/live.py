"""A slow call's output so far, and the request to cancel it. Both cross by way of the response store."""

import asyncio
import base64
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable

from agentkernel.pipeline.response_store.base import ResponseStore
from agentkernel.sandbox.broker.base import ExecutionCompletion, ExecutionRequest
from agentkernel.sandbox.errors import SandboxError

from ak_sandbox import running_calls
from ak_sandbox.fleet import completions

_log = logging.getLogger("ak.sandbox.broker.worker")

# The numbers are the versions of the records' formats.
_OUTPUT, _CANCEL = "output-1:", "cancel-1:"
# As base64, with its record, this is within DynamoDB's limit of 400 KB.
_KEPT_BYTES = 128 * 1024
INTERVAL_SECONDS = 0.5


def _write(store: ResponseStore, key: str, body: dict[str, object]) -> None:
    store.add_message({"request_id": key, "session_id": key, "status_code": 200, "body": body})


def read_output(store: ResponseStore, task_id: str) -> tuple[int, bytes, str | None]:
    """Where the kept end of the call's output starts, that end, and how far the call has got."""
    body = store.get_message(_OUTPUT + task_id) or {}
    return int(body.get("start", 0)), base64.b64decode(body.get("data", "")), body.get("progress")


def ask_to_cancel(store: ResponseStore, task_id: str) -> None:
    """Whichever worker has the call, or gets it, finds this."""
    _write(store, _CANCEL + task_id, {"asked_at": str(time.time())})


class _Reporter:
    """Keeps the store up to date with one call. The call goes on if the store fails."""

    def __init__(self, store: ResponseStore, task_id: str) -> None:
        self._store, self._task_id = store, task_id
        self._call: running_calls.RunningCall | None = None
        self._written: tuple[int, str | None] = (0, None)

    def is_cancelled(self) -> bool:
        try:
            return self._store.get_message(_CANCEL + self._task_id) is not None
        except Exception as error:
            _log.debug("Could not look for the cancel of task %s: %s", self._task_id, error)
            return False

    def publish(self) -> None:
        if not self._call:
            return
        context = self._call.audit_context
        if (state := (context.output_size, context.progress)) != self._written:
            start, kept = context.output(-_KEPT_BYTES)
            body: dict[str, object] = {
                "start": start,
                "data": base64.b64encode(kept).decode(),
                "progress": state[1],
            }
            with contextlib.suppress(Exception):
                _write(self._store, _OUTPUT + self._task_id, body)
                self._written = state

    async def run(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL_SECONDS)
            self._call = self._call or running_calls.find(self._task_id)
            self.publish()
            if self._call and self.is_cancelled():
                self._call.cancel()


async def around(
    store: ResponseStore,
    process: Callable[[ExecutionRequest], Awaitable[ExecutionCompletion]],
    request: ExecutionRequest,
) -> ExecutionCompletion:
    """Have a worker `process` a request. One that is quick, and has not become a task, costs the store nothing."""
    reporter = _Reporter(store, request.task_id)
    is_task = request.wait_deadline is not None and time.time() >= request.wait_deadline
    if is_task and reporter.is_cancelled():
        return completions.failure(request, running_calls.CANCELLED, SandboxError)
    reporting = asyncio.create_task(reporter.run())
    try:
        return await process(request)
    finally:
        reporting.cancel()
        reporter.publish()
