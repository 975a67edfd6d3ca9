"""The permission guard."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from agentkernel.sandbox import SandboxPolicy
from agentkernel.sandbox.broker.base import ExecutionRequest
from pydantic import BaseModel

from ak_sandbox import _native
from ak_sandbox.host import stock

# The key of a request's payload that takes it to a worker.
ACTING_USER = "acting_user"

if TYPE_CHECKING:
    _ContextBase = BaseModel
    _GuardBase = object
else:
    _ContextBase = stock.own_class("permission", "PermissionAuditContext") or BaseModel
    _GuardBase = stock.own_class("permission", "SandboxPermissionGuard") or object


@dataclass(frozen=True)
class Requester:
    """Who made a call. It is not validated, since a call with a bad profile name must be recorded too."""

    profile: str
    agent: str
    ak_session_id: str
    sandbox_session_id: str | None
    # The user that the application's request named. Its caller can write that, so it is only recorded.
    acting_user: str | None = None

    @classmethod
    def of(cls, request: ExecutionRequest) -> Self:
        """Who made `request`."""
        session_id = request.sandbox_session.sandbox_session_id
        return cls(
            request.profile,
            request.agent,
            request.ak_session_id,
            session_id,
            request.payload.get(ACTING_USER),
        )


class PermissionAuditContext(_ContextBase):
    """Who asked, for the audit record of a denial. Its fields may be given in this order, without their names."""

    profile: str
    agent: str
    ak_session_id: str
    sandbox_session_id: str | None

    def __init__(self, profile: str, agent: str, ak_session_id: str, sandbox_session_id: str | None) -> None:
        super().__init__(
            profile=profile, agent=agent, ak_session_id=ak_session_id, sandbox_session_id=sandbox_session_id
        )


class SandboxPermissionGuard(_GuardBase):
    """Decides from a request alone whether its policy permits it.

    A denial writes one WARNING on `ak.sandbox.broker` and raises `SandboxPermissionDeniedError`.
    """

    def check(self, request: ExecutionRequest) -> None:
        """Check a request."""
        who = Requester.of(request)
        context = PermissionAuditContext(who.profile, who.agent, who.ak_session_id, who.sandbox_session_id)
        self.check_operation(request.operation, request.payload, request.policy, context)

    def check_operation(
        self,
        operation: str,
        payload: Mapping[str, object],
        policy: SandboxPolicy,
        context: PermissionAuditContext,
    ) -> None:
        """Check an operation for which no request has been built yet."""
        _native.authorize(operation, payload, policy).enforce(context)
