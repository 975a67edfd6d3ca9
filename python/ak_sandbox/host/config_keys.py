"""Adds our keys to the host's config models."""

from agentkernel.core import config as host
from pydantic import BaseModel

from ak_sandbox.config import (
    PackageInstallConfig,
    PolicyKeys,
    ProviderPackageConfig,
)
from ak_sandbox.deployment import loading
from ak_sandbox.deployment.keys import CheckedProfile, CheckedSandbox
from ak_sandbox.host.patching import add_fields, assign, rebuild, wrap
from ak_sandbox.providers import BY_TYPE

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
    host._SandboxProfileConfig: CheckedProfile,
    host._SandboxConfig: CheckedSandbox,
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
