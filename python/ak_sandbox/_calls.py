"""Adapts native calls to Python: to coroutines that clean up when cancelled, and to validators."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator

from ak_sandbox import _native, _telemetry
from ak_sandbox.errors import SandboxConfigError


async def call[T](
    start: Callable[..., asyncio.Future[T]],
    *arguments: object,
    undo: Callable[[T], Awaitable[None]] | None = None,
) -> T:
    """Await `start(cancellation, *arguments)`.

    When cancelled, this returns only once the work has been killed. `undo` disposes of a result
    that arrived too late to be returned.
    """
    cancellation = _native.Cancellation(is_traced := _telemetry.is_tracing())
    future = start(cancellation, *arguments)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        cancellation.cancel()
        if await settle(future) and undo is not None:
            await settle(asyncio.ensure_future(undo(future.result())))
        raise
    finally:
        if is_traced:
            _telemetry.export(cancellation.take_spans())


async def settle[T](future: asyncio.Future[T]) -> bool:
    """Wait for a bounded clean-up, through any further cancellation. Say whether it succeeded."""
    while not future.done():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait([future])
    return not future.cancelled() and future.exception() is None


@contextlib.contextmanager
def as_value_error() -> Iterator[None]:
    """Around one of the core's checks in a pydantic validator, where a refusal must be a `ValueError`."""
    try:
        yield
    except SandboxConfigError as error:
        raise ValueError(str(error)) from None
