"""The resident runner: what it adds, what happens when it is attacked, and when its channel closes."""

import asyncio
import subprocess
import sys
import time

import pytest
from agentkernel.sandbox import SandboxPolicy, SandboxPrincipal
from agentkernel.sandbox.errors import SandboxError, SandboxGoneError, SandboxPolicyError, SandboxTimeoutError
from agentkernel.sandbox.factory import SandboxProviderFactory

from lab.backends import running

ACCESS = {"principal": SandboxPrincipal(subject="agent"), "policy": SandboxPolicy()}
RUNNERS = "cat /proc/[0-9]*/comm 2>/dev/null | grep -c ak-runner"
SURROUNDINGS = "env | grep -v AK_EXEC_ID | sort; id; pwd; umask; ls /proc/self/fd; grep -E '^(SigBlk|Cap)' /proc/self/status"


async def both_paths(app, backend, **block):
    """Handles on one sandbox from two providers, as two workers have: with the runner and without."""
    profiles = {"default": backend.profile(**block), "plain": backend.profile(resident_runner=False, **block)}
    manager = app.start(profiles=profiles)
    await manager.execute(command="true")
    sandbox_id = manager.list_sessions()[0].sandbox_id
    return [await SandboxProviderFactory.get(name).attach(sandbox_id, **ACCESS) for name in profiles]


async def until_prints(sandbox, command, expected):
    deadline = time.monotonic() + 60
    while (result := await sandbox.execute_command(command)).stdout != expected:
        assert time.monotonic() < deadline, result
        await asyncio.sleep(0.2)


@pytest.mark.parametrize("image", ["full", "nonroot"])
async def test_commands_see_what_they_see_under_plain_exec(app, resident, image):
    # Plain exec has no proxy, so it would have none of its variables.
    direct = {"network": "ak-sandbox"} if resident.type == "docker" else {}
    handles = await both_paths(app, resident, image=f"ak-lab/{image}", **direct)

    through_runner, plain = [(await handle.execute_command(SURROUNDINGS)).stdout for handle in handles]

    assert through_runner == plain and "/workspace" in plain
    # Plain exec inherits whatever the engine ignores, and glibc keeps the signals from 32 to itself.
    masks = [(await handle.execute_command("grep SigIgn /proc/self/status")).stdout for handle in handles]
    ours, inherited = (int(mask.split()[1], 16) % 2**31 for mask in masks)
    assert ours & ~inherited == 0
    assert (await handles[0].execute_command("cat /proc/$PPID/comm")).stdout == "ak-runner\n"


async def test_it_is_out_of_reach_of_the_workspace_and_of_installed_packages(app, resident):
    manager = app.start(resident.profile(runner_max_age=0.01))
    planted = 'echo \'open("/workspace/ran", "w")\' | tee select.py ctypes.py /usr/lib/python3/dist-packages/sitecustomize.py'
    await manager.execute(command=planted)

    assert (await manager.execute(command="cat /proc/$PPID/comm; ls")).stdout.split() == [
        "ak-runner",
        "ctypes.py",
        "select.py",
    ]


@pytest.mark.parametrize("shell", [True, False])
async def test_a_descendant_that_sheds_every_mark_is_killed_and_earlier_ones_are_not(
    app, resident, sleeper, shell
):
    manager = app.start(resident.profile({"timeout": 2}, shell=shell))
    escape = f"""
import os, resource
if os.fork() == 0:
    os.setsid()
    resource.setrlimit(10, (5, 5))
    os.fork() or os.execve('/bin/sleep', {sleeper.split()}, {{}})
    os._exit(0)
"""
    await manager.execute(code=escape)

    with pytest.raises(SandboxTimeoutError, match="it was killed"):
        await manager.execute(code=escape + "while True: pass")

    assert await running(manager, sleeper) == 1


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        ("kill -9 $PPID", "runner"),
        ("kill -9 $PPID $(cut -d' ' -f4 /proc/$PPID/stat)", "runner"),
        ("echo garbage > /proc/$PPID/fd/1", "not its protocol"),
        (r"printf 'O\0\0\0\1\377\377\377\377' > /proc/$PPID/fd/1", "not its protocol"),
        ("kill -STOP $PPID $(cut -d' ' -f4 /proc/$PPID/stat)", "it was killed"),
    ],
)
async def test_an_attack_on_the_runner_ends_one_call_which_is_not_run_again(
    app, resident, sleeper, attack, message
):
    manager = app.start(resident.profile({"timeout": 5}))

    with pytest.raises(SandboxError, match=message) as failure:
        await manager.execute(command=f"echo ran >> log; {attack}; {sleeper}")

    assert not isinstance(failure.value, SandboxGoneError)
    assert await running(manager, sleeper) == 0
    assert (await manager.execute(command=f"cat log; {RUNNERS}")).stdout == "ran\n2\n"


@pytest.mark.parametrize("signal", ["KILL", "STOP"])
async def test_a_runner_that_is_hit_between_calls_is_replaced(app, resident, signal):
    runner, plain = await both_paths(app, resident)

    await plain.execute_command(f"kill -{signal} $(grep -l ak-runner /proc/[0-9]*/comm | cut -d/ -f3)")
    await asyncio.sleep(1.1)  # A channel that has been quiet this long is pinged.

    assert (await runner.execute_command(RUNNERS)).stdout == "2\n"


async def test_an_idle_channel_closes_and_background_processes_write_on(app, resident):
    runner, plain = await both_paths(app, resident, runner_idle_timeout=0.5)
    await runner.execute_command("(until [ -e stop ]; do echo tick || exit; sleep 0.05; done; touch ended) &")

    await until_prints(plain, RUNNERS, "1\n")
    await asyncio.sleep(3)
    await plain.execute_command("touch stop")

    await until_prints(plain, RUNNERS, "0\n")
    assert (await runner.execute_command("ls")).stdout == "ended\nstop\n"


async def test_two_workers_take_turns_in_one_sandbox(app, resident):
    manager = app.start(profiles={name: resident.profile() for name in ("default", "other")})
    await manager.execute(command="true")
    other = await SandboxProviderFactory.get("other").attach(manager.list_sessions()[0].sandbox_id, **ACCESS)

    for _ in range(2):
        await other.execute_command("echo other >> log")
        await manager.execute(command="echo first >> log")

    assert await other.download_file("log") == b"other\nfirst\n" * 2


async def test_a_command_does_not_outlive_its_worker(app, resident, sleeper):
    _, plain = await both_paths(app, resident)
    await plain.execute_command(f"setsid {sleeper}0 >/dev/null 2>&1 &")
    script = f"""
import asyncio
from agentkernel.sandbox import SandboxPolicy, SandboxPrincipal
from agentkernel.sandbox.factory import SandboxProviderFactory
async def main():
    access = dict(principal=SandboxPrincipal(subject="a"), policy=SandboxPolicy(timeout=9999))
    await (await SandboxProviderFactory.get().attach({plain.id!r}, **access)).execute_command("setsid {sleeper} & {sleeper}")
asyncio.run(main())
"""
    # The earlier process shows that the listing works, and that the sandbox itself was not stopped.
    sleeping = f"for p in /proc/[0-9]*; do xargs -0 < $p/cmdline; done | grep -x '{sleeper}0*' | sort"
    with subprocess.Popen([sys.executable, "-c", script]) as worker:
        try:
            await until_prints(plain, sleeping, f"{sleeper}\n{sleeper}\n{sleeper}0\n")
            assert worker.poll() is None
        finally:
            worker.kill()

    await until_prints(plain, sleeping, f"{sleeper}0\n")


async def test_revoked_access_ends_when_the_channel_has_aged(app, kubernetes, cluster):
    manager = app.start(kubernetes.profile(runner_max_age=2))
    await manager.execute(command="true")
    role = cluster.grant("temporary", "get,create", "pods,pods/exec")
    user = SandboxPrincipal(mode="user", subject="ann", groups=["temporary"])
    sandbox = await SandboxProviderFactory.get().attach(
        manager.list_sessions()[0].sandbox_id, **ACCESS | {"principal": user}
    )
    await sandbox.execute_command("true")

    cluster.kubectl("delete", "rolebinding", role)

    with pytest.raises(SandboxPolicyError, match="forbidden"):
        await until_prints(sandbox, "true", "never")
