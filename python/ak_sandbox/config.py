"""The config keys that ak-sandbox adds, as pydantic models. Their defaults and checks are the core's."""

import os
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    model_validator,
)

from ak_sandbox import _native, spelling
from ak_sandbox._calls import as_value_error
from ak_sandbox.model import AdvisoryPolicy, Name, PackageInstallPolicy

_DEFAULTS = _native.defaults()
_INSTALL, _SETTINGS, _REGISTRY = _DEFAULTS["package_install"], _DEFAULTS["settings"], _DEFAULTS["registry"]
_SOURCE = _DEFAULTS["package_advisories"]

_FromJson = BeforeValidator(spelling.decode_json)
_ByEcosystem = BeforeValidator(spelling.keys(spelling.ecosystem))
Ecosystems = Annotated[list[Name], BeforeValidator(spelling.names(spelling.ecosystem))]
Languages = Annotated[list[Name], BeforeValidator(spelling.names(spelling.language))]
Entries = Annotated[list[str], BeforeValidator(spelling.entries)]
PackageList = Annotated[dict[str, Entries], _ByEcosystem]
Argv = Annotated[list[str], BeforeValidator(spelling.argv)]
Installers = Annotated[dict[str, Argv], _ByEcosystem]
Runtimes = Annotated[dict[str, Argv], BeforeValidator(spelling.keys(spelling.language))]
_AsText = BeforeValidator(lambda value: value if value is None else str(value))
_Variables = Annotated[dict[str, Annotated[str, BeforeValidator(spelling.variable)]], _FromJson]
_Path = Annotated[Name, AfterValidator(os.path.expanduser)]
_Words = Annotated[list[Name], BeforeValidator(spelling.names(lambda name: name))]
_Severity = Annotated[str, AfterValidator(str.lower)]


class AdvisoryConfig(AdvisoryPolicy):
    """The `advisories` block, which may also be just its `block`, or `true` for the defaults."""

    block: _Severity = _DEFAULTS["advisories"]["block"]
    unrated: _Severity = _DEFAULTS["advisories"]["unrated"]
    ignore: Annotated[list[str], BeforeValidator(spelling.names(lambda name: name))] = _DEFAULTS[
        "advisories"
    ]["ignore"]

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, block: object) -> object:
        if block is False:
            raise ValueError("to check no advisories, leave out this key and package_advisories")
        block = spelling.known_keys(block, cls.model_fields)
        return {} if block in (True, "true") else {"block": block} if isinstance(block, str) else block


class PackageInstallConfig(PackageInstallPolicy):
    """The `package_install` block."""

    ecosystems: Ecosystems = _INSTALL["ecosystems"]
    allow: PackageList | None = _INSTALL["allow"]
    deny: PackageList | None = _INSTALL["deny"]
    build_from_source: Annotated[bool | list[str] | PackageList | None, BeforeValidator(spelling.choice)] = (
        _INSTALL["build_from_source"]
    )
    allow_scripts: PackageList | None = _INSTALL["allow_scripts"]
    # As text, so that the core can say of a bare number that it needs a unit.
    min_release_age: Annotated[str | None, _AsText] = _INSTALL["min_release_age"]
    min_project_age: Annotated[str | None, _AsText] = _INSTALL["min_project_age"]
    min_release_age_exempt: PackageList | None = _INSTALL["min_release_age_exempt"]
    advisories: AdvisoryConfig | None = _INSTALL["advisories"]
    report_only: _Words | None = _INSTALL["report_only"]

    @model_validator(mode="before")
    @classmethod
    def _name_mistakes(cls, block: object) -> object:
        if isinstance(block, bool | str | list):
            raise ValueError(
                "write package_install: {} to permit python installs, or leave the key out to deny them"
            )
        return spelling.known_keys(block, cls.model_fields)


class RegistryConfig(BaseModel):
    """An entry of `package_registries`, which may also be just its URL."""

    model_config = ConfigDict(extra="forbid")

    # None of these is shown, since each may hold a password.
    url: str = Field(repr=False)
    credentials_env: Name | None = Field(default=_REGISTRY["credentials_env"], repr=False)
    credentials_command: Argv | None = Field(default=_REGISTRY["credentials_command"], repr=False)
    dates_from: str | None = Field(default=_REGISTRY["dates_from"], repr=False)
    packages: Entries | None = _REGISTRY["packages"]
    mirror_of: Entries | None = Field(default=_REGISTRY["mirror_of"], repr=False)
    require_hashes: bool = _REGISTRY["require_hashes"]

    @model_validator(mode="before")
    @classmethod
    def _from_url(cls, entry: object) -> object:
        entry = spelling.known_keys(entry, cls.model_fields)
        return {"url": entry} if isinstance(entry, str) else entry


Registries = Annotated[
    Annotated[RegistryConfig, Tag("entry")] | Annotated[list[RegistryConfig], Tag("list")],
    Discriminator(lambda value: "list" if isinstance(value, list) else "entry"),
    _FromJson,
]


class AdvisorySourceConfig(BaseModel):
    """`package_advisories`, which may also be just its URL or its path."""

    model_config = ConfigDict(extra="forbid")

    url: Name | None = Field(default=_SOURCE["url"], repr=False)
    credentials_env: Name | None = Field(default=_SOURCE["credentials_env"], repr=False)
    path: _Path | None = _SOURCE["path"]
    max_age: Annotated[str | None, _AsText] = _SOURCE["max_age"]

    @model_validator(mode="before")
    @classmethod
    def _from_place(cls, source: object) -> object:
        source = spelling.known_keys(source, cls.model_fields)
        return {"url" if "://" in source else "path": source} if isinstance(source, str) else source


class SecretConfig(BaseModel):
    """An entry of `secrets`."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    # None of the three is shown, since each may hold the value by mistake.
    from_env: Name | None = Field(default=None, repr=False)
    from_secret: Name | None = Field(default=None, repr=False)
    from_command: Argv | None = Field(default=None, repr=False)
    hosts: _Words = []
    methods: _Words | None = None
    paths: Entries | None = None

    @model_validator(mode="before")
    @classmethod
    def _name_mistakes(cls, entry: object) -> object:
        if not isinstance(entry := spelling.known_keys(entry, cls.model_fields), dict | cls):
            raise ValueError(
                "a secret's value is not written here; write {from_env: NAME, hosts: [api.example.com]}"
            )
        return entry


class AccessConfig(BaseModel):
    """A profile's `access`."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    agents: Entries = []
    groups: Entries = []
    users: Entries = []

    @model_validator(mode="before")
    @classmethod
    def _name_mistakes(cls, block: object) -> object:
        return spelling.known_keys(block, cls.model_fields)


class PolicyKeys(BaseModel):
    """Added to a profile's `policy`."""

    languages: Languages | None = _DEFAULTS["policy"]["languages"]
    package_install: Annotated[PackageInstallConfig | None, _FromJson] = _DEFAULTS["policy"][
        "package_install"
    ]


class ProviderKeys(BaseModel):
    """Taken by every provider block."""

    # An error would otherwise quote the block, with any password in it.
    model_config = ConfigDict(hide_input_in_errors=True)

    # Keys that the host's own block for this provider already has.
    _host_keys: ClassVar[tuple[str, ...]] = ()

    max_output_bytes: int = _SETTINGS["max_output_bytes"]

    @model_validator(mode="before")
    @classmethod
    def _refuse_keys_of_other_providers(cls, block: object) -> object:
        block = spelling.decode_json(block)
        # The host would ignore a key that is out of place.
        for key in _SETTINGS:
            if isinstance(block, dict) and key in block and key not in (*cls.model_fields, *cls._host_keys):
                raise ValueError(f"this provider cannot enforce {key}; remove the key")
        return block

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        with as_value_error():
            _native.check_settings(self)
        return self


class ProviderPackageConfig(BaseModel):
    """A provider's installers and rules. Derive your own provider's block from it to take them too."""

    # So that it can become a base of the host's own blocks.
    __slots__ = ()

    package_installers: Installers = _SETTINGS["package_installers"]
    package_rules: Annotated[dict[str, Name], _ByEcosystem] = _SETTINGS["package_rules"]

    @model_validator(mode="after")
    def _check_installers(self) -> Self:
        # A block that has registries is checked as a whole, since one of those may bring its own installer.
        if isinstance(self, GatewayKeys):
            return self
        keys = {key: getattr(self, key) for key in ProviderPackageConfig.model_fields}
        with as_value_error():
            _native.check_settings(ProviderPackageConfig.model_construct(**keys))
        return self


class InstallerKeys(ProviderKeys, ProviderPackageConfig):
    """Taken by providers that move files and install packages."""

    max_file_bytes: int = _SETTINGS["max_file_bytes"]


class GatewayKeys(InstallerKeys):
    """Taken by providers whose sandboxes can reach the registry gateway, and keep jobs."""

    package_registries: Annotated[dict[str, Registries], _ByEcosystem] = _SETTINGS["package_registries"]
    package_advisories: AdvisorySourceConfig | None = _SETTINGS["package_advisories"]
    package_cache_dir: Name | None = _SETTINGS["package_cache_dir"]
    package_cache_bytes: int = _SETTINGS["package_cache_bytes"]
    max_package_bytes: int = _SETTINGS["max_package_bytes"]
    max_install_bytes: int = _SETTINGS["max_install_bytes"]
    max_jobs: int = _SETTINGS["max_jobs"]
    job_timeout: float = _SETTINGS["job_timeout"]


class LocalKeys(GatewayKeys):
    """Added to `local_subprocess`, which has no installer unless one is declared."""

    package_installers: Installers = _native.defaults("local_subprocess")["settings"]["package_installers"]
    inherit_env: _Words = _SETTINGS["inherit_env"]


class RunnerKeys(GatewayKeys):
    """Taken by providers whose calls go through the resident runner."""

    language_runtimes: Runtimes = _SETTINGS["language_runtimes"]
    runner_idle_timeout: float = _SETTINGS["runner_idle_timeout"]
    runner_max_age: float = _SETTINGS["runner_max_age"]
    shell: Annotated[bool | list[str], BeforeValidator(spelling.flag_or_argv)] = _SETTINGS["shell"]
    stateful: bool = _SETTINGS["stateful"]
    package_store: bool = _SETTINGS["package_store"]
    preinstall: Annotated[PackageList, _FromJson] = _SETTINGS["preinstall"]
    warm_pool: int = _SETTINGS["warm_pool"]
    secrets: Annotated[dict[str, SecretConfig], BeforeValidator(spelling.secret_names)] = _SETTINGS["secrets"]


class BubblewrapKeys(RunnerKeys):
    """Taken by `bubblewrap`."""

    env: _Variables = Field(default=_SETTINGS["env"], repr=False)
    pids_limit: int | None = _SETTINGS["pids_limit"]
    hardened: bool = True
    network: Literal["host"] | None = _SETTINGS["network"]

    @model_validator(mode="after")
    def _is_hardened(self) -> Self:
        if not self.hardened:
            raise ValueError("bubblewrap is always hardened; remove hardened: false")
        if self.shell is False:
            raise ValueError("bubblewrap has this machine's shell; remove shell: false")
        return self


class BubblewrapPaths(BaseModel):
    """The keys that only `bubblewrap` has."""

    workdir: _Path | None = None
    read_only_paths: Annotated[list[_Path], BeforeValidator(spelling.entries)] = []


class ContainerKeys(RunnerKeys):
    """Taken by `docker` and `kubernetes`."""

    resident_runner: bool = _SETTINGS["resident_runner"]
    hardened: bool = _SETTINGS["hardened"]
    user: Annotated[str | None, _AsText] = _SETTINGS["user"]
    workspace_mb: int | None = _SETTINGS["workspace_mb"]


class DockerKeys(ContainerKeys):
    """Added to `docker`."""

    env: _Variables = Field(default=_SETTINGS["env"], repr=False)
    pids_limit: int | None = _SETTINGS["pids_limit"]
    network: Name | None = _SETTINGS["network"]


class KubernetesKeys(ContainerKeys):
    """Added to `kubernetes`."""

    _host_keys = ("env",)

    automount_service_account_token: bool | None = _SETTINGS["automount_service_account_token"]
    network: Literal["cluster"] | None = _SETTINGS["network"]
    runtime_class: Name | None = _SETTINGS["runtime_class"]
    # The host's key, whose default there is false. Here only a false that is written turns the policies off.
    network_policy: bool | None = None


def _absolute(path: str) -> str:
    """So that it stays where it is if the application changes its directory."""
    return os.path.abspath(os.path.expanduser(path))


class ProfileKeys(BaseModel):
    """Added to a profile."""

    retain: Annotated[str | None, _AsText] = None
    access: AccessConfig | None = _DEFAULTS["callers"]["access"]
    max_sandboxes: int = _DEFAULTS["callers"]["max_sandboxes"]


class SandboxKeys(BaseModel):
    """Added to `sandbox`."""

    deployment: Name | None = None
    audit_log: (
        Annotated[Name, AfterValidator(lambda log: log if log == "stderr" else _absolute(log))] | None
    ) = None
    state_dir: Annotated[Name, AfterValidator(_absolute)] | None = None
    attachments: bool = False
    # Whether it was written for the stock host alone, so that a stale key is only a warning.
    is_stock: bool = Field(default=False, exclude=True, repr=False)
    stale_keys: tuple[Any, ...] = Field(default=(), exclude=True, repr=False)
