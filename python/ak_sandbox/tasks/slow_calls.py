"""Looks at a call that outlasted its wait and so became a task, and cancels one."""

import asyncio
import time

from agentkernel.sandbox import SandboxTask
from agentkernel.sandbox.broker.queue import QueueExecutionBroker

from ak_sandbox import _native, running_calls
from ak_sandbox.fleet import live
from ak_sandbox.host.types import Manager
from ak_sandbox.tasks.progress import TaskProgress, Window

_POLL_SECONDS = 0.02
# For a worker to find the request, and to confirm the kill.
_CANCEL_SECONDS = 15


class Output:
    """One call's output so far, wherever its worker is."""

    def __init__(self, manager: Manager, task_id: str) -> None:
        broker = manager._broker
        self._store = broker._get_store() if isinstance(broker, QueueExecutionBroker) else None
        self._task_id = task_id
        self._call: running_calls.RunningCall | None = None
        self.interval = live.INTERVAL_SECONDS / 2 if self._store else _POLL_SECONDS

    async def read(self, offset: int) -> tuple[int, bytes, str | None]:
        """An end of it that has what is kept from `offset` on, with where that starts, and how far the call has got."""
        if self._store:
            return await asyncio.to_thread(live.read_output, self._store, self._task_id)
        self._call = self._call or running_calls.find(self._task_id)
        return (
            (*self._call.audit_context.output(offset), self._call.progress())
            if self._call
            else (0, b"", None)
        )

    async def cancel(self) -> None:
        """Ask for the call's end."""
        if self._store:
            await asyncio.to_thread(live.ask_to_cancel, self._store, self._task_id)
        elif call := running_calls.find(self._task_id):
            call.cancel()


async def check(manager: Manager, task: SandboxTask, window: Window, wait: float) -> TaskProgress:
    """Wait up to `wait` seconds for more of its output, or for its end."""
    output, deadline = Output(manager, task.task_id), time.monotonic() + wait
    while True:
        # The status first, so that the output of a call that is said to have ended is whole.
        task = await manager.task_status(task.task_id) or task
        start, kept, progress = await output.read(window.seen if window.offset is None else window.offset)
        if task.status != "pending" or window.has_news(start + len(kept)) or time.monotonic() >= deadline:
            break
        await asyncio.sleep(output.interval)
    page = _native.page_output(window, start, kept, task.status != "pending")
    if task.status == "pending":
        return TaskProgress.of(task, progress=progress, **page)
    found = TaskProgress.of(task)
    # A result has the output already.
    return found if found.result and window.offset is None else TaskProgress.of(task, **page)


async def cancel(manager: Manager, task: SandboxTask) -> SandboxTask:
    """Return it once it has ended, or after a while if its worker does not answer."""
    output, deadline = Output(manager, task.task_id), time.monotonic() + _CANCEL_SECONDS
    while (task := await manager.task_status(task.task_id) or task).status == "pending":
        if time.monotonic() >= deadline:
            task.notice = "its worker has not confirmed the cancel yet; check the task again"
            break
        await output.cancel()
        await asyncio.sleep(output.interval)
    return task
