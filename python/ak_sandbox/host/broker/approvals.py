"""Asks the approver on the agent's side, since in a worker a slow answer would hold up a queue's other users."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import cast

from agentkernel.sandbox import SandboxPolicy, SandboxResult, SandboxSession, SandboxTask
from agentkernel.sandbox.broker.base import BrokerOperation, ExecutionRequest

from ak_sandbox import _native
from ak_sandbox._checks import kind_of
from ak_sandbox.approval import Approval, Approved
from ak_sandbox.host.broker import worker
from ak_sandbox.host.broker.entries import APPROVED, refusals
from ak_sandbox.host.config import audit_log, profiles
from ak_sandbox.host.types import INSTALL_PROJECT, Manager, WorkerCore
from ak_sandbox.permission import Requester

_DAY_SECONDS = 24 * 3600

type Send = Callable[[dict[str, object], float | None], Awaitable[SandboxResult | SandboxTask]]


@dataclass(frozen=True)
class PendingInstall(Approval):
    """An install that has passed every other check."""

    operation: str
    payload: dict[str, object]

    async def ask(self, ecosystem: str, packages: list[str]) -> Approved:
        """Ask, and record a denial."""
        asked = self.payload | {"ecosystem": ecosystem, "packages": packages}
        with refusals(self.operation, asked, self.requester, self.principal.subject):
            return await super().ask(ecosystem, packages)

    async def send(self, send: Send, wait: float | None) -> SandboxResult | SandboxTask:
        """Have it approved, and `send` it with that added to its payload."""
        if self.operation != INSTALL_PROJECT:
            packages = cast(list[str], self.payload["packages"])
            return await send({APPROVED: await self.ask(kind_of(self.payload, "ecosystem"), packages)}, wait)
        # An attempt that may end in a question must not become a task, which nobody would answer for.
        until_read = min(self.decision.timeout + WorkerCore.BACKSTOP_GRACE_SECONDS, _DAY_SECONDS)
        return await self.install_project(
            lambda approved, is_all: send({APPROVED: approved}, wait if is_all else until_read)
        )


async def prepare(
    manager: Manager,
    decision: _native.Decision,
    operation: BrokerOperation,
    payload: dict[str, object],
    policy: SandboxPolicy,
    who: Requester,
) -> PendingInstall:
    """Raise what is known to come later, so that nobody is asked about an install that cannot run."""
    target, principal = str(who.sandbox_session_id), await manager._resolve_principal()
    if target != f"default:{who.profile}" and manager._find_session(target) is None:
        await manager._resolve_session(who.profile, target, profiles.named(manager._config, who.profile))
    if log := audit_log.of(manager._config):
        log.require()
    if isinstance(core := getattr(manager._broker, "_worker", None), WorkerCore):
        request = ExecutionRequest.model_construct(
            task_id="",
            operation=operation,
            payload=payload,
            profile=who.profile,
            principal=principal,
            policy=policy,
            sandbox_session=SandboxSession.model_construct(sandbox_session_id=target),
            ak_session_id=who.ak_session_id,
            agent=who.agent,
        )
        worker.check(core, request)
    return PendingInstall(decision, who, principal, operation, payload)
