"""A host that has the contract of its own, as 0.10 has. `lab/later_host.py` plays it."""

import json
import re

import pytest
from agentkernel.sandbox.errors import SandboxConfigError

import test_fleet
from lab.later_host import Host
from lab.servers import serve
from lab.upstream import Upstream

fleet = test_fleet.fleet
services = test_fleet.services

CALL = """
import asyncio, json, logging
for name in ("ak.sandbox", "ak.sandbox.broker"):
    logging.getLogger(name).addFilter(lambda record: print("LOG", record.getMessage()))
from agentkernel.core.base import Session
from agentkernel.sandbox import ExecutionManager, errors, tools
Session.current_session.set(Session("conversation"))
built = tools.get_sandbox_tools()
tool = {tool.name: tool.func for tool in built}

async def main():
    try:
        %s
    finally:
        await tool["destroy_sandbox_session"]("default:default")

asyncio.run(main())
"""
RULE = """
from agentkernel.sandbox.packages import PythonPackageSpecRule

class Pinned(PythonPackageSpecRule):
    def __init__(self):
        print("built")

    def validate(self, packages):
        if "==" not in packages[0]:
            raise ValueError("pin it")
"""


@pytest.fixture
def host(tmp_path, local):
    profile = local.profile({"package_install": {}}, package_installers={"python": ["echo"]})
    return Host(tmp_path, profile).add_contract()


def call(host, *lines, profile=None, **keys):
    """What the lines print, and apart from that what is logged."""
    result = host.run(CALL % "\n        ".join(lines), profile, **keys)
    assert result.returncode == 0, result.stderr
    printed = result.stdout.splitlines()
    return [line for line in printed if line[:4] != "LOG "], [line for line in printed if line[:4] == "LOG "]


def test_the_hosts_tool_installs_through_the_gateway_with_no_network(host, bubblewrap, tmp_path):
    upstream = Upstream()
    with serve(upstream.handler()) as upstream.url:
        upstream.add_wheel("lab-good", "1.0")
        upstream.add_wheel("lab-bad", "1.0")
        upstream.add_wheel("lab-needy", "1.0", requires=["lab-bad"])
        profile = bubblewrap.profile(
            {"network_egress": "deny", "package_install": {"deny": {"python": ["lab-bad"]}}},
            package_registries={"python": upstream.registries["python"]},
            package_cache_dir=str(tmp_path / "cache"),
        )
        printed, logged = call(
            host,
            "print(await tool['install_packages'](['lab-good']))",
            "print(await tool['install_packages'](['lab-needy']))",
            "print(await tool['run_code']('import lab_good'))",
            profile=profile,
        )

    good, needy, used = map(json.loads, printed)
    assert (good["exit_code"], used["exit_code"]) == (0, 0) and "lab-good" in str(good["installed"])
    assert needy["exit_code"] != 0 and "lab-bad" in needy["notice"]
    assert not [line for line in logged if "mirror" in line]


def test_the_model_has_one_install_tool_and_is_told_of_it_once(host):
    (names, prompt), _ = call(
        host, "print([tool.name for tool in built])", "print(repr(built[0].description))"
    )

    assert names.count("install_packages") == prompt.count("- install_packages") == 1
    assert prompt.count("not permitted") == 1 and "package ecosystems: python" in prompt


@pytest.mark.parametrize("flavor", ["embedded", "thread"])
def test_a_denial_is_the_hosts_error_and_is_logged_once(host, local, flavor):
    printed, logged = call(
        host,
        "try: await ExecutionManager.get().install_packages(['a'])",
        "except errors.SandboxPermissionDeniedError as error: print(type(error).__module__)",
        profile=local.profile(),
        flavor=flavor,
    )

    assert printed == ["agentkernel.sandbox.errors"]
    (denial,) = [line for line in logged if "denied" in line]
    assert "operation=install_packages" in denial


def test_a_rule_that_subclasses_the_hosts_class_is_built_once_and_applied(host, local):
    (host.directory / "acme.py").write_text(RULE)
    profile = local.profile(
        {"package_install": {}},
        package_installers={"python": ["echo"]},
        package_rules={"python": "acme.Pinned"},
    )

    (built, loose, pinned), _ = call(
        host,
        *(f"print(await tool['install_packages']([{spec!r}]))" for spec in ("a", "a==1")),
        profile=profile,
    )

    assert (built, json.loads(loose)["error"], json.loads(pinned)["exit_code"]) == ("built", "pin it", 0)


def test_the_hosts_names_stay_its_own_unless_ours_extend_them(host):
    script = """
        import ak_sandbox
        from agentkernel import sandbox
        from agentkernel.sandbox import packages, permission
        from agentkernel.sandbox.providers import process
        assert ak_sandbox.PackageSpecRule is sandbox.PackageSpecRule is packages.PackageSpecRule
        for own in packages.PackageSpecRule, packages.PackageInstaller, process.ProcessKiller:
            assert own.__module__.startswith("agentkernel."), own
        for extended in sandbox.PackageInstallPolicy, permission.SandboxPermissionGuard, permission.PermissionAuditContext:
            assert extended is getattr(ak_sandbox, extended.__name__), extended
            assert extended.__base__.__module__.startswith("agentkernel."), extended
        assert len(set(sandbox.__all__)) == len(sandbox.__all__)
        print(sandbox.SandboxPolicy(package_install=sandbox.PackageInstallPolicy(deny={"python": ["a"]})).package_install.deny)
    """

    result = host.run(script)

    assert result.stdout == "{'python': ['a']}\n", result.stderr


def test_a_stale_key_in_a_config_for_that_host_alone_is_only_a_warning(host):
    stock = {"type": "docker", "policy": {"package_install": {"timeout": 9}}, "docker": {"package_rules": {}}}
    ours = stock | {"policy": {"package_install": {"allow": {"python": ["a"]}}}}
    keys = {"enabled": True, "deployment": None, "colour": "blue"}

    _, logged = call(host, "pass", profile=stock, **keys)

    assert [line for line in logged if "unknown key 'colour'" in line]
    assert re.search("ValidationError.*colour", host.run(CALL % "pass", ours, **keys).stderr, re.S)


async def test_its_stock_worker_refuses_an_install_whose_rules_it_would_drop(
    app, host, fleet, docker, monkeypatch
):
    profile = docker.profile({"strict": False, "package_install": {"deny": {"python": ["other"]}}})
    monkeypatch.setenv("PYTHONPATH", str(host.package.parent))
    fleet.start_worker(
        profile, stock=True, prelude="import agentkernel; assert agentkernel.__version__ == '0.10.1'"
    )
    manager = app.start(profile, broker=fleet.broker)

    with pytest.raises(SandboxConfigError, match="needs a worker that has ak-sandbox"):
        await manager.install_packages(["lab-pad"])

    assert not fleet.sandboxes()
