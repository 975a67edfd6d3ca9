"""The keys hardened, user, env, pids_limit and workspace_mb, and what `check` says of them."""

import json
import subprocess

import pytest
from agentkernel.sandbox.errors import SandboxConfigError, SandboxProvisionError, SandboxTimeoutError
from pydantic import ValidationError

from lab.backends import Backend, running, started
from lab.installers import ON_PATH
from lab.servers import serve, wait_until
from lab.upstream import Upstream
from test_cli import run_cli

DENY = {"network_egress": "deny"}
NO_SHELL = {"image": "ak-lab/noshell", "shell": False}
INSIDE_VIEW = """
import json, os
status = dict(line.split(':\\t', 1) for line in open('/proc/self/status').read().splitlines() if ':\\t' in line)
megabytes = lambda found: found.f_blocks * found.f_frsize >> 20
for path in ('data/upload', 'data/new', '/tmp/new', os.path.expanduser('~/new')):
    open(path, 'a').close()
print(json.dumps({
    'ids': [os.getuid(), os.getgid(), os.stat('/proc/1').st_uid],
    'capabilities': sum(int(value, 16) for key, value in status.items() if key.startswith('Cap')),
    'no new privileges': status['NoNewPrivs'],
    'read-only root': bool(os.statvfs('/').f_flag & os.ST_RDONLY),
    'sizes': [megabytes(os.statvfs(path)) for path in ('/workspace', '/tmp')],
    'token': os.path.exists('/var/run/secrets/kubernetes.io'),
}))
"""


@pytest.fixture
def upstream():
    upstream = Upstream()
    with serve(upstream.handler()) as upstream.url:
        yield upstream


@pytest.fixture
def restricted(cluster):
    """Has the namespace enforce the `restricted` Pod Security level."""
    label = "pod-security.kubernetes.io/enforce"

    def admits_root():
        try:
            cluster.kubectl("run", "probe", "--image=ak-lab/busybox", "--dry-run=server")
        except subprocess.CalledProcessError:
            return False
        return True

    cluster.kubectl("label", "namespace", cluster.namespace, f"{label}=restricted")
    wait_until(lambda: not admits_root())
    yield
    cluster.kubectl("label", "namespace", cluster.namespace, f"{label}-")
    wait_until(admits_root)


@pytest.mark.parametrize("block", [{}, NO_SHELL], ids=["shell", "no-shell"])
async def test_a_hardened_sandbox_has_no_privileges_and_its_timeouts_kill(app, containers, block):
    manager = app.start(containers.profile({"timeout": 3}, hardened=True, workspace_mb=32, **block))
    await manager.upload("data/upload", b"import time; time.sleep(999)")
    detach = "import subprocess; subprocess.run(['python', 'data/upload'], start_new_session=True)"

    view = await manager.execute(code=INSIDE_VIEW)
    with pytest.raises(SandboxTimeoutError, match="it was killed"):
        await manager.execute(code=detach)

    assert view.exit_code == 0, view
    assert json.loads(view.stdout) == {
        "ids": [1000, 1000, 1000],
        "capabilities": 0,
        "no new privileges": "1",
        "read-only root": True,
        "sizes": [32, 4096],
        "token": False,
    }
    assert await running(manager, "python data/upload") == 0


async def test_the_restricted_level_admits_only_a_hardened_pod(app, kubernetes, restricted):
    with pytest.raises(SandboxProvisionError, match="violates PodSecurity"):
        await started(app.start(kubernetes.profile()))

    pod = kubernetes.inspect(await started(app.start(kubernetes.profile(hardened=True))))

    assert pod["spec"]["automountServiceAccountToken"] is False
    assert [volume["emptyDir"]["medium"] for volume in pod["spec"]["volumes"]] == ["Memory"] * 3


async def test_pip_and_npm_install_through_the_gateway_when_hardened(app, resident, upstream, tmp_path):
    script = {
        "lab_app.py": "import lab_words\ndef main(): print(lab_words.VERSION)",
        "lab_app-1.0.dist-info/entry_points.txt": "[console_scripts]\nlab-app = lab_app:main\n",
    }
    upstream.add_wheel("lab-app", "1.0", ["lab-words"], files=script)
    upstream.add_wheel("lab-words", "2.0")
    upstream.add_npm("lab-pad", "1.2.0")
    policy = DENY | {"memory_mb": 512, "package_install": {"ecosystems": ["python", "node"]}}
    block = {
        "package_installers": ON_PATH,
        "package_registries": upstream.registries,
        "package_cache_dir": str(tmp_path / "cache"),
    } | ({"network_policy": True} if resident.type == "kubernetes" else {})
    manager = app.start(resident.profile(policy, hardened=True, **block))

    for ecosystem, spec in [("python", "lab-app"), ("node", "lab-pad")]:
        result = await manager.install_packages([spec], ecosystem=ecosystem)
        assert result.exit_code == 0 and spec in [line.name for line in result.installed], result

    result = await manager.execute(command="""lab-app; node -p 'require("lab-pad")'""")
    assert result.stdout == "2.0\n1.2.0\n", result


@pytest.mark.parametrize("hardened", [False, True])
async def test_the_user_and_the_variables_reach_every_call(app, containers, hardened):
    block = {"user": "4321:99", "env": {"GREETING": "a b=$c\n€"}, "hardened": hardened}
    manager = app.start(containers.profile(**block))
    await manager.upload("folder/file", b"")

    result = await manager.execute(command='touch new ~/new; stat -c %u:%g new folder/file; echo "$GREETING"')

    assert (result.stdout, result.stderr) == ("4321:99\n4321:99\na b=$c\n€\n", "")


@pytest.mark.parametrize(
    ("block", "uid"), [({"image": "ak-lab/nonroot"}, 1234), ({"user": "nobody"}, 65534), ({"user": 77}, 77)]
)
async def test_a_hardened_container_keeps_a_user_that_is_not_root(app, docker, block, uid):
    manager = app.start(docker.profile(hardened=True, **block))

    result = await manager.execute(command="touch new /tmp/new && id -u")

    assert result.stdout == f"{uid}\n"


async def test_a_container_has_limits_by_default(app, docker):
    read_only = {"fs_allow_write": ["/workspace"]}

    async def limits(policy):
        manager = app.start(docker.profile(policy, workspace_mb=4096))
        sizes = await manager.execute(command="df -m --output=size /workspace /tmp /dev/shm")
        host = docker.inspect(manager.list_sessions()[0].sandbox_id)["HostConfig"]
        return host["PidsLimit"], host["MemorySwap"] >> 20, [int(size) for size in sizes.stdout.split()[1:]]

    assert await limits(read_only) == (4096, 0, [4096, 4096, 64])
    pids, memory_and_swap, sizes = await limits(read_only | {"memory_mb": 512})
    assert (pids, memory_and_swap) == (4096, 512) and 256 < sum(sizes) < 512


def test_the_keys_load_from_variables(app, monkeypatch):
    keys = {"hardened": True, "user": "1000", "env": {"TZ": "UTC"}, "pids_limit": 99, "workspace_mb": 8}
    for key, value in keys.items():
        text = value if isinstance(value, str) else json.dumps(value)
        monkeypatch.setenv(f"AK_SANDBOX__PROFILES__DEFAULT__DOCKER__{key.upper()}", text)

    block = app.load(Backend("docker").profile()).profiles["default"].docker

    assert {key: getattr(block, key) for key in keys} == keys


@pytest.mark.parametrize(
    ("provider", "block", "cause"),
    [
        ("docker", {"hardened": True, "user": "root"}, "not root"),
        ("docker", {"hardened": True, "user": "0:1000"}, "not root"),
        ("docker", {"user": "a b"}, "user"),
        ("docker", {"env": {"A=B": "c"}}, "env"),
        ("docker", {"pids_limit": 0}, "pids_limit"),
        ("docker", {"workspace_mb": -1}, "workspace_mb"),
        ("kubernetes", {"pids_limit": 99}, "pids_limit"),
        ("kubernetes", {"hardened": True, "user": 0}, "not root"),
        ("kubernetes", {"hardened": True, "automount_service_account_token": True}, "token"),
        ("local_subprocess", {"hardened": True}, "hardened"),
        ("local_subprocess", {"env": {"TZ": "UTC"}}, "env"),
        ("e2b", {"user": "1000"}, "user"),
        ("daytona", {"workspace_mb": 8}, "workspace_mb"),
    ],
)
def test_a_key_that_cannot_be_honoured_fails_at_load(app, provider, block, cause):
    with pytest.raises(ValidationError) as error:
        app.load(Backend(provider).profile(**block))

    assert cause in error.value.errors()[0]["msg"] + str(error.value.errors()[0]["loc"])


@pytest.mark.parametrize(
    "block",
    [
        {"security_context": {"runAsUser": 0}},
        {"container_security_context": {"runAsUser": 0}},
        {"container_security_context": {"allowPrivilegeEscalation": True}},
        {"container_security_context": {"capabilities": {"drop": ["ALL"], "add": ["CHOWN"]}}},
        {"container_security_context": {"seccompProfile": {"type": "Unconfined"}}},
        {"user": "nobody"},
    ],
)
async def test_no_pod_is_made_from_a_block_that_undoes_hardened(app, kubernetes, block):
    with pytest.raises(SandboxConfigError, match=r"hardened|user"):
        await started(app.start(kubernetes.profile(hardened=True, **block)))


@pytest.mark.parametrize("provider", ["docker", "kubernetes"])
def test_check_says_what_is_open_and_what_depends_on_a_target(app, provider):
    backend = Backend(provider, {"network_policy": True} if provider == "kubernetes" else {})
    policy, attached = DENY | {"memory_mb": 512}, {"environment": "attached"}
    profiles = {
        "default": backend.profile(policy),
        "hardened": backend.profile(policy, hardened=True, user="77", workspace_mb=32),
        "read-only": backend.profile(policy | {"fs_allow_write": ["/workspace"]}, env={"TZ": "UTC"}),
        "strict": backend.profile(policy, attach_to="target") | attached,
        "lenient": backend.profile(policy | {"strict": False}, attach_to="target") | attached,
    }
    app.load(profiles=profiles)

    code, report = run_cli(app, "check")

    plain, hardened, read_only, strict, lenient = (
        {row: "\n".join(report["profiles"][name][row]) for row in ("enforced", "advice", "open")}
        for name in profiles
    )
    assert code == 0 and "root" in plain["open"] and "hardened: true" in plain["open"]
    assert all(word in hardened["enforced"] for word in ("hardened", "user: 77", "32 MB"))
    assert "root" not in hardened["open"] and "network_egress" in plain["enforced"]
    assert "/workspace" in read_only["open"] and "TZ" in read_only["enforced"]
    for target, outcome in [(strict, "an error"), (lenient, "a warning")]:
        assert "network_egress" not in target["enforced"] and "memory" not in target["enforced"]
        assert "network_egress" in target["advice"] and outcome in target["advice"]
