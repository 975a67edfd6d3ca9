"""Agents and queue workers in separate processes, over real NATS and Redis."""

import pytest
from agentkernel.sandbox import SandboxTask
from agentkernel.sandbox.errors import (
    SandboxCapabilityError,
    SandboxPermissionDeniedError,
    SandboxPolicyError,
    SandboxTimeoutError,
)

from ak_sandbox.deployment.profiles import session_key
from lab.app import finished, unchecked_request
from lab.backends import INSIDE, docker_cli, running, serve_index_inside
from lab.fleet import Fleet, queue_services
from lab.packages import installers
from lab.servers import serve, wait_until
from lab.tasks import read_until, start_job
from lab.upstream import Upstream

INSTALLS = {"package_install": {"ecosystems": ["python", "node"], "timeout": 60}}


@pytest.fixture(scope="session")
def services(tmp_path_factory):
    with queue_services(tmp_path_factory.mktemp("queue")) as urls:
        yield urls


@pytest.fixture
async def fleet(services, tmp_path, app, docker):
    fleet, before = Fleet(services, tmp_path), docker.sandboxes()
    fleet.sandboxes = lambda: docker.sandboxes() - before
    try:
        yield fleet
        await app.close()
        wait_until(lambda: not fleet.sandboxes())
    finally:
        fleet.stop()


@pytest.fixture
def start(app, fleet):
    def start(profile, workers=1, **options):
        for _ in range(workers):
            fleet.start_worker(profile, **options)
        return app.start(profile, broker=fleet.broker)

    return start


async def test_packages_outlive_failures_timeouts_and_their_worker(start, fleet, docker):
    profile = docker.profile(INSTALLS | {"timeout": 3}, package_installers=installers(INSIDE))
    manager = start(profile)
    with pytest.raises(SandboxTimeoutError, match="started"):
        await manager.execute(command="echo started; sleep 99")
    await serve_index_inside(manager)
    for spec, ecosystem in [("lab-words", "python"), ("lab-pad", "node")]:
        assert (await manager.install_packages([spec], ecosystem=ecosystem)).exit_code == 0
    with pytest.raises(FileNotFoundError):
        await manager.download("missing")

    fleet.workers[0].terminate()
    fleet.workers[0].wait()
    fleet.start_worker(profile)

    used = await manager.execute(command="python -c 'import lab_words' && node -e 'require(\"lab-pad\")'")
    assert (used.exit_code, used.sandbox_session_id) == (0, "default:default")
    assert fleet.sandboxes() == {manager.list_sessions()[0].sandbox_id}


async def test_a_worker_that_is_drained_removes_its_pool(fleet, docker):
    worker = fleet.start_worker(docker.profile(warm_pool=2))
    wait_until(lambda: worker.log().count("is warm") == 2)
    assert len(fleet.sandboxes()) == 2

    worker.terminate()

    assert worker.wait(60) == 0 and not fleet.sandboxes()


async def test_a_receipt_crosses_the_queue(start, docker, tmp_path):
    upstream = Upstream()
    with serve(upstream.handler()) as upstream.url:
        upstream.add_wheel("lab-app", "1.0")
        block = {
            "package_registries": {"python": upstream.registries["python"]},
            "package_cache_dir": str(tmp_path),
        }
        manager = start(docker.profile({"network_egress": "deny", "package_install": {}}, **block))

        task = await finished(manager, await manager.install_packages(["lab-app"], wait=0))

    assert task.result_summary["installed"] == [{"name": "lab-app", "version": "1.0"}]


async def test_calls_before_a_task_is_polled_share_its_sandbox_and_destroy_finds_it(start, fleet, docker):
    manager = start(docker.profile(), workers=2)

    tasks = [await manager.execute(command="echo x >> file; wc -l < file", wait=0) for _ in range(6)]
    await manager.destroy_session("default:default")

    assert {task.sandbox_session_id for task in tasks} == {"default:default"}
    assert [(await finished(manager, task)).result_summary["stdout"] for task in tasks] == [
        f"{n}\n" for n in range(1, 7)
    ]
    wait_until(lambda: not fleet.sandboxes())


async def test_users_do_not_queue_behind_each_other(app, start, docker):
    manager = start(docker.profile())
    partition = manager._broker._get_transport().partition_for

    async def first_call():
        user = app.new_user()
        await manager.execute(command="true")
        return partition(session_key(manager.list_sessions()[0], user.id))

    partitions = [await first_call()]
    while len(set(partitions)) == 1:
        partitions.append(await first_call())
    blocked = manager.list_sessions()[0].sandbox_id
    task = await manager.execute(command="until [ -e go ]; do sleep 0.1; done", wait=0)

    app.switch_to(app.conversations[-2])
    assert (await manager.execute(command="echo free", wait=30)).stdout == "free\n"

    assert await manager._broker.result(task.task_id) is None
    docker_cli("exec", blocked, "touch", "go")


async def test_per_runtime_is_shared_and_per_call_leaves_nothing(app, fleet, docker):
    profiles = {scope: docker.profile(scope=scope) for scope in ("per_runtime", "per_call")}
    fleet.start_worker(profiles)
    manager = app.start(profiles=profiles, broker=fleet.broker)
    await manager.upload("file", b"shared", profile="per_runtime")
    app.new_user()

    task = await manager.execute(command="ls", profile="per_call", wait=0)

    assert await manager.download("file", profile="per_runtime") == b"shared"
    assert (await finished(manager, task)).status == "succeeded"
    assert len(fleet.sandboxes()) == 1


async def test_the_sweep_spares_a_running_call_and_then_removes_every_users_sandbox(
    app, start, fleet, docker
):
    fleet.broker["sweep_interval"] = 1
    manager = start(docker.profile() | {"idle_timeout": 1})
    for _ in range(2):
        app.new_user()
        await manager.execute(command="true")
    # A second call could meet the sweep of a sandbox that had really been idle for that second.
    app.new_user()

    assert (await manager.execute(command="sleep 4")).exit_code == 0

    wait_until(lambda: not fleet.sandboxes())


async def test_the_workers_refusals_come_back_typed(start, fleet, docker):
    manager = start(docker.profile({"package_install": {}}))

    with pytest.raises(SandboxPermissionDeniedError, match="not permitted"):
        await manager._broker.submit(unchecked_request("execute_code", {"code": "1"}, languages=[]), 30)
    with pytest.raises(ValueError, match=r"^package 0: "):
        await manager._broker.submit(
            unchecked_request("install_packages", {"packages": ["-e"]}, package_install={}), 30
        )
    assert not fleet.sandboxes()
    (record,) = [
        line for line in fleet.workers[0].log().splitlines() if "WARNING" in line and "denied" in line
    ]
    assert record.startswith("WARNING ak.sandbox.broker Sandbox permission denied: ")
    with pytest.raises(
        SandboxCapabilityError, match=r"^DockerSandbox does not support capability: language:ruby$"
    ):
        await manager.execute(code="1", language="ruby")


async def test_long_output_keeps_its_ends_and_a_long_file_crosses_whole(start, fleet, docker):
    fleet.broker["inline_payload_max_bytes"] = 4000
    manager = start(docker.profile())

    result = await manager.execute(command="{ echo first; yes € | head -c 99000; echo last; } | tee file")

    assert result.stdout.startswith("first") and result.stdout.endswith("last\n") and len(result.stdout) > 500
    assert "4000-byte" in result.notice
    assert len(await manager.download("file")) == 99_011


async def test_an_install_whose_worker_is_killed_ends_in_the_same_sandbox(start, fleet, docker):
    fleet.nats["ack_wait"] = 5
    slow_once = ["sh", "-c", "[ -e began ] && echo again && exit; touch began; sleep 99"]
    profile = docker.profile(INSTALLS, package_installers={"python": slow_once})
    manager = start(profile)
    task = await manager.install_packages(["a"], wait=0)
    (container,) = wait_until(fleet.sandboxes)
    wait_until(lambda: "sleep 99\n" in docker_cli("top", container, check=False) + "\n")

    fleet.workers[0].kill()
    fleet.start_worker(profile)

    assert (await finished(manager, task)).result_summary["stdout"] == "again"
    assert (await manager.execute(command="ls")).stdout == "began\n"
    assert fleet.sandboxes() == {container}


async def test_the_ceiling_is_compared_with_the_effective_limit(start, fleet, docker):
    fleet.broker["worker_timeout_ceiling"] = 30
    manager = start(docker.profile(INSTALLS | {"timeout": 20}))

    with pytest.raises(SandboxPolicyError, match=r"60\.0s exceeds"):
        await manager.install_packages(["a"])

    assert not isinstance(await manager.execute(command="true"), SandboxTask)


def test_a_worker_with_a_rule_that_does_not_resolve_does_not_start(fleet, docker):
    worker = fleet.start_worker(docker.profile(package_rules={"python": "nowhere.Rule"}))

    assert worker.wait() != 0 and "profile 'default': package rule 'nowhere.Rule'" in worker.log()


@pytest.mark.parametrize(("timeout", "warnings"), [(290, 0), (291, 1)])
def test_start_up_warns_of_an_install_that_could_be_redelivered(start, docker, logs, timeout, warnings):
    start(docker.profile({"package_install": {"timeout": timeout}}), workers=0)

    assert sum("nats.ack_wait" in warning for warning in logs("ak.sandbox")) == warnings


async def test_any_worker_answers_for_a_job_even_behind_a_slow_call(start, fleet, docker, sleeper):
    manager = start(profile := docker.profile())
    await manager.upload("page", b"old")
    job = await start_job(f"echo up; until grep -s new page; do sleep 0.1; done; {sleeper}")
    await read_until(job, "up")
    fleet.workers[0].terminate()
    fleet.workers[0].wait()
    fleet.start_worker(profile)

    assert (await manager.edit_file("page", "old", "new")).provider_data["replacements"] == 1
    slow = (await manager.execute(command=f"echo slow; {sleeper}1", wait=0)).task_id
    assert await read_until(slow, "slow\n") == "slow\n"
    assert await read_until(job, "new\n") == "new\n"
    assert [(await manager.cancel_task(task)).status for task in (job, slow)] == ["cancelled"] * 2
    assert (await running(manager, sleeper), await running(manager, f"{sleeper}1")) == (0, 0)

    told = []
    with manager.follow_output(lambda _, text: told.append(text)):
        await manager.execute(command="echo a; sleep 2; echo b")
    assert told == ["a\n", "b\n"]
