"""Makes our public names importable from the host's modules."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import agentkernel.sandbox

from ak_sandbox._native import ProcessKiller
from ak_sandbox.approval import InstallApprover, InstallRequest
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
    "": (PackageSpecRule, PackageInstallPolicy, InstallApprover, InstallRequest),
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


def hook() -> None:
    """Set the names, making the modules that the host does not have."""
    for suffix, values in _NAMES.items():
        name = f"agentkernel.sandbox{suffix}"
        if name not in sys.modules:
            parent, _, child = name.rpartition(".")
            sys.modules[name] = module_from_spec(ModuleSpec(name, None))
            setattr(importlib.import_module(parent), child, sys.modules[name])
        vars(sys.modules[name]).update({value.__name__: value for value in values})
    agentkernel.sandbox.__all__.extend(value.__name__ for value in _NAMES[""])
