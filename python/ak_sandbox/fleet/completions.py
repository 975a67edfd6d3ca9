"""Completions that fit a queue's record."""

import bisect
from collections.abc import Callable

from agentkernel.sandbox.broker.base import ExecutionCompletion, ExecutionRequest
from agentkernel.sandbox.errors import ExecutionBrokerError

from ak_sandbox import replies
from ak_sandbox.deployment import audit
from ak_sandbox.dispatch import add_notices
from ak_sandbox.host.types import Completion
from ak_sandbox.permission import Requester


def failure(request: ExecutionRequest, message: str, kind: type[Exception]) -> ExecutionCompletion:
    """That of a request which was not run."""
    return ExecutionCompletion(
        task_id=request.task_id,
        status="failed",
        error=message,
        error_type=kind.__name__,
        sandbox_session=request.sandbox_session,
    )


def interrupted(request: ExecutionRequest, requester: Requester) -> ExecutionCompletion:
    """That of a request whose worker stopped while it ran. It is recorded too."""
    message = audit.record_interruption(request.operation, request.payload, requester, "its worker stopped")
    return failure(request, message, ExecutionBrokerError)


def fit(completion: Completion, record_limit: int, size_of: Callable[[Completion], int]) -> None:
    """Cut the figures and the streams of `completion`, which is over the limit."""
    result = completion.result
    if result is not None and result.files:
        # Figures go before any output does, since the workspace has them.
        add_notices(result, "some figures do not fit a queue record, so they are only in the workspace")
        while result.output_files and size_of(completion) > record_limit:
            result.output_files.remove(max(result.output_files, key=lambda file: len(file.content)))
        if size_of(completion) <= record_limit:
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
        return size_of(replies.for_storage(completion, chars, why)) > record_limit

    fitted = replies.for_storage(
        completion, bisect.bisect_left(range(record_limit), True, key=overflows) - 1, why
    )
    completion.result, completion.error = fitted.result, fitted.error
