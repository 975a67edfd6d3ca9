"""Builds install commands, for our providers and for yours."""

import json
from collections.abc import Mapping, Sequence
from typing import Self

from ak_sandbox import _native
from ak_sandbox.rules import PackageSpecRuleFactory, Rules, validate


class PackageInstaller:
    """Validates specs and puts them after the installer of their ecosystem.

    `installers` maps an ecosystem to an argv prefix, and `rules` to a rule, its dotted path or a list of those.
    """

    def __init__(
        self,
        installers: Mapping[str, Sequence[str]],
        rules: Mapping[str, Rules] | None = None,
    ) -> None:
        self._native = _native.Installer(json.dumps(dict(installers)))
        self._rules = {name: PackageSpecRuleFactory.resolve(name, rules) for name in self._native.ecosystems}

    @classmethod
    def from_config(cls, block: object) -> Self:
        """Build one from a provider block's `package_installers` and `package_rules`."""
        return cls(getattr(block, "package_installers", None) or {}, getattr(block, "package_rules", None))

    @staticmethod
    def check_baseline(packages: list[str]) -> None:
        """Raise `ValueError` unless `packages` passes the checks that hold in every ecosystem."""
        _native.validate_specs(packages, None)

    @property
    def ecosystems(self) -> list[str]:
        """The ecosystems that have an installer."""
        return self._native.ecosystems

    def validate(self, packages: list[str], ecosystem: str = "python") -> None:
        """Raise `ValueError` for a bad spec. An ecosystem that has no installer gets the baseline alone."""
        if rules := self._rules.get(ecosystem):
            validate(packages, ecosystem, rules)
        else:
            self.check_baseline(packages)

    def argv(self, packages: list[str], ecosystem: str = "python") -> list[str]:
        """Validate `packages`, and return the installer followed by one argument for each."""
        self._native.require(ecosystem)
        self.validate(packages, ecosystem)
        return self._native.argv(packages, ecosystem)

    def command(self, packages: list[str], ecosystem: str = "python") -> str:
        """Return `argv`, quoted for a POSIX shell."""
        self._native.require(ecosystem)
        self.validate(packages, ecosystem)
        return self._native.command(packages, ecosystem)
