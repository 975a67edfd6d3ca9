"""Releases that advisories cover are hidden, from real pip, uv and npm."""

import json

import pytest
from test_installs import blocked, receipt

from lab import installers
from lab.osv import CRITICAL, record
from lab.projects import SEALED, put

ON = {"advisories": {"block": "high"}}
UV = installers.block(python=installers.UV)
BOTH = pytest.mark.parametrize("ecosystem", ["python", "node"])


def publish_app(upstream, *versions):
    upstream.add_both("lab-app", "1.0.0", ["lab-mid"])
    upstream.add_both("lab-mid", "1.0.0", ["lab-lib"])
    for version in versions:
        upstream.add_both("lab-lib", version)


@BOTH
@pytest.mark.parametrize("kind", ["api", "exports"])
async def test_a_dependency_whose_newest_release_is_malware_installs_at_its_last_clean_one(
    gateway, upstream, osv, logs, ecosystem, kind
):
    publish_app(upstream, "1.0.0", "1.1.0", "1.2.0")
    osv.publish(
        record("GHSA-old", "lab-lib", "introduced 0", "fixed 1.1.0", severity="HIGH"),
        record("GHSA-mild", "lab-lib", "introduced 0", severity="LOW"),
        record("MAL-1", "lab-lib", versions=["1.2.0"]),
    )

    result = await gateway(ON, **osv.source(kind)).install_packages(["lab-app"], ecosystem=ecosystem)

    assert receipt(result) == ["lab-app 1.0.0", "lab-lib 1.1.0", "lab-mid 1.0.0"]
    told = "1.2.0 hidden by advisory MAL-1 (malware), so 1.1.0 was installed, and the nearest clean release is 1.1.0"
    assert result.notice is None
    block, lesser = logs("ak.sandbox.installs")
    assert block.startswith("Sandbox package blocked") and block.endswith(told)
    assert lesser.endswith("package=lab-lib version=1.1.0 count=1 advisories=GHSA-mild (low)")
    assert not any("1.2.0" in path for path in upstream.downloads())


async def test_it_holds_in_a_container_with_no_network(gateway, upstream, osv, docker):
    publish_app(upstream, "1.0.0", "1.1.0")
    osv.publish(record("MAL-1", "lab-lib", versions=["1.1.0"]))
    manager = gateway(ON, backend=docker, policy=SEALED, hardened=True, **osv.source("exports"))

    for ecosystem in ("python", "node"):
        assert "lab-lib 1.0.0" in receipt(await manager.install_packages(["lab-app"], ecosystem=ecosystem))


@BOTH
async def test_a_release_that_is_cached_or_locked_is_hidden_once_it_is_flagged(
    app, gateway, upstream, osv, ecosystem
):
    for version in ("1.0.0", "1.1.0", "1.2.0"):
        upstream.add_both("lab-lib", version)
    root = {"dependencies": {"lab-lib": "^1"}}
    lock = {
        "": root,
        "node_modules/lab-lib": upstream.lock_entry("lab-lib", "1.1.0", upstream.registries["node"]),
    }
    digest = upstream.projects["lab-lib"][1]["hashes"]["sha256"]
    project = {
        "python": {"requirements.txt": f"lab-lib==1.1.0 --hash=sha256:{digest}"},
        "node": {"package.json": root, "package-lock.json": {"lockfileVersion": 3, "packages": lock}},
    }[ecosystem]
    manager = gateway(ON, **osv.source("exports"), **UV)
    await put(manager, project)
    assert receipt(await manager.install_project()) == ["lab-lib 1.1.0"]

    osv.publish(record("MAL-1", "lab-lib", versions=["1.1.0"]))
    app.new_user()
    await put(manager, project)

    notice = blocked(await manager.install_project())
    assert (
        "1.1.0 hidden by advisory MAL-1 (malware), and the nearest clean releases are 1.0.0 and 1.2.0"
        in notice
    )


@pytest.mark.parametrize(
    "declared",
    [{"dependencies": {"lab-lib": "*"}, "bundleDependencies": ["lab-lib"]}, {}],
    ids=["declared", "undeclared"],
)
async def test_a_release_that_bundles_a_flagged_one_is_hidden(gateway, upstream, osv, declared):
    for version in ("1.0.0", "2.0.0"):
        inner = {"node_modules/lab-lib/package.json": json.dumps({"name": "lab-lib", "version": version})}
        fixture = {"test/node_modules/lab-lib/package.json": json.dumps({"version": "2.0.0"})}
        upstream.add_npm("lab-app", version, members=inner | ({} if declared else fixture), **declared)
    osv.publish(record("MAL-1", "lab-lib", versions=["2.0.0"]))

    result = await gateway(ON, **osv.source("api")).install_packages(["lab-app"], ecosystem="node")

    assert receipt(result) == ["lab-app 1.0.0", "lab-lib 1.0.0"]
    assert "2.0.0 hidden by advisory MAL-1 (malware) against lab-lib@2.0.0, which it bundles" in result.notice


async def test_a_build_is_not_reused_once_its_tool_is_flagged(app, gateway, upstream, osv, docker):
    for version in ("1.0", "2.0"):
        upstream.add_wheel("lab-tool", version)
    code = "import importlib.metadata as m; FACTS['tool'] = m.version('lab-tool')"
    upstream.add_buildable("lab-app", "1.0", code, tools=["lab-tool"])
    manager = gateway(
        ON | {"build_from_source": True}, backend=docker, policy=SEALED, **osv.source("exports")
    )

    for expected in ("2.0", "1.0"):
        app.new_user()
        receipt(await manager.install_packages(["lab-app"]))
        built = await manager.execute(code="import lab_app; print(lab_app.FACTS['tool'])")
        assert built.stdout == f"{expected}\n"
        osv.publish(record(f"MAL-{expected}", "lab-tool", versions=["2.0"]))


@BOTH
async def test_the_age_rule_is_named_when_it_hides_the_only_fix(app, gateway, upstream, osv, ecosystem):
    upstream.add_both("lab-lib", "1.0.0")
    upstream.add_both("lab-lib", "1.0.1", age=1)
    osv.publish(record("GHSA-1", "lab-lib", "introduced 0", "fixed 1.0.1", severity="CRITICAL"))
    rules, block = ON | {"min_release_age": "7d"}, osv.source("exports") | UV

    notice = blocked(await gateway(rules, **block).install_packages(["lab-lib"], ecosystem=ecosystem))

    assert (
        "1.0.0 hidden by advisory GHSA-1 (critical), and min_release_age (7d) hides 1.0.1, which mends it"
        in notice
    )
    assert "min_release_age_exempt" in notice
    await app.close()
    exempt = {"min_release_age_exempt": {"python": ["lab-lib==1.0.1"], "node": ["lab-lib@1.0.1"]}}
    result = await gateway(rules | exempt, **block).install_packages(["lab-lib"], ecosystem=ecosystem)
    assert (receipt(result), result.notice) == (["lab-lib 1.0.1"], None)


@BOTH
async def test_a_project_that_is_too_young_is_hidden_at_any_depth_unless_it_is_exempt(
    gateway, upstream, logs, ecosystem
):
    upstream.add_both("lab-old", "1.0.0", age=40)
    upstream.add_both("lab-old", "2.0.0", ["lab-own"], age=1)
    upstream.add_both("lab-own", "1.0.0", age=1)
    upstream.add_both("lab-app", "1.0.0", ["lab-squat"])
    upstream.add_both("lab-squat", "1.0.0", age=20)
    exempt = {"python": ["lab-ow*"], "node": ["lab-ow*"]}
    manager = gateway({"min_project_age": "30d", "min_release_age_exempt": exempt}, **UV)

    notice = blocked(await manager.install_packages(["lab-app"], ecosystem=ecosystem))
    result = await manager.install_packages(["lab-old"], ecosystem=ecosystem)

    assert "lab-squat: 1.0.0 hidden by min_project_age (30d)" in notice and "check the name" in notice
    assert (receipt(result), result.notice) == (["lab-old 2.0.0", "lab-own 1.0.0"], None)
    assert ["package=lab-squat" in line for line in logs("ak.sandbox.installs")] == [True]


async def test_a_project_with_no_dates_is_hidden_by_its_age_rule(gateway, upstream):
    upstream.add_wheel("lab-app", "1.0")
    upstream.remove_dates()

    notice = blocked(await gateway({"min_project_age": "30d"}, **UV).install_packages(["lab-app"]))

    assert "by min_project_age, since the registry gives no date" in notice and "dates_from" in notice


V2, V4 = "AV:N/AC:L/Au:N/C:P/I:P/A:P", "CVSS:4.0/AV:N/AC:L/AT:N/PR:N/UI:N/VC:L/VI:N/VA:N/SC:N/SI:N/SA:N"
RATED = [
    record("MAL-1", "lab-lib", versions=["1"]),
    record("GHSA-alias", "lab-lib", versions=["2"], aliases=["MAL-2"], severity="LOW"),
    record("GHSA-cwe", "lab-lib", versions=["3"], database_specific={"cwe_ids": ["CWE-506"]}),
    record("GHSA-title", "lab-lib", versions=["4"], summary="Malicious Package in lab-lib"),
    record("V3", "lab-lib", versions=["5"]) | {"severity": [{"type": "CVSS_V3", "score": CRITICAL}]},
    record("V2", "lab-lib", versions=["6"]) | {"severity": [{"type": "CVSS_V2", "score": V2}]},
    # It has its severity only by way of two other records.
    record("PYSEC-7", "lab-lib", versions=["7"], aliases=["CVE-7"]),
    record("OTHER-7", "lab-lib", aliases=["CVE-7", "GHSA-7"]),
    record("GHSA-7", "lab-lib", severity="HIGH"),
    record("V4", "lab-lib", versions=["8"]) | {"severity": [{"type": "CVSS_V4", "score": V4}]},
    record("PYSEC-unrated", "Lab_Lib", versions=["9"]),
    record("GHSA-low", "lab-lib", versions=["10"], severity="LOW"),
    record("MAL-withdrawn", "lab-lib", versions=["11"], withdrawn="2026-01-02T00:00:00Z"),
    record("MAL-npm", "lab-lib", versions=["12"], ecosystem="node"),
]


@pytest.mark.parametrize(
    ("advisories", "hidden"),
    [
        ("malware", range(1, 5)),
        ({"block": "Critical"}, range(1, 6)),
        (True, [*range(1, 8), 9]),
        ({"unrated": "moderate"}, range(1, 8)),
        ("moderate", range(1, 10)),
        ("any", range(1, 11)),
        ({"ignore": ["mal-2", "GHSA-7", "MAL-1"]}, [*range(3, 7), 9]),
    ],
    ids=str,
)
async def test_severities_aliases_and_ignore(gateway, upstream, osv, explain, advisories, hidden):
    for version in range(1, 13):
        upstream.add_wheel("lab-lib", f"{version}.0")
    osv.publish(*RATED)
    gateway({"advisories": advisories}, **osv.source("exports"))

    assert await explain("lab-lib") == [f"{version}.0" for version in hidden]


async def test_bounds_that_cannot_be_read_and_local_versions(gateway, upstream, osv, explain):
    for name in ("lab-listed", "lab-open", "lab-local"):
        for version in ("0.dev1", "1.0", "1.0+cpu", "2.0"):
            upstream.add_wheel(name, version)
    commits = record("MAL-git", "lab-local", "introduced 0", "fixed 9f1c")
    commits["affected"][0]["ranges"][0]["type"] = "GIT"
    osv.publish(
        record("MAL-1", "lab-listed", "introduced 0", "fixed 2019-09-12", versions=["0.dev1", "trunk"]),
        record("MAL-2", "lab-open", "introduced 1.0", "fixed 2019-09-12"),
        record("MAL-3", "lab-local", "introduced 0", "last_affected 1"),
        commits,
    )
    gateway(ON, **osv.source("api"))

    assert await explain("lab-listed") == ["0.dev1"]
    assert await explain("lab-open") == ["1.0", "1.0+cpu", "2.0"]
    assert await explain("lab-local") == ["0.dev1", "1.0", "1.0+cpu"]


@pytest.mark.parametrize(
    ("events", "listed", "hidden"),
    [
        ("introduced 2, fixed 3, introduced 1, fixed 2", [], "1 2"),
        ("last_affected 2, introduced 2", [], "2"),
        ("fixed 2, introduced 2", [], ""),
        ("introduced 1, fixed 2, introduced 2.x, fixed 4", [], "1 2 3"),
        ("introduced 1, fixed 2019-09-12, introduced 4", ["1"], "1 4 5"),
    ],
)
async def test_bounds_that_are_equal_or_unreadable_in_part(
    gateway, upstream, osv, explain, events, listed, hidden
):
    for version in "12345":
        upstream.add_wheel("lab-lib", version)
    odd = record("ODD", "lab-odd", summary="\ud800") | {"severity": [{"score": 7.5}, {}]}
    odd["affected"] += [{"package": {}, "ranges": [{"type": "GIT", "events": None}]}]
    osv.publish(record("MAL-1", "lab-lib", *events.split(", "), versions=listed), odd)
    gateway(ON, **osv.source("exports"))

    assert await explain("lab-lib") == hidden.split()


@pytest.mark.parametrize("kind", ["api", "exports"])
async def test_a_name_in_another_case_is_covered(gateway, upstream, osv, explain, kind):
    upstream.add_npm("Lab-Lib", "1.0.0")
    osv.publish(record("MAL-1", "lab-lib", "introduced 0"))
    gateway(ON, **osv.source(kind))

    assert await explain("Lab-Lib", "node") == ["1.0.0"]


async def test_malware_behind_another_advisory_is_named_and_a_pre_release_can_be_the_clean_one(
    gateway, upstream, osv
):
    for version in ("0.1b0", "0.2b0", "0.3b0"):
        upstream.add_wheel("lab-lib", version)
    osv.publish(
        record("MAL-1", "lab-lib", versions=["0.2b0"]),
        record("GHSA-1", "lab-lib", versions=["0.3b0"], severity="HIGH"),
    )

    result = await gateway(ON, **osv.source("exports"), **UV).install_packages(["lab-lib"])

    assert receipt(result) == ["lab-lib 0.1b0"] and "GHSA-1" in result.notice
    assert "0.2b0 hidden by advisory MAL-1 (malware), and the nearest clean release is 0.1b0" in result.notice
