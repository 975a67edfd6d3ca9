"""The config keys that ak-sandbox adds, with their types and defaults. The core judges their values."""

from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ak_sandbox import _native, spelling
from ak_sandbox.errors import SandboxConfigError
from ak_sandbox.model import Name, PackageInstallPolicy

MEBIBYTE = 1024 * 1024
DAY = 24 * 3600


def _require_python(runtimes: dict[str, list[str]]) -> dict[str, list[str]]:
    if "python" not in runtimes:
        raise ValueError("the host requires python of every provider; add python: [python, -c]")
    return runtimes


_FromJson = BeforeValidator(spelling.decode_json)
_ByEcosystem = BeforeValidator(spelling.keys(spelling.ecosystem))
Ecosystems = Annotated[list[Name], BeforeValidator(spelling.names(spelling.ecosystem))]
Languages = Annotated[list[Name], BeforeValidator(spelling.names(spelling.language))]
PackageList = Annotated[dict[str, Annotated[list[str], BeforeValidator(spelling.entries)]], _ByEcosystem]
Argv = Annotated[list[str], BeforeValidator(spelling.argv)]
Installers = Annotated[dict[str, Argv], _ByEcosystem]
Runtimes = Annotated[
    dict[str, Argv], BeforeValidator(spelling.keys(spelling.language)), AfterValidator(_require_python)
]
ByteCount = Annotated[int, Field(gt=0, lt=2**63)]


def judge(check: Callable[[str], None], model_json: str) -> None:
    """Run one of the core's checks inside a validator, where a refusal must be a `ValueError`."""
    try:
        check(model_json)
    except SandboxConfigError as error:
        raise ValueError(str(error)) from None


class PackageInstallConfig(PackageInstallPolicy):
    """The `package_install` block."""

    ecosystems: Ecosystems = Field(default_factory=lambda: ["python"], min_length=1)
    allow: PackageList | None = None
    deny: PackageList | None = None
    # As text, so that the core can say of a bare number that it needs a unit.
    min_release_age: Annotated[str | None, BeforeValidator(lambda age: age if age is None else str(age))] = (
        None
    )

    @model_validator(mode="before")
    @classmethod
    def _name_mistakes(cls, block: Any) -> Any:
        if isinstance(block, bool | str | list):
            raise ValueError(
                "write package_install: {} to permit python installs, or leave the key out to deny them"
            )
        if problems := spelling.unknown_keys(block, cls.model_fields):
            raise ValueError(" ".join(problems))
        return block


class RegistryConfig(BaseModel):
    """An entry of `package_registries`, which may also be just its URL."""

    model_config = ConfigDict(extra="forbid")

    url: str = Field(repr=False)  # It may hold a password.
    credentials_env: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_url(cls, entry: Any) -> Any:
        entry = spelling.decode_json(entry)
        return {"url": entry} if isinstance(entry, str) else entry


class PolicyKeys(BaseModel):
    """Added to a profile's `policy`."""

    languages: Languages | None = None
    package_install: Annotated[PackageInstallConfig | None, _FromJson] = None


class ProviderKeys(BaseModel):
    """Taken by every provider block."""

    # An error would otherwise quote the block, with any password in it.
    model_config = ConfigDict(hide_input_in_errors=True)

    max_output_bytes: ByteCount = 8 * MEBIBYTE

    @model_validator(mode="before")
    @classmethod
    def _refuse_keys_of_other_providers(cls, block: Any) -> Any:
        block = spelling.decode_json(block)
        # The widest block has every key. The host would ignore one that is out of place.
        for key in KubernetesKeys.model_fields:
            if isinstance(block, dict) and key in block and key not in cls.model_fields:
                raise ValueError(f"this provider cannot enforce {key}; remove the key")
        return block

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        judge(_native.check_settings, self.model_dump_json())
        return self


class InstallerKeys(ProviderKeys):
    """Taken by providers that move files and install packages."""

    package_installers: Installers = Field(default_factory=lambda: {"python": ["pip", "install"]})
    package_rules: Annotated[dict[str, Name], _ByEcosystem] = Field(default_factory=dict)
    max_file_bytes: ByteCount = 256 * MEBIBYTE


class GatewayKeys(InstallerKeys):
    """Taken by providers whose sandboxes can reach the registry gateway."""

    package_registries: Annotated[dict[str, RegistryConfig], _ByEcosystem] = Field(default_factory=dict)
    package_cache_dir: Name | None = None
    package_cache_bytes: int = Field(default=5120 * MEBIBYTE, ge=0, lt=2**63)
    max_package_bytes: ByteCount = 1024 * MEBIBYTE
    max_install_bytes: ByteCount = 4096 * MEBIBYTE


class LocalKeys(GatewayKeys):
    """Added to `local_subprocess`, which has no installer unless one is declared."""

    package_installers: Installers = Field(default_factory=dict)


class ContainerKeys(GatewayKeys):
    """Added to `docker`, and taken by `kubernetes` too."""

    language_runtimes: Runtimes = Field(default_factory=lambda: {"python": ["python", "-c"]})
    shell: bool = True
    resident_runner: bool = True
    runner_idle_timeout: float = Field(default=60, gt=0, le=DAY)
    runner_max_age: float = Field(default=300, gt=0, le=DAY)


class KubernetesKeys(ContainerKeys):
    """Added to `kubernetes`."""

    automount_service_account_token: bool | None = None
