"""Stops a config that has a mistake from loading, and says where each error was written."""

import re
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import LiteralString, cast

from agentkernel.core.config import AKConfig
from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

from _ak_sandbox_autoload import ENABLED_WITH_US
from ak_sandbox import _native
from ak_sandbox.deployment import mistakes
from ak_sandbox.deployment.source import KeyPath, Mistake, Source
from ak_sandbox.errors import SandboxConfigError
from ak_sandbox.host.provider_config import config_path
from ak_sandbox.host.types import SandboxConfig

_REQUIREMENT = re.compile(rf"{ENABLED_WITH_US}\s*(?:>=\s*(\d{{1,6}}(?:\.\d{{1,6}}){{0,2}}))?")
_FLAG = TypeAdapter(bool)

# A block that code builds has no file.
_source: ContextVar[Source | None] = ContextVar("source", default=None)


def read_as_written(sandbox: mistakes.Block) -> mistakes.Block:
    """The fields that follow from how the `sandbox` block was written. Raise if it has a mistake."""
    enabled = sandbox.get("enabled", False)
    requires_us = isinstance(enabled, str) and enabled.startswith(ENABLED_WITH_US)
    if requires_us:
        _refuse(_unmet_requirement(enabled))
    elif not _is_true(enabled):
        return {}
    is_stock = not requires_us and not mistakes.has_our_keys(sandbox)
    stale = _refuse(mistakes.as_written(sandbox, _source.get() or Source(None)), spares_stale=is_stock)
    return {"enabled": True, "is_stock": is_stock, "stale_keys": stale}


def check_params(config: SandboxConfig) -> None:
    """Raise if `params` has a mistake, for the providers whose classes need no import."""
    if config.enabled:
        _refuse(mistakes.in_params(config, may_import=False), spares_stale=config.is_stock)


def stale_keys(config: SandboxConfig) -> list[str]:
    """The warnings for a loaded config. Raise `SandboxConfigError` for a mistake that only a provider's class shows."""
    source, warnings = Source(config_path()), []
    for mistake in (*config.stale_keys, *mistakes.in_params(config, may_import=True)):
        message = (
            f"{'.'.join(map(str, mistake.path))}: {_with_place(mistake.problem, source.place(mistake.path))}"
        )
        if not (mistake.is_stale and config.is_stock):
            raise SandboxConfigError(message)
        warnings.append(message)
    return warnings


def _is_true(enabled: object) -> bool:
    try:
        return _FLAG.validate_python(enabled)
    except ValidationError:
        return False  # The host's own field reports it.


def _unmet_requirement(enabled: str) -> list[Mistake]:
    def numbers(version: str) -> tuple[int, ...]:
        return tuple(map(int, version.split(".")))

    if not (requirement := _REQUIREMENT.fullmatch(enabled.strip())):
        problem = f"write {ENABLED_WITH_US}, or with a least version, {ENABLED_WITH_US}>=0.3"
    elif requirement[1] and numbers(_native.VERSION) < numbers(requirement[1]):
        problem = f"this config needs ak-sandbox {requirement[1]} or later, and {_native.VERSION} is installed; upgrade it"
    else:
        return []
    return [Mistake(("sandbox", "enabled"), problem)]


def _refuse(found: Iterable[Mistake], *, spares_stale: bool = False) -> tuple[Mistake, ...]:
    """Raise, from a validator of the `sandbox` block, unless all are spared. Return those."""
    found = tuple(found)
    errors = [
        _error("sandbox_key", mistake.path[1:], mistake.problem)
        for mistake in found
        if not (mistake.is_stale and spares_stale)
    ]
    if errors:
        raise ValidationError.from_exception_data("sandbox", errors, hide_input=True)
    return found


def _error(kind: str, path: KeyPath, message: str) -> InitErrorDetails:
    error = PydanticCustomError(cast(LiteralString, kind), "{message}", {"message": message})  # type: ignore[redundant-cast]
    path = tuple(part if isinstance(part, int) else str(part) for part in path)
    return InitErrorDetails(type=error, loc=path, input=None)


def _with_place(message: str, place: str | None) -> str:
    return f"{message} ({place})" if place else message


def _located(error: ErrorDetails, source: Source) -> InitErrorDetails:
    path, message = error["loc"], error["msg"]
    # A validator of a whole block names the key only in its message.
    named = message.removeprefix("Value error, ") if error["type"] == "value_error" else ""
    place = source.place(path, named) if path[:1] == ("sandbox",) else None
    return _error(error["type"], path, _with_place(message, place))


def load(original: Callable[..., None], self: AKConfig, *arguments: object, **keywords: object) -> None:
    """Load the config as `original` does, with the place of each error in the `sandbox` block."""
    source = Source(None if "sandbox" in keywords else config_path())
    token = _source.set(source)
    try:
        original(self, *arguments, **keywords)
    except ValidationError as error:
        if all(found["loc"][:1] != ("sandbox",) for found in error.errors()):
            raise
        located = [_located(found, source) for found in error.errors()]
        raise ValidationError.from_exception_data(error.title, located, hide_input=True) from None
    finally:
        _source.reset(token)
