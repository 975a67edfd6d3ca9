"""Later 0.9 releases of the host, played by an edited copy of this one."""

import pytest

from lab.app import run_python, sandbox_block, write_config
from lab.later_host import Host

LOAD = "import agentkernel; print(agentkernel.Config.get().sandbox.enabled)"
START = """
import logging
logging.getLogger("ak.sandbox").addFilter(lambda record: print(record.levelname, record.getMessage()))
from agentkernel.sandbox import ExecutionManager, tools
tools.get_sandbox_tools()
ExecutionManager.get()
tools.get_sandbox_tools()
"""


@pytest.fixture
def profile(local):
    return local.profile({"package_install": {}}, package_installers={"python": ["echo"]})


@pytest.fixture
def host(tmp_path, profile):
    return Host(tmp_path, profile)


def test_a_host_with_a_tool_of_its_own_under_our_name_stops_only_an_application_with_a_sandbox(host):
    host.append("sandbox/tools.py", "async def install_project(path): ...")
    script = f"{LOAD}; from agentkernel.sandbox import tools; print(tools.install_project.__module__)"

    enabled, disabled = host.run(LOAD), host.run(script, enabled=False)

    assert enabled.stdout == ""
    assert "SandboxConfigError" in (error := enabled.stderr.splitlines()[-1]) and "install_project" in error
    assert disabled.stdout.split() == ["False", "agentkernel.sandbox.tools"], disabled.stderr


def test_a_host_is_judged_by_what_it_has_and_not_by_its_number(host):
    host.append("__init__.py", "__version__ = '2.0.0'")

    result = host.run(START)

    assert (result.returncode, result.stdout) == (0, ""), result.stderr


@pytest.mark.parametrize(
    ("model", "part"),
    [("_SandboxPolicyConfig", "policy"), ("_SandboxLocalSubprocessConfig", "local_subprocess")],
)
def test_a_key_that_a_later_host_adds_stops_start_up_only_if_it_is_set(host, profile, model, part):
    host.edit("core/config.py", rf"class {model}\(BaseModel\):\n", r"\g<0>    max_gpus: int = 8\n")

    unset = host.run(START)
    restricted = host.run(START, profile | {part: profile[part] | {"max_gpus": 0}})

    assert unset.returncode == 0, unset.stderr
    assert f"{part}.max_gpus" in restricted.stderr and "cannot enforce" in restricted.stderr


@pytest.mark.parametrize(
    "changed",
    [
        {"ExecutionManager._submit_op": "sandbox/manager.py"},
        {
            "BrokerWorkerCore.run": "sandbox/broker/worker.py",
            "ExecutionManager._destroy_backend": "sandbox/manager.py",
        },
    ],
    ids=["one", "two"],
)
def test_one_warning_names_the_replaced_functions_that_have_changed(host, changed):
    for function, name in changed.items():
        through_docstring = rf'async def {function.partition(".")[2]}\(.*?""".*?"""\n'
        host.edit(name, through_docstring, r"\g<0>        self.calls = 1\n")

    result = host.run(START)

    assert result.returncode == 0, result.stderr
    (warning,) = result.stdout.splitlines()
    assert warning.startswith("WARNING ")
    candidates = ("ExecutionManager._submit_op", "ExecutionManager._destroy_backend", "BrokerWorkerCore.run")
    assert {function for function in candidates if function in warning} == set(changed)


def test_the_tested_host_gets_no_warning(tmp_path, profile):
    write_config(tmp_path, sandbox_block(profile))

    result = run_python(START, tmp_path)

    assert (result.returncode, result.stdout) == (0, ""), result.stderr


def test_our_tool_takes_the_tier_of_run_command(host):
    host.edit("core/model.py", r"class SystemTool\(BaseModel\):\n", r'\g<0>    tier: str = "read_only"\n')
    host.edit("sandbox/tools.py", "func=run_command", 'func=run_command, tier="commands"')
    script = """
        from agentkernel.sandbox import tools
        print([tool.tier for tool in tools.get_sandbox_tools() if tool.name == "install_packages"])
    """

    result = host.run(script)

    assert result.stdout.splitlines()[-1:] == ["['commands']"], result.stderr
