"""Fails a task whose process has ended. The embedded and thread flavors keep a task only in memory."""

import contextlib
import os
import time
from collections.abc import Awaitable, Callable
from typing import Any

from agentkernel.sandbox import SandboxTask
from agentkernel.sandbox.broker.base import ExecutionRequest

from ak_sandbox.deployment.audit import record_interruption
from ak_sandbox.host.types import Manager
from ak_sandbox.permission import Requester
from ak_sandbox.processes import Process
from ak_sandbox.running_calls import in_flight

# Its key in a stored task, which the host ignores. The number is the version of its format.
_KEY = "ak_sandbox_owner_1"
# For making the sandbox and for the calls ahead of it, beside the call's own limit.
_MARGIN_SECONDS = 300


def note_owner(manager: Manager, request: ExecutionRequest) -> None:
    """Store, with the task that `request` has become, which process has it."""
    if (stored := manager._nv_registry()["tasks"].get(request.task_id)) is not None:
        with contextlib.suppress(OSError):
            process = list(Process.at(os.getpid()))
            stored[_KEY] = {"process": process, "operation": request.operation, "agent": request.agent}


def _why_lost(manager: Manager, task: SandboxTask, owner: dict[str, Any]) -> str | None:
    has_ended = Process(*owner["process"]).has_ended() if owner else None
    if has_ended:
        return "the process that ran it has stopped"
    policy = (
        manager._policy_from(manager._config.profiles[task.profile])
        if task.profile in manager._config.profiles
        else None
    )
    limit = policy.effective_timeout(owner.get("operation", "install_packages")) if policy else 0  # type: ignore[attr-defined]
    if has_ended is None and time.time() > task.submitted_at + limit + _MARGIN_SECONDS:
        return "it is long past its limit, and the process that ran it has given no result"
    return None


async def task_status(
    original: Callable[..., Awaitable[SandboxTask | None]], self: Manager, task_id: str
) -> SandboxTask | None:
    """What the host's `original` gives, but failed if nothing is running the call any more."""
    is_here = task_id in in_flight
    task = await original(self, task_id)
    is_in_memory = self._config.broker.flavor in ("embedded", "thread")
    stored = self._nv_registry()["tasks"].get(task_id)
    if task is None or task.status != "pending" or is_here or not is_in_memory or stored is None:
        return task
    owner = stored.get(_KEY, {})
    if (cause := _why_lost(self, task, owner)) is None:
        return task
    agent = owner.get("agent", self._current_agent_name())
    who = Requester(task.profile, agent, self._current_session_id(), task.sandbox_session_id)
    error = record_interruption(owner.get("operation", "task"), {}, who, cause)
    task.status, task.result_summary = "failed", {"error": error}
    stored.update(task.model_dump())
    return task
