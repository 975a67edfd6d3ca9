"""What the agent and the operator are told of an install."""

import asyncio
import json
import logging

import pytest
from agentkernel.sandbox import tools
from test_installs import blocked, receipt

from lab import installers
from lab.servers import wait_until

AGE = {"min_release_age": "7d"}
UV = installers.block(python=installers.UV)


def records(logs):
    """Each install's record: how it starts, and the names that were served and installed."""

    def read(record):
        served, _, installed = record.partition(" served=")[2].partition(" installed=")
        names = [sorted({line["name"] for line in json.loads(text)}) for text in (served, installed)]
        return record.partition(":")[0], *names

    return [read(record) for record in logs("ak.sandbox.installs", logging.INFO)]


async def test_a_dependency_with_no_wheel_for_this_python_is_named(gateway, upstream, python_installer):
    upstream.add_wheel("lab-app", "1.0", ["lab-native"])
    upstream.add_wheel("lab-native", "1.0", tag="cp27-cp27m-manylinux1_x86_64")
    upstream.add_source("lab-native", "1.0")
    manager = gateway(**python_installer)

    notice = blocked(await manager.install_packages(["lab-app"]))
    upstream.add_wheel("lab-native", "0.9")
    older = await manager.install_packages(["lab-app"])

    assert receipt(older) == ["lab-app 1.0", "lab-native 0.9"]
    assert "lab-native: 1.0" in notice and "install_scripts: false" in notice and older.notice is None


@pytest.mark.parametrize("ecosystem", ["python", "node"])
@pytest.mark.parametrize(
    ("rule", "key"),
    [
        (AGE, "min_release_age (7d)"),
        ({"deny": {"python": ["lab-lib==2.1.0"], "node": ["lab-lib@2.1.0"]}}, "package_install.deny"),
    ],
    ids=["age", "deny"],
)
async def test_a_dependency_that_was_pushed_down_is_named_to_the_operator_alone(
    gateway, upstream, audit_log, ecosystem, rule, key
):
    upstream.add_wheel("lab-app", "1.0.0", ["lab-lib"])
    upstream.add_npm("lab-app", "1.0.0", dependencies={"lab-lib": "*"})
    upstream.add_wheel("lab-lib", "3.0rc1")
    upstream.add_npm("lab-lib", "3.0.0-rc.1", tag="next")
    for version, age in [("2.0.0", 30), ("2.1.0", 1)]:
        upstream.add_wheel("lab-lib", version, age=age)
        upstream.add_npm("lab-lib", version, age=age)

    result = await gateway(rule, sandbox=audit_log.keys, **UV).install_packages(
        ["lab-app"], ecosystem=ecosystem
    )

    assert receipt(result) == ["lab-app 1.0.0", "lab-lib 2.0.0"]
    (event,) = audit_log.events("package_blocked")
    assert (
        event["package"] == "lab-lib"
        and f"2.1.0 hidden by {key}" in event["reason"]
        and result.notice is None
    )


@pytest.mark.parametrize("ecosystem", ["python", "node"])
async def test_a_rule_that_changed_nothing_gives_no_notice(gateway, upstream, logs, ecosystem):
    upstream.add_wheel("lab-app", "1.0.0", ["lab-capped<2", "lab-plain"])
    needs = {"dependencies": {"lab-capped": "^1", "lab-plain": "*"}, "optionalDependencies": {"lab-aix": "1"}}
    upstream.add_npm("lab-app", "1.0.0", scripts={"test": "false", "prepare": "false"}, **needs)
    upstream.add_npm("lab-aix", "1.0.0", os=["aix"], age=1)
    for name, version, age in [
        ("lab-app", "2.0.0", 1),
        ("lab-capped", "1.0.0", 30),
        ("lab-capped", "2.0.0", 1),
        ("lab-plain", "0.1.0", 90),
        ("lab-plain", "1.0.0", 30),
    ]:
        upstream.add_wheel(name, version, age=age)
        upstream.add_npm(name, version, age=age)
    upstream.add_source("lab-plain", "1.0.0")
    upstream.add_wheel("lab-plain", "2.0rc1", age=1)
    upstream.add_wheel("lab-plain", "1.1", age=1, yanked="broken")
    upstream.add_wheel("lab-plain", "1.2", age=1, **{"requires-python": ">=4"})
    upstream.add_wheel("lab-plain", "1.3", age=1, tag="py3-none-win_amd64")
    upstream.add_npm("lab-plain", "2.0.0-rc.1", age=1, tag="next")
    manager = gateway(AGE | {"deny": {"python": ["lab-plain<1"], "node": ["lab-plain@<1"]}}, **UV)

    result = await manager.install_packages(
        ["lab-app@1" if ecosystem == "node" else "lab-app<2"], ecosystem=ecosystem
    )

    assert receipt(result) == ["lab-app 1.0.0", "lab-capped 1.0.0", "lab-plain 1.0.0"]
    assert (result.notice, logs("ak.sandbox.installs")) == (None, [])


async def test_a_failure_that_no_rule_caused_gives_no_notice(gateway, upstream):
    upstream.add_wheel("lab-app", "1.0")
    upstream.add_wheel("lab-app", "2.0", age=1)

    assert blocked(await gateway(AGE, **UV).install_packages(["lab-app>=9"])) is None


@pytest.mark.parametrize(
    ("rule", "key"),
    [(AGE, "min_release_age"), ({"deny": {"node": ["lab-binding"]}}, "package_install.deny")],
    ids=["age", "deny"],
)
async def test_an_optional_package_that_a_rule_left_out_is_named(gateway, upstream, rule, key):
    upstream.add_npm("lab-app", "1.1.0", optionalDependencies={"lab-binding": "1.1.0"})
    upstream.add_npm("lab-binding", "1.0.0", os=["linux"])
    upstream.add_npm("lab-binding", "1.1.0", os=["linux"], age=1)

    result = await gateway(rule).install_packages(["lab-app"], ecosystem="node")

    assert receipt(result) == ["lab-app 1.1.0"] and "lab-binding: " in result.notice and key in result.notice


@pytest.mark.parametrize(
    "fields",
    [
        {"scripts": {"postinstall": "false"}, "hasInstallScript": True},
        {"scripts": {"preinstall": "false"}},
        {"members": {"binding.gyp": "{}"}},
    ],
    ids=["flagged", "unflagged", "gyp"],
)
async def test_a_skipped_script_is_named_once(gateway, upstream, fields):
    upstream.add_npm("lab-app", "1.0.0", dependencies={"lab-native": "1"})
    upstream.add_npm("lab-native", "1.0.0", **fields)
    upstream.add_npm("lab-later", "1.0.0")
    manager = gateway()

    result = await manager.install_packages(["lab-app"], ecosystem="node")
    later = await manager.install_packages(["lab-later"], ecosystem="node")

    assert len(receipt(result)) == 2 and "lab-native" in result.notice and "install_scripts" in result.notice
    assert "lab-app" not in result.notice and later.notice is None


async def test_the_receipt_does_not_depend_on_what_the_installer_prints(
    gateway, upstream, any_python_installer
):
    digest = upstream.add_wheel("calver", "2024.01.05", ["lab-words"])
    upstream.add_wheel("calver", "2024.02.01", ["lab-words>=9"])
    upstream.add_wheel("lab-words", "1.0+Local.1")
    quiet = [*any_python_installer["package_installers"]["python"], "-q"]
    manager = gateway(**installers.block(python=quiet))

    result, again = [await manager.install_packages(["calver"]) for _ in range(2)]

    assert receipt(result) == ["calver 2024.01.05", "lab-words 1.0+Local.1"]
    assert result.installed[0].hash == digest
    assert (receipt(again), result.notice, again.notice) == ([], None, None)


async def test_the_log_has_what_was_served_however_the_install_ended(gateway, upstream, logs):
    upstream.add_npm("lab-app", "1.0.0", dependencies={"lab-slow": "1"})
    upstream.add_npm("lab-slow", "1.0.0")
    upstream.add_wheel("lab-broken", "1.0", files={"lab_broken-1.0.dist-info/WHEEL": "Wheel-Version: 9.0"})
    upstream.faults["/files/lab-slow"] = "hang"
    manager = gateway()
    call = asyncio.create_task(manager.install_packages(["lab-app"], ecosystem="node"))
    (file,) = await asyncio.to_thread(wait_until, lambda: logs("ak.sandbox.installs.files", logging.INFO))

    call.cancel()
    await asyncio.gather(call, return_exceptions=True)
    await asyncio.to_thread(wait_until, lambda: records(logs))
    upstream.faults.clear()
    repeated = await manager.install_packages(["lab-app"], ecosystem="node")
    await manager.install_packages(["lab-broken"])

    assert receipt(repeated) == ["lab-app 1.0.0", "lab-slow 1.0.0"] and repeated.installed[0].hash in file
    assert records(logs) == [
        ("Sandbox install interrupted", ["lab-app"], []),
        ("Sandbox packages installed", ["lab-app", "lab-slow"], ["lab-app", "lab-slow"]),
        ("Sandbox install failed", ["lab-broken"], []),
    ]


async def test_an_installer_that_fails_late_leaves_nothing_and_the_log_has_what_it_was_served(
    gateway, upstream, logs
):
    upstream.add_wheel("lab-app", "1.0")
    late = ["sh", "-c", '"$@"; exit 1', "sh", *installers.UV]

    result = await gateway(**installers.block(python=late)).install_packages(["lab-app"])

    assert (result.exit_code, result.installed) == (1, []) and "was undone" in result.notice
    assert records(logs) == [("Sandbox install failed", ["lab-app"], [])]


@pytest.mark.parametrize("ecosystem", ["python", "node"])
async def test_the_operator_is_warned_of_a_denied_dependency(gateway, upstream, logs, ecosystem):
    upstream.add_wheel("lab-app", "1.0", ["bad-lib"])
    upstream.add_npm("lab-app", "1.0.0", dependencies={"bad-lib": "*"})
    manager = gateway({"deny": {ecosystem: ["bad-*"]}}, **UV)

    assert "bad-lib: blocked" in blocked(await manager.install_packages(["lab-app"], ecosystem=ecosystem))

    (warning,) = logs("ak.sandbox.installs")
    assert warning.startswith("Sandbox package blocked:") and "package=bad-lib" in warning
    assert "profile=default" in warning and "deny" in warning


@pytest.mark.parametrize("ecosystem", ["python", "node"])
async def test_the_reply_to_a_large_install_is_short_and_starts_with_what_was_asked(
    gateway, upstream, logs, ecosystem
):
    names = [f"lab-part-{number}" for number in range(50)]
    for name, needs in [("lab-zed", names), *((name, []) for name in names)]:
        # A wheel this large gets a progress bar from pip. npm warns of each deprecated package.
        upstream.add_wheel(name, "1.0", needs, files={"padding": "x" * 600_000} if needs else None)
        upstream.add_npm(
            name, "1.0.0", dependencies=dict.fromkeys(needs, "1"), deprecated='"caf\u00e9" ' * 20
        )
    gateway()

    text = await tools.install_packages(["lab-zed"], ecosystem)

    reply = json.loads(text)
    assert len(text) <= 3000 and "\u2501" not in reply["stdout"] + reply["stderr"]
    assert (
        reply["exit_code"],
        reply.get("installed_count", len(reply["installed"])),
        reply.get("notice"),
    ) == (0, 51, None)
    assert reply["installed"][0]["name"] == "lab-zed"
    assert {tuple(line) for line in reply["installed"]} == {("name", "version")}
    assert len(records(logs)[0][2]) == 51


async def test_a_reply_with_many_notices_is_short_too(gateway, upstream):
    names = [f"lab-{'long-' * 20}{number}" for number in range(40)]
    upstream.add_wheel("lab-app", "1.0", names)
    for name in names:
        upstream.add_wheel(name, "1.0")
        upstream.add_wheel(name, "2.0", age=1)
    gateway(AGE, **UV)

    text = await tools.install_packages(["lab-app", *names])

    reply = json.loads(text)
    assert len(text) <= 3000 and "min_release_age" in reply["notice"]
    assert (reply["exit_code"], reply["installed"][0]["name"]) == (0, "lab-app")


async def test_an_import_name_gets_a_hint(gateway, upstream):
    upstream.add_source("sklearn", "0.0")  # The real one is a source archive that only fails.
    manager = gateway(**UV)
    hints = {"PIL": "pillow", "sklearn": "scikit-learn", "cv2": "opencv-python", "yaml": "pyyaml"}

    for name, hint in (hints | dict.fromkeys(["json", "sqlite3"], "standard library")).items():
        assert hint in blocked(await manager.install_packages([name])).lower()


@pytest.mark.parametrize("undated", [0, 1])
async def test_a_young_release_and_one_with_no_date_are_both_named(gateway, upstream, undated):
    for version in ("1.0", "2.0"):
        upstream.add_wheel("lab-lib", version, age=1)
    del upstream.projects["lab-lib"][undated]["upload-time"]

    result = await gateway({"min_release_age": "7d"}).install_packages(["lab-lib"])

    assert result.exit_code != 0 and "hidden by min_release_age (7d)" in result.notice
    assert "1.0" in result.notice and "2.0" in result.notice and "date" in result.notice
