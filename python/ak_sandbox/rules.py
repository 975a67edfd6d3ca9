"""Package spec rules: the built-in ones, and operators' own by dotted path."""

import inspect
import logging
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from ak_sandbox import _native
from ak_sandbox.errors import SandboxConfigError

_log = logging.getLogger("ak.sandbox")


class PackageSpecRule(ABC):
    """Narrows which specs may be installed. A rule is built once, with no arguments."""

    @abstractmethod
    def validate(self, packages: list[str]) -> None:
        """Raise `ValueError` to reject the request. Its text reaches the agent as written."""


class PythonPackageSpecRule(PackageSpecRule):
    """Accepts a registry name with extras and version specifiers."""

    def validate(self, packages: list[str]) -> None:
        """Reject whatever pip or uv would not look for in the registry."""
        _native.validate_specs(packages, "python")


class NodePackageSpecRule(PackageSpecRule):
    """Accepts `name` or `@scope/name`, with a version, a range or a tag."""

    def validate(self, packages: list[str]) -> None:
        """Reject whatever npm would not look for in the registry."""
        _native.validate_specs(packages, "node")


_BUILT_IN: dict[str, Callable[[], PackageSpecRule]] = {
    "python": PythonPackageSpecRule,
    "node": NodePackageSpecRule,
}


class _NarrowedRule(PackageSpecRule):
    """The baseline and any built-in rule, and then the operator's."""

    def __init__(self, ecosystem: str, operator_rule: PackageSpecRule) -> None:
        self._ecosystem = ecosystem
        self._operator_rule = operator_rule

    def validate(self, packages: list[str]) -> None:
        _native.validate_specs(packages, self._ecosystem)
        name = type(self._operator_rule).__name__
        validate: Callable[[list[str]], object] = self._operator_rule.validate
        try:
            verdict = validate(list(packages))
        except ValueError:
            raise
        except (Exception, SystemExit) as crash:
            # The crash's own text may hold a spec, so neither the log nor the agent gets it.
            _log.error("Package rule %s crashed with %s; the request is rejected", name, type(crash).__name__)
            raise ValueError(
                f"package rule {name} failed, so the request is rejected; tell the operator"
            ) from crash
        # A rule that returns False, or has not run yet, must not pass for one that accepted.
        if verdict is False or inspect.isawaitable(verdict) or inspect.isgenerator(verdict):
            getattr(verdict, "close", lambda: None)()
            raise ValueError(f"package rule {name} did not accept the request; it must return None to accept")


class PackageSpecRuleFactory:
    """Finds the rule for an ecosystem."""

    @classmethod
    def resolve(
        cls, ecosystem: str, package_rules: Mapping[str, str | PackageSpecRule] | None = None
    ) -> PackageSpecRule:
        """Return the whole rule for `ecosystem`: baseline, built-in rule and the operator's."""
        configured = (package_rules or {}).get(ecosystem)
        if configured is not None:
            return _NarrowedRule(ecosystem, _load(configured) if isinstance(configured, str) else configured)
        if ecosystem in _BUILT_IN:
            return _BUILT_IN[ecosystem]()
        name = _native.printable(ecosystem)
        raise SandboxConfigError(
            f"ecosystem '{name}' has no built-in rule (python and node have); "
            f"set package_rules.{name} to the dotted path of a PackageSpecRule"
        )

    @classmethod
    def validate_config(cls, sandbox_config: Any) -> None:
        """Resolve every rule of every profile, or raise a `SandboxConfigError` that names the profile."""
        for name, profile in sandbox_config.profiles.items():
            rules = provider_key(profile, "package_rules") or {}
            try:
                for ecosystem in {*rules, *(provider_key(profile, "package_installers") or {})}:
                    cls.resolve(ecosystem, rules)
            except SandboxConfigError as error:
                raise SandboxConfigError(f"sandbox profile '{name}': {error}") from error


def provider_key(profile: Any, key: str) -> Any:
    """A key of the profile's provider block, or of its `params` if the type is a dotted path."""
    if "." in profile.type:
        return profile.params.get(key)
    return getattr(getattr(profile, profile.type, None), key, None)


def check_specs(packages: Any, ecosystem: Any, profile: Any) -> None:
    """Raise `ValueError` unless every rule that `profile` has for `ecosystem` accepts `packages`."""
    _native.validate_specs(packages, ecosystem)
    rules = provider_key(profile, "package_rules") or {}
    if ecosystem in rules:
        PackageSpecRuleFactory.resolve(ecosystem, rules).validate(packages)


@cache
def _load(path: str) -> PackageSpecRule:
    try:
        found = pkgutil.resolve_name(path)
        if not (isinstance(found, type) and issubclass(found, PackageSpecRule)):
            raise TypeError("it is not a subclass of PackageSpecRule")
        if inspect.iscoroutinefunction(found.validate):
            raise TypeError("its validate method must not be async")
        return found()
    except Exception as error:
        raise SandboxConfigError(f"package rule '{path}' could not be loaded: {error}") from error
