"""The fields that ak-sandbox adds to the host's policy, result and capability models."""

from typing import TYPE_CHECKING, Annotated, Any, Self, cast

from agentkernel.sandbox import SandboxCapabilities, SandboxSession
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    StringConstraints,
    model_serializer,
    model_validator,
)

from ak_sandbox import _native
from ak_sandbox._calls import as_value_error
from ak_sandbox.host import stock

Name = Annotated[str, StringConstraints(min_length=1)]

_DEFAULTS = _native.defaults()
_INSTALL = _DEFAULTS["package_install"]

if TYPE_CHECKING:
    _InstallPolicyBase = BaseModel
else:
    _InstallPolicyBase = stock.own_class("model", "PackageInstallPolicy") or BaseModel


class AdvisoryPolicy(BaseModel):
    """Which advisories hide a release."""

    model_config = ConfigDict(extra="forbid")

    block: str = _DEFAULTS["advisories"]["block"]
    unrated: str = _DEFAULTS["advisories"]["unrated"]
    ignore: list[str] = _DEFAULTS["advisories"]["ignore"]


class PackageInstallPolicy(_InstallPolicyBase):
    """What a profile lets an agent install."""

    # A key that is not known cannot be enforced, so it is refused.
    model_config = ConfigDict(extra="forbid")

    ecosystems: list[Name] = _INSTALL["ecosystems"]
    timeout: float | None = Field(default=_INSTALL["timeout"], allow_inf_nan=False)
    allow: dict[str, list[str]] | None = _INSTALL["allow"]
    deny: dict[str, list[str]] | None = _INSTALL["deny"]
    min_release_age: str | None = _INSTALL["min_release_age"]
    min_project_age: str | None = _INSTALL["min_project_age"]
    min_release_age_exempt: dict[str, list[str]] | None = _INSTALL["min_release_age_exempt"]
    advisories: AdvisoryPolicy | None = _INSTALL["advisories"]
    approver: Name | None = _INSTALL["approver"]
    approver_timeout: float | None = Field(default=_INSTALL["approver_timeout"], allow_inf_nan=False)
    install_scripts: bool | None = _INSTALL["install_scripts"]
    build_from_source: bool | list[str] | dict[str, list[str]] | None = _INSTALL["build_from_source"]
    allow_scripts: dict[str, list[str]] | None = _INSTALL["allow_scripts"]
    commands: bool | None = _INSTALL["commands"]
    report_only: list[str] | None = _INSTALL["report_only"]

    @model_validator(mode="before")
    @classmethod
    def _from_the_hosts_model(cls, policy: object) -> object:
        is_the_hosts = isinstance(policy, BaseModel) and not isinstance(policy, cls)
        return cast(BaseModel, policy).model_dump(exclude_defaults=True) if is_the_hosts else policy

    @model_validator(mode="after")
    def _check_limits(self) -> Self:
        # The rules are checked when they are used, so that a queue worker can decode any request.
        with as_value_error():
            _native.check_install_policy(
                PackageInstallPolicy.model_construct(ecosystems=self.ecosystems, timeout=self.timeout)
            )
        return self


class InstalledPackage(BaseModel):
    """One line of the gateway's receipt.

    `hash` is of the file that was served, or if it was `built`, of its source archive, as `algorithm:hex`.
    """

    name: str
    version: str
    hash: str
    built: bool = False

    @model_serializer(mode="wrap")
    def _leave_out_not_built(self, serialize: SerializerFunctionWrapHandler) -> dict[str, object]:
        return {key: value for key, value in serialize(self).items() if key != "built" or value}


class ApprovalNeeded(BaseModel):
    """What the approver must be asked before a project is installed. If it `is_partial`, more may follow."""

    ecosystem: str
    packages: list[str]
    is_partial: bool = False


class ResultFields(BaseModel):
    """Added to `SandboxResult`."""

    installed: list[InstalledPackage] | None = None
    # The names that an install asked for, which its reply lists first.
    requested: list[str] | None = None
    needs_approval: ApprovalNeeded | None = None
    # The workspace's paths of the figures that code showed.
    files: list[str] | None = None
    # Those of the sandbox session's `changes` that its notice has.
    changes: list[str] | None = Field(default=None, exclude=True, repr=False)


class TaskFields(BaseModel):
    """Added to `SandboxTask`."""

    changes: list[str] | None = Field(default=None, exclude=True, repr=False)


class SessionFields(BaseModel):
    """Added to `SandboxSession`. `changes` brings back what a worker found lost, however the call ends."""

    changes: list[str] | None = None
    # Until when a job may be running in its sandbox, in seconds since 1970.
    jobs_until: float | None = None


def expect_jobs(session: SandboxSession, until: float | None) -> None:
    """Note that a job may be running in the session's sandbox `until` then."""
    if until and until > (vars(session).get("jobs_until") or 0):
        cast(SessionFields, session).jobs_until = until


def idle_from(session: SandboxSession) -> float:
    """When its idle time begins. No call says that a job is at work, so the last moment at which one may be counts as a use."""
    return max(session.last_used_at, float(vars(session).get("jobs_until") or 0))


class CompletionFields(BaseModel):
    """Added to `ExecutionCompletion`. `error_args` rebuilds an error that has more than a message."""

    error_args: list[str] | None = None


class PolicyFields(BaseModel):
    """Added to `SandboxPolicy`."""

    languages: list[str] | None = _DEFAULTS["policy"]["languages"]
    package_install: PackageInstallPolicy | None = _DEFAULTS["policy"]["package_install"]
    provider_keys: list[str] | None = _DEFAULTS["policy"]["provider_keys"]
    install_project: bool | None = _DEFAULTS["policy"]["install_project"]


class CapabilityFields(BaseModel):
    """Added to `SandboxCapabilities`."""

    package_ecosystems: list[str] = Field(default_factory=list)

    @model_validator(mode="after")
    def _package_install_follows_ecosystems(self) -> Self:
        installs = cast(SandboxCapabilities, self).package_install
        if self.package_ecosystems and not installs and "package_install" in self.model_fields_set:
            raise ValueError("package_install=False contradicts package_ecosystems; leave one of them out")
        if installs and not self.package_ecosystems:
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
