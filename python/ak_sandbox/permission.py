"""The permission guard."""

from collections.abc import Mapping
from dataclasses import dataclass

from agentkernel.sandbox import SandboxPolicy
from agentkernel.sandbox.broker.base import ExecutionRequest

from ak_sandbox import _native


@dataclass(frozen=True)
class PermissionAuditContext:
    """Who asked, for the audit record of a denial."""

    profile: str
    agent: str
    ak_session_id: str
    sandbox_session_id: str | None

    @classmethod
    def of(cls, request: ExecutionRequest) -> "PermissionAuditContext":
        """Who made `request`."""
        return cls(
            request.profile, request.agent, request.ak_session_id, request.sandbox_session.sandbox_session_id
        )


class SandboxPermissionGuard:
    """Decides from a request alone whether its policy permits it.

    A denial writes one WARNING on `ak.sandbox.broker` and raises `SandboxPermissionDeniedError`.
    """

    def check(self, request: ExecutionRequest) -> None:
        """Check a request."""
        self.check_operation(
            request.operation, request.payload, request.policy, PermissionAuditContext.of(request)
        )

    def check_operation(
        self,
        operation: str,
        payload: Mapping[str, object],
        policy: SandboxPolicy,
        context: PermissionAuditContext,
    ) -> None:
        """Check an operation for which no request has been built yet."""
        _native.authorize(operation, payload, policy).enforce(context)
