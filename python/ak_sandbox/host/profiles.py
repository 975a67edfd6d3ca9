"""Reads the host's profile models."""

import hashlib
import json
import os
import socket
from pathlib import Path
from typing import Any

from agentkernel.core.config import AKConfig
from agentkernel.sandbox import SandboxCapabilities
from pydantic import BaseModel

from ak_sandbox.errors import SandboxConfigError
from ak_sandbox.providers import BY_TYPE
from ak_sandbox.providers.base import NativeProvider

BY_DOTTED_PATH = {
    f"{module}.{provider.__name__}": provider
    for provider in BY_TYPE.values()
    for module in ("ak_sandbox.providers", provider.__module__)
}


def sandbox_config() -> Any:
    """The loaded `sandbox` block."""
    return AKConfig.get().sandbox


def config_path() -> Path:
    """The file that the host reads its config from."""
    return Path(os.environ.get(AKConfig.yaml_file_env_var, AKConfig.yaml_file_default))


def deployment(config: Any) -> str:
    """What sandboxes are labelled with. Unless it is set, no other machine or config file shares it."""
    origin = repr((socket.gethostname(), str(config_path().resolve())))
    return getattr(config, "deployment", None) or f"auto-{hashlib.sha256(origin.encode()).hexdigest()[:12]}"


def named(config: Any, name: str) -> Any:
    """The profile called `name`."""
    if name not in config.profiles:
        raise SandboxConfigError(
            f"unknown sandbox profile {name!r}; configured profiles: {sorted(config.profiles)}"
        )
    return config.profiles[name]


def permits_installs(config: Any) -> bool:
    """Whether any profile does."""
    return any(profile.policy.package_install is not None for profile in config.profiles.values())


def provider_class(profile: Any) -> type[NativeProvider] | None:
    """The profile's provider, if it is one of ours."""
    return BY_TYPE.get(profile.type) or BY_DOTTED_PATH.get(profile.type)


def block(profile: Any) -> BaseModel | None:
    """The config block of a profile that one of our providers serves."""
    provider = provider_class(profile)
    if provider is None:
        return None
    if profile.type in BY_TYPE:
        return getattr(profile, profile.type) or provider.config_model()
    return provider.config_model.model_validate(profile.params)


def capabilities(profile: Any) -> SandboxCapabilities | None:
    """What the profile's provider will declare, if that is known without building it."""
    provider = provider_class(profile)
    return provider.capabilities_for(block(profile)) if provider else None


def to_json(profile: Any) -> str:
    """The profile as the core reads it."""
    provider, settings = provider_class(profile), block(profile)
    foreign = {"package_rules": profile.params.get("package_rules") or {}}
    return json.dumps(
        {
            "provider": provider.type_name if provider else profile.type,
            "scope": profile.scope,
            "environment": profile.environment,
            "policy": json.loads(profile.policy.model_dump_json()),
            "settings": json.loads(settings.model_dump_json()) if settings else foreign,
        }
    )
