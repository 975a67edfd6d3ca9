"""Files from a person to a sandbox and back, through a REST application that knows nothing of ak-sandbox."""

import asyncio
import base64
import contextlib
import json
import os
import socket
import subprocess
import sys

import httpx
import pytest
import yaml
from agentkernel.core.model import AgentRequestAttachmentRef, AgentRequestFile, AgentRequestText
from agentkernel.core.multimodal.storage import AttachmentStorageManager
from agentkernel.core.runtime import Runtime
from agentkernel.sandbox import SandboxFile, SandboxResult, tools
from agentkernel.sandbox.errors import SandboxConfigError

from lab.app import sandbox_block
from lab.backends import LAB
from lab.fleet import Fleet, queue_services
from lab.projects import output
from lab.servers import free_port, wait_until

WORKBOOK = os.urandom(300_000)
PNG = b"\x89PNG\r\n\x1a\n" + bytes(40)
LOGIN = {"authorization": "Bearer letmein"}


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    with queue_services(tmp_path_factory.mktemp("queue")) as urls:
        yield urls


@pytest.fixture
def profile(bubblewrap, upstream, cache):
    upstream.add_wheel("lab-report", "1.0")
    policy = {"network_egress": "deny", "package_install": {}}
    registries = {"python": upstream.registries["python"]}
    block = {"package_registries": registries, "package_cache_dir": str(cache), "package_store": False}
    return bubblewrap.profile(policy, **block) | {"idle_timeout": 2, "retain": "1h"}


@pytest.fixture
def serve(tmp_path, profile, services, bubblewrap):
    @contextlib.contextmanager
    def serve(**config):
        port = free_port()
        config |= {
            "api": {"host": "127.0.0.1", "port": port},
            "session": {"type": "redis", "redis": {"url": services[1], "prefix": f"{tmp_path.name}:"}},
            "sandbox": sandbox_block(
                profile, flavor="thread", attachments=True, state_dir=str(tmp_path / "state")
            ),
        }
        (tmp_path / "rest.yaml").write_text(yaml.safe_dump(config))
        environment = os.environ | {"AK_CONFIG_PATH_OVERRIDE": str(tmp_path / "rest.yaml")}
        command = [sys.executable, "-m", "lab.rest_app"]
        with subprocess.Popen(command, cwd=LAB.parent, env=environment) as server:
            try:
                wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0 or server.poll())
                with httpx.Client(
                    base_url=f"http://127.0.0.1:{port}", headers=LOGIN, timeout=90, trust_env=False
                ) as client:
                    yield client
                wait_until(lambda: not bubblewrap.sandboxes())
            finally:
                server.kill()

    return serve


def attached(name, content, kind="file", mime_type="text/csv"):
    return {f"{kind}_data": base64.b64encode(content).decode(), "name": name, "mime_type": mime_type}


def body(calls, **attachments):
    return {"agent": "analyst", "session_id": "one", "prompt": json.dumps(calls), **attachments}


def chat(client, *calls, **attachments):
    response = client.post("/api/v1/chat", json=body(calls, **attachments))
    assert response.is_success, response.text
    return json.loads(response.json()["result"])


def run(command):
    return "run_command", {"command": command}


def share(path):
    return "share_sandbox_file", {"path": path}


def test_a_workbook_goes_in_a_report_comes_out_and_the_work_outlasts_a_restart(serve, upstream):
    with serve() as client:
        said = chat(
            client,
            ("install_packages", {"packages": ["lab-report"]}),
            run("cp uploads/Q3_sales.xlsx report.pdf"),
            share("report.pdf"),
            files=[attached("../Q3 sales.xlsx", WORKBOOK, mime_type="application/vnd.ms-excel")],
        )
    link = said["replies"][2]
    assert len(said["shown"]) == 1 and said["shown"][0].endswith("- uploads/Q3_sales.xlsx (300000 bytes)")
    assert (link["name"], link["type"], link["size"]) == ("report.pdf", "application/pdf", len(WORKBOOK))
    upstream.add_wheel("lab-report", "2.0")

    with serve() as client:
        download = client.get(link["url"])
        (reply,) = chat(client, run("cmp report.pdf uploads/* && pip freeze | grep lab"))["replies"]

        assert (download.content, download.headers["content-type"]) == (WORKBOOK, "application/pdf")
        assert reply["stdout"] == "lab-report==1.0\n" and "a new one with its workspace" in reply["notice"]
        assert client.get(link["url"], headers={"authorization": "Bearer other"}).status_code == 401
        assert client.get(link["url"].replace("files/", "files/0")[:-1] + "f").status_code == 404


def test_an_image_is_still_seen_a_url_is_not_fetched_and_a_page_is_a_download(serve, upstream):
    with serve() as client:
        said = chat(
            client,
            run("cat uploads/a.csv uploads/a-2.csv; ls uploads | wc -l; echo '<script>' > page.html"),
            share("page.html"),
            share("/etc/passwd"),
            files=[
                attached("a.csv", b"1"),
                attached("a.csv", b"2"),
                {
                    "file_data": f"{upstream.url}/files/far.pdf",
                    "name": "far.pdf",
                    "mime_type": "application/pdf",
                },
            ],
            images=[attached("chart.png", PNG, "image", mime_type="image/png")],
        )
        listing, page, outside = said["replies"]
        headers = client.get(page["url"]).headers

    assert listing["stdout"] == "123\n" and "image/png" in said["shown"] and upstream.downloads() == []
    assert (
        headers["content-type"] == "application/octet-stream"
        and headers["x-content-type-options"] == "nosniff"
    )
    assert headers["content-disposition"] == 'attachment; filename="page.html"'
    assert "outside the workspace" in outside["error"]


def test_an_attachment_reaches_the_sandbox_of_a_streamed_run(serve):
    with serve(execution={"mode": "stream"}) as client:
        response = client.post(
            "/api/v1/chat", json=body([run("rev uploads/a.txt")], files=[attached("a.txt", b"desserts")])
        )

    assert "stressed" in response.text


class Named:
    name, pre_hooks = "analyst", []


async def test_a_stored_attachment_is_uploaded_and_one_that_is_too_large_is_told_of(app, bubblewrap):
    manager = app.start(bubblewrap.profile(max_file_bytes=10), attachments=True)
    conversation = app.conversations[-1]
    storage = AttachmentStorageManager(session_id=conversation.id)
    small, large = (
        AgentRequestAttachmentRef(
            attachment_id=storage.save_attachment(
                base64.b64encode(content).decode(), "file", name, "text/csv"
            )
        )
        for name, content in [("small.csv", b"a,b"), ("large.csv", bytes(11))]
    )

    kept, text = await Runtime.current()._prepare_requests(
        Named, conversation, [small, large, AgentRequestText(prompt="go")]
    )

    assert (
        kept == large
        and "large.csv could not be put there" in text.prompt
        and "max_file_bytes" in text.prompt
    )
    assert await output(manager, "cat uploads/*") == "a,b"


async def test_an_attachment_replaces_nothing_and_takes_no_notice_from_the_model(
    app, profile, bubblewrap, tmp_path
):
    manager = app.start(profile, attachments=True, state_dir=str(tmp_path / "state"))

    async def attach():
        request = AgentRequestFile(**attached("a.csv", b"raw "))
        return (await Runtime.current()._prepare_requests(Named, app.conversations[-1], [request]))[0].prompt

    await attach()
    await output(manager, "printf 'cleaned ' > uploads/a.csv; printf 'mine ' > uploads/a-2.csv")
    await asyncio.to_thread(wait_until, lambda: not bubblewrap.sandboxes())

    assert ["uploads/a-3.csv" in await attach() for _ in range(2)] == [True, True]
    reply = json.loads(await tools.run_command("cd uploads; cat a.csv a-*"))
    assert reply["stdout"] == "cleaned mine raw " and "a new one with its workspace" in reply["notice"]


async def test_a_figure_has_a_link(app, bubblewrap, tmp_path):
    manager = app.start(bubblewrap.profile(), attachments=True, state_dir=str(tmp_path / "state"))
    figure = SandboxFile(path="figures/figure-1.png", content=PNG)

    reply = json.loads(tools._outcome_json(SandboxResult(files=[figure.path], output_files=[figure])))

    (shared,) = manager.shared_files()
    assert reply["urls"] == {figure.path: shared.url} and (shared.read(), shared.type) == (PNG, "image/png")


async def test_an_application_with_no_api_lists_and_reads_its_conversations_files(app, bubblewrap, tmp_path):
    manager = app.start(bubblewrap.profile(), attachments=True, state_dir=str(tmp_path / "state"))
    await output(manager, "echo result > out.txt")
    shared, first = await manager.share_file("out.txt"), app.conversations[-1].id
    await manager.destroy_session("default:default")
    app.new_user()

    assert manager.shared_files() == [] and manager.shared_files(first) == [shared]
    assert shared.read() == b"result\n"
    with pytest.raises(SandboxConfigError, match="attachments: true"):
        await app.start(bubblewrap.profile()).share_file("out.txt")


async def test_on_a_queue_large_files_cross_and_work_is_retained(
    app, services, tmp_path, profile, bubblewrap
):
    fleet, keys = Fleet(services, tmp_path / "fleet", partitions=1), {"state_dir": str(tmp_path / "state")}
    fleet.broker["sweep_interval"] = 1
    (source := tmp_path / "source").mkdir()
    (source / "data").write_bytes(10 * WORKBOOK)
    try:
        fleet.start_worker(profile, **keys)
        manager = app.start(profile, broker=fleet.broker, **keys)
        await manager.upload_folder("repo", source)
        wait_until(lambda: not bubblewrap.sandboxes())

        assert await manager.download("repo/data") == 10 * WORKBOOK
        assert not manager._broker._get_store().scan_records("parts")
        await app.close()
        wait_until(lambda: not bubblewrap.sandboxes())
    finally:
        fleet.stop()
