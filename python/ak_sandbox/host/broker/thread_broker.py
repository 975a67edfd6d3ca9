"""Carries a caller's cancellation over to the `thread` flavor's own loop, and restarts it after a fork."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from dataclasses import dataclass, field

from agentkernel.sandbox import SandboxResult, SandboxTask
from agentkernel.sandbox.broker.base import ExecutionRequest
from agentkernel.sandbox.broker.thread import ThreadBroker

from ak_sandbox._calls import settle
from ak_sandbox.host.patching import wrap


@dataclass
class _Call:
    cancelled: Future[None] = field(default_factory=Future)
    ended: Future[None] = field(default_factory=Future)


_calls: dict[str, _Call] = {}


async def _submit(
    original: Callable[..., Awaitable[SandboxResult | SandboxTask]],
    self: ThreadBroker,
    request: ExecutionRequest,
    wait: float | None = None,
) -> SandboxResult | SandboxTask:
    if self._thread is not None and not self._thread.is_alive() and not self._closed:
        ThreadBroker.__init__(self)  # The thread stayed in the parent process.
    call = _calls[request.task_id] = _Call()
    try:
        return await original(self, request, wait)
    except asyncio.CancelledError:
        call.cancelled.set_result(None)
        if self._thread is not None and self._thread.is_alive():
            await settle(asyncio.wrap_future(call.ended))
        raise
    finally:
        _calls.pop(request.task_id, None)


async def _handle(
    original: Callable[..., Coroutine[object, object, None]],
    self: ThreadBroker,
    request: ExecutionRequest,
    response: object,
) -> None:
    call = _calls.get(request.task_id) or _Call()  # None is left of a call that became a task.
    loop = asyncio.get_running_loop()
    work = loop.create_task(original(self, request, response))
    call.cancelled.add_done_callback(lambda _: work.done() or loop.call_soon_threadsafe(work.cancel))
    try:
        await settle(work)
    finally:
        call.ended.set_result(None)


def hook() -> None:
    """Wrap both ends of the broker."""
    wrap(ThreadBroker, "submit", _submit)
    wrap(ThreadBroker, "_handle", _handle)
