"""Jobs, as the host's tasks. The conversation stores which it has, and the sandbox has all else."""

import asyncio
import json
import time
import uuid
from typing import Any

from agentkernel.core.base import Session
from agentkernel.sandbox import SandboxTask
from agentkernel.sandbox.broker.queue import QueueExecutionBroker
from agentkernel.sandbox.errors import ExecutionBrokerError, SandboxError

from ak_sandbox import running_calls
from ak_sandbox.deployment import profiles
from ak_sandbox.dispatch import JOB, WATCH
from ak_sandbox.host.types import Manager
from ak_sandbox.tasks import slow_calls
from ak_sandbox.tasks.progress import TaskProgress, Window

# Its key in a stored task, which the host ignores. The number is the version of its format.
KEY = "ak_sandbox_job_1"
# A start that must wait for its sandbox, or for an earlier call, goes on after this.
_START_SECONDS = 5
_QUEUE_TRIES, _QUEUE_SECONDS = 10, 3
_QUEUE_POLL_SECONDS = 0.25
_LOST = "the job is no longer running, since its sandbox session was destroyed"


async def start(
    manager: Manager, command: str, profile: str | None, sandbox_session_id: str | None
) -> SandboxTask:
    """Start `command`, and return its task."""
    name = manager._resolve_profile_name(profile, sandbox_session_id)
    if profiles.named(manager._config, name).scope == "per_call":
        raise ValueError(
            f"profile '{name}' removes its sandbox after each call, so it has no background jobs; "
            "run the command without background"
        )
    if Session.current() is None:
        raise ValueError("a job belongs to a conversation, so start it inside `async with session:`")
    job_id = uuid.uuid4().hex
    outcome = await manager._submit_op(
        "execute_command",
        {"command": command, JOB: job_id},
        profile=profile,
        sandbox_session_id=sandbox_session_id,
        wait=min(manager._config.broker.wait_timeout, _START_SECONDS),
    )
    task = SandboxTask(
        task_id=job_id, sandbox_session_id=outcome.sandbox_session_id, profile=name, submitted_at=time.time()
    )
    manager._record_task(task)
    _stored(manager, task)[KEY] = {"start": outcome.task_id if isinstance(outcome, SandboxTask) else None}
    return task.model_copy(update={"notice": outcome.notice, "changes": vars(outcome).get("changes")})


def _stored(manager: Manager, task: SandboxTask) -> dict[str, Any]:
    stored: dict[str, Any] = manager._nv_registry()["tasks"][task.task_id]
    return stored


def _end(manager: Manager, task: SandboxTask, status: Any, summary: dict[str, Any] | None) -> None:
    """The first end stands."""
    if task.status == "pending":
        task.status, task.result_summary = status, summary
        _stored(manager, task).update(status=status, result_summary=summary)


async def _wait_for_start(
    manager: Manager, task: SandboxTask, cancels: bool, deadline: float
) -> SandboxTask | None:
    """The call that starts the job, if that had become a task and has not been seen to succeed before."""
    job = _stored(manager, task)[KEY]
    if not job["start"] or not (call := await manager.task_status(job["start"])):
        return None
    if cancels:
        call = await slow_calls.cancel(manager, call)
    while call.status == "pending" and time.monotonic() < deadline:
        await asyncio.sleep(slow_calls.Output(manager, call.task_id).interval)
        call = await manager.task_status(call.task_id) or call
    if call.status == "succeeded":
        job["start"] = None
    return call


async def _look(
    manager: Manager, task: SandboxTask, window: Window, cancels: bool, wait: float
) -> dict[str, Any]:
    """What `src/session/jobs.rs` reports."""
    if manager._find_session(task.sandbox_session_id) is None:
        return {"state": "lost", "notice": _LOST}
    is_queued = isinstance(manager._broker, QueueExecutionBroker)
    # A queue's worker has few threads, and a wait there would hold one.
    watch = {"cancels": cancels, "wait": 0 if is_queued else wait, "window": window.model_dump()}
    payload: dict[str, object] = {"command": "", JOB: task.task_id, WATCH: json.dumps(watch)}
    # One may fall into a partition that a slow call holds. Each is in a group of its own, and does no harm if it runs late.
    for _ in range(_QUEUE_TRIES):
        outcome = await manager._submit_op(
            "execute_command",
            payload,
            sandbox_session_id=task.sandbox_session_id,
            wait=_QUEUE_SECONDS if is_queued else None,
        )
        if not isinstance(outcome, SandboxTask):
            break
    else:
        raise ExecutionBrokerError(
            f"no worker has looked at the job within {_QUEUE_TRIES * _QUEUE_SECONDS} s; try again"
        )
    if (report := outcome.provider_data.get(JOB)) is None:
        raise SandboxError(
            "the job's output does not fit a queue record; raise sandbox.broker.inline_payload_max_bytes"
        )
    return dict(report)


async def check(
    manager: Manager, task: SandboxTask, window: Window, wait: float, *, cancels: bool = False
) -> TaskProgress:
    """Wait up to `wait` seconds for more of its output, or for its end. If it `cancels`, end it first."""
    deadline = time.monotonic() + wait
    call = await _wait_for_start(manager, task, cancels, deadline)
    if call and call.status == "pending":
        return TaskProgress.of(
            task, progress="waiting for its sandbox, or for an earlier call", notice=call.notice
        )
    if call and call.status != "succeeded":
        _end(manager, task, "failed", call.result_summary)
        # The job itself may have got under way just as its start was cancelled.
        if not cancels:
            return TaskProgress.of(task)
    if is_queued := isinstance(manager._broker, QueueExecutionBroker):
        # In a record a character takes up to 12 bytes.
        most = manager._config.broker.inline_payload_max_bytes // 14
        window = window.model_copy(update={"limit": min(window.limit, most)})
    while True:
        report = await _look(manager, task, window, cancels, max(deadline - time.monotonic(), 0))
        page = report.get("page", {})
        has_news = page.get("output") and window.has_news(page["next_offset"])
        if report["state"] != "running" or has_news or time.monotonic() >= deadline:
            break
        # The worker does not wait for the rest of a character either.
        await asyncio.sleep(_QUEUE_POLL_SECONDS if is_queued or page["remaining"] else 0)
    notice = report["notice"]
    match report["state"]:
        case "exited":
            code = report["exit_code"]
            _end(manager, task, "failed" if code else "succeeded", {"exit_code": code})
        case "timed_out":
            _end(manager, task, "timed_out", None)
        case "cancelled":
            _end(manager, task, "failed", {"error": running_calls.CANCELLED})
        case "lost" if task.status == "pending":
            _end(manager, task, "failed", {"error": notice})
            notice, page = None, page if page.get("output") else {}
        case "lost" if not page.get("output"):
            notice, page = None if call else "its output is no longer kept", {}
    of_start = (call.result_summary or {}).get("notice") if call else None
    return TaskProgress.of(task, notice="; ".join(filter(None, (of_start, notice))) or None, **page)
