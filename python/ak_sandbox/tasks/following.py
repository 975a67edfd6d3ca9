"""Gives an application the output of calls as it comes."""

import asyncio
import codecs
import contextlib
import inspect
import logging
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar

from agentkernel.sandbox import SandboxResult, SandboxTask

from ak_sandbox.host.types import Manager
from ak_sandbox.tasks.slow_calls import Output

_log = logging.getLogger("ak.sandbox")

type OnOutput = Callable[[str, str], Awaitable[None] | None]

callback: ContextVar[OnOutput | None] = ContextVar("callback", default=None)


@contextlib.contextmanager
def follow_output(self: Manager, on_output: OnOutput) -> Iterator[None]:
    """Call `on_output(task_id, text)` with what is printed by each call that is made inside the `with` block."""
    token = callback.set(on_output)
    try:
        yield
    finally:
        callback.reset(token)


class _Follower:
    def __init__(self, manager: Manager, task_id: str, on_output: OnOutput) -> None:
        self._output = Output(manager, task_id)
        self._task_id, self._on_output = task_id, on_output
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self.seen = 0

    async def tell(self, text: str) -> None:
        # The application's fault must not cost the call its result.
        try:
            if text and inspect.isawaitable(answer := self._on_output(self._task_id, text)):
                await answer
        except Exception:
            _log.exception("The callback of follow_output failed")

    async def catch_up(self) -> None:
        try:
            start, kept, _ = await self._output.read(self.seen)
        except Exception as error:
            _log.debug("Could not read the output of task %s: %s", self._task_id, error)
            return
        gap = f"\n[... {start - self.seen} bytes omitted ...]\n" if start > self.seen else ""
        new, self.seen = kept[max(self.seen - start, 0) :], max(self.seen, start + len(kept))
        await self.tell(gap + self._decoder.decode(new))

    async def run(self, has_ended: asyncio.Event) -> None:
        while not has_ended.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(has_ended.wait(), self._output.interval)
            await self.catch_up()


async def followed(
    manager: Manager, task_id: str, answer: Awaitable[SandboxResult | SandboxTask], on_output: OnOutput
) -> SandboxResult | SandboxTask:
    """Await the `answer` to a call, and pass on its output meanwhile."""
    follower, has_ended = _Follower(manager, task_id, on_output), asyncio.Event()
    following = asyncio.create_task(follower.run(has_ended))
    try:
        outcome = await answer
    except asyncio.CancelledError:
        following.cancel()
        raise
    finally:
        has_ended.set()
        await asyncio.wait([following])
    # It ended before the first look, or its provider gives output only at the end.
    if isinstance(outcome, SandboxResult) and not follower.seen:
        await follower.tell(outcome.stdout + outcome.stderr)
    return outcome
