"""One user cannot take the worker down by memory, disk or descriptors, and no sandbox outlives its deployment."""

import asyncio
import json
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from agentkernel.sandbox import SandboxPolicy, SandboxPrincipal
from agentkernel.sandbox.factory import SandboxProviderFactory

from lab.app import run_python, sandbox_block, write_config
from lab.backends import call_in_flight, docker_cli, started
from lab.servers import unavailable, wait_until
from test_cli import run_cli

MEGABYTE = 1 << 20

CONVERSATIONS = """
import asyncio, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, {hard}))
from agentkernel.core.base import Session
from agentkernel.sandbox import ExecutionManager

async def each(users, action):
    for user in users:
        Session.current_session.set(user)
        await action(ExecutionManager.get())

async def main():
    users, made = [Session(str(number)) for number in range({count})], []
    async def write(manager):
        assert (await manager.execute(command=f"echo {{Session.current().id}} > file")).exit_code == 0
        made.append(Session.current())
    async def read(manager):
        assert (await manager.execute(command="cat file")).stdout.strip() == Session.current().id
    try:
        await each(users, write)
    except Exception as error:
        print(error)
    await each(made[::10], read)
    own_files = [open("/dev/null") for _ in range(50)]
    await each(users, lambda manager: manager.destroy_session("default:default"))
    print(len(made))

asyncio.run(main())
"""


def test_500_conversations_work_under_a_soft_limit_of_1024_files(app, bubblewrap):
    app.load(bubblewrap.profile())

    run = run_python(CONVERSATIONS.format(hard=8192, count=500), app.directory)

    assert run.stdout == "500\n", run.stderr


def test_at_a_hard_limit_the_error_names_it_and_the_rest_go_on(app, bubblewrap):
    app.load(bubblewrap.profile())

    run = run_python(CONVERSATIONS.format(hard=1024, count=500), app.directory)

    assert run.returncode == 0, run.stderr
    error, made = run.stdout.splitlines()
    assert "limit of 1024 open files" in error and "LimitNOFILE" in error and int(made) > 200


async def test_what_bubblewrap_writes_to_tmp_is_on_disk(app, bubblewrap, workdir):
    manager = app.start(bubblewrap.profile())

    result = await manager.execute(
        command="head -c 5000000 /dev/zero > /tmp/large; cat /proc/1/oom_score_adj"
    )

    assert [path.stat().st_size for path in workdir.glob("*/tmp/large")] == [5_000_000]
    assert int(result.stdout) > int(Path("/proc/self/oom_score_adj").read_text())


@pytest.fixture
def small_disk(workdir, tmp_path):
    """Puts `workdir` on a file system of 1 GB, whose reserve is 100 MB."""
    with (image := tmp_path / "disk").open("wb") as file:
        file.truncate(1000 * MEGABYTE)
    script = f"mkfs.ext4 -q -m 0 {image} && mount -o loop {image} {workdir} && rmdir {workdir}/lost+found || mount -t tmpfs -o size=1000m disk {workdir}"
    if subprocess.run(script, shell=True, capture_output=True).returncode:
        unavailable("mounting a file system needs root")
    yield workdir
    subprocess.run(["umount", "--lazy", workdir], check=True)
    image.unlink()


# Each writes at about 200 MB a second, so that the outcome does not depend on how busy the machine is.
WRITERS = {
    "one file": "file = open('large', 'wb')\nwhile True: file.write(bytes(1 << 20)); time.sleep(0.005)",
    "small files": "for number in range(10**6): open(f'/tmp/large{number}', 'wb').write(bytes(1 << 19)); time.sleep(0.0025)",
}


@pytest.mark.parametrize("writer", WRITERS)
async def test_a_sandbox_that_fills_the_disk_is_stopped_and_told(app, small_disk, bubblewrap, writer):
    manager = app.start(bubblewrap.profile())
    hog = app.conversations[0]

    for attempt in range(2):
        result = await manager.execute(
            code=f"import time\n{WRITERS[writer]}".replace("large", f"large{attempt}-")
        )
        assert result.exit_code != 0 and "the disk is nearly full" in result.notice, result

    assert shutil.disk_usage(small_disk).free > 50 * MEGABYTE
    app.new_user()
    other = await manager.execute(command="head -c 5000000 /dev/zero > file")
    assert (other.exit_code, other.notice) == (0, None)
    app.switch_to(hog)
    await manager.execute(command="rm -f large* /tmp/large*")
    for _ in range(50):
        if (result := await manager.execute(command="head -c 50000000 /dev/zero > file")).exit_code == 0:
            break
        await asyncio.sleep(0.1)
    assert result.exit_code == 0, result


@pytest.fixture
def container_on_a_small_disk(docker, engine, tmp_path):
    """A sandbox's container whose workspace is a file system of 1 GB. The engine's own disk is too large to fill."""
    with (image := tmp_path / "disk").open("wb") as file:
        file.truncate(1000 * MEGABYTE)
    script = f"mkfs.ext4 -q -m 0 {image} && losetup --find --show {image}"
    device = subprocess.run(script, shell=True, capture_output=True, text=True).stdout.strip()
    device or unavailable("a loop device needs root")
    mount = f"--mount=destination=/workspace,volume-opt=type=ext4,volume-opt=device={device}"
    container = docker_cli("run", "--detach", "--workdir=/workspace", mount, engine, "sleep", "infinity")
    yield container
    docker_cli("rm", "--force", "--volumes", container)
    subprocess.run(["losetup", "--detach", device], check=True)
    image.unlink()


@pytest.mark.parametrize("is_background", [False, True], ids=["in a call", "after its runner has gone"])
async def test_a_container_that_fills_the_disk_is_stopped_and_told(
    app, docker, container_on_a_small_disk, is_background
):
    def inside(command):
        return docker_cli("exec", container_on_a_small_disk, "sh", "-c", command)

    app.load(docker.profile(runner_idle_timeout=0.1))
    provider = SandboxProviderFactory.get("default")
    sandbox = await provider.attach(
        container_on_a_small_disk, principal=SandboxPrincipal(subject="agent"), policy=SandboxPolicy()
    )
    await sandbox.upload_file("writer.py", f"import time\n{WRITERS['one file']}".encode())

    if is_background:
        script = "until [ -e go ]; do sleep 0.1; done; python writer.py; touch ended"
        await sandbox.execute_command(f"({script}) >/dev/null 2>&1 &")
        runners = "cat /proc/[0-9]*/comm 2>/dev/null | grep -c ak-runner; true"
        await asyncio.to_thread(wait_until, lambda: int(inside(runners)) < 2)
        inside("touch go; until [ -e ended ]; do sleep 0.1; done")
    result = await sandbox.execute_command("true" if is_background else "python writer.py")

    assert "the disk is nearly full" in result.notice
    assert int(inside("df --block-size=1M --output=avail /workspace").split()[-1]) > 50


async def test_a_disk_cannot_be_taken_in_one_step(app, small_disk, bubblewrap):
    result = await app.start(bubblewrap.profile()).execute(command="fallocate -l 950M large")

    assert result.exit_code != 0 and shutil.disk_usage(small_disk).free > 500 * MEGABYTE


LEAVE_ONE = """
import asyncio
from agentkernel.core.base import Session
from agentkernel.sandbox import ExecutionManager
Session.current_session.set(Session("conversation"))
manager = ExecutionManager.get()
asyncio.run(manager.execute(command="true"))
print(manager.list_sessions()[0].sandbox_id)
"""


@pytest.mark.parametrize("remover", ["worker", "gc"])
async def test_what_a_deployment_leaves_when_it_moves_goes_at_its_own_limit(
    app, each_provider, tmp_path, remover
):
    def leave(release, idle_timeout):
        write_config(
            tmp_path / release,
            sandbox_block(each_provider.profile() | {"idle_timeout": idle_timeout}, deployment=None),
        )
        run = run_python(LEAVE_ONE, tmp_path / release)
        return run.stdout.strip() or pytest.fail(run.stderr)

    def exists(sandbox_id):
        return (
            Path(sandbox_id).exists()
            if each_provider.type == "local_subprocess"
            else sandbox_id in each_provider.sandboxes()
        )

    if (each_provider.type, remover) == ("local_subprocess", "gc"):
        pytest.skip("gc does not list the local provider's directories")
    patient, brief = leave("release-1", 3600), leave("release-2", 1)
    try:
        if remover == "worker":
            app.start(each_provider.profile() | {"idle_timeout": 4}, deployment=None)
            await asyncio.to_thread(wait_until, lambda: not exists(brief))
        else:
            app.load(each_provider.profile(), deployment=None)
            await asyncio.to_thread(wait_until, lambda: run_cli(app, "gc") and not exists(brief))
        assert exists(patient)
    finally:
        shutil.rmtree(patient) if each_provider.type == "local_subprocess" else each_provider.remove(patient)


async def test_a_raised_idle_timeout_reaches_a_container_that_is_used(app, resident):
    manager = app.start(resident.profile() | {"idle_timeout": 3})
    await manager.upload("file", b"kept")
    conversation = app.conversations[0]
    manager = app.start(resident.profile() | {"idle_timeout": 600})
    app.switch_to(conversation)
    await started(manager)

    await asyncio.sleep(13)

    result = await manager.execute(command="cat file")
    assert (result.stdout, result.notice) == ("kept", None)


@pytest.mark.parametrize("each_provider", ["local", "bubblewrap"], indirect=True)
async def test_a_fork_during_a_call_does_not_keep_its_sandbox_in_use(app, each_provider, workdir):
    manager = app.start(each_provider.profile() | {"idle_timeout": 2})
    call = await call_in_flight(manager, each_provider, "sleep 1")
    if (child := os.fork()) == 0:
        time.sleep(120)
        os._exit(0)
    try:
        await call
        await asyncio.to_thread(wait_until, lambda: not list(workdir.iterdir()))
    finally:
        os.kill(child, 9)
        os.waitpid(child, 0)


@pytest.mark.parametrize("then", ["call", "destroy", "nothing"])
async def test_deleting_a_bubblewrap_directory_ends_its_processes(app, bubblewrap, workdir, sleeper, then):
    manager = app.start(bubblewrap.profile())
    await manager.execute(command=f"{sleeper} &")
    shutil.rmtree(workdir / manager.list_sessions()[0].sandbox_id)

    def is_running():
        return subprocess.run(["pgrep", "-fx", sleeper], capture_output=True).returncode == 0

    if then == "call":
        result = await manager.execute(command="touch file")
        assert result.exit_code == 0 and "recreated empty" in result.notice
    elif then == "destroy":
        await manager.destroy_session("default:default")
    wait_until(lambda: not is_running(), patience=20)


async def test_a_pool_that_cannot_fill_is_warned_of_once(app, bubblewrap, logs, tmp_path):
    (tmp_path / "file").touch()
    app.start(bubblewrap.profile(warm_pool=8, workdir=str(tmp_path / "file/below")))

    await asyncio.to_thread(wait_until, lambda: logs("ak.sandbox.provider"))
    await asyncio.sleep(1.5)

    (warning,) = logs("ak.sandbox.provider")
    assert "could not keep a warm sandbox" in warning


@pytest.mark.parametrize(("is_written_again", "exit_code"), [(True, 0), (False, 1)])
def test_a_line_that_a_full_disk_cut_short_is_no_loss_once_it_is_written_again(
    app, local, audit_log, is_written_again, exit_code
):
    def line(name, **fields):
        event = {
            "v": 1,
            "time": "2026-01-01T00:00:00Z",
            "event": name,
            "profile": "default",
            "outcome": "succeeded",
        }
        return json.dumps(event | fields, separators=(",", ":"))

    install = line("install_packages", ecosystem="python", installed=[])
    audit_log.path.write_text("\n".join([install[:80], line("destroy"), *[install] * is_written_again]))
    app.load(local.profile(), **audit_log.keys)

    assert run_cli(app, "audit")[0] == exit_code
