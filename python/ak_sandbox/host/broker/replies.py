"""Keeps the end of long output, where the error is, wherever the host would keep only the start."""

import bisect
import json
from collections.abc import Awaitable, Callable

from agentkernel.sandbox import ExecutionManager, QueueBrokerWorker, SandboxTask, tools
from agentkernel.sandbox.errors import SandboxCapabilityError
from agentkernel.sandbox.hooks import SandboxPreHook

from ak_sandbox import _native
from ak_sandbox.host.broker import install_replies, notices, reply_text, results
from ak_sandbox.host.broker.worker import in_flight
from ak_sandbox.host.config import profiles
from ak_sandbox.host.patching import wrap
from ak_sandbox.host.types import Completion, Result

_NAME_CHARS, _NOTICE_CHARS, _RECEIPT_CHARS = 200, 2000, 500


def _reply_limit() -> int:
    return int(profiles.sandbox_config().tool_output_max_chars)


def to_model(reply: dict[str, object]) -> str:
    """A tool's reply, with the notices that were waiting for one."""
    return reply_text.dumps(notices.add_to_reply(reply))


def _clip_result(result: Result, limit: int, why: str, clip: Callable[[str, int], str]) -> Result:
    result = results.shorten(result, limit)
    streams = {"stdout": clip(result.stdout, limit), "stderr": clip(result.stderr, limit)}
    if streams == {"stdout": result.stdout, "stderr": result.stderr}:
        return result
    clipped = result.model_copy(update=streams)
    results.add_notice(
        clipped, f"output truncated to its start and end ({why}); redirect it to a file to keep all of it"
    )
    return clipped


def clip_completion(completion: Completion, limit: int, why: str) -> Completion:
    """`completion` with each stream cut to `limit` characters, and a notice that says `why`."""
    return completion.model_copy(
        update={
            "result": completion.result and _clip_result(completion.result, limit, why, _native.clip),
            "error": completion.error and _native.clip(completion.error, limit),
        }
    )


def _for_model(result: Result) -> Result:
    """Its streams each take the reply's limit at most, and its receipt and its notice a small fixed part."""
    result = results.shorten(result, _RECEIPT_CHARS)
    result = _clip_result(result, _reply_limit(), "tool_output_max_chars", reply_text.clip)
    return result.model_copy(
        update={"notice": result.notice and reply_text.clip(result.notice, _NOTICE_CHARS)}
    )


def _for_agent(completion: Completion) -> Completion:
    result, error = completion.result, completion.error
    return completion.model_copy(
        update={
            "result": result and _for_model(result),
            "error": error and reply_text.clip(error, _reply_limit()),
        }
    )


def _outcome_json(original: Callable[..., str], outcome: Result | SandboxTask) -> str:
    if isinstance(outcome, SandboxTask):
        return to_model(json.loads(original(outcome)))
    if install_replies.is_success(outcome):
        return to_model(
            install_replies.fit(outcome, lambda short: json.loads(original(short)), _reply_limit())
        )
    outcome = _for_model(outcome)
    return to_model(json.loads(original(outcome)) | results.as_fields(outcome))


def _summarize_completion(
    original: Callable[..., dict[str, object]], self: ExecutionManager, completion: Completion
) -> dict[str, object]:
    if completion.result and install_replies.is_success(completion.result):
        # The tool adds the task's own fields.
        frame = {
            "task_id": completion.task_id,
            "status": completion.status,
            "sandbox_session_id": completion.sandbox_session.sandbox_session_id,
            "result": "",
        }
        fields = install_replies.fit(
            completion.result,
            lambda short: original(self, completion.model_copy(update={"result": short})) | {"task": frame},
            _reply_limit(),
        )
        return {name: value for name, value in fields.items() if name != "task"}
    completion = _for_agent(completion)
    return original(self, completion) | results.as_fields(completion.result)


def _error_json(original: Callable[..., str], exc: Exception, sandbox_session_id: str | None) -> str:
    hint = getattr(exc, "hint", None) if isinstance(exc, SandboxCapabilityError) else None
    message = reply_text.clip(f"{exc}; {hint}" if hint else str(exc), _reply_limit())
    session = sandbox_session_id and reply_text.clip(str(sandbox_session_id), _NAME_CHARS)
    return to_model(json.loads(original(Exception(message), session)))


async def _check_sandbox_task(original: Callable[..., Awaitable[str]], task_id: str) -> str:
    reply = json.loads(await original(task_id))
    if reply.get("status") == "unknown":
        reply["task_id"] = reply_text.clip(str(task_id), _NAME_CHARS)
    # Only a worker in this process can be asked.
    if reply.get("status") == "pending" and (entry := in_flight.get(task_id)):
        reply["progress"] = entry.progress()
    return to_model(reply)


def _truncate(
    original: Callable[..., None], self: QueueBrokerWorker, completion: Completion, *, ak_session_id: str
) -> None:
    """Fit the streams into a queue record. The host then drops whatever else does not fit."""
    record_limit = self._broker.inline_payload_max_bytes
    if self._encoded_size(completion, ak_session_id) <= record_limit:
        return
    result = completion.result
    if result is not None and result.files:
        # Figures go before any output does, since the workspace has them.
        results.add_notice(
            result, "some figures do not fit a queue record, so they are only in the workspace"
        )
        while result.output_files and self._encoded_size(completion, ak_session_id) > record_limit:
            result.output_files.remove(max(result.output_files, key=lambda file: len(file.content)))
        if self._encoded_size(completion, ak_session_id) <= record_limit:
            return
    if result is not None and result.output_files and not (result.stdout or result.stderr):
        # The host would drop the file, and its manager would return that as an empty one.
        completion.status, completion.result, completion.error_type = "failed", None, "ExecutionBrokerError"
        completion.error = (
            f"the file does not fit a queue record of {record_limit} bytes; "
            "read it in parts, or raise sandbox.broker.inline_payload_max_bytes"
        )
    elif completion.result is not None:
        completion.result.provider_data = {}
    why = f"the {record_limit}-byte record limit"

    def overflows(chars: int) -> bool:
        return bool(self._encoded_size(clip_completion(completion, chars, why), ak_session_id) > record_limit)

    fitted = clip_completion(
        completion, bisect.bisect_left(range(record_limit), True, key=overflows) - 1, why
    )
    completion.result, completion.error = fitted.result, fitted.error
    original(self, completion, ak_session_id=ak_session_id)


def hook() -> None:
    """Wrap each place where the host shortens output."""
    wrap(tools, "_outcome_json", _outcome_json)
    wrap(tools, "_error_json", _error_json)
    wrap(tools, "check_sandbox_task", _check_sandbox_task)
    wrap(QueueBrokerWorker, "_truncate", _truncate)
    wrap(
        SandboxPreHook, "_summary", lambda original, completion, task: original(_for_agent(completion), task)
    )
    wrap(ExecutionManager, "_summarize_completion", _summarize_completion)
