"""What the host's `ExecutionManager` gains for tasks of both kinds."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from agentkernel.sandbox import SandboxResult, SandboxTask

from ak_sandbox import replies
from ak_sandbox.host.types import Manager
from ak_sandbox.tasks import jobs, orphans, slow_calls
from ak_sandbox.tasks.following import follow_output
from ak_sandbox.tasks.progress import TaskProgress, Window

# Its key in a stored task, for how far the output has been read. The number is the version of its format.
_SEEN = "ak_sandbox_seen_1"
_MAX_OFFSET = 2**62
_MAX_WAIT_SECONDS = 24 * 3600


async def execute(
    original: Callable[..., Awaitable[SandboxResult | SandboxTask]],
    self: Manager,
    *,
    background: bool = False,
    **keywords: Any,
) -> SandboxResult | SandboxTask:
    """The host's `execute`, which with `background` starts a job."""
    if not background:
        return await original(self, **keywords)
    if keywords.get("command") is None or keywords.get("code") is not None:
        raise ValueError("only a command can run in the background; write the code to a file and run that")
    return await jobs.start(
        self, keywords["command"], keywords.get("profile"), keywords.get("sandbox_session_id")
    )


async def task_status(
    original: Callable[..., Awaitable[SandboxTask | None]], self: Manager, task_id: str
) -> SandboxTask | None:
    """The host's `task_status`, which knows jobs too."""
    stored = self._nv_registry()["tasks"].get(task_id) or {}
    if jobs.KEY not in stored:
        return await orphans.task_status(original, self, task_id)
    if stored["status"] == "pending":
        await jobs.check(self, SandboxTask(**stored), Window(offset=-1, seen=0, limit=1), 0)
    return SandboxTask(**stored)


async def _check(
    manager: Manager, task_id: str, offset: int | None, wait: float, cancels: bool
) -> TaskProgress | None:
    if (stored := manager._nv_registry()["tasks"].get(task_id)) is None:
        # As on the stock host, the id alone is enough for a result. Output and cancels are only the conversation's.
        task = None if cancels else await manager.task_status(task_id)
        return TaskProgress.of(task) if task else None
    task, seen = SandboxTask(**stored), stored.get(_SEEN, 0)
    offset = None if offset is None else max(-_MAX_OFFSET, min(int(offset), _MAX_OFFSET))
    window = Window(offset=offset, seen=seen, limit=max(replies.limit(), 0))
    wait = min(wait, _MAX_WAIT_SECONDS) if wait > 0 else 0
    if jobs.KEY in stored:
        found = await jobs.check(manager, task, window, wait, cancels=cancels)
    else:
        notice = (await slow_calls.cancel(manager, task)).notice if cancels else None
        found = await slow_calls.check(manager, task, window, wait)
        found = replace(found, notice=notice) if found.status == "pending" else found
    # The host writes a task anew when it ends.
    manager._nv_registry()["tasks"][task_id][_SEEN] = max(seen, found.next_offset or 0)
    return found


def pending_tasks(manager: Manager) -> list[str]:
    """The ids of this conversation's tasks that have not been seen to end."""
    return [
        task_id for task_id, task in manager._nv_registry()["tasks"].items() if task["status"] == "pending"
    ]


async def check_task(
    self: Manager, task_id: str, *, offset: int | None = None, wait: float = 0
) -> TaskProgress | None:
    """How a task is doing, with its output since the last check or from `offset`, or `None` if it is unknown.

    It waits up to `wait` seconds for more output. With a negative `offset` it waits for the task's end.
    """
    return await _check(self, task_id, offset, wait, cancels=False)


async def cancel_task(self: Manager, task_id: str) -> TaskProgress | None:
    """End one of this conversation's tasks, with every process that it has started. Return what `check_task` then would."""
    return await _check(self, task_id, None, 0, cancels=True)


ADDED = {method.__name__: method for method in (check_task, cancel_task, follow_output)}
