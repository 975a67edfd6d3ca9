"""build_from_source: archives are built in a throw-away sandbox, and the agent's gets only the wheel."""

import asyncio
import io
import json
import re
import tarfile

import pytest
from agentkernel.sandbox import tools
from agentkernel.sandbox.errors import SandboxTimeoutError
from test_installs import blocked, receipt

from lab import installers, packages
from lab.projects import SEALED, output, put
from lab.servers import wait_until

# Each build leaves another token in the module.
LOOK_AROUND = """
import socket, uuid
FACTS.update(token=uuid.uuid4().hex, env=sorted(os.environ), interfaces=[name for _, name in socket.if_nameindex()])
FACTS.update(workspace=os.listdir("/workspace"), has_token=os.path.exists("/var/run/secrets/kubernetes.io"))
"""


@pytest.fixture
def builder(gateway, docker):
    def start(install=None, *, backend=docker, **block):
        return gateway(
            {"build_from_source": True} | (install or {}), backend=backend, **{"policy": SEALED} | block
        )

    return start


async def facts(manager, module="lab_source"):
    return json.loads(
        await output(manager, f"python -c 'import json, {module}; print(json.dumps({module}.FACTS))'")
    )


async def test_a_build_sees_no_workspace_network_or_credentials(builder, upstream, resident):
    upstream.add_wheel("lab-words", "1.0")
    upstream.add_wheel("lab-tool", "1.0")
    upstream.add_wheel("lab-late", "1.0")
    code = f"import lab_tool, lab_late\n{LOOK_AROUND}"
    upstream.add_buildable(
        "lab-source", "1.0", code, tools=["lab-tool"], late_tools=["lab-late"], requires=["lab-words"]
    )
    keys = {"network_policy": True} if resident.type == "kubernetes" else {"hardened": True}
    manager = builder(
        {"allow": {"python": ["lab-source"]}}, backend=resident, policy={}, env={"API_KEY": "s3cret"}, **keys
    )
    await put(manager, {"private.txt": "the user's"})
    before = resident.sandboxes()

    reply = json.loads(await tools.install_packages(["lab-source"]))

    assert reply["installed"][0] == {"name": "lab-source", "version": "1.0", "built": True}, reply
    assert [line["name"] for line in reply["installed"]] == [
        "lab-source",
        "lab-words",
    ] and "notice" not in reply
    seen = await facts(manager)
    assert "private.txt" not in seen["workspace"] and "API_KEY" not in seen["env"] and not seen["has_token"]
    assert resident.type == "kubernetes" or seen["interfaces"] == ["lo"]
    # The store may have a sandbox of its own there for a moment.
    await asyncio.to_thread(wait_until, lambda: resident.sandboxes() == before)


async def test_podman_builds_with_no_network(gateway, podman, upstream):
    upstream.add_buildable("lab-source", "1.0", LOOK_AROUND)
    manager = gateway({"build_from_source": True}, backend=podman, policy=SEALED, hardened=True)

    assert receipt(await manager.install_packages(["lab-source"])) == ["lab-source 1.0"]

    assert (await facts(manager))["interfaces"] == ["lo"]


async def test_a_build_is_made_once_until_its_tools_change(app, builder, upstream):
    upstream.add_wheel("lab-tool", "1.0")
    upstream.add_buildable("lab-source", "1.0", LOOK_AROUND, tools=["lab-tool"])
    manager = builder()

    async def token():
        app.new_user()
        assert receipt(await manager.install_packages(["lab-source"])) == ["lab-source 1.0"]
        return (await facts(manager))["token"]

    (first,) = {*await asyncio.gather(token(), token()), await token()}
    upstream.add_wheel("lab-tool", "2.0")
    assert await token() != first

    await app.close()
    manager = builder({"deny": {"python": ["lab-tool"]}})
    notice = blocked(await manager.install_packages(["lab-source"]))
    assert (
        "lab-source: 1.0 hidden since its build failed" in notice
        and "lab-tool: blocked by package_install.deny" in notice
    )


async def test_a_build_cannot_touch_another_packages_cache(app, builder, upstream, cache):
    upstream.add_buildable("lab-source", "1.0", LOOK_AROUND)
    upstream.add_buildable("lab-curious", "1.0", f"FACTS['sees_cache'] = os.path.exists({str(cache)!r})")
    upstream.add_buildable(
        "lab-poser",
        "1.0",
        f"STEM, METADATA = 'lab_source-1.0', {packages.python_metadata('lab-source', '1.0')!r}",
    )
    manager = builder()
    await manager.install_packages(["lab-source", "lab-curious"])
    first, curious = await facts(manager), await facts(manager, "lab_curious")

    assert "which is another package or version" in blocked(await manager.install_packages(["lab-poser"]))

    app.new_user()
    await manager.install_packages(["lab-source"])
    assert (await facts(manager), curious) == (first, {"sees_cache": False})


async def test_a_failed_build_gives_its_cause_and_an_older_wheel_is_used(builder, upstream):
    compile_it = "import subprocess; print('the last words'); subprocess.run(['gcc', 'x.c'])"
    for name, version in [("lab-source", "1.0"), ("lab-source", "2.0"), ("lab-mixed", "2.0")]:
        upstream.add_buildable(name, version, compile_it)
    upstream.add_wheel("lab-mixed", "1.0")
    manager = builder()

    failed, older = [await manager.install_packages([name]) for name in ("lab-source", "lab-mixed")]

    assert "lab-source: 2.0 hidden since its build failed (the image has no compiler" in blocked(failed)
    assert "the last words" in failed.stderr and not any(
        "lab_source-1.0" in path for path in upstream.downloads()
    )
    assert receipt(older) == ["lab-mixed 1.0"] and "so 1.0 was installed" in older.notice


async def test_only_listed_names_are_built_and_a_tool_may_need_building_too(builder, upstream):
    upstream.add_buildable("lab-source", "1.0", "import lab_tool", tools=["lab-tool"])
    upstream.add_buildable("lab-tool", "1.0")
    upstream.add_buildable("lab-loop", "1.0", tools=["lab-loop"])
    digest = upstream.add_buildable("other", "1.0")
    manager = builder({"build_from_source": ["lab-*"]})
    await put(manager, {"requirements.txt": f"other==1.0 --hash={digest}"})

    assert receipt(await manager.install_packages(["lab-source"])) == ["lab-source 1.0"]
    assert "needed for its own build" in blocked(await manager.install_packages(["lab-loop"]))
    assert "ask the operator for build_from_source" in blocked(await manager.install_project())


async def test_a_build_is_bounded_in_size_and_time_and_leaves_nothing(app, builder, upstream, docker):
    upstream.add_buildable("lab-large", "1.0", "open('large', 'wb').write(bytes(40 << 20))")
    upstream.add_buildable("lab-slow", "1.0", "import time; time.sleep(600)")
    manager = builder(workspace_mb=32)
    assert "needs more room" in blocked(await manager.install_packages(["lab-large"]))

    await app.close()
    manager = builder({"timeout": 15})
    await output(manager, "true")
    before = docker.sandboxes()
    with pytest.raises(SandboxTimeoutError, match="lab-slow: its build from source had not finished"):
        await manager.install_packages(["lab-slow"])
    assert docker.sandboxes() == before


@pytest.mark.parametrize(
    ("provider", "install", "block", "problem"),
    [
        ("local_subprocess", {"build_from_source": True}, {}, "use bubblewrap, docker or kubernetes"),
        ("kubernetes", {"build_from_source": "docopt"}, {}, "set kubernetes.network_policy"),
        ("docker", {"build_from_source": True}, {"package_registries": {}}, "set package_registries.python"),
        ("docker", {"build_from_source": {"node": ["x"]}}, {}, "use allow_scripts"),
        ("docker", {"build_from_source": ["not a name"]}, {}, "is not a python package"),
        ("docker", {"allow_scripts": {"python": ["x"]}}, {}, "use build_from_source"),
        (
            "docker",
            {"allow_scripts": {"node": ["x"]}},
            {"package_installers": installers.ON_PATH | {"node": ["pnpm", "add"]}},
            "to be npm",
        ),
    ],
)
def test_a_key_that_cannot_be_honoured_fails_at_load(app, provider, install, block, problem):
    keys = {
        "package_installers": installers.ON_PATH,
        "package_registries": dict.fromkeys(installers.ON_PATH, "https://mirror.example.com/"),
    }
    policy = {"package_install": {"ecosystems": ["python", "node"]} | install}

    with pytest.raises(Exception, match=problem):
        app.load({"type": provider, "policy": policy, provider: keys | block})


@pytest.mark.parametrize("mode", [0o666, 0o555], ids=oct)
async def test_an_archives_folders_get_the_modes_that_pip_gives(builder, upstream, bubblewrap, mode):
    members = packages.project_with_backend("lab-source", "1.0", "open('written', 'w')", (), (), ())
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        folder = tarfile.TarInfo("lab_source-1.0")
        folder.type, folder.mode = tarfile.DIRTYPE, mode
        tar.addfile(folder)
        for path, text in members.items():
            file = tarfile.TarInfo(f"{folder.name}/{path}")
            file.size = len(text.encode())
            tar.addfile(file, io.BytesIO(text.encode()))
    upstream.list_file("lab-source", "lab_source-1.0.tar.gz", archive.getvalue())

    assert receipt(await builder(backend=bubblewrap).install_packages(["lab-source"])) == ["lab-source 1.0"]


async def test_users_who_wait_for_a_build_that_fails_all_get_its_cause(app, builder, upstream, bubblewrap):
    fail = "import time, uuid; time.sleep(8); raise SystemExit(f'token-{uuid.uuid4().hex}')"
    upstream.add_buildable("lab-source", "1.0", fail)
    manager = builder(backend=bubblewrap)

    async def token():
        app.new_user()
        result = await manager.install_packages(["lab-source"])
        return re.findall(r"token-\w{32}", result.stderr)[0]

    together = set(await asyncio.gather(token(), token(), token()))

    assert len(together) == 1 and await token() not in together
