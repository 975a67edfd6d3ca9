"""Operators' rules, `PackageInstaller`, capabilities, and providers written for the stock host."""

import os
import shlex

import pytest
from agentkernel.sandbox import SandboxCapabilities, tools
from agentkernel.sandbox.broker.worker import BrokerWorkerCore
from agentkernel.sandbox.errors import SandboxCapabilityError, SandboxConfigError, SandboxTimeoutError
from agentkernel.sandbox.packages import PackageInstaller

from ak_sandbox import legacy

PIP = {"python": ["pip", "install"]}
BOTH = {"package_install": {"ecosystems": ["python", "node"], "timeout": 33}}


def test_the_installer_puts_one_argument_a_spec_after_the_prefix():
    installer = PackageInstaller({"python": ["pip", "install"], "node": ["npm", "i"]})
    specs = ["a>=1,<2", "b[c]"]

    assert installer.ecosystems == ["python", "node"]
    assert (
        installer.argv(specs, "python")
        == shlex.split(installer.command(specs, "python"))
        == [*PIP["python"], *specs]
    )
    with pytest.raises(SandboxCapabilityError) as error:
        installer.argv(["a"], "apt")
    assert error.value.capability == "package_ecosystem:apt"


def test_validating_for_an_ecosystem_with_no_installer_runs_the_baseline_alone():
    installer = PackageInstaller(PIP)

    installer.validate(["g++", "user/repo"], "node")
    with pytest.raises(ValueError, match="package 1: "):
        installer.validate(["g++", "--yes"], "apt")


@pytest.mark.parametrize(
    ("rule", "spec", "message"),
    [
        ("OnlyLab", "secret", "^only lab packages are approved$"),
        ("OnlyLab", "lab-x.whl", "^package 0: "),
        ("Crashing", "secret", "Crashing failed"),
        ("Exiting", "secret", "Exiting failed"),
        ("ReturningFalse", "secret", "did not accept"),
    ],
)
async def test_a_rule_can_only_narrow(app, local, workdir, rule, spec, message):
    rules = {"python": f"lab.plugins.{rule}"}
    manager = app.start(local.profile(BOTH, package_installers=PIP, package_rules=rules))

    with pytest.raises(ValueError, match=message) as rejection:
        await manager.install_packages([spec])

    assert spec not in str(rejection.value)
    assert os.listdir(workdir) == []


async def test_another_ecosystem_runs_under_the_baseline_and_its_rule(app, local):
    block = {"package_installers": {"apt": ["echo"]}, "package_rules": {"apt": "lab.plugins.Meddling"}}
    manager = app.start(local.profile({"package_install": {"ecosystems": ["apt"]}}, **block))

    assert (await manager.install_packages(["g++;$(id)"], ecosystem="apt")).stdout == "g++;$(id)\n"
    with pytest.raises(ValueError, match=r"^package 0: "):
        await manager.install_packages(["-y"], ecosystem="apt")


@pytest.mark.parametrize(
    "rules",
    [
        {},
        {"apt": "nowhere.Rule"},
        {"apt": "os.getcwd"},
        {"apt": "lab.plugins.Asynchronous"},
        {"apt": "ak_sandbox.PackageSpecRule"},
    ],
)
def test_a_rule_that_does_not_resolve_stops_the_tools_being_built(app, local, rules):
    app.load(local.profile(package_installers={"apt": ["apt-get"]}, package_rules=rules))

    with pytest.raises(SandboxConfigError, match="profile 'default'"):
        tools.get_sandbox_tools()


def test_package_install_follows_from_the_ecosystems():
    python = SandboxCapabilities(isolation="none", package_install=True)
    node = python.derive(package_ecosystems=["node"])

    assert python.package_ecosystems == ["python"]
    assert node.derive(shell=True).package_ecosystems == ["node"]
    assert SandboxCapabilities(isolation="none", package_ecosystems=["node"]).package_install
    assert not node.derive(package_ecosystems=[]).package_install
    assert node.derive(package_install=False).package_ecosystems == []
    for bad in (
        {"package_install": False, "package_ecosystems": ["node"]},
        {"shel": True},
        {"isolation": "x"},
    ):
        with pytest.raises(ValueError):
            python.derive(**bad)


async def test_an_old_override_serves_python_alone_and_is_warned_of_once(app, logs):
    legacy._accepted_arguments.cache_clear()
    manager = app.start({"type": "lab.plugins.OldProviderClaimingNode", "policy": BOTH})

    for _ in range(2):
        assert (await manager.install_packages(["a"])).stdout == "old ['a']"
    with pytest.raises(SandboxCapabilityError, match="package_ecosystem:node"):
        await manager.install_packages(["a"], ecosystem="node")

    (warning,) = logs("ak.sandbox.broker")
    assert "OldSandbox.install_packages has a deprecated signature" in warning


async def test_an_override_with_keywords_gets_both_arguments(app, logs):
    manager = app.start({"type": "lab.plugins.KeywordProvider", "policy": BOTH})

    result = await manager.install_packages(["a"], ecosystem="node")

    assert result.stdout == "{'ecosystem': 'node', 'timeout': 33.0}"
    assert logs("ak.sandbox.broker") == []


async def test_the_backstop_ends_a_provider_that_ignores_its_limit(app, monkeypatch):
    assert BrokerWorkerCore.BACKSTOP_GRACE_SECONDS == 10.0
    monkeypatch.setattr(BrokerWorkerCore, "BACKSTOP_GRACE_SECONDS", 0.1)
    manager = app.start({"type": "lab.plugins.OldProvider", "policy": {"timeout": 0.1}})

    with pytest.raises(SandboxTimeoutError, match="did not stop it"):
        await manager.execute(command="hang")
