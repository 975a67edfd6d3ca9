"""Adds our keys to the host's config models."""

from typing import Self, cast

from agentkernel.core import config as host
from pydantic import BaseModel, model_validator

from ak_sandbox._calls import as_value_error
from ak_sandbox.config import (
    AdvisoryConfig,
    PackageInstallConfig,
    PolicyKeys,
    ProviderPackageConfig,
    SandboxKeys,
)
from ak_sandbox.deployment import checks, loading
from ak_sandbox.host.patching import add_fields, assign, rebuild, wrap
from ak_sandbox.host.provider_config import BubblewrapBlock
from ak_sandbox.host.types import ProfileConfig, SandboxConfig
from ak_sandbox.providers import BY_TYPE
from ak_sandbox.rules import provider_key


class _ProfileKeys(BaseModel):
    bubblewrap: BubblewrapBlock | None = None

    @model_validator(mode="after")
    def _check_profile(self) -> Self:
        profile = cast(ProfileConfig, self)
        install = profile.policy.package_install
        # A source of advisories is named only to be used.
        if install and install.advisories is None and provider_key(profile, "package_advisories"):
            install.advisories = AdvisoryConfig()
        with as_value_error():
            checks.at_load(profile)
        return self


class _SandboxKeys(SandboxKeys):
    bubblewrap: BubblewrapBlock | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_as_written(cls, sandbox: object) -> object:
        if not isinstance(sandbox, dict):
            return sandbox
        derived = loading.read_as_written(sandbox)
        # The host's short form, with `type` and no profiles, passes on only the blocks that it knows.
        if sandbox.get("type") == "bubblewrap" and not sandbox.get("profiles"):
            keys = {
                key: sandbox[key]
                for key in ("type", "scope", "environment", "bubblewrap")
                if sandbox.get(key)
            }
            derived |= {"profiles": {sandbox.get("default_profile", "default"): keys}}
        return sandbox | derived

    @model_validator(mode="after")
    def _check_params(self) -> Self:
        loading.check_params(cast(SandboxConfig, self))
        return self


# The block of a type that the host has too has two bases: our keys, and the host's model.
_BLOCKS = {
    provider.config_model.__bases__[1]: provider.config_model.__bases__[0]
    for provider in BY_TYPE.values()
    if provider.type_name in host._SandboxProfileConfig.model_fields
}

# From leaf to root.
EXTENSIONS: dict[type[BaseModel], type[BaseModel]] = {
    host._SandboxPolicyConfig: PolicyKeys,
    **_BLOCKS,
    host._SandboxProfileConfig: _ProfileKeys,
    host._SandboxConfig: _SandboxKeys,
}


def hook() -> None:
    """Extend the config models."""
    base = getattr(host, "_SandboxProviderPackageConfig", ProviderPackageConfig)
    for model, extension in EXTENSIONS.items():
        add_fields(model, extension)
        if issubclass(extension, ProviderPackageConfig) and model.__bases__ == (BaseModel,):
            model.__bases__ = (ProviderPackageConfig,)
    # The outermost model decides whether an error quotes its input, which may hold a registry's password.
    changed: list[type[BaseModel]] = [*EXTENSIONS, host.AKConfig]
    for model in changed:
        model.model_config["hide_input_in_errors"] = True
    rebuild(*changed)
    wrap(host.AKConfig, "__init__", loading.load)
    assign(host, _SandboxPackageInstallConfig=PackageInstallConfig, _SandboxProviderPackageConfig=base)
