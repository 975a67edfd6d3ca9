"""A queue whose agents and workers are of different releases, or stock."""

import asyncio
import json

import pytest
from agentkernel.pipeline.envelope import QueueMessage, QueueName
from agentkernel.sandbox.broker.wire import BrokerWireCodec
from agentkernel.sandbox.errors import (
    SandboxConfigError,
    SandboxPolicyError,
)

import test_fleet
from lab.app import finished, run_python, unchecked_request
from lab.backends import INSIDE, docker_cli, serve_index_inside
from lab.servers import serve, wait_until
from lab.upstream import Upstream
from test_fleet import INSTALLS

fleet = test_fleet.fleet
services = test_fleet.services
start = test_fleet.start
LIMITS = {"hardened": True, "user": "1000:1000", "env": {"TZ": "UTC"}, "pids_limit": 64, "workspace_mb": 8}


async def test_a_project_crosses_the_queue_in_a_form_that_earlier_workers_refuse(
    app, fleet, docker, tmp_path, monkeypatch
):
    upstream = Upstream()
    with serve(upstream.handler()) as upstream.url:
        digest = upstream.add_buildable("lab-app", "1.0")
        block = {
            "package_registries": {"python": upstream.registries["python"]},
            "package_cache_dir": str(tmp_path),
        }
        profile = docker.profile(
            {"network_egress": "deny", "package_install": {"build_from_source": True}}, **block
        )
        stock, manager, sent = (
            fleet.start_worker(profile, stock=True),
            app.start(profile, broker=fleet.broker),
            [],
        )
        transport = manager._broker._get_transport()
        monkeypatch.setattr(
            transport,
            "send",
            lambda queue, message, send=transport.send: (
                sent.append(json.loads(message.body)),
                send(queue, message),
            )[1],
        )
        with pytest.raises(SandboxConfigError, match="install_project needs a worker that has ak-sandbox"):
            await manager.install_project()
        stock.terminate()
        stock.wait()
        fleet.start_worker(profile)

        await manager.upload("requirements.txt", b"lab-app")
        result = await manager.install_project()
        with pytest.raises(FileNotFoundError):
            await manager.install_project("absent")

    assert [line.model_dump() for line in result.installed] == [
        {"name": "lab-app", "version": "1.0", "hash": digest, "built": True}
    ]
    assert [
        (
            body["operation"],
            body["policy"]["install_project"],
            body["policy"]["package_install"]["build_from_source"],
        )
        for body in sent[1:3]
    ] == [
        ("upload_file", None, True),
        ("install_packages", True, True),
    ]


@pytest.mark.parametrize("policy", [{"gpus": 1}, {"package_install": {"signed_by": "acme"}}])
async def test_a_permission_field_from_a_later_release_is_refused(start, fleet, docker, policy):
    manager = start(docker.profile())
    request = unchecked_request("execute_command", {"command": "true"})
    body = json.loads(BrokerWireCodec.encode_request(request))
    body["policy"] |= policy

    manager._broker._get_transport().send(QueueName.INPUT, QueueMessage(body=json.dumps(body), group_id="s"))

    assert "cannot enforce policy." in (await finished(manager, request)).result_summary["error"]
    assert not fleet.sandboxes()


async def test_a_stock_worker_refuses_every_install_that_it_would_run_differently(app, fleet, docker):
    profiles = {
        "node": docker.profile(
            INSTALLS, package_installers={"python": ["pip", "install"], "node": ["npm", "i"]}
        ),
        "installer": docker.profile(INSTALLS, package_installers={"python": ["uv", "pip", "install"]}),
        "gateway": docker.profile(INSTALLS, package_registries={"python": "http://127.0.0.1:1/"}),
        "deny": docker.profile({"strict": False, "package_install": {"deny": {"python": ["other"]}}}),
        "rule": docker.profile(INSTALLS, package_rules={"python": "lab.plugins.OnlyLab"}),
    }
    worker = fleet.start_worker(profiles, stock=True)
    manager = app.start(profiles=profiles, broker=fleet.broker)

    for name in profiles:
        with pytest.raises(
            SandboxConfigError, match="needs a worker that has ak-sandbox; upgrade this worker"
        ):
            await manager.install_packages(
                ["lab-pad"], ecosystem="node" if name == "node" else "python", profile=name
            )

    assert "deliveries" not in worker.log()
    assert [(session.profile, session.sandbox_id) for session in manager.list_sessions()] == [
        (name, None) for name in profiles
    ]


@pytest.mark.parametrize("stock", [True, False], ids=["stock", "lacks the key"])
async def test_a_worker_that_would_ignore_a_key_refuses_and_still_serves_the_rest(app, fleet, docker, stock):
    profiles = {key: docker.profile(**{key: value}) for key, value in LIMITS.items()}
    profiles["default"] = docker.profile()
    fleet.start_worker(profiles if stock else dict.fromkeys(profiles, docker.profile()), stock=stock)
    manager = app.start(profiles=profiles, broker=fleet.broker)

    for key in LIMITS:
        error, words = (
            (SandboxConfigError, f"with {key} needs") if stock else (SandboxPolicyError, f"set {key};")
        )
        with pytest.raises(error, match=words):
            await manager.execute(command="true", profile=key)
        with pytest.raises(error, match=words):
            await manager.upload("file", b"", profile=key)

    assert not fleet.sandboxes()
    assert (await manager.execute(command="true")).exit_code == 0


async def test_a_request_names_the_keys_that_its_worker_must_have(app, fleet, docker, monkeypatch):
    profiles = {"default": docker.profile(), "limited": docker.profile(**LIMITS)}
    fleet.start_worker(profiles)
    manager = app.start(profiles=profiles, broker=fleet.broker)
    transport, policies = manager._broker._get_transport(), []

    def send(queue, message, send=transport.send):
        policies.append(json.loads(message.body)["policy"])
        return send(queue, message)

    monkeypatch.setattr(transport, "send", send)
    users = [(await manager.execute(command="id -u", profile=name)).stdout for name in profiles]
    await manager.destroy_session("default:limited")

    plain, limited, destroy = (policy.get("provider_keys") for policy in policies)
    assert (plain, sorted(limited), destroy) == (None, sorted(LIMITS), None)
    assert users == ["0\n", "1000\n"]


async def test_a_stock_worker_serves_a_plain_install_under_the_installs_timeout(start, docker):
    manager = start(docker.profile(INSTALLS | {"timeout": 3}), stock=True)
    await serve_index_inside(manager)
    container = manager.list_sessions()[0].sandbox_id
    slow_pip = f'#!/bin/sh\nsleep 4; exec /usr/bin/pip "$@" --index-url={INSIDE}/simple/'
    await manager.execute(command=f"echo '{slow_pip}' > /usr/local/bin/pip; chmod +x /usr/local/bin/pip")

    assert (await manager.install_packages(["lab-words"])).exit_code == 0

    assert (await manager.execute(code="import lab_words")).exit_code == 0
    await manager.destroy_session("default:default")
    wait_until(lambda: container not in docker_cli("ps", "-aq", "--no-trunc"))


async def test_a_stock_agent_is_denied_installs_and_its_stored_session_opens_after_the_upgrade(
    app, start, fleet, docker, tmp_path
):
    profile = docker.profile(INSTALLS)
    manager = start(profile)
    stock_agent = f"""
        import asyncio, json
        from agentkernel.core.base import Session
        from agentkernel.sandbox import ExecutionManager
        async def main():
            manager, user = ExecutionManager.get(), Session({app.conversations[0].id!r})
            Session.current_session.set(user)
            await manager.upload("file", b"kept")
            print((await manager.download("file")).decode())
            try:
                await manager._submit_op("install_packages", {{"packages": ["a"]}})
            except Exception as error:
                print(error)
            print(json.dumps(user.get_non_volatile_cache().get("sandbox")))
        asyncio.run(main())
    """

    run = await asyncio.to_thread(
        run_python,
        stock_agent,
        fleet.config(profile, tmp_path / "stock").parent,
        AK_SANDBOX_AUTO_ACTIVATE="0",
    )

    content, denial, stored = run.stdout.splitlines()
    assert content == "kept" and "not permitted" in denial
    app.conversations[0].get_non_volatile_cache().set("sandbox", json.loads(stored))
    assert await manager.download("file") == b"kept"
