"""A replacement loses nothing when workers meet, when it fails half-way, or when the workspace is unusual."""

import asyncio
import hashlib
import json
import subprocess
import sys

import pytest
from agentkernel.sandbox.errors import SandboxPolicyError, SandboxProvisionError

from lab.backends import docker_cli
from lab.servers import wait_until
from test_attach import DENY, egress_keys, is_offline, restart, stored_id

# Makes packing the workspace take this many seconds.
SLOW_TAR = """printf '#!/bin/sh\\n[ "$1" = --version ] || sleep %d\\nexec /usr/bin/tar "$@"' >/usr/local/bin/tar; chmod +x /usr/local/bin/tar"""
WORKER = """
import asyncio, json, sys
from agentkernel.core.base import Session
from agentkernel.sandbox import ExecutionManager
async def main():
    manager, user = ExecutionManager.get(), Session(sys.argv[1])
    Session.current_session.set(user)
    user.get_non_volatile_cache().set("sandbox", json.loads(sys.argv[2]))
    print("ready", flush=True)
    input()
    print((await manager.execute(command="cat file")).stdout, manager.list_sessions()[0].sandbox_id)
asyncio.run(main())
"""


def successor(sandbox_id):
    return f"ak-sandbox-{hashlib.sha256(sandbox_id.encode()).hexdigest()[:16]}"


def wait_for_successor(sandbox_id):
    wait_until(lambda: docker_cli("ps", "--quiet", f"--filter=name={successor(sandbox_id)}"))


@pytest.fixture
def start_workers(app):
    """Starts workers that each continue the conversation once they are sent a line."""
    workers = []

    def start(count):
        (user,) = app.conversations
        command = [
            sys.executable,
            "-c",
            WORKER,
            user.id,
            json.dumps(user.get_non_volatile_cache().get("sandbox")),
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        workers.extend(subprocess.Popen(command, cwd=app.directory, **pipes) for _ in range(count))
        assert [worker.stdout.readline() for worker in workers] == ["ready\n"] * count
        return workers

    yield start
    for worker in workers:
        worker.kill()
        with worker:
            pass


def answers(workers):
    for worker in workers:
        worker.stdin.write("\n")
    return {worker.communicate(timeout=90)[0] for worker in workers}


async def test_workers_that_meet_make_one_replacement(app, resident, start_workers):
    await app.start(resident.profile()).upload("file", b"kept")
    manager = restart(app, resident.profile(DENY, hardened=True, **egress_keys(resident)))

    said = answers(start_workers(2))

    assert await manager.download("file") == b"kept"
    assert said == {f"kept {stored_id(manager)}\n"} and await is_offline(manager, resident)


async def test_a_slow_replacement_is_waited_for(app, docker, start_workers):
    await app.start(docker.profile()).execute(command=f"{SLOW_TAR % 14}; printf kept > file")
    manager = restart(app, docker.profile(hardened=True))

    said = answers(start_workers(2))

    assert await manager.download("file") == b"kept"
    assert (said, docker.sandboxes()) == ({f"kept {stored_id(manager)}\n"}, {stored_id(manager)})


async def test_a_replacement_whose_worker_was_killed_is_made_again(app, docker, start_workers):
    await app.start(docker.profile()).execute(command=f"{SLOW_TAR % 3}; printf kept > file")
    manager = restart(app, docker.profile(hardened=True))
    (worker,) = start_workers(1)
    worker.stdin.write("\n")
    wait_for_successor(stored_id(manager))
    worker.kill()

    assert await manager.download("file") == b"kept"
    assert docker.sandboxes() == {stored_id(manager)}


async def test_the_old_sandbox_is_kept_when_its_replacement_is_removed(app, docker):
    await app.start(docker.profile()).execute(command=f"{SLOW_TAR % 3}; printf kept > file")
    manager = restart(app, docker.profile(hardened=True))
    old, call = stored_id(manager), asyncio.create_task(manager.execute(command="true"))
    await asyncio.to_thread(wait_for_successor, old)

    docker.remove(successor(old))

    with pytest.raises(SandboxProvisionError):
        await call
    assert docker.sandboxes() == {old} and await manager.download("file") == b"kept"


@pytest.mark.parametrize(
    "oddity", ["truncate -s 200M sparse", "mknod device c 1 3", "mknod device c 1 3; rm /usr/bin/tar"]
)
async def test_holes_devices_and_a_missing_tar_are_no_obstacle(app, docker, oddity):
    made = await app.start(docker.profile()).execute(command=f"printf kept > file; {oddity}")
    assert (made.exit_code, made.stderr) == (0, "")

    result = await restart(app, docker.profile(hardened=True, workspace_mb=16)).execute(command="cat file")

    assert result.stdout == "kept" and "replaced" in result.notice


async def test_files_that_would_leave_no_memory_are_kept_where_they_are(app, kubernetes):
    fill = "printf kept > file; mkdir many; cd many; seq 90000 | xargs touch"
    await app.start(kubernetes.profile({"timeout": 90})).execute(command=fill)

    with pytest.raises(SandboxPolicyError, match="memory_mb"):
        await restart(app, kubernetes.profile({"memory_mb": 64}, hardened=True)).execute(command="true")

    assert await restart(app, kubernetes.profile()).download("file") == b"kept"
