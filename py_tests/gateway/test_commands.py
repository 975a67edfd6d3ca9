"""Installers that a command or code starts, in a sandbox with no network."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from lab import osv as advisories
from lab.projects import output, put
from test_cli import run_cli

PUBLIC = {"python": "https://public.example.com/simple/", "node": "https://npm.example.com/"}
IMPORT = "python -c 'import importlib.metadata as m; print(m.version(\"lab-lib\"))'"
INSTALL = {"python": "pip install -q", "node": "npm install --silent"}
VERSION = {"python": IMPORT, "node": "node -p 'require(\"lab-lib\")'"}
FETCH = "python -c 'import sys, urllib.request as web; print(len(web.urlopen(sys.argv[1]).read()))'"


@pytest.fixture
def start(gateway, upstream, bubblewrap, tmp_path):
    """Starts an application whose indexes stand for public ones. `lab-app` needs `lab-lib`, whose 2.0.0 is a day old."""
    upstream.add_both("lab-app", "1.0.0", ["lab-lib"])
    upstream.add_both("lab-lib", "1.0.0")
    upstream.add_both("lab-lib", "2.0.0", age=1)

    def start(install=None, *, backend=bubblewrap, policy=None, sandbox=None, **block):
        registries = {
            name: {"url": url, "mirror_of": [PUBLIC[name]]} for name, url in upstream.registries.items()
        }
        block |= {"network_policy": True} if backend.type == "kubernetes" else {}
        return gateway(
            {"commands": True} | (install or {}),
            backend=backend,
            policy={"network_egress": "deny"} | (policy or {}),
            sandbox={"state_dir": str(tmp_path / "state")} | (sandbox or {}),
            **{"package_registries": registries} | block,
        )

    return start


@pytest.fixture
def with_uv():
    """The keys that put uv in a bubblewrap sandbox."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        Path(folder).chmod(0o755)
        shutil.copy(Path(sys.executable).with_name("uv"), folder)
        yield {"read_only_paths": [folder], "env": {"UV": f"{folder}/uv"}}


@pytest.mark.parametrize("each_provider", ["bubblewrap", "docker", "kubernetes"], indirect=True)
@pytest.mark.parametrize("ecosystem", ["python", "node"])
async def test_an_installer_works_as_typed_under_the_rules(
    start, each_provider, ecosystem, audit_log, tmp_path
):
    hardened = {} if each_provider.type == "bubblewrap" else {"hardened": True}
    manager = start({"min_release_age": "7d"}, backend=each_provider, sandbox=audit_log.keys, **hardened)

    result = await manager.execute(command=f"{INSTALL[ecosystem]} lab-app && {VERSION[ecosystem]}")

    assert (result.exit_code, result.stdout) == (0, "1.0.0\n"), result
    assert "lab-lib: 2.0.0 hidden by min_release_age (7d), and 1.0.0 was served" in result.notice
    (event,), (record,) = audit_log.events("install_by_command"), tmp_path.glob("state/records-1/*.json")
    served = sorted((line["name"], line["version"], line["hash"]) for line in event["served"])
    recorded = json.loads(record.read_text())["packages"]
    assert [line[:2] for line in served] == [("lab-app", "1.0.0"), ("lab-lib", "1.0.0")]
    assert sorted((line["name"], line["version"], line["hash"]) for line in recorded) == served
    assert [event["package"] for event in audit_log.events("package_blocked")] == ["lab-lib"]
    assert (await manager.execute(command="true")).notice is None


@pytest.mark.parametrize(("ecosystem", "spec"), [("python", "lab-lib==1.0.0"), ("node", "lab-lib@1.0.0")])
async def test_a_denied_release_is_named_though_a_pipe_hides_the_failure(start, ecosystem, spec):
    manager = start({"deny": {ecosystem: [spec]}})

    result = await manager.execute(command=f"{INSTALL[ecosystem]} {spec} 2>&1 | tail -1")

    assert "lab-lib: 1.0.0 hidden by" in result.notice and "deny" in result.notice
    assert (await manager.execute(command=VERSION[ecosystem])).exit_code != 0


async def test_no_address_gives_a_file_that_the_rules_hide(start, upstream, osv):
    osv.publish(advisories.record("MAL-1", "lab-lib", versions=["1.0.0"], ecosystem="python"))
    manager = start({"deny": {"node": ["lab-lib@1"]}}, package_advisories={"url": osv.url})
    paths = [
        "files/lab_lib-{}-py3-none-any.whl",
        "simple/lab-lib/lab_lib-{}-py3-none-any.whl",
        "lab-lib/-/lab-lib-{}.tgz",
    ]
    places = [
        f"https://files.example.com/{paths[0]}",
        f"http://files.example.com/{paths[0]}",
        f"https://public.example.com/{paths[1]}",
        f"https://npm.example.com/{paths[2]}",
        f"https://other.example.com/{paths[2]}",
    ]

    for place in places:
        hidden, kept = [
            await manager.execute(command=f"{FETCH} {place.format(version)}")
            for version in ("1.0.0", "2.0.0")
        ]
        assert "403" in hidden.stderr and "1.0.0 hidden by" in hidden.notice, place
        assert kept.exit_code == 0, (place, kept.notice)

    direct = await manager.execute(
        command=f"no_proxy= NO_PROXY= {FETCH} {upstream.url}/{paths[0].format('1.0.0')}"
    )
    assert "403" in direct.stderr and not any("1.0.0" in path for path in upstream.downloads())


@pytest.mark.parametrize(
    "command",
    [
        "pip install -q -i https://private.example.com/simple/ lab-lib",
        "pip install -q https://private.example.com/ours/lab_lib-1.0.0-py3-none-any.whl",
        "echo registry=https://private.example.com/ > .npmrc; echo {} > package.json; npm install lab-lib",
    ],
)
async def test_another_index_is_refused_by_name_and_no_namesake_is_served(start, upstream, command):
    result = await start().execute(command=command)

    assert result.exit_code != 0 and "private.example.com:443 was refused" in result.notice
    assert upstream.downloads() == []


async def test_a_name_that_only_reached_the_registry_is_in_the_audit_log(start, audit_log):
    await start(sandbox=audit_log.keys).execute(command="pip download lab-what-a-file-held")

    (event,) = audit_log.events("packages_not_found")
    assert (event["packages"], event["requests"]) == (["lab-what-a-file-held"], 1)


async def test_uv_locks_and_then_syncs_under_allow(start, upstream, with_uv):
    upstream.add_wheel("lab-other", "1.0")
    manager = start({"allow": {"python": ["lab-app"]}}, **with_uv)
    await put(manager, {"pyproject.toml": '[project]\nname = "p"\nversion = "1"\ndependencies = ["lab-app"]'})
    await output(manager, "$UV lock")

    # The dependency alone is asked for, with no page and before what needs it.
    synced = await manager.execute(
        command=f"$UV sync --no-cache --frozen --no-install-package lab-app && $UV run --locked {IMPORT}"
    )
    other = await manager.execute(command="$UV add lab-other")

    assert (synced.stdout, synced.notice) == ("2.0.0\n", None), synced
    assert 'registry = "https://public.example.com/simple"' in (await manager.download("uv.lock")).decode()
    assert other.exit_code != 0 and "lab-other" in other.notice and "allow" in other.notice


async def test_a_page_keeps_the_registrys_own_address_of_a_file_but_never_a_secret(start, upstream):
    name = "lab_far-{}-py3-none-any.whl"
    for version, place in [("1", "files.example.com/ab"), ("2", "ci:s3cret@files.example.com/ab")]:
        upstream.add_wheel("lab-far", version, url=f"https://{place}/{name.format(version)}")
    upstream.add_wheel("lab-far", "3", url=f"https://files.example.com/ab/{name.format(3)}?token=s3cret")
    read = "import urllib.request as web; print(web.urlopen('https://public.example.com/simple/lab-far/').read())"

    page = (await start().execute(code=read)).stdout

    assert f'href="https://files.example.com/ab/{name.format(1)}#sha256=' in page
    assert f'href="{name.format(3)}#' in page and "s3cret" not in page


async def test_only_what_was_approved_is_served(start, upstream, desk):
    upstream.add_wheel("lab-other", "1.0")
    manager = start({"approver": "lab.plugins.Desk"})
    await manager.install_packages(["lab-app"])

    again, other = [
        await manager.execute(command=f"pip download -q {name}") for name in ("lab-app", "lab-other")
    ]

    assert (again.exit_code, other.exit_code, len(desk.asked)) == (0, 1, 1)
    assert "lab-other" in other.notice and "approved" in other.notice


async def test_the_operators_rule_holds(start, upstream):
    upstream.add_wheel("other", "1.0")
    manager = start(package_rules={"python": "lab.plugins.OnlyLab"})

    results = [await manager.execute(command=f"pip install -q {name}") for name in ("lab-app", "other")]

    assert [result.exit_code for result in results] == [0, 1]


async def test_a_source_archive_is_built_in_another_sandbox(start, upstream):
    upstream.add_buildable("lab-source", "1.0", "open('/workspace/built-here', 'w')")
    manager = start({"build_from_source": True})

    built = await manager.execute(command="pip install -q lab-source && python -c 'import lab_source' && ls")
    locked = await manager.execute(command=f"{FETCH} https://files.example.com/files/lab_source-1.0.tar.gz")

    assert (built.exit_code, built.stdout) == (
        0,
        "",
    ) and "built from source in another sandbox" in built.notice
    assert "lab-source: its source archive is not served" in locked.notice


async def test_the_audit_command_finds_what_a_command_was_served(app, start, audit_log):
    await output(start(sandbox=audit_log.keys), "pip install -q lab-app")
    start({"deny": {"python": ["lab-lib"]}}, sandbox=audit_log.keys)

    code, report = run_cli(app, "audit")

    assert (code, [(row["name"], row["how"]) for row in report["blocked"]]) == (1, [("lab-lib", "served")])


async def test_allow_covers_what_an_installed_package_and_another_platform_need(start, upstream):
    upstream.add_wheel("lab-tool", "1.0", ["lab-lib", "lab-windows; sys_platform == 'win32'"])
    upstream.add_wheel("lab-windows", "1.0")
    manager = start({"allow": {"python": ["lab-t*"]}})
    await output(manager, "pip install -q lab-tool")

    results = [
        await manager.execute(command=f"pip download -q {name}")
        for name in ("lab-lib", "lab-windows", "lab-app")
    ]

    assert [result.exit_code for result in results] == [0, 0, 1]


async def test_no_notice_comes_of_a_release_that_was_not_in_question(start, upstream):
    upstream.add_wheel("lab-lib", "0.5")
    manager = start({"min_release_age": "7d"})

    for command in ("pip install -q lab-lib==0.5", "pip install -q --dry-run --no-deps lab-app"):
        assert (await manager.execute(command=command)).notice is None


@pytest.mark.parametrize(
    "egress",
    [{}, {"network_egress": "allowlist", "network_allow": ["api.example.invalid"]}],
    ids=["deny", "allowlist"],
)
async def test_without_the_permission_an_attempt_is_told_of_the_tools_whatever_starts_it(
    start, upstream, egress
):
    manager = start({"commands": False}, policy=egress)
    await put(
        manager,
        {
            "setup.sh": f"pip install -q -i {PUBLIC['python']} lab-app",
            "web.sh": f"npm create --registry {PUBLIC['node']} lab",
        },
    )

    for script in ("setup.sh", "web.sh"):
        result = await manager.execute(command=f"sh {script} 2>&1 | tail -3")

        assert "call install_project for a project or a requirements file" in result.notice, result
        assert result.stdout.count("Retrying") < 2
    assert (await manager.execute(command="echo pip install lab-app")).notice is None
    assert upstream.requests == []


async def test_the_first_command_can_install_a_program_and_run_it(gateway, upstream, bubblewrap):
    entry = "[console_scripts]\nlab-hello = lab_hello:main\n"
    files = {"lab_hello.py": "def main(): print('hello')", "lab_hello-1.0.dist-info/entry_points.txt": entry}
    upstream.add_wheel("lab-hello", "1.0", files=files)
    manager = gateway({"commands": True}, backend=bubblewrap, policy={"network_egress": "deny"})

    result = await manager.execute(command="pip install -q lab-hello && lab-hello")

    assert (result.exit_code, result.stdout) == (0, "hello\n"), result
