"""A sandbox that is looser than its policy is tightened, replaced or refused before a call runs in it."""

import asyncio
import json

import pytest
from agentkernel.sandbox import ExecutionManager, SandboxPolicy, SandboxPrincipal
from agentkernel.sandbox.factory import SandboxProviderFactory

from lab.app import run_python, sandbox_block, write_config
from lab.backends import docker_cli, running, started

ACCESS = {"principal": SandboxPrincipal(subject="agent"), "policy": SandboxPolicy()}
DENY = {"network_egress": "deny"}
READ_ONLY = {"fs_allow_write": ["/workspace"]}
# The least that the stock provider needs.
OLD_ROLE = {"pods": "create,get,watch,delete", "pods/exec": "create,get", "networkpolicies": "create,delete"}

STOCK_AGENT = """
import asyncio, json, sys
from agentkernel.core.base import Session
from agentkernel.sandbox import ExecutionManager
async def main():
    manager, user = ExecutionManager.get(), Session(%r)
    Session.current_session.set(user)
    await manager.upload("data/in.txt", b"uploaded")
    await manager.execute(command="echo computed > out.txt")
    assert "ak_sandbox" not in sys.modules
    print(json.dumps(user.get_non_volatile_cache().get("sandbox")))
asyncio.run(main())
"""
# Prints each interface that is up or has a route, but for the loopback.
INTERFACES = """
import os, socket
up = {name for _, name in socket.if_nameindex() if int(open(f'/sys/class/net/{name}/flags').read(), 16) & 1}
routed = {line.split()[0] for line in open('/proc/net/route').readlines()[1:]}
if os.path.exists('/proc/net/ipv6_route'):
    routed |= {line.split()[-1] for line in open('/proc/net/ipv6_route')}
print(*(up | routed) - {'lo'})
"""


def restart(app, profile):
    """Loads another config. The conversation goes on."""
    app.load(profile)
    return ExecutionManager.get()


def stored_id(manager):
    return manager.list_sessions()[0].sandbox_id


def egress_keys(backend):
    return {"network_policy": True} if backend.type == "kubernetes" else {}


async def interfaces(manager):
    result = await manager.execute(code=INTERFACES)
    assert result.exit_code == 0, result
    return result.stdout.split()


def egress_rules(backend, sandbox_id):
    """The rules of each NetworkPolicy that selects the pod. The lab's cluster stores them, and enforces none."""
    labels = backend.inspect(sandbox_id)["metadata"]["labels"].items()
    policies = json.loads(backend.cluster.kubectl("get", "networkpolicies", "-o", "json"))["items"]
    return [
        spec.get("egress", [])
        for spec in (policy["spec"] for policy in policies)
        if "Egress" in spec["policyTypes"] and spec["podSelector"]["matchLabels"].items() <= labels
    ]


async def is_offline(manager, backend):
    if backend.type == "kubernetes":
        return egress_rules(backend, stored_id(manager)) == [[]]
    return await interfaces(manager) == []


def docker_limits(docker, container):
    host = docker.inspect(container)["HostConfig"]
    return host["NanoCpus"] / 1e9, host["Memory"] >> 20, host["MemorySwap"] >> 20, host["PidsLimit"]


async def test_a_conversation_of_the_stock_host_goes_on_hardened_and_with_no_network(app, resident, tmp_path):
    conversation = app.new_user()
    write_config(tmp_path / "stock", sandbox_block(resident.profile(), enabled=True))
    stock = run_python(STOCK_AGENT % conversation.id, tmp_path / "stock", AK_SANDBOX_AUTO_ACTIVATE="0")
    assert stock.returncode == 0, stock.stderr
    conversation.get_non_volatile_cache().set("sandbox", json.loads(stock.stdout))
    manager = restart(app, resident.profile(DENY, hardened=True, **egress_keys(resident)))
    old = stored_id(manager)

    result = await manager.execute(command="echo again >> out.txt; cat out.txt data/in.txt; rm data/in.txt")

    assert (result.stdout, result.stderr) == ("computed\nagain\nuploaded", "")
    assert "replaced" in result.notice and old not in resident.sandboxes()
    assert await is_offline(manager, resident)
    later = await manager.execute(command="id -u")
    assert (later.stdout, later.notice) == ("1000\n", None)


@pytest.mark.parametrize("resident_runner", [True, False])
async def test_a_container_is_tightened_in_place(app, docker, sleeper, resident_runner):
    docker.block["resident_runner"] = resident_runner
    manager = app.start(docker.profile(network="ak-sandbox"))
    await manager.execute(command=f"echo kept > /opt/file; setsid {sleeper} >/dev/null 2>&1 &")
    container, policy = stored_id(manager), {}
    assert await interfaces(manager) == ["eth0"]

    for key, value in [
        *DENY.items(),
        ("cpu", 1.5),
        ("memory_mb", 512),
        ("memory_mb", 256),
        ("pids_limit", 99),
    ]:
        (docker.block if key == "pids_limit" else policy)[key] = value
        manager = restart(app, docker.profile(policy))
        first, second = [await manager.execute(command="cat /opt/file") for _ in range(2)]

        assert "tightened" in first.notice and key in first.notice
        assert (first.stdout, second.notice, stored_id(manager)) == ("kept\n", None, container)

    assert docker_limits(docker, container) == (1.5, 256, 256, 99)
    assert (await interfaces(manager), await running(manager, sleeper)) == ([], 1)


async def test_a_container_that_is_loosened_or_restarted_is_tightened_again(app, docker):
    container = await started(app.start(docker.profile(network="ak-sandbox")))
    manager = restart(app, docker.profile(DENY | {"memory_mb": 256}))
    await started(manager)

    docker_cli("network", "connect", "bridge", container)
    docker_cli("update", "--memory=1g", "--memory-swap=2g", container)
    await asyncio.sleep(1.1)  # A container whose runner answers is trusted for a second.

    assert await interfaces(manager) == []
    assert docker_limits(docker, container) == (0, 256, 256, 4096)
    docker_cli("stop", container)
    assert await interfaces(manager) == []


async def test_a_handle_follows_a_container_that_was_replaced_before_its_first_call(app, docker):
    manager = app.start(docker.profile())
    container = await started(manager)
    handle = await SandboxProviderFactory.get("default").attach(container, **ACCESS)

    sealed = restart(app, docker.profile(hardened=True))
    await started(sealed)
    assert stored_id(sealed) != container
    await asyncio.sleep(1.1)

    assert [(await handle.execute_command("echo ran")).stdout for _ in range(2)] == ["ran\n"] * 2


async def test_a_stock_container_gets_the_default_limits_with_no_notice(app, docker):
    policy = {"memory_mb": 256}
    access = ACCESS | {"policy": SandboxPolicy(**policy)}
    made = await docker.stock_provider().create(**access)
    try:
        app.load(docker.profile(policy, network="bridge"))

        sandbox = await SandboxProviderFactory.get().attach(made.id, **access)

        assert (sandbox.id, (await sandbox.execute_command("true")).notice) == (made.id, None)
        assert docker_limits(docker, made.id) == (0, 256, 256, 4096)
    finally:
        docker.remove(made.id)


async def test_a_container_that_uses_more_than_its_new_limit_keeps_its_files(app, docker):
    manager = app.start(docker.profile())
    hog = "import time; held = b'x' * 10**8; open('file', 'w').write('kept'); time.sleep(999)"
    await manager.execute(command=f'python -c "{hog}" & until [ -s file ]; do sleep 0.1; done')
    manager = restart(app, docker.profile({"memory_mb": 64}))

    result = await manager.execute(command="cat file")

    assert result.stdout == "kept" and "memory_mb" in result.notice
    assert docker_limits(docker, stored_id(manager))[1] == 64


async def test_what_cannot_be_changed_in_place_replaces_the_sandbox_each_time(app, resident):
    # With no token, a pod would meet `hardened` by the last step.
    resident.block |= {"service_account": "default"} if resident.type == "kubernetes" else {}
    manager = app.start(resident.profile())
    await manager.upload("log", b"")
    steps = [
        (READ_ONLY, {}, "touch /opt/file 2>&1", "Read-only"),
        ({}, {"user": "1234:99"}, "id", "uid=1234 gid=99"),
        ({}, {"workspace_mb": 8}, "df -k .", " 8192 "),
        ({}, {"hardened": True}, "grep NoNewPrivs /proc/self/status", "1"),
    ]
    policy = {}

    for more, keys, probe, expected in steps:
        old, policy, resident.block = stored_id(manager), policy | more, resident.block | keys
        manager = restart(app, resident.profile(policy))
        result = await manager.execute(command=f"printf x >> log; {probe}")

        assert expected in result.stdout and "replaced" in result.notice
        assert resident.sandboxes() & {old, stored_id(manager)} == {stored_id(manager)} != {old}

    assert await manager.download("log") == b"x" * len(steps)


async def test_a_pod_is_replaced_for_its_cpu_and_memory(app, kubernetes):
    await app.start(kubernetes.profile({"memory_mb": 512})).upload("file", b"kept")

    for policy in ({"memory_mb": 256}, {"memory_mb": 256, "cpu": 0.5}):
        manager = restart(app, kubernetes.profile(policy))
        result = await manager.execute(command="cat file")

        assert result.stdout == "kept" and "replaced" in result.notice

    (container,) = kubernetes.inspect(stored_id(manager))["spec"]["containers"]
    assert container["resources"]["limits"] == {"cpu": "500m", "memory": "256Mi"}


async def test_the_old_id_leads_to_the_replacement_and_a_notice_waits_for_a_command(app, containers):
    manager = app.start(containers.profile())
    await manager.upload("file", b"kept")
    old = stored_id(manager)
    manager = restart(app, containers.profile(hardened=True))

    assert await manager.download("file") == b"kept"

    assert "replaced" in (await manager.execute(command="true")).notice
    provider, new = SandboxProviderFactory.get(), stored_id(manager)
    assert (await provider.attach(old, **ACCESS)).id == new != old
    await provider.destroy(old)
    assert new not in containers.sandboxes()


async def test_a_sandbox_that_complies_is_left_alone(app, resident):
    keys = {"hardened": True, "workspace_mb": 16, **egress_keys(resident)}
    strict = resident.profile(DENY | {"cpu": 0.7777, "memory_mb": 200}, **keys)
    sandbox = await started(app.start(strict))
    before = resident.inspect(sandbox)

    for profile in (strict, resident.profile({"cpu": 2, "memory_mb": 400}, **egress_keys(resident))):
        manager = restart(app, profile)

        assert (await manager.execute(command="true")).notice is None
        assert stored_id(manager) == sandbox

    part = "HostConfig" if resident.type == "docker" else "spec"
    assert resident.inspect(sandbox)[part] == before[part] and await is_offline(manager, resident)


@pytest.mark.parametrize("role", [None, OLD_ROLE], ids=["manual", "old-role"])
async def test_a_missing_or_looser_network_policy_is_made_again(app, kubernetes, cluster, role):
    kubernetes.block |= {"network_policy": True} | ({"kubeconfig": cluster.account(role)} if role else {})
    pod = await started(app.start(kubernetes.profile()))

    async def tighten(*networks):
        policy = {"network_egress": "allowlist", "network_allow": list(networks)} if networks else DENY
        manager = restart(app, kubernetes.profile(policy))
        notice = (await manager.execute(command="true")).notice
        peers = [{"ipBlock": {"cidr": network}} for network in networks]
        assert (stored_id(manager), egress_rules(kubernetes, pod)) == (
            pod,
            [[{"to": peers}] if peers else []],
        )
        return notice

    cluster.kubectl("delete", "networkpolicy", pod.partition("/")[2])
    assert "tightened" in await tighten("192.0.2.0/24")
    narrowed = [await tighten("192.0.2.0/25"), await tighten()]
    # The old role cannot read a policy, so it cannot tell whether it has changed one.
    assert role or all("tightened" in notice for notice in narrowed)
    assert await tighten() is None
    kubernetes.remove(f"NetworkPolicy/{pod}")
    assert "tightened" in await tighten()


async def test_a_pod_of_another_runtime_class_is_replaced(app, kubernetes):
    cluster, name = kubernetes.cluster, kubernetes.cluster.namespace
    runtime = {
        "apiVersion": "node.k8s.io/v1",
        "kind": "RuntimeClass",
        "metadata": {"name": name},
        "handler": "runc",
    }
    cluster.kubectl("apply", "-f", "-", input=json.dumps(runtime))
    await app.start(kubernetes.profile()).upload("file", b"kept")

    manager = restart(app, kubernetes.profile(runtime_class=name))
    result = await manager.execute(command="cat file")

    assert result.stdout == "kept" and "runtime_class" in result.notice
    assert kubernetes.inspect(stored_id(manager))["spec"]["runtimeClassName"] == name
    cluster.kubectl("delete", "runtimeclass", name)
