"""The `queue` flavor's worker."""

import contextlib
import json
import logging
from collections.abc import Callable
from typing import cast

from agentkernel.pipeline.envelope import QueueMessage
from agentkernel.sandbox import QueueBrokerWorker
from agentkernel.sandbox.broker.base import ExecutionCompletion
from agentkernel.sandbox.broker.wire import BrokerWireCodec

from ak_sandbox.errors import SandboxPolicyError
from ak_sandbox.host.broker.bindings import session_key
from ak_sandbox.host.broker.entries import refusals
from ak_sandbox.host.broker.worker import error_args, state_of
from ak_sandbox.host.config import idle, profiles, startup
from ak_sandbox.host.patching import assign, wrap
from ak_sandbox.host.queue import queue_compat
from ak_sandbox.host.queue.inventory import Inventory
from ak_sandbox.host.types import Completion, SandboxConfig
from ak_sandbox.permission import PermissionAuditContext

_log = logging.getLogger("ak.sandbox.broker.worker")


def _validated_broker(original: Callable[..., object], config: SandboxConfig) -> object:
    broker = original(config)
    startup.check(config)
    return broker


def _init(
    original: Callable[..., None], self: QueueBrokerWorker, *arguments: object, **keywords: object
) -> None:
    original(self, *arguments, **keywords)
    inventory = state_of(self._core).bindings = Inventory(self._store)
    # The host's sweep sees to those that are recorded, which a stock worker may be using without a stamp.
    idle.start(profiles.sandbox_config(), inventory.sandbox_ids)


async def _process_request(self: QueueBrokerWorker, message: QueueMessage) -> None:
    """Execute one request and queue its completion. The core keeps a session's calls in order."""
    body = json.loads(message.body)
    unknown = queue_compat.take_unknown_permissions(body)
    request = BrokerWireCodec.decode_request(json.dumps(body))
    queue_compat.arrive(request)
    if message.receive_count > 1 and self._store.get_message(request.task_id) is not None:
        return  # Only the acknowledgement was lost.
    session = request.sandbox_session
    if (refusal := queue_compat.refusal(request, unknown)) is not None:
        who = PermissionAuditContext.of(request)
        with contextlib.suppress(SandboxPolicyError), refusals(request.operation, request.payload, who):
            raise SandboxPolicyError(refusal)
        completion = ExecutionCompletion(
            task_id=request.task_id,
            status="failed",
            error=refusal,
            error_type=SandboxPolicyError.__name__,
            sandbox_session=session,
        )
    else:
        error_args.set(None)
        completion = await self._core.process(request)
        cast(Completion, completion).error_args = error_args.get()
    if completion.status != "succeeded" and not session.sandbox_id:
        # A stock worker that stores a completion with no sandbox drops the session's record.
        with contextlib.suppress(Exception):
            session.sandbox_id = await Inventory(self._store).find(
                session_key(session, request.ak_session_id), None
            )
    self._truncate(completion, ak_session_id=request.ak_session_id)
    self._send_completion(completion, ak_session_id=request.ak_session_id)


def _process_completion(self: QueueBrokerWorker, message: QueueMessage) -> None:
    """Store one completion. Only a failure of that is retried; the inventory is best effort."""
    record = json.loads(message.body)
    self._store.add_message(record)
    try:
        session = BrokerWireCodec.decode_completion(record["body"]).sandbox_session
        Inventory(self._store).catch_up(session_key(session, record["session_id"]), session)
    except Exception:
        _log.exception("Could not update the sweep's inventory for request %r", record.get("request_id"))


def hook() -> None:
    """Extend the worker."""
    wrap(QueueBrokerWorker, "_validated_broker", _validated_broker)
    wrap(QueueBrokerWorker, "__init__", _init)
    assign(QueueBrokerWorker, _process_request=_process_request, _process_completion=_process_completion)
