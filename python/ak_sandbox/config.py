"""The config keys that ak-sandbox adds, with their types and defaults. The core judges their values."""

import json
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, model_validator

from ak_sandbox import _native
from ak_sandbox.errors import SandboxConfigError
from ak_sandbox.model import Name, PackageInstallPolicy

MEBIBYTE = 1024 * 1024
DAY = 24 * 3600


def _decode_json(value: Any) -> Any:
    """Older pydantic-settings leaves lists and maps in `AK_*` variables as text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        return json.loads(value)
    return value


def _require_python(runtimes: dict[str, list[str]]) -> dict[str, list[str]]:
    if "python" not in runtimes:
        raise ValueError("the host requires python of every provider; add python: [python, -c]")
    return runtimes


_FromJson = BeforeValidator(_decode_json)
Names = Annotated[list[Name], _FromJson]
Prefixes = Annotated[dict[str, Annotated[list[str], _FromJson]], _FromJson]
ByteCount = Annotated[int, Field(gt=0, lt=2**63)]


def judge(check: Callable[[str], None], model_json: str) -> None:
    """Run one of the core's checks inside a validator, where a refusal must be a `ValueError`."""
    try:
        check(model_json)
    except SandboxConfigError as error:
        raise ValueError(str(error)) from None


class PackageInstallConfig(PackageInstallPolicy):
    """The `package_install` block."""

    ecosystems: Names = Field(default_factory=lambda: ["python"], min_length=1)


class PolicyKeys(BaseModel):
    """Added to a profile's `policy`."""

    languages: Names | None = None
    package_install: Annotated[PackageInstallConfig | None, _FromJson] = None


class ProviderKeys(BaseModel):
    """Taken by every provider block."""

    # A block that cannot enforce one of these refuses it, where the host would ignore it.
    RESTRICTED: ClassVar[tuple[str, ...]] = (
        "package_installers",
        "package_rules",
        "package_registries",
        "language_runtimes",
        "shell",
    )

    max_output_bytes: ByteCount = 8 * MEBIBYTE

    @model_validator(mode="before")
    @classmethod
    def _refuse_keys_of_other_providers(cls, block: Any) -> Any:
        block = _decode_json(block)
        for key in cls.RESTRICTED:
            if isinstance(block, dict) and key in block and key not in cls.model_fields:
                raise ValueError(f"this provider cannot enforce {key}; remove the key")
        return block

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        judge(_native.check_settings, self.model_dump_json())
        return self


class InstallerKeys(ProviderKeys):
    """Taken by providers that move files and install packages."""

    package_installers: Prefixes = Field(default_factory=lambda: {"python": ["pip", "install"]})
    package_rules: Annotated[dict[str, Name], _FromJson] = Field(default_factory=dict)
    max_file_bytes: ByteCount = 256 * MEBIBYTE


class LocalKeys(InstallerKeys):
    """Added to `local_subprocess`, which has no installer unless one is declared."""

    package_installers: Prefixes = Field(default_factory=dict)


class ContainerKeys(InstallerKeys):
    """Added to `docker`, and taken by `kubernetes` too."""

    language_runtimes: Annotated[Prefixes, AfterValidator(_require_python)] = Field(
        default_factory=lambda: {"python": ["python", "-c"]}
    )
    shell: bool = True
    resident_runner: bool = True
    runner_idle_timeout: float = Field(default=60, gt=0, le=DAY)
    runner_max_age: float = Field(default=300, gt=0, le=DAY)


class KubernetesKeys(ContainerKeys):
    """Added to `kubernetes`."""

    automount_service_account_token: bool | None = None
