"""Makes the built-in provider types ours."""

from collections.abc import Callable

from agentkernel.sandbox import ExecutionManager, SandboxProvider
from agentkernel.sandbox.factory import SandboxProviderFactory

from ak_sandbox.errors import SandboxConfigError
from ak_sandbox.host.config import audit_log, checks, profiles
from ak_sandbox.host.patching import wrap
from ak_sandbox.host.types import ProfileConfig
from ak_sandbox.providers.base import DEPLOYMENT_LABEL, PROFILE_LABEL, NativeProvider
from ak_sandbox.providers.container import ContainerProvider


def _build(
    original: Callable[..., SandboxProvider],
    cls: type[SandboxProviderFactory],
    profile_name: str,
    profile: ProfileConfig,
) -> SandboxProvider:
    profiles.retry_imports()
    provider = profiles.provider_class(profile)
    if provider is not None and profile.type == provider.type_name != "bubblewrap":
        cls._require_block(profile_name, profile, profile.type)
    labels = {PROFILE_LABEL: profile_name, DEPLOYMENT_LABEL: profiles.deployment(profiles.sandbox_config())}
    try:
        checks.require_known_type(profile)
        ours = (
            provider.for_profile(profiles.block(profile, provider), labels, profile.idle_timeout)
            if provider
            else None
        )
    except SandboxConfigError as error:
        raise SandboxConfigError(f"sandbox profile '{profile_name}': {error}") from error
    built = ours or original(cls, profile_name, profile)
    checks.check(profile, built)
    log = audit_log.of(profiles.sandbox_config())
    if isinstance(built, ContainerProvider):
        built._set_profile(ExecutionManager._policy_from(profile), profiles.rules(profile))
    if isinstance(built, NativeProvider):
        built._audit_log = log
    elif log is not None and profile.environment != "attached":
        audit_log.record_sandboxes(built, profile_name, log)
    return built


def hook() -> None:
    """Wrap the provider factory."""
    wrap(SandboxProviderFactory, "_build", _build)
