"""install_project on package.json and its lock file, and allow_scripts, with real npm."""

import json

import pytest
from test_installs import blocked, receipt

from lab import packages
from lab.projects import SEALED, output, put, refusal

ROOT = {"name": "app", "dependencies": {"lab-a": ">= 1.0.0 < 3"}, "devDependencies": {"lab-test": "^1"}}


@pytest.fixture
def lock(upstream):
    """Publishes two releases of each package, and gives a lock file of ROOT with the older."""
    for name in ("lab-a", "lab-b", "lab-test"):
        for version in ("1.0.0", "1.1.0"):
            upstream.add_npm(name, version, dependencies={"lab-b": "^1"} if name == "lab-a" else {})
    entries = {
        f"node_modules/{name}": upstream.lock_entry(name, "1.0.0", "https://mirror.example.com")
        | {"dev": name == "lab-test"}
        for name in ("lab-a", "lab-b", "lab-test")
    }
    return {"lockfileVersion": 3, "packages": {"": ROOT, **entries}}


async def test_a_locked_project_in_a_folder_keeps_its_versions_and_its_files(
    gateway, lock, any_node_installer
):
    manager = gateway({"allow": {"node": ["lab-a", "lab-test"]}}, **any_node_installer)
    files = {
        "web app/package.json": b"\xef\xbb\xbf" + json.dumps(ROOT).encode(),
        "web app/package-lock.json": json.dumps(lock).encode(),
    }
    await put(manager, files)

    plain, with_dev = [await manager.install_project("web app", groups=groups) for groups in (["main"], None)]

    assert (receipt(plain), receipt(with_dev)) == (["lab-a 1.0.0", "lab-b 1.0.0"], ["lab-test 1.0.0"])
    assert "left out: dev;" in plain.notice and with_dev.notice is None
    assert await output(manager, "ls 'web app/node_modules'") == "lab-a\nlab-b\nlab-test"
    assert {path: await manager.download(path) for path in files} == files


async def test_workspaces_are_linked_and_their_dependencies_installed(gateway, lock, docker):
    manager = gateway(backend=docker, policy=SEALED, hardened=True)
    files = {
        "mono/package.json": {
            "workspaces": ["packages/*"],
            "scripts": {"prepare": "false", "prepublish": "false"},
        },
        "mono/bun.lock": "",
        "mono/packages/web/package.json": {
            "name": "web",
            "dependencies": {"core": "^2", "old": "npm:lab-b@1.0.0"},
        },
        "mono/packages/core/package.json": {
            "name": "core",
            "version": "2.0.0",
            "dependencies": {"lab-a": "*"},
        },
        "mono/packages/core/index.js": "module.exports = require('lab-a')",
    }
    await put(manager, files)

    result = await manager.install_project("mono/packages/web/package.json")

    assert receipt(result) == ["lab-a 1.1.0", "lab-b 1.0.0", "lab-b 1.1.0"]
    assert await output(manager, """cd mono/packages/web && node -p 'require("core")' && ls ../..""") == (
        "1.1.0\nbun.lock\nnode_modules\npackage.json\npackages"
    )
    for said in (
        "mono/package.json was used and mono/bun.lock was not",
        "is a workspace of",
        "own prepare script was skipped",
        "own prepublish script was skipped",
    ):
        assert said in result.notice


async def test_a_lock_file_is_no_way_round_the_rules_or_the_hashes(gateway, upstream, lock):
    manager = gateway({"deny": {"node": ["lab-b@1.0.0"]}})
    await put(manager, {"package.json": ROOT, "package-lock.json": lock})
    assert "lab-b: 1.0.0 hidden by package_install.deny" in blocked(await manager.install_project())

    other = {"integrity": upstream.lock_entry("lab-a", "1.1.0")["integrity"]}
    lock["packages"]["node_modules/lab-b"] = (
        upstream.lock_entry("lab-b", "1.1.0", "https://mirror.example.com") | other
    )
    await put(manager, {"package-lock.json": lock})
    assert "the hash that package-lock.json gives" in blocked(await manager.install_project())


async def test_a_bad_manifest_is_refused_with_its_place_and_installs_nothing(gateway, upstream):
    manager = gateway({"deny": {"node": ["lab-bad"]}}, package_rules={"node": "lab.plugins.OnlyLab"})
    outside = "a URL, a repository or an archive"

    for field, name, selector, cause in [
        ("dependencies", "lab-x", "git+https://user:s3cret@mirror.example.com/x.git", outside),
        ("devDependencies", "lab-x", "someone/x", outside),
        ("optionalDependencies", "lab-x", "https://mirror.example.com/x.tgz", outside),
        ("overrides", "lab-x", "github:someone/x", outside),
        ("dependencies", "lab-x", "file:x.tgz", "a path must be a folder"),
        ("dependencies", "lab-x", "file:../..", "a path must be a folder"),
        ("dependencies", "lab-x", "workspace:*", "pnpm's or Yarn's"),
        ("dependencies", "lab-x", 1, "a version range is expected"),
        ("dependencies", "lab-x", "not a range", "not a version, a range or a tag"),
        ("dependencies", "lab-x", "npm:lab-bad@1", "not permitted by package_install.deny"),
        ("peerDependencies", "other", "1", "only lab packages are approved"),
    ]:
        error = await refusal(manager, {"a/package.json": {field: {name: selector}}}, "a")
        assert "a/package.json line 3" in error and cause in error and "s3cret" not in error, selector
    for entry, cause in [
        ({"resolved": "git+ssh://git@mirror.example.com/x.git"}, f"line 4: {outside}"),
        ({"resolved": "git+file:///x", "dev": True}, f"line 4: {outside}"),
        ({"resolved": "git+file:///x", "inBundle": True}, f"line 4: {outside}"),
        ({"resolved": "git+file:///x", "version": "file:x"}, f"line 4: {outside}"),
        ({"resolved": "file:x.tgz"}, f"line 4: {outside}"),
        ({"link": True, "resolved": "../../x"}, "line 3: it names a folder outside"),
    ]:
        files = {"b/package.json": {}, "b/package-lock.json": {"packages": {"node_modules/x": entry}}}
        assert f"b/package-lock.json {cause}" in await refusal(manager, files, "b")
    assert "c/package.json line 2: it is not a JSON" in await refusal(
        manager, {"c/package.json": '{"a": 1,\n}'}, "c"
    )
    assert "no extra or group 'test' (it has: dev)" in await refusal(manager, {}, "b", groups=["test"])
    await put(manager, {"w/p/.a/package.json": {"dependencies": {"lab-bad": "1"}}})
    for patterns, cause in [
        (["p/@(.a|b)"], "w/package.json: the workspace pattern"),
        (["{p/.*,q/b}"], "w/p/.a/package.json line 3 is not permitted"),
        (["p/.*", "!p/.a", "p/.a"], "w/p/.a/package.json line 3 is not permitted"),
    ]:
        assert cause in await refusal(manager, {"w/package.json": {"workspaces": patterns}}, "w")
    assert upstream.requests == []


MARK = {"scripts": {"postinstall": "echo ran > mark"}}
SCRIPTS = {"allow_scripts": {"node": ["lab-native"]}}
MARKS = "find . -name mark | sort"


async def test_only_the_listed_packages_scripts_run(gateway, upstream, any_node_installer):
    upstream.add_npm("lab-inner", "1.0.0", **MARK)
    upstream.add_npm("lab-native", "1.0.0", dependencies={"lab-inner": "1"}, **MARK)
    manager = gateway(SCRIPTS, **any_node_installer)
    await put(manager, {"web/package.json": {"dependencies": {"lab-native": "1"}}})

    results = [
        await manager.install_packages(["lab-native"], ecosystem="node"),
        await manager.install_project("web"),
    ]

    assert (await output(manager, MARKS)).split() == [
        "./node_modules/lab-native/mark",
        "./web/node_modules/lab-native/mark",
    ]
    for result in results:
        assert (
            receipt(result) == ["lab-inner 1.0.0", "lab-native 1.0.0"] and "lab-native" not in result.notice
        )
        assert "lab-inner: its install script was skipped" in result.notice


async def test_a_package_cannot_borrow_a_listed_name(gateway, upstream):
    posing = json.dumps({"name": "lab-native", "version": "1.0.0", **MARK})
    upstream.add_npm("lab-native", "1.0.0")
    upstream.add_npm("lab-poser", "1.0.0", members={"package.json": posing}, **MARK)
    upstream.add_npm("lab-alias", "1.0.0", dependencies={"lab-native": "npm:lab-poser@1"})
    inside = packages.bundled("lab-native", "1.0.0") | {"node_modules/lab-native/package.json": posing}
    upstream.add_npm(
        "lab-bundle",
        "1.0.0",
        members=inside,
        dependencies={"lab-native": "1"},
        bundleDependencies=["lab-native"],
    )
    manager = gateway(SCRIPTS)

    result = await manager.install_packages(
        ["lab-native", "lab-poser", "lab-alias", "lab-bundle"], ecosystem="node"
    )

    assert "lab-poser 1.0.0" in receipt(result) and await output(manager, MARKS) == ""


async def test_a_script_that_fails_is_tried_again_by_the_next_install(gateway, upstream):
    upstream.add_npm("lab-native", "1.0.0", scripts={"install": "cp ../../ready mark"})
    manager = gateway(SCRIPTS)

    failed = await manager.install_packages(["lab-native"], ecosystem="node")
    await put(manager, {"ready": ""})
    again = await manager.install_packages(["lab-native"], ecosystem="node")

    assert "lab-native was removed again" in blocked(failed) and "cp: cannot stat" in failed.stderr
    assert (receipt(again), await output(manager, MARKS)) == (
        ["lab-native 1.0.0"],
        "./node_modules/lab-native/mark",
    )


async def test_what_is_left_out_or_linked_needs_no_permission_and_runs_no_script(
    gateway, lock, any_node_installer
):
    manager = gateway({"allow": {"node": ["lab-b"]}}, **any_node_installer)
    root = {
        "workspaces": ["{p/a,q/b}"],
        "dependencies": {"core": "^1", "lab-b": "1"},
        "devDependencies": {"lab-a": "1"},
    }
    core = {"name": "core", "version": "2.0.0", "scripts": {"prepare": "echo ran > mark"}}
    await put(manager, {"package.json": root, "p/a/package.json": core})

    result = await manager.install_project()

    assert (receipt(result), await output(manager, MARKS)) == (["lab-b 1.1.0"], "")
    left_out, of_gateway = result.notice.split("; registry gateway: ")
    assert left_out.startswith("the default groups were left out (lab-a@1 at package.json")
    assert "own prepare script was skipped" in of_gateway and "lab-a" not in of_gateway


@pytest.mark.parametrize("is_locked", [True, False])
async def test_a_failure_is_not_put_down_to_young_releases_that_had_no_part_in_it(
    gateway, upstream, lock, is_locked
):
    upstream.add_npm("lab-b", "1.2.0", age=1)
    manager = gateway({"min_release_age": "7d", "install_scripts": True})
    await put(manager, {"package.json": ROOT | {"scripts": {"postinstall": "false"}}})
    await put(manager, {"package-lock.json": lock} if is_locked else {})

    notice = blocked(await manager.install_project()) or ""

    guess = "1.2.0 hidden by min_release_age (7d), which matters only if the error is about this package"
    assert "min_release_age" not in notice if is_locked else guess in notice
