"""Makes the built-in provider types ours."""

from collections.abc import Callable
from typing import Any

from agentkernel.sandbox import SandboxProvider
from agentkernel.sandbox.factory import SandboxProviderFactory

from ak_sandbox.errors import SandboxConfigError
from ak_sandbox.host import profiles
from ak_sandbox.host.patching import wrap


def _build(
    original: Callable[..., SandboxProvider], cls: Any, profile_name: str, profile: Any
) -> SandboxProvider:
    provider, block = profiles.provider_class(profile), profiles.block(profile)
    if provider is None or block is None:
        return original(cls, profile_name, profile)
    if profile.type == provider.type_name:
        cls._require_block(profile_name, profile, profile.type)
    labels = {
        "agentkernel.io/profile": profile_name,
        "agentkernel.io/deployment": profiles.deployment(profiles.sandbox_config()),
    }
    try:
        return provider.for_profile(block, labels, profile.idle_timeout)
    except SandboxConfigError as error:
        raise SandboxConfigError(f"sandbox profile '{profile_name}': {error}") from error


def hook() -> None:
    """Wrap the provider factory."""
    wrap(SandboxProviderFactory, "_build", _build)
