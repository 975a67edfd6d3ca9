"""A request's course through `BrokerWorkerCore`, which every broker flavor drives."""

import asyncio
import logging
import time
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import cast

from agentkernel.sandbox import Sandbox, SandboxFile, SandboxProvider, SandboxResult, SandboxSession
from agentkernel.sandbox.broker.base import ExecutionRequest
from agentkernel.sandbox.broker.worker import BrokerWorkerCore
from agentkernel.sandbox.factory import SandboxProviderFactory

from ak_sandbox import _native, _telemetry, legacy
from ak_sandbox._checks import RuleInput, WorkerCall, kind_of, run_rule, worker_audit_context, worker_call
from ak_sandbox.approval import Approval, Approved
from ak_sandbox.errors import (
    SandboxCapabilityError,
    SandboxConfigError,
    SandboxGoneError,
    SandboxTimeoutError,
)
from ak_sandbox.host.broker.bindings import Bindings, MemoryBindings, session_key, session_name
from ak_sandbox.host.broker.calls import Calls, Ticket
from ak_sandbox.host.broker.entries import APPROVED, AuditEntry
from ak_sandbox.host.broker.results import add_notice
from ak_sandbox.host.config import profiles
from ak_sandbox.host.config.cache import cache_of
from ak_sandbox.host.patching import assign
from ak_sandbox.host.types import Session, WorkerCore
from ak_sandbox.locks import KeyedLocks
from ak_sandbox.permission import Requester
from ak_sandbox.providers.base import NativeSandbox

_log = logging.getLogger("ak.sandbox.broker")

BACKSTOP_GRACE_SECONDS = 10.0
# The key of a transfer's payload which says that an absolute path means itself, as it does to the model.
AS_GIVEN = "as_given"

# The host's `process` keeps only an error's text, so this carries the rest out to its caller.
error_args: ContextVar[list[str] | None] = ContextVar("error_args", default=None)

# This process's calls, by their task ids.
in_flight: dict[str, AuditEntry] = {}


@dataclass
class WorkerState:
    """What one `BrokerWorkerCore` keeps between requests."""

    locks: KeyedLocks = field(default_factory=KeyedLocks)
    bindings: Bindings = field(default_factory=MemoryBindings)
    calls: Calls = field(default_factory=Calls)
    warned: set[tuple[str, str]] = field(default_factory=set)


def state_of(core: BrokerWorkerCore) -> WorkerState:
    """The state of `core`, which may have been built before activation."""
    state: WorkerState = vars(core).get("_ak_sandbox") or vars(core).setdefault("_ak_sandbox", WorkerState())
    return state


def destroyed_meanwhile(session: SandboxSession) -> SandboxGoneError:
    """The error of a call whose sandbox session was destroyed while it waited."""
    name = _native.printable(session_name(session.sandbox_session_id))
    return SandboxGoneError(
        f"sandbox session '{name}' was destroyed before this call ran; make the call again for a new sandbox"
    )


async def _run(self: WorkerCore, request: ExecutionRequest) -> tuple[SandboxResult, SandboxSession]:
    """Check one request and execute it. Return the result and the updated sandbox session."""
    session, is_destroy = request.sandbox_session, request.operation == "destroy"
    who = replace(Requester.of(request), sandbox_session_id=session_name(session.sandbox_session_id))
    entry = AuditEntry(
        request.operation,
        request.payload,
        who,
        None if is_destroy else request.principal.subject,
        time.monotonic(),
    )
    token, in_flight[request.task_id] = worker_audit_context.set(entry.audit_context), entry
    try:
        with entry, _telemetry.below_caller(request.payload):
            # Nothing runs that could not be recorded, but a sandbox is never kept for that.
            if entry.log is not None and not is_destroy:
                entry.log.require()
            result = entry.result = await _Call(self, request, entry).run()
    except SandboxCapabilityError as error:
        error_args.set([name for name in (error.subject, error.capability) if name])
        raise
    finally:
        worker_audit_context.reset(token)
        in_flight.pop(request.task_id, None)
    result.sandbox_session_id = session.sandbox_session_id
    return result, session


def check(core: WorkerCore, request: ExecutionRequest) -> _native.Decision:
    """Raise unless this worker's provider may carry `request` out. Its sandbox session is only named."""
    provider = _provider(request)
    name, warned = type(provider).__name__, state_of(core).warned
    core._check_principal(provider, request)
    core._enforce_policy(provider, request)
    config = profiles.named(profiles.sandbox_config(), request.profile)
    profile = cache_of(core).get(request.profile, config, provider)
    enforcement = profile.enforcement(provider.capabilities, request.policy)
    decision = _native.authorize(
        request.operation, request.payload, request.policy, profile, (name, provider.capabilities)
    )
    # A denial writes one record and no other.
    missing = None if decision.is_denial else enforcement.undeclared
    if missing and (name, request.profile) not in warned:
        warned.add((name, request.profile))
        _log.warning("Sandbox provider %s (profile %s) %s", name, request.profile, missing)
    decision.enforce(Requester.of(request))
    enforcement.require()
    return decision


def _provider(request: ExecutionRequest) -> SandboxProvider:
    provider = SandboxProviderFactory.get(request.profile)
    if provider is None:
        raise SandboxConfigError("sandbox capability is disabled")
    return provider


class _Call:
    def __init__(self, core: WorkerCore, request: ExecutionRequest, entry: AuditEntry) -> None:
        self._core, self._provider, self._request, self._entry = core, _provider(request), request, entry
        self._state = state_of(core)
        self._session = request.sandbox_session
        self._key = session_key(self._session, request.ak_session_id)
        self._is_attached = core._environment_mode(request.profile) == "attached"

    async def run(self) -> SandboxResult:
        is_destroy = self._request.operation == "destroy"
        with self._state.calls.enter(self._key, is_destroy=is_destroy) as ticket:
            return await (self._destroy() if is_destroy else self._execute(ticket))

    async def _execute(self, ticket: Ticket) -> SandboxResult:
        core, request, session = self._core, self._request, self._session
        checked, timeout = await self._check()
        backstop = max(timeout, 0) + core.BACKSTOP_GRACE_SECONDS
        async with self._state.locks.hold(self._key):
            if ticket.is_void:
                raise destroyed_meanwhile(session)
            previous = await self._find()
            sandbox, recreated = await core._acquire(self._provider, request, self._is_attached)
            session.status, session.sandbox_id, session.last_used_at = "active", sandbox.id, time.time()
            self._entry.sandbox_id = sandbox.id
            if ticket.is_void:
                await self._dispose()
                raise destroyed_meanwhile(session)
            changes = self._changes(sandbox, recreated)
            try:
                await self._state.bindings.record(
                    self._key, session, previous if previous != sandbox.id else None, backstop
                )
                result = await self._run(sandbox, checked, timeout)
            except (SandboxTimeoutError, FileNotFoundError) as error:
                # There is no result to carry the notice.
                if changes and len(error.args) == 1:
                    error.args = ("; ".join([*changes, str(error)]),)
                raise
            finally:
                await self._release()
        add_notice(result, "; ".join(changes))
        return result

    def _changes(self, sandbox: Sandbox, is_recreated: bool) -> list[str]:
        """What was lost or changed in acquiring `sandbox`. The session carries that back, whatever comes of the call."""
        loss = (
            f"the sandbox behind session '{session_name(self._session.sandbox_session_id)}' no longer existed, "
            "so it was recreated empty; its files and packages are gone"
        )
        change = sandbox._native.take_notice() if isinstance(sandbox, NativeSandbox) else None
        changes = list(filter(None, (change, loss if is_recreated else None)))
        cast(Session, self._session).changes = changes or None
        return changes

    async def _check(self) -> tuple[WorkerCall, float]:
        """Raise unless the request may run. Return what the handle is told, and the seconds that are left."""
        request, payload = self._request, self._request.payload
        decision, requester = check(self._core, request), Requester.of(request)
        asked = RuleInput.of(decision, payload)
        timeout = await run_rule(asked, decision.timeout)
        approved = cast(Approved | None, tuple(payload.get(APPROVED) or ()) or None)
        if decision.approver and request.operation == "install_packages":
            wanted = (kind_of(payload, "ecosystem"), payload["packages"])
            if approved != wanted:
                approved = await Approval(decision, requester, request.principal).ask(*wanted)
        rules = profiles.rules(profiles.named(profiles.sandbox_config(), request.profile))
        return WorkerCall(requester, asked, approved, APPROVED in payload, rules), timeout

    async def _run(self, sandbox: Sandbox, checked: WorkerCall, timeout: float) -> SandboxResult:
        operation = self._request.operation
        grace = self._core.BACKSTOP_GRACE_SECONDS if _knows_its_limit(sandbox, operation) else 0
        token = worker_call.set(checked)
        try:
            async with asyncio.timeout(max(timeout, 0) + grace):
                return await _dispatch(sandbox, self._request, timeout)
        except TimeoutError as error:
            raise SandboxTimeoutError(
                f"sandbox operation '{operation}' exceeded timeout {timeout}s, and the provider "
                "did not stop it; it may still be running"
            ) from error
        finally:
            worker_call.reset(token)

    async def _destroy(self) -> SandboxResult:
        if await self._find() is None:
            # A call in flight may be about to make one.
            async with self._state.locks.hold(self._key):
                await self._find()
        self._entry.sandbox_id = self._session.sandbox_id
        await self._dispose()
        return SandboxResult()

    async def _find(self) -> str | None:
        self._session.sandbox_id = await self._state.bindings.find(self._key, self._session.sandbox_id)
        return self._session.sandbox_id

    async def _dispose(self) -> None:
        session = self._session
        if session.sandbox_id and not self._is_attached:
            await self._provider.destroy(session.sandbox_id)
        session.status, session.sandbox_id, session.last_used_at = "closed", None, time.time()
        await self._state.bindings.record(self._key, session, None, 0)

    async def _release(self) -> None:
        """Start the idle clock. A `per_call` sandbox goes here, since its caller may have left."""
        self._session.last_used_at = time.time()
        try:
            if profiles.named(profiles.sandbox_config(), self._request.profile).scope == "per_call":
                await self._dispose()
            elif await self._state.bindings.find(self._key, None) is not None:  # Else destroyed meanwhile.
                await self._state.bindings.record(self._key, self._session, None, 0)
        except Exception as error:
            _log.warning("Could not release sandbox %s: %s", self._session.sandbox_id, error)


def _knows_its_limit(sandbox: Sandbox, operation: str) -> bool:
    """Only a handle that was told the limit can stop its own work, so only that is given time to."""
    if operation == "install_packages":
        return legacy.takes_timeout(sandbox)
    if operation in ("upload_file", "download_file"):
        return getattr(type(sandbox), operation, None) is getattr(NativeSandbox, operation)
    return True


async def _dispatch(sandbox: Sandbox, request: ExecutionRequest, timeout: float) -> SandboxResult:
    payload = request.payload
    operation: str = request.operation
    if payload.get(AS_GIVEN) and isinstance(sandbox, NativeSandbox):
        sandbox._native.require_as_given(payload["path"])
    match operation:
        case "execute_code":
            return await sandbox.execute_code(payload["code"], kind_of(payload, "language"), timeout=timeout)
        case "execute_command":
            return await sandbox.execute_command(payload["command"], timeout=timeout)
        case "install_packages":
            packages, ecosystem = payload["packages"], kind_of(payload, "ecosystem")
            result = await legacy.install(sandbox, packages, ecosystem, timeout)
            return result.model_copy(update={"requested": _native.package_names(packages, ecosystem)})
        case "install_project":
            if not isinstance(sandbox, NativeSandbox):
                raise SandboxCapabilityError(type(sandbox).__name__, operation)
            return await sandbox.install_project(
                payload["path"], payload.get("ecosystem"), payload.get("groups"), timeout
            )
        case "upload_file":
            await sandbox.upload_file(payload["path"], payload["content"])
            return SandboxResult()
        case "download_file":
            content = await sandbox.download_file(payload["path"])
            return SandboxResult(output_files=[SandboxFile(path=payload["path"], content=content)])
    raise SandboxConfigError(f"unknown sandbox operation: {request.operation}")


def hook() -> None:
    """Replace the core's `run`."""
    assign(BrokerWorkerCore, BACKSTOP_GRACE_SECONDS=BACKSTOP_GRACE_SECONDS, run=_run)
