"""Package spec rules: the built-in ones, and operators' own by dotted path."""

import inspect
import logging
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Protocol, cast

from ak_sandbox import _native
from ak_sandbox.errors import SandboxConfigError

_log = logging.getLogger("ak.sandbox")


class PackageSpecRule(ABC):
    """Narrows which specs may be installed. A rule is built once, with no arguments."""

    @abstractmethod
    def validate(self, packages: list[str]) -> None:
        """Raise `ValueError` to reject the request. Its text reaches the agent as written."""


type Rules = str | PackageSpecRule | Iterable[str | PackageSpecRule]
"""One ecosystem's rules: a dotted path, a rule, or a list of either."""


class RuleChain(PackageSpecRule):
    """The baseline, any built-in rule and then the operator's. It is also a list of the rules."""

    def __init__(self, ecosystem: str, operator_rules: Iterable[PackageSpecRule] = ()) -> None:
        self._ecosystem = ecosystem
        self._operator_rules = list(operator_rules)

    def validate(self, packages: list[str]) -> None:
        """Raise `ValueError` unless every rule accepts `packages`."""
        _native.validate_specs(packages, self._ecosystem)
        for rule in self._operator_rules:
            _apply(rule, packages)

    def __iter__(self) -> Iterator[PackageSpecRule]:
        if self._ecosystem in _native.ECOSYSTEMS:
            yield _built_in(self._ecosystem)
        yield from self._operator_rules

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __getitem__(self, index: int) -> PackageSpecRule:
        return list(self)[index]


class _BuiltInRule(RuleChain):
    """A chain of one. Its ecosystem is a class attribute, so a subclass need not call `__init__`."""

    def __init__(self) -> None:
        pass

    def validate(self, packages: list[str]) -> None:
        """Reject whatever the ecosystem's installers would not look for in the registry."""
        _native.validate_specs(packages, self._ecosystem)

    def __iter__(self) -> Iterator[PackageSpecRule]:
        yield self


class PythonPackageSpecRule(_BuiltInRule):
    """Accepts a registry name with extras and version specifiers."""

    _ecosystem = "python"


class NodePackageSpecRule(_BuiltInRule):
    """Accepts `name` or `@scope/name`, with a version, a range or a tag."""

    _ecosystem = "node"


def _built_in(ecosystem: str) -> RuleChain:
    """The built-in rule, as its public class if it has one."""
    named = {"python": PythonPackageSpecRule, "node": NodePackageSpecRule}
    rule = named.get(ecosystem, _BuiltInRule)()
    rule._ecosystem = ecosystem
    return rule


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
    def resolve(cls, ecosystem: str, package_rules: Mapping[str, Rules] | None = None) -> RuleChain:
        """Return the whole rule for `ecosystem`, which is also a list: the built-in rule, then the operator's."""
        configured = (package_rules or {}).get(ecosystem)
        if isinstance(configured, str) or hasattr(configured, "validate"):
            configured = [cast(PackageSpecRule, configured)]
        if rules := [_load(rule) if isinstance(rule, str) else rule for rule in configured or ()]:
            return RuleChain(ecosystem, rules)
        if ecosystem in _native.ECOSYSTEMS:
            return _built_in(ecosystem)
        name = _native.printable(ecosystem)
        raise SandboxConfigError(
            f"ecosystem '{name}' has no built-in rule ({' and '.join(_native.ECOSYSTEMS)} have); "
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
