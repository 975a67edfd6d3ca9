"""A container or pod that is someone else's is judged against the policy, and never changed."""

import uuid

import pytest
from agentkernel.sandbox.errors import SandboxError, SandboxPolicyError
from agentkernel.sandbox.factory import SandboxProviderFactory

from lab.backends import docker_cli
from test_attach import ACCESS, DENY, OLD_ROLE, READ_ONLY, egress_keys, interfaces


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
