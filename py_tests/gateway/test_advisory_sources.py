"""The API and the exports: what is asked and kept, and that every failure stops the install."""

import asyncio
import json
import logging
import os
import time
import zipfile

import pytest
from agentkernel.sandbox.broker.worker import BrokerWorkerCore
from agentkernel.sandbox.errors import SandboxPolicyError, SandboxProvisionError
from pydantic import ValidationError
from test_advisories import BOTH, ON, UV, publish_app
from test_installs import blocked, receipt

from lab.app import run_python, unchecked_request
from lab.osv import record
from lab.projects import put
from lab.servers import free_port

STOPPED = "no release can be checked for advisories, so the install was stopped"


def rewrite(export, members):
    with zipfile.ZipFile(export, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def flip_a_bit(export):
    rewrite(export, {"a.json": json.dumps(record("MAL-1", "lab-lib", "introduced 0"))})
    export.write_bytes(export.read_bytes().replace(b"lab-lib", b"lab-lic"))


EXPORT_FAULTS = {
    "missing": (lambda export: export.unlink(), "PyPI/all.zip is missing"),
    "stale": (lambda export: os.utime(export, (0, time.time() - 3 * 86400)), "older than max_age (2d)"),
    "from the future": (lambda export: os.utime(export, (0, time.time() + 3 * 86400)), "in the future"),
    "cut short": (lambda export: export.write_bytes(export.read_bytes()[:-30]), "not a whole zip file"),
    "a web page": (lambda export: export.write_text("<html>"), "not a whole zip file"),
    "a pipe": (lambda export: (export.unlink(), os.mkfifo(export)), "corrupt"),
    "a flipped bit": (flip_a_bit, "corrupt (a.json: "),
    "empty": (lambda export: rewrite(export, {}), "no record of any PyPI package"),
    "another ecosystem's": (
        lambda export: rewrite(export, {"a.json": json.dumps(record("MAL-1", "a", ecosystem="node"))}),
        "no record of any PyPI package",
    ),
    "a bad record": (
        lambda export: rewrite(export, {"a.json": '{"id": "A", "affected": 1}'}),
        "corrupt (a.json: ",
    ),
    "a huge record": (lambda export: rewrite(export, {"a.json": " " * 2**24 + "{}"}), "limit of 16 MiB"),
}


async def test_every_fault_of_an_export_stops_installs_until_it_is_mended(gateway, upstream, osv, logs):
    upstream.add_wheel("lab-lib", "1.0")
    manager = gateway(ON, **osv.source("exports", max_age="2d"), **UV)

    for fault, (spoil, reason) in EXPORT_FAULTS.items():
        osv.publish()
        spoil(osv.folder / "PyPI/all.zip")
        notice = blocked(await manager.install_packages(["lab-lib"]))
        assert STOPPED in notice and reason in notice, fault
        assert reason in logs("ak.sandbox.installs", logging.ERROR)[-1]

    assert upstream.requests == []
    osv.publish()
    assert receipt(await manager.install_packages(["lab-lib"])) == ["lab-lib 1.0"]


API_FAULTS = [
    (500, "it answered 500"),
    (429, "it answered 429"),
    (400, "it answered 400"),
    (401, "check its credentials"),
    (403, "it answered 403"),
    (404, "no v1/query"),
    ("hang", "it was silent"),
    (b'{"next_page_token": "again"}', "over 100 pages"),
    *(
        (body, "not a list of OSV records")
        for body in (
            b"",
            b"<html>",
            b"[]",
            b"null",
            b'{"error": "busy"}',
            b'{"vulns": {}}',
            b'{"vulns": [{"id": "A"}]}',
        )
    ),
]


async def test_every_fault_of_the_api_stops_the_install_and_is_not_kept(gateway, upstream, osv):
    upstream.add_wheel("lab-lib", "1.0")
    manager = gateway(ON | {"timeout": 4}, **osv.source("api"), **UV)
    await manager.execute(command="true")

    for fault, reason in API_FAULTS:
        osv.faults["lab-lib"] = fault
        notice = blocked(await manager.install_packages(["lab-lib"]))
        assert STOPPED in notice and reason in notice, fault

    assert upstream.requests == []
    osv.faults.clear()
    assert (await manager.install_packages(["lab-lib"])).exit_code == 0


async def test_an_api_that_is_down_is_named_without_its_password(gateway, upstream):
    upstream.add_wheel("lab-lib", "1.0")
    source = f"http://user:secret@127.0.0.1:{free_port()}"

    result = await gateway(ON | {"timeout": 4}, package_advisories=source, **UV).install_packages(["lab-lib"])

    assert "it cannot be reached" in blocked(result) and "secret" not in result.notice


@BOTH
async def test_a_failure_for_a_dependency_that_could_be_done_without_still_stops_it(
    gateway, upstream, osv, ecosystem
):
    upstream.add_both("lab-lib", "1.0.0")
    upstream.add_wheel("lab-app", "1.0.0")
    upstream.add_wheel("lab-app", "2.0.0", ["lab-lib"])
    upstream.add_npm("lab-app", "2.0.0", optionalDependencies={"lab-lib": "*"})
    osv.faults["lab-lib"] = 400

    result = await gateway(ON, **osv.source("api")).install_packages(["lab-app"], ecosystem=ecosystem)

    assert STOPPED in blocked(result)


async def test_a_failure_for_a_builds_tool_stops_it_too(gateway, upstream, osv, docker):
    upstream.add_wheel("lab-tool", "1.0")
    upstream.add_wheel("lab-app", "1.0")
    upstream.add_buildable("lab-app", "2.0", tools=["lab-tool"])
    osv.faults["lab-tool"] = 400
    manager = gateway(ON | {"build_from_source": True}, backend=docker, **osv.source("api"))

    assert STOPPED in blocked(await manager.install_packages(["lab-app"]))


async def test_the_name_of_a_projects_own_workspace_is_never_sent(gateway, upstream, osv):
    upstream.add_npm("lab-lib", "1.0.0")
    root, own = (
        {"workspaces": ["own"], "dependencies": {"lab-lib": "*"}},
        {"name": "lab-own", "version": "1.0.0"},
    )
    lock = {"": root, "own": own, "node_modules/lab-own": {"resolved": "own", "link": True}}
    manager = gateway(ON, **osv.source("api"))
    await put(
        manager,
        {
            "package.json": root,
            "own/package.json": own,
            "package-lock.json": {"lockfileVersion": 3, "packages": lock},
        },
    )

    assert (receipt(await manager.install_project()), osv.asked) == (["lab-lib 1.0.0"], ["lab-lib"])


async def test_answers_are_used_for_max_age(gateway, upstream, osv, explain, monkeypatch):
    upstream.add_wheel("lab-lib", "1.0")
    monkeypatch.setenv("OSV_TOKEN", "token")
    osv.authorization = "Bearer token"
    gateway(ON, package_advisories={"url": f"{osv.url}/v1/", "credentials_env": "OSV_TOKEN"})
    assert await explain("lab-lib") == []
    osv.publish(record("MAL-1", "lab-lib", "introduced 0"))
    assert (await explain("lab-lib"), osv.asked) == ([], ["lab-lib"])

    gateway(ON, **osv.source("api", max_age="0.1s", credentials_env="OSV_TOKEN"))
    assert await explain("lab-lib") == ["1.0"]
    osv.records.clear()
    await asyncio.sleep(0.2)
    assert await explain("lab-lib") == []


@BOTH
async def test_names_that_are_pinned_to_an_index_are_never_sent(gateway, upstream, osv, ecosystem):
    publish_app(upstream, "1.0.0")
    url = upstream.registries[ecosystem]
    registries = upstream.registries | {ecosystem: [{"url": url, "packages": ["lab-app", "lab-l*"]}, url]}
    manager = gateway(ON, package_registries=registries, **osv.source("api"), **UV)

    assert len(receipt(await manager.install_packages(["lab-app"], ecosystem=ecosystem))) == 3
    assert osv.asked == ["lab-mid"]


async def test_an_export_is_indexed_once_for_all_workers_and_again_when_it_changes(
    app, gateway, upstream, osv, explain, cache
):
    upstream.add_wheel("lab-lib", "1.0")
    gateway(ON, **osv.source("exports"))
    assert await asyncio.gather(*(explain("lab-lib") for _ in range(4))) == [[]] * 4
    (index,) = cache.glob("advisories-2-*")
    made = index.stat()

    other = run_python(
        "from ak_sandbox.cli import main; main(['explain', '--live', 'lab-lib'])", app.directory
    )
    assert other.returncode == 0 and (index.stat().st_ino, index.stat().st_mtime_ns) == (
        made.st_ino,
        made.st_mtime_ns,
    )

    osv.publish(record("MAL-1", "lab-lib", "introduced 0"))
    assert await explain("lab-lib") == ["1.0"]
    assert list(cache.iterdir()) == [index]


async def test_a_damaged_index_never_passes_for_a_clean_package(gateway, upstream, osv, explain, cache):
    upstream.add_wheel("lab-lib", "1.0")
    osv.publish(record("MAL-1", "lab-lib", versions=["1.0"]))
    gateway(ON, **osv.source("exports"))
    await explain("lab-lib")
    (index,) = cache.iterdir()
    whole = index.read_bytes()

    for damaged in (whole[:-1], b"", whole[:-40] + bytes(16) + whole[-24:]):
        index.write_bytes(damaged)
        gateway(ON, **osv.source("exports"))
        assert await explain("lab-lib") == ["1.0"]

    index.write_bytes(whole.replace(b'"1.0"', b'"1.1"'))
    with pytest.raises(SandboxProvisionError, match="damaged"):
        await explain("lab-lib")
    assert await explain("lab-lib") == ["1.0"]


async def test_an_export_works_with_a_cache_that_cannot_be_written(gateway, upstream, osv, explain):
    upstream.add_wheel("lab-lib", "1.0")
    osv.publish(record("MAL-1", "lab-lib", versions=["1.0"]))
    gateway(ON, package_cache_dir="/proc/cache", **osv.source("exports"))

    assert await explain("lab-lib") == ["1.0"]


@pytest.mark.parametrize(
    ("install", "source", "message"),
    [
        (ON, None, "no built-in source"),
        ({"advisories": "severe"}, "osv", "unknown variant `severe`"),
        ({"advisories": {"blok": "high"}}, "osv", "did you mean 'block'"),
        ({"advisories": False}, "osv", "leave out this key and package_advisories"),
        ({"advisories": {"ignore": ["https://example.com/GHSA-1"]}}, "osv", "one id in each entry"),
        ({"min_project_age": 30}, "osv", "needs a unit"),
        (ON, {"url": "https://osv.example.com", "path": "osv"}, "either url"),
        (ON, {}, "either url"),
        (ON, {"url": "osv.example.com"}, "http or https"),
        (ON, {"path": "osv", "max_age": 2}, "needs a unit"),
    ],
)
def test_a_config_that_cannot_work_says_why(app, local, install, source, message):
    block = {
        "package_installers": {"python": "pip install"},
        "package_registries": {"python": "https://mirror.example.com/"},
    }

    with pytest.raises(ValidationError, match=message):
        app.load(local.profile({"package_install": install}, package_advisories=source, **block))


async def test_a_worker_with_no_source_refuses_a_policy_that_needs_one(gateway, upstream):
    gateway()
    request = unchecked_request("install_packages", {"packages": ["lab-lib"]}, package_install=ON)

    with pytest.raises(SandboxPolicyError, match="no package_advisories"):
        await BrokerWorkerCore().run(request)
