"""An agent installs and uses packages through the host's real tool path."""

import importlib.util

import pytest

from lab.agent import ScriptedAgent
from lab.packages import installers


@pytest.mark.parametrize("flavor", ["embedded", "thread"])
async def test_an_agent_installs_a_package_and_uses_it(app, local, index, flavor):
    app.load(local.profile({"package_install": {}}, package_installers=installers(index)), flavor=flavor)
    agent = ScriptedAgent()

    installed, used, rejected, denied, unknown = await agent.run(
        ("install_packages", {"packages": ["lab-greeter>=1.0"]}),
        ("run_code", {"code": "import lab_greeter, lab_words; print(lab_words.VERSION)"}),
        ("install_packages", {"packages": ["lab-words", "evil.zip[x]"]}),
        ("install_packages", {"packages": ["lab-pad"], "ecosystem": "node"}),
        ("install_packages", {"packages": ["lab-unknown"]}),
    )

    assert installed["exit_code"] == 0, installed
    assert installed.keys() == used.keys()
    assert used["stdout"] == "1.0\n"
    assert rejected["error"].startswith("package 1: ")
    assert "not permitted" in denied["error"]
    assert unknown["exit_code"] != 0
    assert importlib.util.find_spec("lab_greeter") is None
    assert "languages: python, bash; package ecosystems: python" in agent.prompt
    assert agent.tools["install_packages"].parameters_json_schema["required"] == ["packages"]


async def test_without_installs_there_is_no_tool_but_there_is_guidance(app, local):
    app.load(local.profile({"languages": ["bash"]}))
    agent = ScriptedAgent()

    (denied,) = await agent.run(("run_code", {"code": "print(1)"}))

    assert "install_packages" not in agent.tools
    assert "languages: bash; package ecosystems: none" in agent.prompt
    assert "do not work round it" in agent.prompt
    assert "language 'python' is not permitted" in denied["error"]
