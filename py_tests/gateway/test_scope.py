"""What an install may have: whatever no rule forbids, and nothing that one does.

Where names are limited, lab-* may be asked for, and dep-* is served only as a true dependency.
"""

import json

import pytest
from test_installs import blocked, receipt

from lab import installers, packages
from lab.upstream import days_ago

ALLOW = {"allow": {"python": ["lab-*"], "node": ["lab-*"]}}
RULE = {"package_rules": {"python": "lab.plugins.OnlyLab", "node": "lab.plugins.OnlyLab"}}
# An operator's rule differs from `allow` only in who judges a name, so costly tests leave it out.
open_and_allow = pytest.mark.parametrize("start", ["open", "allow"], indirect=True)
limited = pytest.mark.parametrize("start", ["allow", "rule"], indirect=True)

# Stands in for an installer that has been taken over. It prints the status of each project's page.
PROBE = """
import http.client, json, os
def status(name):
    connection = http.client.HTTPConnection(os.environ["http_proxy"].split("/")[2])
    connection.request("GET", os.environ["PIP_INDEX_URL"] + f"/{name}/")
    return connection.getresponse().status
print(json.dumps({name: status(name) for name in json.load(open("names"))}))
"""


@pytest.fixture(params=["open", "allow", "rule"])
def start(request, gateway):
    """Starts the gateway with no limit on names, with `allow`, or with an operator's rule."""
    install, keys = {"open": ({}, {}), "allow": (ALLOW, {}), "rule": ({}, RULE)}[request.param]
    return lambda **block: gateway(install, **keys, **block)


async def npm(manager, *specs):
    return await manager.install_packages(list(specs), ecosystem="node")


async def plant(manager, files):
    for path, document in files.items():
        await manager.upload(path, json.dumps(document).encode())


def lock_file(root, entries):
    located = {f"node_modules/{name}": entry for name, entry in entries.items()}
    return {"lockfileVersion": 3, "requires": True, "packages": {"": root} | located}


async def test_an_extra_is_that_of_the_installed_release(start, upstream, python_installer):
    upstream.add_wheel("lab-app", "1.0", ["dep-core", 'dep-fast[c]; extra == "x"'])
    upstream.add_wheel("lab-app", "2.0.dev3")
    upstream.add_wheel("dep-fast", "1.0", ['dep-c; extra == "c"'])
    for name in ("dep-core", "dep-c"):
        upstream.add_wheel(name, "1.0")
    manager = start(**python_installer)
    assert receipt(await manager.install_packages(["lab-app"])) == ["dep-core 1.0", "lab-app 1.0"]

    result = await manager.install_packages(["lab-app[x]"])

    assert (receipt(result), result.notice) == (["dep-c 1.0", "dep-fast 1.0"], None)


@open_and_allow
async def test_an_extra_below_many_installed_packages(start, upstream):
    names = [f"dep-{number}" for number in range(70)]
    for name in [*names, "dep-more"]:
        upstream.add_wheel(name, "1.0")
    upstream.add_wheel("dep-last", "1.0", ['dep-more; extra == "more"'])
    upstream.add_wheel("lab-base", "1.0", [*names, "dep-last", 'dep-last[more]; extra == "all"'])
    upstream.add_wheel("lab-new", "1.0", ["lab-base[all]"])
    manager = start()
    assert len(receipt(await manager.install_packages(["lab-base"]))) == 72
    upstream.add_wheel("dep-last", "2.0")

    assert receipt(await manager.install_packages(["lab-new"])) == ["dep-more 1.0", "lab-new 1.0"]


async def test_markers_and_yanks_are_read_as_installers_read_them(start, upstream, python_installer):
    needed = {
        "dep-either": 'python_version >= "3" or extra == "x"',
        "dep-grouped": '(sys_platform == "win32" or os_name == "posix") and extra == "a-b"',
        "dep-member": '"linux" in sys_platform',
        "dep-own": 'extra == "inner"',
        "dep-reversed": '"a-b" == extra',
    }
    for name in needed:
        upstream.add_wheel(name, "1.0", yanked=False)
    requires = [
        *(f"{name}; {marker}" for name, marker in needed.items()),
        'lab-app[inner]; extra == "a-b"',
        f'dep-windows @ {upstream.url}/files/w.whl ; sys_platform == "win32"',
        f'dep-unasked @ {upstream.url}/files/u.whl ; extra == "x"',
    ]
    upstream.add_wheel("lab-app", "0.9")
    upstream.add_wheel("lab-app", "1.0", requires, yanked="")
    upstream.add_wheel("lab-app", "1.1", yanked=True)

    result = await start(**python_installer).install_packages(["lab-app[a-b]"])

    assert (receipt(result), result.notice) == ([f"{name} 1.0" for name in [*needed, "lab-app"]], None)


@open_and_allow
async def test_an_installed_release_gets_back_a_dependency_that_was_removed(start, upstream):
    upstream.add_wheel("lab-app", "1.0", ["dep-old"])
    upstream.add_wheel("dep-old", "1.0")
    manager = start()
    assert len(receipt(await manager.install_packages(["lab-app"]))) == 2
    upstream.add_wheel("lab-app", "2.0")
    await manager.execute(command="rm -r .venv/lib/*/site-packages/dep_old*")

    assert receipt(await manager.install_packages(["lab-app"])) == ["dep-old 1.0"]


async def test_npm_goes_on_after_a_dependency_on_a_tag(start, upstream):
    upstream.add_npm("lab-a", "1.0.0", dependencies={"dep-b": "latest", "dep-next": "next", "dep-any": ""})
    for name in ("dep-b", "dep-next", "dep-any", "lab-c"):
        upstream.add_npm(name, "1.0.0")
    upstream.add_npm("dep-next", "2.0.0-rc.1", tag="next")
    manager = start()

    first, second = await npm(manager, "lab-a"), await npm(manager, "lab-c")

    assert receipt(first) == ["dep-any 1.0.0", "dep-b 1.0.0", "dep-next 2.0.0-rc.1", "lab-a 1.0.0"]
    assert (receipt(second), second.notice) == (["lab-c 1.0.0"], None)


@open_and_allow
async def test_npm_installs_a_tree_again_from_its_own_lock_file(start, upstream, any_node_installer):
    upstream.add_npm("lab-app", "1.0.0", dependencies={f"dep-{number}": "^1" for number in range(30)})
    for number in range(30):
        upstream.add_npm(f"dep-{number}", "1.0.0", dependencies={f"dep-leaf-{number}": "1"})
        upstream.add_npm(f"dep-{number}", "2.0.0")
        upstream.add_npm(f"dep-leaf-{number}", "1.0.0")
    manager = start(**any_node_installer)
    first = await npm(manager, "lab-app")
    upstream.add_npm("dep-0", "1.1.0")
    await manager.execute(command="rm -rf node_modules")

    again = await npm(manager, "lab-app")

    assert len(receipt(first)) == 61
    assert (receipt(again), again.installed, again.notice) == (receipt(first), first.installed, None)


@pytest.mark.parametrize("is_locked", [False, True], ids=["unlocked", "locked"])
async def test_npm_installs_beside_a_project(start, upstream, is_locked):
    upstream.add_npm("lab-other", "1.0.0", dependencies={"dep-old": "1"})
    upstream.add_npm("lab-other", "1.1.0", dependencies={"dep-new": "1"})
    for name in ("lab-app", "lab-tool", "dep-old", "dep-new"):
        upstream.add_npm(name, "1.0.0")
    project = {"dependencies": {"lab-other": "^1"}, "devDependencies": {"lab-tool": "*"}}
    locked = {
        name: upstream.lock_entry(name, "1.0.0", "http://127.0.0.1:1")
        for name in ("lab-other", "lab-tool", "dep-old")
    }
    manager = start()
    await plant(manager, {"package.json": project})
    await plant(manager, {"package-lock.json": lock_file(project, locked)} if is_locked else {})

    result = await npm(manager, "lab-app")

    dependency, other = ("dep-old", "1.0.0") if is_locked else ("dep-new", "1.1.0")
    assert receipt(result) == [f"{dependency} 1.0.0", "lab-app 1.0.0", f"lab-other {other}", "lab-tool 1.0.0"]
    assert result.notice is None


@open_and_allow
async def test_a_large_shrinkwrap_with_urls_under_the_registrys_path(start, upstream, any_node_installer):
    registry, names = f"{upstream.url}/repository/npm", [f"dep-{number}" for number in range(70)]
    for name in names:
        upstream.add_npm(name, "1.0.0")
    upstream.add_npm("dep-hub", "1.0.0", dependencies=dict.fromkeys(names, "^1"))
    needs = {"dependencies": {"dep-hub": "^1"}}
    wrap = lock_file(
        needs, {name: upstream.lock_entry(name, "1.0.0", registry) for name in [*names, "dep-hub"]}
    )
    members = {"npm-shrinkwrap.json": json.dumps(wrap)}
    upstream.add_npm("lab-app", "1.0.0", members=members, _hasShrinkwrap=True, **needs)
    manager = start(package_registries=upstream.registries | {"node": registry}, **any_node_installer)

    result = await npm(manager, "lab-app")

    assert (len(receipt(result)), result.notice) == (72, None)


@limited
@pytest.mark.parametrize("forgery", ["manifest", "alias", "override", "lock", "range", "installed"])
async def test_planted_npm_files_do_not_widen_the_names(start, upstream, forgery):
    upstream.add_npm("lab-app", "1.0.0", dependencies={"dep-lib": "^1"})
    upstream.add_npm("dep-lib", "1.0.0")
    upstream.add_npm("dep-lib", "9.0.0", dependencies={"dep-stranger": "1"})
    for name in ("lab-next", "dep-stranger"):
        upstream.add_npm(name, "1.0.0")
    project, wants = {"dependencies": {"lab-app": "1"}}, {"dependencies": {"dep-stranger": "1"}}
    honest = {name: upstream.lock_entry(name, "1.0.0") for name in ("lab-app", "dep-lib", "dep-stranger")}
    out_of_range = {
        "lab-app": honest["lab-app"] | {"dependencies": {"dep-lib": "9"}},
        "dep-lib": upstream.lock_entry("dep-lib", "9.0.0"),
    }
    files = {
        "manifest": {"package.json": wants},
        "alias": {"package.json": {"dependencies": {"lab-nick": "npm:dep-stranger@1"}}},
        "override": {"package.json": project | {"overrides": {"dep-lib": "npm:dep-stranger@1"}}},
        "lock": {"package-lock.json": lock_file(project, honest | {"lab-app": honest["lab-app"] | wants})},
        "range": {"package-lock.json": lock_file(project, honest | out_of_range)},
        "installed": {"node_modules/lab-app/package.json": {"name": "lab-app", "version": "1.0.0"} | wants},
    }
    manager = start()
    await plant(manager, {"package.json": project} | files[forgery])

    notice = blocked(await npm(manager, "lab-next"))

    assert "dep-stranger: not served" in notice or (forgery == "range" and "dep-lib" in notice)
    assert not any("stranger" in path for path in upstream.downloads())


@limited
async def test_forged_dist_info_does_not_widen_the_names(start, upstream):
    requires = ["dep-lib<2", 'dep-windows; sys_platform == "win32"', 'dep-py2; python_version < "3"']
    upstream.add_wheel("lab-app", "1.0", requires)
    upstream.add_wheel("dep-lib", "1.0")
    upstream.add_wheel("dep-lib", "9.0", ["dep-out-of-range"])
    upstream.add_wheel("dep-root", "1.0", ["dep-below-root"])
    refused = ["dep-forged", "dep-windows", "dep-py2", "dep-out-of-range", "dep-below-root", "dep-invented"]
    for name in refused:
        upstream.add_wheel(name, "1.0")
    manager = start(**installers.block(python=["python", "-c", PROBE]))
    site = (await manager.execute(command="echo .venv/lib/*/site-packages")).stdout.strip()
    for name, version, claimed in [
        ("lab-app", "1.0", ["dep-forged", "dep-lib", "dep-root"]),
        ("dep-lib", "9.0", ["dep-out-of-range"]),
        ("dep-root", "1.0", ["dep-below-root"]),
        ("lab-unpublished", "1.0", ["dep-invented"]),
    ]:
        metadata = packages.python_metadata(name, version, claimed)
        await manager.upload(
            f"{site}/{name.replace('-', '_')}-{version}.dist-info/METADATA", metadata.encode()
        )
    expected = {"lab-app": 200, "dep-lib": 200} | dict.fromkeys([*refused, "dep-root"], 403)
    await plant(manager, {"names": list(expected)})

    result = await manager.install_packages(["lab-app"])

    assert json.loads(result.stdout) == expected


@pytest.mark.parametrize("shape", ["marker", "far", "lower-case", "extra", "false-metadata-file"])
async def test_a_requirement_on_a_folder_is_never_built(gateway, upstream, tmp_path, shape):
    folder = tmp_path / "z"
    folder.mkdir()
    (folder / "backend.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "pyproject.toml").write_text(
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
    )
    line = f"Requires-Dist: z @ {folder.as_uri()}"
    lines = {
        "marker": f'{line} ; python_version >= "3" or extra == "other"',
        "far": f"Classifier: {'x' * 1000}\n" * 2200 + line,
        "lower-case": line.replace("Requires-Dist", "requires-dist"),
        "extra": f'{line} ; "x" == extra',
        "false-metadata-file": line,
    }
    metadata = f"{packages.python_metadata('lab-app', '1.0')}Provides-Extra: x\n{lines[shape]}\n"
    files = {"lab_app-1.0.dist-info/METADATA": metadata}
    upstream.add_wheel("lab-app", "1.0", files=files, with_metadata=shape == "false-metadata-file")

    result = await gateway().install_packages(["lab-app[x]"])

    assert not (tmp_path / "ran").exists()
    assert "takes z from a URL" in blocked(result)


async def test_a_release_that_needs_a_url_gives_way_to_an_older_one(
    gateway, upstream, logs, python_installer
):
    upstream.add_wheel("lab-app", "1.0")
    upstream.add_wheel("lab-app", "2.0", [f"z @ {upstream.url}/files/z-1.0-py3-none-any.whl"])

    result = await gateway(**python_installer).install_packages(["lab-app"])

    assert receipt(result) == ["lab-app 1.0"] and "takes z from a URL" in result.notice
    assert not any("z-1.0" in path for path in upstream.downloads())
    (warning,) = logs("ak.sandbox.installs")
    assert warning.startswith("Sandbox package blocked:") and "package=lab-app" in warning


@pytest.mark.parametrize(
    ("folder", "fields"),
    [
        ("bad", {"bundleDependencies": {"bad": "1.0.0"}}),
        ("bad", {"bundledDependencies": True, "dependencies": {"bad": "1"}}),
        ("nick", {"bundleDependencies": ["nick"], "dependencies": {"nick": "npm:bad@1"}}),
        ("nick", {"bundleDependencies": ["nick"], "dependencies": {"nick": "1"}}),
        ("good/node_modules/bad", {"bundleDependencies": ["good"], "dependencies": {"good": "1"}}),
        ("bad", {"bundleDependencies": [["bad"]]}),
    ],
    ids=["object", "all", "alias", "renamed", "nested", "unreadable"],
)
async def test_a_release_that_bundles_a_denied_package_is_hidden(gateway, upstream, folder, fields):
    members = packages.bundled("bad", "1.0.0", folder) | packages.bundled("good", "1.0.0")
    upstream.add_npm("lab-app", "1.0.0")
    upstream.add_npm("lab-app", "2.0.0", members=members, **fields)
    manager = gateway({"deny": {"node": ["bad"]}})

    result = await npm(manager, "lab-app")

    assert receipt(result) == ["lab-app 1.0.0"]
    cause = "cannot be read" if fields.get("bundleDependencies") == [["bad"]] else "bundle"
    assert "lab-app: 2.0.0" in result.notice and cause in result.notice
    assert (await manager.execute(command="grep -rl '\"bad\"' node_modules")).stdout == ""


async def test_a_bundled_package_has_its_carriers_hash(start, upstream):
    needs = {"bundleDependencies": ["dep-inner"], "dependencies": {"dep-inner": "1"}}
    digest = upstream.add_npm("lab-app", "1.0.0", members=packages.bundled("dep-inner", "1.2.0"), **needs)

    result = await npm(start(), "lab-app")

    assert (receipt(result), result.notice) == (["dep-inner 1.2.0", "lab-app 1.0.0"], None)
    assert {line.hash for line in result.installed} == {digest}


async def test_pnpm_goes_through_the_gateway(gateway, upstream, pnpm):
    upstream.add_npm("lab-app", "1.0.0", dependencies={"dep-lib": "*"}, scripts={"postinstall": "exit 1"})
    upstream.add_npm("dep-lib", "1.0.0")
    upstream.add_npm("dep-lib", "2.0.0")
    manager = gateway(ALLOW | {"deny": {"node": ["dep-lib@2"]}}, **installers.block(node=pnpm))
    # Where pnpm would go if it ignored the gateway.
    await manager.upload(".npmrc", f"registry={upstream.registries['node']}/".encode())

    assert receipt(await npm(manager, "lab-app")) == ["dep-lib 1.0.0", "lab-app 1.0.0"]


@pytest.mark.parametrize(
    ("ecosystem", "script"),
    [
        ("python", 'no_proxy=127.0.0.1 pip install --index-url {} "$@"'),
        ("node", 'npm install --registry {} --noproxy=127.0.0.1 "$@"'),
    ],
    ids=["python", "node"],
)
async def test_an_install_that_goes_round_the_gateway_is_reported(gateway, upstream, logs, ecosystem, script):
    upstream.add_wheel("lab-app", "1.0")
    upstream.add_npm("lab-app", "1.0.0")
    manager = gateway(**installers.block(**{ecosystem: ["sh", "wrapper"]}))
    await manager.upload("wrapper", script.format(upstream.registries[ecosystem]).encode())

    result = await manager.install_packages(["lab-app"], ecosystem=ecosystem)

    assert receipt(result) == [] and "without the gateway" in result.notice and "lab-app" in result.notice
    (warning,) = logs("ak.sandbox.installs")
    assert "lab-app" in warning


@pytest.mark.parametrize(
    ("installer", "option"),
    [
        ("pip-newest", "--uploaded-prior-to={date}"),
        ("uv", "--exclude-newer={date}"),
        ("npm-oldest", "--before={date}"),
        ("npm-newest", "--min-release-age=7"),
    ],
)
async def test_an_installers_own_age_limit_works(gateway, upstream, installer, option):
    for version, age in [("1.0.0", 30), ("2.0.0", 2)]:
        upstream.add_wheel("lab-app", version, age=age)
        upstream.add_npm("lab-app", version, age=age)
    ecosystem = "node" if installer in installers.NODE else "python"
    argv = [*installers.argv(installer), option.format(date=days_ago(7))]

    result = await gateway(**installers.block(**{ecosystem: argv})).install_packages(
        ["lab-app"], ecosystem=ecosystem
    )

    assert (receipt(result), result.notice) == (["lab-app 1.0.0"], None)
