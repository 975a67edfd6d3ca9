"""Adapts native calls to Python: to coroutines that clean up when cancelled, and to validators."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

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


async def drive(start: Callable[..., _native.Work], *arguments: object) -> Any:
    """Await `start(cancellation, *arguments)`, and in this task whatever Python code that calls for.

    When cancelled, this too returns only once the work has cleaned up.
    """
    cancellation = _native.Cancellation(is_traced := _telemetry.is_tracing())
    work, woken = start(cancellation, *arguments), asyncio.Event()
    wake = functools.partial(asyncio.get_running_loop().call_soon_threadsafe, woken.set)
    cancelled: asyncio.CancelledError | None = None
    try:
        while not (step := work.step(wake))[0]:
            try:
                if step[1] is None:
                    await woken.wait()
                    woken.clear()
                else:
                    work.resume(await step[1])
            except (Exception, SystemExit, KeyboardInterrupt, asyncio.CancelledError) as error:
                if isinstance(error, asyncio.CancelledError):
                    cancelled = error
                    cancellation.cancel()
                elif step[1] is None:
                    raise
                if step[1] is not None:
                    work.fail(error)
    except Exception:
        if cancelled is None:
            raise
    finally:
        if is_traced:
            _telemetry.export(cancellation.take_spans())
    if cancelled is not None:
        raise cancelled
    return step[1]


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
