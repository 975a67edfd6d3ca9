"""What commit f30e37f stored or sent still opens."""

import json
import os
import sys

import pytest
from agentkernel.core.config import AKConfig
from agentkernel.pipeline.envelope import QueueMessage, QueueName
from agentkernel.pipeline.transport.base import QueueTransportFactory

from compat import format_2, stored, surface
from compat.pinned import FORMAT_2, breaks, load
from lab.osv import Osv, record
from lab.servers import serve, wait_until
from lab.upstream import Upstream


@pytest.fixture
def upstream():
    upstream = Upstream()
    with serve(upstream.handler()) as upstream.url:
        yield upstream


async def test_a_build_and_bytecode_serve_an_install(app, docker, upstream, tmp_path):
    pinned, cache = load("cache", FORMAT_2), tmp_path / "cache"
    upstream.projects = pinned["listing"]
    format_2.unpack(pinned["files"], cache)
    for role, name in format_2.record_names(upstream.projects, docker.block["image"]).items():
        (cache / name).write_text(pinned["records"][role])
    manager = app.start(format_2.profile(docker, upstream, cache, {"build_from_source": True}))

    result = await manager.install_packages(["lab-source", "lab-big"])

    assert (result.exit_code, upstream.downloads()) == (0, [])
    compiled = await manager.execute(command="find / -xdev -path '*lab_big_parts*.pyc' | wc -l")
    assert compiled.stdout == "45\n"
    # Another build would have drawn another token.
    token = await manager.execute(code="import lab_source; print(lab_source.FACTS['token'])")
    assert token.stdout == pinned["token"]


async def test_a_bubblewrap_directory_keeps_its_files_and_packages(
    app, bubblewrap, upstream, workdir, tmp_path
):
    pinned = load("bubblewrap", FORMAT_2)
    directory = workdir / pinned["session"]["sessions"]["default:default"]["sandbox_id"]
    python = f"python3.{sys.version_info.minor}"
    format_2.unpack(
        {name.replace("python3.12", python): file for name, file in pinned["files"].items()}, directory
    )
    if os.geteuid() == 0:
        for path in [*directory.glob("[hw]*"), *directory.glob("[hw]*/**/*")]:
            os.chown(path, 0x7000_0001, 0x7000_0001)
    manager = app.start(format_2.profile(bubblewrap, upstream, tmp_path / "cache"))
    app.conversations[0].get_non_volatile_cache().set("sandbox", pinned["session"])

    result = await manager.execute(
        code="import lab_words; open('/tmp/new', 'w'); print(open('file').read(), lab_words.VERSION)"
    )

    assert result.stdout == "kept 1.0\n", result


async def test_an_index_of_advisories_is_made_again_from_its_export(app, local, upstream, tmp_path):
    """Format 1 of the index took the record for one that nothing rates."""
    pinned, cache, osv = load("advisories", FORMAT_2), tmp_path / "cache", Osv(tmp_path / "osv")
    osv.publish(*pinned["records"])
    key = f'"{osv.folder}/PyPI/all.zip" Uid({os.geteuid()})'
    (index,) = pinned["index"].values()
    format_2.unpack({format_2.file_name("advisories-1-", key): index}, cache)
    for version in ("1.0", "2.0"):
        upstream.add_wheel("lab-words", version)
    profile = stored.profiles(local, upstream.url, cache)["default"]
    profile["policy"]["package_install"]["advisories"] = "malware"
    profile[local.type] |= osv.source("export")

    result = await app.start(profile).install_packages(["lab-words"])

    assert [line.version for line in result.installed] == ["1.0"]
    assert [path.name[:13] for path in cache.glob("advisories-*")] == ["advisories-2-"]


def test_an_audit_log_says_who_has_a_flagged_release(app, local, upstream, tmp_path, audit_log):
    audit_log.path.write_text("\n".join(load("audit", FORMAT_2)) + "\n")
    (osv := Osv(tmp_path / "osv")).publish(record("MAL-1", "lab-words", versions=["1.0"]))
    profile = stored.profiles(local, upstream.url, tmp_path / "cache")["default"]
    profile["policy"]["package_install"]["advisories"] = {}
    profile[local.type] |= osv.source("export")
    app.load(profile, **audit_log.keys)

    code, document = surface.cli("audit")

    (blocked,) = document["blocked"]
    (install,) = audit_log.events("install_packages")
    assert (code, document["errors"]) == (1, [])
    assert (blocked["name"], blocked["sandbox_id"]) == ("lab-words", install["sandbox_id"])


def test_a_worker_installs_a_project_as_it_was_asked(app, fleet, local, upstream, workdir, tmp_path):
    pinned = load("project", FORMAT_2, workdir=workdir)
    upstream.projects = pinned["listing"]
    format_2.unpack(pinned["files"], tmp_path / "cache")
    profiles = stored.profiles(local, upstream.url, tmp_path / "cache")
    fleet.start_worker(profiles)
    app.load(profiles=profiles, broker=fleet.broker)
    queue = QueueTransportFactory.create(queues_config=AKConfig.get().sandbox.broker.queue)

    for request in pinned["requests"]:
        task, group = request["task_id"], request["sandbox_session"]["sandbox_session_id"]
        queue.send(QueueName.INPUT, QueueMessage(body=json.dumps(request), group_id=group, dedup_id=task))
        answer = wait_until(lambda task=task: fleet.redis.get(fleet.prefix + task), patience=60)

    expected = pinned["answer"]
    del expected["body"]["result"]["stderr"]  # An installer prints how long it took.
    for key in ("last_used_at", "sandbox_id"):
        del expected["body"]["sandbox_session"][key]
    assert breaks(expected, json.loads(answer)) == []
