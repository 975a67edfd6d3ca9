"""The permission guard."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from agentkernel.sandbox import SandboxPolicy

from ak_sandbox import _native


@dataclass(frozen=True)
class PermissionAuditContext:
    """Who asked, for the audit record of a denial."""

    profile: str
    agent: str
    ak_session_id: str
    sandbox_session_id: str | None


class SandboxPermissionGuard:
    """Decides from a request alone whether its policy permits it.

    A denial writes one WARNING on `ak.sandbox.broker` and raises `SandboxPermissionDeniedError`.
    """

    def check(self, request: Any) -> None:
        """Judge an `ExecutionRequest`."""
        context = PermissionAuditContext(
            request.profile, request.agent, request.ak_session_id, request.sandbox_session.sandbox_session_id
        )
        self.check_operation(request.operation, request.payload, request.policy, context)

    def check_operation(
        self,
        operation: str,
        payload: Mapping[str, Any],
        policy: SandboxPolicy,
        context: PermissionAuditContext,
    ) -> None:
        """Judge an operation for which no request has been built yet."""
        _native.check_permission(
            operation,
            payload.get("language"),
            payload.get("ecosystem"),
            payload.get("packages"),
            policy.model_dump_json(),
            (context.profile, context.agent, context.ak_session_id, context.sandbox_session_id or ""),
        )
