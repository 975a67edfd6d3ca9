"""A sandbox that runs out of space, memory or processes says so, keeps its files and goes on working."""

import contextlib

import pytest
from agentkernel.sandbox import ExecutionManager
from agentkernel.sandbox.errors import SandboxError, SandboxTimeoutError

from lab.backends import docker_cli, running, started

READ_ONLY = {"fs_allow_write": ["/workspace"]}
# It starts a process, as most real work does.
READ = "import subprocess; print(subprocess.check_output(['cat', 'file'], text=True))"
SLEEPS = "for i in $(seq {}); do sleep 999 >/dev/null 2>&1 & done"
SPAWNS = """
import os
quiet = [(os.POSIX_SPAWN_OPEN, stream, '/dev/null', os.O_WRONLY, 0) for stream in (1, 2)]
for _ in range({}):
    os.posix_spawn('/bin/sleep', ['sleep', '999'], {{}}, file_actions=quiet)
"""


async def test_a_write_that_would_pass_the_memory_limit_finds_no_space(app, containers):
    manager = app.start(containers.profile(READ_ONLY | {"memory_mb": 128}, workspace_mb=44))
    await manager.upload("file", b"kept")

    for path in ("big", "/tmp/big", "/dev/shm/big"):
        result = await manager.execute(command=f"head -c 400000000 /dev/zero > {path}")
        assert "No space left" in result.stderr, result

    result = await manager.execute(code=READ)
    assert (result.stdout, result.notice) == ("kept\n", None)


async def test_a_full_workspace_refuses_an_upload_and_can_be_cleared(app, containers):
    manager = app.start(containers.profile({"timeout": 15}, workspace_mb=4))
    await manager.upload("file", b"kept")

    with pytest.raises((SandboxError, OSError), match="No space left") as refusal:
        await manager.upload("file", b"x" * 5_000_000)

    assert not isinstance(refusal.value, SandboxTimeoutError)
    result = await manager.execute(command="ls -A; head -c 5000000 /dev/zero > big; rm big; cp file copy")
    assert (result.stdout, result.exit_code) == ("file\n", 0) and "No space left" in result.stderr
    assert await manager.download("copy") == b"kept"


@pytest.mark.parametrize("action", ["stop", "restart"])
@pytest.mark.parametrize("resident_runner", [True, False])
async def test_a_restart_that_empties_the_workspace_gives_a_notice(app, docker, resident_runner, action):
    manager = app.start(docker.profile(READ_ONLY, resident_runner=resident_runner, workspace_mb=64))
    await manager.upload("file", b"lost")

    docker_cli(action, await started(manager))

    first, second = [await manager.execute(command="ls -A; touch new") for _ in range(2)]
    assert (first.stdout, second.stdout, second.notice) == ("", "new\n", None) and "files" in first.notice
    app.load(docker.profile(READ_ONLY, resident_runner=resident_runner, workspace_mb=64))
    assert (await ExecutionManager.get().execute(command="true")).notice is None


@pytest.mark.parametrize("action", [["stop"], ["rm", "--force"]], ids=["stopped", "removed"])
async def test_a_call_that_fails_says_that_the_files_were_lost(app, docker, action):
    manager = app.start(docker.profile(READ_ONLY | {"timeout": 3}, workspace_mb=64))

    docker_cli(*action, await started(manager))
    with pytest.raises(SandboxTimeoutError, match="files and packages are gone"):
        await manager.execute(command="sleep 99")

    docker_cli(*action, await started(manager))
    with pytest.raises(FileNotFoundError, match="files and packages are gone"):
        await manager.download("file")


async def starve(manager, count, shell, cause):
    """Starts sleeps until the limit. Whether that call or the next one meets it depends on the engine."""
    await manager.upload("file", b"kept")
    result = await manager.execute(
        **{"command": SLEEPS.format(count)} if shell else {"code": SPAWNS.format(count)}
    )
    if "background" not in (result.notice or ""):
        result = await manager.execute(code=READ)
    assert "background" in (result.notice or "") and cause in result.notice, result

    result = await manager.execute(code=READ)
    assert (result.stdout, result.notice) == ("kept\n", None)
    assert await running(manager, "sleep 999") == 0


@pytest.mark.parametrize("shell", [True, False])
async def test_background_processes_that_use_up_the_memory_are_killed(app, resident, shell):
    manager = app.start(resident.profile({"memory_mb": 160}, shell=shell))
    # A pod's runner races the kernel, and on a busy node loses about two times in five. A loss must name the limit.
    for _ in range(7 if resident.type == "kubernetes" else 0):
        try:
            return await starve(manager, 1500, shell, "memory_mb")
        except SandboxError as error:
            assert "memory_mb" in str(error)
            app.new_user()
    await starve(manager, 1500, shell, "memory_mb")


async def test_a_runner_that_is_killed_under_a_memory_limit_names_it(app, resident):
    manager = app.start(resident.profile({"memory_mb": 160}))

    with pytest.raises(SandboxError, match=r"runner was killed.*memory_mb"):
        await manager.execute(command="printf kept > file; kill -9 $PPID; sleep 999")

    assert (await manager.execute(code=READ)).stdout == "kept\n"


async def test_plain_exec_on_docker_kills_them_too(app, docker):
    manager = app.start(docker.profile({"memory_mb": 160, "timeout": 20}, resident_runner=False))
    # At the limit the kernel may reclaim pages for minutes and kill nothing, which also holds up the tests beside this one.
    for _ in range(3):
        with contextlib.suppress(SandboxTimeoutError):
            return await starve(manager, 1500, True, "memory_mb")
        await manager.destroy_session("default:default")
    await starve(manager, 1500, True, "memory_mb")


async def test_a_container_that_they_take_down_says_why_and_comes_back(app, resident):
    shell = resident.type == "kubernetes"
    manager = app.start(
        resident.profile({"memory_mb": 160, "timeout": 20}, shell=shell, resident_runner=False)
    )
    sleeps = {"command": SLEEPS.format(1500)} if shell else {"code": SPAWNS.format(1500)}

    # Whether that call or the next one meets the limit depends on the engine. The container
    # lives on if the kernel picks only sleeps to kill, so they are started until it does not.
    with pytest.raises(SandboxError, match="memory_mb"):
        for _ in range(10):
            # At the limit the kernel can hold a call up for longer than that call may take.
            for call in (sleeps, {"code": "pass"}):
                try:
                    await manager.execute(**call)
                except SandboxTimeoutError as error:
                    if "memory_mb" in str(error):
                        raise

    assert await running(manager, "sleep 999") == 0


@pytest.mark.parametrize("block", [{}, {"resident_runner": False}, {"hardened": True}], ids=str)
@pytest.mark.parametrize("shell", [True, False])
async def test_background_processes_that_use_up_the_pids_are_killed(app, docker, block, shell):
    await starve(app.start(docker.profile(pids_limit=40, shell=shell, **block)), 60, shell, "pids_limit")


async def test_background_processes_are_spared_when_a_call_alone_passes_the_limit(app, containers, sleeper):
    manager = app.start(containers.profile({"memory_mb": 96}))
    await manager.execute(command=f"{sleeper} >/dev/null 2>&1 &")

    result = await manager.execute(code="hog = [b'x' * 10**7 for _ in range(20)]")

    assert result.exit_code == 137 and "background" not in result.notice
    assert await running(manager, sleeper) == 1


@pytest.mark.parametrize("shell", [True, False])
async def test_a_workspace_that_was_made_unreadable_can_be_repaired(app, containers, shell):
    # Docker's root has the capability to ignore modes, and a pod's does not.
    profile = containers.profile(shell=shell, hardened=containers.type == "docker")
    await app.start(profile).execute(code="import os; open('file', 'w').write('kept'); os.chmod('.', 0)")
    app.load(profile)  # The next call needs a new runner, as after an idle spell.
    manager = ExecutionManager.get()

    repair = await manager.execute(code="import os; os.chmod('/workspace', 0o755)")

    assert repair.exit_code == 0, repair
    assert (await manager.execute(code=READ)).stdout == "kept\n"
