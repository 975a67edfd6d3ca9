"""The exceptions that the native core raises: the host's own, and one more."""

from agentkernel.sandbox.errors import (
    SandboxCapabilityError,
    SandboxConfigError,
    SandboxError,
    SandboxGoneError,
    SandboxPolicyError,
    SandboxProvisionError,
    SandboxTimeoutError,
)

__all__ = [
    "SandboxCapabilityError",
    "SandboxConfigError",
    "SandboxError",
    "SandboxGoneError",
    "SandboxPermissionDeniedError",
    "SandboxPolicyError",
    "SandboxProvisionError",
    "SandboxTimeoutError",
]


class SandboxPermissionDeniedError(SandboxPolicyError):
    """The profile's policy does not permit the request."""
