"""The lock files that a typed installer writes, which must hold outside the sandbox too."""

import hashlib
import tomllib

import pytest
import test_commands
from test_commands import PUBLIC

from lab import installers, managers
from lab.projects import output, put

start, with_uv = test_commands.start, test_commands.with_uv


async def test_a_lock_file_gets_the_archive_and_not_what_was_built_here(start, upstream, with_uv):
    upstream.add_buildable("lab-source", "1.0")
    manager = start({"build_from_source": True}, **with_uv)
    manifest = '[project]\nname = "p"\nversion = "{}"\ndependencies = ["lab-source"]'
    digest = hashlib.sha256(upstream.files["lab_source-1.0.tar.gz"]).hexdigest()

    # The second time, uv has the wheel in its cache.
    for version in (1, 2):
        await put(manager, {"deep/p/pyproject.toml": manifest.format(version)})
        await output(manager, "cd deep/p && $UV run python -c 'import lab_source'")

        locked = tomllib.loads((await manager.download("deep/p/uv.lock")).decode())["package"][0]
        assert "wheels" not in locked and locked["sdist"]["hash"] == f"sha256:{digest}"
        assert locked["sdist"]["url"].endswith("/lab_source-1.0.tar.gz") and "upload-time" in locked["sdist"]
    await output(manager, "cd deep/p && $UV run --locked python -c 'import lab_source'")


@pytest.mark.parametrize(("tool", "source"), [("poetry", "lab"), ("pdm", "pypi")])
async def test_so_do_the_lock_files_of_poetry_and_pdm(start, upstream, tool, source):
    upstream.add_buildable("lab-source", "1.0")
    its_python = (installers.folder(tool) / "package/bin/python").resolve().parents[1]
    manager = start({"build_from_source": True}, read_only_paths=[str(installers.DIRECTORY), str(its_python)])
    manifest = (
        '[project]\nname = "p"\nversion = "1"\nrequires-python = ">=3.9"\ndependencies = ["lab-source"]'
    )
    index = f'[[tool.{tool}.source]]\nname = "{source}"\nurl = "https://public.example.com/simple/"'
    await put(manager, {"pyproject.toml": f"{manifest}\n{index}"})
    digest = hashlib.sha256(upstream.files["lab_source-1.0.tar.gz"]).hexdigest()

    await output(manager, f"{installers.folder(tool)}/bin/{tool} lock")

    (locked,) = tomllib.loads((await manager.download(f"{tool}.lock")).decode())["package"]
    assert locked["files"] == [{"file": "lab_source-1.0.tar.gz", "hash": f"sha256:{digest}"}]


@pytest.mark.parametrize(
    ("command", "lock"),
    [
        ("{pipenv} lock", "Pipfile.lock"),
        ("$UV pip compile --generate-hashes needs.in -o {lock}", "requirements/dev.txt"),
        ("$UV pip compile needs.in -o {lock}", "pylock.toml"),
        ("{pip} lock lab-source", "pylock.toml"),
        ("$UV pip compile --universal needs.in -o {lock}", "pylock.toml"),
    ],
)
async def test_so_does_a_lock_file_in_any_other_form(start, upstream, with_uv, command, lock):
    upstream.add_buildable("lab-source", "1.0")
    upstream.add_wheel("lab-source", "1.0", tag="py3-none-win_amd64")
    pipenv = installers.folder("pipenv")
    with_uv["read_only_paths"] += [
        str(installers.DIRECTORY),
        str((pipenv / "package/bin/python").resolve().parents[1]),
    ]
    manager = start({"build_from_source": True}, **with_uv)
    pipfile = managers.python_manifest("pipenv", ["lab-source"], PUBLIC["python"])
    await put(manager, pipfile | {"needs.in": "lab-source", "requirements/README": ""})
    # uv then has the wheel in its cache.
    await output(manager, "$UV pip install --target cached lab-source")

    tools = {"pipenv": pipenv / "bin/pipenv", "pip": installers.folder("pip-newest") / "bin/pip"}
    result = await manager.execute(command=command.format(lock=lock, **tools))

    assert result.exit_code == 0 and "refused" not in (result.notice or ""), result
    written = (await manager.download(lock)).decode()
    archive = hashlib.sha256(upstream.files["lab_source-1.0.tar.gz"]).hexdigest()
    assert archive in written and "0built" not in written
    if lock == "pylock.toml":
        (locked,) = tomllib.loads(written)["packages"]
        assert locked["sdist"]["hashes"] == {"sha256": archive}
        assert len(locked.get("wheels", [])) == ("--universal" in command)
        # uv can still read it.
        await output(manager, "$UV pip install --dry-run --target elsewhere -r pylock.toml")


@pytest.mark.parametrize("builds", [False, True])
async def test_a_lock_keeps_the_source_archive_beside_a_wheel_though_it_is_not_served(
    start, upstream, with_uv, builds
):
    upstream.add_buildable("lab-lib", "2.0.0")
    manager = start({"build_from_source": builds}, **with_uv)
    await put(manager, {"pyproject.toml": '[project]\nname = "p"\nversion = "1"\ndependencies = ["lab-lib"]'})

    assert "lab_lib-2.0.0.tar.gz" in await output(manager, "$UV sync && cat uv.lock")

    result = await manager.execute(command="pip download -q --no-binary :all: lab-lib==2.0.0")
    assert result.exit_code != 0 and "lab-lib: 2.0.0 hidden" in result.notice
    assert "/files/lab_lib-2.0.0.tar.gz" not in upstream.downloads()
