"""Adds our fields and methods to the host's wire and capability models."""

from typing import Any, Literal, cast, get_args

from agentkernel.sandbox import (
    Sandbox,
    SandboxCapabilities,
    SandboxPolicy,
    SandboxResult,
    SandboxSession,
    SandboxTask,
)
from agentkernel.sandbox.broker.base import ExecutionCompletion, ExecutionRequest
from pydantic import BaseModel

from ak_sandbox import _native
from ak_sandbox.errors import SandboxCapabilityError
from ak_sandbox.host.patching import add_fields, assign, rebuild
from ak_sandbox.host.types import INSTALL_PROJECT
from ak_sandbox.model import (
    CapabilityFields,
    CompletionFields,
    PolicyFields,
    ResultFields,
    SessionFields,
    TaskFields,
    derive,
)

EXTENSIONS: dict[type[BaseModel], type[BaseModel]] = {
    SandboxPolicy: PolicyFields,
    SandboxCapabilities: CapabilityFields,
    SandboxResult: ResultFields,
    SandboxSession: SessionFields,
    SandboxTask: TaskFields,
    ExecutionCompletion: CompletionFields,
}


def effective_timeout(self: SandboxPolicy, operation: str) -> float:
    """The seconds that `operation` may take: an install's own limit if it has one, else `timeout`."""
    return _native.time_limit(operation, self)[0]


async def _install_packages(
    self: Sandbox, packages: list[str], ecosystem: str = "python", timeout: float | None = None
) -> SandboxResult:
    """Install packages. Override this in a provider that declares `package_ecosystems`."""
    raise SandboxCapabilityError(type(self).__name__, "package_install")


def hook() -> None:
    """Extend the models."""
    for model, extension in EXTENSIONS.items():
        add_fields(model, extension)
    operation = ExecutionRequest.model_fields["operation"]
    operation.annotation = cast(Any, Literal)[*get_args(operation.annotation), INSTALL_PROJECT]
    rebuild(*EXTENSIONS, ExecutionRequest)
    assign(SandboxPolicy, effective_timeout=effective_timeout)
    assign(SandboxCapabilities, derive=derive)
    assign(Sandbox, install_packages=_install_packages)
