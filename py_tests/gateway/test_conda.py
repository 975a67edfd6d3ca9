"""Conda packages through the gateway. micromamba by itself, with the same channel, is the oracle."""

import asyncio
import json
import os
import subprocess

import pytest
from agentkernel.sandbox.errors import (
    SandboxConfigError,
    SandboxError,
    SandboxPolicyError,
)
from test_installs import blocked, receipt
from test_records import another_worker

from lab.channel import PREFIX, micromamba, packed_micromamba
from lab.projects import output
from lab.servers import wait_until
from test_cli import run_cli

ENVIRONMENT = "/tmp/.ak-conda-1/env"
FILES = "find . -path ./conda-meta -prune -o -type l -printf '%p %l\\n' -o -type f -printf '%p ' -exec cat {} ';' | sort"
EVERYTHING = "find /tmp ~ -path '*/.ak-conda-1*' ! -name work -printf '%p %y %l\\n' -type f -exec md5sum {} + | sort -u"


def install(manager, *specs, **options):
    return manager.install_packages(list(specs), ecosystem="conda", **options)


def script(name, body):
    return {f"bin/.{name}-post-link.sh": body}


@pytest.mark.parametrize("each_provider", ["bubblewrap", "docker", "kubernetes"], indirect=True)
async def test_the_packages_and_their_files_are_those_that_micromamba_installs(
    with_conda, channel, each_provider, tmp_path
):
    channel.add(
        "lab-data",
        "1.0",
        files={"share/lab/data": f"{PREFIX}\n", "share/lab/link": ("data",)},
        noarch="generic",
    )
    for build, lib in (("old", "lab-lib 1.*"), ("new", "lab-lib >=9")):
        channel.add("lab-tool", "3.0", [lib, "lab-data"], build=build)
    channel.add(
        "graphviz", "1.0", files=script("graphviz", 'echo "$PKG_NAME $PKG_VERSION" > "$PREFIX/plugins"')
    )
    specs, own = ["lab-app", "lab-tool=3", "graphviz"], tmp_path / "oracle"
    command = [
        micromamba(),
        "create",
        "--yes",
        "--json",
        "--no-rc",
        "--override-channels",
        "-c",
        channel.url,
        "-p",
        own,
        *specs,
    ]
    expected = json.loads(
        subprocess.check_output(
            command, env={"HOME": tmp_path, "MAMBA_ROOT_PREFIX": tmp_path / "root", "PATH": os.defpath}
        )
    )["actions"]["LINK"]
    files = subprocess.check_output(FILES, shell=True, cwd=own, text=True).replace(str(own), ENVIRONMENT)
    manager = with_conda(backend=each_provider)

    result = await install(manager, *specs)

    assert [(line.name, line.version, line.hash) for line in result.installed] == sorted(
        (one["name"], one["version"], f"sha256:{one['sha256']}") for one in expected
    )
    assert result.notice is None
    assert await output(manager, f"cd {ENVIRONMENT}; {FILES}") == files.strip()
    assert (
        await output(manager, "lab-app; lab-lib") == f"lab-app 1.0 {ENVIRONMENT}\nlab-lib 1.0 {ENVIRONMENT}"
    )


async def test_a_later_install_keeps_to_what_was_asked_for_before(with_conda, channel):
    channel.add("lab-new", "1.0", ["lab-lib >=2"])
    manager = with_conda()
    await install(manager, "lab-lib=1")

    refused = await install(manager, "lab-new")
    moved = await install(manager, "lab-new", "lab-lib")

    assert refused.exit_code == 1 and "lab-lib >=2" in refused.stderr
    assert receipt(moved) == ["lab-lib 2.0", "lab-new 1.0"]


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"min_release_age": "7d"}, ["lab-app 1.0", "lab-lib 1.0"]),
        (
            {"deny": {"conda": ["lab-lib>=2"]}, "allow": {"conda": ["lab-app"]}},
            ["lab-app 1.0", "lab-lib 1.0"],
        ),
        ({"deny": {"conda": ["lab-l*"]}}, "lab-lib: blocked by package_install.deny (lab-l*)"),
        ({"min_project_age": "200d"}, "micromamba: 2.9.0 hidden by min_project_age"),
    ],
)
async def test_the_rules_hold_at_any_depth(with_conda, channel, rules, expected):
    result = await install(with_conda(rules), "lab-app")

    assert receipt(result) == expected if isinstance(expected, list) else expected in blocked(result)
    assert "lab-lib-2.0-0.conda" not in channel.downloads()


async def test_what_may_not_be_asked_for_is_refused_before_any_request(with_conda, channel, desk):
    async def decide(request):
        return request.packages != ["lab-app"]

    desk.decide = decide
    rules = {"allow": {"conda": ["lab-*", "other"]}, "approver": "lab.plugins.Desk"}
    manager = with_conda(rules, package_rules={"conda": "lab.plugins.OnlyLab"})
    refusals = {
        "other::lab-app": "a channel, a URL or a path",
        "lab-app=1.0=0": "no build string",
        "--channel=other": "installer option",
        "git": "allow",
        "other": "only lab packages",
        "lab-app": "approve",
    }
    for spec, cause in refusals.items():
        with pytest.raises((ValueError, SandboxPolicyError), match=cause):
            await install(manager, spec)
    assert channel.requests == []

    assert receipt(await install(manager, "lab-app=1")) == ["lab-app 1.0", "lab-lib 2.0"]
    with pytest.raises((ValueError, SandboxError), match="leave path out"):
        await install(manager, "lab-lib", path="folder")


async def test_only_permitted_and_well_known_scripts_run(with_conda, channel):
    for name in ("lab-listed", "lab-other", "rust"):
        variable = name.replace("-", "_").upper()
        activation = {
            f"etc/conda/activate.d/{name}.sh": f'export {variable}="$CONDA_PREFIX" PYTHONHOME=/nowhere'
        }
        channel.add(name, "1.0", files=script(name, f'touch "$PREFIX/ran-{name}"') | activation)
    channel.add(
        "lab-data", "1.0", files={"etc/conda/env_vars.d/lab.json": '{"LAB_DATA": "given", "LD_PRELOAD": "x"}'}
    )
    look = f"cd {ENVIRONMENT}; echo ran-* $LAB_DATA ${{LAB_LISTED:+listed}} ${{LAB_OTHER:+other}} $RUST $PYTHONHOME $LD_PRELOAD"
    specs = ("lab-listed", "lab-other", "rust", "lab-data")

    manager = with_conda({"allow_scripts": {"conda": ["lab-listed"]}})
    notice = (await install(manager, *specs)).notice
    assert await output(manager, look) == f"ran-lab-listed ran-rust given listed {ENVIRONMENT}"
    assert "lab-other: its install script was skipped" in notice and "lab-listed" not in notice

    manager = with_conda({"install_scripts": True})
    assert (await install(manager, *specs)).notice is None
    assert (
        await output(manager, look)
        == f"ran-lab-listed ran-lab-other ran-rust given listed other {ENVIRONMENT}"
    )


async def test_an_install_that_fails_or_is_cut_leaves_the_sandbox_as_it_was(with_conda, channel):
    for name, body in (("lab-fails", "exit 3"), ("lab-hangs", "sleep 600"), ("lab-tampered", "")):
        channel.add(name, "1.0", ["lab-lib >=2"], script(name, body))
    channel.tampered.add("lab-tampered-1.0-0.conda")
    manager = with_conda({"allow_scripts": {"conda": ["lab-*"]}, "timeout": 15})
    await install(manager, "lab-fails")
    assert await output(manager, EVERYTHING) == ""
    await install(manager, "lab-app", "lab-lib=1")
    before = await output(manager, EVERYTHING)

    assert "an install script failed" in blocked(await install(manager, "lab-fails", "lab-lib"))
    assert "does not match the registry's hash" in blocked(await install(manager, "lab-tampered", "lab-lib"))
    cut = asyncio.create_task(install(manager, "lab-hangs", "lab-lib"))
    await asyncio.to_thread(
        wait_until, lambda: subprocess.run(["pgrep", "-f", "lab-hangs-post-link"]).returncode == 0
    )
    cut.cancel()
    await asyncio.gather(cut, return_exceptions=True)

    assert await output(manager, EVERYTHING) == before


async def test_a_repeated_install_comes_from_the_store_until_the_channel_changes(
    app, with_conda, channel, store, logs
):
    channel.add("graphviz", "1.0", ["lab-app"], script("graphviz", 'echo ran >> "$PREFIX/plugins"'))
    look = f"cd {ENVIRONMENT}; {FILES}; lab-lib"
    manager = with_conda(package_store=True)
    first = receipt(await install(manager, "graphviz")), await output(manager, look)
    await store.remembered()
    await app.close()
    manager = with_conda(package_store=True)

    assert (receipt(await install(manager, "graphviz")), await output(manager, look)) == first
    assert store.recalled == 1 and len(channel.downloads()) == 4
    assert len(logs("ak.sandbox.installs.index", 20)) == 2

    channel.add("lab-lib", "3.0")
    app.new_user()
    assert "lab-lib 3.0" in receipt(await install(manager, "graphviz"))
    assert len(logs("ak.sandbox.installs.index", 20)) == 3


async def test_preinstall_needs_no_permission_and_outlasts_the_channel(app, with_conda, channel):
    manager = with_conda({"ecosystems": ["python"]}, preinstall={"conda": ["lab-app"]})
    first = await output(manager, "lab-app")
    channel.status = 503
    app.new_user()

    assert await output(manager, "lab-app") == first


async def test_the_same_builds_come_back_after_the_sandbox_was_idle(
    app, with_conda, channel, bubblewrap, cache, tmp_path
):
    channel.add("ls", "1.0", ["lab-app"])
    policy = {"network_egress": "deny", "package_install": {"ecosystems": ["conda"]}}
    keys = {
        "package_registries": {"conda": channel.url},
        "package_cache_dir": str(cache),
        "package_store": False,
    }
    manager = app.start(
        bubblewrap.profile(policy, **keys) | {"idle_timeout": 2, "retain": "1h"},
        state_dir=str(tmp_path / "state"),
    )
    await install(manager, "ls")
    look = f"ls; echo {ENVIRONMENT}/conda-meta/*.json"
    before = await output(manager, look)
    await asyncio.to_thread(wait_until, lambda: not bubblewrap.sandboxes())
    channel.add("lab-lib", "2.0", build="1", build_number=1)

    result = await another_worker().execute(command=look)

    assert result.stdout.strip() == before and before.startswith("ls 1.0")
    assert "its conda packages from the registry were installed again" in result.notice


async def test_a_revoked_release_is_recalled_and_the_next_install_mends_what_needed_it(app, with_conda):
    manager = with_conda()
    await install(manager, "lab-app")
    (sandbox,) = (await asyncio.to_thread(run_cli, app, "inventory"))[1]["sandboxes"]
    assert sorted(line["purl"] for line in sandbox["packages"]) == [
        "pkg:conda/lab-app@1.0",
        "pkg:conda/lab-lib@2.0",
    ]

    await asyncio.to_thread(run_cli, app, "revoke", "lab-lib==2.0", "--ecosystem", "conda")
    result = await manager.execute(command="lab-lib")

    assert result.exit_code == 127 and "these packages were recalled" in result.notice
    assert receipt(await install(manager, "lab-app")) == ["lab-lib 1.0"]


async def test_a_package_for_any_python_moves_with_its_python(with_conda, channel):
    for version in ("3.12.0", "3.13.0"):
        channel.add("python", version, files={"bin/python": "#!/bin/sh\n"})
    channel.add("pip", "1.0", ["python"], {"site-packages/pip.py": ""}, noarch="python")
    channel.add("lab-older", "1.0", ["python <3.13"])
    manager = with_conda()
    await install(manager, "pip")

    assert "python 3.12.0" in receipt(await install(manager, "lab-older"))
    assert (
        await output(manager, f"cd {ENVIRONMENT}; find . -name pip.py")
        == "./lib/python3.12/site-packages/pip.py"
    )


async def test_installs_go_on_once_a_python_has_been_recalled(app, with_conda, channel):
    channel.add("pip", "1.0")
    channel.add("python", "3.12.0")
    manager = with_conda()
    channel.add("lab-script", "1.0", ["python"])
    assert "pip 1.0" in receipt(await install(manager, "lab-script"))

    await asyncio.to_thread(run_cli, app, "revoke", "python", "--ecosystem", "conda")

    assert receipt(await install(manager, "lab-lib")) == ["lab-lib 2.0"]


async def test_a_channel_with_no_installer_that_will_do_says_so(with_conda, channel):
    manager = with_conda()
    channel.remove("micromamba")
    assert "micromamba: it is the installer, and the registry does not have it" in blocked(
        await install(manager, "lab-app")
    )

    channel.list_file(*packed_micromamba("micromamba-older", "2.8.1"))
    result = await install(manager, "lab-app")
    assert result.exit_code == 1 and "2.9 is needed" in result.stderr


def test_check_says_what_conda_lacks_and_tries_the_channel(app, with_conda, channel, osv):
    keys = {"package_registries": {"conda": channel.url}, "package_advisories": {"url": osv.url}}
    with_conda({"ecosystems": ["conda"], "advisories": {}}, package_installers={}, **keys)

    code, report = run_cli(app, "check", "--live")

    profile = report["profiles"]["default"]
    assert code == 0 and "a conda package installs through the gateway" in profile["live"], report
    assert any("no advisories cover conda" in line for line in profile["open"])
    assert not any("advisories" in line for line in profile["enforced"] if "conda installs" in line)
    assert not osv.asked


def test_a_config_that_conda_cannot_serve_does_not_load(app, with_conda, local):
    with pytest.raises((SandboxConfigError, ValueError), match="brings its own installer"):
        with_conda(
            package_installers={
                "python": ["pip", "install"],
                "node": ["npm", "install"],
                "conda": ["conda", "install"],
            }
        )
    with pytest.raises((SandboxConfigError, ValueError), match="needs bubblewrap, docker or kubernetes"):
        app.load(local.profile(package_registries={"conda": "https://mirror.example.com/conda-forge/"}))
