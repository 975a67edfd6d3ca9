"""The one wheel, in clean environments: with the oldest host, the newest Python, and other frameworks."""

import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from lab.app import run_python, sandbox_block, write_config
from lab.packages import installers
from lab.servers import unavailable

# Each builds an environment, with a share of the cores.
pytestmark = pytest.mark.timeout(900)

ROOT = Path(__file__).parents[1]
UV = Path(sys.executable).with_name("uv")
OLDEST = ["agentkernel[pydanticai]==0.9.0", "pydantic-settings==2.10.1"]
MAIN_JOB = """
import asyncio, json
from agentkernel.core.base import Session
from agentkernel.core.tool import SystemToolFactory
async def main():
    tools = {tool.name: tool.func for tool in SystemToolFactory.get_all()}
    async with Session("user"):
        await tools["install_packages"](["lab-words"])
        print(json.loads(await tools["run_code"]("import lab_words; print(lab_words.VERSION)"))["stdout"], end="")
asyncio.run(main())
"""
STOCK_JOB = """
import asyncio
from agentkernel.sandbox import ExecutionManager
print(hasattr(ExecutionManager, "install_packages"), asyncio.run(ExecutionManager.get().execute(code="print(1 + 1)")).stdout, end="")
"""
FRAMEWORKS = """
import asyncio, json
from agentkernel.langgraph import LangGraphToolBuilder
from agentkernel.openai import OpenAIModule
from agents import Agent
from agents.tool_context import ToolContext
async def main():
    agent, arguments = Agent(name="analyst", instructions="Help."), {"packages": ["lab-words"]}
    OpenAIModule([agent])
    tool = next(tool for tool in agent.tools if tool.name == "install_packages")
    context = ToolContext(None, tool_name=tool.name, tool_call_id="1", tool_arguments=json.dumps(arguments))
    lists = [name for name, field in tool.params_json_schema["properties"].items() if field.get("type") == "array"]
    print(lists, json.loads(await tool.on_invoke_tool(context, json.dumps(arguments)))["exit_code"])
    tool = next(tool for tool in LangGraphToolBuilder.bind([]) if tool.name == "install_packages")
    print(tool.tool_call_schema.model_json_schema()["required"], json.loads(await tool.ainvoke(arguments))["exit_code"])
asyncio.run(main())
"""


@pytest.fixture
def wheel():
    """The wheel that this environment was installed from, so never another checkout's or an older one."""
    origin = importlib.metadata.distribution("ak-sandbox").read_text("direct_url.json") or '{"url": ""}'
    path = Path(unquote(urlsplit(json.loads(origin)["url"]).path))
    return path if path.is_file() else unavailable("the installed wheel's file is not there; run make test")


def environment(path, version, *requirements):
    found = subprocess.run([ROOT / "scripts/find-python", version], capture_output=True, text=True)
    if found.returncode != 0:
        unavailable(found.stderr)
    subprocess.run([UV, "venv", "--quiet", "--python", found.stdout.strip(), path], check=True)
    subprocess.run([UV, "pip", "install", "--quiet", "--python", path, *requirements], check=True)
    return path / "bin/python"


@pytest.mark.parametrize(("version", "host"), [("3.12", OLDEST), ("3.13", ["agentkernel[pydanticai]"])])
def test_the_main_job_runs_on(tmp_path, wheel, version, host):
    plugins = ["pytest-asyncio", "pytest-timeout", "syrupy"]
    python = environment(tmp_path / "venv", version, wheel, *host, "pytest", *plugins)
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/temp"]
    smoke = [f"py_tests/test_{name}.py" for name in ("agent", "config", "guard", "sessions")]

    run = subprocess.run([python, "-m", "pytest", *options, *smoke], cwd=ROOT, capture_output=True, text=True)

    assert run.returncode == 0, run.stdout


@pytest.fixture
def application(tmp_path, local, index):
    """A directory outside the checkout, with a config that permits installs."""
    profile = local.profile({"package_install": {}}, package_installers=installers(index))
    return write_config(tmp_path / "application", sandbox_block(profile, enabled=True)).parent


def test_the_wheel_runs_the_main_job_and_uninstalls_to_a_stock_host(tmp_path, wheel, application):
    python = environment(tmp_path / "venv", "3.12", wheel)
    installed = run_python(MAIN_JOB, application, python=python, PYTHONPATH="")
    assert installed.stdout == "1.0\n", installed.stderr

    subprocess.run([UV, "pip", "uninstall", "--quiet", "--python", python, "ak-sandbox"], check=True)

    stock = run_python(STOCK_JOB, application, python=python, PYTHONPATH="")
    assert (stock.stdout, "Error" in stock.stderr) == ("False 2\n", False), stock.stderr


def test_it_works_from_a_target_directory_with_activate(tmp_path, wheel, application):
    python = environment(tmp_path / "venv", "3.12", "pip")
    subprocess.run(
        [python, "-m", "pip", "install", "--quiet", "--no-compile", "--target", tmp_path / "site", wheel],
        check=True,
    )

    run = run_python(
        f"import ak_sandbox; ak_sandbox.activate()\n{MAIN_JOB}",
        application,
        python=python,
        PYTHONPATH=str(tmp_path / "site"),
    )

    assert run.stdout == "1.0\n", run.stderr


def test_the_tool_binds_and_runs_in_the_openai_agents_sdk_and_langgraph(tmp_path, wheel, application):
    frameworks = ["openai-agents>=0.20", "langgraph~=1.2.10", "langchain~=1.3.10"]
    python = environment(tmp_path / "venv", "3.12", wheel, *frameworks)

    run = run_python(FRAMEWORKS, application, python=python, PYTHONPATH="", OPENAI_AGENTS_DISABLE_TRACING="1")

    assert run.stdout.splitlines() == ["['packages'] 0"] * 2, run.stderr
