"""Adds our fields and methods to the host's wire and capability models."""

from typing import Any

from agentkernel.sandbox import Sandbox, SandboxCapabilities, SandboxPolicy, SandboxResult
from agentkernel.sandbox.broker.base import ExecutionCompletion, ExecutionRequest
from pydantic import BaseModel

from ak_sandbox import _native
from ak_sandbox.errors import SandboxCapabilityError
from ak_sandbox.host.patching import graft, rebuild
from ak_sandbox.model import CapabilityFields, PolicyFields, ResultFields, derive

EXTENSIONS: dict[type[BaseModel], type[BaseModel]] = {
    SandboxPolicy: PolicyFields,
    SandboxCapabilities: CapabilityFields,
    SandboxResult: ResultFields,
}


def effective_timeout(self: SandboxPolicy, operation: str) -> float:
    """The seconds that `operation` may take: an install's own limit if it has one, else `timeout`."""
    return _native.effective_timeout(self.model_dump_json(), operation)


async def _install_packages(
    self: Sandbox, packages: list[str], ecosystem: str = "python", timeout: float | None = None
) -> SandboxResult:
    """Install packages. Override this in a provider that declares `package_ecosystems`."""
    raise SandboxCapabilityError(type(self).__name__, "package_install")


def hook() -> None:
    """Extend the models."""
    for model, extension in EXTENSIONS.items():
        graft(model, extension)
    rebuild(*EXTENSIONS, ExecutionRequest, ExecutionCompletion)
    methods: list[tuple[Any, str, object]] = [
        (SandboxPolicy, "effective_timeout", effective_timeout),
        (SandboxCapabilities, "derive", derive),
        (Sandbox, "install_packages", _install_packages),
    ]
    for owner, name, method in methods:
        setattr(owner, name, method)
