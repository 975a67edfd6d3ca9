"""Makes our public names importable from the host's modules, where it lacks them or ours extend its own."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from types import ModuleType

import agentkernel.sandbox

from ak_sandbox._native import ProcessKiller
from ak_sandbox.approval import Approval, InstallApprover, InstallRequest
from ak_sandbox.errors import SandboxPermissionDeniedError
from ak_sandbox.model import PackageInstallPolicy
from ak_sandbox.packages import PackageInstaller
from ak_sandbox.permission import PermissionAuditContext, SandboxPermissionGuard
from ak_sandbox.rules import (
    NodePackageSpecRule,
    PackageSpecRule,
    PackageSpecRuleFactory,
    PythonPackageSpecRule,
)

_NAMES: dict[str, tuple[type, ...]] = {
    "": (PackageSpecRule, PackageInstallPolicy, InstallApprover, InstallRequest, Approval),
    # The queue client looks errors up here by name.
    ".errors": (SandboxPermissionDeniedError,),
    ".model": (PackageInstallPolicy,),
    ".providers.process": (ProcessKiller,),
    ".permission": (SandboxPermissionGuard, PermissionAuditContext),
    ".packages": (
        PackageSpecRule,
        PythonPackageSpecRule,
        NodePackageSpecRule,
        PackageSpecRuleFactory,
        PackageInstaller,
    ),
}


def _module(name: str) -> ModuleType:
    """The host's module, which is made if it has none."""
    if name not in sys.modules and not find_spec(name):
        parent, _, child = name.rpartition(".")
        sys.modules[name] = module_from_spec(ModuleSpec(name, None))
        setattr(importlib.import_module(parent), child, sys.modules[name])
    return importlib.import_module(name)


def hook() -> None:
    """Set the names. A class of the host's that ours does not inherit from stays, since its providers use it."""
    for suffix, classes in _NAMES.items():
        module = _module(f"agentkernel.sandbox{suffix}")
        for ours in classes:
            theirs = getattr(module, ours.__name__, None)
            if theirs is None or issubclass(ours, theirs):
                setattr(module, ours.__name__, ours)
    exported = agentkernel.sandbox.__all__
    exported.extend(ours.__name__ for ours in _NAMES[""] if ours.__name__ not in exported)
    # Otherwise the host would build each rule a second time, and refuse what only our keys permit.
    factory = sys.modules["agentkernel.sandbox.packages"].PackageSpecRuleFactory
    if factory is not PackageSpecRuleFactory:
        factory.validate_config = staticmethod(PackageSpecRuleFactory.validate_config)
