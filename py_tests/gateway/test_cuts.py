"""An install is all or nothing. A sandbox in which nothing was cut is the oracle."""

import asyncio
import json
import os
import random
import subprocess
import sys
import time

import pytest
from agentkernel.sandbox.errors import SandboxGoneError, SandboxTimeoutError
from test_installs import receipt
from test_records import another_worker, packages, records
from test_store import add_big

from lab.backends import started
from lab.projects import output, put
from lab.servers import wait_until

# How many installs each case cuts.
CUTS = int(os.environ.get("AK_CUTS", "6"))
# Every file that an install could touch or leave behind. Bytecode and npm's logs come and go by themselves.
FILES = """
import glob, hashlib, json, os, re, site, sysconfig
found = {}
shared = [sysconfig.get_path('data') + '/share', sysconfig.get_path('scripts'), sysconfig.get_path('purelib')]
for root in {'/tmp', '/workspace', site.USER_BASE, os.path.expanduser('~/.ak-sandbox'), *shared}:
    for folder, folders, files in os.walk(root):
        folders[:] = [name for name in folders if not re.match('__pycache__|npm-logs|node-compile-cache|pip$|\\.ak-(?!sandbox)', name)]
        found.update({f'{folder}/{name}': 'folder' for name in folders if re.search('lab|install-|undo|staging', name)})
        for path in (f'{folder}/{name}' for name in files if not name.startswith('.ak-')):
            if os.path.islink(path):
                found[path] = os.readlink(path)
            elif root not in shared or 'lab' in path[len(root):] or '~' in path:
                lines = [line for line in open(path, 'rb') if b'__pycache__' not in line]
                found[path] = [os.stat(path).st_mode, hashlib.sha256(b''.join(lines)).hexdigest()]
print(json.dumps(found))
"""
WORKER = """
import asyncio, sys
from agentkernel.core.config import AKConfig
from agentkernel.sandbox import SandboxPrincipal
from agentkernel.sandbox.factory import SandboxProviderFactory
from ak_sandbox.host import stock

async def main():
    policy = stock.policy_of(AKConfig.get().sandbox.profiles["default"])
    access = {"principal": SandboxPrincipal(subject="other"), "policy": policy}
    handle = await SandboxProviderFactory.get("default").attach(sys.argv[1], **access)
    await handle.install_packages(sys.argv[3:], ecosystem=sys.argv[2])

asyncio.run(main())
"""
OLD = {"python": ["lab-big==1.0"], "node": ["lab-big@1.0.0"]}
NEW = {"python": ["lab-big==2.0", "lab-new"], "node": ["lab-big@2.0.0", "lab-new"]}


@pytest.fixture(autouse=True)
def _packages(upstream):
    for name, version, needs in [
        ("lab-big", "1.0", []),
        ("lab-big", "2.0", ["lab-base"]),
        ("lab-base", "1.0", []),
        ("lab-new", "1.0", []),
    ]:
        add_big(upstream, name, version, needs)
        members = {f"part{number % 20}/v{version}-{number}.js": name for number in range(300)}
        upstream.add_npm(
            name,
            f"{version}.0",
            members=members,
            dependencies=dict.fromkeys(needs, "*"),
            bin={name: "index.js"},
        )


@pytest.fixture
def state(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def start(gateway, state):
    def start(backend, install=None, policy=None, **block):
        policy = {"network_egress": "deny", "strict": False} | (policy or {})
        return gateway(install, backend=backend, policy=policy, sandbox={"state_dir": str(state)}, **block)

    return start


def then(script):
    """Installers that run `script` once they have installed lab-new."""
    line = '{} install "$@" && case "$*" in *lab-new*) touch /workspace/installed; {};; esac'
    return {
        "package_installers": {
            ecosystem: ["sh", "-c", line.format(tool, script), tool]
            for ecosystem, tool in [("python", "pip"), ("node", "npm")]
        }
    }


async def files(manager):
    result = await manager.execute(code=FILES)
    assert result.exit_code == 0, result
    return {
        path: facts for path, facts in json.loads(result.stdout).items() if path != "/workspace/installed"
    }


def recorded(state):
    return sorted(f"{name} {package['version']}" for name, package in packages(state).items())


@pytest.mark.parametrize(
    ("each_provider", "ecosystem"),
    [
        ("bubblewrap", "python"),
        ("bubblewrap", "node"),
        ("docker", "python"),
        pytest.param("kubernetes", "python", marks=pytest.mark.thorough),
    ],
    indirect=["each_provider"],
)
@pytest.mark.parametrize("is_remembered", [False, True])
async def test_after_a_cut_at_any_moment_all_is_as_it_was_or_as_asked(
    start, each_provider, ecosystem, state, store, is_remembered
):
    manager, moments = start(each_provider), random.Random(ecosystem)
    # An upgrade is never remembered, and nor is npm's second install.
    old = OLD[ecosystem] if not is_remembered else ["lab-new"] * (ecosystem == "python")

    async def snapshot():
        return await files(manager), recorded(state)

    async def set_back():
        await manager.destroy_session(manager.list_sessions()[0].sandbox_session_id)
        await install_old()

    async def install_old():
        await (manager.install_packages(old, ecosystem=ecosystem) if old else started(manager))

    await install_old()
    if is_remembered:
        await manager.install_packages(NEW[ecosystem], ecosystem=ecosystem)
        await store.remembered(1 + len(old))
        await set_back()
    before, began = await snapshot(), time.monotonic()
    await manager.install_packages(NEW[ecosystem], ecosystem=ecosystem)
    seconds, asked = time.monotonic() - began, await snapshot()
    assert (
        len(asked[0]) > len(before[0]) + 45 and len(asked[1]) == 3 and bool(store.recalled) >= is_remembered
    )
    await set_back()

    for _ in range(CUTS):
        install = asyncio.ensure_future(manager.install_packages(NEW[ecosystem], ecosystem=ecosystem))
        # Installers write late in their runs.
        await asyncio.sleep(seconds * moments.triangular(0, 1, 0.85))
        install.cancel()
        await asyncio.wait([install])
        now = await snapshot()
        if now == asked:
            await set_back()
        else:
            assert now == before

    assert (await manager.install_packages(NEW[ecosystem], ecosystem=ecosystem)).exit_code == 0
    assert await snapshot() == asked


@pytest.mark.parametrize(
    ("each_provider", "ecosystem", "block"),
    [
        ("bubblewrap", "node", {}),
        ("docker", "python", {}),
        ("docker", "python", {"hardened": True, "image": "ak-lab/venv"}),
        ("kubernetes", "python", {}),
    ],
    indirect=["each_provider"],
)
async def test_an_installer_that_fails_at_its_end_has_changed_nothing(
    start, each_provider, ecosystem, block, state
):
    manager = start(each_provider, **then("exit 3"), **block)
    await manager.install_packages(OLD[ecosystem], ecosystem=ecosystem)
    before = await files(manager), recorded(state)

    result = await manager.install_packages(NEW[ecosystem], ecosystem=ecosystem)

    assert (result.exit_code, result.installed) == (3, [])
    assert result.notice == "the install was undone, so the packages are as they were before it"
    assert (await files(manager), recorded(state)) == before


async def test_a_timeout_leaves_no_temporary_file(start, bubblewrap):
    installer = ["sh", "-c", "echo download > $(mktemp); sleep 99"]
    manager = start(bubblewrap, {"timeout": 3}, package_installers={"python": installer, "node": installer})
    before = await files(manager)

    with pytest.raises(SandboxTimeoutError):
        await manager.install_packages(["lab-new"])

    assert await files(manager) == before


@pytest.mark.parametrize(
    ("each_provider", "ecosystem"), [("bubblewrap", "node"), ("docker", "python")], indirect=["each_provider"]
)
async def test_the_next_call_undoes_the_install_of_a_worker_that_was_killed(
    start, each_provider, ecosystem, state
):
    manager = start(each_provider, **then("sleep 99"))
    await manager.install_packages(OLD[ecosystem], ecosystem=ecosystem)
    before, sandbox = (await files(manager), recorded(state)), await started(manager)
    with subprocess.Popen([sys.executable, "-c", WORKER, sandbox, ecosystem, *NEW[ecosystem]]) as worker:
        try:
            await asyncio.to_thread(wait_until, lambda: each_provider.has_file(sandbox, "installed"))
        finally:
            worker.kill()

    # The sandbox takes a moment to find that the worker has gone.
    for _ in range(300):
        if notice := (await manager.execute(command="sleep 0.1")).notice:
            break

    assert "an earlier install that did not finish was undone" in notice
    assert (await files(manager), recorded(state)) == before and "before_install" not in records(state)[0]


async def test_a_sandbox_that_ends_as_the_installs_runner_starts_is_gone(start, kubernetes):
    # From the mark on, something else comes in the place of a runner's greeting, as from the engine of a dying container.
    dies = "[ ! -e /workspace/mark ] || { echo 'OCI runtime exec failed'; kill 1; exit; }"
    python = f'case "$*" in *ak-interpreter*) {dies};; esac; exec python3 "$@"'
    manager = start(kubernetes, language_runtimes={"python": ["sh", "-ec", python, "python", "-c"]})
    await output(manager, "touch mark")

    with pytest.raises(SandboxGoneError):
        await manager.install_packages(["lab-new"])


async def test_installs_of_two_workers_take_turns(start, docker):
    line = 'mkdir /workspace/turn && pip install "$@" && sleep 1 && rmdir /workspace/turn'
    manager = start(docker, package_installers={"python": ["sh", "-c", line, "pip"], "node": ["npm"]})
    await started(manager)

    results = await asyncio.gather(
        *(one.install_packages(["lab-new"]) for one in (manager, another_worker()))
    )

    assert [result.exit_code for result in results] == [0, 0]
    assert sorted(map(receipt, results)) == [[], ["lab-new 1.0"]]


async def test_a_project_whose_install_fails_keeps_the_environment_that_it_had(start, bubblewrap, upstream):
    add_big(
        upstream,
        "lab-broken",
        "1.0",
        **{"lab_broken-1.0.dist-info/entry_points.txt": "[console_scripts]\nx = y\n"},
    )
    manager = start(bubblewrap)
    await put(manager, {"requirements.txt": "lab-big==1.0"})
    await manager.install_project()
    await put(manager, {"requirements.txt": "lab-big==2.0\nlab-broken"})
    before = await files(manager)

    result = await manager.install_project()

    assert result.exit_code != 0 and "was undone" in result.notice and await files(manager) == before
    assert await output(manager, "lab-big") == "1.0"


@pytest.mark.parametrize("is_remembered", [False, True])
async def test_a_file_of_another_package_that_was_written_over_is_put_back(
    start, docker, upstream, store, app, is_remembered
):
    scripts = "[console_scripts]\nlab-big = lab_new:main\n"
    add_big(upstream, "lab-new", "2.0", **{"lab_new-2.0.dist-info/entry_points.txt": scripts})
    manager = start(docker, **({} if is_remembered else then("exit 3")))
    await manager.install_packages(["lab-big==1.0"])
    if is_remembered:
        await manager.install_packages(["lab-new"])
        await store.remembered(2)
        app.new_user()
        await manager.install_packages(["lab-big==1.0"])
        # The last file to be moved finds a folder in its place.
        await output(
            manager,
            "mkdir -p $(python -c 'import sysconfig; print(sysconfig.get_path(\"scripts\"))')/lab-new-tool/x",
        )
    before = await files(manager)

    result = await manager.install_packages(["lab-new"])

    assert result.exit_code != 0 and await files(manager) == before
    assert result.notice == "the install was undone, so the packages are as they were before it"


async def test_the_next_call_is_told_that_a_cancelled_install_was_undone(start, bubblewrap):
    manager = start(bubblewrap, **then("sleep 99"))
    sandbox = await started(manager)
    install = asyncio.ensure_future(manager.install_packages(["lab-new"]))
    await asyncio.to_thread(wait_until, lambda: bubblewrap.has_file(sandbox, "installed"))
    install.cancel()
    await asyncio.wait([install])

    assert "an install that was cancelled was undone" in (await manager.execute(command="true")).notice
