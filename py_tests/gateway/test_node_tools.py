"""install_project with pnpm and Yarn, on lock files that those have made, and the addresses that lock files keep."""

import json
import tarfile

import pytest
from test_installs import blocked, receipt

from lab import installers, managers
from lab.projects import SEALED, output, put

TOOLS = managers.NODE[1:]
MARK = {"scripts": {"postinstall": "echo ran > mark"}}


@pytest.fixture(autouse=True)
def _published(upstream):
    for name in ("lab-a", "lab-b", "lab-test"):
        upstream.add_npm(name, "1.0.0", dependencies={"lab-b": "^1"} if name == "lab-a" else {})


def manifest(tool, **fields):
    return managers.node_manifest(tool, {"dependencies": {"lab-a": "^1"}} | fields)


@pytest.mark.parametrize("tool", TOOLS)
async def test_a_lock_gives_its_versions_and_is_no_way_round_the_rules(gateway, upstream, checkout, tool):
    files = checkout(tool).lock(manifest(tool, devDependencies={"lab-test": "1"}))
    upstream.add_npm("lab-b", "1.1.0")
    manager = gateway({"allow": {"node": ["lab-a", "lab-test"]}})
    await put(manager, files)

    first, again = [await manager.install_project() for _ in range(2)]

    assert (receipt(first), first.notice) == (["lab-a 1.0.0", "lab-b 1.0.0", "lab-test 1.0.0"], None)
    assert (receipt(again), again.notice) == ([], None)
    manager = gateway({"deny": {"node": ["lab-b@1.0.0"]}})
    await put(manager, files)
    denied = await manager.install_project()
    assert denied.exit_code != 0 and "lab-b" not in [line.name for line in denied.installed]
    assert "lab-b: 1.0.0 hidden by package_install.deny" in denied.notice


@pytest.mark.parametrize("tool", TOOLS)
async def test_a_lock_that_is_out_of_date_keeps_its_versions_and_its_text(gateway, upstream, checkout, tool):
    locked = checkout(tool).lock(manifest(tool))
    (lock,) = set(locked) & set(managers.LOCK_FILES)
    upstream.add_npm("lab-b", "1.1.0")
    manager = gateway()
    await put(manager, locked | manifest(tool, devDependencies={"lab-test": "1"}))

    result = await manager.install_project()

    assert await manager.download(lock) == locked[lock]
    if tool == "yarn-later":
        assert result.exit_code == 1 and "The lockfile would have been modified" in result.stdout
    else:
        assert receipt(result) == ["lab-a 1.0.0", "lab-b 1.0.0", "lab-test 1.0.0"]
        assert f"{lock} is out of date" in result.notice


@pytest.mark.parametrize("tool", TOOLS)
async def test_only_the_listed_packages_scripts_run(gateway, upstream, checkout, tool):
    posing = json.dumps({"name": "lab-listed", "version": "1.0.0", **MARK})
    upstream.add_npm("lab-poser", "1.0.0", members={"package.json": posing}, **MARK)
    for name in ("lab-native", "lab-other"):
        upstream.add_npm(name, "1.0.0", **MARK)
    needs = {"lab-native": "1", "lab-other": "1", "lab-listed": "npm:lab-poser@1"}
    approved = {"dependenciesMeta": {"lab-other": {"built": True}}}
    files = managers.node_manifest(tool, {"dependencies": needs} | approved)
    files |= {"pnpm-workspace.yaml": "allowBuilds: {lab-other: true}"} if tool == "pnpm" else {}
    checkout(tool)
    manager = gateway({"allow_scripts": {"node": ["lab-native", "lab-listed"]}})
    await put(manager, files)

    result = await manager.install_project()

    assert "lab-other: its install script was skipped" in result.notice, result
    assert [path.split("/")[-2] for path in (await output(manager, "find . -name mark")).split()] == [
        "lab-native"
    ]


async def test_pnpms_workspaces_catalogs_and_overrides_hold(gateway, upstream, checkout):
    upstream.add_npm("kernel", "9.0.0")
    upstream.add_npm("lab-b", "2.0.0")
    files = {
        "pnpm-workspace.yaml": "packages: ['packages/*']\ncatalog: {lab-a: ^1}\noverrides: {lab-b: 2.0.0}\n",
        "packages/web/package.json": {
            "name": "web",
            "dependencies": {"kernel": "workspace:*", "lab-a": "catalog:"},
        },
        "packages/kernel/package.json": {"name": "kernel", "version": "1.0.0"},
        "packages/kernel/index.js": "module.exports = 'own'",
    }
    checkout("pnpm")
    manager = gateway()
    await put(manager, files)

    result = await manager.install_project("packages/web")

    assert receipt(result) == ["lab-a 1.0.0", "lab-b 2.0.0"]
    assert await output(manager, """cd packages/web && node -p 'require("kernel")'""") == "own"


async def test_yarn_takes_an_unmet_peer_and_its_resolutions(gateway, upstream, checkout):
    upstream.add_npm("lab-b", "2.0.0")
    upstream.add_npm("lab-peer", "1.0.0", peerDependencies={"lab-test": "^9"})
    needs = {"lab-a": "1", "lab-peer": "1", "lab-test": "1"}
    files = checkout("yarn").lock(manifest("yarn", dependencies=needs, resolutions={"lab-b": "2.0.0"}))
    manager = gateway()
    await put(manager, files)

    assert receipt(await manager.install_project()) == [
        "lab-a 1.0.0",
        "lab-b 2.0.0",
        "lab-peer 1.0.0",
        "lab-test 1.0.0",
    ]


async def test_yarns_plug_and_play_has_a_receipt_and_runs(gateway, checkout):
    files = checkout("yarn-later").lock(manifest("yarn-later") | {".yarnrc.yml": "nodeLinker: pnp\n"})
    manager = gateway()
    await put(manager, files)

    result = await manager.install_project()

    assert (receipt(result), result.notice) == (["lab-a 1.0.0", "lab-b 1.0.0"], None)
    assert await output(manager, """yarn node -p 'require("lab-a")'""") == "1.0.0"


async def test_the_version_that_a_project_asks_for_is_fetched(gateway, upstream, docker):
    (path,) = (installers.folder("pnpm-files") / "files").iterdir()
    with tarfile.open(path) as archive:
        own = json.load(archive.extractfile("package/package.json"))
    upstream.add_npm("pnpm", own["version"], content=path.read_bytes(), bin=own["bin"])
    upstream.add_npm("pnpm", "99.0.0")
    manager = gateway({"allow": {"node": ["lab-a"]}}, backend=docker, policy=SEALED, hardened=True)
    await put(
        manager,
        {
            "web/package.json": {
                "packageManager": f"pnpm@{own['version']}+sha512.00",
                "dependencies": {"lab-a": "1"},
            },
            # The project's own hook calls its tool by name.
            "web/.pnpmfile.cjs": "require('child_process').execSync('command -v pnpm')",
        },
    )

    result = await manager.install_project("web")

    assert (receipt(result), result.notice) == (["lab-a 1.0.0", "lab-b 1.0.0"], None)
    assert "pnpm-store" in await output(manager, "cd web && pnpm store path")
    assert (await output(manager, "pnpm --version; ls . web")).split() == [
        own["version"],
        ".:",
        "web",
        "web:",
        "node_modules",
        "package.json",
    ]


async def test_a_shrinkwrap_holds_under_an_npm_that_ignores_it(gateway, upstream, checkout):
    files = checkout("npm").lock(manifest("npm"))
    upstream.add_npm("lab-b", "1.1.0")
    manager = gateway(**installers.block(node=installers.argv("npm-newest")))
    await put(
        manager, {"package.json": files["package.json"], "npm-shrinkwrap.json": files["package-lock.json"]}
    )

    assert receipt(await manager.install_project()) == ["lab-a 1.0.0", "lab-b 1.0.0"]


@pytest.mark.parametrize("setting", ["@acme:registry", "registry"])
async def test_a_projects_own_registry_is_refused_by_name_unless_it_is_the_operators(
    gateway, upstream, setting
):
    upstream.add_npm("@acme/lib", "1.0.0")
    manager = gateway()
    files = {
        "package.json": {"dependencies": {"@acme/lib": "1"}},
        ".npmrc": f"{setting}=https://private.example.com/",
    }
    await put(manager, files)

    for result in (
        await manager.install_project(),
        await manager.install_packages(["@acme/lib"], ecosystem="node"),
    ):
        assert "private.example.com:443 was refused" in blocked(result)
    assert upstream.downloads() == []
    await put(manager, {".npmrc": f"{setting}={upstream.registries['node']}"})
    assert receipt(await manager.install_project()) == ["@acme/lib 1.0.0"]


async def test_named_packages_leave_true_addresses_in_the_lock_files_of_their_path(
    gateway, upstream, checkout, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    public = "https://npm.example.com/"
    locked = checkout("npm").lock(manifest("npm"))
    manager = gateway(
        package_registries={
            "node": {"url": upstream.registries["node"], "mirror_of": [public]},
            "python": upstream.registries["python"],
        }
    )
    await put(manager, {f"web/{path}": content for path, content in locked.items()})

    result = await manager.install_packages(["lab-test"], ecosystem="node", path="web")

    assert receipt(result) == ["lab-a 1.0.0", "lab-b 1.0.0", "lab-test 1.0.0"]
    entries = json.loads(await manager.download("web/package-lock.json"))["packages"]
    assert entries["node_modules/lab-test"]["resolved"] == f"{public}lab-test/-/lab-test-1.0.0.tgz"
    assert (
        entries["node_modules/lab-a"]
        == json.loads(locked["package-lock.json"])["packages"]["node_modules/lab-a"]
    )
    await output(manager, "test ! -e package.json")


@pytest.mark.parametrize("tool", TOOLS)
async def test_named_packages_are_added_by_the_projects_own_tool(gateway, upstream, checkout, tool):
    locked = checkout(tool).lock(manifest(tool))
    (lock,) = set(locked) & set(managers.LOCK_FILES)
    manager = gateway({"allow": {"node": ["lab-a", "lab-test"]}})
    await put(manager, {f"web/{path}": content for path, content in locked.items()})
    await manager.install_project("web")

    added = await manager.install_packages(["lab-test"], ecosystem="node", path="web")

    assert "lab-test 1.0.0" in receipt(added) and added.notice is None
    assert b"lab-test" in await manager.download(f"web/{lock}")
    await output(manager, "test ! -e web/package-lock.json")
    again = await manager.install_project("web")
    assert (again.exit_code, again.notice) == (0, None)


async def test_each_project_keeps_its_own_yarn_which_can_add_packages_as_a_command(
    gateway, upstream, bubblewrap
):
    for name, package in [("yarn", "yarn"), ("yarn-later", "@yarnpkg/cli-dist")]:
        folder = installers.folder(name) / "package/lib/node_modules" / package
        own = json.loads((folder / "package.json").read_text())
        files = {
            str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()
        }
        upstream.add_npm(package, own["version"], members=files, bin=own["bin"])
    registries = {"node": {"url": upstream.registries["node"], "mirror_of": ["https://npm.example.com/"]}}
    manager = gateway(
        {"commands": True, "ecosystems": ["node"]},
        backend=bubblewrap,
        policy=SEALED,
        package_registries=registries,
    )
    for tool in ("yarn-later", "yarn"):
        await put(manager, {f"{tool}/{path}": content for path, content in manifest(tool).items()})
        assert (await manager.install_project(tool)).exit_code == 0

    for tool, version in [("yarn", "1.22.22"), ("yarn-later", "4.9.2")]:
        assert await output(manager, f"cd {tool} && yarn --version") == version
        await output(manager, f"""cd {tool} && yarn add lab-test && yarn node -e 'require("lab-test")'""")


async def test_a_listed_addon_is_told_where_nodes_headers_are(gateway, upstream, tmp_path, monkeypatch):
    prefix = installers.folder("node") / "package"
    monkeypatch.setenv("PATH", f"{prefix}/bin", prepend=":")
    upstream.add_npm(
        "lab-native", "1.0.0", scripts={"install": "cp $npm_config_nodedir/include/node/node.h ."}
    )
    manager = gateway({"allow_scripts": {"node": ["lab-native"]}})

    assert receipt(await manager.install_packages(["lab-native"], ecosystem="node")) == ["lab-native 1.0.0"]
    await output(manager, "ls node_modules/lab-native/node.h")
