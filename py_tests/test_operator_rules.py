"""The chain of rules for an ecosystem, and when and where an operator's rule runs."""

import asyncio

import pytest
from agentkernel.core.config import AKConfig
from agentkernel.sandbox import SandboxPolicy, SandboxPrincipal
from agentkernel.sandbox.errors import SandboxTimeoutError
from agentkernel.sandbox.factory import SandboxProviderFactory

from ak_sandbox import NodePackageSpecRule, PackageInstaller, PackageSpecRuleFactory, PythonPackageSpecRule
from lab.plugins import OnlyLab
from lab.subclasses import Recording, Waiting, caller

PIP = {"python": ["pip", "install"]}
FLAVORS = ["embedded", "thread"]


@pytest.fixture
def start(app, local):
    """Starts an application with one of the lab's rules."""
    Recording.runs.clear()
    for event in (Waiting.entered, Waiting.released, Waiting.gave_up):
        event.clear()

    def start(rule, flavor="embedded", **install):
        block = {
            "package_installers": {"python": ["echo"]},
            "package_rules": {"python": f"lab.subclasses.{rule}"},
        }
        return app.start(local.profile({"package_install": install}, **block), flavor=flavor)

    yield start
    Waiting.released.set()


async def install_directly(**options):
    provider = SandboxProviderFactory.get()
    handle = await provider.create(principal=SandboxPrincipal(subject="someone"), policy=SandboxPolicy())
    try:
        return await handle.install_packages(["a"], **options)
    finally:
        await provider.destroy(handle.id)


@pytest.fixture(params=[*FLAVORS, "direct"])
async def runs(request, start):
    """What the rule saw each time that it ran for one install."""
    is_direct = request.param == "direct"
    manager = start("Recording", "embedded" if is_direct else request.param)
    await manager.execute(command="true")
    caller.set("someone")
    result = await (install_directly() if is_direct else manager.install_packages(["a"]))
    assert result.stdout == "a\n"
    return Recording.runs


@pytest.mark.parametrize(
    ("runs", "count"), [("embedded", 2), ("thread", 2), ("direct", 1)], indirect=["runs"]
)
def test_a_rule_runs_once_on_each_side(runs, count):
    assert len(runs) == count


def test_a_rule_never_runs_on_an_event_loop(runs):
    assert {run["is_on_a_loop"] for run in runs} == {False}


def test_a_rule_sees_the_callers_context_on_the_callers_side(runs):
    assert runs[0]["caller"] == "someone"


async def test_a_rule_that_is_set_in_the_loaded_config_applies_to_the_next_call(app, local):
    manager = app.start(local.profile({"package_install": {}}, package_installers={"python": ["echo"]}))
    assert (await manager.install_packages(["a"])).stdout == "a\n"

    block = AKConfig.get().sandbox.profiles["default"].local_subprocess
    block.package_rules = {"python": "lab.plugins.OnlyLab"}

    with pytest.raises(ValueError, match="only lab"):
        await manager.install_packages(["a"])


@pytest.mark.parametrize("flavor", FLAVORS)
async def test_a_slow_rule_does_not_stall_another_user(app, start, flavor):
    manager = start("Waiting", flavor)
    install = asyncio.create_task(manager.install_packages(["a"]))
    assert await asyncio.to_thread(Waiting.entered.wait, 30)

    app.new_user()
    assert (await manager.execute(command="echo served")).stdout == "served\n"
    Waiting.released.set()

    assert (await install).stdout == "a\n"
    assert not Waiting.gave_up.is_set()


@pytest.mark.parametrize("flavor", FLAVORS)
async def test_a_rule_that_outlasts_the_installs_limit_is_named(start, workdir, flavor):
    manager = start("Waiting", flavor, timeout=0.2)

    with pytest.raises(SandboxTimeoutError, match="Waiting"):
        await manager.install_packages(["a"])

    assert not Waiting.gave_up.is_set()
    assert (manager.list_sessions(), list(workdir.iterdir())) == ([], [])


async def test_a_direct_callers_limit_also_covers_the_rule(start):
    start("Waiting")

    with pytest.raises(SandboxTimeoutError, match="Waiting"):
        await install_directly(timeout=0.2)

    assert not Waiting.gave_up.is_set()


@pytest.mark.parametrize("method", ["validate", "argv", "command"])
def test_the_installer_runs_every_rule_in_a_list(method):
    installer = PackageInstaller(PIP, {"python": [PythonPackageSpecRule(), OnlyLab()]})

    assert installer.argv(["lab-a"], "python") == ["pip", "install", "lab-a"]
    for spec, message in {"other": "only lab", "lab-a.whl": "^package 0: ", "-e": "^package 0: "}.items():
        with pytest.raises(ValueError, match=message):
            getattr(installer, method)([spec], "python")


@pytest.mark.parametrize(
    ("ecosystem", "rule", "chain"),
    [
        ("python", None, [PythonPackageSpecRule]),
        ("python", "lab.plugins.OnlyLab", [PythonPackageSpecRule, OnlyLab]),
        ("node", None, [NodePackageSpecRule]),
        ("node", "lab.plugins.OnlyLab", [NodePackageSpecRule, OnlyLab]),
        ("apt", "lab.plugins.OnlyLab", [OnlyLab]),
    ],
)
def test_resolve_gives_the_rules_in_their_order(ecosystem, rule, chain):
    resolved = PackageSpecRuleFactory.resolve(ecosystem, {ecosystem: rule} if rule else {})

    assert [type(link) for link in resolved] == chain
    assert PackageInstaller({ecosystem: ["i"]}, {ecosystem: resolved}).argv(["lab-a"], ecosystem) == [
        "i",
        "lab-a",
    ]
    with pytest.raises(ValueError, match="only lab" if rule else "^package 0: "):
        resolved[-1].validate(["other" if rule else "a.tgz"])


def test_check_baseline_runs_the_baseline_alone():
    PackageInstaller.check_baseline(["g++", "a.whl"])

    for packages in ([], "a", ["-e"], ["a b"], ["./a"], ["https://mirror.example.com/a"]):
        with pytest.raises(ValueError, match=r"^package 0: "):
            PackageInstaller.check_baseline(packages)
