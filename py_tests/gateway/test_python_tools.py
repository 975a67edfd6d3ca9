"""install_project with uv, Poetry, PDM and Pipenv, on lock files that those have made."""

import json

import pytest
import test_python_projects
from test_installs import blocked, receipt

from lab import managers
from lab.managers import HEAD
from lab.projects import SEALED, output, put, refusal

hashes = test_python_projects.hashes
WITH_LOCKS = managers.PYTHON[1:]
ELSEWHERE = "https://private.example.com/simple/"


def project(tool, upstream, *needs):
    return managers.python_manifest(tool, list(needs), upstream.registries["python"])


@pytest.mark.parametrize("tool", WITH_LOCKS)
async def test_a_lock_gives_its_versions_and_is_no_way_round_the_rules(
    gateway, upstream, hashes, checkout, tool
):
    files = checkout(tool).lock(project(tool, upstream, "lab-a"))
    upstream.add_wheel("lab-b", "3.0", with_metadata=True)
    manager = gateway({"allow": {"python": ["lab-a"]}})
    await put(manager, files)

    result = await manager.install_project()

    assert (receipt(result), result.notice) == (["lab-a 2.0", "lab-b 2.0"], None)
    manager = gateway({"deny": {"python": ["lab-b==2.0"]}})
    await put(manager, files)
    denied = await manager.install_project()
    assert denied.exit_code != 0 and "lab-b" not in [line.name for line in denied.installed]
    assert "lab-b: 2.0 hidden by package_install.deny" in denied.notice and "lock file" in denied.notice


async def test_a_lock_that_names_what_nothing_needs_does_not_get_it(gateway, upstream, hashes, checkout):
    lock = checkout("uv").lock(project("uv", upstream, "lab-a", "lab-c"))["uv.lock"]
    manager = gateway({"allow": {"python": ["lab-a"]}})
    await put(manager, project("uv", upstream, "lab-a") | {"uv.lock": lock})

    assert "lab-c: not served" in blocked(await manager.install_project())
    assert not any("lab_c" in path and path.endswith(".whl") for path in upstream.downloads())


async def test_a_locks_files_are_served_at_any_address_that_its_hashes_bind(
    gateway, upstream, hashes, checkout
):
    files = checkout("uv").lock(project("uv", upstream, "lab-a"))
    lock = files["uv.lock"].decode().replace(f"{upstream.url}/files", "https://files.example.com:8443/ab")
    manager = gateway()

    await put(manager, files | {"uv.lock": lock.replace(hashes["lab-b 2.0"], hashes["lab-b 1.0"])})
    assert "the hash that uv.lock gives" in blocked(await manager.install_project())
    await put(manager, {"uv.lock": lock})
    assert receipt(await manager.install_project()) == ["lab-a 2.0", "lab-b 2.0"]


@pytest.mark.parametrize("tool", ["uv", "pdm", "poetry", "pipenv"])
async def test_a_lock_that_is_out_of_date_is_never_passed_over_in_silence(
    gateway, upstream, hashes, checkout, tool
):
    files = checkout(tool).lock(project(tool, upstream, "lab-a")) | project(tool, upstream, "lab-a", "lab-c")
    upstream.add_wheel("lab-b", "3.0", with_metadata=True)
    manager = gateway()
    await put(manager, files)
    (lock,) = set(files) & set(managers.LOCK_FILES)

    if tool == "pipenv":
        assert "Pipfile.lock has no release of lab-c that fits" in await refusal(manager, {}, ".")
    elif tool == "poetry":
        assert "changed significantly" in (await manager.install_project()).stderr
    else:
        result = await manager.install_project()
        assert (
            receipt(result) == ["lab-a 2.0", "lab-b 2.0", "lab-c 2.0"]
            and f"{lock} is out of date" in result.notice
        )
    unlocked = await manager.install_project("Pipfile" if tool == "pipenv" else "pyproject.toml")

    assert unlocked.exit_code == 0 and f"{lock} was not" in unlocked.notice, unlocked
    assert await manager.download(lock) == files[lock]


UV_PROJECTS = {
    "conflicting extras": """
        optional-dependencies = {old = ["lab-up==1", "lab-b"], new = ["lab-up==2", "lab-b"]}
        [tool.uv]
        conflicts = [[{extra = "old"}, {extra = "new"}]]
    """,
    "overrides and excludes": """
        optional-dependencies = {old = ["lab-up==1", "lab-c", "lab-fast"]}
        [tool.uv]
        override-dependencies = ["lab-b==2", "lab-c; os_name == 'nt'"]
        exclude-dependencies = ["lab-fast"]
    """,
    "default groups": """
        optional-dependencies = {old = ["lab-up[none]==1"]}
        [dependency-groups]
        dev = ["lab-c"]
        checks = ["lab-test"]
        [tool.uv]
        default-groups = ["checks"]
    """,
}


@pytest.mark.parametrize("is_locked", [True, False])
@pytest.mark.parametrize("case", UV_PROJECTS)
async def test_uvs_own_settings_hold(gateway, upstream, hashes, checkout, case, is_locked):
    upstream.add_wheel("lab-up", "1.0", ["lab-b<2"], with_metadata=True)
    upstream.add_wheel("lab-up", "2.0", ["lab-b>=2"], with_metadata=True)
    files, plain = {"pyproject.toml": HEAD + UV_PROJECTS[case]}, checkout("uv")
    locked = plain.lock(files)
    exported = plain.run("uv export --extra=old --no-hashes --no-annotate --no-header").stdout
    manager = gateway()
    await put(manager, locked if is_locked else files)

    result = await manager.install_project(groups=["old"])

    expected = [line.replace("==", " ") for line in exported.splitlines() if ";" not in line]
    assert receipt(result) == expected != [] and "cannot be found" not in (result.notice or "")
    assert ("uv.lock" in await output(manager, "ls")) == is_locked


async def test_a_workspaces_member_is_its_own_code_and_a_source_counts_only_with_its_extra(
    gateway, upstream, hashes, checkout
):
    upstream.add_wheel("shared", "9.0")
    checkout("uv")
    built = '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n'
    files = {
        "pyproject.toml": '[tool.uv]\nworkspace = {members = ["libs/*"]}\nsources = {shared = {workspace = true}}',
        "libs/web/pyproject.toml": HEAD
        + 'dependencies = ["shared", "lab-c"]\noptional-dependencies = {git = ["lab-c"]}\n'
        '[tool.uv.sources]\nlab-c = [{git = "https://private.example.com/c", extra = "git"}]',
        "libs/shared/shared.py": "",
        "libs/shared/pyproject.toml": f'{built}[project]\nname = "shared"\nversion = "1"\ndependencies = ["lab-b<2"]',
    }
    manager = gateway({"allow": {"python": ["lab-*"]}})
    await put(manager, files)

    assert receipt(await manager.install_project("libs/web")) == ["lab-b 1.0", "lab-c 2.0"]
    assert (await output(manager, "python -c 'import shared; print(shared.__file__)'")).endswith(
        "libs/shared/shared.py"
    )
    assert "a URL, a repository" in await refusal(manager, {}, "libs/web", groups=["git"])


@pytest.mark.parametrize("is_locked", [True, False])
async def test_a_root_that_is_no_project_has_its_members_groups(
    gateway, upstream, hashes, checkout, is_locked
):
    upstream.add_wheel("lab-docs", "1.0")
    member = '[project]\nname = "{}"\nversion = "1"\n[dependency-groups]\n{}'.format
    files = {
        "pyproject.toml": '[tool.uv.workspace]\nmembers = ["one", "two"]',
        "one/pyproject.toml": member("one", 'dev = ["lab-b"]\ndocs = ["lab-docs"]'),
        "two/pyproject.toml": member("two", 'dev = ["lab-c"]'),
    }
    locked = checkout("uv").lock(files)
    manager = gateway({"allow": {"python": ["lab-*"]}})
    await put(manager, locked if is_locked else files)

    usual, more = await manager.install_project(), await manager.install_project(groups=["docs"])

    assert (receipt(usual), receipt(more)) == (["lab-b 2.0", "lab-c 2.0"], ["lab-docs 1.0"])
    assert "left out: docs;" in usual.notice


async def test_the_standards_lock_file_is_installed_by_uv(gateway, upstream, hashes, checkout):
    plain = checkout("uv").write(project("uv", upstream, "lab-a==1.0", "lab-c; os_name == 'nt'"))
    lock = plain.run("uv export --format=pylock.toml").stdout
    upstream.add_wheel("lab-b", "3.0")
    manager = gateway({"allow": {"python": ["lab-a"]}})
    await put(manager, {"pylock.toml": lock, "poetry.lock": ""})

    result = await manager.install_project()

    assert receipt(result) == ["lab-a 1.0", "lab-b 2.0"]
    assert result.notice == "pylock.toml was used and poetry.lock was not, so versions may differ from that"


POETRY = """
    [project]
    name = "tills"
    version = "1"
    requires-python = ">=3.9"
    dependencies = ["shared", "lab-b"]
    [tool.poetry]
    packages = [{include = "tills", from = "lib"}]
    [tool.poetry.dependencies]
    shared = %s
    lab-b = "^1 || ^3"
    [tool.poetry.group.checks]
    optional = true
    dependencies = {lab-test = "~1.0"}
    [tool.poetry.group.docs]
    optional = true
    dependencies = {lab-c = "*"}
    [tool.poetry.group.dev]
    include-groups = ["checks"]
    dependencies = {}
"""


async def test_poetry_gets_its_own_code_and_its_default_index_is_the_operators(
    gateway, upstream, hashes, checkout
):
    upstream.add_wheel("shared", "9.0")
    checkout("poetry")
    manager = gateway({"allow": {"python": ["lab-b", "lab-test"]}})
    shared = {"shared/shared.py": "", "shared/pyproject.toml": '[project]\nname = "shared"\nversion = "1"'}
    await put(manager, shared | {"pyproject.toml": POETRY % '{path = "shared"}', "lib/tills/__init__.py": ""})

    result = await manager.install_project()

    assert receipt(result) == ["lab-b 1.0", "lab-test 1.0"]
    assert result.notice == "these groups were left out: docs; name any that you need in groups"
    await output(
        manager,
        "test ! -e poetry.lock && cd / && python -c 'import tills, shared; assert not hasattr(shared, \"VERSION\")'",
    )


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": POETRY % '{source = "ours"}' + f'[[tool.poetry.source]]\nname = "ours"\nurl = "{ELSEWHERE}"\npriority = "explicit"'},
        {"pyproject.toml": f'{HEAD}dependencies = ["shared"]\n[[tool.pdm.source]]\nname = "ours"\nurl = "{ELSEWHERE}"'},
        {"pyproject.toml": f'{HEAD}dependencies = ["shared"]\n[tool.uv]', "uv.toml": f'extra-index-url = ["{ELSEWHERE}"]'},
        {"pyproject.toml": f'{HEAD}dependencies = ["shared"]\n[tool.uv.pip]\nindex-url = "{ELSEWHERE}"'},
        {"pyproject.toml": f'{HEAD}dependencies = ["shared"]', "pdm.toml": f'[pypi]\nurl = "{ELSEWHERE}"'},
        {"pyproject.toml": f'{HEAD}dependencies = ["shared"]', "pdm.toml": f'[pypi.ours]\nurl = "{ELSEWHERE}"'},
        {"Pipfile": f'[[source]]\nname = "ours"\nurl = "{ELSEWHERE}"\n[packages]\nshared = "*"'},
        {"requirements.txt": f"--extra-index-url {ELSEWHERE.replace('//', '//ci:s3cret@')}\nshared"},
    ],
    ids=["poetry", "pdm", "uv", "uv pip", "pdm.toml", "pdm.toml by name", "pipenv", "pip"],
)  # fmt: skip
async def test_another_index_is_refused_by_name_and_no_namesake_is_installed(gateway, upstream, files):
    upstream.add_wheel("shared", "9.0")

    error = await refusal(gateway(), files, ".")

    assert "the index at private.example.com is not one of the operator's" in error and "s3cret" not in error
    assert upstream.requests == []


async def test_another_path_on_the_operators_host_is_told_the_right_one(gateway, upstream):
    error = await refusal(gateway(), {"requirements.txt": f"--index-url {upstream.url}\nshared"}, ".")

    assert "theirs on that host has the path /simple/" in error


async def test_a_tool_that_the_image_lacks_is_fetched_under_the_rules(
    gateway, upstream, hashes, checkout, docker
):
    files = checkout("uv").lock(project("uv", upstream, "lab-a"))
    managers.publish_wheels(upstream, "uv")

    async def install(rules):
        manager = gateway(rules, backend=docker, policy=SEALED, hardened=True)
        await put(manager, files)
        return manager, await manager.install_project()

    _, denied = await install({"deny": {"python": ["uv"]}})
    manager, result = await install({"allow": {"python": ["lab-a"]}})

    assert 'installed by "uv>=' in blocked(denied) and "package_install.deny (uv)" in denied.notice
    assert (receipt(result), result.notice) == (["lab-a 2.0", "lab-b 2.0"], None)
    await output(
        manager,
        "uv run --frozen python -c 'import lab_a' && ! python -c 'import uv' && ! ls ~/.ak-sandbox/install-*",
    )
    await put(manager, {".python-version": "3.9"})
    assert ".python-version asks for Python 3.9" in (await manager.install_project()).notice
    await output(manager, "uv run --frozen python -c 'import lab_a'")
    await put(manager, {"uv.toml": 'required-version = "<0.2"'})
    assert "uv<0.2" in blocked(await manager.install_project())


@pytest.mark.parametrize("tool", ["uv", "poetry", "pip"])
async def test_a_locked_source_archive_is_built_in_another_sandbox(
    gateway, upstream, checkout, bubblewrap, tool
):
    digest = upstream.add_buildable("lab-source", "1.0", "FACTS['saw'] = os.path.exists('/workspace/mark')")
    files = {"requirements.txt": f"lab-source==1.0 --hash={digest}"}
    if tool != "pip":
        files = checkout(tool).lock(project(tool, upstream, "lab-source"))
        managers.publish_wheels(upstream, tool)
    manager = gateway({"build_from_source": True}, backend=bubblewrap, policy=SEALED)
    await put(manager, files | {"mark": ""})

    result = await manager.install_project()

    assert [(line.name, line.hash) for line in result.installed] == [("lab-source", digest)], result
    assert (result.exit_code, result.notice) == (0, None)
    assert await output(manager, "python -c 'import lab_source; print(lab_source.FACTS)'") == "{'saw': False}"


async def test_poetry_is_told_the_true_archive_of_what_is_built(gateway, upstream, bubblewrap):
    digest = upstream.add_buildable("lab-source", "1.0")
    public = {"url": upstream.registries["python"], "mirror_of": ["https://public.example.com/simple/"]}
    manager = gateway(
        {"build_from_source": True, "commands": True, "ecosystems": ["python"]},
        backend=bubblewrap,
        policy=SEALED,
        package_registries={"python": public},
    )

    (file,) = json.loads(
        await output(manager, "curl -s https://public.example.com/pypi/lab-source/1.0/json")
    )["urls"]

    assert (file["filename"], f"sha256:{file['digests']['sha256']}") == ("lab_source-1.0.tar.gz", digest)
