"""Sandboxes are apart from each other and from the application, under default settings."""

import json
import os
import re
import subprocess
import sys

import pytest
from agentkernel.sandbox import tools
from agentkernel.sandbox.errors import SandboxPolicyError, SandboxProvisionError

from lab.backends import docker_cli, started
from lab.servers import Handler, serve, unavailable, wait_until

SERVE = """
echo private > secret.txt
python -m http.server 8123 >/dev/null 2>&1 &
python -c "
import socket, time
while socket.socket().connect_ex(('127.0.0.1', 8123)): time.sleep(0.05)"
"""
# Directly, and then by way of whatever proxy the sandbox has.
FETCH = """
import http.client, os
def attempt(host, port, target):
    try:
        connection = http.client.HTTPConnection(host, port, timeout=2)
        connection.request("GET", target)
        return connection.getresponse().read().decode().strip()
    except OSError:
        return "failed"
print(attempt({host!r}, {port}, "/secret.txt"))
if proxy := os.environ.get("http_proxy"):
    print(attempt("127.0.0.1", int(proxy.rpartition(":")[2]), "http://{host}:{port}/secret.txt"))
"""
# From a range for documentation, which the proxy takes for a public one.
PUBLIC = "198.51.100.77"


class Secret(Handler):
    def do_GET(self):
        self.reply(200, b"private")


async def fetch(manager, host, port):
    result = await manager.execute(code=FETCH.format(host=host, port=port))
    assert result.exit_code == 0, result
    return result.stdout


@pytest.mark.parametrize("host", ["localhost", "0.0.0.0", "127.0.0.2", "$(hostname)"])
async def test_a_sandbox_reaches_its_own_server_by_each_of_its_names(app, bubblewrap, host):
    manager = app.start(bubblewrap.profile())
    await manager.execute(command=SERVE)

    result = await manager.execute(command=f"curl --silent http://{host}:8123/secret.txt")

    assert (result.stdout, result.notice) == ("private\n", None)


async def test_a_container_reaches_its_own_server_by_its_host_name(app, docker):
    manager = app.start(docker.profile())
    await manager.execute(command=SERVE)
    url = "f'http://{socket.gethostname()}:8123/secret.txt'"

    result = await manager.execute(
        code=f"import socket, urllib.request; urllib.request.urlopen({url}).read()"
    )

    assert (result.exit_code, result.notice) == (0, None)


def address_of(backend, sandbox_id):
    if backend.type == "bubblewrap":
        return "127.0.0.1"
    networks = backend.inspect(sandbox_id)["NetworkSettings"]["Networks"].values()
    return "".join(network["IPAddress"] for network in networks) or "127.0.0.1"


@pytest.mark.parametrize(
    ("each_provider", "network", "is_apart"),
    [
        ("bubblewrap", None, True),
        ("bubblewrap", "host", False),
        ("docker", None, True),
        ("docker", "ak-sandbox", True),
        ("docker", "bridge", False),
    ],
    indirect=["each_provider"],
)
async def test_one_user_cannot_reach_anothers_server(app, each_provider, network, is_apart):
    manager = app.start(each_provider.profile(**{"network": network} if network else {}))
    await manager.execute(command=SERVE)
    address = address_of(each_provider, manager.list_sessions()[0].sandbox_id)
    assert "private" in (await fetch(manager, address, 8123)).splitlines()

    app.new_user()

    assert ("private" in (await fetch(manager, address, 8123)).splitlines()) != is_apart


@pytest.mark.parametrize("is_default", [True, False], ids=["default", "the way back"])
async def test_a_container_cannot_reach_a_port_that_the_application_publishes(
    app, docker, engine, is_default
):
    serve_secret = "echo private > secret.txt; exec python -m http.server 8000"
    application = docker_cli("run", "--detach", "--publish=8000", engine, "sh", "-c", serve_secret)
    try:
        settings = docker.inspect(application)["NetworkSettings"]
        place = settings["Networks"]["bridge"]["Gateway"], int(settings["Ports"]["8000/tcp"][0]["HostPort"])
        listening = (
            "import socket, time\nwhile socket.socket().connect_ex(('127.0.0.1', 8000)): time.sleep(0.05)"
        )
        docker_cli("exec", application, "python", "-c", listening)
        manager = app.start(docker.profile(**{} if is_default else {"network": "bridge"}))

        said = await fetch(manager, *place)
    finally:
        docker.remove(application)

    assert ("private" in said.splitlines()) != is_default
    assert ("reaches only public ones" in said) == is_default


@pytest.mark.parametrize("each_provider", ["bubblewrap", "docker"], indirect=True)
async def test_a_sandbox_cannot_reach_the_applications_loopback_and_is_told_why(app, each_provider):
    manager = app.start(each_provider.profile())
    with serve(Secret) as url:
        port = int(url.rpartition(":")[2])
        said = [await fetch(manager, host, port) for host in ("127.0.0.1", "localhost", "0.0.0.0")]

    assert all(text.startswith("failed\n") and "reaches only public ones" in text for text in said), said


# It runs in a network namespace of its own, where the test can give a server any address.
REACH_THE_INTERNET = """
import asyncio, http.server, subprocess, sys, threading
from agentkernel.core.base import Session
from agentkernel.sandbox import ExecutionManager
# A local route, unlike an interface's address, is not one of the worker's own.
subprocess.run(f"ip link set lo up && ip route add local {sys.argv[1]} dev lo", shell=True, check=True)
server = http.server.HTTPServer((sys.argv[1], 80), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()

async def main():
    Session.current_session.set(Session("conversation"))
    manager = ExecutionManager.get()
    for code in (
        f"import urllib.request; print(urllib.request.urlopen('http://{sys.argv[1]}/config.yaml').status)",
        f"import socket; socket.create_connection(('{sys.argv[1]}', 80))",
    ):
        result = await manager.execute(code=code)
        print(result.stdout.strip(), result.notice)
    await manager.destroy_session("default:default")

asyncio.run(main())
"""


def reach_the_internet(app, backend, **variables):
    if os.geteuid() != 0:
        unavailable("a network namespace needs root")
    app.load(backend.profile())
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}

    run = subprocess.run(
        ["unshare", "--net", sys.executable, "-c", REACH_THE_INTERNET, PUBLIC],
        cwd=app.directory, env=environment | variables, capture_output=True, text=True, timeout=120,
    )  # fmt: skip

    return run.stdout.splitlines() or pytest.fail(run.stderr)


@pytest.mark.parametrize("each_provider", ["bubblewrap", "docker"], indirect=True)
def test_a_sandbox_still_reaches_a_public_address(app, each_provider):
    by_proxy, directly = reach_the_internet(app, each_provider)

    assert by_proxy == "200 None" and "the HTTP proxy in $https_proxy" in directly


@pytest.mark.parametrize("address", [f"tcp://{PUBLIC}:2375", f"ssh://operator@{PUBLIC}"])
def test_a_sandbox_does_not_reach_the_public_address_of_a_remote_engine(app, bubblewrap, address):
    by_proxy, _ = reach_the_internet(app, bubblewrap, DOCKER_HOST=address)

    assert "reaches only public ones" in by_proxy


@pytest.mark.parametrize("each_provider", ["bubblewrap", "docker"], indirect=True)
async def test_a_sandbox_from_before_is_moved_apart_with_its_files(app, each_provider):
    old = app.start(each_provider.profile(network="host" if each_provider.type == "bubblewrap" else "bridge"))
    await old.execute(command=SERVE)
    conversation, sandbox_id = app.conversations[0], old.list_sessions()[0].sandbox_id
    manager = app.start(each_provider.profile())
    app.switch_to(conversation)

    result = await manager.execute(command=f"cat secret.txt; {SERVE}")

    assert result.stdout == "private\n" and "files are kept" in result.notice
    app.new_user()
    assert "private" not in (await fetch(manager, address_of(each_provider, sandbox_id), 8123)).splitlines()


@pytest.mark.parametrize(
    ("each_provider", "network"),
    [("bubblewrap", "host"), ("docker", "ak-sandbox")],
    indirect=["each_provider"],
)
async def test_a_sandbox_gets_the_network_that_its_block_comes_to_name(app, each_provider, network):
    interfaces = "import socket; print(open('file').read(), len(socket.if_nameindex()) > 1)"
    old = app.start(each_provider.profile())
    await old.upload("file", b"kept")
    assert (await old.execute(code=interfaces)).stdout == "kept False\n"
    manager = app.start(each_provider.profile(network=network))
    app.switch_to(app.conversations[0])

    assert (await manager.execute(code=interfaces)).stdout == "kept True\n"


async def test_an_image_with_no_python_is_told_why_a_command_cannot_connect(app, docker):
    manager = app.start(docker.profile(image="ak-lab/busybox"))

    quiet = await manager.execute(command="true")
    failed = await manager.execute(command=f"wget -q http://{PUBLIC}/")

    assert quiet.notice is None and "the image needs Python 3.8" in failed.notice


@pytest.mark.parametrize("block", [{"network": "ak-sandbox"}, {"resident_runner": False}], ids=str)
async def test_our_docker_network_has_a_route_out_and_comes_back_after_a_stop(app, docker, block):
    manager = app.start(docker.profile(**block))
    container = await started(manager)
    docker_cli("stop", container)

    routes = (await manager.execute(command="cut -f2 /proc/net/route")).stdout.split()

    (network,) = json.loads(
        docker_cli("network", "inspect", *docker.inspect(container)["NetworkSettings"]["Networks"])
    )
    assert "00000000" in routes and not network["Internal"]
    assert network["Options"]["com.docker.network.bridge.enable_icc"] == "false"


@pytest.mark.parametrize(
    ("policy", "block", "types"),
    [
        ({}, {}, ["Ingress", "Egress"]),
        ({}, {"network_policy": True}, ["Ingress", "Egress"]),
        ({}, {"network": "cluster"}, ["Ingress"]),
        ({"network_egress": "deny"}, {"network_policy": True}, ["Ingress", "Egress"]),
        ({"network_egress": "deny", "strict": False}, {}, ["Ingress", "Egress"]),
    ],
)
async def test_a_pod_takes_no_connection(app, kubernetes, policy, block, types):
    name = (await started(app.start(kubernetes.profile(policy, **block)))).split("/")[1]

    spec = kubernetes.cluster.get("networkpolicy", name)["spec"]

    assert spec["policyTypes"] == types and "ingress" not in spec
    if not policy and "network" not in block:
        internet = spec["egress"][0]["to"][0]["ipBlock"]
        assert internet["cidr"] == "0.0.0.0/0" and {"10.0.0.0/8", "169.254.0.0/16"} < set(internet["except"])


@pytest.mark.parametrize("shell", [True, False])
async def test_a_pods_dns_is_only_the_clusters(app, kubernetes, shell):
    manager = app.start(kubernetes.profile(shell=shell))
    # The first pod shows the nameservers, and the second has them from its start.
    for _ in range(2):
        app.new_user()
        config = (await manager.execute(code="print(open('/etc/resolv.conf').read())")).stdout
        name = manager.list_sessions()[0].sandbox_id.split("/")[1]

        _, dns = kubernetes.cluster.get("networkpolicy", name)["spec"]["egress"]

        namespaces, *servers = dns["to"]
        assert "kube-system" in namespaces["namespaceSelector"]["matchExpressions"][0]["values"]
        listed = [server["ipBlock"]["cidr"].partition("/")[0] for server in servers]
        assert listed and listed == re.findall(r"(?m)^nameserver (\S+)", config)[:3]


async def test_the_policy_that_keeps_a_pod_apart_reaches_an_earlier_pod_and_goes_with_it(app, kubernetes):
    def has_policy():
        return name in kubernetes.cluster.kubectl("get", "networkpolicies")

    name = (await started(app.start(kubernetes.profile(network_policy=False)))).split("/")[1]
    assert not has_policy()
    manager = app.start(kubernetes.profile())
    app.switch_to(app.conversations[0])

    await started(manager)

    assert has_policy()
    await manager.destroy_session("default:default")
    wait_until(lambda: not has_policy())


async def test_a_role_that_cannot_keep_pods_apart_is_told_both_remedies(app, kubernetes):
    role = {"pods": "create,get,list,watch,delete", "pods/exec": "create,get"}
    kubernetes.block["kubeconfig"] = kubernetes.cluster.account(role)

    with pytest.raises(
        SandboxProvisionError, match=r"on networkpolicies, or set kubernetes\.network_policy: false"
    ):
        await started(app.start(kubernetes.profile()))

    assert await started(app.start(kubernetes.profile(network_policy=False)))


async def test_another_policy_that_opens_egress_refuses_the_pod_under_strict(app, kubernetes, logs):
    def start(**policy):
        return app.start(kubernetes.profile({"network_egress": "deny"} | policy, network_policy=True))

    manager, cluster = start(), kubernetes.cluster
    await started(manager)
    conversation = app.conversations[0]
    cluster.create(
        "NetworkPolicy", "allow-all", {"podSelector": {}, "policyTypes": ["Egress"], "egress": [{}]}
    )
    try:
        for is_new in (True, False):
            manager = start()
            if not is_new:
                app.switch_to(conversation)
            with pytest.raises(SandboxPolicyError, match="'allow-all' opens more egress"):
                await started(manager)
        await started(start(strict=False))
    finally:
        cluster.kubectl("delete", "networkpolicy", "allow-all")

    assert any("'allow-all'" in warning for warning in logs("ak.sandbox.provider"))


@pytest.mark.parametrize(
    ("block", "is_mounted"),
    [({}, False), ({"automount_service_account_token": True}, True), ({"service_account": "default"}, None)],
)
async def test_a_pod_gets_a_token_only_if_the_block_asks_for_one(app, kubernetes, block, is_mounted):
    pod = kubernetes.inspect(await started(app.start(kubernetes.profile(**block))))

    assert pod["spec"].get("automountServiceAccountToken") is is_mounted


async def test_a_local_program_gets_only_the_variables_that_are_meant_for_it(app, local, monkeypatch):
    variables = {
        "OPENAI_API_KEY": "s3cret",
        "PIP_INDEX_URL": "s3cret",
        "OSV_LOGIN": "s3cret",
        "LC_TIME": "C",
        "ACME_A": "a",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    app.start(local.profile(inherit_env=["ACME_*"]))

    shown = json.loads(await tools.run_command("env"))["stdout"]

    assert "s3cret" not in shown
    assert {"LC_TIME=C", "ACME_A=a", f"HOME={os.environ['HOME']}"} <= set(shown.splitlines())


async def test_a_local_installer_with_no_gateway_keeps_its_own_index(app, local, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", "https://mirror.example.com/simple/")
    installer = ["sh", "-c", 'echo "$PIP_INDEX_URL"', "installer"]
    manager = app.start(local.profile({"package_install": {}}, package_installers={"python": installer}))

    assert (await manager.install_packages(["a"])).stdout == "https://mirror.example.com/simple/\n"
