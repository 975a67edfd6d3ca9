"""Hands the requests of `BrokerWorkerCore`, which every broker flavor drives, to the engine."""

import asyncio
from contextvars import ContextVar
from dataclasses import replace
from types import SimpleNamespace
from typing import Any, Protocol, cast

from agentkernel.sandbox import Sandbox, SandboxResult, SandboxSession
from agentkernel.sandbox.broker.base import ExecutionRequest
from agentkernel.sandbox.broker.worker import BrokerWorkerCore

from ak_sandbox import _native, _telemetry, dispatch
from ak_sandbox._calls import drive
from ak_sandbox._hooks import APPROVAL, EngineCall, engine_call
from ak_sandbox.deployment import audit, profiles
from ak_sandbox.errors import SandboxCapabilityError
from ak_sandbox.host import stock
from ak_sandbox.host.patching import assign
from ak_sandbox.host.types import ProfileConfig, Session, WorkerCore
from ak_sandbox.permission import Requester
from ak_sandbox.providers.base import NativeProvider, to_json
from ak_sandbox.running_calls import running

# The host's `process` keeps only an error's text, so this carries the rest out to its caller.
error_args: ContextVar[list[str] | None] = ContextVar("error_args", default=None)


class Inventory(Protocol):
    """Where a fleet keeps which sandbox each session has."""

    def find(self, key: str, claimed: str | None) -> str | None:
        """The session's sandbox, given that the request says it is `claimed`."""

    def record(self, key: str, session: SandboxSession, busy_for: float) -> None:
        """Note the session's sandbox, or that it has none. It is not idle for `busy_for` seconds."""


class WorkerCall(EngineCall):
    """One request as the engine reads it, and what the engine calls back. `src/py/engine.rs` is the other end."""

    def __init__(self, core: WorkerCore, request: ExecutionRequest) -> None:
        super().__init__(requester_of(request), request.principal)
        self._core = core
        self._provider = provider = profiles.provider(request.profile)
        config = profiles.named(profiles.sandbox_config(), request.profile)
        is_ours = isinstance(provider, NativeProvider) and provider._is_unchanged(request.operation)
        is_ours &= dispatch.EDIT not in request.payload
        self.request = request
        self.engine: _native.Engine = vars(core).get("_engine") or vars(core).setdefault(
            "_engine", _native.Engine()
        )
        self.inventory: Inventory | None = vars(core).get("_inventory")
        self.key = profiles.session_key(request.sandbox_session, request.ak_session_id)
        self.principal_json = to_json(request.principal)
        subject = None if request.operation == "destroy" else request.principal.subject
        self.approval = request.payload.get(APPROVAL)
        self.audit_context = self.with_approval(_native.AuditContext(audit.log(), self.requester, subject))
        self.profile = profiles.cached(core, request.profile, config, provider)
        self.native = cast(NativeProvider, provider)._native if is_ours else None
        self.class_names = (type(provider).__name__, getattr(provider, "sandbox_class", Sandbox).__name__)
        self.capabilities = provider.capabilities
        self.grace = core.BACKSTOP_GRACE_SECONDS

    def check_request(self) -> None:
        """Make the host's own checks, to which a later host may have added."""
        self._core._check_principal(self._provider, self.request)
        self._core._enforce_policy(self._provider, self.request)

    def session_changed(self, sandbox_id: str | None, last_used_at: float, changes: list[str]) -> None:
        """Change the request's own session, which its caller may be looking at."""
        session = cast(Session, self.request.sandbox_session)
        session.status = "active" if sandbox_id else "closed"
        session.sandbox_id = sandbox_id
        session.last_used_at = last_used_at
        session.changes = changes or None

    def call_ended(self, outcome: str, seconds: float) -> None:
        """Count the call."""
        audit.count(self.request.operation, self.requester, outcome, seconds)

    def find_binding(self, key: str, claimed: str | None) -> str | None:
        """Ask the inventory."""
        return cast(Inventory, self.inventory).find(key, claimed)

    def record_binding(self, key: str, busy_for: float) -> None:
        """Tell the inventory."""
        cast(Inventory, self.inventory).record(key, self.request.sandbox_session, busy_for)

    async def create(self) -> Sandbox:
        """Have the provider make a sandbox."""
        return await self._provider.create(principal=self.principal, policy=self.request.policy)

    async def attach(self, sandbox_id: str) -> Sandbox:
        """Have it find one again."""
        return await self._provider.attach(sandbox_id, principal=self.principal, policy=self.request.policy)

    async def destroy(self, sandbox_id: str) -> None:
        """Have it remove one."""
        await self._provider.destroy(sandbox_id)

    async def run(
        self, sandbox: Sandbox, admitted: _native.Admitted, seconds: float, grace: float
    ) -> SandboxResult | None:
        """Call the handle's method. Return `None` if that had to be cancelled."""
        self.admitted = admitted
        operation = self.request.operation
        try:
            async with asyncio.timeout(
                max(seconds, 0) + (grace if dispatch.knows_its_limit(sandbox, operation) else 0)
            ):
                return await dispatch.call(sandbox, operation, self.request.payload, seconds)
        except TimeoutError:
            return None
        finally:
            self.admitted = None


def requester_of(request: ExecutionRequest) -> Requester:
    """Who made `request`, with its sandbox session as the agent knows it."""
    return replace(
        Requester.of(request),
        sandbox_session_id=_native.session_name(request.sandbox_session.sandbox_session_id),
    )


async def _run(self: WorkerCore, request: ExecutionRequest) -> tuple[SandboxResult, SandboxSession]:
    """Check one request and execute it. Return the result and the updated sandbox session."""
    try:
        call = WorkerCall(self, request)
    except Exception as error:
        audit.record(
            request.operation, request.payload, requester_of(request), error, request.principal.subject
        )
        raise
    token = engine_call.set(call)
    try:
        with running(request, call.audit_context), _telemetry.below_caller(request.payload):
            reply: Any = await drive(call.engine.call, call)
    except SandboxCapabilityError as error:
        error_args.set([name for name in (error.subject, error.capability) if name])
        raise
    finally:
        engine_call.reset(token)
    session = cast(Session, request.sandbox_session)
    result = dispatch.result_of(reply, request.operation, request.payload)
    result.sandbox_session_id = session.sandbox_session_id
    dispatch.add_notices(result, *session.changes or ())
    return result, session


def check_enforceable(name: str, profile: ProfileConfig) -> None:
    """Raise what the host's own checks would raise of every request under this profile."""
    principal = SimpleNamespace(mode=profile.identity.mode)
    request = cast(
        ExecutionRequest, SimpleNamespace(profile=name, policy=stock.policy_of(profile), principal=principal)
    )
    core = BrokerWorkerCore()
    core._check_principal(profiles.provider(name), request)
    core._enforce_policy(profiles.provider(name), request)


def hook() -> None:
    """Replace the core's `run`."""
    assign(BrokerWorkerCore, BACKSTOP_GRACE_SECONDS=_native.BACKSTOP_GRACE_SECONDS, run=_run)
