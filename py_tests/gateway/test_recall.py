"""A release that is revoked, denied or flagged leaves the sandboxes that have it, and the commands that see to that."""

import asyncio
import json

import pytest
from agentkernel.sandbox import ExecutionManager
from agentkernel.sandbox.errors import SandboxConfigError
from cyclonedx.schema import SchemaVersion
from cyclonedx.validation.json import JsonStrictValidator
from test_records import another_worker

from lab import installers
from lab.backends import running
from lab.osv import record
from lab.outside import ADDRESS, NAME, serve_outside
from lab.servers import wait_until
from lab.tasks import read_until, start_job
from test_cli import run_cli

HAS = {"python": "python -c 'import lab_lib'", "node": "node -e 'require(\"lab-lib\")'"}
TUNNEL = """
import os, socket, sys
proxy = socket.create_connection(('127.0.0.1', int(os.environ['http_proxy'].rpartition(':')[2])))
proxy.sendall(f'CONNECT {sys.argv[1]} HTTP/1.1\\r\\n\\r\\n'.encode())
while said := proxy.recv(100):
    print(said)
"""
# The sandbox's record is looked at once in this long.
LOOK_SECONDS = 1.1


@pytest.fixture
def start(app, gateway, upstream, bubblewrap, audit_log, tmp_path):
    """Starts a worker. The conversation goes on, if there is one."""
    upstream.add_both("lab-app", "1.0.0", ["lab-lib"])
    upstream.add_both("lab-lib", "1.0.0")
    upstream.add_both("lab-lib", "2.0.0", age=1)

    def start(install=None, *, backend=bubblewrap, **keys):
        sandbox = {"state_dir": str(tmp_path / "state")} | audit_log.keys
        manager = gateway(install, backend=backend, sandbox=sandbox, **keys)
        app.switch_to(app.conversations[0])
        return manager

    return start


@pytest.fixture
def cli(app):
    """Runs the command in a process of its own, while this one's worker goes on."""
    return lambda *arguments, **options: asyncio.to_thread(run_cli, app, *arguments, **options)


async def installed(manager, *ecosystems):
    for ecosystem in ecosystems or ["python"]:
        result = await manager.install_packages(["lab-app"], ecosystem=ecosystem)
        assert result.exit_code == 0, result


async def listed(cli, *arguments):
    sandboxes = (await cli("inventory", *arguments))[1]["sandboxes"]
    return sorted(line["purl"] for sandbox in sandboxes for line in sandbox["packages"])


async def test_a_revoked_release_goes_with_the_processes_and_another_can_be_installed(
    start, cli, each_provider, sleeper, audit_log
):
    manager = start(backend=each_provider)
    await installed(manager, "python", "node")
    await manager.execute(command=f"echo kept > file; setsid {sleeper} >/dev/null 2>&1 &")

    await cli("revoke", "lab-lib@2", "--ecosystem", "npm")
    code, answer = await cli("revoke", "Lab_Lib==2.0.0")
    result = await manager.execute(
        command=f"cat file; {HAS['python']} || {HAS['node']} || python -c 'import lab_app'"
    )

    assert (code, answer["sandboxes"]) == (0, [manager.list_sessions()[0].sandbox_id])
    assert (result.stdout, result.exit_code, await running(manager, sleeper)) == ("kept\n", 0, 0)
    assert "No module named 'lab_lib'" in result.stderr and "Cannot find module 'lab-lib'" in result.stderr
    assert "were recalled" in result.notice and "lab-lib==2.0.0, by the operator's list" in result.notice
    assert sorted(
        (one["ecosystem"], one["rule"], one["action"]) for one in audit_log.events("package_recalled")
    ) == [
        ("node", "revoked", "removed"),
        ("python", "revoked", "removed"),
    ]
    assert await listed(cli) == ["pkg:npm/lab-app@1.0.0", "pkg:pypi/lab-app@1.0.0"]
    again = await manager.install_packages(["lab-lib"])
    assert [line.version for line in again.installed] == ["1.0.0"]


async def test_a_revocation_is_listed_blocks_and_is_undone(start, cli):
    manager = start()
    await cli("revoke", "lab-lib")

    blocked = await manager.install_packages(["lab-app"])

    assert blocked.exit_code != 0 and "revoked packages (lab-lib)" in blocked.notice
    assert "lab-lib  python" in (await cli("revoke", "--list", as_json=False))[1]
    for mistake in (["lab-lib@1"], ["--undo", "other"], ["-e", "ruby", "rake"]):
        assert (await cli("revoke", *mistake))[0] == 2
    assert "is a version" in (await cli("revoke", "lab-lib", "1.0.0", as_json=False))[1]
    assert (await cli("revoke", "--undo", "lab_lib"))[1]["revoked"] == []
    await installed(manager)
    assert "add --ecosystem python" in (await cli("revoke", "-e", "node", "lab-lib"))[1]["warnings"][0]


async def test_with_no_gateway_a_revoked_name_is_refused_and_the_command_says_what_it_cannot_do(
    start, cli, local
):
    manager = start(backend=local, package_registries={})

    _, answer = await cli("revoke", "lab-lib==2.0.0")

    assert "neither listed nor recalled" in answer["warnings"][0]
    with pytest.raises(Exception, match=r"has revoked lab-lib==2\.0\.0"):
        await manager.install_packages(["lab-lib"])


async def test_a_list_that_cannot_be_read_stops_installs_and_not_calls(start, tmp_path):
    manager = start()
    (tmp_path / "state/revoked-1.json").write_text("{")

    with pytest.raises(SandboxConfigError, match="revoked packages"):
        await installed(manager)
    assert (await manager.execute(command="echo ran")).stdout == "ran\n"


async def test_a_newly_denied_release_goes_from_wherever_a_command_put_it(start):
    sealed = {"policy": {"network_egress": "deny"}}
    script = "pip install -q --target /tmp/deep/er lab-lib && pip download -qd wheels lab-lib && cp wheels/* lab_lib-2.0.0-0built-py3-none-any.whl && mkdir web && cd web && npm init -y && npm install lab-lib"
    assert (await start({"commands": True}, **sealed).execute(command=script)).exit_code == 0

    manager = start({"commands": True, "deny": {"python": ["lab-lib"], "node": ["lab-lib"]}}, **sealed)
    result = await manager.execute(command="find . /tmp -iname 'lab[-_]lib*'")

    assert result.stdout == "" and "package_install.deny (lab-lib)" in result.notice


@pytest.mark.parametrize("kind", ["path", "api"])
async def test_malware_is_recalled_and_a_lesser_advisory_is_not(start, osv, kind):
    manager = start(stateful=True, **osv.source(kind, **{"max_age": "1 second"} if kind == "api" else {}))
    await installed(manager)
    await manager.execute(code="import lab_lib")

    osv.publish(
        record("GHSA-1", "lab-app", "introduced 0", severity="CRITICAL"),
        record("MAL-1", "lab-lib", versions=["2.0.0"]),
    )
    await asyncio.sleep(LOOK_SECONDS)
    result = await manager.execute(
        code="import sys, lab_app; print('lab_lib' in sys.modules); import lab_lib"
    )

    assert result.stdout == "False\n" and "No module named 'lab_lib'" in result.stderr
    assert "advisory MAL-1 (malware)" in result.notice and "GHSA-1" not in result.notice


async def test_a_source_of_advisories_that_fails_stops_no_call(start, osv, logs):
    manager = start(**osv.source("path"))
    await installed(manager)

    (osv.folder / "PyPI/all.zip").unlink()
    await asyncio.sleep(LOOK_SECONDS)

    assert (await manager.execute(command=HAS["python"])).exit_code == 0
    assert sum("cannot be checked for malware" in line for line in logs("ak.sandbox.installs")) == 1


async def test_until_its_next_call_a_sandbox_that_has_one_reaches_nothing(start, cli, bubblewrap, tmp_path):
    with serve_outside(tmp_path) as outside:
        manager = start(policy={"network_egress": "allowlist", "network_allow": [NAME, ADDRESS]})
        await installed(manager)
        url = f"http://{NAME}:{outside.http}/"
        await manager.upload("tunnel.py", TUNNEL.encode())
        held = f"(python tunnel.py {NAME}:{outside.lines}; touch cut) &"
        job = await start_job(
            f"{held} while curl -fsSo /dev/null {url}; do sleep 0.1; done; touch refused; sleep 600"
        )
        await read_until(job, "hello")
        sandbox = manager.list_sessions()[0].sandbox_id

        await cli("revoke", "lab-lib")
        reached = len(outside.requests)
        await asyncio.to_thread(
            wait_until, lambda: all(bubblewrap.has_file(sandbox, name) for name in ("cut", "refused"))
        )

        assert len(outside.requests) == reached
        result = await manager.execute(command=f"curl -fsS {url}")
        assert result.exit_code == 0 and "were recalled" in result.notice


async def test_a_sandbox_that_cannot_be_cleaned_is_replaced(start, cli, docker, audit_log):
    manager = start(backend=docker, hardened=True)
    await installed(manager, "node")
    await manager.execute(command="touch file; chmod -R a-w node_modules")
    first = manager.list_sessions()[0].sandbox_id

    await cli("revoke", "-e", "node", "lab-lib")
    result = await manager.execute(command="ls")

    assert result.stdout == "" and first not in docker.sandboxes()
    assert (
        "recalled could not be taken out of it (lab-lib@2.0.0" in result.notice
        and "recreated empty" in result.notice
    )
    assert audit_log.events("package_recalled")[0]["action"] == "replaced"


async def test_inventory_says_what_is_where_and_for_whom_and_rm_removes_it(
    app, start, cli, upstream, bubblewrap
):
    upstream.add_npm("@lab/scoped", "1.0.0+build")
    manager = start()
    await installed(manager)
    await manager.install_packages(["@lab/scoped"], ecosystem="node")
    first = manager.list_sessions()[0].sandbox_id
    other = app.new_user()
    await manager.install_packages(["lab-lib<2"])

    (found,) = (await cli("inventory", "--package", "LAB_LIB<2"))[1]["sandboxes"]
    table = (await cli("inventory", "--package", "lab-l*", as_json=False))[1].splitlines()
    bill = (await cli("inventory", "--format", "cyclonedx"))[1]

    assert found["owner"]["ak_session_id"] == other.id and [one["version"] for one in found["packages"]] == [
        "1.0.0"
    ]
    assert [line.split()[:2] for line in table] == [
        ["PACKAGE", "VERSION"],
        ["lab-lib", "1.0.0"],
        ["lab-lib", "2.0.0"],
    ]
    assert JsonStrictValidator(SchemaVersion.V1_6).validate_str(json.dumps(bill)) is None
    needs = {one["ref"]: one["dependsOn"] for one in bill["dependencies"]}[f"sandbox:bubblewrap:{first}"]
    assert needs[0].startswith("pkg:npm/%40lab/scoped@1.0.0") and needs[1:] == [
        "pkg:pypi/lab-app@1.0.0",
        "pkg:pypi/lab-lib@2.0.0",
    ]
    assert other.id in (await cli("ps", as_json=False))[1]

    code, answer = await cli("rm", found["id"], "nothing")

    assert code == 1 and "no sandbox nothing" in answer["errors"][0]
    # The store may have a sandbox of its own there by now.
    assert {first, found["id"]} & bubblewrap.sandboxes() == {first}
    assert await listed(cli, "--package", "lab-lib") == ["pkg:pypi/lab-lib@2.0.0"]
    assert "recreated empty" in (await manager.execute(command="true")).notice


async def test_saved_work_is_listed_loses_what_is_revoked_and_goes_with_rm(
    app, upstream, bubblewrap, cli, cache, tmp_path
):
    upstream.add_both("lab-app", "1.0.0", ["lab-lib"])
    upstream.add_both("lab-lib", "1.0.0")
    block = {
        "package_installers": installers.ON_PATH,
        "package_registries": upstream.registries,
        "package_cache_dir": str(cache),
    }
    profile = bubblewrap.profile({"package_install": {"ecosystems": ["node"]}}, **block) | {
        "idle_timeout": 2,
        "retain": "1h",
    }
    manager = app.start(profile, state_dir=str(tmp_path / "state"))
    await installed(manager, "node")
    await asyncio.to_thread(wait_until, lambda: not bubblewrap.sandboxes())

    await cli("revoke", "-e", "node", "lab-lib")
    result = await another_worker().execute(command="ls node_modules")
    await asyncio.to_thread(wait_until, lambda: not bubblewrap.sandboxes())

    assert result.stdout == "lab-app\n" and "revoked" in result.notice
    (saved,) = (await cli("inventory"))[1]["sandboxes"]
    assert saved["state"] == "saved" and (await cli("rm", saved["id"]))[0] == 0
    assert (await ExecutionManager.get().execute(command="ls")).stdout == ""


async def test_a_rule_on_trial_logs_what_it_would_hide_and_malware_is_still_hidden(
    start, cli, upstream, osv, audit_log
):
    upstream.add_wheel("lab-lib", "3.0.0")
    osv.publish(
        record("GHSA-1", "lab-app", "introduced 0", severity="HIGH"),
        record("MAL-1", "lab-lib", versions=["3.0.0"]),
    )
    rules = {"allow": {"python": ["other"]}, "deny": {"python": ["lab-lib"]}, "min_release_age": "7d"}
    manager = start(rules | {"report_only": [*rules, "advisories"]}, **osv.source("api"))

    result = await manager.install_packages(["lab-app"])
    await asyncio.sleep(LOOK_SECONDS)

    assert {line.name: line.version for line in result.installed} == {"lab-app": "1.0.0", "lab-lib": "2.0.0"}
    assert sorted((event["package"], event["rule"]) for event in audit_log.events("package_reported")) == [
        ("lab-app", "advisories"),
        ("lab-app", "allow"),
        ("lab-lib", "deny"),
        ("lab-lib", "min_release_age"),
    ]
    assert (await manager.execute(command=HAS["python"])).exit_code == 0
    report = (await cli("check"))[1]["profiles"]["default"]
    assert any("report_only: [allow, deny" in line for line in report["open"])
    assert "min_release_age" not in " ".join(report["enforced"] + report["advice"])
