"""E2B and Daytona: installs, files, timeouts, egress and lifetimes."""

import asyncio
import os

import pytest
from agentkernel.sandbox.errors import (
    SandboxConfigError,
    SandboxError,
    SandboxGoneError,
    SandboxPolicyError,
    SandboxProvisionError,
    SandboxTimeoutError,
)
from agentkernel.sandbox.factory import SandboxProviderFactory
from agentkernel.secret import SecretManager, SecretProvider
from agentkernel.secret.errors import SecretError

from lab.backends import running
from lab.packages import installers
from lab.servers import wait_until

DOMAIN, NETWORK = "mirror.example.com", "192.0.2.0/24"
DENY = {"network_egress": "deny"}
CLOSED = {"allow_internet_access": False}


def allowing(*entries, **policy):
    return {"network_egress": "allowlist", "network_allow": list(entries), **policy}


async def under_a_new_policy(app, hosted, before, after):
    """The manager of a restarted application, whose conversation has a sandbox with a file."""
    await app.start(hosted.profile(before)).upload("file", b"kept")
    manager = app.start(hosted.profile(after))
    app.switch_to(app.conversations[-2])
    return manager


async def test_each_spec_arrives_as_one_argument(app, hosted):
    manager = app.start(
        hosted.profile({"package_install": {}}, package_installers={"python": ["printf", "[%s]"]})
    )

    assert (await manager.install_packages(["six>=1.0", "a[b]<2"])).stdout == "[six>=1.0][a[b]<2]"


async def test_pip_installs_a_package_that_then_runs(app, hosted, index):
    pip = [*installers(index)["python"], "--target", hosted.service.directory / "site"]
    manager = app.start(
        hosted.profile({"package_install": {}}, package_installers={"python": list(map(str, pip))})
    )

    assert (await manager.install_packages(["lab-words>=1.0"])).exit_code == 0

    assert (
        await manager.execute(command=f"PYTHONPATH={pip[-1]} python3 -c 'import lab_words'")
    ).exit_code == 0


async def test_files(app, hosted):
    manager = app.start(hosted.profile(max_file_bytes=1000))
    await manager.execute(command="head -c 1001 /dev/zero > large")

    for content in (bytes(range(256)), b""):
        await manager.upload("a/file", content)
        assert await manager.download("a/file") == content
    with pytest.raises(FileNotFoundError):
        await manager.download("missing")
    with pytest.raises(SandboxPolicyError, match="max_file_bytes"):
        await manager.download("large")


@pytest.mark.parametrize("work", ["code", "command", "install"])
async def test_the_sdks_timeout_is_the_cause_and_detached_children_are_stopped(app, hosted, sleeper, work):
    policy = {"timeout": 1.5, "package_install": {}}
    manager = app.start(
        hosted.profile(policy, package_installers={"python": ["sh", "-c", f"setsid {sleeper}; :"]})
    )
    calls = {
        "code": lambda: manager.execute(code="while True: pass"),
        "command": lambda: manager.execute(command=f"setsid {sleeper}; :"),
        "install": lambda: manager.install_packages(["a"]),
    }

    with pytest.raises(SandboxTimeoutError, match=r"1\.5s; it was killed") as timeout:
        await calls[work]()

    assert type(timeout.value.__cause__).__module__.startswith(hosted.type)
    assert await running(manager, sleeper) == 0


async def test_a_sandbox_that_no_longer_exists_is_gone_and_is_replaced(app, hosted):
    manager = app.start(hosted.profile())
    await manager.execute(command="true")
    provider, session = SandboxProviderFactory.get(), manager.list_sessions()[0]
    sandbox = await provider.attach(
        session.sandbox_id,
        principal=await manager._resolve_principal(),
        policy=manager._policy_from(manager._config.profiles["default"]),
    )

    await provider.destroy(session.sandbox_id)

    with pytest.raises(SandboxGoneError):
        await sandbox.execute_command("true")
    assert "recreated" in (await manager.execute(command="true")).notice


async def test_a_404_from_the_daemon_is_not_the_sandboxs_end(app, hosted):
    manager = app.start(hosted.profile())
    hosted.service.faults |= {"Process/Start": 404, "process/execute": 404}

    with pytest.raises(SandboxError) as failure:
        await manager.execute(command="true")

    assert not isinstance(failure.value, SandboxGoneError)


async def test_a_refused_destroy_is_an_error(app, hosted):
    manager = app.start(hosted.profile())
    await manager.execute(command="true")
    hosted.service.faults[" /sandbox"] = 401

    with pytest.raises(SandboxError, match="could not remove"):
        await SandboxProviderFactory.get().destroy(manager.list_sessions()[0].sandbox_id)


@pytest.mark.parametrize("flavor", ["embedded", "thread"])
async def test_a_refused_destroy_is_tried_again_until_the_sandbox_is_gone(app, hosted, flavor):
    manager, service = app.start(hosted.profile(), flavor=flavor), hosted.service
    await manager.execute(command="true")
    service.faults["DELETE"] = 500

    await manager.destroy_session("default:default")
    assert len(service.sandboxes) == 1
    service.faults.clear()

    await asyncio.to_thread(wait_until, lambda: not service.sandboxes)


async def test_destroy_fails_the_calls_that_wait(app, hosted):
    manager, service = app.start(hosted.profile()), hosted.service
    calls = [asyncio.create_task(manager.execute(command="sleep 1")) for _ in range(3)]
    await asyncio.to_thread(wait_until, lambda: service.processes)

    await manager.destroy_session("default:default")

    _, *outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [SandboxGoneError] * 2
    assert (service.sandboxes, manager.list_sessions()) == ({}, [])


async def test_a_cancelled_create_leaves_nothing(app, hosted):
    manager = app.start(hosted.profile())
    hosted.service.faults |= {"POST /v2/sandboxes": "hang", "POST /sandbox": "hang"}
    call = asyncio.create_task(manager.execute(command="true"))
    while not hosted.service.requests:
        await asyncio.sleep(0.02)

    call.cancel()
    hosted.service.faults.clear()
    await asyncio.gather(call, return_exceptions=True)

    assert hosted.service.sandboxes == {}


class Vault(SecretProvider):
    @classmethod
    def create(cls, config):
        return cls()

    def get_secret(self, key):
        if key == "SEALED_KEY":
            raise SecretError("the vault is sealed")
        return os.environ.get(key.removeprefix("VAULT_"))


async def test_a_key_comes_from_the_hosts_secret_provider(app, hosted, monkeypatch):
    monkeypatch.setattr(SecretManager, "_instance", SecretManager(Vault()))
    profiles = {
        "default": hosted.profile(api_key_env=f"VAULT_{hosted.type.upper()}_API_KEY"),
        "sealed": hosted.profile(api_key_env="SEALED_KEY"),
    }
    manager = app.start(profiles=profiles)

    assert (await manager.execute(command="echo works")).stdout == "works\n"
    with pytest.raises(SandboxProvisionError, match=r"SEALED_KEY.*the vault is sealed"):
        await manager.execute(command="true", profile="sealed")
    await app.close()


async def test_a_missing_key_names_its_variable(app, hosted):
    with pytest.raises(SandboxConfigError, match="NO_SUCH_KEY"):
        await app.start(hosted.profile(api_key_env="NO_SUCH_KEY")).execute(command="true")


@pytest.mark.parametrize(
    ("policy", "for_e2b", "for_daytona"),
    [
        ({}, {}, {}),
        ({"network_egress": "deny"}, CLOSED, {"networkBlockAll": True}),
        (allowing(), CLOSED, {"networkBlockAll": True}),
        (allowing(DOMAIN), [DOMAIN], {"domainAllowList": DOMAIN}),
        (
            allowing(NETWORK, "192.0.2.1"),
            [NETWORK, "192.0.2.1/32"],
            {"networkAllowList": f"{NETWORK},192.0.2.1/32"},
        ),
        (
            allowing(DOMAIN, NETWORK),
            [NETWORK, DOMAIN],
            {"networkAllowList": NETWORK, "domainAllowList": DOMAIN},
        ),
        (allowing("2001:db8::/32", strict=False), ["2001:db8::/32"], {"networkBlockAll": True}),
    ],
)
async def test_egress_policy_reaches_the_service(app, hosted, policy, for_e2b, for_daytona):
    await app.start(hosted.profile(policy)).execute(command="true")

    (sandbox,) = hosted.service.sandboxes.values()
    sent = {key: value for key, value in sandbox.items() if key.startswith(("network", "domain", "allow_"))}
    if isinstance(for_e2b, list):
        for_e2b = {"network": {"allowOut": for_e2b, "denyOut": ["0.0.0.0/0"]}}
    assert sent == (for_e2b if hosted.type == "e2b" else for_daytona)


@pytest.mark.parametrize(
    ("before", "after", "reachable", "updates"),
    [
        ({}, DENY, set(), 1),
        ({}, allowing(DOMAIN, NETWORK), {DOMAIN, NETWORK}, 1),
        (allowing(DOMAIN, NETWORK), allowing(NETWORK), {NETWORK}, 1),
        (allowing(NETWORK), allowing(DOMAIN), {DOMAIN}, 1),
        (allowing(DOMAIN), DENY, set(), 1),
        (DENY, DENY, set(), 0),
        (allowing(DOMAIN, "192.0.2.1"), allowing("192.0.2.1", DOMAIN), {DOMAIN, "192.0.2.1/32"}, 0),
        (DENY, allowing(DOMAIN), set(), 0),
        ({}, {}, None, 0),
    ],
)
async def test_a_sandbox_that_reaches_more_than_the_policy_allows_is_tightened_once(
    app, hosted, before, after, reachable, updates
):
    manager, service = await under_a_new_policy(app, hosted, before, after), hosted.service

    first, second = [await manager.execute(command="cat file") for _ in range(2)]

    (sandbox,) = service.sandboxes.values()
    assert (service.reachable(sandbox), len(service.sent("/network"))) == (reachable, updates)
    assert (first.stdout, "tightened" in (first.notice or ""), second.notice) == ("kept", bool(updates), None)


@pytest.mark.parametrize("status", [400, 404, 500])
async def test_nothing_runs_in_a_sandbox_that_could_not_be_tightened_and_it_is_kept(app, hosted, status):
    manager, service = await under_a_new_policy(app, hosted, {}, DENY), hosted.service
    service.faults["/network"] = status

    with pytest.raises(SandboxError, match="could not tighten"):
        await manager.execute(command="true")
    assert not service.processes
    service.faults.clear()

    result = await manager.execute(command="cat file")
    assert result.stdout == "kept" and "tightened" in result.notice


@pytest.mark.parametrize(("limit", "name"), [({"cpu": 1}, "cpu"), ({"memory_mb": 1024}, "memory")])
async def test_a_daytona_sandbox_that_is_too_large_is_refused_unless_strict_is_off(
    app, daytona, logs, limit, name
):
    manager = await under_a_new_policy(app, daytona, {"cpu": 2, "memory_mb": 2048}, limit)
    with pytest.raises(SandboxPolicyError, match=f"more {name}"):
        await manager.execute(command="true")
    assert not daytona.service.processes

    manager = app.start(daytona.profile(limit | {"strict": False}))
    app.switch_to(app.conversations[0])

    assert [await manager.download("file") for _ in range(2)] == [b"kept"] * 2
    assert sum(f"more {name}" in warning for warning in logs("ak.sandbox.provider")) == 1


@pytest.mark.parametrize("entries", [["2001:db8::/32"], [f"192.0.2.{n}" for n in range(11)], [f"{DOMAIN},*"]])
async def test_an_allowlist_that_daytona_cannot_take_fails_closed(app, daytona, entries):
    with pytest.raises(SandboxPolicyError):
        await app.start(daytona.profile(allowing(*entries))).execute(command="true")


async def test_daytona_gets_whole_units_rounded_up_and_a_stopped_sandbox_is_started(app, daytona):
    profile = daytona.profile({"timeout": 4.2, "cpu": 1.5, "memory_mb": 1500}, env_vars={"A": "b"})
    manager = app.start(profile | {"idle_timeout": 61})
    await manager.execute(command="true")
    (sandbox,) = daytona.service.sandboxes.values()

    sandbox["state"] = "stopped"

    assert (await manager.execute(command="true")).notice is None
    assert [sandbox[key] for key in ("cpu", "memory", "autoStopInterval", "autoDeleteInterval", "env")] == [
        2,
        2,
        2,
        2,
        {"A": "b"},
    ]
    assert "python:3.12-slim" in sandbox["buildInfo"]["dockerfileContent"]
    assert {job["timeout"] for job in daytona.service.sent("process/execute")} == {5}


async def test_a_daytona_sandbox_that_fails_to_start_is_removed(app, daytona):
    daytona.service.state_of_new = "error"

    with pytest.raises(SandboxProvisionError):
        await app.start(daytona.profile()).execute(command="true")

    assert daytona.service.sandboxes == {}


async def test_e2b_lives_through_a_call_and_then_for_its_idle_time(app, e2b):
    await app.start(e2b.profile({"timeout": 100}) | {"idle_timeout": 60}).execute(command="true")

    assert [body["timeout"] for body in e2b.service.sent("/timeout")] == [115, 60]


@pytest.mark.parametrize(("template", "stateful"), [("base", False), ("code-interpreter-v1", True)])
async def test_e2b_keeps_variables_only_with_a_kernel(app, e2b, template, stateful):
    manager = app.start(e2b.profile(template=template))

    assert (await manager.execute(code="kept = 1")).exit_code == 0

    assert (
        ((await manager.execute(code="kept")).exit_code == 0)
        == stateful
        == SandboxProviderFactory.get().capabilities.stateful
    )
