"""Reaching the engine in each way that the docker command can, and an engine that fails."""

import asyncio
import base64
import getpass
import json
import os
import shutil
import socket
import ssl
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from agentkernel.sandbox.errors import (
    SandboxConfigError,
    SandboxError,
    SandboxGoneError,
    SandboxPolicyError,
    SandboxProvisionError,
    SandboxTimeoutError,
)

from lab.backends import LAB, call_in_flight, docker_cli
from lab.connections import certificates, works
from lab.relay import Relay
from lab.servers import free_port, unavailable, wait_until
from test_attach import DENY, is_offline, restart, stored_id

# In standard base64 this has + and /, however it is aligned.
PASSWORD = "s3cret~~~???>>>"


@pytest.fixture
def address(docker):
    found = docker_cli("context", "inspect", "--format", "{{.Endpoints.docker.Host}}")
    return (
        found if found.startswith("unix://") else unavailable("these tests relay to an engine's unix socket")
    )


@pytest.fixture
def dial(address):
    def connect():
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address.removeprefix("unix://"))
        return connection

    return connect


@pytest.fixture
async def environment(app, docker):
    """Sets variables for the provider, and restores them before the check for leaks."""
    with pytest.MonkeyPatch.context() as patch:
        yield patch


@pytest.fixture
async def relay(app, dial, environment):
    with Relay(dial) as relay:
        environment.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{relay.port}")
        environment.setenv("DOCKER_TLS_VERIFY", "")
        yield relay
        await app.close()


@pytest.fixture
async def tap(app, dial, environment):
    """A relay that can refuse removals, and call a container that has exited `stopped`, as Podman does.

    `rivals` maps a part of a request to the docker command that runs just before it is first passed on.
    `edits` maps a part of the engine's replies to what stands in its place, which must be no longer.
    """
    tap = SimpleNamespace(
        is_refusing_removal=False, refusals=0, is_podman=False, renamed=0, rivals={}, edits={}
    )
    exited = b'"Status":"exited","Running":false,"Paused":false,"Restarting":false,'

    class Tapped(socket.socket):
        is_refused = False

        def sendall(self, data):
            for part in [part for part in tap.rivals if part in data]:
                docker_cli(*tap.rivals.pop(part))
            self.is_refused = tap.is_refusing_removal and data.startswith(b"DELETE ")
            tap.refusals += self.is_refused
            super().sendall(b"GET /_ping HTTP/1.1\r\nHost: engine\r\n\r\n" if self.is_refused else data)

        def recv(self, size):
            data = super().recv(size)
            for old, new in tap.edits.items():
                data = data.replace(old, new.ljust(len(old)))
            if tap.is_podman and exited in data:
                tap.renamed += 1
                stopped = b'"Status":"stopped","Running":false,"Paused":false,'
                return data.replace(exited, stopped.ljust(len(exited)))
            return data.replace(b" 200 OK", b" 500 Refused") if self.is_refused else data

    with Relay(lambda: Tapped(fileno=dial().detach())) as relay:
        environment.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{relay.port}")
        environment.setenv("DOCKER_TLS_VERIFY", "")
        yield tap
        tap.is_refusing_removal = False
        await app.close()


async def test_an_engine_with_no_control_groups_is_refused_a_limit(app, docker, tap):
    tap.edits = {
        b'"CgroupDriver":"%s"' % name: b'"CgroupDriver":"none"' for name in (b"cgroupfs", b"systemd")
    }

    with pytest.raises(SandboxPolicyError, match="memory_mb"):
        await works(app, docker, policy={"memory_mb": 256})

    assert await works(app, docker, policy={"memory_mb": 256, "strict": False})
    assert await works(app, docker)


async def test_tls_by_variables_and_by_context(app, docker, dial, environment, tmp_path):
    trusted, other = certificates(tmp_path / "trusted"), certificates(tmp_path / "other")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=trusted / "ca.pem")
    tls.load_cert_chain(trusted / "server.pem", trusted / "server.key")
    tls.verify_mode, tls.verify_flags = ssl.CERT_REQUIRED, ssl.VERIFY_DEFAULT
    with Relay(dial, tls) as relay:
        host = f"tcp://127.0.0.1:{relay.port}"
        environment.setenv("DOCKER_HOST", host)
        environment.setenv("DOCKER_CERT_PATH", str(trusted))
        assert await works(app, docker)

        environment.setenv("DOCKER_CERT_PATH", str(other))
        with pytest.raises(SandboxProvisionError, match="certificate"):
            await works(app, docker)

        environment.delenv("DOCKER_HOST")
        environment.setenv("DOCKER_CONFIG", str(tmp_path / "config"))
        files = f"ca={trusted}/ca.pem,cert={trusted}/cert.pem,key={trusted}/key.pem"
        docker_cli("context", "create", "remote", "--docker", f"host={host},{files}")
        docker_cli("context", "use", "remote")
        assert await works(app, docker)

        environment.setenv("DOCKER_CONTEXT", "misspelt")
        with pytest.raises(SandboxConfigError, match="misspelt"):
            await works(app, docker)


async def test_ssh_on_its_own_port(app, docker, address, environment, tmp_path):
    sshd = shutil.which("sshd", path="/usr/sbin") or unavailable("sshd is not installed")
    port = free_port()
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / key], check=True)
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    # ssh does not take its config's place from the environment, so a wrapper passes the options.
    options = f"-F /dev/null -i {tmp_path}/user -o UserKnownHostsFile={tmp_path}/known"
    (tmp_path / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} {options} "$@"')
    (tmp_path / "ssh").chmod(0o755)
    settings = [
        f"ListenAddress=127.0.0.1:{port}",
        f"AuthorizedKeysFile={tmp_path}/user.pub",
        "StrictModes=no",
        "PidFile=none",
    ]
    server = subprocess.Popen(
        [sshd, "-D", "-f", "/dev/null", "-h", tmp_path / "host", *(f"-o{line}" for line in settings)]
    )
    try:
        wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
        environment.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        environment.setenv(
            "DOCKER_HOST", f"ssh://{getpass.getuser()}@127.0.0.1:{port}{address.removeprefix('unix://')}"
        )
        with pytest.raises(SandboxProvisionError, match="Host key verification failed"):
            await works(app, docker)

        (tmp_path / "known").write_text(f"[127.0.0.1]:{port} {(tmp_path / 'host.pub').read_text()}")
        assert await works(app, docker)
    finally:
        server.terminate()
        server.wait()


async def test_a_missing_image_is_pulled_with_the_users_login(app, docker, address, environment, tmp_path):
    port = free_port()
    image = f"127.0.0.1:{port}/lab/private"
    source = docker_cli("create", "ak-lab/busybox", "true")
    program = (LAB / "registry.py").read_text()
    registry = docker_cli(
        "create", "--network", "host", "ak-lab/full", "python", "-c", program, str(port), PASSWORD
    )
    try:
        docker_cli("export", "--output", tmp_path / "layer.tar", source)
        docker_cli("cp", tmp_path / "layer.tar", f"{registry}:/layer.tar")
        docker_cli("start", registry)
        wait_until(lambda: "ready" in docker_cli("logs", registry))
        environment.setenv("DOCKER_HOST", address)
        environment.setenv("DOCKER_CONFIG", str(tmp_path))
        with pytest.raises(SandboxProvisionError, match="docker login"):
            await works(app, docker, image=image)

        login = {"auth": base64.b64encode(f"lab:{PASSWORD}".encode()).decode()}
        (tmp_path / "config.json").write_text(json.dumps({"auths": {f"127.0.0.1:{port}": login}}))
        assert await works(app, docker, image=image)
    finally:
        docker_cli("rm", "--force", source, registry)
        docker_cli("rmi", image, check=False)


async def test_the_users_proxies_reach_a_container_that_has_a_network(
    app, docker, address, environment, tmp_path
):
    proxy, own = "http://proxy.example.com:3128", "http://own.example.com:3128"
    environment.setenv("DOCKER_HOST", address)
    environment.setenv("DOCKER_CONFIG", str(tmp_path))

    async def variables(proxies, policy=None, **block):
        (tmp_path / "config.json").write_text(json.dumps({"proxies": proxies}))
        block |= {} if policy else {"network": "ak-sandbox"}
        result = await app.start(docker.profile(policy, scope="per_call", **block)).execute(command="env")
        return {line for line in result.stdout.splitlines() if "_proxy=" in line.lower()}

    default = {"default": {"httpsProxy": proxy, "noProxy": "a,b"}}
    expected = {f"https_proxy={proxy}", f"HTTPS_PROXY={proxy}", "no_proxy=a,b", "NO_PROXY=a,b"}
    assert await variables(default) == expected
    assert await variables(default, {"network_egress": "deny"}) == set()
    assert await variables(default | {address: {"httpProxy": own}}, env={"HTTP_PROXY": "mine"}) == {
        f"http_proxy={own}",
        "HTTP_PROXY=mine",
    }


async def test_a_container_in_podmans_stopped_state_is_started(app, docker, tap):
    manager = app.start(docker.profile())
    await manager.upload("file", b"kept")
    docker_cli("stop", "--time", "0", manager.list_sessions()[0].sandbox_id)
    tap.is_podman = True

    assert (await manager.execute(command="cat file")).stdout == "kept"
    assert tap.renamed


async def test_a_container_that_another_worker_takes_off_its_network_first_is_used(app, docker, tap):
    await app.start(docker.profile(network="ak-sandbox")).upload("file", b"kept")
    manager = restart(app, docker.profile(DENY))
    tap.rivals[b"/disconnect"] = ("network", "disconnect", "ak-sandbox", stored_id(manager))

    assert (await manager.execute(command="cat file")).stdout == "kept"
    assert not tap.rivals and await is_offline(manager, docker)


async def test_an_absent_engine_is_named_and_found_once_it_is_there(
    app, docker, address, environment, tmp_path
):
    environment.setenv("DOCKER_HOST", f"unix://{tmp_path}/docker.sock")
    manager = app.start(docker.profile())
    with pytest.raises(SandboxProvisionError, match=r"docker\.sock cannot be reached"):
        await manager.execute(command="true")

    (tmp_path / "docker.sock").symlink_to(address.removeprefix("unix://"))

    assert (await manager.execute(command="true")).exit_code == 0


@pytest.mark.parametrize(
    "fault", [{"is_frozen": True}, {"is_refusing": True}, {"canned_status": 404}, {"canned_status": 500}]
)
async def test_a_failing_engine_is_a_typed_error_and_the_sandbox_is_kept(app, docker, relay, fault):
    manager = app.start(docker.profile({"timeout": 2}))
    await manager.upload("file", b"kept")
    healthy = dict(vars(relay))
    await asyncio.sleep(1.1)  # A channel that has been quiet this long is pinged.

    vars(relay).update(fault)
    if not relay.is_frozen:
        relay.cut()
    with pytest.raises(SandboxError, match="Docker engine") as failure:
        await manager.execute(command="true")
    vars(relay).update(healthy)

    assert not isinstance(failure.value, SandboxGoneError)
    assert await manager.download("file") == b"kept"


async def test_an_engine_that_hangs_in_a_call_leaves_the_kill_unconfirmed(app, docker, relay):
    manager = app.start(docker.profile({"timeout": 2}))
    await manager.execute(command="true")
    asyncio.get_running_loop().call_later(1, setattr, relay, "is_frozen", True)

    with pytest.raises(SandboxTimeoutError, match="could not be confirmed"):
        await manager.execute(command="sleep 99")

    relay.is_frozen = False
    assert (await manager.execute(command="true")).exit_code == 0


async def test_a_connection_cut_in_a_call_is_an_error_and_the_command_is_killed(app, docker, relay, sleeper):
    manager = app.start(docker.profile())
    await manager.execute(command="true")
    asyncio.get_running_loop().call_later(1, relay.cut)

    with pytest.raises(SandboxError) as failure:
        await manager.execute(command=sleeper)

    assert not isinstance(failure.value, SandboxGoneError)
    assert sleeper not in docker_cli("top", manager.list_sessions()[0].sandbox_id)


@pytest.mark.whole_engine
async def test_the_sandbox_survives_a_restart_of_the_engine(app, docker, address):
    if "/ak-lab/engine/" not in address:
        pytest.skip("only the lab's own engine is restarted")
    manager = app.start(docker.profile())
    await manager.upload("file", b"kept")
    call = await call_in_flight(manager, docker, "sleep 99")

    await asyncio.to_thread(subprocess.run, [LAB / "engine.sh", "down"], check=True)
    (outcome,) = await asyncio.gather(call, return_exceptions=True)
    await asyncio.to_thread(subprocess.run, [LAB / "engine.sh", "up"], check=True)

    assert isinstance(outcome, SandboxError) and not isinstance(outcome, SandboxGoneError), outcome
    assert await manager.download("file") == b"kept"
