"""Our classes in the place of the host's: direct callers, subclasses, and what operators are told."""

import contextlib
import importlib
import json

import pytest
from agentkernel.core import config as host_config
from agentkernel.sandbox import SandboxPolicy, SandboxPrincipal, tools
from agentkernel.sandbox.errors import (
    SandboxCapabilityError,
    SandboxPermissionDeniedError,
)
from agentkernel.sandbox.factory import SandboxProviderFactory
from pydantic import ValidationError

from ak_sandbox import (
    BrokerWorkerCore,
    PackageInstaller,
    PermissionAuditContext,
    SandboxPermissionGuard,
    providers,
)
from lab.app import unchecked_request
from lab.backends import docker_cli
from lab.clouds.daytona import Daytona
from lab.clouds.e2b import E2B
from lab.clouds.ssm import INSTANCE, Ssm
from lab.servers import serve

SOMEONE = SandboxPrincipal(subject="someone")
ECHO = {"package_installers": {"python": ["echo", "python"], "node": ["echo", "node"]}}
MIRROR = {"package_registries": {"python": "https://mirror.example.com/simple/"}}
BOTH = {"package_install": {"ecosystems": ["python", "node"]}}
AGED = {"package_install": {"min_release_age": "7d"}}
CLASSES = {
    "local_subprocess": ("LocalSubprocessSandboxProvider", "LocalSubprocessSandbox"),
    "docker": ("DockerSandboxProvider", "DockerSandbox"),
    "kubernetes": ("KubernetesSandboxProvider", "KubernetesSandbox"),
    "e2b": ("E2BSandboxProvider", "E2BSandbox"),
    "daytona": ("DaytonaSandboxProvider", "DaytonaSandbox"),
    "ec2_ssm": ("EC2SSMSandboxProvider", "EC2SSMEnvironment"),
}
CALLS = {
    "command": lambda handle: handle.execute_command("true"),
    "python": lambda handle: handle.execute_code("1"),
    "bash": lambda handle: handle.execute_code("true", "bash"),
    "upload": lambda handle: handle.upload_file("a", b""),
    "download": lambda handle: handle.download_file("a"),
    "pip": lambda handle: handle.install_packages(["a==1"]),
    "npm": lambda handle: handle.install_packages(["a"], "node"),
}


def subclass(name, policy=None, **params):
    return {"type": f"lab.subclasses.{name}", "policy": policy or {}, "params": params}


@contextlib.asynccontextmanager
async def made(provider, **policy):
    handle = await provider.create(principal=SOMEONE, policy=SandboxPolicy(**policy))
    try:
        yield handle
    finally:
        await provider.destroy(handle.id)


@pytest.fixture
def provider(app, local):
    app.load(local.profile(**ECHO))
    return SandboxProviderFactory.get()


@pytest.fixture
def stand_in(monkeypatch, tmp_path):
    """Points the SDK of a provider type at its stand-in, if it has one."""
    with contextlib.ExitStack() as stack:

        def start(kind):
            if service_class := {"e2b": E2B, "daytona": Daytona, "ec2_ssm": Ssm}.get(kind):
                service = service_class(tmp_path / kind)
                service.url = stack.enter_context(serve(service.handler()))
                stack.callback(service.close)
                for variable, value in service.environment().items():
                    monkeypatch.setenv(variable, value)

        yield start


@pytest.mark.parametrize("is_attached", [False, True])
@pytest.mark.parametrize(
    ("policy", "call"),
    [
        ({"package_install": {"allow": {"python": ["b"]}}}, "pip"),
        ({"package_install": {"deny": {"python": ["a"]}}}, "pip"),
        ({"package_install": {"deny": {"python": ["a==1"]}}}, "pip"),
        ({"package_install": {"ecosystems": ["node"], "deny": {"node": ["a"]}}}, "npm"),
        ({"package_install": {}}, "npm"),
        ({"languages": []}, "python"),
        ({"languages": ["python"]}, "bash"),
    ],
)
async def test_a_handle_holds_a_direct_caller_to_its_policy(provider, policy, call, is_attached):
    async with made(provider, **({} if is_attached else policy)) as handle:
        if is_attached:
            handle = await provider.attach(handle.id, principal=SOMEONE, policy=SandboxPolicy(**policy))

        with pytest.raises(SandboxPermissionDeniedError, match="not permitted"):
            await CALLS[call](handle)
        assert (await CALLS["command"](handle)).exit_code == 0


@pytest.mark.parametrize("policy", [{}, {"package_install": {"allow": {"python": ["a"]}}}])
async def test_a_direct_caller_installs_what_its_policy_does_not_forbid(provider, policy):
    async with made(provider, **policy) as handle:
        assert (await CALLS["pip"](handle)).stdout == "python a==1\n"


@pytest.mark.parametrize(
    ("change", "call", "capability"),
    [
        ({"shell": False}, "command", "shell"),
        ({"files": False}, "upload", "files"),
        ({"files": False}, "download", "files"),
        ({"languages": []}, "python", "language:python"),
        ({"languages": ["python"]}, "bash", "language:bash"),
        ({"package_ecosystems": []}, "pip", "package_ecosystem:python"),
        ({"package_ecosystems": ["python"]}, "npm", "package_ecosystem:node"),
    ],
)
async def test_a_handle_checks_the_instances_capabilities(provider, change, call, capability):
    provider.capabilities = provider.capabilities.derive(**change)

    async with made(provider) as handle:
        with pytest.raises(SandboxCapabilityError) as error:
            await CALLS[call](handle)

    assert error.value.capability == capability


@pytest.mark.parametrize(
    ("name", "tool", "arguments", "capability"),
    [
        ("NoShell", "run_command", ["true"], "capability: shell"),
        ("NoFiles", "write_sandbox_file", ["a", ""], "capability: files"),
        ("NoFiles", "read_sandbox_file", ["a"], "capability: files"),
        ("NoBash", "run_code", ["true", "bash"], "cannot run bash code"),
    ],
)
async def test_a_subclass_lacks_what_it_does_not_declare(app, local, name, tool, arguments, capability):
    app.start(subclass(name, **local.block))

    reply = json.loads(await getattr(tools, tool)(*arguments))

    error = reply.get("error", "").partition("; ")[0]
    assert error.endswith(capability), reply
    assert json.loads(await tools.run_code("print(1)"))["stdout"] == "1\n"


def test_a_blocks_default_does_not_give_a_subclass_its_shell_back(app):
    app.load(subclass("NoShellDocker"))

    assert not SandboxProviderFactory.get().capabilities.shell


@pytest.mark.parametrize(
    ("name", "kind"),
    [("EmptyLocal", "local_subprocess"), ("EmptyDocker", "docker"), ("EmptyKubernetes", "kubernetes")],
)
@pytest.mark.parametrize("policy", [AGED, BOTH | {"network_egress": "deny"}], ids=["aged", "sealed"])
def test_an_empty_subclass_is_described_and_warned_of_as_its_parent(app, logs, caplog, name, kind, policy):
    def observe(path):
        caplog.clear()
        app.load({"type": path, "policy": policy, "params": ECHO | MIRROR})
        guidance = tools.get_sandbox_tools()[0].description.replace(path, "TYPE")
        return guidance, logs("ak.sandbox"), SandboxProviderFactory.get().capabilities

    parent = observe(f"ak_sandbox.providers.{CLASSES[kind][0]}")

    assert observe(f"lab.subclasses.{name}") == parent
    assert type(SandboxProviderFactory.get()).__name__ == name
    with pytest.raises(ValueError, match="did you mean 'max_output_bytes'"):
        app.load({"type": f"lab.subclasses.{name}", "params": {"max_output_byte": 1}})


async def test_an_empty_subclass_labels_its_containers(app, docker):
    manager = app.start(subclass("EmptyDocker", **docker.block), deployment="drop-in")
    await manager.execute(command="true")

    (session,) = manager.list_sessions()
    labels = json.loads(docker_cli("inspect", "--format={{json .Config.Labels}}", session.sandbox_id))

    assert (
        labels.items()
        >= {"agentkernel.io/profile": "default", "agentkernel.io/deployment": "drop-in"}.items()
    )


@pytest.mark.parametrize("kind", ["Local", "Docker", "Kubernetes", "E2B"])
def test_a_subclass_whose_constructor_takes_only_the_config_is_built(app, stand_in, kind):
    stand_in(kind.lower())
    app.load(subclass(f"ConfigOnly{kind}", **ECHO))

    built = SandboxProviderFactory.get()

    assert type(built).__name__ == f"ConfigOnly{kind}"
    assert sorted(built.capabilities.package_ecosystems) == ["node", "python"]


@pytest.mark.parametrize("kind", CLASSES)
def test_a_provider_is_an_instance_of_the_hosts_class(app, stand_in, kind):
    stand_in(kind)
    attached = {"environment": "attached", kind: {"attach_to": INSTANCE}} if kind == "ec2_ssm" else {}
    app.load({"type": kind, kind: {}} | attached)
    built, name = SandboxProviderFactory.get(), CLASSES[kind][0]

    assert isinstance(built, getattr(providers, name))
    assert isinstance(built, getattr(importlib.import_module(f"agentkernel.sandbox.providers.{kind}"), name))


@pytest.mark.parametrize("kind", CLASSES)
def test_a_handle_class_is_a_subclass_of_the_hosts_and_of_no_other(kind):
    ours = getattr(providers, CLASSES[kind][1])

    assert [
        other
        for other, (_, name) in CLASSES.items()
        if issubclass(ours, getattr(importlib.import_module(f"agentkernel.sandbox.providers.{other}"), name))
    ] == [kind]


async def test_a_live_handle_is_an_instance_of_the_hosts_class(provider):
    from agentkernel.sandbox.providers.local_subprocess import LocalSubprocessSandbox

    async with made(provider) as handle:
        assert isinstance(handle, LocalSubprocessSandbox)


@pytest.mark.parametrize(
    ("name", "kind", "params"),
    [
        ("HostDocker", "docker", ECHO),
        ("HostDocker", "docker", MIRROR),
        ("HostDockerWithHostBlock", "docker", ECHO),
        ("HostDockerWithOwnKey", "docker", ECHO | MIRROR),
        ("HostLocal", "local_subprocess", ECHO),
        ("HostKubernetes", "kubernetes", MIRROR),
        ("HostE2B", "e2b", ECHO),
        ("HostDaytona", "daytona", ECHO),
    ],
)
def test_a_subclass_of_the_hosts_provider_is_refused_our_keys(app, name, kind, params):
    with pytest.raises(ValidationError, match=rf"ak_sandbox\.providers\.{CLASSES[kind][0]}"):
        app.load(subclass(name, **params))


def test_such_a_subclass_may_declare_the_key_itself(app):
    assert app.load(subclass("HostDockerWithOwnKey", **ECHO)).profiles["default"].params == ECHO


async def test_such_a_subclass_works_without_our_keys(app, local):
    manager = app.start(subclass("HostLocal", **local.block))

    assert (await manager.execute(command="echo stock")).stdout == "stock\n"


@pytest.mark.parametrize("kind", ["docker", "kubernetes", "e2b", "daytona"])
def test_the_blocks_that_install_share_the_hosts_planned_base(app, kind):
    block = getattr(app.load({"type": kind, kind: ECHO}).profiles["default"], kind)

    assert isinstance(block, host_config._SandboxProviderPackageConfig)
    assert host_config._SandboxProviderPackageConfig(**ECHO).package_installers == block.package_installers


async def test_the_deprecation_warning_says_when_the_form_ends(app, logs):
    await app.start(subclass("DeprecatedProvider", {"package_install": {}})).install_packages(["a"])

    (warning,) = logs("ak.sandbox.broker")
    assert "next minor release" in warning


@pytest.mark.parametrize("operation", ["open_port", "Execute_Code", ""])
def test_the_guard_denies_an_operation_that_it_does_not_know(logs, operation):
    guard, context = SandboxPermissionGuard(), PermissionAuditContext("default", "agent", "conversation", "s")
    for known in ("execute_code", "execute_command", "upload_file", "download_file", "destroy"):
        guard.check_operation(known, {}, SandboxPolicy(), context)

    with pytest.raises(SandboxPermissionDeniedError):
        guard.check_operation(operation, {}, SandboxPolicy(), context)

    (record,) = logs("ak.sandbox.broker")
    assert record.startswith("Sandbox permission denied:")


async def test_the_worker_makes_no_sandbox_for_such_an_operation(app, local, workdir):
    app.load(local.profile())
    request = unchecked_request("execute_command", {"command": "true"})

    with pytest.raises(SandboxPermissionDeniedError):
        await BrokerWorkerCore().run(request.model_copy(update={"operation": "open_port"}))

    assert list(workdir.iterdir()) == []


async def test_a_subclass_that_builds_its_own_block_is_still_under_the_profiles_rule(app):
    rules = {"package_installers": {"node": ["true"]}, "package_rules": {"node": "lab.plugins.OnlyLab"}}
    policy = {"package_install": {"ecosystems": ["node"]}}
    manager = app.start(subclass("LocalWithOwnBlock", **rules) | {"policy": policy})
    request = unchecked_request("install_packages", {"packages": ["other"], "ecosystem": "node"}, **policy)

    with pytest.raises(ValueError, match="only lab packages"):
        await manager._broker.submit(request, None)
    assert (await manager.install_packages(["lab-a"], ecosystem="node")).stdout == "lab-a\n"


async def test_an_unused_profile_that_cannot_be_built_does_not_stop_the_others(
    app, local, tmp_path, monkeypatch
):
    (tmp_path / "exits_on_import.py").write_text("raise SystemExit('not configured')")
    monkeypatch.syspath_prepend(tmp_path)
    broken = {"exits": {"type": "exits_on_import.Provider"}, "lacks": subclass("DockerNeedingAKey")}

    manager = app.start(profiles={"default": local.profile(), **broken})

    assert (await manager.execute(command="echo ok")).stdout == "ok\n"


def test_a_rule_needs_only_a_validate_method():
    class Duck:
        def validate(self, packages):
            raise ValueError("quack")

    with pytest.raises(ValueError, match="quack"):
        PackageInstaller({"python": ["pip"]}, {"python": Duck()}).argv(["a"])
