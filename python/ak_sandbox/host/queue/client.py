"""The `queue` flavor on the agent's side."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import cast

from agentkernel.core.config import _ExecutionBrokerConfig
from agentkernel.sandbox import ExecutionManager, SandboxResult, SandboxSession, SandboxTask
from agentkernel.sandbox.broker.base import ExecutionRequest
from agentkernel.sandbox.broker.queue import QueueExecutionBroker
from agentkernel.sandbox.errors import ExecutionBrokerError

from ak_sandbox.deployment import audit
from ak_sandbox.dispatch import WATCH
from ak_sandbox.errors import SandboxCapabilityError
from ak_sandbox.fleet import parts, wire
from ak_sandbox.host.patching import wrap
from ak_sandbox.host.types import Completion, Session
from ak_sandbox.permission import Requester

# The host brings back only its own exception classes.
_BUILT_IN_ERRORS = {error.__name__: error for error in (ValueError, FileNotFoundError, IsADirectoryError)}


@dataclass
class _Submitted:
    session: SandboxSession
    is_answered: bool = False


_submitted: ContextVar[_Submitted] = ContextVar("submitted")


async def _submit(
    original: Callable[..., Awaitable[SandboxResult | SandboxTask]],
    self: QueueExecutionBroker,
    request: ExecutionRequest,
    wait: float | None = None,
) -> SandboxResult | SandboxTask:
    submitted, began = _Submitted(request.sandbox_session), time.monotonic()
    token = _submitted.set(submitted)
    is_transfer = request.operation in ("upload_file", "download_file")
    try:
        sent = await asyncio.to_thread(parts.outgoing, self._get_store(), request) if is_transfer else request
        outcome = await original(
            self,
            wire.outgoing(sent, cast(_ExecutionBrokerConfig, self._config).worker_timeout_ceiling),
            wait,
        )
    except Exception as error:
        if not submitted.is_answered:
            # No worker has seen it, so none has recorded it.
            audit.record(
                request.operation,
                request.payload,
                Requester.of(request),
                error,
                request.principal.subject,
                time.monotonic() - began,
            )
        raise
    finally:
        _submitted.reset(token)
    if isinstance(outcome, SandboxTask):
        if request.operation == "download_file":
            # The manager would return an empty file.
            raise ExecutionBrokerError(
                "no worker read the file within sandbox.broker.wait_timeout; try again"
            )
        outcome.profile = request.profile
    elif is_transfer:
        await asyncio.to_thread(parts.fill_result, self._get_store(), request.task_id, outcome)
    elif WATCH in request.payload:
        # A long wait makes many of these, and nobody comes back for one.
        await asyncio.to_thread(self._get_store().delete_message, request.task_id)
    outcome.sandbox_session_id = request.sandbox_session.sandbox_session_id
    return outcome


def _unwrap(
    original: Callable[..., SandboxResult], self: QueueExecutionBroker, completion: Completion
) -> SandboxResult:
    """Note which sandbox the worker used, however the call ended, and raise its error typed."""
    used, submitted = wire.restore(completion).sandbox_session, _submitted.get(None)
    if submitted is not None:
        submitted.is_answered = True
        submitted.session.sandbox_id, submitted.session.last_used_at = used.sandbox_id, time.time()
        cast(Session, submitted.session).changes = cast(Session, used).changes
    if completion.error_type == SandboxCapabilityError.__name__:
        raise wire.capability_error(completion)
    if completion.error_type in _BUILT_IN_ERRORS:
        raise _BUILT_IN_ERRORS[completion.error_type](completion.error or "")
    return original(self, completion)


async def _result(
    original: Callable[..., Awaitable[Completion | None]], self: QueueExecutionBroker, task_id: str
) -> Completion | None:
    completion = await original(self, task_id)
    return wire.restore(completion) if completion is not None else None


def hook() -> None:
    """Wrap the client."""
    wrap(QueueExecutionBroker, "submit", _submit)
    wrap(QueueExecutionBroker, "_unwrap", _unwrap)
    wrap(QueueExecutionBroker, "result", _result)
    wrap(
        ExecutionManager,
        "ingest_completion",
        lambda original, self, completion: original(self, wire.restore(completion)),
    )
