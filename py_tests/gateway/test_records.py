"""The record of each sandbox in `state_dir`."""

import asyncio
import contextlib
import json
import shutil

import pytest
from agentkernel.sandbox import ExecutionManager
from test_installs import receipt

from lab.app import reset_host


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


def records(state):
    """Those of agents' sandboxes. The store's own come and go in the background."""
    found = []
    for path in state.glob("records-1/*.json"):
        with contextlib.suppress(FileNotFoundError):
            found.append(json.loads(path.read_text()))
    return [record for record in found if not record.get("is_throwaway")]


def packages(state):
    (record,) = records(state)
    return {package["name"]: package for package in record["packages"]}


def another_worker():
    """Loads the same config with nothing in memory. The conversation goes on."""
    reset_host()
    return ExecutionManager.get()


@pytest.mark.parametrize("ecosystem", ["python", "node"])
async def test_it_has_the_owner_and_what_is_installed_and_goes_with_the_sandbox(
    app, gateway, upstream, state, ecosystem
):
    for version in ("1.0.0", "2.0.0"):
        upstream.add_wheel("lab-lib", version)
        upstream.add_npm("lab-lib", version)
    upstream.add_wheel("lab-app", "1.0.0", ["lab-lib"])
    upstream.add_npm("lab-app", "1.0.0", dependencies={"lab-lib": "*"})
    manager = gateway(sandbox={"state_dir": str(state)})

    result = await manager.install_packages(["lab-app"], ecosystem=ecosystem)

    (record,), (session,) = records(state), manager.list_sessions()
    assert (record["v"], record["id"], record["profile"]) == (1, session.sandbox_id, "default")
    assert record["owner"]["ak_session_id"] == app.conversations[0].id
    assert {name: package["hash"] for name, package in packages(state).items()} == {
        line.name: line.hash for line in result.installed
    }
    app_line = packages(state)["lab-app"]
    assert (app_line["ecosystem"], app_line["dependencies"]) == (ecosystem, ["lab-lib"])
    assert app_line["index"].startswith(upstream.url) and "1.0.0" in app_line["file"]

    await another_worker().install_packages(
        ["lab-lib==1.0.0" if ecosystem == "python" else "lab-lib@1"], ecosystem=ecosystem
    )

    assert sorted((package["name"], package["version"]) for package in records(state)[0]["packages"]) == [
        ("lab-app", "1.0.0"),
        ("lab-lib", "1.0.0"),
    ]
    await ExecutionManager.get().destroy_session(session.sandbox_session_id)
    assert records(state) == []


async def test_another_worker_knows_what_was_approved(gateway, upstream, desk, state):
    upstream.add_npm("lab-app", "1.0.0", dependencies={"lab-lib": "^1"})
    for version in ("1.0.0", "2.0.0"):
        upstream.add_npm("lab-lib", version)
    manager = gateway({"approver": "lab.plugins.Desk"}, sandbox={"state_dir": str(state)})
    await manager.install_packages(["lab-app"], ecosystem="node")

    # npm moves the first install's dependency aside, and fetches it again.
    result = await another_worker().install_packages(["lab-lib@2"], ecosystem="node")

    assert "lab-lib 2.0.0" in receipt(result)
    assert records(state)[0]["approvals"] == {"node": ["lab-app", "lab-lib@2"]}


async def test_a_sandbox_with_no_record_gets_one(app, each_provider, state):
    manager = app.start(each_provider.profile(), state_dir=str(state))
    await manager.upload("file", b"kept")
    shutil.rmtree(state)

    result = await another_worker().execute(command="cat file")

    (record,) = records(state)
    assert (result.stdout, result.notice) == ("kept", None)
    assert (record["id"], record["provider"]) == (manager.list_sessions()[0].sandbox_id, each_provider.type)


async def test_calls_go_on_when_the_folder_can_no_longer_be_written(app, local, state, logs):
    await app.start(local.profile(), state_dir=str(state)).execute(command="true")
    shutil.rmtree(state)
    state.write_text("in the way")

    app.new_user()
    results = [await ExecutionManager.get().execute(command="echo ran") for _ in range(2)]

    assert [result.stdout for result in results] == ["ran\n"] * 2
    assert sum("check sandbox.state_dir" in line for line in logs("ak.sandbox.provider")) == 1


async def test_what_a_cut_install_was_served_is_not_in_it(gateway, upstream, state):
    upstream.add_wheel("lab-app", "1.0", ["lab-slow"], with_metadata=True)
    upstream.add_wheel("lab-slow", "1.0", with_metadata=True)
    upstream.add_wheel("lab-other", "1.0")
    upstream.faults["lab_slow-1.0-py3-none-any.whl"] = [None, "hang"]
    manager = gateway(sandbox={"state_dir": str(state)})
    install = asyncio.ensure_future(manager.install_packages(["lab-app"]))
    while "/files/lab_slow-1.0-py3-none-any.whl" not in upstream.downloads():
        assert not install.done(), install.result()
        await asyncio.sleep(0.02)

    install.cancel()
    await asyncio.wait([install])

    assert packages(state) == {}
    await manager.install_packages(["lab-other"])
    assert packages(state).keys() == {"lab-other"}
