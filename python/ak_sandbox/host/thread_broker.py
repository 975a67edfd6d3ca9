"""Carries a caller's cancellation over to the `thread` flavor's own loop, and restarts it after a fork."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from agentkernel.sandbox.broker.base import ExecutionRequest
from agentkernel.sandbox.broker.thread import ThreadBroker

from ak_sandbox._calls import settle
from ak_sandbox.host.patching import wrap


@dataclass
class _Flight:
    cancelled: Future[None] = field(default_factory=Future)
    ended: Future[None] = field(default_factory=Future)


_flights: dict[str, _Flight] = {}


async def _submit(
    original: Callable[..., Awaitable[Any]], self: Any, request: ExecutionRequest, wait: float | None = None
) -> Any:
    if self._thread is not None and not self._thread.is_alive() and not self._closed:
        ThreadBroker.__init__(self)  # The thread stayed in the parent process.
    flight = _flights[request.task_id] = _Flight()
    try:
        return await original(self, request, wait)
    except asyncio.CancelledError:
        flight.cancelled.set_result(None)
        if self._thread.is_alive():
            await settle(asyncio.wrap_future(flight.ended))
        raise
    finally:
        _flights.pop(request.task_id, None)


async def _handle(original: Callable[..., Any], self: Any, request: ExecutionRequest, response: Any) -> None:
    flight = _flights.get(request.task_id) or _Flight()  # None is left of a call that became a task.
    loop = asyncio.get_running_loop()
    work = loop.create_task(original(self, request, response))
    flight.cancelled.add_done_callback(lambda _: work.done() or loop.call_soon_threadsafe(work.cancel))
    try:
        await settle(work)
    finally:
        flight.ended.set_result(None)


def hook() -> None:
    """Wrap both ends of the broker."""
    wrap(ThreadBroker, "submit", _submit)
    wrap(ThreadBroker, "_handle", _handle)
