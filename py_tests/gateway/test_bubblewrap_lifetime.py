"""Installs into a bubblewrap sandbox, what outlasts its worker, and that nothing outlasts its removal."""

import asyncio
import subprocess
import sys

import pytest
from agentkernel.sandbox import SandboxPolicy, SandboxPrincipal
from agentkernel.sandbox.errors import SandboxGoneError
from test_installs import receipt

from ak_sandbox.deployment import profiles
from lab.backends import started
from lab.projects import SEALED, output
from lab.servers import wait_until

ACCESS = {"principal": SandboxPrincipal(subject="test"), "policy": SandboxPolicy(network_egress="deny")}
WORKER = """
import asyncio, sys
from agentkernel.core.base import Session
from agentkernel.sandbox import ExecutionManager

async def main():
    async with Session("user"):
        manager = ExecutionManager.get()
        await manager.install_packages(["lab-app"])
        await manager.execute(command=f"printf kept > file; setsid {sys.argv[1]} &")
        print(manager.list_sessions()[0].sandbox_id, flush=True)
        await manager.execute(command=f"{sys.argv[1]}0")

asyncio.run(main())
"""


def is_running(command):
    return subprocess.run(["pgrep", "-fx", f"{command}0?"], capture_output=True).returncode == 0


async def test_vetted_packages_and_builds_come_in_and_a_command_gets_none(gateway, upstream, bubblewrap):
    upstream.add_both("lab-lib", "1.0.0")
    upstream.add_buildable(
        "lab-app", "1.0", "FACTS['files'] = os.path.exists('/workspace/file')", requires=["lab-lib"]
    )
    manager = gateway({"build_from_source": True}, backend=bubblewrap, policy=SEALED)
    await manager.upload("file", b"")

    direct = await manager.execute(
        command=f"pip install --retries 0 -i {upstream.registries['python']} lab-lib"
    )
    assert direct.exit_code != 0 and upstream.requests == []

    assert receipt(await manager.install_packages(["lab-app"])) == ["lab-app 1.0", "lab-lib 1.0.0"]
    assert (
        await output(manager, "python -c 'import lab_app, lab_lib; print(lab_app.FACTS)'")
        == "{'files': False}"
    )
    if (await manager.execute(command="npm --version")).exit_code == 0:
        assert receipt(await manager.install_packages(["lab-lib"], ecosystem="node")) == ["lab-lib 1.0.0"]
    # The store may have a sandbox of its own there for a moment.
    await asyncio.to_thread(wait_until, lambda: len(bubblewrap.sandboxes()) == 1)


async def test_files_and_packages_outlast_a_worker_that_is_killed_and_processes_do_not(
    app, gateway, upstream, bubblewrap, sleeper
):
    upstream.add_wheel("lab-app", "1.0")
    gateway(backend=bubblewrap, policy=SEALED)
    with subprocess.Popen(
        [sys.executable, "-c", WORKER, sleeper], stdout=subprocess.PIPE, text=True
    ) as worker:
        sandbox_id = worker.stdout.readline().strip()
        await asyncio.to_thread(wait_until, lambda: is_running(f"{sleeper}0"))
        worker.kill()
    await asyncio.to_thread(wait_until, lambda: not is_running(sleeper))

    provider = profiles.provider("default")
    handles = await asyncio.gather(*(provider.attach(sandbox_id, **ACCESS) for _ in range(4)))
    results = [
        await handle.execute_command("python -c 'import lab_app' && cat file; readlink /proc/self/ns/pid")
        for handle in handles
    ]

    assert len({result.stdout for result in results}) == 1 and results[0].stdout.startswith("kept")
    await provider.destroy(sandbox_id)
    with pytest.raises(SandboxGoneError):
        await provider.attach(sandbox_id, **ACCESS)


async def test_another_worker_shares_its_processes_and_can_destroy_all_of_it(
    app, gateway, bubblewrap, sleeper
):
    manager = gateway(backend=bubblewrap, policy=SEALED)
    sandbox_id, first = await started(manager), profiles.provider("default")
    deep = "import os\nfor _ in range(20000): os.mkdir('a'); os.chdir('a')"
    await manager.execute(code=deep)
    await manager.execute(command=f"{sleeper} & (while :; do : > busy$((n += 1)); rm -f busy*; done) &")
    other = type(first)(first._block)

    assert (
        sleeper
        in (
            await (await other.attach(sandbox_id, **ACCESS)).execute_command(
                "tr '\\0' ' ' < /proc/$(pgrep -x sleep)/cmdline"
            )
        ).stdout
    )
    await other.destroy(sandbox_id)

    assert bubblewrap.sandboxes() == set() and not is_running(sleeper)
    assert "recreated" in (await manager.execute(command="true")).notice


async def test_an_idle_one_goes_with_its_processes(app, bubblewrap, sleeper):
    manager = app.start(bubblewrap.profile() | {"idle_timeout": 1})
    await manager.execute(command=f"{sleeper} & sleep 4; touch file")
    assert len(bubblewrap.sandboxes()) == 1

    await asyncio.to_thread(wait_until, lambda: not bubblewrap.sandboxes())

    assert not is_running(sleeper)


@pytest.mark.parametrize("sandbox_id", ["..", "/etc", "ak-bwrap-1-../victim", "victim", ""])
async def test_an_id_cannot_name_another_folder(app, bubblewrap, workdir, sandbox_id):
    app.load(bubblewrap.profile())
    (workdir / "victim").mkdir()

    await profiles.provider("default").destroy(sandbox_id)

    with pytest.raises(SandboxGoneError):
        await profiles.provider("default").attach(sandbox_id, **ACCESS)
    (workdir / "victim").rmdir()
