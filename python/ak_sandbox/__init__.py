"""A permission guard, validated installs and sandbox providers for Agent Kernel."""

# First, because importing the host activates this package, which imports the modules below.
import agentkernel  # noqa: F401

from ak_sandbox._native import ProcessKiller
from ak_sandbox.approval import Approval, InstallApprover, InstallRequest
from ak_sandbox.errors import SandboxPermissionDeniedError
from ak_sandbox.host.activation import activate
from ak_sandbox.model import PackageInstallPolicy
from ak_sandbox.packages import PackageInstaller
from ak_sandbox.permission import PermissionAuditContext, SandboxPermissionGuard
from ak_sandbox.rules import (
    NodePackageSpecRule,
    PackageSpecRule,
    PackageSpecRuleFactory,
    PythonPackageSpecRule,
)
from ak_sandbox.tasks.progress import TaskProgress
from ak_sandbox.tools import install_packages, install_project

# isort: split
from agentkernel.sandbox import ExecutionManager, Sandbox, SandboxCapabilities, SandboxPolicy
from agentkernel.sandbox.broker.worker import BrokerWorkerCore

__all__ = [
    "Approval",
    "BrokerWorkerCore",
    "ExecutionManager",
    "InstallApprover",
    "InstallRequest",
    "NodePackageSpecRule",
    "PackageInstallPolicy",
    "PackageInstaller",
    "PackageSpecRule",
    "PackageSpecRuleFactory",
    "PermissionAuditContext",
    "ProcessKiller",
    "PythonPackageSpecRule",
    "Sandbox",
    "SandboxCapabilities",
    "SandboxPermissionDeniedError",
    "SandboxPermissionGuard",
    "SandboxPolicy",
    "TaskProgress",
    "activate",
    "install_packages",
    "install_project",
]
