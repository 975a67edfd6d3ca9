"""What the worker checks before it touches a sandbox."""

import logging
from typing import Any

from agentkernel.sandbox import SandboxProvider
from agentkernel.sandbox.broker.base import ExecutionRequest

from ak_sandbox import _native
from ak_sandbox.errors import SandboxCapabilityError
from ak_sandbox.host import profiles
from ak_sandbox.model import declared_ecosystems
from ak_sandbox.permission import SandboxPermissionGuard
from ak_sandbox.rules import check_specs

_log = logging.getLogger("ak.sandbox.broker")


def kind_of(payload: dict[str, Any], key: str) -> Any:
    """The payload's `language` or `ecosystem`. As for the guard, a missing one means python."""
    return "python" if payload.get(key) is None else payload[key]


class Admission:
    """The guard and the spec rules, on the worker's side."""

    def __init__(self) -> None:
        self._warned: set[tuple[str, str]] = set()

    def check(self, provider: SandboxProvider, request: ExecutionRequest) -> None:
        """Raise unless `request` is permitted, well formed, and something that `provider` can do."""
        SandboxPermissionGuard().check(request)
        self._warn_of_undeclared(provider, request)
        if request.operation == "install_packages":
            ecosystem = kind_of(request.payload, "ecosystem")
            profile = profiles.named(profiles.sandbox_config(), request.profile)
            check_specs(request.payload.get("packages"), ecosystem, profile)
            require_ecosystem(provider, ecosystem)
            policy = request.policy.model_dump_json()
            _native.check_install(profiles.to_json(profile), policy, request.payload["packages"], ecosystem)

    def _warn_of_undeclared(self, provider: SandboxProvider, request: ExecutionRequest) -> None:
        memo = (type(provider).__name__, request.profile)
        if memo not in self._warned and (missing := undeclared(request.policy, provider.capabilities)):
            self._warned.add(memo)
            _log.warning("Sandbox provider %s (profile %s) %s", *memo, missing)


def require_ecosystem(provider: SandboxProvider, ecosystem: str) -> None:
    """Raise unless `provider` declares `ecosystem`."""
    if ecosystem not in declared_ecosystems(provider.capabilities):
        raise SandboxCapabilityError(
            type(provider).__name__, f"package_ecosystem:{_native.printable(ecosystem)}"
        )


def undeclared(policy: Any, capabilities: Any) -> str | None:
    """Say what `policy` permits that a provider with `capabilities` does not have."""
    ecosystems = policy.package_install.ecosystems if policy.package_install else []
    missing = [
        f"{kind} '{_native.printable(name)}'"
        for kind, permitted, declared in (
            ("language", policy.languages or [], capabilities.languages),
            ("ecosystem", ecosystems, declared_ecosystems(capabilities)),
        )
        for name in permitted
        if name not in declared
    ]
    if not missing:
        return None
    return (
        f"does not declare {', '.join(missing)}, which the policy permits; such requests fail until "
        "it is added to the provider's language_runtimes or package_installers"
    )
