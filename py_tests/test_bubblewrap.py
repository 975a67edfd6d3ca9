"""What a bubblewrap sandbox can and cannot see and do, under a worker that is root and under one that is not."""

import json
import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest
from agentkernel.sandbox import ExecutionManager, SandboxPolicy, SandboxPrincipal
from agentkernel.sandbox.errors import (
    SandboxConfigError,
    SandboxError,
    SandboxPolicyError,
    SandboxProvisionError,
)
from pydantic import ValidationError

from ak_sandbox import _native
from ak_sandbox.deployment import profiles
from ak_sandbox.providers import BubblewrapSandboxProvider
from lab import installers
from lab.app import sandbox_block, write_config
from lab.backends import started
from lab.projects import SEALED, output
from lab.servers import unavailable
from test_exhaustion import starve

LOOK = """
import ctypes, errno, json, os, pkgutil, site, socket
status = dict(line.split(":\\t") for line in open("/proc/self/status").read().splitlines())
libc = ctypes.CDLL(None, use_errno=True)

def fails(action, *arguments):
    try:
        action(*arguments)
    except OSError:
        return True

def is_refused(call, *arguments, error=errno.EPERM):
    return getattr(libc, call)(*arguments) == -1 and ctypes.get_errno() == error

print(json.dumps({
    "variables": sorted(set(os.environ) - {"AK_EXEC_ID", "PWD"}),
    "descriptors": len(os.listdir("/proc/self/fd")),
    "processes": sorted(open(f"/proc/{pid}/comm").read().strip() for pid in os.listdir("/proc") if pid.isdigit()),
    "packages": sorted({module.name for module in pkgutil.iter_modules(site.getsitepackages())}),
    "visible": [path for path in PRIVATE if os.path.exists(path)],
    "writable": [path for path in ("/", "/usr/bin", "/etc", "/dev", "/opt/ak-sandbox", site.getsitepackages()[0], "/proc/sys/kernel/core_pattern") if os.access(path, os.W_OK)],
    "privileges": [status[key] for key in ("CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb") if int(status[key], 16)],
    "is_root": 0 in (os.getuid(), os.getgid(), *os.getgroups()),
    "filter": (status["Seccomp"], status["NoNewPrivs"]),
    "refused": [is_refused("unshare", 0x10000000), is_refused("ptrace", 0, 0, 0, 0), is_refused("socket", 40, 1, 0)],
    "lacks_clone3": is_refused("syscall", 435, 0, 0, error=errno.ENOSYS),
    "reaches": [not fails(socket.socket(family).connect, address) for family, address in LISTENERS],
    "sees_init": not fails(open, "/proc/1/environ"),
}))
"""
WORKER = """
import asyncio, os, socket, sys
from agentkernel.core.base import Session
from agentkernel.sandbox import ExecutionManager

async def main():
    abstract, tcp = socket.socket(socket.AF_UNIX), socket.create_server(("127.0.0.1", 0))
    abstract.bind(f"\\0ak-lab-{os.getpid()}")
    abstract.listen()
    tcp.set_inheritable(True)
    manager = ExecutionManager.get()
    async with Session("neighbour"):
        await manager.execute(command="touch /tmp/neighbour ~/neighbour neighbour; sleep 999 &")
        async with Session("user"):
            private = [os.getcwd(), sys.prefix, "/etc/shadow", "/usr/src", "/run", "/var/lib", "/var/log", "/tmp/neighbour", "/home/sandbox/neighbour", "neighbour"]
            listeners = [(1, abstract.getsockname()), (2, tcp.getsockname())]
            result = await manager.execute(code=f"PRIVATE, LISTENERS = {private}, {listeners}\\n" + sys.argv[1])
            print(result.stdout, result.stderr)
            await manager.execute(command="mkdir -p a/b; touch a/b/c; chmod 0 a/b a .")
            await manager.destroy_session("default:default")
        await manager.destroy_session("default:default")

asyncio.run(main())
"""


def as_ordinary_user(home):
    """A command prefix that runs as nobody, with this Python in reach though it may be in root's home."""
    shutil.chown(home, 65534, 65534)
    shown = []
    for folder in {Path(sys.base_prefix), Path(sys.prefix)}:
        closed = [above for above in folder.parents if not above.stat().st_mode & 0o001]
        shown = ["--tmpfs", closed[-1], *shown] if closed else shown
        shown += ["--dir", folder.parent, "--ro-bind", folder, folder]
    drop = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    return ["bwrap", "--dev-bind", "/", "/", *shown, "--cap-add", "ALL", "--", *drop]


async def test_it_reads_the_machines_library_cache_and_release(app, bubblewrap):
    command = "cksum /etc/ld.so.cache /etc/os-release 2>/dev/null"

    result = await app.start(bubblewrap.profile()).execute(command=command)

    assert "os-release" in result.stdout
    assert result.stdout == subprocess.run(command, shell=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize("worker", ["this user", "an ordinary user"])
def test_it_sees_nothing_of_the_application_and_has_no_privileges(bubblewrap, worker):
    if worker != "this user" and os.geteuid() != 0:
        pytest.skip("this user is an ordinary one")
    with tempfile.TemporaryDirectory() as home:
        write_config(Path(home), sandbox_block({"type": "bubblewrap", "policy": SEALED}))
        prefix = [] if worker == "this user" else as_ordinary_user(home)
        variables = {"PATH": os.environ["PATH"], "HOME": home, "API_KEY": "secret"}

        run = subprocess.run(
            [*prefix, sys.executable, "-c", WORKER, LOOK],
            cwd=home,
            env=variables,
            capture_output=True,
            text=True,
            umask=0o077,
        )

        assert run.returncode == 0 and run.stdout.startswith("{"), run.stdout + run.stderr
        assert list(Path(home, ".local/state/ak-sandbox/sandboxes").iterdir()) == []
    assert json.loads(run.stdout) == {
        "variables": [
            "HOME",
            "LANG",
            "PATH",
            "PIP_BREAK_SYSTEM_PACKAGES",
            "PIP_RETRIES",
            "UV_HTTP_RETRIES",
            "npm_config_fetch_retries",
            "pnpm_config_fetch_retries",
        ],
        "descriptors": 4,
        "processes": ["ak-init", "ak-runner", "ak-runner", "python"],
        "packages": ["pip"],
        "visible": [],
        "writable": [],
        "privileges": [],
        "is_root": False,
        "filter": ["2", "1"],
        "refused": [True] * 3,
        "lacks_clone3": True,
        "reaches": [False] * 2,
        "sees_init": False,
    }


@pytest.mark.skipif(sys.version_info[:2] != (3, 12), reason="the lab's conda Python is 3.12")
def test_a_python_built_for_an_old_c_library_runs_commands(bubblewrap, tmp_path):
    write_config(tmp_path, sandbox_block({"type": "bubblewrap", "bubblewrap": {"workdir": str(tmp_path)}}))
    code = "import os, signal; print(os.getsid(0) == os.getpid(), signal.getsignal(15).name, len(os.listdir('/dev/fd')))"
    worker = f"""
import asyncio, site
site.addsitedir({sysconfig.get_path("purelib")!r})
from agentkernel.core.base import Session
from agentkernel.sandbox import ExecutionManager

async def main():
    async with Session("user"):
        result = await ExecutionManager.get().execute(code={code!r})
        print(result.stdout, result.exit_code, (await ExecutionManager.get().execute(command="exit 3")).exit_code)

asyncio.run(main())
"""
    python = installers.folder("conda") / "package/bin/python"

    run = subprocess.run([python, "-c", worker], cwd=tmp_path, env={}, capture_output=True, text=True)

    assert run.stdout == "True SIG_DFL 4\n 0 3\n", run.stderr


async def test_ordinary_programs_work(app, bubblewrap):
    manager = app.start(bubblewrap.profile(SEALED, env={"TZ": "Asia/Tokyo"}))
    code = """
import getpass, multiprocessing, os, socket, sqlite3, ssl, tempfile, threading, time
server = socket.create_server(("localhost", 0))
socket.create_connection(("localhost", server.getsockname()[1]))
threading.Thread(target=tempfile.mkdtemp).start()
print(getpass.getuser(), multiprocessing.Pool(2).map(abs, [-1]), len(os.openpty()), socket.if_nameindex()[0][1])
"""

    assert (await manager.execute(code=code)).stdout == "sandbox [1] 2 lo\n"
    assert (
        await output(manager, "echo $TZ | awk '{print $1}' > /dev/stdout; pip --version | cut -c1-3")
        == "Asia/Tokyo\npip"
    )


async def test_on_request_it_has_the_machines_network_until_the_policy_is_tightened(app, bubblewrap, sleeper):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect = f"import socket; print(socket.socket().connect_ex({server.getsockname()}) == 0, open('file').read())"
        manager = app.start(bubblewrap.profile(network="host"))
        await manager.execute(command=f"printf kept > file; {sleeper} &")
        assert (await manager.execute(code=connect)).stdout == "True kept\n"

        app.load(bubblewrap.profile(SEALED))
        result = await ExecutionManager.get().execute(code=connect)

    assert (
        result.stdout == "False kept\n" and "tightened" in result.notice and "network_egress" in result.notice
    )
    assert subprocess.run(["pgrep", "-fx", sleeper]).returncode == 1


async def test_a_link_that_is_left_in_tmp_does_not_lead_a_mount_point_astray(app, bubblewrap):
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as top,
        tempfile.TemporaryDirectory(dir="/var/tmp") as outside,
    ):
        (shown := Path(top, "shown")).mkdir()
        await app.start(bubblewrap.profile()).execute(command=f"ln -s /oldroot{outside} {top}")

        app.load(bubblewrap.profile(read_only_paths=[str(shown)], pids_limit=100))
        result = await ExecutionManager.get().execute(command=f"ls {top}")

        assert (result.stdout, os.listdir(outside)) == ("shown\n", [])


async def test_the_applications_folder_is_hidden_among_listed_ones_until_those_are_taken_away(
    app, bubblewrap, tmp_path, monkeypatch
):
    release, link = tmp_path / "release", tmp_path / "current"
    (release / "application/data").mkdir(parents=True)
    link.symlink_to(release)
    for path in ("shared", "application/secret", "application/data/listed"):
        (release / path).write_text("text")
    monkeypatch.syspath_prepend(release / "application")
    manager = app.start(bubblewrap.profile(read_only_paths=[str(link), str(link / "application/data")]))

    listed = await output(manager, f"cd {link}; touch new 2>/dev/null; find . -type f | sort")
    app.load(bubblewrap.profile())
    after = await ExecutionManager.get().execute(command=f"ls {link}")

    assert listed.split() == ["./application/data/listed", "./shared"]
    assert after.exit_code != 0 and "read_only_paths" in after.notice


async def test_a_restart_for_one_limit_keeps_the_others_and_an_earlier_handle_stays_out(app, bubblewrap):
    app.load(bubblewrap.profile())
    first, principal = profiles.provider("default"), SandboxPrincipal(subject="test")
    second = type(first)(first._block.model_copy(update={"pids_limit": 99}))
    handle = await first.create(principal=principal, policy=SandboxPolicy(network_egress="deny"))

    other = await second.attach(handle.id, principal=principal, policy=SandboxPolicy())

    result = await other.execute_command(
        "readlink /proc/self/ns/net; grep -c 'processes *99 ' /proc/self/limits"
    )
    assert result.stdout.split()[0] != os.readlink("/proc/self/ns/net") and result.stdout.endswith("\n1\n")
    with pytest.raises(SandboxError, match="try again"):
        await handle.execute_command("true")
    await first.destroy(handle.id)


async def test_its_first_process_outlasts_whatever_is_done_inside(app, bubblewrap):
    manager = app.start(bubblewrap.profile({"timeout": 5}))
    await manager.upload("file", b"kept")

    with pytest.raises(SandboxError, match="runner"):
        await manager.execute(
            command="for signal in INT TERM STOP KILL; do kill -$signal 1; done; kill -KILL -1; sleep 99"
        )

    assert await output(manager, "cat file /proc/1/comm") == "keptak-init"


async def test_background_processes_that_use_up_the_pids_are_killed(app, bubblewrap):
    await starve(app.start(bubblewrap.profile(pids_limit=40)), 60, True, "pids_limit")


async def test_memory_and_cpu_are_limited_where_the_machine_can(app, bubblewrap):
    if not bubblewrap_capabilities()["policy_resources"]:
        unavailable("this user has no control group to make others in")
    manager = app.start(bubblewrap.profile({"memory_mb": 160, "cpu": 0.25}))
    sandbox_id = await started(manager)

    hog = await manager.execute(code="hog = [b'x' * 10**7 for _ in range(30)]")
    full = await manager.execute(command="head -c 400000000 /dev/zero > /dev/shm/big")

    assert (hog.exit_code, "memory_mb" in hog.notice) == (137, True) and "No space left" in full.stderr
    groups = list(Path("/sys/fs/cgroup").rglob(sandbox_id))
    quotas = [
        file
        for group in groups
        for name in ("cpu.max", "cpu.cfs_quota_us")
        if (file := group / name).exists()
    ]
    assert {file.read_text().split()[0] for file in quotas} == {"25000"}
    await app.close()
    assert not any(group.exists() for group in groups)


def bubblewrap_capabilities():
    return _native.capabilities("bubblewrap", BubblewrapSandboxProvider.config_model())


async def test_limits_that_the_machine_cannot_enforce_fail_closed(app, bubblewrap, monkeypatch):
    declared = bubblewrap_capabilities() | {"policy_resources": False}
    monkeypatch.setattr(_native, "capabilities", lambda *_: declared)

    with pytest.raises(SandboxPolicyError, match="resources"):
        await app.start(bubblewrap.profile({"memory_mb": 160})).execute(command="true")

    assert bubblewrap.sandboxes() == set()


@pytest.mark.parametrize(
    ("said", "mend"),
    [
        (None, "apt install bubblewrap"),
        ("bwrap: setting up uid map: Permission denied", "bwrap-userns-restrict"),
        ("bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted", "bwrap-userns-restrict"),
        ("bwrap: Creating new namespace failed: Operation not permitted", "container|AppArmor"),
        ("bwrap: Unknown option --disable-userns", "older than 0.8"),
    ],
)
async def test_where_it_cannot_start_the_error_names_the_mend_and_nothing_runs(
    app, bubblewrap, tmp_path, monkeypatch, said, mend
):
    if said:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\necho '{said}' >&2; exit 1")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    with pytest.raises(SandboxProvisionError, match=mend):
        await app.start(bubblewrap.profile()).execute(command=f"echo > {tmp_path}/ran")

    assert bubblewrap.sandboxes() == set() and not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "key", [{"hardened": False}, {"workspace_mb": 8}, {"user": "0"}, {"resident_runner": False}], ids=str
)
def test_a_key_that_it_cannot_honour_is_refused(app, key):
    with pytest.raises(ValidationError, match=next(iter(key))):
        app.load({"type": "bubblewrap", "bubblewrap": key})


@pytest.mark.parametrize("path", ["/etc", "/etc/hosts", "/opt/", "/home", "/tmp", "/dev", "/proc"])
def test_a_listed_path_that_covers_one_of_its_own_is_refused(app, bubblewrap, path):
    app.load(bubblewrap.profile(read_only_paths=[path]))

    with pytest.raises(SandboxConfigError, match=f"would cover the sandbox's own {path}"):
        profiles.provider("default")


async def test_the_hosts_short_form(app, bubblewrap):
    manager = app.start(type="bubblewrap", bubblewrap=bubblewrap.block)

    assert {await started(manager)} == bubblewrap.sandboxes()
