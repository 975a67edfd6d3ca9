"""A conversation's work outlasts its sandbox. The sandbox as it was before it went is the oracle."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest
from agentkernel.sandbox.errors import SandboxProvisionError
from test_records import another_worker, packages, records

from ak_sandbox import _native
from lab.app import AuditLog
from lab.backends import started
from lab.osv import record
from lab.projects import output, put
from lab.relay import Relay, dial_engine
from lab.servers import wait_until

MAKE = """mkdir -p 'a b/empty' && echo é > 'a b/é.txt' && printf '#!/bin/sh\\n' > run && chmod 750 run &&
ln run twin && ln -s 'a b/é.txt' near && ln -s /etc/passwd far && head -c 3000000 /dev/urandom > .big"""
LISTING = "find . -mindepth 1 -printf '%p %y %m %l\\n' -type f -exec md5sum {} ';' | sort"
IDLE = 2
# Saves the idle sandboxes of the config that it finds, or restores one.
WORKER = """
import asyncio, sys
from agentkernel.core.config import AKConfig
from agentkernel.sandbox import SandboxPrincipal
from agentkernel.sandbox.factory import SandboxProviderFactory
from ak_sandbox.host import stock

async def main():
    provider, policy = SandboxProviderFactory.get("default"), stock.policy_of(AKConfig.get().sandbox.profiles["default"])
    print(flush=True)
    if sys.argv[1] == "save":
        await provider._retire(sys.argv[2], False)
    else:
        await provider.attach(sys.argv[2], principal=SandboxPrincipal(subject="other"), policy=policy)

asyncio.run(main())
"""
BUILDER = """
import asyncio
from agentkernel.core.base import Session
from agentkernel.sandbox import ExecutionManager

Session.current_session.set(Session("user"))
asyncio.run(ExecutionManager.get().install_packages(["lab-slow"]))
"""


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def start(app, upstream, cache, state):
    for version in ("1.0.0", "2.0.0"):
        upstream.add_wheel("lab-lib", version, age=1)
        upstream.add_npm("lab-lib", version, age=1)
    upstream.add_wheel("lab-app", "1.0.0", ["lab-lib<2"])
    upstream.add_npm("lab-app", "1.0.0", dependencies={"lab-lib": "^1"})

    def start(backend, install=None, *, policy=None, profile=None, sandbox=None, **block):
        """Starts a worker with this config. The conversation goes on, if there is one."""
        install = {"ecosystems": ["python", "node"]} | (install or {})
        policy = {"network_egress": "deny", "strict": False, "package_install": install} | (policy or {})
        defaults = {
            "package_installers": {"python": ["pip", "install"], "node": ["npm", "install"]},
            "package_registries": upstream.registries,
            "package_cache_dir": str(cache),
            "package_store": False,
        }
        keys = (
            backend.profile(policy, **defaults | block)
            | {"idle_timeout": IDLE, "retain": "1h"}
            | (profile or {})
        )
        app.load(keys, **{"state_dir": str(state)} | (sandbox or {}))
        if not app.conversations:
            app.new_user()
        return another_worker()

    return start


def saved(state):
    return [json.loads(path.read_text()) for path in state.glob("saved-1/*/work.json")]


async def until(condition):
    await asyncio.to_thread(wait_until, condition)


async def removed(backend):
    await until(lambda: not backend.sandboxes())


@pytest.mark.parametrize("each_provider", ["bubblewrap", "docker", "kubernetes"], indirect=True)
async def test_files_and_releases_come_back_and_go_with_a_destroy(
    start, each_provider, upstream, state, tmp_path
):
    log = AuditLog(tmp_path / "audit")
    manager = start(each_provider, sandbox=log.keys, profile={"idle_timeout": 4})
    await output(manager, MAKE)
    for ecosystem in ("python", "node"):
        await manager.install_packages(["lab-app"], ecosystem=ecosystem)
    before, recorded, old = (
        await output(manager, LISTING),
        records(state)[0]["packages"],
        await started(manager),
    )
    await removed(each_provider)
    upstream.add_wheel("lab-lib", "1.5.0")
    assert {oct(path.stat().st_mode)[-2:] for path in state.glob("saved-1/**/*")} == {"00"}

    result = await another_worker().execute(command=f"{LISTING}; pip freeze 2>/dev/null | grep lab")

    assert result.stdout == before + "\nlab-app==1.0.0\nlab-lib==1.0.0\n"
    assert "its variables, its processes and its other files are gone" in result.notice
    assert sorted(map(str, records(state)[0]["packages"])) == sorted(map(str, recorded))
    assert [event["restored_from"] for event in log.events("sandbox_restored")] == [old]
    assert not list(state.glob("saved-1/*/*.tar"))
    await removed(each_provider)
    await another_worker().destroy_session("default:default")
    assert [work["state"] for work in saved(state)] == ["restored"]


async def test_a_projects_environment_is_in_use_again(start, bubblewrap):
    manager = start(bubblewrap)
    await put(manager, {"app/requirements.txt": "lab-app"})
    await manager.install_packages(["lab-lib==2.0.0"])
    await manager.install_project("app")
    ask = "python -c 'import lab_lib; print(lab_lib.__file__)'; ls ~/.local/lib/*/site-packages app/.venv/lib/*/* | grep lab_lib-"
    before = await output(manager, ask)
    await removed(bubblewrap)

    assert await output(manager, ask) == before and "app/.venv" in before


@pytest.mark.parametrize("rule", ["deny", "advisory", "age", "allow"])
async def test_a_release_that_todays_rules_hide_is_not_brought_back(start, bubblewrap, osv, state, rule):
    manager = start(bubblewrap)
    await manager.install_packages(["lab-app"])
    await manager.install_packages(["lab-app"], path="job")
    await manager.install_packages(["lab-app"], ecosystem="node")
    await removed(bubblewrap)
    osv.publish(record("MAL-1", "lab-lib", versions=["1.0.0"]))
    install = {
        "deny": {"deny": {"python": ["lab-lib"], "node": ["lab-lib"]}},
        "age": {"min_release_age": "7d"},
        "allow": {"allow": {"python": ["other"], "node": ["other"]}},
    }
    manager = start(bubblewrap, install.get(rule), **osv.source("api") if rule == "advisory" else {})

    result = await manager.execute(
        command="find ~ /workspace -name 'lab[-_]lib*' -o -name lab-app -o -name 'lab_app-*'"
    )

    assert "lib" not in [line.rpartition("/")[2][4:7] for line in result.stdout.splitlines()]
    assert len(result.stdout.splitlines()) == (0 if rule == "allow" else 3)
    assert '"lab-lib==1.0.0" (' in result.notice and "lab-lib@1.0.0 (" in result.notice
    assert set(packages(state)) == (set() if rule == "allow" else {"lab-app"})


async def test_a_restore_that_fails_can_be_tried_again(start, bubblewrap, upstream, state):
    manager = start(bubblewrap)
    await output(manager, "echo kept > file")
    await manager.install_packages(["lab-app"])
    await removed(bubblewrap)
    down = {"python": "http://127.0.0.1:1/simple/", "node": upstream.registries["node"]}

    with pytest.raises(SandboxProvisionError, match="nothing is lost, so try again"):
        await start(bubblewrap, {"timeout": 3}, package_registries=down).execute(command="true")

    await removed(bubblewrap)
    assert await output(start(bubblewrap), "cat file; python -c 'import lab_app'") == "kept"


async def test_a_connection_that_is_cut_during_a_restore_costs_no_package(app, start, docker, state):
    with Relay(dial_engine()) as relay, pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{relay.port}")
        monkeypatch.setenv("DOCKER_TLS_VERIFY", "")
        manager = start(docker)
        await manager.install_packages(["lab-app"])
        await manager.install_packages(["lab-app"], ecosystem="node")
        await removed(docker)

        restore = asyncio.create_task(manager.execute(command="true"))
        while not restore.done() and all(one.get("before_install") is None for one in records(state)):
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.3)
        relay.cut()
        await asyncio.gather(restore, return_exceptions=True)

        await output(manager, """python -c 'import lab_app' && node -e 'require("lab-app")'""")
        [last] = records(state)
        assert sorted(one["ecosystem"] for one in last["packages"]) == ["node", "node", "python", "python"]
        await app.close()


async def test_a_save_that_fails_keeps_the_sandbox_until_its_limit(start, bubblewrap, state, caplog):
    manager = start(bubblewrap, profile={"retain": "8 seconds"})
    await output(manager, "echo kept > file")
    (state / "saved-1").touch()

    await until(lambda: "could not be saved" in caplog.text)

    assert "it is kept" in caplog.text and await output(manager, "cat file") == "kept"
    await removed(bubblewrap)
    assert "its work is lost" in caplog.text
    assert "files and packages are gone" in (await manager.execute(command="true")).notice


async def test_saved_work_expires(start, bubblewrap, state):
    manager = start(bubblewrap, profile={"retain": "2 seconds"})
    await output(manager, "touch file")
    await until(lambda: saved(state))

    await until(lambda: not list(state.glob("saved-1/*")))

    result = await manager.execute(command="ls")
    assert result.stdout == "" and "had expired (retain: 2 seconds)" in result.notice


async def test_each_conversation_gets_its_own_and_two_workers_restore_once(app, start, bubblewrap):
    manager = start(bubblewrap)
    await output(manager, "echo first > file")
    app.new_user()
    await output(manager, "echo second > file")
    await removed(bubblewrap)

    both = await asyncio.gather(*(output(one, "cat file") for one in (manager, another_worker())))

    assert both == ["second", "second"] and len(bubblewrap.sandboxes()) == 1
    app.switch_to(app.conversations[0])
    assert await output(another_worker(), "cat file") == "first"


async def test_a_call_during_a_save_loses_nothing(start, bubblewrap, state):
    manager = start(bubblewrap)
    await output(manager, "head -c 200000000 /dev/zero > big")
    await until(lambda: list(state.glob("saved-1/*/*.tar")))

    await output(manager, "rm big; echo late > file")

    await removed(bubblewrap)
    assert await output(manager, "ls; cat file") == "file\nlate"


@pytest.mark.parametrize("delay", [0.02, 0.08, 0.15, 0.3])
async def test_a_worker_may_be_killed_at_any_moment(start, bubblewrap, delay):
    manager = start(bubblewrap, profile={"idle_timeout": 0})
    await output(manager, f"{MAKE} && head -c 50000000 /dev/zero > zeros")
    await manager.install_packages(["lab-app"])
    before, sandbox = await output(manager, LISTING), await started(manager)

    async def work(action, seconds):
        with subprocess.Popen(
            [sys.executable, "-c", WORKER, action, sandbox], stdout=subprocess.PIPE
        ) as worker:
            await asyncio.to_thread(worker.stdout.readline)
            await (asyncio.sleep(seconds) if seconds else asyncio.to_thread(worker.wait))
            worker.kill()

    for action, seconds in [("save", delay), ("save", None), ("restore", 4 * delay)]:
        await work(action, seconds)
        assert action == "restore" or seconds or not bubblewrap.sandboxes()

    assert await output(manager, f"{LISTING}; python -c 'import lab_app'") == before
    # What the killed worker had begun goes as any idle sandbox does.
    start(bubblewrap)
    await removed(bubblewrap)


async def test_a_build_whose_worker_was_killed_is_neither_listed_nor_saved(
    start, bubblewrap, upstream, state
):
    upstream.add_buildable("lab-slow", "1.0", "open('building', 'w'); import time; time.sleep(600)")
    start(bubblewrap, {"build_from_source": True, "timeout": 15})
    with subprocess.Popen([sys.executable, "-c", BUILDER]) as worker:
        await until(lambda: list(Path(bubblewrap.block["workdir"]).rglob("building")))
        worker.kill()
    assert len(bubblewrap.sandboxes()) == 2 and len(_native.inventory(state, None)[0]) == 1

    await removed(bubblewrap)

    assert len(saved(state)) == 1


async def test_a_sandbox_that_is_replaced_gets_its_packages_again(start, docker):
    manager = start(docker, profile={"idle_timeout": 600, "retain": None})
    await manager.install_packages(["lab-app"])

    result = await start(docker, profile={"idle_timeout": 600, "retain": None}, hardened=True).execute(
        code="import lab_app"
    )

    assert result.exit_code == 0 and "was replaced" in result.notice and "installed again" in result.notice


async def test_an_image_with_no_python_keeps_its_files(app, docker, state):
    profile = docker.profile({"network_egress": "deny", "timeout": 2}, image="ak-lab/busybox") | {
        "idle_timeout": IDLE,
        "retain": "1h",
    }
    manager = app.start(profile, state_dir=str(state), flavor="thread")
    await output(manager, "echo kept > file")
    await removed(docker)

    result = await manager.execute(command="cat file")

    assert result.stdout == "kept\n" and "files and packages are gone" in result.notice


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"type": "local_subprocess", "local_subprocess": {}}, "retain needs bubblewrap"),
        ({"scope": "per_call"}, "no effect with scope: per_call"),
        ({"retain": 7}, "needs a unit"),
    ],
)
def test_retain_that_cannot_be_honoured_does_not_load(app, keys, cause):
    with pytest.raises(ValueError, match=cause):
        app.load({"type": "bubblewrap", "retain": "7d"} | keys)


async def test_a_package_from_a_folder_is_named_as_gone(start, bubblewrap):
    manager = start(bubblewrap)
    info = "$(python -m site --user-site)/mine-0.1.dist-info"
    origin = json.dumps({"url": "file:///workspace/src/mine", "dir_info": {"editable": True}})
    await output(
        manager,
        f"mkdir -p {info} && cd {info} && printf 'Name: mine\\nVersion: 0.1' > METADATA && echo '{origin}' > direct_url.json",
    )
    await removed(bubblewrap)

    assert (
        "install them again: mine (from the folder ./src/mine)"
        in (await manager.execute(command="true")).notice
    )


async def test_the_store_is_ready_for_a_restore_before_anybody_comes_back(start, bubblewrap, store):
    manager = start(bubblewrap, package_store=True)
    await manager.install_packages(["lab-app"])
    await store.remembered(2)
    await removed(bubblewrap)

    assert await output(manager, "pip freeze | grep lab") == "lab-app==1.0.0\nlab-lib==1.0.0"
    assert store.recalled == 1
