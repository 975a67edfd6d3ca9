"""Later 0.9 releases of the host, played by an edited copy of this one."""

import re
import shutil
from pathlib import Path

import agentkernel
import pytest

from lab.app import run_python, sandbox_block, write_config

LOAD = "import agentkernel; print(agentkernel.Config.get().sandbox.enabled)"
START = """
import logging
logging.getLogger("ak.sandbox").addFilter(lambda record: print(record.levelname, record.getMessage()))
from agentkernel.sandbox import ExecutionManager, tools
tools.get_sandbox_tools()
ExecutionManager.get()
tools.get_sandbox_tools()
"""
# The file, what the host adds to it, and what the refusal must name.
ADDITIONS = {
    "permission": ("sandbox/permission.py", "class SandboxPermissionGuard: ...", r"sandbox[./]permission"),
    "packages": ("sandbox/packages.py", "class PackageInstaller: ...", r"sandbox[./]packages"),
    "process": ("sandbox/providers/process.py", "class ProcessKiller: ...", r"providers[./]process"),
    "tool": ("sandbox/tools.py", "async def install_packages(packages): ...", "install_packages"),
}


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

    def run(self, source, **keys):
        write_config(self.directory, sandbox_block(self.profile, **keys))
        return run_python(source, self.directory, PYTHONPATH=str(self.package.parent))


@pytest.fixture
def profile(local):
    return local.profile({"package_install": {}}, package_installers={"python": ["echo"]})


@pytest.fixture
def host(tmp_path, profile):
    return Host(tmp_path, profile)


@pytest.mark.parametrize(("name", "source", "named"), ADDITIONS.values(), ids=ADDITIONS)
def test_a_host_that_has_its_own_version_of_our_work_stops_start_up(host, name, source, named):
    host.append(name, source)

    result = host.run(LOAD)

    assert result.stdout == ""
    assert re.search(f"SandboxConfigError.*{named}", result.stderr.splitlines()[-1]), result.stderr


def test_such_a_host_runs_an_application_with_no_sandbox_and_keeps_its_modules(host):
    for name, source, _ in ADDITIONS.values():
        host.append(name, source)
    script = f"""{LOAD}
from agentkernel.sandbox import packages, permission, tools
from agentkernel.sandbox.providers import process
for own in packages.PackageInstaller, permission.SandboxPermissionGuard, process.ProcessKiller, tools.install_packages:
    print(own.__module__.partition(".")[0])
"""

    result = host.run(script, enabled=False)

    assert result.stdout.split() == ["False", *["agentkernel"] * 4], result.stderr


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
