"""Real pip, uv and npm through the gateway, under each rule."""

import json
import logging
import time

import pytest
from agentkernel.sandbox import tools

from lab import installers


def receipt(result):
    assert result.exit_code == 0, result
    return [f"{line.name} {line.version}" for line in result.installed]


def blocked(result):
    assert result.exit_code != 0 and result.installed == [], result
    return result.notice


async def test_the_reply_and_the_log_have_the_receipt(app, gateway, upstream, logs, python_installer):
    hashes = [
        upstream.add_wheel("lab-app", "1.0", ["Lab_Words>=1"], with_metadata=True),
        upstream.add_wheel("lab-words", "2.0"),
    ]
    gateway(**python_installer)

    reply = json.loads(await tools.install_packages(["Lab.App"]))

    expected = [
        {"name": "lab-app", "version": "1.0", "hash": hashes[0]},
        {"name": "lab-words", "version": "2.0", "hash": hashes[1]},
    ]
    assert reply["installed"] == [{"name": one["name"], "version": one["version"]} for one in expected], reply
    (record,) = logs("ak.sandbox.installs", logging.INFO)
    who, _, installed = record.partition(" installed=")
    assert (
        f"agent=agent subject=agent ak_session_id={app.conversations[0].id}" in who
        and json.loads(installed) == expected
    )
    is_uv = python_installer["package_installers"]["python"][0].endswith(
        "uv"
    )  # An older pip does not read them.
    assert not is_uv or any(path.endswith(".metadata") for path in upstream.downloads())
    assert json.loads(await tools.run_code("import lab_app, lab_words"))["exit_code"] == 0


@pytest.mark.parametrize("serves_json", [True, False], ids=["json", "html"])
async def test_redirects_relative_links_and_yanked_releases(gateway, upstream, python_installer, serves_json):
    upstream.serves_json = serves_json
    upstream.add_wheel("lab-app", "1.0")
    upstream.add_wheel("lab-app", "2.0", yanked='"broken"><a href=x>')
    manager = gateway(
        package_registries={"python": f"{upstream.url}/moved", "node": upstream.url}, **python_installer
    )

    assert receipt(await manager.install_packages(["lab-app"])) == ["lab-app 1.0"]
    assert receipt(await manager.install_packages(["lab-app==2.0"])) == ["lab-app 2.0"]


async def test_a_release_that_was_only_looked_at_is_not_in_the_receipt(gateway, upstream, python_installer):
    upstream.add_wheel("lab-app", "1.0")
    upstream.add_wheel("lab-app", "2.0", ["lab-words>=9"])
    upstream.add_wheel("lab-words", "1.0")

    assert receipt(await gateway(**python_installer).install_packages(["lab-app"])) == ["lab-app 1.0"]


async def test_an_extra_of_a_package_that_is_already_there_is_admitted(gateway, upstream, python_installer):
    upstream.add_wheel("lab-app", "1.0", ['lab-words; extra == "words"'])
    upstream.add_wheel("lab-words", "1.0")
    manager = gateway(**python_installer)

    assert receipt(await manager.install_packages(["lab-app"])) == ["lab-app 1.0"]
    assert receipt(await manager.install_packages(["lab-app[words]"])) == ["lab-words 1.0"]


async def test_npm_scopes_tags_aliases_and_optional_and_peer_dependencies(gateway, upstream):
    needs = {
        "dependencies": {"nick": "npm:lab-real@^1"},
        "optionalDependencies": {"lab-optional": "*", "lab-other-os": "*"},
        "peerDependencies": {"lab-peer": ">=1 <2"},
    }
    upstream.add_npm("@lab/app", "1.0.0")
    digest = upstream.add_npm("@lab/app", "2.0.0-rc.1", tag="next", **needs)
    for name in ("lab-real", "lab-optional", "lab-peer", "lab-later"):
        upstream.add_npm(name, "1.0.0")
    upstream.add_npm("lab-other-os", "1.0.0", os=["aix"])
    manager = gateway()

    result = await manager.install_packages(["@lab/app@next"], ecosystem="node")
    later = await manager.install_packages(["lab-later"], ecosystem="node")

    assert receipt(result) == [
        "@lab/app 2.0.0-rc.1",
        "lab-optional 1.0.0",
        "lab-peer 1.0.0",
        "lab-real 1.0.0",
    ]
    assert result.installed[0].hash == digest
    assert (receipt(later), later.notice) == (["lab-later 1.0.0"], None)
    assert (
        await manager.execute(command='node -p \'require("nick") + require("@lab/app")\'')
    ).stdout == "1.0.02.0.0-rc.1\n"


async def test_deny_covers_dependencies_by_name_and_by_version(gateway, upstream, python_installer):
    upstream.add_wheel("lab-app", "1.0", ["lab-words"])
    upstream.add_wheel("lab-tainted", "1.0", ["Bad_Lib"])
    for name, version in [("lab-words", "1.0"), ("lab-words", "2.0"), ("bad-lib", "1.0")]:
        upstream.add_wheel(name, version)
    manager = gateway({"deny": {"python": ["bad.*", "lab_words>=2"]}}, **python_installer)

    assert receipt(await manager.install_packages(["lab-app"])) == ["lab-app 1.0", "lab-words 1.0"]
    assert "bad-lib: blocked by package_install.deny (bad.*)" in blocked(
        await manager.install_packages(["lab-tainted"])
    )
    assert "lab-words: 2.0 hidden by package_install.deny (lab_words>=2)" in blocked(
        await manager.install_packages(["lab-words>1"])
    )


@pytest.mark.parametrize(
    ("fields", "notice"),
    [
        ({"dependencies": {"harmless": "npm:bad-lib@1"}}, "bad-lib: blocked by package_install.deny"),
        ({"dependencies": {"bad-lib": "1"}, "bundleDependencies": ["bad-lib"]}, "which it bundles"),
        ({"dependencies": {"lab-x": "file:../x"}}, "takes lab-x from outside the registry"),
        ({"dependencies": {"lab-x": "http://127.0.0.1:1/x.tgz"}}, "takes lab-x from outside the registry"),
    ],
)
async def test_npm_cannot_bring_in_a_package_by_another_way(gateway, upstream, fields, notice):
    upstream.add_npm("lab-app", "1.0.0", **fields)
    upstream.add_npm("bad-lib", "1.0.0")

    result = await gateway({"deny": {"node": ["bad-lib"]}}).install_packages(["lab-app"], ecosystem="node")

    assert notice in blocked(result)


async def test_a_wheel_that_depends_on_a_url_is_blocked(gateway, upstream):
    upstream.add_wheel("lab-app", "1.0", [f"lab-words @ {upstream.url}/files/elsewhere.whl"])

    assert "takes lab-words from a URL" in blocked(await gateway().install_packages(["lab-app"]))
    assert len(upstream.downloads()) == 1


async def test_a_young_release_is_hidden_so_that_an_older_one_is_picked(gateway, upstream, python_installer):
    for version, age in [("1.0.0", 30), ("1.1.0", 8), ("2.0.0", 6)]:
        upstream.add_wheel("lab-app", version, age=age)
        upstream.add_npm("lab-app", version, age=age)
    manager = gateway({"min_release_age": "7d"}, **python_installer)

    for ecosystem, spec in [("python", "lab-app"), ("node", "lab-app@latest")]:
        result = await manager.install_packages([spec], ecosystem=ecosystem)
        assert receipt(result) == ["lab-app 1.1.0"]
        assert "lab-app: 2.0.0 hidden by min_release_age (7d)" in result.notice


@pytest.mark.parametrize("ecosystem", ["python", "node"])
async def test_an_upstream_with_no_dates_fails_closed(gateway, upstream, ecosystem):
    upstream.serves_json = False
    upstream.add_wheel("lab-app", "1.0")
    upstream.add_npm("lab-app", "1.0.0")
    del upstream.documents["lab-app"]["time"]

    assert "gives no date" in blocked(
        await gateway({"min_release_age": "1d"}).install_packages(["lab-app"], ecosystem=ecosystem)
    )


async def test_source_is_built_only_where_scripts_are_permitted(gateway, upstream, python_installer):
    upstream.add_source("lab-source", "1.0", ["lab-words"])
    upstream.add_wheel("lab-words", "1.0")
    assert "install_scripts: false" in blocked(
        await gateway(**python_installer).install_packages(["lab-source"])
    )

    result = await gateway({"install_scripts": True}, **python_installer).install_packages(["lab-source"])

    assert receipt(result) == ["lab-source 1.0", "lab-words 1.0"]


@pytest.mark.parametrize("permitted", [None, True])
async def test_npms_scripts_run_only_where_permitted_whatever_is_planted(gateway, upstream, permitted):
    upstream.add_npm("lab-app", "1.0.0", scripts={"postinstall": "touch ../../ran"}, hasInstallScript=True)
    manager = gateway({"install_scripts": permitted})
    await manager.upload(".npmrc", b"ignore-scripts=false")

    assert receipt(await manager.install_packages(["lab-app"], ecosystem="node")) == ["lab-app 1.0.0"]

    assert ((await manager.execute(command="test -e ran")).exit_code == 0) == bool(permitted)


async def test_planted_config_cannot_widen_what_is_served(gateway, upstream):
    for name in ("lab-app", "lab-extra"):
        upstream.add_wheel(name, "1.0")
        upstream.add_npm(name, "1.0.0")
    manager = gateway({"allow": {"python": ["lab-app"], "node": ["lab-app"]}})
    await manager.execute(
        command="printf '[global]\\nindex-url = http://127.0.0.1:1/\\n[install]\\nrequirement = more' > .venv/pip.conf"
    )
    await manager.upload("more", b"lab-extra")
    await manager.upload("package.json", b'{"dependencies": {"lab-extra": "*"}}')

    assert receipt(await manager.install_packages(["lab-app"])) == ["lab-app 1.0"]
    assert "lab-extra: not served" in blocked(await manager.install_packages(["lab-app"], ecosystem="node"))
    assert not any("lab-extra" in path for path, _ in upstream.requests)


@pytest.mark.parametrize("ecosystem", ["python", "node"])
async def test_an_unknown_name_is_said_not_to_exist(gateway, ecosystem):
    assert "lab-typo: no such package exists" in blocked(
        await gateway().install_packages(["lab-typo"], ecosystem=ecosystem)
    )


async def test_a_sandbox_with_the_oldest_python_installs_and_keeps_variables(gateway, upstream, bubblewrap):
    prefix = installers.folder("python-oldest") / "package"
    python = str(prefix / "bin/python")
    upstream.add_wheel("lab-app", "1.0", ["lab-lib"])
    upstream.add_wheel("lab-lib", "1.0")
    manager = gateway(
        backend=bubblewrap,
        policy={"network_egress": "deny"},
        stateful=True,
        read_only_paths=[str(prefix)],
        language_runtimes={"python": [python, "-c"]},
        package_installers={"python": [python, "-m", "pip", "install"], "node": ["npm", "install"]},
    )

    assert receipt(await manager.install_packages(["lab-app"])) == ["lab-app 1.0", "lab-lib 1.0"]

    await manager.execute(code="import sys, lab_app, lab_lib; version = sys.version_info[:2]")
    assert (await manager.execute(code="version")).stdout == "(3, 8)\n"


async def test_a_calls_log_records_come_before_its_result_however_slow_the_handler(gateway, upstream, logs):
    upstream.add_wheel("lab-app", "1.0")
    manager, logger = gateway(), logging.getLogger("ak.sandbox.installs")
    logger.addFilter(slow := lambda _: time.sleep(0.3) is None)
    try:
        await manager.install_packages(["lab-app"])
    finally:
        logger.removeFilter(slow)

    assert len(logs("ak.sandbox.installs", logging.INFO)) == 1
