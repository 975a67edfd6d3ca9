"""install_project with pip: requirements files, a project's real backend, and the environment that it gets."""

import json

import pytest
from agentkernel.sandbox import tools
from test_installs import blocked, receipt

from lab import installers, managers, packages
from lab.managers import HEAD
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
    dev = [{include-group = "test"}, "lab-c"]
"""
APP = {"app/pyproject.toml": PYPROJECT, "app/src/my_app/__init__.py": "def main(): print('hello')"}
VERSION_OF = "import {0}; print({0}.VERSION)".format


@pytest.fixture
def hashes(upstream):
    """Publishes the real setuptools, and 1.0 and 2.0 of a few packages, of which lab-a needs lab-b."""
    managers.publish_wheels(upstream, "setuptools")
    return {
        f"{name} {version}": upstream.add_wheel(
            name, version, ["lab-b"] if name == "lab-a" else [], with_metadata=True
        )
        for name in ("lab-a", "lab-b", "lab-c", "lab-fast", "lab-test")
        for version in ("1.0", "2.0")
    }


async def test_requirements_as_people_write_them(gateway, upstream, hashes, any_python_installer):
    manager = gateway({"min_release_age": "7d"}, **any_python_installer)
    upstream.add_wheel("lab-b", "3.0", age=1)
    main = (
        "\ufeff# caf\u00e9\r\n\r\n-r more/base.txt  # the rest\r\n--constraint=more/limits.txt\r\n"
        f"-i {upstream.registries['python']}\r\n"
        "  Lab_A ( >= 1 , <3 )\r\nlab-absent ; python_version < '3'\r\n-e .[fast]\r\n"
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


async def test_an_option_that_only_a_later_pip_knows_is_left_to_it(gateway, upstream, hashes):
    upstream.add_wheel("lab-b", "3.0rc1")
    manager = gateway(**installers.block(python=installers.argv("pip-newest")))
    await put(manager, {"requirements.txt": "--only-final :all:\nlab-b"})

    assert receipt(await manager.install_project()) == ["lab-b 2.0"]


@pytest.mark.parametrize("each_provider", ["bubblewrap", "docker", "kubernetes"], indirect=True)
async def test_a_pyproject_gives_what_its_tests_need_and_an_editable_project(gateway, hashes, each_provider):
    keys = {"network_policy": True} if each_provider.type == "kubernetes" else {}
    manager = gateway(
        {"allow": {"python": ["lab-*"]}}, backend=each_provider, policy=SEALED, hardened=True, **keys
    )
    await put(manager, APP)

    reply = json.loads(await tools.install_project("/workspace/app", groups=["ALL"]))

    assert {line["name"] for line in reply["installed"]} == {"lab-a", "lab-test", "lab-fast", "lab-b"}, reply
    assert reply["notice"] == "these groups were left out: dev; name any that you need in groups"
    await put(manager, {"app/src/my_app/__init__.py": "def main(): print('edited')"})
    assert await output(manager, "hello") == "edited"
    assert "-e /workspace/app" in await output(manager, "pip freeze")


async def test_a_group_that_another_includes_is_not_called_left_out(gateway, hashes):
    manager = gateway()
    groups = '[dependency-groups]\nbase = ["lab-b"]\ntest = [{include-group = "base"}]'
    await put(manager, {"pyproject.toml": groups, "dev.requirements.txt": "lab-a"})

    result = await manager.install_project()

    assert receipt(result) == ["lab-b 2.0"] and "left out: dev;" in result.notice


async def test_default_groups_go_with_main_or_if_they_are_not_permitted(gateway, hashes, logs):
    manager = gateway({"deny": {"python": ["lab-test"]}})
    await put(manager, {"requirements.txt": "lab-b", "requirements/test.txt": "lab-test"})

    unasked, main = [await manager.install_project(groups=groups) for groups in (None, ["main"])]

    assert receipt(unasked) == ["lab-b 2.0"] and logs("ak.sandbox.broker") == []
    assert (
        "lab-test at requirements/test.txt line 1" in unasked.notice
        and "package_install.deny" in unasked.notice
    )
    assert main.notice == "these groups were left out: test; name any that you need in groups"
    assert "package_install.deny" in await refusal(manager, {}, ".", groups=["test"])


@pytest.mark.parametrize("each_provider", ["local", "bubblewrap"], indirect=True)
async def test_projects_keep_their_own_pins_and_python_has_the_last(gateway, hashes, each_provider):
    manager = gateway(backend=each_provider)
    await manager.install_packages(["lab-b==2.0", "lab-c"])
    await put(manager, {"one/requirements.txt": "lab-b==1.0", "two/requirements.txt": "lab-b==2.0"})

    first = await manager.install_project("one")
    alone = await manager.execute(code=f"{VERSION_OF('lab_b')}; {VERSION_OF('lab_c')}")
    added = await manager.install_packages(["lab-fast"])
    second = await manager.install_project("two")

    assert (first.notice, alone.stdout, receipt(added)) == (None, "1.0\n2.0\n", ["lab-fast 2.0"])
    assert "now use two/.venv; the earlier project keeps one/.venv" in second.notice
    await output(manager, "cd one && test $(python -c 'import sys; print(sys.prefix)') = $PWD/.venv")
    places = ("python", "one/.venv/bin/python", "cd one; python", "cd two; python")
    assert [await output(manager, f"{python} -c '{VERSION_OF('lab_b')}'") for python in places] == [
        "2.0",
        "1.0",
        "1.0",
        "2.0",
    ]
    await output(manager, "one/.venv/bin/python -c 'import lab_fast' && rm -r two/.venv")
    assert (await manager.execute(code=VERSION_OF("lab_c"))).stdout == "2.0\n"


async def test_a_command_that_was_installed_before_a_project_sees_its_packages(
    gateway, upstream, hashes, bubblewrap
):
    files = {
        "lab_runner.py": f"def main():\n    {VERSION_OF('lab_b')}",
        "lab_runner-1.0.dist-info/entry_points.txt": "[console_scripts]\nlab-run = lab_runner:main",
    }
    upstream.add_wheel("lab-runner", "1.0", files=files)
    manager = gateway(backend=bubblewrap)
    await manager.install_packages(["lab-runner", "lab-b==2.0"])
    await put(manager, {"my app/requirements.txt": "lab-b==1.0"})

    await manager.install_project("my app")

    assert await output(manager, "lab-run") == "1.0"
    assert "my app/.venv" in await output(manager, "pip show lab-b")


async def test_an_interpreter_that_is_running_gets_the_projects_packages(gateway, hashes, bubblewrap):
    manager = gateway(backend=bubblewrap, stateful=True)
    await manager.install_packages(["lab-b==2.0"])
    await manager.execute(code="import subprocess, sys; kept = 1")
    await put(manager, APP | {"app/requirements.txt": "lab-b==1.0"})

    await manager.install_project("app")

    child = f"subprocess.run([sys.executable, '-c', {VERSION_OF('lab_b')!r}])"
    result = await manager.execute(
        code=f"import my_app; {VERSION_OF('lab_b')}; sys.stdout.flush(); {child}; kept"
    )
    assert result.stdout == "1.0\n1.0\n1\n", result


async def test_a_projects_own_environment_is_used_and_one_from_elsewhere_is_made_again(gateway, hashes):
    manager = gateway()
    await put(manager, {f"{name}/requirements.txt": "lab-b" for name in ("own", "moved", "other")})
    await put(
        manager, {"moved/.venv/pyvenv.cfg": "home = /opt/homebrew/bin", "other/.venv/notes.txt": "kept"}
    )
    await output(manager, "python -m venv --without-pip own/.venv && touch own/.venv/mark")

    for name in ("own", "moved"):
        assert receipt(await manager.install_project(name)) == ["lab-b 2.0"]
        assert await output(manager, f"{name}/.venv/bin/python -c '{VERSION_OF('lab_b')}'") == "2.0"

    assert "other/.venv is not a virtual environment" in await refusal(manager, {}, "other")
    await output(manager, "ls own/.venv/mark other/.venv/notes.txt")
    await output(manager, "rm -r other/.venv && ln -s absent other/.venv")
    assert "other/.venv is not a virtual environment" in await refusal(manager, {}, "other")


async def test_path_says_which_environment_gets_named_packages(gateway, hashes, python_installer):
    manager = gateway(**python_installer)

    reply = json.loads(await tools.install_packages(["lab-b"], path="tools"))

    assert [line["name"] for line in reply["installed"]] == ["lab-b"], reply
    assert await output(manager, f"tools/.venv/bin/python -c '{VERSION_OF('lab_b')}'") == "2.0"
    assert (await manager.execute(code="import lab_b")).exit_code == 1
    assert "in tools/.venv, which run_code does not use" in reply["notice"]


async def test_hashes_in_a_requirements_file_are_checked_and_must_be_complete(gateway, hashes):
    manager = gateway()

    async def install(*lines):
        pins = (
            f"{release.replace(' ', '==')} \\\n    --hash={hashes[digest]}\n" for release, digest in lines
        )
        await put(manager, {"requirements.txt": "".join(pins)})
        return await manager.install_project()

    notice = blocked(await install(("lab-b 1.0", "lab-c 1.0")))
    assert (
        "lab-b: 1.0 hidden since the registry's file does not have the hash that requirements.txt gives"
        in notice
    )
    assert "made for another interpreter" in notice
    partial = await install(("lab-a 1.0",) * 2)
    assert partial.exit_code == 1 and "--require-hashes" in partial.stderr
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


async def test_dependencies_that_only_a_build_gives_pass_the_guard_too(gateway, hashes, python_installer):
    manager = gateway({"deny": {"python": ["lab-fast"]}}, **python_installer)
    requires = ["lab-c<2", 'lab-fast; extra == "fast"', 'lab-b; extra == "tests"']
    await put(
        manager,
        packages.project_with_backend("own", "1.0", tools=["lab-test"], requires=requires) | {"own.py": ""},
    )

    result = await manager.install_project()

    assert receipt(result) == ["lab-b 2.0", "lab-c 1.0"] and "left out: fast;" in result.notice
    await output(manager, "cd / && python -c 'import own'")
    assert "pyproject.toml is not permitted by package_install.deny" in await refusal(
        manager, {}, ".", groups=["fast"]
    )


async def test_a_project_that_cannot_be_built_fails(gateway, upstream, hashes):
    upstream.add_wheel("maturin", "1.0")
    manager = gateway({"allow": {"python": ["lab-*"]}})
    system = '[build-system]\n    requires = ["maturin"]\n    build-backend = "maturin"'
    await put(manager, APP | {"app/pyproject.toml": f"{PYPROJECT}\n    {system}"})
    await put(manager, {"broken/setup.py": "raise SystemExit('no such thing')"})

    assert "maturin: not served" in blocked(await manager.install_project("app"))
    broken = await manager.install_project("broken")
    assert broken.exit_code != 0 and "no such thing" in broken.stderr


async def test_a_layout_of_its_own_is_left_to_the_projects_backend(gateway, hashes):
    manager = gateway()
    files = {
        "pyproject.toml": HEAD + '[tool.setuptools]\nscript-files = ["bin/till"]',
        "setup.cfg": "[options]\npackages = tills\npackage_dir =\n    =lib",
        "lib/tills/__init__.py": "",
        "bin/till": "#!/bin/sh\necho open",
    }
    await put(manager, files)

    assert (await manager.install_project()).exit_code == 0
    assert await output(manager, "cd / && python -c 'import tills' && till") == "open"
