"""The Kubernetes provider's mapping, identities and faults, on a real cluster."""

import asyncio
import json
import socket
import uuid
from urllib.parse import urlsplit

import pytest
import yaml
from agentkernel.sandbox import ExecutionManager, SandboxPolicy, SandboxPrincipal
from agentkernel.sandbox.errors import (
    SandboxConfigError,
    SandboxError,
    SandboxGoneError,
    SandboxPolicyError,
    SandboxProvisionError,
    SandboxTimeoutError,
)
from agentkernel.sandbox.factory import SandboxProviderFactory

from lab.backends import LAB
from lab.relay import Relay
from lab.servers import Handler, free_port, serve, wait_until

DENY = {"network_egress": "deny"}


async def pod_of(manager, cluster):
    await manager.execute(command="true")
    return cluster.get("pod", manager.list_sessions()[0].sandbox_id.split("/")[1])


def as_user(name, *groups):
    return {
        "principal": SandboxPrincipal(mode="user", subject=name, groups=list(groups)),
        "policy": SandboxPolicy(),
    }


def kubeconfig_via(cluster, server, path):
    config = yaml.safe_load(cluster.worker_kubeconfig.read_text())
    config["clusters"][0]["cluster"]["server"] = server
    path.write_text(json.dumps(config))
    return str(path)


async def test_the_config_and_the_policy_become_the_pod(app, kubernetes, cluster):
    block = {
        "service_account": "ak-sandbox-worker",
        "automount_service_account_token": False,
        "image_pull_secrets": ["login"],
        "labels": {"team": "data"},
        "node_selector": {"kubernetes.io/os": "linux"},
        "env": {"GREETING": "hello"},
        "security_context": {"runAsUser": 4321},
        "container_security_context": {"readOnlyRootFilesystem": False, "runAsNonRoot": True},
    }
    policy = {"cpu": 0.5, "memory_mb": 128, "fs_allow_read": ["/usr"]}
    manager = app.start(kubernetes.profile(policy, **block) | {"idle_timeout": 600})

    pod = await pod_of(manager, cluster)

    spec, (container,) = pod["spec"], pod["spec"]["containers"]
    assert (
        pod["metadata"]["labels"].items()
        >= {
            "app.kubernetes.io/managed-by": "agent-kernel",
            "agentkernel.io/sandbox": "true",
            "agentkernel.io/sandbox-name": pod["metadata"]["name"],
            "agentkernel.io/profile": "default",
            "team": "data",
        }.items()
    )
    assert (spec.get("activeDeadlineSeconds"), spec["serviceAccountName"]) == (None, "ak-sandbox-worker")
    assert (spec["imagePullSecrets"], spec["nodeSelector"]) == ([{"name": "login"}], block["node_selector"])
    assert container["resources"] == dict.fromkeys(("limits", "requests"), {"cpu": "500m", "memory": "128Mi"})  # noqa: RUF024
    assert container["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "readOnlyRootFilesystem": True,
        "runAsNonRoot": True,
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    inside = await manager.execute(command="echo $GREETING $(id -u); ls /var/run/secrets")
    assert inside.stdout == "hello 4321\n" and inside.exit_code != 0


async def test_a_misspelt_hardening_field_is_refused(app, kubernetes):
    manager = app.start(kubernetes.profile(security_context={"runAsNonroot": True}))

    with pytest.raises(SandboxConfigError, match="runAsNonroot"):
        await manager.execute(command="true")


@pytest.mark.parametrize(
    ("policy", "egress"),
    [
        (DENY, None),
        ({"network_egress": "allowlist"}, None),
        (
            {
                "network_egress": "allowlist",
                "network_allow": ["192.0.2.7", "192.0.2.9/24", "mirror.example.com"],
                "strict": False,
            },
            [{"to": [{"ipBlock": {"cidr": "192.0.2.7/32"}}, {"ipBlock": {"cidr": "192.0.2.0/24"}}]}],
        ),
    ],
)
async def test_a_network_policy_comes_before_its_pod_and_goes_with_it(
    app, kubernetes, cluster, policy, egress
):
    manager = app.start(kubernetes.profile(policy, network_policy=True))
    name = (await pod_of(manager, cluster))["metadata"]["name"]

    made = cluster.get("networkpolicy", name)

    spec, since = made["spec"], f"resourceVersion={made['metadata']['resourceVersion']}"
    watch = f"/api/v1/namespaces/{cluster.namespace}/pods?watch=1&timeoutSeconds=1&fieldSelector=metadata.name={name}&{since}"
    assert json.loads(cluster.kubectl("get", "--raw", watch).splitlines()[0])["type"] == "ADDED"
    assert (spec["policyTypes"], spec.get("egress")) == (["Ingress", "Egress"], egress)
    assert spec["podSelector"] == {"matchLabels": {"agentkernel.io/sandbox-name": name}}
    await manager.destroy_session("default:default")
    assert cluster.kubectl("get", "networkpolicies", "-o", "name") == ""


@pytest.mark.parametrize(
    ("policy", "block"),
    [
        (DENY, {}),
        (
            {"network_egress": "allowlist", "network_allow": ["mirror.example.com"]},
            {"network_policy": True, "resident_runner": False},
        ),
    ],
)
async def test_egress_that_cannot_be_enforced_fails_closed(app, kubernetes, policy, block):
    with pytest.raises(SandboxPolicyError):
        await app.start(kubernetes.profile(policy, **block)).execute(command="true")


async def test_a_deleted_pods_network_policy_goes_when_it_is_replaced(app, kubernetes, cluster):
    manager = app.start(kubernetes.profile(DENY, network_policy=True))
    kubernetes.remove((await pod_of(manager, cluster))["metadata"]["name"])

    name = (await pod_of(manager, cluster))["metadata"]["name"]

    assert cluster.kubectl("get", "networkpolicies", "-o", "jsonpath={..metadata.name}") == name


@pytest.mark.parametrize(
    ("block", "cause"),
    [
        ({"image": "ak-lab/absent"}, "ErrImage"),
        ({"service_account": "absent"}, 'serviceaccount "absent" not found'),
        ({"security_context": {"runAsNonRoot": True}}, "runAsNonRoot"),
        ({"node_selector": {"absent": "yes"}, "create_timeout": 2}, "Unschedulable"),
    ],
)
async def test_a_create_that_fails_names_the_cause_and_leaves_nothing(app, kubernetes, cluster, block, cause):
    manager = app.start(kubernetes.profile(DENY, **{"network_policy": True, "create_timeout": 9999} | block))

    with pytest.raises(SandboxProvisionError, match=cause):
        await manager.execute(command="true")

    assert kubernetes.sandboxes() == set()


@pytest.mark.parametrize(
    ("cause", "outcome"),
    [
        ("pull QPS exceeded", "not running within"),
        ("unexpected status code: 429 Too Many Requests", "not running within"),
        ("failed to resolve reference: not found", "cannot start"),
    ],
)
async def test_a_failed_pull_is_waited_for_only_if_its_cause_may_pass(
    app, kubernetes, cluster, cause, outcome
):
    # No kubelet takes this pod, so the status that it is given stays.
    manager = app.start(kubernetes.profile(node_selector={"absent": "yes"}, create_timeout=5))
    call = asyncio.create_task(manager.execute(command="true"))
    (pod,) = await asyncio.to_thread(wait_until, kubernetes.sandboxes)
    state = {"waiting": {"reason": "ErrImagePull", "message": cause}}
    status = json.dumps({"status": {"containerStatuses": [{"name": "sandbox", "state": state}]}})

    cluster.kubectl("patch", "pod", pod.split("/")[1], "--subresource=status", "--type=merge", "-p", status)

    with pytest.raises(SandboxProvisionError, match=f"{outcome}.*{cause}"):
        await call


def start_registry(cluster, port):
    """Serves busybox on the node's loopback, from the pod `registry`, once that has the file /open."""
    login = [f"--docker-server=127.0.0.1:{port}", "--docker-username=lab", "--docker-password=s3cret"]
    cluster.kubectl("create", "secret", "docker-registry", "registry", *login)
    pack = {
        "name": "pack",
        "image": "ak-lab/busybox",
        "command": ["tar", "-cf", "/out/layer.tar", "/bin"],
        "volumeMounts": [{"name": "out", "mountPath": "/out"}],
    }
    program = "import os, time\nwhile not os.path.exists('/open'): time.sleep(0.1)\n"
    server = {
        "name": "server",
        "image": "ak-lab/full",
        "command": ["python", "-c", program + (LAB / "registry.py").read_text(), str(port), "s3cret"],
        "volumeMounts": [{"name": "out", "mountPath": "/layer.tar", "subPath": "layer.tar"}],
    }
    spec = {"hostNetwork": True, "terminationGracePeriodSeconds": 0, "volumes": [{"name": "out"}]}
    cluster.create("Pod", "registry", spec | {"initContainers": [pack], "containers": [server]})
    cluster.wait_for_pod("registry")


async def test_a_pod_starts_once_its_registry_is_back(app, kubernetes, cluster):
    port = free_port()
    block = {"image": f"127.0.0.1:{port}/lab/late", "image_pull_secrets": ["registry"]}
    # With a read-only root there is no init container, for which the lab's cluster would not pull.
    manager = app.start(kubernetes.profile({"fs_allow_write": ["/workspace"]}, **block))
    try:
        start_registry(cluster, port)
        call = asyncio.create_task(manager.execute(command="echo ran"))
        waits = ("get", "pods", "-o", "jsonpath={..waiting.reason}")
        await asyncio.to_thread(wait_until, lambda: call.done() or "ImagePull" in cluster.kubectl(*waits))

        cluster.kubectl("exec", "--quiet", "registry", "--", "touch", "/open")

        assert (await call).stdout == "ran\n"
    finally:
        cluster.kubectl("delete", "pod,secret", "registry", "--ignore-not-found")


@pytest.mark.parametrize("resident_runner", [True, False])
async def test_a_sandbox_whose_sidecar_outlives_it_is_gone(app, kubernetes, cluster, resident_runner):
    profile = kubernetes.profile(resident_runner=resident_runner)
    pod = await pod_of(app.start(profile), cluster)
    name, spec = pod["metadata"]["name"], pod["spec"]
    # The same pod, as a webhook would have had it made.
    spec["containers"].insert(0, {"name": "proxy", "image": "ak-lab/busybox", "command": ["sleep", "999"]})
    kubernetes.remove(name)
    cluster.create("Pod", name, spec | {"terminationGracePeriodSeconds": 1}, labels=pod["metadata"]["labels"])
    cluster.wait_for_pod(name)
    app.load(profile)
    manager = ExecutionManager.get()
    assert (await manager.execute(code="print(1)")).stdout == "1\n"

    with pytest.raises(SandboxGoneError):
        await manager.execute(command="kill 1; sleep 99")

    assert "recreated" in (await manager.execute(command="true")).notice


@pytest.mark.parametrize("resident_runner", [True, False])
async def test_a_sandbox_is_gone_before_its_status_says_so(app, kubernetes, cluster, resident_runner):
    manager = app.start(kubernetes.profile(resident_runner=resident_runner))
    pod = await pod_of(manager, cluster)

    with cluster.stale_status(pod["metadata"]["name"]):
        with pytest.raises(SandboxGoneError, match="has exited"):
            await manager.execute(command="kill 1; sleep 99")

        assert "recreated" in (await manager.execute(command="true")).notice


async def test_a_cancelled_create_leaves_no_network_policy(app, kubernetes, cluster):
    manager = app.start(kubernetes.profile(DENY, network_policy=True, node_selector={"absent": "yes"}))
    call = asyncio.create_task(manager.execute(command="true"))
    await asyncio.to_thread(wait_until, lambda: len(kubernetes.sandboxes()) == 2)

    call.cancel()
    await asyncio.gather(call, return_exceptions=True)

    assert kubernetes.sandboxes() == set()


async def test_a_quota_is_named(app, kubernetes, cluster):
    cluster.kubectl("create", "quota", "none", "--hard=pods=0")
    try:
        wait_until(lambda: cluster.get("quota", "none").get("status"))
        with pytest.raises(SandboxProvisionError, match="exceeded quota"):
            await app.start(kubernetes.profile()).execute(command="true")
    finally:
        cluster.kubectl("delete", "quota", "none")


async def test_every_call_is_made_as_the_user_with_all_their_groups(app, kubernetes, cluster):
    readers, runners = (f"{role}-{uuid.uuid4().hex[:8]}" for role in ("readers", "runners"))
    cluster.grant(readers, "get", "pods")
    cluster.grant(runners, "get,create", "pods/exec")
    cluster.grant("makers", "get,create", "pods")  # With no watch, as a role for the stock host may be.
    app.load(kubernetes.profile())
    provider = SandboxProviderFactory.get()
    with pytest.raises(SandboxProvisionError, match="403"):
        await provider.create(**as_user("ann", readers))
    made = await provider.create(**as_user("ann", "makers"))
    try:
        both = await provider.attach(made.id, **as_user("ann", readers, runners))
        await both.upload_file("file", b"x")

        reader = await provider.attach(made.id, **as_user("ann", readers))
        for call in (
            reader.execute_command("true"),
            reader.upload_file("file", b"y"),
            reader.download_file("file"),
        ):
            with pytest.raises(SandboxPolicyError, match="forbidden"):
                await call
        with pytest.raises(SandboxProvisionError, match="403") as refusal:
            await provider.attach(made.id, **as_user("bob"))

        assert not isinstance(refusal.value, SandboxGoneError)
        assert await both.download_file("file") == b"x"
    finally:
        await provider.destroy(made.id)


@pytest.mark.parametrize(
    "user", [as_user(""), as_user(" admin"), as_user("a\r\nImpersonate-Group: x"), as_user("a", "")]
)
async def test_an_identity_that_a_header_would_change_is_refused(app, kubernetes, user):
    app.load(kubernetes.profile())

    with pytest.raises(SandboxPolicyError, match="user-mode principal"):
        await SandboxProviderFactory.get().create(**user)


@pytest.mark.parametrize("status", [403, 404, 429, 503])
async def test_a_refusal_is_not_a_sandbox_that_has_gone(app, kubernetes, cluster, tmp_path, status):
    class Refusing(Handler):
        def do_GET(self):
            self.reply(status, b"refused")

    with serve(Refusing) as url:
        app.load(kubernetes.profile(kubeconfig=kubeconfig_via(cluster, url, tmp_path / "config")))
        with pytest.raises(SandboxProvisionError, match=str(status)) as refusal:
            await SandboxProviderFactory.get().attach("some-pod", **as_user("ann"))

    assert not isinstance(refusal.value, SandboxGoneError)


async def test_an_api_server_that_hangs_or_drops_holds_no_call_and_loses_no_sandbox(
    app, kubernetes, cluster, tmp_path
):
    server = urlsplit(
        yaml.safe_load(cluster.worker_kubeconfig.read_text())["clusters"][0]["cluster"]["server"]
    )
    with Relay(lambda: socket.create_connection((server.hostname, server.port))) as relay:
        kubeconfig = kubeconfig_via(cluster, f"https://127.0.0.1:{relay.port}", tmp_path / "config")
        manager = app.start(kubernetes.profile({"timeout": 3}, kubeconfig=kubeconfig))
        await manager.upload("file", b"kept")
        later = asyncio.get_running_loop().call_later

        later(1, relay.cut)
        with pytest.raises(SandboxError) as dropped:
            await manager.execute(command="sleep 99")
        later(1, setattr, relay, "is_frozen", True)
        with pytest.raises(SandboxTimeoutError, match="could not be confirmed"):
            await manager.execute(command="sleep 99")
        with pytest.raises(SandboxProvisionError, match="did not answer") as silent:
            await manager.execute(command="true")
        relay.is_frozen = False

        assert not isinstance(dropped.value, SandboxGoneError) and not isinstance(
            silent.value, SandboxGoneError
        )
        assert await manager.download("file") == b"kept"
        await app.close()
