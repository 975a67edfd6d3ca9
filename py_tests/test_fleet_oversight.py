"""The approver, the audit log and spans, across a queue."""

import asyncio
import json

import pytest
from agentkernel.core.runtime import ACTING_USER_CACHE_KEY
from agentkernel.sandbox.errors import SandboxConfigError, SandboxError, SandboxPolicyError

import test_fleet
from lab import installers, telemetry
from lab.app import run_python
from lab.backends import LAB
from lab.fleet import Fleet
from lab.servers import serve
from lab.upstream import Upstream
from test_cli import run_cli

services = test_fleet.services


@pytest.fixture
def fleet(services, tmp_path):
    """It has one partition, so that whatever holds up its worker holds up every user."""
    fleet = Fleet(services, tmp_path / "fleet", partitions=1)
    yield fleet
    fleet.stop()


async def test_the_approver_is_asked_once_and_holds_up_no_worker(
    app, fleet, local, desk, audit_log, tmp_path
):
    upstream, answer = Upstream(), asyncio.Event()
    desk.decide = lambda _: answer.wait()
    with serve(upstream.handler()) as upstream.url:
        upstream.add_wheel("lab-app", "1.0")
        block = installers.block(python=installers.UV) | {"package_cache_dir": str(tmp_path)}
        policy = {"package_install": {"approver": "lab.plugins.Desk"}}
        profile = local.profile(policy, package_registries=upstream.registries, **block)
        fleet.start_worker(profile, **audit_log.keys)
        manager = app.start(profile, broker=fleet.broker, **audit_log.keys)
        installs = [asyncio.create_task(manager.install_packages(["lab-app"]))]
        app.new_user()
        await manager.upload("requirements.txt", b"lab-app==1.0")
        installs.append(asyncio.create_task(manager.install_project()))
        while len(desk.asked) < 2:
            await asyncio.sleep(0.02)

        app.new_user()
        assert (await manager.execute(command="echo served")).stdout == "served\n"
        answer.set()
        results = await asyncio.gather(*installs)

    assert [[line.name for line in result.installed] for result in results] == [["lab-app"]] * 2
    assert [request.packages for request in desk.asked] == [["lab-app"], ["lab-app==1.0"]]
    assert [event["outcome"] for event in audit_log.events("install_project")] == [
        "needs_approval",
        "succeeded",
    ]
    (install,) = audit_log.events("install_packages")
    assert (install["ak_session_id"], install["sandbox_session_id"]) == (
        app.conversations[0].id,
        "default:default",
    )
    await app.close()


@pytest.mark.parametrize(("stock", "error"), [(True, SandboxConfigError), (False, SandboxPolicyError)])
async def test_a_worker_with_no_audit_log_refuses_an_agent_that_has_one(
    app, fleet, local, audit_log, stock, error
):
    fleet.start_worker(local.profile(), stock=stock)
    manager = app.start(local.profile(), broker=fleet.broker, **audit_log.keys)

    with pytest.raises(error, match="audit_log"):
        await manager.execute(command="true")
    with pytest.raises(SandboxError):
        await manager.execute(command="#" * 2**21)
    assert audit_log.outline() == ["execute_command failed"]  # No worker has seen that one.
    await app.close()


def test_a_workers_spans_are_children_of_the_agents(fleet, local, tmp_path):
    profile, spans = local.profile() | {"scope": "per_call"}, tmp_path / "spans"
    prelude = f"from lab import telemetry; telemetry.start({str(spans)!r})\n"
    fleet.start_worker(profile, prelude=prelude)
    fleet.config(profile, tmp_path / "agent")
    agent = """
import asyncio
from agentkernel.sandbox import tools
with telemetry.tracer.start_as_current_span("tool"):
    print(asyncio.run(tools.run_command("true")))
"""

    run = run_python(prelude + agent, tmp_path / "agent", PYTHONPATH=str(LAB.parent))

    assert json.loads(run.stdout)["exit_code"] == 0
    assert set(telemetry.read(spans)) == {"tool", "tool > sandbox.create", "tool > sandbox.run"}


async def test_a_stock_worker_refuses_what_it_would_take_for_a_plain_file(app, fleet, local, tmp_path):
    fleet.start_worker(local.profile(), stock=True)
    manager = app.start(local.profile(), broker=fleet.broker)
    (tmp_path / "empty").mkdir()

    for transfer in (
        manager.upload("large", bytes(2**21)),
        manager.upload_folder("repo", tmp_path / "empty"),
    ):
        with pytest.raises(SandboxConfigError, match="upgrade this worker"):
            await transfer
    await app.close()


async def test_a_release_that_one_worker_installed_is_recalled_by_another(
    app, fleet, local, audit_log, tmp_path
):
    upstream = Upstream()
    with serve(upstream.handler()) as upstream.url:
        upstream.add_wheel("lab-app", "1.0")
        block = installers.block(python=installers.UV) | {"package_cache_dir": str(tmp_path)}
        profile = local.profile({"package_install": {}}, package_registries=upstream.registries, **block)
        keys = audit_log.keys | {"state_dir": str(tmp_path / "state")}
        first = fleet.start_worker(profile, **keys)
        manager = app.start(profile, broker=fleet.broker, **keys)
        app.conversations[0].get_volatile_cache().set(ACTING_USER_CACHE_KEY, "ada")
        assert (await manager.install_packages(["lab-app"])).exit_code == 0
        first.terminate()
        first.wait()
        fleet.start_worker(profile, **keys)
        assert (await manager.execute(code="import lab_app")).exit_code == 0

        assert run_cli(app, "revoke", "lab-app")[0] == 0
        result = await manager.execute(code="import lab_app")

    assert result.exit_code == 1 and "were recalled" in result.notice
    assert audit_log.events("package_recalled")[0]["acting_user"] == "ada"


async def test_a_worker_whose_config_lacks_access_refuses(app, fleet, local):
    fleet.start_worker(local.profile())
    manager = app.start(local.profile() | {"access": {"agents": ["agent"]}}, broker=fleet.broker)

    with pytest.raises(SandboxError, match="does not set access"):
        await manager.execute(command="true")
