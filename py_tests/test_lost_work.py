"""Work is not lost under default settings, and where it must be, the model is told."""

import asyncio
import json
import pickle
import shutil
import signal
import subprocess
import sys
import time
from datetime import datetime

import pytest
from agentkernel.core.base import Session
from agentkernel.sandbox import SandboxPolicy, SandboxPrincipal, tools
from agentkernel.sandbox.errors import ExecutionBrokerError

import test_fleet
from ak_sandbox.providers import KubernetesSandboxProvider
from lab.backends import docker_cli, running, started
from lab.fleet import Fleet
from lab.servers import wait_until
from test_cli import run_cli


async def reply(call):
    return json.loads(await call)


async def test_a_pod_in_use_lives_and_an_abandoned_one_ends_by_itself(app, kubernetes):
    # Built directly, so that no worker looks for idle pods.
    provider = KubernetesSandboxProvider(
        KubernetesSandboxProvider.config_model(**kubernetes.block), idle_timeout=2
    )
    sandbox = await provider.create(principal=SandboxPrincipal(subject="a"), policy=SandboxPolicy())
    try:
        await sandbox.execute_command("echo kept > file")
        for _ in range(12):
            await asyncio.sleep(1)
            assert (await sandbox.execute_command("cat file")).stdout == "kept\n"

        await asyncio.to_thread(
            wait_until, lambda: kubernetes.inspect(sandbox.id)["status"]["phase"] == "Succeeded"
        )
    finally:
        await provider.destroy(sandbox.id)


async def test_a_pod_with_a_deadline_is_replaced_before_that_with_its_files(app, kubernetes):
    pod = await started(manager := app.start(kubernetes.profile()))
    await manager.upload("file", b"kept")
    conversation, status = app.conversations[0], kubernetes.inspect(pod)["status"]
    began = datetime.fromisoformat(status["startTime"]).timestamp()
    kubernetes.cluster.kubectl(
        "patch", "pod", pod.split("/")[1], "-p", '{"spec": {"activeDeadlineSeconds": 70}}'
    )
    await asyncio.sleep(began + 37 - time.time())
    manager = app.start(kubernetes.profile())
    app.switch_to(conversation)

    result = await manager.execute(command="cat file")

    assert result.stdout == "kept" and "was replaced" in result.notice
    assert "activeDeadlineSeconds" not in kubernetes.inspect(manager.list_sessions()[0].sandbox_id)["spec"]


async def test_with_no_idle_timeout_nothing_expires(app, each_provider):
    manager = app.start(each_provider.profile() | {"idle_timeout": 0})
    await manager.upload("file", b"kept")
    await asyncio.sleep(1.2)

    assert run_cli(app, "gc")[1]["sandboxes"] == []
    result = await manager.execute(command="cat file")
    assert (result.stdout, result.notice) == ("kept", None)


@pytest.mark.parametrize("keys", [{"hardened": True}, {"hardened": True, "image": "ak-lab/nonroot"}])
async def test_a_hardened_container_keeps_its_files_through_a_restart(app, docker, sleeper, keys):
    manager = app.start(docker.profile({"network_egress": "deny"}, **keys))
    await manager.execute(command=f"echo kept | tee file ~/installed; {sleeper} &")
    container = manager.list_sessions()[0].sandbox_id
    volumes = {mount["Name"] for mount in docker.inspect(container)["Mounts"]}
    docker_cli("restart", container)

    result = await manager.execute(command="cat file ~/installed; test -O . && echo own")

    assert result.stdout == "kept\nkept\nown\n" and "background processes have ended" in result.notice
    await app.close()
    assert len(volumes) == 2 and volumes.isdisjoint(docker_cli("volume", "ls", "--quiet").split())


@pytest.mark.parametrize("first", ["read", "upload", "failure"])
async def test_an_idle_reset_is_told_to_the_model_whichever_call_meets_it(app, each_provider, first):
    manager = app.start(each_provider.profile())
    await manager.upload("file", b"old")
    app.conversations[0].get_non_volatile_cache().get("sandbox")["sessions"]["default:default"][
        "last_used_at"
    ] = 1

    if first == "read":
        told = await reply(tools.read_sandbox_file("file"))
    else:
        if first == "upload":
            await manager.upload("new", b"")
        else:
            with pytest.raises(FileNotFoundError):
                await manager.download("file")
        told = await reply(tools.run_command("true"))

    assert told["notice"].count("has been reset") == 1
    assert "notice" not in await reply(tools.run_command("true"))


async def test_a_loss_that_the_application_meets_waits_for_the_model(app, local):
    manager = app.start(local.profile())
    shutil.rmtree(await started(manager))

    await manager.upload("new", b"")
    own, again = [await manager.execute(command="true") for _ in range(2)]

    assert "recreated empty" in own.notice and again.notice is None
    assert "recreated empty" in (await reply(tools.read_sandbox_file("new")))["notice"]


WORKER = """
import asyncio, pickle, sys
from agentkernel.core.base import Session
from agentkernel.sandbox import ExecutionManager

async def main():
    Session.current_session.set(conversation := Session("conversation"))
    outcome = await ExecutionManager.get().execute(command=sys.argv[1], wait=float(sys.argv[2]))
    sys.stdout.buffer.write(pickle.dumps((getattr(outcome, "task_id", None), conversation.get_non_volatile_cache().get("sandbox"))))
    sys.stdout.close()
    await asyncio.sleep(600)

asyncio.run(main())
"""


def start_elsewhere(app, command, wait):
    """Runs `command` in another process, and makes its conversation the current one here. Gives that process, and any task."""
    worker = subprocess.Popen([sys.executable, "-c", WORKER, command, str(wait)], stdout=subprocess.PIPE)
    task_id, registry = pickle.load(worker.stdout)
    app.conversations.append(conversation := Session("conversation"))
    conversation.get_non_volatile_cache().set("sandbox", registry)
    app.switch_to(conversation)
    return worker, task_id


@pytest.mark.parametrize("has_job", [True, False])
async def test_bubblewrap_keeps_tmp_through_a_restart_and_tells_of_ended_jobs(
    app, bubblewrap, workdir, sleeper, has_job
):
    manager = app.start(bubblewrap.profile(), flavor="thread")
    worker, _ = start_elsewhere(app, f"echo kept > /tmp/file; {sleeper + ' &' if has_job else ''}", 60)
    first = json.loads(next(workdir.glob("*/run/info")).read_text())["child-pid"]
    worker.kill()
    worker.communicate()
    wait_until(
        lambda: subprocess.run(["ps", "-o", "stat=", str(first)], capture_output=True).stdout[:1] in b"Z"
    )

    result = await manager.execute(command="cat /tmp/file")

    assert result.stdout == "kept\n" and await running(manager, sleeper) == 0
    assert ("background processes have ended" in (result.notice or "")) == has_job
    assert (await manager.execute(command="true")).notice is None


async def test_a_task_whose_process_was_stopped_has_failed(app, local, audit_log, sleeper):
    manager = app.start(local.profile(), flavor="thread", **audit_log.keys)
    worker, task_id = start_elsewhere(app, sleeper, 1)
    assert (await manager.task_status(task_id)).status == "pending"
    worker.send_signal(signal.SIGTERM)
    worker.communicate()

    answers = [await reply(tools.check_sandbox_task(task_id)) for _ in range(2)]

    assert answers[0] == answers[1] and answers[0]["status"] == "failed"
    assert "interrupted; it may have run" in answers[0]["result"]["error"]
    (event,) = audit_log.events("execute_command")
    assert (event["outcome"], event["ak_session_id"]) == ("failed", "conversation") and "stopped" in event[
        "reason"
    ]


services = test_fleet.services


@pytest.fixture
def fleet(services, tmp_path):
    fleet = Fleet(services, tmp_path)
    fleet.nats["ack_wait"] = 2
    yield fleet
    fleet.stop()


async def test_a_command_whose_worker_dies_is_not_run_again(app, fleet, local, workdir, audit_log):
    first = fleet.start_worker(local.profile(), **audit_log.keys)
    manager = app.start(local.profile(), broker=fleet.broker, **audit_log.keys)
    call = asyncio.ensure_future(manager.execute(command="echo paid >> ledger; sleep 30"))
    await asyncio.to_thread(wait_until, lambda: list(workdir.glob("*/ledger")))
    first.kill()
    await asyncio.to_thread(fleet.start_worker, local.profile(), **audit_log.keys)

    with pytest.raises(ExecutionBrokerError, match="interrupted; it may have run"):
        await call

    assert await manager.download("ledger") == b"paid\n"
    assert [event["outcome"] for event in audit_log.events("execute_command")] == ["failed"]


async def test_a_command_that_outlasts_every_redelivery_runs_once_and_gives_its_result(app, fleet, local):
    for _ in range(2):
        fleet.start_worker(local.profile())
    manager = app.start(local.profile(), broker=fleet.broker)

    result = await manager.execute(command="echo paid >> ledger; sleep 11; cat ledger")

    assert (result.stdout, await manager.download("ledger")) == ("paid\n", b"paid\n")


async def test_a_loss_that_a_queue_worker_meets_in_an_upload_reaches_the_model(app, fleet, local):
    fleet.start_worker(local.profile())
    manager = app.start(local.profile(), broker=fleet.broker)
    shutil.rmtree(await started(manager))

    await manager.upload("new", b"")

    assert "recreated empty" in (await reply(tools.run_command("true")))["notice"]


async def test_the_agents_tools_never_take_one_path_for_another(app, each_provider):
    manager = app.start(each_provider.profile())
    for path in ("/tmp/result.txt", "/etc/app.conf"):
        await manager.upload(path, b"the workspace's")

    answers = [
        await reply(tools.read_sandbox_file("/tmp/result.txt")),
        await reply(tools.write_sandbox_file("/etc/app.conf", "new")),
        await reply(tools.write_sandbox_file("~/.gitconfig", "new")),
    ]

    assert all(
        "outside the workspace" in answer["error"] and "run_command" in answer["error"] for answer in answers
    )
    assert await manager.download("etc/app.conf") == b"the workspace's"
    inside = (await manager.execute(command="pwd")).stdout.strip() + "/etc/app.conf"
    assert (await reply(tools.read_sandbox_file(inside)))["content"] == "the workspace's"


async def test_text_that_is_not_utf_8_is_not_garbled(app, each_provider):
    await app.start(each_provider.profile()).upload("prices.csv", "café;3€".encode("cp1252"))

    answer = await reply(tools.read_sandbox_file("prices.csv"))

    assert "content" not in answer and "not UTF-8" in answer["notice"]
