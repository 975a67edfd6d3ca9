"""How the package gets into an application, and stays out of others."""

import importlib

import pytest

import ak_sandbox
from lab.app import run_python, sandbox_block, write_config

OFF = {"AK_SANDBOX_AUTO_ACTIVATE": "0"}
TOOLS = """
from agentkernel.core.tool import SystemToolFactory
print("install_packages" in [tool.name for tool in SystemToolFactory.get_all()])
"""
# Stands in for a host release that has lost a seam.
WITHOUT_A_SEAM = """
import _ak_sandbox_autoload as autoload
autoload.when_imported("agentkernel.sandbox.manager", lambda module: delattr(module.ExecutionManager, "_submit_op"))
import agentkernel
print(agentkernel.Config.get().sandbox.enabled)
"""


@pytest.fixture
def configure(tmp_path, local):
    profile = local.profile({"package_install": {}}, package_installers={"python": ["echo"]})
    return lambda **keys: write_config(tmp_path, sandbox_block(profile, **keys))


def test_an_interpreter_that_never_imports_the_host_loads_almost_nothing(tmp_path):
    result = run_python("import sys; print([name for name in sys.modules if 'ak_sandbox' in name])", tmp_path)

    assert result.stdout == "['_ak_sandbox_autoload']\n"


@pytest.mark.parametrize(
    "first", ["agentkernel", "agentkernel.sandbox.tools", "ak_sandbox", "ak_sandbox.providers"]
)
def test_any_first_import_activates_it(tmp_path, configure, first):
    configure()

    result = run_python(f"import {first}\n{TOOLS}", tmp_path)

    assert result.stdout == "True\n", result.stderr


def test_the_switch_gives_a_stock_host_that_refuses_our_configs(tmp_path, configure):
    configure()
    assert "requires-ak-sandbox" in run_python(TOOLS, tmp_path, **OFF).stderr

    configure(enabled=True)
    assert run_python(TOOLS, tmp_path, **OFF).stdout == "False\n"


def test_activate_works_after_the_config_has_loaded(tmp_path, configure):
    configure(enabled=True)
    script = """
import asyncio, agentkernel, ak_sandbox
from agentkernel.sandbox import ExecutionManager
from agentkernel.sandbox.providers.local_subprocess import LocalSubprocessSandboxProvider as Stock
manager = ExecutionManager.get()
asyncio.run(manager.execute(command="true"))
ak_sandbox.activate()
ak_sandbox.activate()
print(asyncio.run(manager.install_packages(["a"])).stdout, Stock.capabilities.package_ecosystems)
"""

    result = run_python(script + TOOLS, tmp_path, **OFF)

    assert result.stdout.split() == ["a", "[]", "True"], result.stderr


def test_activate_raises_if_an_agent_lacks_the_tool(tmp_path, configure):
    configure(enabled=True)
    script = """
        import ak_sandbox, pydantic_ai
        from agentkernel.pydanticai import PydanticAIModule
        PydanticAIModule([pydantic_ai.Agent("test", name="early")])
        ak_sandbox.activate()
    """

    assert "agent 'early' was built before" in run_python(script, tmp_path, **OFF).stderr


@pytest.mark.parametrize("enabled", [True, "requires-ak-sandbox"])
def test_a_host_that_lacks_a_seam_fails_loudly(tmp_path, configure, enabled):
    configure(enabled=enabled)

    error = run_python(WITHOUT_A_SEAM, tmp_path).stderr.splitlines()[-1]

    assert "SandboxConfigError" in error and "_submit_op" in error and "agentkernel 0.9 and 0.10" in error


def test_such_a_host_still_runs_an_application_with_no_sandbox(tmp_path, configure):
    configure(enabled=False)

    assert run_python(WITHOUT_A_SEAM, tmp_path).stdout == "False\n"


@pytest.mark.parametrize(
    ("module", "names"),
    {
        "": "PackageSpecRule PackageInstallPolicy",
        ".errors": "SandboxPermissionDeniedError",
        ".model": "PackageInstallPolicy SandboxPolicy SandboxCapabilities",
        ".permission": "SandboxPermissionGuard PermissionAuditContext",
        ".packages": "PackageSpecRule PythonPackageSpecRule NodePackageSpecRule PackageSpecRuleFactory PackageInstaller",
        ".providers.process": "ProcessKiller",
        ".base": "Sandbox",
        ".manager": "ExecutionManager",
        ".broker.worker": "BrokerWorkerCore",
        ".tools": "install_packages",
    }.items(),
)
def test_public_names_are_also_in_the_hosts_modules(module, names):
    for name in names.split():
        assert getattr(importlib.import_module(f"agentkernel.sandbox{module}"), name) is getattr(
            ak_sandbox, name
        )
