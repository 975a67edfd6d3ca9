"""Sandboxes that wait to be claimed."""

import asyncio
import json
import logging
import subprocess
import sys
from pathlib import Path

import pytest

from ak_sandbox.errors import SandboxConfigError
from lab.app import run_python, sandbox_block, write_config
from lab.backends import Backend, docker_cli, started
from lab.servers import wait_until


@pytest.fixture(params=["bubblewrap", "docker", "kubernetes"])
def pooled(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def members(logs):
    """Waits until that many sandboxes have joined the pool, and gives their ids."""

    def warm():
        return [line.split()[-1] for line in logs("ak.sandbox.provider", logging.INFO) if "is warm" in line]

    return lambda count: wait_until(lambda: len(warm()) >= count and warm())


async def test_each_member_serves_one_conversation_and_is_replaced(app, pooled, members):
    manager = app.start(pooled.profile(warm_pool=2))
    ready = members(2)

    async def converse():
        app.new_user()
        result = await manager.execute(command="ls; touch mine")
        return manager.list_sessions()[0].sandbox_id, result.stdout

    ids, seen = zip(*await asyncio.gather(*(converse() for _ in range(3))), strict=True)

    assert len(set(ids)) == 3 and set(ready) < set(ids) and seen == ("", "", "")
    assert set(members(4)[2:]).isdisjoint(ids)


async def test_a_member_that_has_died_is_skipped(app, resident, members):
    manager = app.start(resident.profile(warm_pool=1))
    [member] = members(1)
    resident.remove(member)

    result = await manager.execute(command="echo fine")

    assert (result.stdout, result.notice) == ("fine\n", None) and await started(manager) != member


async def test_a_request_of_another_shape_gets_a_sandbox_of_its_own(app, docker, members):
    manager = app.start(docker.profile(warm_pool=1))
    [member] = members(1)
    manager._config.profiles["default"].policy.network_egress = "deny"

    assert await started(manager) != member


async def test_members_are_listed_and_outlast_the_idle_timeout(app, docker, members):
    manager = app.start(docker.profile(warm_pool=1) | {"idle_timeout": 3})
    [member] = members(1)

    await asyncio.sleep(7)
    listed = subprocess.run(
        [Path(sys.executable).with_name("ak-sandbox"), "ps", "--json"], capture_output=True
    )

    assert [found["id"] for found in json.loads(listed.stdout)["sandboxes"]] == [member]
    assert await started(manager) == member


async def test_a_pool_that_cannot_be_filled_warns_once_and_delays_no_call(app, docker, logs):
    manager = app.start(docker.profile(warm_pool=1, runtime="nonesuch"))

    with pytest.raises(Exception, match="nonesuch"):
        await manager.execute(command="true")
    await asyncio.sleep(2)

    assert len([line for line in logs("ak.sandbox.provider") if "warm sandbox" in line]) == 1


WORKER = """
import asyncio, json, os, sys, time
from agentkernel.core.base import Session
from agentkernel.sandbox import ExecutionManager
manager = ExecutionManager.get()
async def use():
    async with Session(str(os.getpid())):
        await manager.execute(command='true')
        print(manager.list_sessions()[0].sandbox_id, flush=True)
        await manager.destroy_session('default:default')
while 'sandbox_created' not in open('log').read():
    time.sleep(0.05)
time.sleep(2)
print(json.loads(open('log').readline())['sandbox_id'], flush=True)
"""


async def test_a_forked_worker_has_a_pool_of_its_own_and_each_goes_at_exit(app, docker):
    write_config(app.directory, sandbox_block(docker.profile(warm_pool=1), audit_log="log"))

    ran = run_python(WORKER + "if os.fork():\n    os.wait()\nasyncio.run(use())", app.directory)

    member, childs, parents = ran.stdout.split()
    assert parents == member != childs and docker.sandboxes() == set(), ran.stderr


async def test_what_a_crash_leaves_is_removed_as_idle(app, docker):
    profile = docker.profile(warm_pool=1) | {"idle_timeout": 2}
    write_config(app.directory, sandbox_block(profile, audit_log="log"))
    [member] = run_python(WORKER + "os._exit(1)", app.directory).stdout.split()
    assert docker_cli("inspect", "--format", "{{.State.Running}}", member) == "true"

    app.start(docker.profile() | {"idle_timeout": 2})

    await asyncio.to_thread(wait_until, lambda: member not in docker.sandboxes())


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        (Backend("kubernetes").profile(warm_pool=1) | {"identity": {"mode": "user"}}, "identity.mode: user"),
        (Backend("docker").profile(warm_pool=1, attach_to="x") | {"environment": "attached"}, "attach_to"),
        (Backend("docker").profile(warm_pool=-1), "warm_pool"),
        (Backend("docker").profile(warm_pool=1000), "at most 256"),
        (Backend("local_subprocess").profile(warm_pool=1), "cannot enforce warm_pool"),
    ],
)
def test_a_pool_that_cannot_be_kept_is_a_config_error(app, profile, message):
    with pytest.raises((SandboxConfigError, ValueError), match=message):
        app.load(profile)
