"""Our keys of a profile and of the `sandbox` block, with the checks that run as each loads."""

from typing import Self, cast

from pydantic import model_validator

from ak_sandbox._calls import as_value_error
from ak_sandbox.config import (
    AdvisoryConfig,
    ProfileKeys,
    SandboxKeys,
)
from ak_sandbox.deployment import checks, loading
from ak_sandbox.host.provider_config import BubblewrapBlock
from ak_sandbox.host.types import ProfileConfig, SandboxConfig
from ak_sandbox.rules import provider_key


class CheckedProfile(ProfileKeys):
    """Added to a profile."""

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


class CheckedSandbox(SandboxKeys):
    """Added to `sandbox`."""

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
        config = cast(SandboxConfig, self)
        loading.check_params(config)
        default = config.profiles.get(config.default_profile)
        if self.attachments and default is not None and default.scope != "per_session":
            raise ValueError(
                f"attachments puts a conversation's files in its own sandbox, so the default profile cannot have scope: {default.scope}; "
                "use per_session, or remove the key"
            )
        return self
