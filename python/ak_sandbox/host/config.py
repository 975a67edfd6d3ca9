"""Adds our keys to the host's config models."""

from typing import Any, Self

from agentkernel.core import config as host
from pydantic import BaseModel, model_validator

from _ak_sandbox_autoload import ENABLED_WITH_US
from ak_sandbox import _native
from ak_sandbox.config import (
    ContainerKeys,
    InstallerKeys,
    KubernetesKeys,
    LocalKeys,
    PackageInstallConfig,
    PolicyKeys,
    ProviderKeys,
    judge,
)
from ak_sandbox.host import profiles
from ak_sandbox.host.patching import graft, rebuild


class _ProfileChecks(BaseModel):
    @model_validator(mode="after")
    def _check_profile(self) -> Self:
        judge(_native.check_profile, profiles.to_json(self))
        return self


class _EnabledWithUs(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _read_enabled(cls, sandbox: Any) -> Any:
        if isinstance(sandbox, dict) and sandbox.get("enabled") == ENABLED_WITH_US:
            return sandbox | {"enabled": True}
        return sandbox


# From leaf to root.
EXTENSIONS: dict[type[BaseModel], type[BaseModel]] = {
    host._SandboxPolicyConfig: PolicyKeys,
    host._SandboxLocalSubprocessConfig: LocalKeys,
    host._SandboxDockerConfig: ContainerKeys,
    host._SandboxKubernetesConfig: KubernetesKeys,
    host._SandboxE2BConfig: InstallerKeys,
    host._SandboxDaytonaConfig: InstallerKeys,
    host._SandboxEC2SSMConfig: ProviderKeys,
    host._SandboxProfileConfig: _ProfileChecks,
    host._SandboxConfig: _EnabledWithUs,
}


def hook() -> None:
    """Extend the config models."""
    for model, extension in EXTENSIONS.items():
        graft(model, extension)
    # The outermost model decides whether an error quotes its input, which may hold a registry's password.
    for model in (*EXTENSIONS, host.AKConfig):
        model.model_config["hide_input_in_errors"] = True
    rebuild(*EXTENSIONS, host.AKConfig)
    vars(host)["_SandboxPackageInstallConfig"] = PackageInstallConfig
