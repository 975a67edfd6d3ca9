"""What is particular to the local provider."""

import asyncio
import os
import sys
from pathlib import Path

import pytest
from agentkernel.sandbox.errors import SandboxCapabilityError, SandboxProvisionError

from lab.packages import installers

BOTH = {"package_install": {"ecosystems": ["python", "node"]}}


async def test_without_installers_it_runs_the_applications_interpreter_and_warns(app, local, logs):
    manager = app.start(local.profile({"package_install": {}}))

    result = await manager.execute(code="import os, sys; print(sys.executable, os.listdir())")

    assert result.stdout == f"{sys.executable} []\n"
    assert (await manager.execute(code="kill -9 $$", language="bash")).exit_code == -9
    assert "NO isolation" in logs("ak.sandbox.provider")[0]
    with pytest.raises(SandboxCapabilityError, match="package_ecosystem:python"):
        await manager.install_packages(["lab-words"])


async def test_each_sandbox_has_its_own_packages(app, local, index):
    manager = app.start(local.profile(BOTH, package_installers=installers(index)))
    assert (await manager.install_packages(["lab-words"])).exit_code == 0
    assert (await manager.execute(command="python -c 'import lab_words'")).exit_code == 0

    app.new_user()

    assert "ModuleNotFoundError" in (await manager.execute(code="import lab_words")).stderr


async def test_npm_does_not_install_into_a_project_above_the_sandbox(app, local, index, tmp_path):
    (tmp_path / "package.json").write_text("{}")
    manager = app.start(local.profile(BOTH, package_installers=installers(index)))

    assert (await manager.install_packages(["lab-pad@^1"], ecosystem="node")).exit_code == 0

    assert (await manager.execute(command="node -p 'require(\"lab-pad\")'")).stdout == "1.2.0\n"
    assert not (tmp_path / "node_modules").exists()


@pytest.mark.parametrize(
    "installer", [[sys.executable, "-m", "pip"], [str(Path(sys.executable).with_name("uv")), "pip"]]
)
async def test_the_applications_own_installer_is_aimed_at_the_sandbox(
    app, local, index, installer, tmp_path, monkeypatch
):
    monkeypatch.setenv("PIP_TARGET", str(tmp_path / "elsewhere"))
    argv = [*installer, "install", "--no-cache", f"--index-url={index}/simple/"]
    manager = app.start(local.profile(BOTH, package_installers={"python": argv}))
    await manager.upload("pip.py", b"raise SystemExit('planted')")

    installed = await manager.install_packages(["lab-words"])

    assert installed.exit_code == 0, installed
    assert (
        "/ak-sandbox-" in (await manager.execute(code="import lab_words; print(lab_words.__file__)")).stdout
    )


async def test_a_deleted_environment_is_made_again(app, local, index):
    manager = app.start(local.profile(BOTH, package_installers=installers(index)))
    await manager.execute(command="rm -rf .venv")

    assert "/ak-sandbox-" in (await manager.execute(command="command -v pip")).stdout


async def test_a_missing_installer_is_a_result(app, local):
    manager = app.start(local.profile(BOTH, package_installers={"python": ["no-such-installer"]}))

    result = await manager.install_packages(["lab-words"])

    assert (result.exit_code, "no-such-installer" in result.stderr) == (127, True)


async def test_destroy_removes_the_directory_and_background_processes(app, local, workdir, sleeper):
    manager = app.start(local.profile())
    process = int((await manager.execute(command=f"mkdir -m 500 locked; setsid {sleeper} & echo $!")).stdout)

    await manager.destroy_session("default:default")

    assert os.listdir(workdir) == []
    assert (await asyncio.to_thread(os.system, f"grep -qs sleep /proc/{process}/cmdline")) != 0


async def test_an_unusable_workdir_is_named(app, local):
    manager = app.start(local.profile(workdir="/dev/null/sandboxes"))

    with pytest.raises(SandboxProvisionError, match=r"local_subprocess\.workdir"):
        await manager.execute(command="true")


async def test_a_sandbox_that_is_used_often_or_for_long_is_not_idle(app, local, workdir):
    manager = app.start(local.profile() | {"idle_timeout": 2})
    await manager.execute(command="true")
    (abandoned,) = workdir.iterdir()
    app.new_user()
    long_call = asyncio.create_task(manager.execute(command="touch file; sleep 6; ls"))
    app.new_user()
    await manager.upload("file", b"kept")

    # Neither this nor the sleep changes a directory, whose own time would tell.
    while abandoned.exists() or not long_call.done():
        assert await manager.download("file") == b"kept"
        await asyncio.sleep(0.2)

    assert long_call.result().stdout == "file\n"
