"""The operator's approver, which is asked about each install."""

import asyncio
import inspect
import logging
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import cache
from typing import cast

from agentkernel.sandbox import SandboxPrincipal

from ak_sandbox import _native
from ak_sandbox.errors import SandboxConfigError, SandboxError
from ak_sandbox.model import ApprovalNeeded
from ak_sandbox.permission import Requester

_log = logging.getLogger("ak.sandbox")

# A project that is built to learn what it needs is asked about twice. One more allows for an edit.
_MAX_QUESTIONS = 3
_CRASHED = object()

# The event loop holds a task only weakly, and an approver may go on after it is cancelled.
_asking: set[asyncio.Task[object]] = set()

type Approved = tuple[str, list[str]]
"""An ecosystem, and specs of it that have been approved."""


@dataclass(frozen=True)
class InstallRequest:
    """What an approver is asked. For a project, `packages` are its direct dependencies."""

    packages: list[str]
    ecosystem: str
    profile: str
    agent: str
    ak_session_id: str
    principal: SandboxPrincipal = field(repr=False)  # It may hold credentials.


class InstallApprover(ABC):
    """Decides whether an install may go ahead. An approver is built once, with no arguments."""

    @abstractmethod
    async def approve(self, request: InstallRequest) -> bool:
        """Return `True` to approve. Anything else, an exception, or no answer in time denies the install."""


@cache
def load(path: str) -> InstallApprover:
    """The approver at a dotted path."""
    try:
        found = pkgutil.resolve_name(path)
        if not (isinstance(found, type) and issubclass(found, InstallApprover)):
            raise TypeError("it is not a subclass of InstallApprover")
        if not inspect.iscoroutinefunction(found.approve):
            raise TypeError("its approve method must be async")
        return found()
    except Exception as error:
        raise SandboxConfigError(f"approver '{path}' could not be loaded: {error}") from error


@dataclass(frozen=True)
class Approval:
    """Asks about one install, which the core's `decision` permits if it is approved."""

    decision: _native.Decision
    requester: Requester
    principal: SandboxPrincipal

    async def ask(self, ecosystem: str, packages: list[str]) -> Approved:
        """Raise a denial unless the approver approves `packages` in time."""
        path, seconds = cast(tuple[str, float], self.decision.approver)
        who = self.requester
        request = InstallRequest(
            list(packages), ecosystem, who.profile, who.agent, who.ak_session_id, self.principal.model_copy()
        )
        # A task of its own, so that one which ignores its cancellation is not waited for.
        task = asyncio.create_task(_answer(load(path), request))
        _asking.add(task)
        task.add_done_callback(_asking.discard)
        try:
            await asyncio.wait([task], timeout=seconds)
        finally:
            is_late = task.cancel()
        answer = None if is_late else _CRASHED if task.cancelled() else task.result()
        self.decision.enforce_approval(answer, who)
        return ecosystem, list(packages)

    async def install_project[Outcome](
        self, attempt: Callable[[Approved | None, bool], Awaitable[Outcome]]
    ) -> Outcome:
        """Call `attempt` with what is approved so far, and with whether that should be all, until it needs no more.

        The sandbox is read first and left free while the approver thinks.
        """
        approved: Approved | None = None
        outcome = await attempt(approved, False)
        for _ in range(_MAX_QUESTIONS):
            needed: ApprovalNeeded | None = getattr(outcome, "needs_approval", None)
            if needed is None:
                return outcome
            earlier = approved[1] if approved and approved[0] == needed.ecosystem else []
            ecosystem, packages = await self.ask(needed.ecosystem, needed.packages)
            approved = (ecosystem, earlier + packages)
            outcome = await attempt(approved, not needed.is_partial)
        if getattr(outcome, "needs_approval", None) is not None:
            raise SandboxError(
                "the project's dependencies kept changing while they were being approved; stop what edits them, and try again"
            )
        return outcome


async def _answer(approver: InstallApprover, request: InstallRequest) -> object:
    name = type(approver).__name__
    try:
        answer: object = await approver.approve(request)
    except (Exception, SystemExit) as crash:
        # The crash's own text may hold a spec or a secret.
        _log.error("Approver %s crashed with %s; the install is denied", name, type(crash).__name__)
        return _CRASHED
    if not isinstance(answer, bool):
        _log.error(
            "Approver %s returned %s, and not a bool; the install is denied", name, type(answer).__name__
        )
        return _CRASHED
    return answer
