"""Keeps the end of long output, where the error is, wherever the host would show a model only the start."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from agentkernel.sandbox import ExecutionManager, SandboxTask, tools
from agentkernel.sandbox.hooks import SandboxPreHook

from ak_sandbox import _native, replies
from ak_sandbox.errors import SandboxCapabilityError
from ak_sandbox.host.broker import changes
from ak_sandbox.host.broker.worker import in_flight
from ak_sandbox.host.patching import wrap
from ak_sandbox.host.types import Completion, Result

_NAME_CHARS = 200
# Of the fields that the tool puts round a task's result, less its sandbox session's id.
_TASK_CHARS = 120


def to_model(reply: dict[str, Any], carried: list[str] | None) -> str:
    """A tool's reply, with the notices that were waiting for one, less those that it has `carried` already."""
    if untold := changes.untold(carried):
        reply = reply | {"notice": "; ".join(filter(None, [*untold, reply.get("notice")]))}
    return replies.dumps(reply)


def _outcome_json(original: Callable[..., str], outcome: Result | SandboxTask) -> str:
    def render(outcome: Result | SandboxTask) -> Any:
        return json.loads(original(outcome))

    reply = render(outcome) if isinstance(outcome, SandboxTask) else replies.fit(outcome, render)
    return to_model(reply, vars(outcome).get("changes"))


def _summarize_completion(
    original: Callable[..., dict[str, object]], self: ExecutionManager, completion: Completion
) -> dict[str, object]:
    def render(result: Result | None) -> dict[str, object]:
        error = completion.error and _native.clip_reply(completion.error, replies.limit())
        return original(self, completion.model_copy(update={"result": result, "error": error}))

    session = completion.sandbox_session
    other_chars = _TASK_CHARS + len(session.sandbox_session_id)
    summary = replies.fit(completion.result, render, other_chars) if completion.result else render(None)
    carried = completion.status != "failed" and vars(session).get("changes")
    return summary | {"changes": carried} if carried else summary


def _error_json(original: Callable[..., str], exc: Exception, sandbox_session_id: str | None) -> str:
    # Any other error's text has its hint.
    hint = getattr(exc, "hint", None) if isinstance(exc, SandboxCapabilityError) else None
    message = _native.clip_reply(f"{exc}; {hint}" if hint else str(exc), replies.limit())
    session = sandbox_session_id and _native.clip_reply(str(sandbox_session_id), _NAME_CHARS)
    return to_model(json.loads(original(Exception(message), session)), vars(exc).get("changes"))


async def _check_sandbox_task(original: Callable[..., Awaitable[str]], task_id: str) -> str:
    reply = json.loads(await original(task_id))
    if reply.get("status") == "unknown":
        reply["task_id"] = _native.clip_reply(str(task_id), _NAME_CHARS)
    # Only a worker in this process can be asked.
    if reply.get("status") == "pending" and (call := in_flight.get(task_id)):
        reply["progress"] = call.progress()
    return to_model(reply, (reply.get("result") or {}).pop("changes", None))


def hook() -> None:
    """Wrap each place where the host shortens output for a model."""
    wrap(tools, "_outcome_json", _outcome_json)
    wrap(tools, "_error_json", _error_json)
    wrap(tools, "check_sandbox_task", _check_sandbox_task)
    wrap(
        SandboxPreHook,
        "_summary",
        lambda original, completion, task: original(replies.for_model(completion), task),
    )
    wrap(ExecutionManager, "_summarize_completion", _summarize_completion)
