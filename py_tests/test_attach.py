"""A sandbox that is looser than its policy is tightened, replaced or refused before a call runs in it."""

import asyncio
import contextlib
import json
import uuid

import pytest
from agentkernel.sandbox import ExecutionManager, SandboxPolicy, SandboxPrincipal
from agentkernel.sandbox.errors import SandboxError, SandboxPolicyError
from agentkernel.sandbox.factory import SandboxProviderFactory

from lab.app import run_python, sandbox_block, write_config
from lab.backends import docker_cli, running, started

ACCESS = {"principal": SandboxPrincipal(subject="agent"), "policy": SandboxPolicy()}
DENY = {"network_egress": "deny"}
READ_ONLY = {"fs_allow_write": ["/workspace"]}
NO_SHELL = {"image": "ak-lab/noshell", "shell": False}
# The role in the manual of 0.1.0.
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
AWKWARD = r"""
import os, socket
deep = '/'.join(['d' * 60] * 6)
for folder in (deep, 'empty', 'sealed', 'private'):
    os.makedirs(folder)
odd = ['-rf', ' a b ', 'line\nbreak', '$(id)\'"\\*', '€', '\udcff', '.hidden', '..dots', 'n' * 255]
for name in [*odd, f'{deep}/file', 'sealed/file', 'first', '600', '755', '444', '666']:
    open(name, 'wb').write(os.fsencode(name) + bytes(range(256)))
open('nothing', 'w')
for name, mode in [('sealed', '555'), ('private', '700'), *((mode, mode) for mode in ('600', '755', '444', '666'))]:
    os.chmod(name, int(mode, 8))
os.utime('first', (10**9, 10**9))
os.link('first', 'private/second')
targets = ['first', './private/second', '/workspace/first', '/etc', '../outside', 'missing', '.', f'{deep}/file']
for number, target in enumerate(targets):
    os.symlink(target, f'link{number}')
os.mkfifo('pipe')
socket.socket(socket.AF_UNIX).bind('socket')
"""
# A socket means nothing without its process, so it is left out.
LISTING = """
import os, stat, zlib
for folder, folders, files in sorted(os.walk('.')):
    for path in sorted(os.path.join(folder, name) for name in folders + files if name != 'socket'):
        found = os.lstat(path)
        detail = os.readlink(path) if os.path.islink(path) else None
        if stat.S_ISREG(found.st_mode):
            detail = found.st_nlink, int(found.st_mtime), zlib.crc32(open(path, 'rb').read())
        print(ascii(path), stat.filemode(found.st_mode), detail, found.st_uid == os.getuid())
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
    manager = app.start(docker.profile())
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
    container = await started(app.start(docker.profile()))
    manager = restart(app, docker.profile(DENY | {"memory_mb": 256}))
    await started(manager)

    docker_cli("network", "connect", "bridge", container)
    docker_cli("update", "--memory=1g", "--memory-swap=2g", container)
    await asyncio.sleep(1.1)  # A container whose runner answers is trusted for a second.

    assert await interfaces(manager) == []
    assert docker_limits(docker, container) == (0, 256, 256, 4096)
    docker_cli("stop", container)
    assert await interfaces(manager) == []


async def test_a_stock_container_gets_the_default_limits_with_no_notice(app, docker):
    policy = {"memory_mb": 256}
    access = ACCESS | {"policy": SandboxPolicy(**policy)}
    made = await docker.stock_provider().create(**access)
    try:
        app.load(docker.profile(policy))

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


@pytest.mark.parametrize("block", [{}, NO_SHELL], ids=["shell", "no-shell"])
async def test_an_awkward_workspace_is_carried_over_as_it_is(app, resident, block):
    manager = app.start(resident.profile(**block))
    before = await manager.execute(code=AWKWARD + LISTING)
    assert before.exit_code == 0, before

    after = await restart(app, resident.profile(hardened=True, **block)).execute(code=LISTING)

    assert after.stdout.splitlines() == before.stdout.splitlines() and "replaced" in after.notice


async def test_busybox_carries_a_workspace_over(app, resident):
    resident.block["image"] = "ak-lab/busybox"
    fill = "mkdir -p a/empty; echo kept > a/file; chmod 750 a/file; ln a/file hard; ln -s ./a/file soft; ln -s /bin out"
    listing = "find * | sort | xargs stat -c '%N %A'; stat -c %h hard; cat soft"
    before = await app.start(resident.profile()).execute(command=f"{fill}; {listing}")

    after = await restart(app, resident.profile(hardened=True)).execute(command=listing)

    assert after.stdout == before.stdout and after.stdout.endswith("2\nkept\n") and "replaced" in after.notice


@pytest.mark.parametrize("block", [{"image": "ak-lab/nonroot"}, NO_SHELL], ids=["non-root", "no-shell"])
async def test_files_that_their_owner_cannot_read_are_carried_over(app, resident, block):
    lock = "import os; os.mkdir('a'); open('a/b', 'w').write('kept'); os.chmod('a/b', 0); os.chmod('a', 0)"
    unlock = "import os; os.chmod('a', 0o700); os.chmod('a/b', 0o600); print(open('a/b').read())"
    await app.start(resident.profile(**block)).execute(code=lock)

    result = await restart(app, resident.profile(hardened=True, **block)).execute(code=unlock)

    assert result.stdout == "kept\n" and "replaced" in result.notice


@pytest.mark.parametrize("image", ["full", "seeded"])
async def test_an_empty_workspace_stays_empty(app, resident, image):
    resident.block["image"] = f"ak-lab/{image}"
    await app.start(resident.profile()).execute(command="rm -f file")

    result = await restart(app, resident.profile(user="1234")).execute(command="ls -A; touch new")

    assert (result.stdout, result.exit_code) == ("", 0) and "replaced" in result.notice


async def test_a_workspace_that_does_not_fit_fails_the_call_and_is_kept(app, resident):
    manager = app.start(resident.profile())
    await manager.execute(command="head -c 6000000 /dev/urandom > big")
    before = resident.sandboxes()

    with pytest.raises(SandboxPolicyError, match="workspace_mb"):
        await restart(app, resident.profile(workspace_mb=4)).execute(command="touch ran")

    assert resident.sandboxes() == before
    result = await restart(app, resident.profile(workspace_mb=8)).execute(command="wc -c *")
    assert result.stdout == "6000000 big\n" and "replaced" in result.notice


async def test_a_cancelled_replacement_loses_nothing(app, resident):
    await app.start(resident.profile()).execute(command="head -c 5000000 /dev/zero > file")
    manager, delay, result = restart(app, resident.profile(hardened=True)), 0.1, None

    while not result:
        with contextlib.suppress(TimeoutError):
            result = await asyncio.wait_for(manager.execute(command="id -u; wc -c *"), delay)
        delay *= 2

    assert result.stdout == "1000\n5000000 file\n"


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

    assert "tightened" in await tighten("192.0.2.0/24")
    narrowed = [await tighten("192.0.2.0/25"), await tighten()]
    # The old role cannot read a policy, so it cannot tell whether it has changed one.
    assert role or all("tightened" in notice for notice in narrowed)
    assert await tighten() is None
    kubernetes.remove(f"NetworkPolicy/{pod}")
    assert "tightened" in await tighten()


@pytest.fixture
def target(resident):
    """A container or pod that is someone else's. It runs as root, with a network and 256 MB."""
    command = ["sleep", "999"]
    if resident.type == "docker":
        options = ["--detach", "--memory=256m", "--workdir=/workspace"]
        made = docker_cli("run", *options, resident.block["image"], *command)
    else:
        name, cluster = f"target-{uuid.uuid4().hex[:8]}", resident.cluster
        container = {"name": "app", "image": "ak-lab/full", "command": command, "workingDir": "/workspace"}
        spec = {"containers": [container | {"resources": {"limits": {"memory": "256Mi"}}}]}
        cluster.create("Pod", name, spec, labels={"app": name})
        cluster.wait_for_pod(name)
        made = f"{cluster.namespace}/{name}"
        resident.block["kubeconfig"] = cluster.account(OLD_ROLE | {"networkpolicies": "list"})
    yield made
    resident.remove(made)


def attached(backend, target, policy, **block):
    return backend.profile(policy, attach_to=target, **egress_keys(backend), **block) | {
        "environment": "attached"
    }


async def test_a_looser_target_is_refused_or_warned_of_and_never_changed(app, resident, target, logs):
    def state():
        found = resident.inspect(target)
        return [found.get(part) for part in ("HostConfig", "NetworkSettings", "spec")], resident.sandboxes()

    before = state()

    for policy, block, named in [
        (DENY, {}, "network_egress"),
        ({"memory_mb": 128}, {}, "memory_mb"),
        ({"cpu": 1}, {}, "cpu"),
        (READ_ONLY, {}, "read-only"),
        ({}, {"hardened": True}, "hardened"),
    ]:
        with pytest.raises(SandboxPolicyError, match=named):
            await app.start(attached(resident, target, policy, **block)).execute(command="touch ran")
    complies = await app.start(attached(resident, target, {"memory_mb": 256})).execute(command="ls; echo ok")
    assert (complies.stdout, logs("ak.sandbox.provider")) == ("ok\n", [])
    manager = app.start(attached(resident, target, DENY | {"strict": False}))
    assert [await interfaces(manager) for _ in range(2)] == [["eth0"]] * 2

    (warning,) = logs("ak.sandbox.provider")
    assert "network_egress" in warning and state() == before


async def test_a_stored_id_that_is_not_a_sandboxs_is_refused_and_never_changed(app, resident, target):
    app.load(resident.profile(hardened=True))
    before = resident.sandboxes()

    with pytest.raises(SandboxPolicyError, match="hardened"):
        await SandboxProviderFactory.get().attach(target, **ACCESS)

    assert resident.sandboxes() == before


@pytest.mark.parametrize("resident", ["docker"], indirect=True)
async def test_a_container_target_is_served_once_it_has_no_network(app, resident, target):
    docker_cli("network", "disconnect", "bridge", target)

    assert await interfaces(app.start(attached(resident, target, DENY))) == []


@pytest.mark.parametrize("resident", ["kubernetes"], indirect=True)
async def test_a_pod_target_is_judged_by_every_policy_that_selects_it(app, resident, target):
    cluster, name = resident.cluster, target.split("/")[1]
    selects = {"podSelector": {"matchLabels": {"app": name}}, "policyTypes": ["Egress"]}

    async def run(**block):
        return await app.start(attached(resident, target, DENY, **block)).execute(command="echo ran")

    try:
        cluster.create("NetworkPolicy", "closed", selects)
        assert (await run()).stdout == "ran\n"
        with pytest.raises(SandboxError, match="cannot list"):
            await run(kubeconfig=cluster.account(OLD_ROLE))

        cluster.create("NetworkPolicy", "open", selects | {"podSelector": {}, "egress": [{}]})
        with pytest.raises(SandboxPolicyError, match="network_egress"):
            await run()
    finally:
        cluster.kubectl("delete", "networkpolicy", "closed", "open", "--ignore-not-found")


@pytest.mark.parametrize("resident", ["docker"], indirect=True)
async def test_a_stopped_target_is_not_started_only_to_be_refused(app, resident, target):
    docker_cli("network", "disconnect", "bridge", target)
    docker_cli("kill", target)

    with pytest.raises(SandboxPolicyError, match="network_egress"):
        await app.start(attached(resident, target, DENY)).execute(command="true")

    assert not resident.inspect(target)["State"]["Running"]
