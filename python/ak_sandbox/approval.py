"""The operator's approver, which is asked about each install."""

import asyncio
import inspect
import logging
import pkgutil
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cache

from agentkernel.sandbox import SandboxPrincipal

from ak_sandbox.errors import SandboxConfigError

_log = logging.getLogger("ak.sandbox")

_CRASHED = object()

# The event loop holds a task only weakly, and an approver may go on after it is cancelled.
_asking: set[asyncio.Task[object]] = set()


@dataclass(frozen=True)
class InstallRequest:
    """What an approver is asked. For a project, `packages` are its direct dependencies."""

    packages: list[str]
    ecosystem: str
    profile: str
    agent: str
    ak_session_id: str
    principal: SandboxPrincipal = field(repr=False)  # It may hold credentials.


@dataclass(frozen=True)
class Approval:
    """An answer that says who gave it and why. Both go to the audit log, and neither to the model."""

    approved: bool
    by: str | None = None
    reason: str | None = None

    def __bool__(self) -> bool:
        return self.approved is True


class InstallApprover(ABC):
    """Decides whether an install may go ahead. An approver is built once, with no arguments."""

    @abstractmethod
    async def approve(self, request: InstallRequest) -> bool | Approval:
        """Return `True`, or an `Approval` of that, to approve. Anything else, an exception, or no answer in time denies the install."""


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


async def ask(path: str, request: InstallRequest, seconds: float) -> object:
    """The answer of the approver at `path`: a bool or an `Approval`, `None` if it gave none in time, and anything else if it failed."""
    # A task of its own, so that one which ignores its cancellation is not waited for.
    task = asyncio.create_task(_answer(load(path), request))
    _asking.add(task)
    task.add_done_callback(_asking.discard)
    try:
        await asyncio.wait([task], timeout=seconds)
    finally:
        is_late = task.cancel()
    return None if is_late else _CRASHED if task.cancelled() else task.result()


async def _answer(approver: InstallApprover, request: InstallRequest) -> object:
    name = type(approver).__name__
    try:
        answer: object = await approver.approve(request)
    except (Exception, SystemExit) as crash:
        # The crash's own text may hold a spec or a secret.
        _log.error("Approver %s crashed with %s; the install is denied", name, type(crash).__name__)
        return _CRASHED
    if not isinstance(answer.approved if isinstance(answer, Approval) else answer, bool):
        _log.error(
            "Approver %s returned %s, and not a bool; the install is denied", name, type(answer).__name__
        )
        return _CRASHED
    return answer
