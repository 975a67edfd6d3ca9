"""The exceptions that the native core raises: the host's own, and those that it may lack."""

from typing import TYPE_CHECKING

from agentkernel.sandbox.errors import (
    SandboxCapabilityError,
    SandboxConfigError,
    SandboxError,
    SandboxGoneError,
    SandboxPolicyError,
    SandboxProvisionError,
    SandboxTimeoutError,
)

from ak_sandbox.host import stock

__all__ = [
    "CallInterruptedError",
    "SandboxCapabilityError",
    "SandboxConfigError",
    "SandboxError",
    "SandboxGoneError",
    "SandboxPermissionDeniedError",
    "SandboxPolicyError",
    "SandboxProvisionError",
    "SandboxTimeoutError",
]


class CallInterruptedError(SandboxError):
    """A call has no result, since the process that had it has stopped."""


class SandboxPermissionDeniedError(SandboxPolicyError):
    """The profile's policy does not permit the request."""


if not TYPE_CHECKING:
    # The host's code, and an application written for it, catch the host's class.
    SandboxPermissionDeniedError = (
        stock.own_class("errors", "SandboxPermissionDeniedError") or SandboxPermissionDeniedError
    )
