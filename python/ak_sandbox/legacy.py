"""Calls `install_packages` overrides that were written for the host's one-argument signature."""

import inspect
import logging
from functools import cache
from typing import Any

from agentkernel.sandbox import Sandbox, SandboxResult

from ak_sandbox import _native
from ak_sandbox.errors import SandboxCapabilityError

_log = logging.getLogger("ak.sandbox.broker")

_NEW_ARGUMENTS = ("ecosystem", "timeout")


async def install(sandbox: Sandbox, packages: list[str], ecosystem: str, timeout: float) -> SandboxResult:
    """Install through `sandbox`, passing only the arguments that its override accepts."""
    accepted = _accepted_arguments(type(sandbox))
    if "ecosystem" not in accepted and ecosystem != "python":
        raise SandboxCapabilityError(
            type(sandbox).__name__, f"package_ecosystem:{_native.printable(ecosystem)}"
        )
    arguments: dict[str, Any] = {"ecosystem": ecosystem, "timeout": timeout}
    return await sandbox.install_packages(list(packages), **{name: arguments[name] for name in accepted})


def takes_timeout(sandbox: Sandbox) -> bool:
    """Whether `install` tells `sandbox` its limit."""
    return "timeout" in _accepted_arguments(type(sandbox))


# The cache is also what limits the warning to one a class.
@cache
def _accepted_arguments(sandbox_class: type[Sandbox]) -> tuple[str, ...]:
    parameters = inspect.signature(sandbox_class.install_packages).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return _NEW_ARGUMENTS
    by_keyword = {
        parameter.name for parameter in parameters if parameter.kind is not parameter.POSITIONAL_ONLY
    }
    if missing := [name for name in _NEW_ARGUMENTS if name not in by_keyword]:
        _log.warning(
            "%s.install_packages has a deprecated signature, without %s; "
            "change it to install_packages(packages, ecosystem='python', timeout=None), "
            "since Agent Kernel plans to drop the older form in its next minor release",
            sandbox_class.__qualname__,
            " or ".join(missing),
        )
    return tuple(name for name in _NEW_ARGUMENTS if name in by_keyword)
