"""Adapts native calls to Python: to coroutines that clean up when cancelled, and to validators."""

import asyncio
import contextlib
import contextvars
import weakref
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, ClassVar, Self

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


class _Waiters:
    """The calls of one event loop that wait for the core. The loop keeps this, so its descriptor closes with the loop."""

    _by_loop: ClassVar[weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, weakref.ref[Self]]] = (
        weakref.WeakKeyDictionary()
    )

    def __init__(self) -> None:
        self.wakeups = _native.Wakeups()
        self._waiting: dict[int, asyncio.Future[None]] = {}

    @classmethod
    def of_this_loop(cls) -> Self:
        loop = asyncio.get_running_loop()
        known = cls._by_loop.get(loop)
        if (waiters := known() if known else None) is None:
            waiters = cls()
            # In a context of its own, or the loop would keep its first caller's conversation.
            contextvars.Context().run(loop.add_reader, waiters.wakeups.fileno(), waiters._wake)
            cls._by_loop[loop] = weakref.ref(waiters)
        return waiters

    def expect(self, number: int) -> asyncio.Future[None]:
        self._waiting[number] = woken = asyncio.get_running_loop().create_future()
        return woken

    def forget(self, number: int) -> None:
        self._waiting.pop(number, None)

    def _wake(self) -> None:
        # A call that is not waiting here goes on anyway, once what it awaits has ended.
        for number in self.wakeups.take():
            if (woken := self._waiting.get(number)) and not woken.done():
                woken.set_result(None)


async def drive(start: Callable[..., _native.Work], *arguments: object) -> Any:
    """Await `start(cancellation, *arguments)`, and in this task whatever Python code that calls for.

    When cancelled, this too returns only once the work has cleaned up.
    """
    cancellation = _native.Cancellation(is_traced := _telemetry.is_tracing())
    waiters, work = _Waiters.of_this_loop(), start(cancellation, *arguments)
    cancelled: asyncio.CancelledError | None = None
    try:
        while not (step := work.step(waiters.wakeups, id(work)))[0]:
            try:
                if step[1] is None:
                    await waiters.expect(id(work))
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
        waiters.forget(id(work))
        # An exception keeps this frame, which must not keep the loop's descriptor.
        del waiters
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
