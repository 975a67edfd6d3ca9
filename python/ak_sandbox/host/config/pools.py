"""Starts the warm pool of each profile that has one."""

import logging

from agentkernel.sandbox import ExecutionManager
from agentkernel.sandbox.factory import SandboxProviderFactory

from ak_sandbox.host.types import SandboxConfig
from ak_sandbox.providers.container import ContainerProvider
from ak_sandbox.rules import provider_key

_log = logging.getLogger("ak.sandbox")

_without_pools: list[SandboxConfig] = []


def leave_out(config: SandboxConfig) -> None:
    """Start no pools for `config`, whose process uses one sandbox and exits."""
    _without_pools[:] = [config]


def start(config: SandboxConfig) -> None:
    """Start this process's pools. A provider that cannot be built is left to fail its calls."""
    for name, profile in config.profiles.items():
        if not provider_key(profile, "warm_pool") or any(config is other for other in _without_pools):
            continue
        try:
            if isinstance(provider := SandboxProviderFactory.get(name), ContainerProvider):
                provider.warm(ExecutionManager._policy_from(profile))
        except Exception as error:
            _log.warning("Sandbox profile '%s' has no warm pool: %s", name, error)
