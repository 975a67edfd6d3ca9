"""Keeps the end of long output, where the error is, wherever the host would show a model only the start."""

import json
from collections.abc import Callable
from typing import Any

from agentkernel.sandbox import ExecutionManager, SandboxTask, tools
from agentkernel.sandbox.hooks import SandboxPreHook

from ak_sandbox import _native, replies
from ak_sandbox.host.broker import changes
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
    message = _native.clip_reply(getattr(exc, "for_model", None) or str(exc), replies.limit())
    session = sandbox_session_id and _native.clip_reply(str(sandbox_session_id), _NAME_CHARS)
    return to_model(json.loads(original(Exception(message), session)), vars(exc).get("changes"))


def hook() -> None:
    """Wrap each place where the host shortens output for a model."""
    wrap(tools, "_outcome_json", _outcome_json)
    wrap(tools, "_error_json", _error_json)
    wrap(
        SandboxPreHook,
        "_summary",
        lambda original, completion, task: original(replies.for_model(completion), task),
    )
    wrap(ExecutionManager, "_summarize_completion", _summarize_completion)
