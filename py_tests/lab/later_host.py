"""Later releases of the host, played by an edited copy of the installed one.

`add_contract` gives the copy what 0.10 has of its own, in the same places and under the same names. The copy's
guard, rules and tool do the least that lets a test tell them from ours.
"""

import re
import shutil
from pathlib import Path

import agentkernel

from lab.app import run_python, sandbox_block, write_config

CONFIG = """
class _SandboxPackageInstallConfig(BaseModel):
    ecosystems: list[str] = ["python"]
    timeout: Optional[float] = None


class _SandboxProviderPackageConfig(BaseModel):
    package_installers: dict[str, list[str]] = {"python": ["pip", "install"]}
    package_rules: dict[str, str] = {}


class _SandboxPolicyConfig(BaseModel):
    languages: Optional[list[str]] = None
    package_install: Optional[_SandboxPackageInstallConfig] = None
"""
POLICY = """
class PackageInstallPolicy(BaseModel):
    ecosystems: list[str] = ["python"]
    timeout: float | None = None


class SandboxPolicy(BaseModel):
    languages: list[str] | None = None
    package_install: PackageInstallPolicy | None = None
"""
PERMISSION = """
import logging

from pydantic import BaseModel

from .errors import SandboxPermissionDeniedError


class PermissionAuditContext(BaseModel):
    profile: str
    agent: str
    ak_session_id: str
    sandbox_session_id: str


class SandboxPermissionGuard:
    def check(self, request):
        self.check_operation(request.operation, request.payload, request.policy, None)

    def check_operation(self, operation, payload, policy, context):
        if operation == "install_packages" and not policy.package_install:
            logging.getLogger("ak.sandbox.broker").warning("Sandbox permission denied: by the host")
            raise SandboxPermissionDeniedError("the host denies it")
"""
PACKAGES = """
from abc import ABC, abstractmethod

from ..core.util.factory import resolve_dotted
from .errors import SandboxConfigError


class PackageSpecRule(ABC):
    @abstractmethod
    def validate(self, packages): ...


class PythonPackageSpecRule(PackageSpecRule):
    def validate(self, packages): ...


class NodePackageSpecRule(PythonPackageSpecRule): ...


class PackageInstaller: ...


class PackageSpecRuleFactory:
    @classmethod
    def validate_config(cls, sandbox):
        for profile in sandbox.profiles.values():
            for path in getattr(getattr(profile, profile.type, None), "package_rules", {}).values():
                resolve_dotted(path, base=PackageSpecRule, error=SandboxConfigError)()
"""
MANAGER = """
    def _warn_permission_config(self, config):
        if any(p.policy.package_install and p.policy.network_egress == "deny" for p in config.profiles.values()):
            self._log.warning("the host says that installs need a mirror")

    async def install_packages(self, packages, *, ecosystem="python", **where):
        return await self._submit_op("install_packages", {"packages": packages, "ecosystem": ecosystem}, **where)

    @staticmethod
    def _install_policy(written):
        return written and PackageInstallPolicy(ecosystems=written.ecosystems, timeout=written.timeout)

"""
TOOLS = """
from .packages import PackageSpecRuleFactory


async def install_packages(packages, ecosystem="python", sandbox_session_id=None, profile=None):
    return "the host's tool"


def get_sandbox_tools(_others=get_sandbox_tools, _own=install_packages):
    config, built = AKConfig.get().sandbox, _others()
    PackageSpecRuleFactory.validate_config(config)
    if any(profile.policy.package_install for profile in config.profiles.values()):
        built[0].description += '\\n- install_packages(packages): install. Report what is "not permitted".'
        built.append(SystemTool(name="install_packages", description="", func=_own))
    return built


import inspect

get_sandbox_tools.__signature__ = inspect.Signature()
"""


class Host:
    def __init__(self, directory, profile):
        self.directory, self.profile = directory, profile
        self.package = directory / "site" / "agentkernel"
        # With its bytecode, so that only an edited file is compiled again.
        shutil.copytree(Path(agentkernel.__file__).parent, self.package)

    def append(self, name, source):
        with (self.package / name).open("a") as file:
            file.write(f"\n{source}\n")

    def edit(self, name, pattern, replacement):
        source, count = re.subn(pattern, replacement, (self.package / name).read_text(), count=1, flags=re.S)
        assert count == 1
        (self.package / name).write_text(source)

    def run(self, source, profile=None, **keys):
        write_config(self.directory, sandbox_block(profile or self.profile, **keys))
        return run_python(source, self.directory, PYTHONPATH=str(self.package.parent))

    def add_contract(self):
        self.append("__init__.py", "__version__ = '0.10.1'")
        self.edit("core/config.py", r"class _SandboxPolicyConfig\(BaseModel\):\n", CONFIG)
        for block in ("Docker", "Kubernetes", "E2B", "Daytona"):
            self.edit(
                "core/config.py", rf"(_Sandbox{block}Config)\(BaseModel", r"\1(_SandboxProviderPackageConfig"
            )
        self.edit("sandbox/model.py", r'class SandboxPolicy\(BaseModel\):\n    """.*?"""\n', POLICY)
        self.edit("sandbox/model.py", r"    stateful: bool", r"    package_ecosystems: list[str] = []\n\g<0>")
        self.append("sandbox/errors.py", "class SandboxPermissionDeniedError(SandboxPolicyError): ...")
        self.append("sandbox/permission.py", PERMISSION)
        self.append("sandbox/packages.py", PACKAGES)
        self.append("sandbox/providers/process.py", "class ProcessKiller: ...")
        self.append("sandbox/tools.py", TOOLS)
        self.append(
            "sandbox/__init__.py",
            "from .model import PackageInstallPolicy\nfrom .packages import PackageSpecRule\n"
            "__all__ += ['PackageInstallPolicy', 'PackageSpecRule']",
        )
        imports = "from .model import PackageInstallPolicy\nfrom .permission import SandboxPermissionGuard"
        self.append("sandbox/manager.py", imports)
        for pattern, replacement in {
            r"    @staticmethod\n    def _build_resolver": MANAGER + r"\g<0>",
            r"self._build_resolver\(config\)\n": r"\g<0>        self._warn_permission_config(config)\n",
            r"        session, ephemeral, notice = await": (
                r"        SandboxPermissionGuard().check_operation(operation, payload, self._policy_from(profile_cfg), None)"
                r"\n\g<0>"
            ),
            r"strict=p.strict,": (
                r"\g<0> languages=p.languages, package_install=ExecutionManager._install_policy(p.package_install),"
            ),
        }.items():
            self.edit("sandbox/manager.py", pattern, replacement)
        self.append("sandbox/broker/worker.py", "from ..permission import SandboxPermissionGuard")
        self.edit(
            "sandbox/broker/worker.py",
            r"        self._enforce_policy\(provider, request\)\n",
            r"\g<0>        SandboxPermissionGuard().check(request)\n",
        )
        return self
