"""The `queue` flavor's worker."""

import contextlib
import json
import logging
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from typing import cast

from agentkernel.pipeline.envelope import QueueMessage
from agentkernel.sandbox import QueueBrokerWorker
from agentkernel.sandbox.broker.wire import BrokerWireCodec

from ak_sandbox.deployment import audit, housekeeping, profiles, startup
from ak_sandbox.errors import SandboxPolicyError
from ak_sandbox.fleet import completions, live, parts, wire
from ak_sandbox.fleet.claims import Claim
from ak_sandbox.fleet.inventory import Inventory
from ak_sandbox.host.broker.worker import error_args, requester_of
from ak_sandbox.host.patching import assign, wrap
from ak_sandbox.host.types import Completion, SandboxConfig

_log = logging.getLogger("ak.sandbox.broker.worker")


def _validated_broker(original: Callable[..., object], config: SandboxConfig) -> object:
    broker = original(config)
    startup.check(config)
    return broker


def _init(
    original: Callable[..., None], self: QueueBrokerWorker, *arguments: object, **keywords: object
) -> None:
    original(self, *arguments, **keywords)
    inventory = vars(self._core)["_inventory"] = Inventory(self._store)
    # The host's sweep sees to those that are recorded, which a stock worker may be using without a stamp.
    housekeeping.start(profiles.sandbox_config(), inventory.sandbox_ids)


async def _process_request(self: QueueBrokerWorker, message: QueueMessage) -> None:
    """Execute one request and queue its completion. The core keeps a session's calls in order."""
    request, unknown = wire.incoming(message.body)
    claim, is_once_only = Claim(self._store, request.task_id), Claim.is_needed(request)
    # Not every transport counts a delivery to a worker that died, so a first one may be a second.
    is_claimed = is_once_only and claim.read() is not None
    if (is_once_only or message.receive_count > 1) and claim.is_answered():
        return  # Only the acknowledgement was lost.
    session = request.sandbox_session
    if is_claimed:
        if await claim.wait_for_holder():
            return
        completion = completions.interrupted(request, requester_of(request))
    elif (refusal := wire.refusal(request, unknown)) is not None:
        audit.record(request.operation, request.payload, requester_of(request), SandboxPolicyError(refusal))
        completion = completions.failure(request, refusal, SandboxPolicyError)
    else:
        error_args.set(None)
        with claim.held() if is_once_only else contextlib.nullcontext():
            completion = await parts.around(
                self._store, request, partial(live.around, self._store, self._core.process)
            )
        cast(Completion, completion).error_args = error_args.get()
    if completion.status != "succeeded" and not session.sandbox_id:
        # A stock worker that stores a completion with no sandbox drops the session's record.
        with contextlib.suppress(Exception):
            session.sandbox_id = Inventory(self._store).find(
                profiles.session_key(session, request.ak_session_id), None
            )
    self._truncate(completion, ak_session_id=request.ak_session_id)
    self._send_completion(completion, ak_session_id=request.ak_session_id)
    parts.release(self._store, request)


def _on_request_permanent_failure(
    original: Callable[..., None], self: QueueBrokerWorker, message: QueueMessage
) -> None:
    """The host would report a plain failure of a call that is still running, has succeeded or may have run."""
    try:
        request, _ = wire.incoming(message.body)
        claim = Claim(self._store, request.task_id)
        is_claimed = claim.read() is not None
        if claim.is_answered() or claim.is_renewed():
            return
        if is_claimed:
            return self._send_completion(
                completions.interrupted(request, requester_of(request)), ak_session_id=request.ak_session_id
            )
    except Exception as error:
        _log.warning("Could not tell whether request %s has run: %s", message.message_id, error)
    return original(self, message)


def _process_completion(self: QueueBrokerWorker, message: QueueMessage) -> None:
    """Store one completion. Only a failure of that is retried; the inventory is best effort."""
    record = json.loads(message.body)
    # A redelivery may have been given up on while the true answer was on its way.
    if record["status_code"] == HTTPStatus.OK or self._store.get_message(record["request_id"]) is None:
        self._store.add_message(record)
    try:
        session = BrokerWireCodec.decode_completion(record["body"]).sandbox_session
        Inventory(self._store).catch_up(profiles.session_key(session, record["session_id"]), session)
        Claim(self._store, record["request_id"]).release()
    except Exception:
        _log.exception("Could not update the sweep's inventory for request %r", record.get("request_id"))


def _truncate(
    original: Callable[..., None], self: QueueBrokerWorker, completion: Completion, *, ak_session_id: str
) -> None:
    """Fit the streams into a queue record. The host then drops whatever else does not fit."""
    size_of = partial(self._encoded_size, ak_session_id=ak_session_id)
    if size_of(completion) > self._broker.inline_payload_max_bytes:
        completions.fit(completion, self._broker.inline_payload_max_bytes, size_of)
        original(self, completion, ak_session_id=ak_session_id)


def hook() -> None:
    """Extend the worker."""
    wrap(QueueBrokerWorker, "_validated_broker", _validated_broker)
    wrap(QueueBrokerWorker, "_truncate", _truncate)
    wrap(QueueBrokerWorker, "__init__", _init)
    wrap(QueueBrokerWorker, "_on_request_permanent_failure", _on_request_permanent_failure)
    assign(QueueBrokerWorker, _process_request=_process_request, _process_completion=_process_completion)
