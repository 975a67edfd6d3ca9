"""Finds what the host's config models would silently drop or take for unset."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from agentkernel.core import config as host

from ak_sandbox import spelling
from ak_sandbox.host import profiles
from ak_sandbox.providers import BY_TYPE

_BARE_KEYS = {
    "package_install": "has no value, so installs are denied; write package_install: {} to permit them",
    "languages": "has no value, so every language is permitted; write languages: [] to permit none",
}


class Typo(NamedTuple):
    """Something in the config that has no effect."""

    message: str
    is_unknown_key: bool


def find(sandbox: dict[str, Any]) -> Iterator[Typo]:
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
        if provider := profiles.BY_DOTTED_PATH.get(str(profile.get("type"))):
            yield from _unknown(f"{path}.params", profile.get("params"), provider.config_model)
        for key, effect in _BARE_KEYS.items():
            if isinstance(policy, dict) and policy.get(key, ...) is None:
                yield Typo(f"{path}.policy.{key} {effect}", is_unknown_key=False)


def _in_provider_blocks(path: str, parent: dict[str, Any]) -> Iterator[Typo]:
    for name, provider in BY_TYPE.items():
        yield from _unknown(f"{path}.{name}", parent.get(name), provider.config_model)


def _unknown(path: str, block: Any, model: Any) -> Iterator[Typo]:
    known = [name for name, field in model.model_fields.items() if not field.exclude]
    for problem in spelling.unknown_keys(block, known):
        yield Typo(f"{path} ignores the {problem}", is_unknown_key=True)
