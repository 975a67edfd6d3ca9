"""Credentials, the cache, limits, and upstreams that misbehave."""

import asyncio
import base64
import os

import pytest
from agentkernel.core.config import AKConfig
from agentkernel.sandbox.errors import SandboxConfigError

from lab.servers import free_port, serve, wait_until

BASIC = "Basic " + base64.b64encode(b"ci:s3cr@t").decode()


@pytest.mark.parametrize(
    ("variable", "header"), [(None, BASIC), ("ci:s3cr@t", BASIC), ("s3cr-token", "Bearer s3cr-token")]
)
async def test_credentials_reach_the_registry_and_nothing_else(
    gateway, upstream, docker, monkeypatch, caplog, variable, header
):
    upstream.authorization = header
    upstream.add_wheel("lab-app", "1.0")
    registry = {"url": f"{upstream.url}/simple", "credentials_env": "LAB_LOGIN"}
    monkeypatch.setenv("LAB_LOGIN", variable or "")
    block = {
        "package_registries": {
            "python": registry if variable else registry["url"].replace("//", "//ci:s3cr%40t@")
        },
        "package_installers": {"python": ["sh", "-c", 'env; pip install -vv "$@"', "sh"]},
    }
    manager = gateway({"ecosystems": ["python"]}, backend=docker, **block)

    with serve(upstream.handler()) as upstream.files_url:
        result = await manager.install_packages(["lab-app"])
    upstream.authorization = "changed"
    refused = await manager.install_packages(["lab-other"])

    assert result.exit_code == 0, result
    assert {sent for path, sent in upstream.requests if path.startswith("/elsewhere")} == {None}
    assert "401 Unauthorized; the operator must check its credentials" in refused.notice
    visible = f"{result} {refused} {caplog.text} {AKConfig.get()!r}"
    assert "s3cr" not in visible and header.split()[1] not in visible


async def test_a_credentials_variable_that_is_not_set_is_named(gateway, upstream):
    registries = {"python": {"url": upstream.url, "credentials_env": "NO_SUCH_LOGIN"}}

    with pytest.raises(SandboxConfigError, match="NO_SUCH_LOGIN"):
        await gateway({"ecosystems": ["python"]}, package_registries=registries).install_packages(["lab-app"])


async def test_the_usual_proxy_variables_are_used(gateway, upstream, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", upstream.url)
    monkeypatch.setenv("NO_PROXY", "")
    behind = f"http://127.0.0.1:{free_port()}/simple/"

    await gateway({"ecosystems": ["python"]}, package_registries={"python": behind}).install_packages(
        ["lab-app"]
    )

    assert upstream.requests[0][0] == f"{behind}lab-app/"


@pytest.mark.parametrize(
    ("ecosystem", "part", "fault", "cause"),
    [
        ("python", "/simple/", 429, "answered 429"),
        ("python", "/simple/", "hang", "was silent"),
        ("python", "/simple/", "endless", "over the limit of 128 MiB"),
        ("python", "/files/", 500, "answered 500"),
        ("python", "/files/", "cut", "cut its answer short"),
        ("python", "/files/", "tamper", "does not match the registry's hash"),
        ("node", "/npm/", 500, "answered 500"),
        ("node", "/files/", "tamper", "does not match the registry's hash"),
    ],
)
async def test_a_fault_upstream_is_named_and_nothing_bad_is_kept(
    gateway, upstream, cache, ecosystem, part, fault, cause
):
    upstream.add_wheel("lab-app", "1.0")
    upstream.add_npm("lab-app", "1.0.0")
    upstream.faults[part] = fault
    manager = gateway({"timeout": 15})

    failed = await manager.install_packages(["lab-app"], ecosystem=ecosystem)

    assert failed.exit_code != 0 and "lab-app: " in failed.notice and cause in failed.notice
    assert list(cache.glob("*")) == []
    upstream.faults.clear()
    assert (await manager.install_packages(["lab-app"], ecosystem=ecosystem)).exit_code == 0


async def test_an_upstream_that_is_down_is_named(gateway):
    manager = gateway(
        {"ecosystems": ["python"]}, package_registries={"python": f"http://127.0.0.1:{free_port()}/"}
    )

    assert "cannot be reached" in (await manager.install_packages(["lab-app"])).notice


@pytest.mark.parametrize("key", ["max_package_bytes", "max_install_bytes"])
async def test_a_size_limit_is_named(gateway, upstream, key):
    upstream.add_wheel("lab-app", "1.0", files={"padding": "x" * 5000})

    assert key in (await gateway(**{key: 4000}).install_packages(["lab-app"])).notice


async def test_the_next_sandbox_downloads_nothing_and_rules_still_apply(gateway, upstream):
    upstream.add_wheel("lab-app", "1.0", ["lab-words"])
    upstream.add_wheel("lab-words", "1.0")
    cold = await gateway().install_packages(["lab-app"])
    upstream.requests.clear()

    warm = await gateway().install_packages(["lab-app"])
    denied = await gateway({"deny": {"python": ["lab-words==1.0"]}}).install_packages(["lab-app"])

    assert warm.installed == cold.installed and len(warm.installed) == 2
    assert upstream.downloads() == []
    assert denied.exit_code != 0 and "lab-words==1.0" in denied.notice


async def test_the_cache_is_bounded_and_recovers_from_a_crash(app, gateway, upstream, cache):
    digests = [
        upstream.add_wheel(f"lab-{name}", "1.0", files={"padding": "x" * 10_000}).replace(":", "-")
        for name in "abc"
    ]
    cache.mkdir()
    for leftover in (digests[0], "partial-dead", "not-ours"):
        (cache / leftover).write_text("half")
        os.utime(cache / leftover, (0, 0))
    manager = gateway(package_cache_bytes=25_000)

    async def user():
        app.new_user()
        return (await manager.install_packages(["lab-a"])).exit_code

    assert await asyncio.gather(user(), user(), user()) == [0] * 3
    for name in "bc":
        assert (await manager.install_packages([f"lab-{name}"])).exit_code == 0

    wait_until(lambda: len(os.listdir(cache)) <= 3)  # Eviction runs in the background.
    assert sorted(os.listdir(cache)) == sorted([*digests[1:], "not-ours"])


async def test_a_local_sandbox_does_not_inherit_the_credentials(gateway, upstream, monkeypatch):
    monkeypatch.setenv("LAB_LOGIN", "s3cret")
    monkeypatch.setenv(
        "AK_SANDBOX__PROFILES__DEFAULT__LOCAL_SUBPROCESS__PACKAGE_REGISTRIES__NODE",
        "http://ci:s3cret@127.0.0.1:1",
    )
    manager = gateway(package_registries={"python": {"url": upstream.url, "credentials_env": "LAB_LOGIN"}})

    variables = (await manager.execute(command="env")).stdout

    assert "PATH=" in variables and "s3cret" not in variables
