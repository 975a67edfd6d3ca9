"""Adds our keys to the host's config models."""

from typing import Any, Self

from agentkernel.core import config as host
from pydantic import BaseModel, Field, model_validator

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
from ak_sandbox.host.typos import Typo, find
from ak_sandbox.model import Name


class _ProfileChecks(BaseModel):
    @model_validator(mode="after")
    def _check_profile(self) -> Self:
        judge(_native.check_profile, profiles.to_json(self))
        return self


class _SandboxKeys(BaseModel):
    deployment: Name | None = None
    typos: tuple[Typo, ...] = Field(default=(), exclude=True, repr=False)

    @model_validator(mode="before")
    @classmethod
    def _read_as_written(cls, sandbox: Any) -> Any:
        if not isinstance(sandbox, dict):
            return sandbox
        enabled = {"enabled": True} if sandbox.get("enabled") == ENABLED_WITH_US else {}
        return sandbox | enabled | {"typos": tuple(find(sandbox))}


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
    host._SandboxConfig: _SandboxKeys,
}


def hook() -> None:
    """Extend the config models."""
    for model, extension in EXTENSIONS.items():
        graft(model, extension)
    # The outermost model decides whether an error quotes its input, which may hold a registry's password.
    changed: list[type[BaseModel]] = [*EXTENSIONS, host.AKConfig]
    for model in changed:
        model.model_config["hide_input_in_errors"] = True
    rebuild(*changed)
    vars(host)["_SandboxPackageInstallConfig"] = PackageInstallConfig
