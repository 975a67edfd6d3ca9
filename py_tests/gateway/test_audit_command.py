"""Installs in the audit log, `ak-sandbox audit`, and what `explain --live` and `check` say of advisories."""

import asyncio
import gzip
import json
import logging

import pytest
from click.testing import CliRunner
from test_advisories import ON, UV, publish_app

from ak_sandbox.cli import main
from lab.app import reset_host
from lab.osv import record
from lab.servers import wait_until


@pytest.fixture
def cli(app):
    """Runs the command in this process, on the application's config. Its event loop needs a thread."""

    async def run(*arguments, **options):
        await app.close()
        level = logging.getLogger("ak.sandbox").level
        result = await asyncio.to_thread(
            CliRunner().invoke, main, list(map(str, arguments)), catch_exceptions=False, **options
        )
        logging.getLogger("ak.sandbox").setLevel(level)
        reset_host()
        return result.exit_code, json.loads(result.stdout) if "--json" in arguments else result.output

    return run


async def test_an_install_is_recorded_with_its_receipt_and_what_was_blocked(
    gateway, upstream, osv, audit_log
):
    publish_app(upstream, "1.0.0", "1.1.0")
    osv.publish(
        record("MAL-1", "lab-lib", versions=["1.1.0"]),
        record("GHSA-1", "lab-mid", "introduced 0", severity="CRITICAL", aliases=["CVE-1"]),
    )
    manager = gateway({"advisories": {"ignore": "CVE-1"}}, sandbox=audit_log.keys, **osv.source("api"), **UV)

    result = await manager.install_packages(["lab-app"])

    _, block, install = audit_log.events()
    assert block.items() >= {"event": "package_blocked", "package": "lab-lib", "version": "1.1.0"}.items()
    assert (block["rule"], block["advisories"], block["agent"]) == ("advisories", ["MAL-1"], "agent")
    assert "the nearest clean release is 1.0.0" in block["reason"]
    assert (
        install["installed"] == [line.model_dump() for line in result.installed] and "served" not in install
    )
    lesser = {"id": "GHSA-1", "severity": "critical", "ignored": True}
    assert install["advisories"] == [{"name": "lab-mid", "version": "1.0.0", "advisories": [lesser]}]


@pytest.mark.parametrize("kind", ["api", "exports"])
async def test_it_says_who_installed_what_is_flagged_today(app, gateway, upstream, osv, audit_log, cli, kind):
    publish_app(upstream, "1.0.0", "1.1.0")
    manager = gateway(ON, sandbox=audit_log.keys, **osv.source(kind), **UV)
    for spec, ecosystem in [("lab-app", "python"), ("lab-lib==1.0.0", "python"), ("lab-lib", "node")]:
        app.new_user()
        await manager.install_packages([spec], ecosystem=ecosystem)
    code, report = await cli("audit", "--json")
    assert (code, report["checked"], report["blocked"], report["warnings"]) == (0, 5, [], [])
    audit_log.path.rename(f"{audit_log.path}.1")

    osv.publish(record("MAL-1", "lab-lib", versions=["1.1.0"]))
    gateway(ON | {"deny": {"python": ["lab-mid"]}}, sandbox=audit_log.keys, **osv.source(kind))
    code, report = await cli("audit", "--json")

    first, _, third = (conversation.id for conversation in app.conversations[1:4])
    assert code == 1 and [
        (row["name"], row["reason"], row["ak_session_id"]) for row in report["blocked"]
    ] == [
        ("lab-lib", "advisory MAL-1 (malware)", third),
        ("lab-lib", "advisory MAL-1 (malware)", first),
        ("lab-mid", "package_install.deny (lab-mid)", first),
    ]
    code, text = await cli("audit")
    assert code == 1 and "lab-lib 1.1.0 (node, profile default): advisory MAL-1 (malware)" in text
    assert f"ak_session_id={third}" in text and "(since removed)" in text and "3 of 5" in text


async def test_an_install_that_was_cut_short_counts_for_all_that_it_was_served(
    gateway, upstream, osv, audit_log, cli, workdir
):
    upstream.add_wheel("lab-lib", "1.0")
    installer = ["sh", "-c", 'pip download -q "$@"; sleep 99', "pip"]
    block = {
        "package_installers": {"python": installer},
        "package_registries": {"python": upstream.registries["python"]},
    }
    manager = gateway(
        ON | {"ecosystems": ["python"]}, sandbox=audit_log.keys, **osv.source("exports"), **block
    )
    install = asyncio.create_task(manager.install_packages(["lab-lib"]))
    await asyncio.to_thread(wait_until, lambda: any(workdir.rglob("lab_lib*.whl")))
    install.cancel()
    await asyncio.wait([install])
    osv.publish(record("MAL-1", "lab-lib", "introduced 0"))

    code, report = await cli("audit", "--json")

    assert (code, [row["how"] for row in report["blocked"]]) == (1, ["served"])


def event(**fields):
    line = {"v": 1, "time": "t", "event": "install_packages", "profile": "default", "outcome": "succeeded"}
    installed = {"ecosystem": "python", "installed": [{"name": "lab-lib", "version": "1.0", "hash": "x"}]}
    return json.dumps(line | installed | fields, separators=(",", ":")) + "\n"


async def test_rotated_damaged_and_foreign_logs(gateway, osv, cli, tmp_path):
    osv.publish(record("MAL-1", "lab-lib", "introduced 0"))
    gateway(ON | {"deny": {"python": ["lab-asked<2"]}}, **osv.source("exports"))
    (old := tmp_path / "audit.1.gz").write_bytes(gzip.compress(event(agent="old", profile="gone").encode()))
    log = (
        "text "
        + event(agent="\x1b[2Jnew")
        + '{"v":1,"ti\n\n{"v":0}\n'
        + event(installed=None, sandbox_id="s", packages=["lab-asked==1"])
    )

    code, text = await cli("audit", old, "-", input=log)

    assert code == 1 and "agent=old" in text and "new" in text and "\x1b" not in text
    for warning in (
        "2 lines are not events",
        "1 installs did not go through the gateway",
        "the profile is gone",
        '"lab-asked==1" (python',
    ):
        assert warning in text
    for log, reason in [
        (event(v=2), "later format"),
        (event(event="x") + event()[:90], "1 installs' lines are damaged"),
        ("INFO started\n", "none of its lines"),
    ]:
        code, text = await cli("audit", "-", input=log)
        assert code == 1 and reason in text
    assert (await cli("audit"))[0] == 2

    (osv.folder / "PyPI/all.zip").unlink()
    code, report = await cli("audit", "--json", old)
    assert (code, report["ok"]) == (1, False) and "all.zip is missing" in report["errors"][0]


async def test_explain_live_shows_each_release_with_the_rule_that_hides_it(gateway, upstream, osv, cli):
    for version, age in [("1.0", 99), ("1.1", 99), ("1.2", 99), ("1.3", 1)]:
        upstream.add_wheel("lab-lib", version, age=age)
    osv.publish(
        record("MAL-1", "lab-lib", versions=["1.2"]),
        record("GHSA-1", "lab-lib", versions=["1.1"], severity="LOW"),
    )
    gateway(ON | {"min_release_age": "7d", "deny": {"python": ["lab-lib<1.1"]}}, **osv.source("api"))

    code, report = await cli("explain", "--live", "--json", "lab-lib", "lab-lib>1.1", "lab-absent")

    whole, narrow, absent = report["specs"]
    rules = {"1.0": "deny", "1.1": None, "1.2": "advisories", "1.3": "min_release_age"}
    assert {release["version"]: release["rule"] for release in whole["releases"]} == rules
    assert (code, whole["accepted"], whole["picked"]) == (1, True, "1.1")
    assert (narrow["accepted"], narrow["rule"], len(narrow["releases"])) == (
        False,
        "advisories, min_release_age",
        2,
    )
    assert not absent["accepted"] and "no such package" in absent["reason"]
    osv.publish(record("MAL-2", "lab-removed", "introduced 0"))
    assert "covered by MAL-2 (malware)" in (await cli("explain", "--live", "lab-removed"))[1]
    code, text = await cli("explain", "--live", "lab-lib")
    assert (
        code == 0 and "served; it has GHSA-1 (low)" in text and "hidden by advisory MAL-1 (malware)" in text
    )
    assert upstream.downloads() == []


async def test_check_names_every_rule_and_tries_the_source(gateway, upstream, osv, audit_log, cli):
    upstream.add_wheel("pip", "1.0")
    url = upstream.registries["python"]
    rules = {
        "min_project_age": "30d",
        "min_release_age_exempt": {"python": "acme-*"},
        "approver": "lab.plugins.Desk",
    }
    rules |= {"ecosystems": ["python"], "advisories": {"ignore": ["CVE-1"]}}
    registries = {"python": [{"url": url, "packages": ["acme-*"]}, url]}
    source = osv.url.replace("//", "//user:secret@")
    gateway(rules, sandbox=audit_log.keys, package_registries=registries, package_advisories=source)

    code, text = await cli("check")

    assert code == 0 and "secret" not in text and osv.asked == []
    for claim in [
        "approver: lab.plugins.Desk; min_project_age: 30d; min_release_age_exempt: [acme-*]",
        "advisories: high and worse, unrated ones too, ignoring [CVE-1], not asked of [acme-*]",
        "advisories from 127.0.0.1",
        f"audit_log: {audit_log.path}",
    ]:
        assert claim in text
    osv.faults["ak-sandbox-check"] = 400
    code, text = await cli("check", "--live")
    assert (
        code == 1
        and "failed: the python advisories can be read: package_advisories cannot be used: it answered 400"
        in text
    )


async def test_a_release_whose_script_ran_or_whose_sandbox_was_replaced_is_still_found(
    app, gateway, upstream, osv, audit_log, cli
):
    upstream.add_npm("lab-lib", "1.0.0", scripts={"postinstall": "exit 1"})
    manager = gateway(
        ON | {"allow_scripts": {"node": ["lab-lib"]}}, sandbox=audit_log.keys, **osv.source("exports")
    )
    assert (await manager.install_packages(["lab-lib"], ecosystem="node")).installed == []
    with audit_log.path.open("a") as log:
        log.write(
            event(
                event="sandbox_removed", sandbox_id=manager.list_sessions()[0].sandbox_id, replaced_by="new"
            )
        )
    osv.publish(record("MAL-1", "lab-lib", "introduced 0"))

    code, report = await cli("audit", "--json")

    assert (code, [(row["how"], row["sandbox_id"], row["is_removed"]) for row in report["blocked"]]) == (
        1,
        [("served", "new", False)],
    )
