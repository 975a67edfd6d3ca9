"""install_project on requirements files, pyproject.toml and lock files, with real pip and uv."""

import json
import subprocess
import sys

import pytest
from agentkernel.sandbox import tools
from test_installs import blocked, receipt

from lab import installers, packages
from lab.projects import SEALED, output, put, refusal

PYPROJECT = """
    [project]
    name = "My.App"
    version = "1.2"
    dependencies = ["lab-a >= 1", "lab-windows; sys_platform == 'win32'"]
    optional-dependencies = {fast = ["lab-fast"], all = ["my-app[fast]"]}
    scripts = {hello = "my_app:main"}

    [dependency-groups]
    test = ["lab-test"]
    dev = [{include-group = "test"}]
"""
APP = {"app/pyproject.toml": PYPROJECT, "app/src/my_app/__init__.py": "def main(): print('hello')"}


@pytest.fixture
def hashes(upstream):
    """Publishes 1.0 and 2.0 of a few packages, of which lab-a needs lab-b."""
    return {
        f"{name} {version}": upstream.add_wheel(
            name, version, ["lab-b"] if name == "lab-a" else [], with_metadata=True
        )
        for name in ("lab-a", "lab-b", "lab-c", "lab-fast", "lab-test")
        for version in ("1.0", "2.0")
    }


def uv_lock(hashes, *names):
    entries = ['version = 1\n\n[[package]]\nname = "my-app"\nversion = "1.2"\nsource = { editable = "." }']
    for name in names:
        needs = '{ name = "lab-b" }, { name = "lab-c", marker = "os_name == \'nt\'" }' * (name == "lab-a")
        entries.append(
            f'[[package]]\nname = "{name}"\nversion = "1.0"\nsource = {{ registry = "https://mirror.example.com/" }}\n'
            f'dependencies = [{needs}]\nwheels = [{{ url = "https://mirror.example.com/x.whl", hash = "{hashes[f"{name} 1.0"]}" }}]'
        )
    return "\n\n".join(entries)


def pylock(hashes, **markers):
    entries = ['lock-version = "1.0"\ndependency-groups = ["test"]']
    for name, marker in markers.items():
        name = name.replace("_", "-")
        digest = hashes[f"{name} 1.0"].partition(":")[2]
        entries.append(
            f'[[packages]]\nname = "{name}"\nversion = "1.0"\nmarker = "{marker}"\n'
            f'wheels = [{{ url = "https://mirror.example.com/x.whl", hashes = {{ sha256 = "{digest}" }} }}]'
        )
    return "\n\n".join(entries)


async def test_requirements_as_people_write_them(gateway, upstream, hashes, any_python_installer):
    manager = gateway({"min_release_age": "7d"}, **any_python_installer)
    upstream.add_wheel("lab-b", "3.0", age=1)
    main = (
        "\ufeff# caf\u00e9\r\n\r\n-r more/base.txt  # the rest\r\n--constraint=more/limits.txt\r\n"
        "  Lab_A ( >= 1 , \\\r\n <3 )\r\nlab-absent ; python_version < '3'\r\n-e .[fast]\r\nmy-app\r\n"
    )
    more = {
        "app/more/base.txt": "lab-c == 1.0\r\n".encode("utf-16"),
        "app/more/limits.txt": "lab-b<2\nlab-test<2",
    }
    await put(manager, APP | more | {"app/requirements.txt": main.encode()})

    result = await manager.install_project("app/requirements.txt")

    assert receipt(result) == ["lab-a 2.0", "lab-b 1.0", "lab-c 1.0", "lab-fast 2.0"]
    assert result.notice is None
    assert await output(manager, "python -c 'import my_app, lab_a' && hello") == "hello"


async def test_a_pyproject_gives_its_groups_and_an_editable_project(gateway, hashes, docker):
    manager = gateway(backend=docker, policy=SEALED, hardened=True)
    await put(manager, APP)

    reply = json.loads(await tools.install_project("/workspace/app", groups=["all", "DEV"]))

    assert [line["name"] for line in reply["installed"]] == ["lab-a", "lab-fast", "lab-test", "lab-b"], reply
    assert "notice" not in reply
    await put(manager, {"app/src/my_app/__init__.py": "def main(): print('edited')"})
    assert await output(manager, "hello") == "edited"
    assert "-e /workspace/app" in await output(manager, "pip freeze")


async def test_hashes_in_a_requirements_file_are_checked_and_must_be_complete(gateway, hashes):
    manager = gateway()

    async def install(*lines):
        pins = (
            f"{release.replace(' ', '==')} \\\n    --hash={hashes[digest]}\n" for release, digest in lines
        )
        await put(manager, {"requirements.txt": "".join(pins)})
        return await manager.install_project()

    assert (
        "lab-b: 1.0 hidden since the registry's file does not have the hash that requirements.txt gives"
        in blocked(await install(("lab-b 1.0", "lab-c 1.0")))
    )
    assert "lab-b: 2.0 hidden since requirements.txt has hashes" in blocked(await install(("lab-a 1.0",) * 2))
    whole = await install(("lab-a 1.0",) * 2, ("lab-b 1.0",) * 2)
    assert (receipt(whole), whole.notice) == (["lab-a 1.0", "lab-b 1.0"], None)


async def test_a_hash_is_checked_where_the_index_gives_none(gateway, upstream, hashes):
    for entry in upstream.projects["lab-b"]:
        entry["hashes"] = {}
    manager = gateway(
        package_registries={"python": {"url": upstream.registries["python"], "require_hashes": False}}
    )
    await put(manager, {"requirements.txt": f"lab-b==1.0 --hash={hashes['lab-b 2.0']}"})

    assert "does not have the hash" in blocked(await manager.install_project())


@pytest.mark.parametrize("name", ["uv.lock", "pylock.toml"])
async def test_a_lock_file_gives_its_versions_under_allow(gateway, hashes, name, python_installer):
    lock = {
        "uv.lock": uv_lock(hashes, "lab-b", "lab-a", "lab-c", "lab-fast", "lab-test"),
        "pylock.toml": pylock(
            hashes,
            lab_b="os_name == 'posix'",
            lab_a="os_name != 'nt'",
            lab_c="'x' in extras",
            lab_test="'test' in dependency_groups",
        ),
    }
    manager = gateway({"allow": {"python": ["lab-a", "lab-test"]}}, **python_installer)
    await put(manager, APP | {f"app/{name}": lock[name], "app/poetry.lock": ""})

    result = await manager.install_project("app", groups=["test"])

    assert receipt(result) == ["lab-a 1.0", "lab-b 1.0", "lab-test 1.0"]
    assert (
        result.notice
        == f"app/poetry.lock is not read, so app/{name} was used in its place and versions may differ"
    )


async def test_a_lock_file_is_no_way_round_the_rules(gateway, hashes):
    manager = gateway({"allow": {"python": ["lab-a"]}, "deny": {"python": ["lab-fast"]}})
    always = "os_name == 'posix'"

    for extra, rule in [("lab_c", "package_install.allow"), ("lab_fast", "package_install.deny")]:
        await put(manager, {"pylock.toml": pylock(hashes, lab_a=always, lab_b=always, **{extra: always})})
        assert rule in blocked(await manager.install_project())
    await put(
        manager,
        {"pylock.toml": pylock(hashes | {"lab-b 1.0": hashes["lab-b 2.0"]}, lab_a=always, lab_b=always)},
    )
    assert "the hash that pylock.toml gives" in blocked(await manager.install_project())


async def test_a_stale_lock_file_keeps_the_versions_that_it_has(gateway, hashes):
    manager = gateway()
    await put(manager, APP | {"app/uv.lock": uv_lock(hashes, "lab-a", "lab-b")})

    result = await manager.install_project("app", groups=["fast"])

    assert receipt(result) == ["lab-a 1.0", "lab-b 1.0", "lab-fast 2.0"]
    assert "app/uv.lock does not cover this install, since it has no release of lab-fast" in result.notice


async def test_a_workspaces_member_and_poetrys_tables_come_from_the_workspace(gateway, upstream, hashes):
    upstream.add_wheel("shared", "9.0")
    manager = gateway()
    files = {
        "pyproject.toml": '[tool.uv]\nworkspace = {members = ["libs/*"]}\nsources = {shared = {workspace = true}}',
        "libs/web/pyproject.toml": '[project]\nname = "web"\nversion = "1"\ndependencies = ["shared[more]"]',
        "libs/shared/shared.py": "",
        "libs/shared/pyproject.toml": """
            [tool.poetry]
            name = "shared"
            extras = {more = ["lab-c"]}
            [tool.poetry.dependencies]
            python = "^3.8"
            lab-b = [{version = "^1.0", python = ">=3.8"}, {version = "^2", python = "<3.8"}]
            lab-c = {version = "~1.0", optional = true}
            lab-fast = {version = "*", optional = true}
        """,
    }
    await put(manager, files)

    assert receipt(await manager.install_project("libs/web")) == ["lab-b 1.0", "lab-c 1.0"]
    assert (await output(manager, "python -c 'import shared; print(shared.__file__)'")).endswith(
        "libs/shared/shared.py"
    )


async def test_dependencies_that_only_a_build_gives_pass_the_guard_too(gateway, hashes, python_installer):
    manager = gateway({"deny": {"python": ["lab-fast"]}}, **python_installer)
    requires = ["lab-c<2", 'lab-fast; extra == "fast"']
    await put(
        manager,
        packages.project_with_backend("own", "1.0", tools=["lab-test"], requires=requires) | {"own.py": ""},
    )

    result = await manager.install_project()

    assert (receipt(result), result.notice) == (["lab-c 1.0"], None)
    await output(manager, "cd / && python -c 'import own'")
    assert "pyproject.toml is not permitted by package_install.deny" in await refusal(
        manager, {}, ".", groups=["fast"]
    )


async def test_a_project_whose_backend_is_not_permitted_is_still_importable(gateway, upstream, hashes):
    upstream.add_wheel("maturin", "1.0")
    manager = gateway({"allow": {"python": ["lab-*"]}})
    system = '[build-system]\n    requires = ["maturin"]\n    build-backend = "maturin"'
    await put(manager, APP | {"app/pyproject.toml": f"{PYPROJECT}\n    {system}"})

    result = await manager.install_project("app")

    assert receipt(result) == ["lab-a 2.0", "lab-b 2.0"] and await output(manager, "hello") == "hello"
    assert "maturin: not served" in result.notice and "could not be built" in result.notice


HEAD = '[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.9"\n'
UV_PROJECTS = {
    "conflicting extras": """
        optional-dependencies = {old = ["lab-up==1", "lab-b"], new = ["lab-up==2", "lab-b"]}
        [tool.uv]
        conflicts = [[{extra = "old"}, {extra = "new"}]]
    """,
    "overrides": """
        optional-dependencies = {old = ["lab-up==1", "lab-c"]}
        [tool.uv]
        override-dependencies = ["lab-b==2", "lab-c; os_name == 'nt'"]
    """,
    "an empty extra": 'optional-dependencies = {old = ["lab-up[none]==1"]}',
}


def uv(upstream, directory, *arguments):
    command = [installers.UV[0], *arguments, "--no-config", "--no-cache", "--python", sys.executable]
    environment = {"UV_DEFAULT_INDEX": upstream.registries["python"]}
    done = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def lab_up(upstream, hashes):
    upstream.add_wheel("lab-up", "1.0", ["lab-b<2", 'lab-c; extra == "more"'], with_metadata=True)
    upstream.add_wheel("lab-up", "2.0", ["lab-b>=2"], with_metadata=True)


@pytest.mark.parametrize("case", UV_PROJECTS)
async def test_a_real_uv_lock_gives_what_uv_would_install(gateway, upstream, lab_up, tmp_path, case):
    (project := tmp_path / "project").mkdir()
    (project / "pyproject.toml").write_text(HEAD + UV_PROJECTS[case])
    exported = uv(upstream, project, "export", "--extra=old", "--no-hashes", "--no-annotate", "--no-header")
    manager = gateway(**installers.block(python=installers.UV))
    await put(manager, {name: (project / name).read_bytes() for name in ("pyproject.toml", "uv.lock")})

    result = await manager.install_project(groups=["old"])

    expected = [line.replace("==", " ") for line in exported.splitlines() if ";" not in line]
    assert (receipt(result), result.notice) == (expected, None) and expected


async def test_a_workspaces_root_an_added_extra_and_a_lock_file_alone(gateway, upstream, lab_up, tmp_path):
    root = '[tool.uv]\nworkspace = {members = ["p/*"]}\nconstraint-dependencies = ["lab-c<2"]'
    (member := tmp_path / "project/p/a/pyproject.toml").parent.mkdir(parents=True)
    member.write_text(HEAD + 'dependencies = ["lab-up==1"]')
    (member.parents[2] / "pyproject.toml").write_text(root)
    uv(upstream, member.parents[2], "lock")
    files = {"pyproject.toml": root, "uv.lock": (member.parents[2] / "uv.lock").read_bytes()}
    member.write_text(HEAD + 'dependencies = ["lab-up[more]==1"]')
    alone = uv(upstream, member.parents[2], "export", "--format=pylock.toml", "--no-emit-workspace")
    expected = ["lab-b 1.0", "lab-c 1.0", "lab-up 1.0"]
    manager = gateway({"allow": {"python": ["lab-up"]}})

    await put(manager, files | {"p/a/pyproject.toml": member.read_text()})
    stale = await manager.install_project()
    await manager.destroy_session("default:default")
    await put(manager, {"pylock.toml": alone})

    assert receipt(stale) == expected and "it lacks the extra more of lab-up" in stale.notice
    assert receipt(await manager.install_project()) == expected


async def test_a_layout_of_its_own_is_left_to_the_projects_backend(gateway, upstream):
    manager = gateway()
    layout = '[tool.setuptools.packages.find]\nwhere = ["app"]'
    await put(manager, {"pyproject.toml": HEAD + layout, "app/__init__.py": ""})

    result = await manager.install_project()

    assert "setuptools: no such package" in result.notice and "could not be built" in result.notice
