"""Writes format-2/*.json. With commit f30e37f installed, run `pytest py_tests/compat/record.py`.

A file that exists is never replaced, so that a later build cannot record over the release.
"""

import json

import pytest

from compat import format_2, stored
from compat.pinned import FORMAT_2
from lab.osv import Osv, record
from lab.servers import serve, wait_until
from lab.upstream import Upstream


@pytest.fixture
def upstream():
    upstream = Upstream()
    with serve(upstream.handler()) as upstream.url:
        yield upstream


def write(name, document, **places):
    text = json.dumps(document, indent=1) + "\n"
    for place, value in places.items():
        text = text.replace(str(value), f"${{{place}}}")
    FORMAT_2.mkdir(exist_ok=True)
    with (FORMAT_2 / f"{name}.json").open("x") as file:
        file.write(text)


async def test_record_builds_and_bytecode(app, docker, upstream, tmp_path):
    upstream.add_buildable("lab-source", "1.0", "import uuid; FACTS['token'] = uuid.uuid4().hex")
    upstream.add_wheel("lab-big", "1.0", files={f"lab_big_parts/m{number}.py": "" for number in range(45)})
    cache = tmp_path / "cache"
    manager = app.start(format_2.profile(docker, upstream, cache, {"build_from_source": True}))
    assert (await manager.install_packages(["lab-source", "lab-big"])).exit_code == 0
    token = await manager.execute(code="import lab_source; print(lab_source.FACTS['token'])")
    names = format_2.record_names(upstream.projects, docker.block["image"])
    wait_until(lambda: {path.name for path in cache.glob("build-1-*")} == set(names.values()))

    records = {role: (cache / name).read_text() for role, name in names.items()}
    files = format_2.pack(cache, "sha256-*")
    write("cache", {"listing": upstream.projects, "token": token.stdout, "records": records, "files": files})


async def test_record_bubblewrap_and_the_audit_log(app, bubblewrap, upstream, workdir, tmp_path, audit_log):
    upstream.add_wheel("lab-words", "1.0")
    osv, cache = Osv(tmp_path / "osv"), tmp_path / "cache"
    osv.publish(record("PYSEC-1", "lab-words", versions=["2.0"], summary="lab-words 2.0 contains malware"))
    profile = format_2.profile(bubblewrap, upstream, cache, {"advisories": {}}, **osv.source("export"))
    manager = app.start(profile, deployment="format-2", **audit_log.keys)
    assert (await manager.install_packages(["lab-words"])).exit_code == 0
    await manager.upload("file", b"kept")
    await manager.execute(command="find ~ -name '*.pyc' -delete")

    (directory,) = workdir.iterdir()
    files = format_2.pack(directory, "[hwl]*/**/*") | format_2.pack(directory, "lock")
    files |= format_2.pack(directory, "run/started")
    session = app.conversations[0].get_non_volatile_cache().get("sandbox")
    write("bubblewrap", {"session": session, "files": files})
    write("audit", audit_log.path.read_text().splitlines())
    write("advisories", {"records": osv.records, "index": format_2.pack(cache, "advisories-1-*")})


async def test_record_a_projects_request(app, fleet, local, upstream, workdir, tmp_path, monkeypatch):
    upstream.add_wheel("lab-words", "1.0")
    profiles = stored.profiles(local, upstream.url, tmp_path / "cache")
    fleet.start_worker(profiles)
    manager = app.start(profiles=profiles, broker=fleet.broker)
    transport, sent = manager._broker._get_transport(), []

    def send(queue, message, send=transport.send):
        sent.append(json.loads(message.body))
        return send(queue, message)

    monkeypatch.setattr(transport, "send", send)
    await manager.upload("requirements.txt", b"lab-words")
    assert (await manager.install_project()).exit_code == 0

    answer = json.loads(fleet.redis.get(fleet.prefix + sent[1]["task_id"]))
    wheels = format_2.pack(tmp_path / "cache", "sha256-*")
    document = {"requests": list(sent), "answer": answer, "listing": upstream.projects, "files": wheels}
    write("project", document, workdir=workdir)
