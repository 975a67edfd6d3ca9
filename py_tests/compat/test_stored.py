"""What commit 35a6172 and the stock host stored or sent still opens."""

import asyncio
import base64
import json
from pathlib import Path

import pytest
from agentkernel.core.base import Session
from agentkernel.core.config import AKConfig
from agentkernel.pipeline.envelope import QueueMessage, QueueName
from agentkernel.pipeline.transport.base import QueueTransportFactory
from agentkernel.sandbox import tools
from agentkernel.sandbox.errors import SandboxCapabilityError

from compat import stored, surface
from compat.pinned import breaks, load
from lab.backends import docker_cli
from lab.servers import serve, wait_until
from lab.upstream import Upstream

WRITERS = ["released", "stock"]


@pytest.fixture
def upstream():
    """It lists the cached wheel, and has no file to serve."""
    upstream = Upstream()
    upstream.projects = load("cache")["listing"]
    with serve(upstream.handler()) as upstream.url:
        yield upstream


@pytest.fixture
def profiles(local, upstream, tmp_path):
    (cache := tmp_path / "cache").mkdir()
    for name, content in load("cache")["files"].items():
        (cache / name).write_bytes(base64.b64decode(content))
    return stored.profiles(local, upstream.url, cache)


def resume(app, cache):
    conversation = Session(stored.CONVERSATION)
    conversation.get_non_volatile_cache().set("sandbox", cache)
    app.switch_to(conversation)


def make_sandbox(record):
    (directory := Path(record["sandbox_id"])).mkdir()
    (directory / "file").write_text("kept")
    return directory


def put(fleet, key, record):
    fleet.redis.set(fleet.prefix + key, json.dumps(record))


def transport():
    return QueueTransportFactory.create(queues_config=AKConfig.get().sandbox.broker.queue)


@pytest.mark.parametrize("writer", WRITERS)
async def test_a_session_keeps_its_sandbox(app, profiles, workdir, writer):
    cache = load(writer, workdir=workdir)["session"]
    make_sandbox(cache["sessions"]["default:default"])
    manager = app.start(profiles=profiles)
    resume(app, cache)

    assert await manager.download("file") == b"kept"


async def test_a_cache_folder_serves_an_install(app, profiles, upstream):
    manager = app.start(profiles=profiles)

    result = await manager.install_packages(["lab-words"])

    assert (result.exit_code, upstream.downloads()) == (0, [])
    assert (await manager.execute(code="import lab_words; print(lab_words.VERSION)")).stdout == "1.0\n"


async def test_the_inventory_finds_a_sessions_sandbox_and_sweeps_an_idle_one(app, fleet, profiles, workdir):
    data = load("released", workdir=workdir)
    sandboxes = {}
    for key, record in data["store"].items():
        if key.startswith("session:"):
            put(fleet, key, record)
            sandboxes[record["body"]["profile"]] = make_sandbox(record["body"])
    fleet.broker["sweep_interval"] = 1
    fleet.start_worker(profiles)
    manager = app.start(profiles=profiles, broker=fleet.broker)
    # This session has no sandbox id yet, so only its key leads to the sandbox.
    resume(app, data["pending session"])

    assert await manager.download("file") == b"kept"
    wait_until(lambda: not sandboxes["brief"].exists(), patience=20)
    assert list(workdir.iterdir()) == [sandboxes["default"]]


def test_a_worker_answers_each_request_as_it_was_answered(app, fleet, profiles, workdir):
    fleet.start_worker(profiles)
    app.load(profiles=profiles, broker=fleet.broker)
    queue = transport()

    def ask(request):
        task, group = request["task_id"], request["sandbox_session"]["sandbox_session_id"]
        queue.send(QueueName.INPUT, QueueMessage(body=json.dumps(request), group_id=group, dedup_id=task))
        return json.loads(wait_until(lambda: fleet.redis.get(fleet.prefix + task), patience=30))

    for writer in WRITERS:
        data = load(writer, workdir=workdir)
        answers = [ask(data["requests"][0])]
        # The later requests name the sandbox that the first one made.
        then = data["session"]["sessions"]["default:default"]["sandbox_id"]
        now = answers[0]["body"]["sandbox_session"]["sandbox_id"]
        data = json.loads(json.dumps(data).replace(then, now))
        answers += map(ask, data["requests"][1:])

        for request, answer in zip(data["requests"], answers, strict=True):
            expected = data["store"][request["task_id"]]
            del expected["body"]["sandbox_session"]["last_used_at"]
            (expected["body"]["result"] or {}).pop("stderr", None)  # An installer prints how long it took.
            assert breaks(expected, answer, f"{writer} {request['operation']}") == []


@pytest.mark.parametrize("writer", WRITERS)
async def test_an_agent_reads_each_completion(app, fleet, profiles, workdir, writer):
    data = load(writer, workdir=workdir)
    manager = app.start(profiles=profiles, broker=fleet.broker)
    resume(app, data["pending session"])
    consumer = transport().create_consumer(QueueName.INPUT)
    started, _, download, *installs, refused, computed = data["requests"]

    async def answered(call, like):
        """Stands in for the old worker, which had to understand the request too."""
        running = asyncio.ensure_future(call)
        (message,) = await asyncio.to_thread(wait_until, lambda: consumer.fetch(1, 1), 20)
        consumer.ack(message)
        sent = json.loads(message.body)
        assert breaks({key: like[key] for key in ("operation", "payload", "policy")}, sent) == []
        record = json.dumps(data["store"][like["task_id"]]).replace(like["task_id"], sent["task_id"])
        put(fleet, sent["task_id"], json.loads(record))
        return await running

    put(fleet, started["task_id"], data["store"][started["task_id"]])
    assert (await manager.task_status(started["task_id"])).status == "succeeded"
    assert manager.list_sessions()[0].sandbox_id == download["sandbox_session"]["sandbox_id"]
    assert await answered(manager.download("bytes"), download) == b"\xff\x00"
    reply = json.loads(await answered(tools.run_code("print(6 * 7)"), computed))
    assert (reply["stdout"], reply["sandbox_session_id"]) == ("42\n", "default:default")
    with pytest.raises(SandboxCapabilityError) as refusal:
        await answered(manager.execute(code="1", language="ruby"), refused)
    assert refusal.value.capability == "language:ruby"
    if writer == "released":
        reply = json.loads(await answered(tools.install_packages(["lab-words"]), *installs))
        digest = load("cache")["listing"]["lab-words"][0]["hashes"]["sha256"]
        receipt = {"name": "lab-words", "version": "1.0", "hash": f"sha256:{digest}"}
        assert breaks(receipt, *reply["installed"]) == []
    consumer.close()


async def test_a_container_is_listed_with_its_idle_time_and_attached(engine, app, deployment):
    made = load("container", deployment=deployment)
    options = [f"--label={key}={value}" for key, value in made["Labels"].items()]
    options += ["--detach", "--network=none", f"--workdir={made['WorkingDir']}"]
    container = docker_cli("run", *options, "ak-lab/full", *made["Cmd"])
    try:
        ((stamp, content),) = made["stamps"].items()
        script = 'echo kept > file; printf %s "$1" > "$0"; touch -d "1 hour ago" "$0"'
        docker_cli("exec", container, "sh", "-c", script, stamp, content)
        manager = app.start(stored.container_profile())

        for command in ("ps", "gc --dry-run"):
            code, document = surface.cli(*command.split())
            assert breaks(made[command], surface.outline(code, document)) == []
            (found,) = document["sandboxes"]
            assert (found["id"], found["expired"]) == (container, True)
            assert found["idle_seconds"] > 3590

        cache = load("released")["session"]
        cache["sessions"]["default:default"] |= {
            "provider_type": "docker",
            "sandbox_id": container,
            "last_used_at": 4e9,
        }
        app.conversations[0].get_non_volatile_cache().set("sandbox", cache)
        assert (await manager.execute(command="cat file")).stdout == "kept\n"
    finally:
        docker_cli("rm", "--force", container, check=False)
