"""Package spec rules: the built-in ones, and operators' own by dotted path."""

import inspect
import logging
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Protocol, cast

from ak_sandbox import _native
from ak_sandbox.errors import SandboxConfigError
from ak_sandbox.host import stock

_log = logging.getLogger("ak.sandbox")


class PackageSpecRule(ABC):
    """Narrows which specs may be installed. A rule is built once, with no arguments."""

    @abstractmethod
    def validate(self, packages: list[str]) -> None:
        """Raise `ValueError` to reject the request. Its text reaches the agent as written."""


if not TYPE_CHECKING:
    # One class, so that a rule is accepted wherever its author imported the base from.
    PackageSpecRule = stock.own_class("packages", "PackageSpecRule") or PackageSpecRule

type Rules = str | PackageSpecRule | Iterable[str | PackageSpecRule]
"""One ecosystem's rules: a dotted path, a rule, or a list of either."""


class _BuiltInRule(PackageSpecRule):
    """Its ecosystem is a class attribute, so a subclass need not call `__init__`."""

    _ecosystem: str

    def validate(self, packages: list[str]) -> None:
        """Reject whatever the ecosystem's installers would not look for in the registry."""
        _native.validate_specs(packages, self._ecosystem)


class PythonPackageSpecRule(_BuiltInRule):
    """Accepts a registry name with extras and version specifiers."""

    _ecosystem = "python"


class NodePackageSpecRule(_BuiltInRule):
    """Accepts `name` or `@scope/name`, with a version, a range or a tag."""

    _ecosystem = "node"


def _built_in(ecosystem: str) -> PackageSpecRule:
    """The built-in rule, as its public class if it has one."""
    named = {"python": PythonPackageSpecRule, "node": NodePackageSpecRule}
    rule = named.get(ecosystem, _BuiltInRule)()
    rule._ecosystem = ecosystem
    return rule


def validate(packages: list[str], ecosystem: str, rules: Iterable[PackageSpecRule]) -> None:
    """Raise `ValueError` unless the baseline, and then each of `rules`, accepts `packages`."""
    _native.validate_specs(packages, ecosystem)
    for rule in rules:
        _apply(rule, packages)


def _apply(rule: PackageSpecRule, packages: list[str]) -> None:
    name = type(rule).__name__
    validate: Callable[[list[str]], object] = rule.validate
    try:
        returned = validate(list(packages))
    except ValueError:
        raise
    except (Exception, SystemExit) as crash:
        # The crash's own text may hold a spec, so neither the log nor the agent gets it.
        _log.error("Package rule %s crashed with %s; the request is rejected", name, type(crash).__name__)
        raise ValueError(
            f"package rule {name} failed, so the request is rejected; tell the operator"
        ) from crash
    # A rule that returns False, or has not run yet, must not pass for one that accepted.
    if returned is False or inspect.isawaitable(returned) or inspect.isgenerator(returned):
        getattr(returned, "close", lambda: None)()
        raise ValueError(f"package rule {name} did not accept the request; it must return None to accept")


class _Profile(Protocol):
    type: str

    @property
    def params(self) -> Mapping[str, object]: ...


class _SandboxConfig(Protocol):
    @property
    def profiles(self) -> Mapping[str, _Profile]: ...


class PackageSpecRuleFactory:
    """Finds the rules for an ecosystem."""

    @classmethod
    def resolve(
        cls, ecosystem: str, package_rules: Mapping[str, Rules] | None = None
    ) -> list[PackageSpecRule]:
        """Return the rules for `ecosystem`, in their order: the built-in rule, then the operator's."""
        configured = (package_rules or {}).get(ecosystem)
        if isinstance(configured, str) or hasattr(configured, "validate"):
            configured = [cast(PackageSpecRule, configured)]
        rules = [_built_in(ecosystem)] if ecosystem in _native.ECOSYSTEMS else []
        rules += [_load(rule) if isinstance(rule, str) else rule for rule in configured or ()]
        if rules:
            return rules
        name = _native.printable(ecosystem)
        raise SandboxConfigError(
            f"ecosystem '{name}' has no built-in rule ({', '.join(_native.ECOSYSTEMS)} have); "
            f"set package_rules.{name} to the dotted path of a PackageSpecRule"
        )

    @classmethod
    def validate_config(cls, sandbox_config: _SandboxConfig) -> None:
        """Resolve every rule of every profile, or raise a `SandboxConfigError` that names the profile."""
        for name, profile in sandbox_config.profiles.items():
            rules = cast(Mapping[str, str], provider_key(profile, "package_rules") or {})
            installers = cast(Iterable[str], provider_key(profile, "package_installers") or {})
            try:
                for ecosystem in {*rules, *installers}:
                    cls.resolve(ecosystem, rules)
            except SandboxConfigError as error:
                raise SandboxConfigError(f"sandbox profile '{name}': {error}") from error


def provider_key(profile: _Profile, key: str) -> object:
    """A key of the profile's provider block, or of its `params` if the type is a dotted path."""
    if "." in profile.type:
        return profile.params.get(key)
    return getattr(getattr(profile, profile.type, None), key, None)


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
