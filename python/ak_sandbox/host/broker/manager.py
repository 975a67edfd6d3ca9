"""A request's course through `ExecutionManager`, on the agent's side."""

import contextlib
import logging
import math
import time
import uuid
from collections.abc import Awaitable, Callable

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

from ak_sandbox import _native, _telemetry
from ak_sandbox._checks import RuleInput, run_rule
from ak_sandbox.errors import SandboxCapabilityError
from ak_sandbox.host.broker import approvals, notices, orphans
from ak_sandbox.host.broker.entries import AuditEntry, refusals
from ak_sandbox.host.broker.worker import destroyed_meanwhile
from ak_sandbox.host.config import idle, profiles, startup
from ak_sandbox.host.config.cache import cache_of
from ak_sandbox.host.patching import assign, wrap
from ak_sandbox.host.types import INSTALL_PROJECT, Manager, ProfileConfig, SandboxConfig
from ak_sandbox.locks import KeyedLocks
from ak_sandbox.model import PolicyFields
from ak_sandbox.permission import Requester

_log = logging.getLogger("ak.sandbox")


_CACHE_KEY = Session.Keys.NON_VOLATILE_CACHE.value
_POLICY_FIELDS = set(PolicyFields.model_fields)
_resolving = KeyedLocks()
# On a queue, a call that was sent behind its session's destroy would make a sandbox that nothing knows.
_destroying: list[tuple[str, float]] = []


async def _install_packages(
    self: Manager,
    packages: list[str],
    *,
    ecosystem: str = "python",
    profile: str | None = None,
    sandbox_session_id: str | None = None,
    wait: float | None = None,
) -> SandboxResult | SandboxTask:
    """Install `packages` into a sandbox session. As with `execute`, a slow call becomes a task."""
    # Copied, so that what was checked is what is installed.
    payload = {"packages": packages[:] if isinstance(packages, list) else packages, "ecosystem": ecosystem}
    return await self._submit_op(
        "install_packages", payload, profile=profile, sandbox_session_id=sandbox_session_id, wait=wait
    )


async def _install_project(
    self: Manager,
    path: str = ".",
    *,
    ecosystem: str | None = None,
    groups: list[str] | None = None,
    profile: str | None = None,
    sandbox_session_id: str | None = None,
    wait: float | None = None,
) -> SandboxResult | SandboxTask:
    """Install what the project at `path` in the workspace needs, with its extras or dependency `groups`."""
    payload: dict[str, object] = {"path": path, "ecosystem": ecosystem or None, "groups": groups}
    return await self._submit_op(
        INSTALL_PROJECT, payload, profile=profile, sandbox_session_id=sandbox_session_id, wait=wait
    )


async def _submit_op(
    self: Manager,
    operation: BrokerOperation,
    payload: dict[str, object],
    *,
    profile: str | None = None,
    sandbox_session_id: str | None = None,
    wait: float | None = None,
) -> SandboxResult | SandboxTask:
    """Check an operation, have it approved if it must be, and submit it."""
    idle.start_unless_queued(self._config)  # A forked child has no thread yet.
    began, name, subject = time.monotonic(), profile or self._config.default_profile, None
    agent, ak_session_id = self._current_agent_name(), self._current_session_id()

    def requester() -> Requester:
        return Requester(name, agent, ak_session_id, sandbox_session_id or f"default:{name}")

    # Before the session is resolved, which can store it or tear down an idle sandbox.
    try:
        name = self._resolve_profile_name(profile, sandbox_session_id)
        who, config = requester(), profiles.named(self._config, name)
        policy = self._policy_from(config)
        payload = payload | _canonical_names(payload, config) | _telemetry.carrier()
        decision = _native.authorize(operation, payload, policy, cache_of(self).get(name, config))
        decision.enforce(who)
        await run_rule(RuleInput.of(decision, payload), decision.timeout)
        approval = (
            await approvals.prepare(self, decision, operation, payload, policy, who)
            if decision.approver
            else None
        )
    except BaseException:
        # A call that gets as far as a worker is recorded there.
        with contextlib.suppress(Exception):
            subject = (await self._resolve_principal()).subject if self._config.audit_log else None
        with AuditEntry(operation, payload, requester(), subject, began):
            raise

    async def send(more: dict[str, object], wait: float | None) -> SandboxResult | SandboxTask:
        return await _send(self, operation, payload | more, policy, who, sandbox_session_id, wait)

    return await (send({}, wait) if approval is None else approval.send(send, wait))


async def _send(
    self: Manager,
    operation: BrokerOperation,
    payload: dict[str, object],
    policy: SandboxPolicy,
    who: Requester,
    sandbox_session_id: str | None,
    wait: float | None,
) -> SandboxResult | SandboxTask:
    """Submit an operation that has been checked, and keep its sandbox session however it ends."""
    config = profiles.named(self._config, who.profile)
    with refusals(operation, payload, who):
        # Stored at once, so that parallel calls resolve to the same session.
        async with _resolving.hold(
            (who.sandbox_session_id, "" if config.scope == "per_runtime" else who.ak_session_id)
        ):
            session, is_ephemeral, notice = await self._resolve_session(
                who.profile, sandbox_session_id, config
            )
            if not is_ephemeral:
                self._write_session(session)
            if notice:
                notices.keep(self, session, [notice])
        # Outside a conversation, only a `per_runtime` session has anywhere to be stored.
        was_stored = not is_ephemeral and (config.scope == "per_runtime" or Session.current() is not None)
        principal = await self._resolve_principal()
        is_going = (session.sandbox_session_id, session.created_at) in _destroying
        if is_going or (was_stored and self._find_session(session.sandbox_session_id) is None):
            raise destroyed_meanwhile(session)
    request = ExecutionRequest(
        task_id=uuid.uuid4().hex,
        operation=operation,
        payload=payload,
        profile=who.profile,
        principal=principal,
        policy=policy,
        sandbox_session=session,
        ak_session_id=who.ak_session_id,
        agent=who.agent,
        wait_deadline=self._deadline(wait),
    )
    is_pending = False
    try:
        outcome: SandboxResult | SandboxTask = await self._broker.submit(request, wait)
        is_pending = isinstance(outcome, SandboxTask)
    except Exception as error:
        notices.keep_changes(self, session)
        notices.note_error(self, error)
        if (
            isinstance(error, SandboxCapabilityError)
            and str(error.capability).startswith("language:")
            and (known := profiles.enforcement(config).languages)
        ):
            # Only the reply has it. Callers match the host's text, and its notes.
            error.hint = f"this profile runs: {', '.join(known)}"  # type: ignore[attr-defined]
        raise
    finally:
        if is_ephemeral:
            # Our workers dispose of it themselves; a stock one leaves that to the agent.
            if session.sandbox_id and not is_pending:
                await self._destroy_backend(session)
        elif self._find_session(session.sandbox_session_id) is not None:
            self._write_session(session)
    # The manager's `upload` and `download` drop their results.
    if operation not in ("upload_file", "download_file"):
        notices.add_to_outcome(self, outcome)
    if isinstance(outcome, SandboxTask):
        self._record_task(outcome)
        orphans.note_owner(self, request)
    return outcome


def _canonical_names(payload: dict[str, object], profile: ProfileConfig) -> dict[str, object]:
    """Read `npm` and `javascript` as `node`, unless the profile has a language of that name."""
    names: dict[str, object] = {}
    if ecosystem := _native.canonical_ecosystem(payload.get("ecosystem")):
        names["ecosystem"] = ecosystem
    written = payload.get("language")
    if (language := _native.canonical_language(written)) and language != written:
        configured = profiles.capabilities(profile)
        declared = configured or getattr(profiles.import_class(profile.type), "capabilities", None)
        known = [*(profile.policy.languages or ()), *getattr(declared, "languages", ())]
        # Any other provider may run a language that its class does not declare.
        if written not in known and (language in known or configured):
            names["language"] = language
    return names


def _write_session(original: Callable[..., None], self: Manager, session: SandboxSession) -> None:
    """Store `session`, without undoing what a later call has stored."""
    notices.keep_changes(self, session)
    stored = self._find_session(session.sandbox_session_id)
    if stored is not None and (stored.created_at > session.created_at or stored == session):
        return
    if stored is not None and stored.created_at == session.created_at:
        session.sandbox_id = session.sandbox_id or stored.sandbox_id
        session.last_used_at = max(session.last_used_at, stored.last_used_at)
    original(self, session)


def _remove_session(original: Callable[..., None], self: Manager, session: SandboxSession) -> None:
    notices.forget(self, session.sandbox_session_id)
    original(self, session)


async def _resolve_session(
    original: Callable[..., Awaitable[object]],
    self: Manager,
    name: str,
    sandbox_session_id: str | None,
    profile: ProfileConfig,
) -> object:
    """To the host, an `idle_timeout` of 0 has always passed. Here it is none."""
    if profile.idle_timeout <= 0:
        profile = profile.model_copy(update={"idle_timeout": math.inf})
    return await original(self, name, sandbox_session_id, profile)


async def _destroy_backend(self: Manager, session: SandboxSession) -> None:
    """Ask the worker even if no sandbox is known here: a task not yet polled may have made one."""
    request = ExecutionRequest(
        task_id=uuid.uuid4().hex,
        operation="destroy",
        profile=session.profile,
        principal=SandboxPrincipal(subject="agent"),
        policy=SandboxPolicy(),
        sandbox_session=session,
        ak_session_id=self._current_session_id(),
        agent=self._current_agent_name(),
    )
    _destroying.append(key := (session.sandbox_session_id, session.created_at))
    try:
        await self._broker.submit(request, None)
    except Exception as error:
        _log.warning("Could not destroy the sandbox of session %s: %s", session.sandbox_session_id, error)
    finally:
        _destroying.remove(key)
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
    idle.start_unless_queued(config)


def hook() -> None:
    """Extend the manager."""
    assign(
        ExecutionManager,
        install_packages=_install_packages,
        install_project=_install_project,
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
    orphans.hook()
