"""The gateway in a container that has no network."""

import json
import subprocess

import pytest
from agentkernel.sandbox.errors import SandboxProvisionError, SandboxTimeoutError

# Stands in for an installer that has been taken over. It prints the status of each request.
PROBE = """
import http.client, json, os
address = os.environ["http_proxy"].split("/")[2]
origin = os.environ["PIP_INDEX_URL"].removesuffix("/simple")
open("address", "w").write(address)
def status(method, target):
    connection = http.client.HTTPConnection(address)
    connection.request(method, origin + target, headers={"Host": "mirror.example.com"})
    return connection.getresponse().status
print(json.dumps([status(*request) for request in json.load(open("requests"))]))
"""
# Asks the gateway for a page. The first time, it then prints the sandbox's sockets and hangs, still connected.
HOLD_ONCE = """
import http.client, os, time
connection = http.client.HTTPConnection(os.environ["http_proxy"].split("/")[2])
connection.request("GET", os.environ["PIP_INDEX_URL"] + "/lab-app/")
print(connection.getresponse().status)
if not os.path.exists("held"):
    open("held", "w")
    print(open("/proc/net/tcp").read(), flush=True)
    time.sleep(99)
"""
LISTENING = " 0A "  # A socket's state in /proc/net/tcp.


@pytest.fixture
def sealed(resident):
    """What starts a sandbox with no egress, a read-only root and a user that is not root."""
    block = {"network_policy": True} if resident.type == "kubernetes" else {}
    policy = {"network_egress": "deny", "fs_allow_write": ["/workspace"]}
    return {"backend": resident, "policy": policy, "image": "ak-lab/nonroot", **block}


async def test_compiled_wheels_and_npm_packages_install_and_run(gateway, upstream, sealed, logs, tmp_path):
    compiler = ["cc", "-shared", "-nostdlib", "-fPIC", "-xc", "-", "-o", tmp_path / "lab.so"]
    subprocess.run(compiler, input=b"int answer(void) { return 42; }", check=True)
    upstream.add_wheel(
        "lab-native",
        "1.0",
        files={"lab.so": (tmp_path / "lab.so").read_bytes(), "padding": b"x" * 20_000_000},
    )
    names = [f"lab-part-{number}" for number in range(40)]
    upstream.add_npm("lab-app", "1.0.0", dependencies=dict.fromkeys(names, "*"))
    for name in names:
        upstream.add_npm(name, "1.0.0")
    manager = gateway({"min_release_age": "7d"}, **sealed)

    native, node = (
        await manager.install_packages(["lab-native"]),
        await manager.install_packages(["lab-app"], ecosystem="node"),
    )

    assert (len(native.installed), len(node.installed)) == (1, 41), (native, node)
    load = "import ctypes, lab_native as m; print(ctypes.CDLL(m.__file__.replace('lab_native.py', 'lab.so')).answer())"
    assert (await manager.execute(code=load)).stdout == "42\n"
    assert (await manager.execute(command="node -p 'require(\"lab-part-7\")'")).stdout == "1.0.0\n"
    assert logs("ak.sandbox") == []


async def test_only_listed_files_of_admitted_packages_are_served_and_only_during_the_install(
    gateway, upstream, sealed
):
    upstream.add_wheel("lab-app", "1.0", ['lab-optional; extra == "more"', "lab-needed"])
    upstream.add_wheel("lab-app", "2.0", age=0)
    for name in ("lab-needed", "lab-optional", "lab-stranger"):
        upstream.add_wheel(name, "1.0")
    expected = {
        ("GET", "/simple/lab-app/lab_app-1.0-py3-none-any.whl"): 200,
        ("GET", "/simple/lab-needed/"): 200,
        ("GET", "/simple/lab-app/lab_app-2.0-py3-none-any.whl"): 403,
        ("GET", "/simple/lab-optional/"): 403,
        ("GET", "/simple/lab-stranger/"): 403,
        ("GET", "/simple/lab-app/../lab-stranger/"): 403,
        ("GET", "/simple/..%2f..%2ffiles/"): 403,
        ("GET", "/files/lab_stranger-1.0-py3-none-any.whl"): 403,
        ("POST", "/simple/lab-app/"): 403,
    }
    installers = {"python": ["python", "-c", PROBE], "node": ["true"]}
    manager = gateway(
        {"min_release_age": "1d", "allow": {"python": ["lab-app"]}}, package_installers=installers, **sealed
    )
    await manager.upload("requests", json.dumps(list(expected)).encode())

    result = await manager.install_packages(["lab-app"])

    assert dict(zip(expected, json.loads(result.stdout), strict=True)) == expected
    assert not any("stranger" in path or "optional" in path or "2.0" in path for path, _ in upstream.requests)
    afterwards = await manager.execute(
        code="import socket; socket.create_connection(open('address').read().split(':'))"
    )
    assert "ConnectionRefusedError" in afterwards.stderr, afterwards


@pytest.mark.parametrize(
    ("egress", "block", "has_a_route"),
    [("deny", {}, False), ("allow", {}, False), ("allow", {"network": "ak-sandbox"}, True)],
)
async def test_only_a_container_with_a_network_has_a_route(gateway, docker, egress, block, has_a_route):
    manager = gateway(backend=docker, policy={"network_egress": egress}, **block)

    heading, *routes = (await manager.execute(command="cat /proc/net/route")).stdout.splitlines()

    assert heading.startswith("Iface") and bool(routes) == has_a_route, routes


async def test_an_install_that_times_out_leaves_a_working_channel(gateway, upstream, docker):
    upstream.add_wheel("lab-app", "1.0")
    installers = {"python": ["python", "-c", HOLD_ONCE], "node": ["true"]}
    manager = gateway(
        {"timeout": 5}, backend=docker, policy={"network_egress": "deny"}, package_installers=installers
    )
    runner = int((await manager.execute(command="echo $PPID")).stdout)

    with pytest.raises(SandboxTimeoutError, match="it was killed") as timeout:
        await manager.install_packages(["lab-app"])

    afterwards = await manager.execute(command="cat /proc/net/tcp")
    assert timeout.value.stdout.startswith("200\n") and timeout.value.stdout.count(LISTENING) == 3
    # The install's proxy and its turn have gone. The one that is left is the sandbox's own proxy.
    assert afterwards.stdout.count(LISTENING) == 1, afterwards
    assert (await manager.install_packages(["lab-app"])).stdout == "200\n"
    assert int((await manager.execute(command="echo $PPID")).stdout) == runner


async def test_without_the_runner_it_fails_closed(gateway, docker):
    with pytest.raises(SandboxProvisionError, match="needs the runner"):
        await gateway(backend=docker, image="ak-lab/busybox").install_packages(["lab-app"])
