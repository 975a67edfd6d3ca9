"""Reads the host's profile models."""

import hashlib
import pkgutil
import socket
import sys
from collections.abc import Mapping
from typing import cast

from agentkernel.core.config import AKConfig
from agentkernel.sandbox import SandboxCapabilities, SandboxProvider, SandboxSession
from agentkernel.sandbox.factory import SandboxProviderFactory
from pydantic import BaseModel, ValidationError

from ak_sandbox import _native
from ak_sandbox.config import ProfileKeys
from ak_sandbox.errors import SandboxConfigError
from ak_sandbox.host.provider_config import config_path
from ak_sandbox.host.types import ProfileConfig, SandboxConfig
from ak_sandbox.providers import BY_TYPE
from ak_sandbox.providers.base import NativeProvider
from ak_sandbox.rules import provider_key

# An agent that only queues requests may lack a provider's module, and must not look for it on each.
_not_importable: set[str] = set()


def sandbox_config() -> SandboxConfig:
    """The loaded `sandbox` block."""
    return cast(SandboxConfig, AKConfig.get().sandbox)


def deployment(config: SandboxConfig) -> str:
    """What sandboxes are labelled with. Unless it is set, no other machine or config file shares it."""
    origin = repr((socket.gethostname(), str(config_path().resolve())))
    return config.deployment or f"auto-{hashlib.sha256(origin.encode()).hexdigest()[:12]}"


def named(config: SandboxConfig, name: str) -> ProfileConfig:
    """The profile called `name`."""
    if name not in config.profiles:
        raise SandboxConfigError(
            f"unknown sandbox profile {name!r}; configured profiles: {sorted(config.profiles)}"
        )
    return config.profiles[name]


def provider(name: str) -> SandboxProvider:
    """The provider of profile `name`. Building it touches no sandbox."""
    built = SandboxProviderFactory.get(name)
    if built is None:
        raise SandboxConfigError("sandbox capability is disabled")
    return built


def retain_seconds(profile: ProfileConfig) -> int | None:
    """How long the work of the profile's idle sandboxes is kept, if it is."""
    return None if profile.retain is None else _native.seconds_in(profile.retain)


def max_file_bytes(profile: ProfileConfig) -> int:
    """The largest file that the profile's provider transfers."""
    return int(
        cast(int, provider_key(profile, "max_file_bytes") or _native.defaults()["settings"]["max_file_bytes"])
    )


def job_timeout(profile: ProfileConfig) -> float:
    """The seconds for which a job of the profile may run."""
    return float(
        cast(float, provider_key(profile, "job_timeout") or _native.defaults()["settings"]["job_timeout"])
    )


def permits_installs(config: SandboxConfig) -> bool:
    """Whether any profile does."""
    return any(profile.policy.package_install is not None for profile in config.profiles.values())


def import_class(path: str) -> type | None:
    """The class at a dotted path, if it can be imported. Building its provider says why not."""
    module, _, name = path.rpartition(".")
    if module and module not in sys.modules and path not in _not_importable:
        try:
            pkgutil.resolve_name(module)
        except (Exception, SystemExit):
            _not_importable.add(path)
    found = getattr(sys.modules.get(module), name, None)
    return found if isinstance(found, type) else None


def retry_imports() -> None:
    """Forget which classes could not be imported, since the application may have changed its path."""
    _not_importable.clear()


def provider_class(profile: ProfileConfig) -> type[NativeProvider] | None:
    """The profile's provider, if it is one of ours or a subclass of one."""
    found = import_class(profile.type) if "." in profile.type else BY_TYPE.get(profile.type)
    return found if found is not None and issubclass(found, NativeProvider) else None


def block(profile: ProfileConfig, provider: type[NativeProvider]) -> BaseModel:
    """The config block of a profile that `provider` serves."""
    if profile.type in BY_TYPE:
        return cast(BaseModel | None, getattr(profile, profile.type)) or provider.config_model()
    return provider.config_model.model_validate(profile.params)


def is_decided_when_built(provider: type[NativeProvider]) -> bool:
    """Whether `provider` has an `__init__` of its own, which may change its block and its capabilities."""
    return provider.__init__ is not provider._built_in().__init__


def _expected_block(profile: ProfileConfig, provider: type[NativeProvider] | None) -> BaseModel | None:
    """The block, unless it is not valid. Building the provider says why, and an unused profile may be wrong."""
    try:
        return block(profile, provider) if provider else None
    except ValidationError:
        return None


def capabilities(profile: ProfileConfig) -> SandboxCapabilities | None:
    """What the profile's provider will declare, if that is known without building it."""
    provider = provider_class(profile)
    if provider is None or is_decided_when_built(provider):
        return None
    settings = _expected_block(profile, provider)
    return None if settings is None else provider.capabilities_for(settings)


def native(profile: ProfileConfig, built: SandboxProvider | None = None) -> _native.Profile:
    """The profile as the core reads it. If its provider is `built`, that has the last word on its block."""
    if isinstance(built, NativeProvider):
        return for_core(profile, built.type_name, built._block)
    provider = provider_class(profile)
    return for_core(profile, provider.type_name if provider else None, _expected_block(profile, provider))


def for_core(profile: ProfileConfig, type_name: str | None, settings: BaseModel | None) -> _native.Profile:
    """`native`, given the type and the block of our provider, or neither for another party's."""
    return _native.Profile(
        type_name,
        (profile.scope, profile.environment, profile.identity.mode),
        ProfileKeys.model_construct(**{key: getattr(profile, key) for key in ProfileKeys.model_fields}),
        profile.policy,
        settings,
        rules(profile),
    )


def rules(profile: ProfileConfig) -> dict[str, str]:
    """The dotted path of the operator's rule for each ecosystem."""
    return cast(dict[str, str], provider_key(profile, "package_rules") or {})


def enforcement(profile: ProfileConfig) -> _native.Enforcement:
    """What the profile's provider holds of its policy, as far as is known without building it."""
    return native(profile).enforcement(capabilities(profile))


def session_key(session: SandboxSession, ak_session_id: str) -> str:
    """A name for `session` that no other user's has, unless they are meant to share it. `_native.session_name` undoes it."""
    name = session.sandbox_session_id
    profile = sandbox_config().profiles.get(session.profile)
    if name != f"default:{session.profile}" or (profile is not None and profile.scope == "per_runtime"):
        return name
    # With the creation time, a conversation that was cleared does not get its old sandbox back.
    owner = hashlib.sha256(repr((ak_session_id, session.created_at)).encode()).hexdigest()
    return f"{name}@{owner[:20]}"


def canonical_names(payload: Mapping[str, object], profile: ProfileConfig) -> dict[str, object]:
    """Read `npm` and `javascript` as `node`, unless the profile has a language of that name."""
    names: dict[str, object] = {}
    if ecosystem := _native.canonical_ecosystem(payload.get("ecosystem")):
        names["ecosystem"] = ecosystem
    written = payload.get("language")
    if (language := _native.canonical_language(written)) and language != written:
        configured = capabilities(profile)
        declared = configured or getattr(import_class(profile.type), "capabilities", None)
        known = [*(profile.policy.languages or ()), *getattr(declared, "languages", ())]
        # Any other provider may run a language that its class does not declare.
        if written not in known and (language in known or configured):
            names["language"] = language
    return names


def cached(
    owner: object, name: str, profile: ProfileConfig, built: SandboxProvider | None = None
) -> _native.Profile:
    """`native`, kept on `owner`, since reading a profile takes longer than deciding a call. Each call brings its own policy."""
    entries: dict[str, tuple[ProfileConfig, object, _native.Profile]] = vars(owner).setdefault(
        "_ak_sandbox_profiles", {}
    )
    # What can change in a loaded config and take effect without a new provider.
    state = (
        built,
        profile.type,
        profile.scope,
        profile.environment,
        profile.identity.mode,
        profile.access,
        profile.max_sandboxes,
        dict(rules(profile)),
    )
    if name not in entries or entries[name][0] is not profile or entries[name][1] != state:
        entries[name] = (profile, state, native(profile, built))
    return entries[name][2]
