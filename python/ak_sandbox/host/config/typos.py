"""Finds what the host's config models would silently drop or take for unset."""

from collections.abc import Iterator

from agentkernel.core import config as host
from pydantic import BaseModel

from ak_sandbox import spelling
from ak_sandbox.host.config import profiles
from ak_sandbox.host.types import SandboxConfig, Typo
from ak_sandbox.providers import BY_TYPE

_BARE_KEYS = {
    "package_install": "has no value, so installs are denied; write package_install: {} to permit them",
    "languages": "has no value, so every language is permitted; write languages: [] to permit none",
}


_BARE_INSTALL_KEYS = {
    "advisories": "has no value, so no advisory is checked; write advisories: {block: high}",
    "approver": "has no value, so nobody is asked; write the dotted path of your InstallApprover",
}


def find(config: SandboxConfig) -> Iterator[Typo]:
    """All that a loaded config has. Keys under `params` need the provider's class, so are found only now."""
    yield from config.typos
    for name, profile in config.profiles.items():
        provider = profiles.provider_class(profile) if "." in profile.type else None
        if provider and provider.config_model.model_config.get("extra") != "allow":
            yield from _unknown(f"sandbox.profiles.{name}.params", profile.params, provider.config_model)


def as_written(sandbox: dict[str, object]) -> Iterator[Typo]:
    """Look through the `sandbox` block as it was written."""
    yield from _unknown("sandbox", sandbox, host._SandboxConfig)
    yield from _in_provider_blocks("sandbox", sandbox)
    written = sandbox.get("profiles")
    for name, profile in written.items() if isinstance(written, dict) else ():
        if not isinstance(profile, dict):
            continue
        path, policy = f"sandbox.profiles.{name}", profile.get("policy")
        yield from _unknown(path, profile, host._SandboxProfileConfig)
        yield from _unknown(f"{path}.policy", policy, host._SandboxPolicyConfig)
        yield from _in_provider_blocks(path, profile)
        yield from _bare(f"{path}.policy", policy, _BARE_KEYS)
        install = policy.get("package_install") if isinstance(policy, dict) else None
        yield from _bare(f"{path}.policy.package_install", install, _BARE_INSTALL_KEYS)


def _bare(path: str, block: object, effects: dict[str, str]) -> Iterator[Typo]:
    for key, effect in effects.items():
        if isinstance(block, dict) and block.get(key, ...) is None:
            yield Typo(f"{path}.{key} {effect}", is_unknown_key=False)


def _in_provider_blocks(path: str, parent: dict[str, object]) -> Iterator[Typo]:
    for name, provider in BY_TYPE.items():
        yield from _unknown(f"{path}.{name}", parent.get(name), provider.config_model)


def _unknown(path: str, block: object, model: type[BaseModel]) -> Iterator[Typo]:
    known = [name for name, field in model.model_fields.items() if not field.exclude]
    for problem in spelling.unknown_keys(block, known):
        yield Typo(f"{path} ignores the {problem}", is_unknown_key=True)
