"""No sandbox or command is left behind, on any flavor, and with no `gc`."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from agentkernel.sandbox.errors import SandboxGoneError

import test_docker_engine
import test_fleet
from lab.app import run_python, sandbox_block, write_config
from lab.backends import call_in_flight, started
from lab.fleet import Fleet
from lab.servers import wait_until
from lab.sharing import DEPLOYMENT

services = test_fleet.services
address, dial, environment, tap = (
    test_docker_engine.address,
    test_docker_engine.dial,
    test_docker_engine.environment,
    test_docker_engine.tap,
)

QUEUE = pytest.param("queue", marks=pytest.mark.queue)
APPLICATION = """
import asyncio, sys
from agentkernel.core.base import Session
from agentkernel.sandbox import ExecutionManager
Session.current_session.set(Session("conversation"))
asyncio.run(ExecutionManager.get().execute(command=sys.argv[1]))
print("done", flush=True)
sys.stdin.read()
"""


class Site:
    """A deployment on one flavor."""

    def __init__(self, app, flavor, fleet):
        self.app, self.flavor, self.fleet, self.processes = app, flavor, fleet, []

    def start(self, profiles, sweep_interval=1):
        """Gives a manager in this process. On the queue it has a new worker."""
        if self.fleet:
            self.fleet.broker["sweep_interval"] = sweep_interval
            self.fleet.start_worker(profiles)
        return self.app.start(
            profiles=profiles, broker=self.fleet.broker if self.fleet else {"flavor": self.flavor}
        )

    async def run_elsewhere(self, profile, command, *, wait):
        """Gives the process that runs `command`: a queue worker, or else another application."""
        if self.fleet:
            manager = self.start({"default": profile}, sweep_interval=999)  # It must leave its sandbox.
            await manager.execute(command=command, wait=60 if wait else 0)
            self.app.conversations.pop()
            return self.fleet.workers[-1]
        write_config(self.app.directory, sandbox_block(profile, flavor=self.flavor))
        process = subprocess.Popen(
            [sys.executable, "-c", APPLICATION, command], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.processes.append(process)
        assert not wait or process.stdout.readline() == b"done\n"
        return process


@pytest.fixture(params=["embedded", "thread", QUEUE])
def site(request, app, tmp_path):
    fleet = Fleet(request.getfixturevalue("services"), tmp_path) if request.param == "queue" else None
    site = Site(app, request.param, fleet)
    yield site
    for process in site.processes:
        process.kill()
        process.communicate()
    if fleet:
        fleet.stop()


def sandboxes(backend):
    if backend.type == "local_subprocess":
        return set(map(str, Path(backend.block["workdir"]).iterdir()))
    return backend.sandboxes()


async def until(condition):
    """Looks seldom, since each look at an engine or a cluster starts a program."""
    deadline = time.monotonic() + 45
    while not await asyncio.to_thread(condition):
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.5)


def is_running(command_line):
    return subprocess.run(["pgrep", "--full", "--exact", command_line], capture_output=True).returncode == 0


async def test_conversations_that_never_come_back_lose_their_sandboxes_also_after_a_kill(each_provider, site):
    # A pod's own deadline is twice this, and must leave it time to start.
    profile = each_provider.profile() | {"idle_timeout": 5 if each_provider.type == "kubernetes" else 2}
    if site.fleet:
        # The kill may come before the worker's acknowledgement, and the partition then waits for this long.
        site.fleet.nats["ack_wait"] = 5
    worker = await site.run_elsewhere(profile, "true", wait=True)
    worker.kill()
    assert len(sandboxes(each_provider)) == 1

    manager = site.start({"default": profile})
    await until(lambda: not sandboxes(each_provider))

    began = time.monotonic()
    assert (await manager.execute(command="true")).exit_code == 0
    await until(lambda: not sandboxes(each_provider))
    assert time.monotonic() - began > profile["idle_timeout"]


@pytest.mark.parametrize("site", ["thread", QUEUE], indirect=True)
async def test_only_this_deployments_idle_sandboxes_are_removed(app, each_provider, site):
    limits = {"default": 1, "patient": 999, "unlimited": 0}
    profiles = {name: each_provider.profile() | {"idle_timeout": limit} for name, limit in limits.items()}
    # A pod's own deadline follows its idle limit, so they are made under a long one.
    lasting = dict.fromkeys(limits, profiles["patient"])

    async def make(manager, profile="default"):
        app.new_user()
        await manager.execute(command="true", profile=profile)
        return manager.list_sessions()[0].sandbox_id

    spared = {"another deployment's": await make(app.start(profiles=lasting, deployment=f"{DEPLOYMENT}-2"))}
    earlier = app.start(profiles=lasting)
    spared |= {name: await make(earlier, name) for name in ("patient", "unlimited")}
    if each_provider.type in ("docker", "kubernetes"):
        spared["target"] = await make(earlier)
        profiles["attached"] = each_provider.profile(attach_to=spared["target"]) | {"environment": "attached"}
    spared["in another worker's call"] = await make(earlier)
    call = await call_in_flight(earlier, each_provider, "sleep 99")
    idle = await make(earlier)

    site.start(profiles)
    try:
        await until(lambda: idle not in sandboxes(each_provider))
        await asyncio.sleep(2)  # For the rest of that search, and for another.
        left = sandboxes(each_provider)
        assert [name for name, sandbox in spared.items() if sandbox not in left] == []
        assert not call.done()
    finally:
        call.cancel()
        await asyncio.gather(call, return_exceptions=True)
        app.start(profiles=lasting)  # To destroy them.


@pytest.mark.parametrize("site", ["embedded", "thread"], indirect=True)
async def test_destroy_fails_the_calls_that_wait(each_provider, site):
    manager = site.start({"default": each_provider.profile()})
    running = await call_in_flight(manager, each_provider, "sleep 99")
    waiting = [
        asyncio.create_task(call) for call in (manager.execute(command="true"), manager.upload("file", b""))
    ]
    await asyncio.sleep(0.2)

    await manager.destroy_session("default:default")

    _, *outcomes = await asyncio.wait_for(asyncio.gather(running, *waiting, return_exceptions=True), 60)
    assert [type(outcome) for outcome in outcomes] == [SandboxGoneError] * 2
    assert (manager.list_sessions(), sandboxes(each_provider)) == ([], set())


@pytest.mark.parametrize("moment", ["first calls", "later calls", "calls after it"])
async def test_calls_that_race_with_a_destroy_leave_no_sandbox_that_nothing_knows(docker, site, moment):
    manager = site.start({"default": docker.profile()})
    if moment != "first calls":
        await manager.execute(command="true")

    async def destroy():
        await asyncio.sleep(0 if moment == "calls after it" else 0.1)
        await manager.destroy_session("default:default")

    async def call():
        await asyncio.sleep(0)
        await manager.execute(command="sleep 0.2")

    destroyed, *_ = await asyncio.gather(destroy(), call(), call(), return_exceptions=True)

    assert destroyed is None
    await until(lambda: docker.sandboxes() <= {session.sandbox_id for session in manager.list_sessions()})
    await manager.destroy_session("default:default")
    await until(lambda: not docker.sandboxes())


async def test_a_container_whose_removal_is_refused_goes_once_the_engine_agrees(docker, tap, site):
    manager = site.start({"default": docker.profile()})
    await manager.execute(command="true")
    tap.is_refusing_removal = True

    await manager.destroy_session("default:default")
    await until(lambda: tap.refusals > 2)
    assert len(docker.sandboxes()) == 1
    tap.is_refusing_removal = False

    await until(lambda: not docker.sandboxes())


@pytest.mark.parametrize("resource", ["pods", "networkpolicies"])
async def test_what_the_cluster_refuses_to_delete_goes_once_it_agrees(app, kubernetes, cluster, resource):
    manager = app.start(kubernetes.profile({"network_egress": "deny"}, network_policy=True))
    await manager.execute(command="true")
    rules = cluster.get("role", "ak-sandbox-worker")["rules"]
    account = f"--as=system:serviceaccount:{cluster.namespace}:ak-sandbox-worker"

    def set_rules(rules):
        cluster.kubectl("patch", "role", "ak-sandbox-worker", "--patch", json.dumps({"rules": rules}))

    def may_delete():
        lines = cluster.kubectl("auth", "can-i", "--list", account).splitlines()
        return any(line.startswith(resource) and "delete" in line for line in lines)

    set_rules(
        [
            rule | {"verbs": list({*rule["verbs"]} - {"delete"})} if resource in rule["resources"] else rule
            for rule in rules
        ]
    )
    try:
        wait_until(lambda: not may_delete())
        await manager.destroy_session("default:default")
        assert kubernetes.sandboxes()
    finally:
        set_rules(rules)

    await until(lambda: not kubernetes.sandboxes())


async def test_sigterm_to_the_run_command_leaves_nothing(app, each_provider, sleeper):
    write_config(app.directory, sandbox_block(each_provider.profile()))
    argv = [Path(sys.executable).with_name("ak-sandbox"), "run", f"touch began; {sleeper}"]

    def has_begun():
        try:
            return any(each_provider.has_file(found, "began") for found in sandboxes(each_provider))
        except subprocess.CalledProcessError:  # It has not started yet.
            return False

    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as process:
        try:
            await until(has_begun)
        finally:
            process.terminate()
        _, errors = process.communicate(timeout=60)

    assert (process.returncode, sandboxes(each_provider)) == (128 + signal.SIGTERM, set()), errors
    assert "Traceback" not in errors
    await until(lambda: not is_running(sleeper))


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda ending: ending.name)
async def test_a_local_command_ends_with_its_worker(local, site, sleeper, ending):
    command = f"setsid {sleeper} & echo $! > pids; {sleeper} & echo $! >> pids; touch began; wait"
    # A queue worker lets its calls end before it exits on SIGTERM.
    limit = 5 if site.fleet and ending == signal.SIGTERM else 120
    worker = await site.run_elsewhere(local.profile({"timeout": limit}), command, wait=False)
    (began,) = wait_until(lambda: list(Path(local.block["workdir"]).glob("*/began")))
    wait_until(lambda: is_running(sleeper))

    worker.send_signal(ending)
    worker.wait(60)

    try:
        await until(lambda: not is_running(sleeper))
    except AssertionError:
        for pid in began.with_name("pids").read_text().split():
            os.kill(int(pid), signal.SIGKILL)
        raise


async def test_the_network_policy_of_a_pod_that_others_deleted_is_removed(app, kubernetes):
    profile = kubernetes.profile({"network_egress": "deny"}, network_policy=True, create_timeout=20)
    # The cluster ends a pod after twice this, so it must leave time to start.
    pod = await started(app.start(profile | {"idle_timeout": 10}))

    kubernetes.remove(pod)

    await asyncio.to_thread(wait_until, lambda: not kubernetes.sandboxes(), 120)


def test_a_closed_loop_keeps_no_descriptor_though_its_errors_are_kept(app, local):
    app.load(local.profile())
    source = """
    import asyncio, os
    from agentkernel.core.base import Session
    from agentkernel.sandbox import ExecutionManager
    Session.current_session.set(Session("user"))
    errors, counts = [], []
    for _ in range(30):
        try:
            asyncio.run(ExecutionManager.get().download("absent"))
        except FileNotFoundError as error:
            errors.append(error)
        counts.append(sum(os.path.realpath(f"/proc/self/fd/{n}").endswith("[eventfd]") for n in os.listdir("/proc/self/fd")))
    asyncio.run(ExecutionManager.get().destroy_session("default:default"))
    # The thread that woke the last call may hold its descriptor a moment longer.
    print(len(errors), min(counts[-5:]) > counts[0] + 1)
    """

    assert run_python(source, app.directory).stdout == "30 False\n"
