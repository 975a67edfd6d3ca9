"""The one wheel, in clean environments: with the oldest host, and the newest Python."""

import subprocess

import pytest

from lab.app import run_python, sandbox_block, write_config
from lab.environments import ROOT, UV, environment
from lab.packages import installers

# Each builds an environment, with a share of the cores.
pytestmark = pytest.mark.timeout(900)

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
