"""Refuses a profile whose settings its provider cannot honour."""

import contextlib
from collections.abc import Iterable

import agentkernel
from agentkernel.sandbox import SandboxProvider
from pydantic import BaseModel

from ak_sandbox import _native, spelling
from ak_sandbox.deployment import profiles
from ak_sandbox.errors import SandboxConfigError
from ak_sandbox.host import stock
from ak_sandbox.host.types import ProfileConfig
from ak_sandbox.providers import BY_TYPE

# The keys of ours that the host's own providers would ignore. The worker applies `package_rules` to any provider.
_OUR_KEYS = _native.defaults()["settings"].keys() - {"package_rules"}
# The keys of the host's provider blocks that our providers read, beside their own.
_PROVIDER_KEYS = {
    "local_subprocess": "workdir",
    "docker": "image runtime attach_to",
    "kubernetes": """namespace image attach_to kubeconfig service_account image_pull_secrets labels node_selector
        security_context container_security_context network_policy create_timeout""",
    "e2b": "api_key_env template",
    "daytona": "api_key_env target image snapshot env_vars",
    "ec2_ssm": "region attach_to",
}


def at_load(profile: ProfileConfig) -> None:
    """Check `profile` while the config loads, when importing the operator's class is best avoided."""
    if "." in profile.type and not profile.type.startswith("ak_sandbox."):
        if profile.params.keys().isdisjoint(_native.defaults()["settings"]):
            with contextlib.suppress(SandboxConfigError):
                return profiles.for_core(profile, None, None).check()
        elif profiles.import_class(profile.type) is None:
            return None  # It may be importable by start-up, which checks again.
    provider = profiles.provider_class(profile)
    if provider is not None and not profiles.is_decided_when_built(provider):
        profiles.block(profile, provider)
    return check(profile)


def check(profile: ProfileConfig, built: SandboxProvider | None = None) -> None:
    """Raise `SandboxConfigError` unless the provider of `profile`, which may be `built`, can honour it."""
    _refuse_ignored_keys(profile)
    provider = profiles.provider_class(profile)
    if provider is not None:
        _refuse_later_keys(profile, provider.type_name)
    if built is None and provider is not None and profiles.is_decided_when_built(provider):
        return
    try:
        profiles.native(profile, built).check()
    except SandboxConfigError:
        # An unknown type alone is no error until the profile is used, as in the host.
        require_known_type(profile)
        raise


def require_known_type(profile: ProfileConfig) -> None:
    """Raise `SandboxConfigError` if the type is neither a built-in one nor a dotted path."""
    if "." not in profile.type and profile.type not in BY_TYPE:
        raise SandboxConfigError(unknown_type(profile.type)) from None


def unknown_type(written: str) -> str:
    """What to say of a `type` that names no provider."""
    advice = spelling.suggest(written, list(BY_TYPE), "types")
    return f"unknown sandbox provider type {written!r}; {advice} (for a provider of your own, write its dotted path)"


def _refuse_ignored_keys(profile: ProfileConfig) -> None:
    """A subclass of one of the host's own providers takes any key of ours under `params`, and acts on none."""
    given = profile.params.keys() & _OUR_KEYS
    declared = profiles.import_class(profile.type) if given and "." in profile.type else None
    if declared is None or profiles.provider_class(profile):
        return
    bases = {(base.__module__, base.__name__) for base in declared.__mro__}
    model = getattr(declared, "config_model", object)
    own_keys = {
        key
        for base in getattr(model, "__mro__", ())
        if not base.__module__.startswith(("agentkernel.", "ak_sandbox."))
        for key in vars(base).get("__annotations__", ())
    }
    for name, ours in BY_TYPE.items():
        if (f"agentkernel.sandbox.providers.{name}", ours.__name__) in bases:
            for key in sorted(given - own_keys - stock.block_keys(name)):
                raise SandboxConfigError(
                    f"{declared.__name__} inherits from the host's own {ours.__name__}, which ignores {key}; "
                    f"inherit from ak_sandbox.providers.{ours.__name__}, or declare the key in its config_model if it reads it itself"
                )


def _refuse_later_keys(profile: ProfileConfig, type_name: str) -> None:
    """Raise if the profile sets a key that a later host has added, since our provider would ignore it."""
    known = _native.defaults()
    parts: list[tuple[str, object, Iterable[str]]] = [
        ("policy", profile.policy, known["policy"]),
        ("policy.package_install", profile.policy.package_install, known["package_install"]),
    ]
    if profile.type in _PROVIDER_KEYS:
        block_keys = [*known["settings"], *_PROVIDER_KEYS[type_name].split()]
        parts.append((type_name, getattr(profile, type_name), block_keys))
    for path, block, keys in parts:
        if isinstance(block, BaseModel):
            for key in sorted(block.model_dump(exclude_defaults=True).keys() - set(keys)):
                raise SandboxConfigError(
                    f"agentkernel {agentkernel.__version__} has the key {path}.{key}, which this release of "
                    "ak-sandbox does not know and so cannot enforce; upgrade ak-sandbox, or remove the key"
                )
