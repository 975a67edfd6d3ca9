"""Extends `ExecutionManager`: the methods that it gains, and how it keeps sandbox sessions."""

import logging
import math
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import cast

from agentkernel.core.base import Session
from agentkernel.sandbox import (
    ExecutionManager,
    SandboxPolicy,
    SandboxPrincipal,
    SandboxResult,
    SandboxSession,
    SandboxTask,
)
from agentkernel.sandbox.broker.base import BrokerOperation, ExecutionRequest
from agentkernel.sandbox.broker.queue import QueueExecutionBroker

from ak_sandbox import _native, callers, manager_methods
from ak_sandbox._calls import drive
from ak_sandbox.deployment import audit, housekeeping, startup
from ak_sandbox.host.broker import changes
from ak_sandbox.host.broker.submission import Submission, destroying
from ak_sandbox.host.patching import assign, wrap
from ak_sandbox.host.types import Manager, ProfileConfig, SandboxConfig
from ak_sandbox.model import PolicyFields, expect_jobs, idle_from
from ak_sandbox.tasks import methods as task_methods

_log = logging.getLogger("ak.sandbox")


_CACHE_KEY = Session.Keys.NON_VOLATILE_CACHE.value
_POLICY_FIELDS = set(PolicyFields.model_fields)


async def _submit_op(
    self: Manager,
    operation: BrokerOperation,
    payload: dict[str, object],
    *,
    profile: str | None = None,
    sandbox_session_id: str | None = None,
    wait: float | None = None,
) -> SandboxResult | SandboxTask:
    """Admit an operation before its session is resolved, which can store that or tear down an idle sandbox, and submit it."""
    housekeeping.start_unless_queued(self._config)  # A forked child has no thread yet.
    submission = Submission(
        self, operation, payload, profile or self._config.default_profile, sandbox_session_id, wait
    )
    try:
        native = submission.read_profile(profile)
        await callers.admit(self, operation, submission.requester)
    except Exception as error:
        audit.record(operation, payload, submission.requester, error, await submission.subject())
        raise
    return cast(SandboxResult | SandboxTask, await drive(_native.submit, submission, native))


def _write_session(original: Callable[..., None], self: Manager, session: SandboxSession) -> None:
    """Store `session`, without undoing what a later call has stored."""
    changes.keep(self, session, changes.take(session))
    stored = self._find_session(session.sandbox_session_id)
    if stored is not None and (stored.created_at > session.created_at or stored == session):
        return
    if stored is not None and stored.created_at == session.created_at:
        session.sandbox_id = session.sandbox_id or stored.sandbox_id
        session.last_used_at = max(session.last_used_at, stored.last_used_at)
        expect_jobs(session, vars(stored).get("jobs_until"))
    original(self, session)


def _remove_session(original: Callable[..., None], self: Manager, session: SandboxSession) -> None:
    changes.forget(self, session.sandbox_session_id)
    original(self, session)


async def _resolve_session(
    original: Callable[..., Awaitable[object]],
    self: Manager,
    name: str,
    sandbox_session_id: str | None,
    profile: ProfileConfig,
) -> object:
    """The core says whether a session is idle. That is the worker's to know if it saves the work, or if a fleet shares the sandbox."""
    session = self._find_session(sandbox_session_id or f"default:{name}")
    is_fleets = profile.scope == "per_runtime" and isinstance(self._broker, QueueExecutionBroker)
    is_idle = (
        session
        and not (is_fleets or profile.retain)
        and _native.is_idle(profile.idle_timeout, time.time() - idle_from(session))
    )
    return await original(
        self,
        name,
        sandbox_session_id,
        profile if is_idle else profile.model_copy(update={"idle_timeout": math.inf}),
    )


async def _destroy_backend(self: Manager, session: SandboxSession) -> None:
    """Ask the worker even if no sandbox is known here: a task not yet polled may have made one."""
    request = ExecutionRequest(
        task_id=uuid.uuid4().hex,
        operation="destroy",
        payload=callers.for_worker(callers.acting_user()),
        profile=session.profile,
        principal=SandboxPrincipal(subject="agent"),
        policy=SandboxPolicy(),
        sandbox_session=session,
        ak_session_id=self._current_session_id(),
        agent=self._current_agent_name(),
    )
    destroying.append(key := (session.sandbox_session_id, session.created_at))
    try:
        await self._broker.submit(request, None)
    except Exception as error:
        _log.warning("Could not destroy the sandbox of session %s: %s", session.sandbox_session_id, error)
    finally:
        destroying.remove(key)
    session.status, session.sandbox_id = "closed", None


def _stored_registry(self: Manager) -> object:
    """The conversation's sessions and tasks. The host's way there formats its whole cache for a debug record."""
    conversation = Session.current()
    cache = vars(conversation).get("_data", {}).get(_CACHE_KEY) if conversation else None
    return None if cache is None else cache.get(self._REGISTRY_KEY)


def _nv_registry(original: Callable[..., object], self: Manager) -> object:
    return _stored_registry(self) or original(self)


def _save_nv_registry(original: Callable[..., None], self: Manager, registry: object) -> None:
    # One that is stored has been changed in place.
    if registry is not _stored_registry(self):
        original(self, registry)


def _policy_from(original: Callable[..., SandboxPolicy], profile: ProfileConfig) -> SandboxPolicy:
    ours = profile.policy.model_dump(include=_POLICY_FIELDS)
    return SandboxPolicy(**(vars(original(profile)) | ours))


def _init(original: Callable[..., None], self: Manager, config: SandboxConfig) -> None:
    startup.check(config)
    original(self, config)
    housekeeping.start_unless_queued(config)


def hook() -> None:
    """Extend the manager."""
    assign(
        ExecutionManager,
        **manager_methods.ADDED,
        **task_methods.ADDED,
        _submit_op=_submit_op,
        _destroy_backend=_destroy_backend,
    )
    if hasattr(ExecutionManager, "_warn_permission_config"):
        # The start-up check gives the same warnings, but not where the gateway removes their cause.
        assign(ExecutionManager, _warn_permission_config=lambda self, config: None)
    wrap(ExecutionManager, "__init__", _init)
    wrap(ExecutionManager, "_nv_registry", _nv_registry)
    wrap(ExecutionManager, "_save_nv_registry", _save_nv_registry)
    wrap(ExecutionManager, "_policy_from", _policy_from)
    wrap(ExecutionManager, "_write_session", _write_session)
    wrap(ExecutionManager, "_remove_session", _remove_session)
    wrap(ExecutionManager, "_resolve_session", _resolve_session)
    wrap(ExecutionManager, "new_session", callers.new_session)
    wrap(ExecutionManager, "destroy_session", callers.destroy_session)
    wrap(ExecutionManager, "execute", task_methods.execute)
    wrap(ExecutionManager, "task_status", task_methods.task_status)
