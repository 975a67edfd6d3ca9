"""The fields that ak-sandbox adds to the host's policy, result and capability models."""

from typing import Annotated, Any

from agentkernel.sandbox import SandboxCapabilities
from pydantic import BaseModel, ConfigDict, Field, StringConstraints, model_validator

Name = Annotated[str, StringConstraints(min_length=1)]


class PackageInstallPolicy(BaseModel):
    """What a profile lets an agent install."""

    # A key that is not known cannot be enforced, so it is refused.
    model_config = ConfigDict(extra="forbid")

    ecosystems: list[Name] = Field(default_factory=lambda: ["python"], min_length=1)
    timeout: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    # Each is None until it is set, because a worker of an earlier release refuses one that is.
    allow: dict[str, list[str]] | None = None
    deny: dict[str, list[str]] | None = None
    min_release_age: str | None = None
    install_scripts: bool | None = None


class InstalledPackage(BaseModel):
    """One line of the gateway's receipt. `hash` is of the file that was served, as `algorithm:hex`."""

    name: str
    version: str
    hash: str


class ResultFields(BaseModel):
    """Added to `SandboxResult`."""

    installed: list[InstalledPackage] | None = None


class PolicyFields(BaseModel):
    """Added to `SandboxPolicy`."""

    languages: list[str] | None = None
    package_install: PackageInstallPolicy | None = None


class CapabilityFields(BaseModel):
    """Added to `SandboxCapabilities`."""

    package_ecosystems: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _package_install_follows_ecosystems(self: Any) -> Any:
        if (
            self.package_ecosystems
            and not self.package_install
            and "package_install" in self.model_fields_set
        ):
            raise ValueError("package_install=False contradicts package_ecosystems; leave one of them out")
        if self.package_install and not self.package_ecosystems:
            self.package_ecosystems = ["python"]
        vars(self)["package_install"] = bool(self.package_ecosystems)
        return self


def derive(capabilities: SandboxCapabilities, **update: Any) -> SandboxCapabilities:
    """Return a validated copy of `capabilities` with the fields in `update` changed."""
    if unknown := update.keys() - {*type(capabilities).model_fields, *CapabilityFields.model_fields}:
        raise ValueError(f"SandboxCapabilities has no field {sorted(unknown)}")
    fields = capabilities.model_dump()
    if "package_ecosystems" in update:
        fields["package_install"] = bool(update["package_ecosystems"])
    elif not update.get("package_install", fields["package_install"]):
        fields["package_ecosystems"] = []
    return type(capabilities).model_validate(fields | update)


def declared_ecosystems(capabilities: SandboxCapabilities) -> list[str]:
    """The ecosystems that a provider serves, also if it made its capabilities by `model_copy`."""
    if not capabilities.package_install:
        return []
    return getattr(capabilities, "package_ecosystems", None) or ["python"]
