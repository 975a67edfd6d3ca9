"""Installs into images as they are, with no network."""

import asyncio
import socket
from pathlib import Path

import pytest
from agentkernel.sandbox.errors import SandboxError
from test_installs import receipt

from lab import installers, packages
from lab.backends import docker_cli
from lab.relay import Relay
from lab.servers import unavailable

READ_ONLY = {"fs_allow_write": ["/workspace"]}
SCRIPT = {
    "lab_app.py": "def main(): print('ran')",
    "lab_app-1.0.dist-info/entry_points.txt": "[console_scripts]\nlab-app = lab_app:main\n",
}


@pytest.fixture
def start(gateway, docker):
    async def start(image, install=None, *, policy=None, uses_uv=False):
        commands = installers.ON_PATH | ({"python": ["/workspace/uv", "pip", "install"]} if uses_uv else {})
        policy = {"network_egress": "deny"} | (policy or {})
        block = {"image": f"ak-lab/{image}"} if image else {}
        manager = gateway(install, backend=docker, policy=policy, package_installers=commands, **block)
        if uses_uv:
            await manager.upload("uv", Path(installers.UV[0]).read_bytes())
            await manager.execute(command="chmod +x uv")
        return manager

    return start


@pytest.mark.parametrize(
    ("image", "policy", "uses_uv"),
    [
        pytest.param("managed", None, False, id="pep-668"),
        pytest.param("managed", READ_ONLY, False, id="pep-668-read-only"),
        pytest.param("managed", None, True, id="pep-668-uv"),
        pytest.param("unlocked", None, False, id="pep-668-overridden"),
        pytest.param("venv", None, False, id="venv"),
        pytest.param("venv", READ_ONLY, False, id="venv-read-only"),
        pytest.param("nonroot", None, False, id="non-root"),
        pytest.param("nonroot", None, True, id="non-root-uv"),
        pytest.param("preset", None, False, id="no-index"),
        pytest.param("preset", None, True, id="offline-uv"),
    ],
)
async def test_python_packages_install_import_and_run(start, upstream, image, policy, uses_uv):
    upstream.add_wheel("lab-app", "1.0", ["lab-words"], files=SCRIPT)
    upstream.add_wheel("lab-words", "1.0")
    upstream.add_wheel("lab-words", "2.0")
    manager = await start(image, policy=policy, uses_uv=uses_uv)

    first = await manager.install_packages(["lab-app"])
    second = await manager.install_packages(["lab-app", "lab-words<2"])

    assert (receipt(first), first.notice) == (["lab-app 1.0", "lab-words 2.0"], None)
    assert (receipt(second), second.notice) == (["lab-words 1.0"], None)
    # The image's own packages, such as setuptools, must still be found.
    code = await manager.execute(code="import lab_words, setuptools; print(lab_words.VERSION)")
    command = await manager.execute(command="lab-app && python -c 'import lab_words, setuptools'")
    assert (code.stdout, command.stdout, command.exit_code) == ("1.0\n", "ran\n", 0), (code, command)


@pytest.mark.parametrize("policy", [None, READ_ONLY], ids=["writable", "read-only"])
async def test_npm_packages_go_into_the_workspace_whatever_the_image_sets(start, upstream, policy):
    members = {"cli.js": "#!/usr/bin/env node\nconsole.log('ran')"}
    upstream.add_npm(
        "@lab/app", "1.0.0", dependencies={"@other/lib": "1"}, bin={"lab-app": "cli.js"}, members=members
    )
    upstream.add_npm("@other/lib", "1.0.0")
    manager = await start("preset", policy=policy)

    result = await manager.install_packages(["@lab/app"], ecosystem="node")

    assert (receipt(result), result.notice) == (["@lab/app 1.0.0", "@other/lib 1.0.0"], None)
    used = await manager.execute(
        command="""lab-app; node -p '[require("shipped"), require.resolve("@lab/app")] + ""'"""
    )
    assert used.stdout == "ran\n7,/workspace/node_modules/@lab/app/index.js\n", used


@pytest.mark.parametrize(
    ("scope", "shim"),
    [("@lab.two-x", []), ("@lab_two", []), ("@lab", ["sh", "-c", 'exec "$@"', "sh"])],
    ids=["plain", "underscore", "behind-a-shell"],
)
async def test_a_scopes_registry_in_the_image_is_overridden(
    gateway, upstream, scope, shim, tmp_path, monkeypatch
):
    upstream.add_npm("lab-app", "1.0.0", dependencies={f"{scope}/lib": "1"})
    upstream.add_npm(f"{scope}/lib", "1.0.0")
    manager = gateway(**installers.block(node=[*shim, *installers.ON_PATH["node"]]))
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".npmrc").write_text(f"{scope}:registry = http://127.0.0.1:1/")

    assert len(receipt(await manager.install_packages(["lab-app"], ecosystem="node"))) == 2


async def test_a_setup_py_can_import_its_own_package(start, upstream):
    members = {
        "lab_own-1.0/lab_own.py": "VERSION = '1.0'",
        "lab_own-1.0/PKG-INFO": packages.python_metadata("lab-own", "1.0"),
        "lab_own-1.0/setup.py": "import lab_own, setuptools\n"
        "setuptools.setup(name='lab-own', version=lab_own.VERSION, py_modules=['lab_own'])",
    }
    digest = upstream.list_file("lab-own", "lab_own-1.0.tar.gz", packages.tarball(members))
    manager = await start(None, {"install_scripts": True})

    result = await manager.install_packages(["lab-own"])

    assert receipt(result) == ["lab-own 1.0"] and result.installed[0].hash == digest


async def test_the_workspace_cannot_shadow_the_installer(gateway, upstream):
    upstream.add_wheel("lab-app", "1.0")
    manager = gateway(
        {"install_scripts": True}, **installers.block(python=["python", "-m", "pip", "install"])
    )
    for name in ("pip.py", "json.py"):
        await manager.upload(name, b"raise SystemExit('shadowed')")

    assert receipt(await manager.install_packages(["lab-app"])) == ["lab-app 1.0"]


async def test_permitted_scripts_run_at_any_depth(gateway, upstream, any_node_installer):
    for name, needs in [("lab-app", {"lab-deep": "1"}), ("lab-deep", {})]:
        scripts = {"postinstall": f"touch ../../ran-{name}"}
        upstream.add_npm(name, "1.0.0", dependencies=needs, scripts=scripts, hasInstallScript=True)
    manager = gateway({"install_scripts": True}, **any_node_installer)

    result = await manager.install_packages(["lab-app"], ecosystem="node")

    assert (len(receipt(result)), result.notice) == (2, None)
    assert (await manager.execute(command="echo ran-*")).stdout == "ran-lab-app ran-lab-deep\n"


async def test_a_runner_that_loses_its_connection_as_it_starts_is_tried_again(app, gateway, upstream, docker):
    address = docker_cli("context", "inspect", "--format", "{{.Endpoints.docker.Host}}")
    if not address.startswith("unix://"):
        unavailable("this test relays to an engine's unix socket")

    def connect():
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address.removeprefix("unix://"))
        return connection

    async def install(name, cuts):
        await asyncio.sleep(0.3)  # The last runner expires.
        relay.upgrades_to_cut = cuts
        return await manager.install_packages([name], ecosystem="node")

    for name in ("lab-a", "lab-b"):
        upstream.add_npm(name, "1.0.0")
    with Relay(connect) as relay, pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOCKER_HOST", f"tcp://127.0.0.1:{relay.port}")
        patch.setenv("DOCKER_TLS_VERIFY", "")
        manager = gateway(backend=docker, package_installers=installers.ON_PATH, runner_idle_timeout=0.2)
        try:
            await manager.execute(command="true")

            assert (receipt(await install("lab-a", cuts=1)), relay.upgrades_to_cut) == (["lab-a 1.0.0"], 0)
            with pytest.raises(SandboxError) as error:
                await install("lab-b", cuts=100)
            assert "Python" not in str(error.value)
            assert receipt(await install("lab-b", cuts=0)) == ["lab-b 1.0.0"]
        finally:
            relay.upgrades_to_cut = 0
            await app.close()
