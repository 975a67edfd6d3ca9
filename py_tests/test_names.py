"""Other names for an ecosystem or a language, and misspelt provider types."""

import json

import pytest
from agentkernel.sandbox import tools
from agentkernel.sandbox.errors import (
    SandboxConfigError,
    SandboxPermissionDeniedError,
)
from agentkernel.sandbox.factory import SandboxProviderFactory
from pydantic import ValidationError

from test_drop_in import AGED, BOTH, ECHO, MIRROR, subclass


@pytest.mark.parametrize(("written", "meant"), [("npm", "node"), ("pip", "python")])
async def test_an_ecosystem_may_go_by_its_installers_name(app, local, logs, written, meant):
    manager = app.start(local.profile(BOTH, **ECHO))

    assert (await manager.install_packages(["a"], ecosystem=written)).stdout == f"{meant} a\n"
    assert json.loads(await tools.install_packages(["a"], written))["stdout"] == f"{meant} a"
    assert logs("ak.sandbox.broker") == []


@pytest.mark.parametrize("policy", [{}, {"languages": ["python", "node"]}])
@pytest.mark.parametrize(("written", "meant"), [("javascript", "node"), ("js", "node"), ("Python", "python")])
async def test_a_language_may_go_by_a_common_name(app, logs, policy, written, meant):
    manager = app.start(subclass("EchoProvider", policy))

    assert (await manager.execute(code="1", language=written)).stdout == meant
    assert json.loads(await tools.run_code("1", written))["stdout"] == meant
    assert logs("ak.sandbox.broker") == []


async def test_another_name_does_not_get_round_the_policy(app, local):
    policy = {
        "strict": False,
        "languages": ["python"],
        "package_install": BOTH["package_install"] | {"deny": {"node": ["a"]}},
    }
    manager = app.start(local.profile(policy, **ECHO))

    with pytest.raises(SandboxPermissionDeniedError, match=r"package_install\.deny"):
        await manager.install_packages(["a"], ecosystem="npm")
    with pytest.raises(SandboxPermissionDeniedError, match="language 'node'"):
        await manager.execute(code="1", language="js")


async def test_a_language_that_the_policy_names_is_taken_as_written(app):
    manager = app.start(subclass("EchoProvider", {"languages": ["javascript", "node"]}))

    assert (await manager.execute(code="1", language="javascript")).stdout == "javascript"


async def test_a_language_that_has_its_own_runtime_is_taken_as_written(app, docker):
    runtimes = {name: ["sh", "-c", f"echo {name}"] for name in ("python", "node", "javascript")}
    manager = app.start(docker.profile(language_runtimes=runtimes))

    assert (await manager.execute(code="1", language="javascript")).stdout == "javascript\n"


@pytest.mark.parametrize(("written", "meant"), [("Docker", "docker"), ("kubernets", "kubernetes")])
def test_a_misspelt_type_is_blamed_before_the_keys_that_it_cannot_enforce(app, written, meant):
    with pytest.raises(ValidationError, match=f"'{written}'.*did you mean '{meant}'"):
        app.load({"type": written, "policy": AGED, meant: MIRROR})


def test_in_a_stock_config_a_misspelt_type_fails_when_it_is_built(app):
    app.load({"type": "Docker", "docker": {}}, enabled=True, deployment=None)

    with pytest.raises(SandboxConfigError, match=r"'Docker'.*did you mean 'docker'"):
        SandboxProviderFactory.get()
