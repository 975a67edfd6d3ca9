"""Makes the built-in provider types ours."""

from collections.abc import Callable

from agentkernel.sandbox import SandboxProvider
from agentkernel.sandbox.factory import SandboxProviderFactory

from ak_sandbox.deployment import audit, checks, profiles
from ak_sandbox.errors import SandboxConfigError
from ak_sandbox.host import stock
from ak_sandbox.host.patching import wrap
from ak_sandbox.host.types import ProfileConfig
from ak_sandbox.providers.base import DEPLOYMENT_LABEL, PROFILE_LABEL, NativeProvider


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
    retain = profiles.retain_seconds(profile)
    try:
        checks.require_known_type(profile)
        ours = (
            provider.for_profile(profiles.block(profile, provider), labels, profile.idle_timeout, retain)
            if provider
            else None
        )
    except SandboxConfigError as error:
        raise SandboxConfigError(f"sandbox profile '{profile_name}': {error}") from error
    built = ours or original(cls, profile_name, profile)
    checks.check(profile, built)
    if isinstance(built, NativeProvider):
        built._audit_log = audit.log()
        state_dir = profiles.sandbox_config().state_dir
        built._set_profile(
            stock.policy_of(profile), profiles.rules(profile), labels[DEPLOYMENT_LABEL], state_dir
        )
    elif audit.log() is not None and profile.environment != "attached":
        audit.record_sandboxes(built, profile_name)
    return built


def hook() -> None:
    """Wrap the provider factory."""
    wrap(SandboxProviderFactory, "_build", _build)
