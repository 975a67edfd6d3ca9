"""Made-up records in the forms that real databases have, and releases that are flagged once they are installed."""

import json

import pytest

from lab import installers
from lab.osv import CRITICAL, record

RELEASES = ["1.0.0", "2.6.0", "2.7.0"]
RATED = {"severity": "HIGH"}
INSPECTOR = [
    {"type": "EVIDENCE", "url": "https://inspector.mirror.example.com/project/lab-lib/2.6.0/packages/a"}
]


def flagged(*events, **fields):
    return record(fields.pop("id", "PYSEC-1"), "lab-lib", *events, **fields)


@pytest.fixture
def hidden(gateway, upstream, osv, explain):
    async def hidden(records, advisories, ecosystem="python", kind="exports"):
        for version in RELEASES:
            upstream.add_both("lab-lib", version)
        osv.publish(*records)
        gateway({"advisories": advisories} if advisories is not None else {}, **osv.source(kind))
        return await explain("lab-lib", ecosystem)

    return hidden


@pytest.mark.parametrize(
    ("ecosystem", "end", "expected"),
    [
        ("python", "last_affected 2.6.0-cu124", RELEASES[:2]),
        ("python", "last_affected 2.6.0-NA", RELEASES[:2]),
        ("python", "fixed 2.6.0-n653", RELEASES[:1]),
        ("python", "last_affected 1.0.0-alpha\\.33", RELEASES[:1]),
        ("node", "last_affected 2.6", RELEASES[:2]),
    ],
)
async def test_an_end_that_is_no_version_is_its_leading_release(hidden, ecosystem, end, expected):
    assert await hidden([flagged("introduced 0", end, **RATED)], {}, ecosystem) == expected


@pytest.mark.parametrize("kind", ["api", "exports"])
async def test_a_rated_record_decides_for_an_alias_that_was_never_closed(hidden, kind):
    open_ended = flagged("introduced 0", versions=RELEASES, aliases=["GHSA-1"])
    rated = flagged("introduced 0", "fixed 2.7.0", id="GHSA-1", **RATED)

    assert await hidden([open_ended, rated], {}, kind=kind) == RELEASES[:2]


async def test_each_rated_record_has_its_own_ranges(hidden):
    wide = flagged("introduced 0", aliases=["GHSA-1"], severity="LOW")
    narrow = flagged(versions=["2.6.0"], id="GHSA-1") | {"severity": [{"score": CRITICAL}]}

    assert await hidden([wide, narrow], {}) == ["2.6.0"]


async def test_an_advisory_that_nothing_rates_blocks_and_a_source_is_enough(hidden):
    assert await hidden([flagged(versions=["2.6.0"])], None) == ["2.6.0"]


@pytest.mark.parametrize(
    ("fields", "is_malware"),
    [
        ({"summary": "Three releases of lab-lib contained password stealing malware"}, True),
        ({"summary": "lab-lib 2.6.0 had an obfuscated loader", "references": INSPECTOR}, True),
        ({"details": "The lab-lib project on Index was taken over, and now steals keys."}, True),
        ({"details": "lab-lib 2.6.0 included a code execution backdoor."}, True),
        ({"summary": "Path traversal in the malware scanner of lab-lib"}, False),
        ({"summary": "lab-lib runs malicious code from a crafted file"}, False),
        ({"details": "A crafted model lets an attacker install a backdoor."}, False),
    ],
)
async def test_malware_is_known_by_what_its_record_says(hidden, fields, is_malware):
    assert await hidden([flagged(versions=["2.6.0"], **fields)], "malware") == ["2.6.0"] * is_malware


async def test_a_slow_api_is_waited_for(hidden, osv):
    osv.delay, osv.page_size = 17, None

    assert await hidden([flagged(versions=["2.6.0"])], {}, kind="api") == ["2.6.0"]
    assert osv.asked == ["lab-lib"]


@pytest.mark.parametrize(
    ("page", "reason"),
    [
        ({"project-status": {"status": "quarantined"}}, "quarantined"),
        ({"meta": {"api-version": "2.0"}}, "api-version"),
    ],
)
async def test_a_page_that_forbids_its_use_is_refused(gateway, upstream, page, reason):
    upstream.add_wheel("lab-lib", "1.0")
    body = json.dumps({"meta": {"api-version": "1.4"}, "files": upstream.projects["lab-lib"]} | page)
    upstream.pages["/simple/lab-lib/"] = (body.encode(), "application/vnd.pypi.simple.v1+json")

    result = await gateway().install_packages(["lab-lib"])

    assert result.exit_code != 0 and reason in result.notice and upstream.downloads() == []


async def test_a_release_that_is_flagged_once_installed_is_replaced(gateway, upstream, osv, each_provider):
    for version in ("1.0", "2.0"):
        upstream.add_wheel("lab-lib", version)
    upstream.add_wheel("lab-app", "1.0", ["lab-lib"])
    upstream.add_wheel("lab-apart", "1.0")
    manager = gateway(backend=each_provider, **osv.source("exports"))
    assert (await manager.install_packages(["lab-app"])).exit_code == 0
    # Malware would be recalled before the install.
    osv.publish(record("GHSA-1", "lab-lib", versions=["2.0"], severity="HIGH"))

    apart, again = [await manager.install_packages([name]) for name in ("lab-apart", "lab-app")]

    assert (apart.exit_code, apart.notice) == (0, None)
    assert (again.exit_code, [(line.name, line.version) for line in again.installed]) == (
        0,
        [("lab-lib", "1.0")],
    )
    assert "GHSA-1" in again.notice and "was replaced" in again.notice
    assert "no clean release" not in again.notice


@pytest.mark.parametrize("ecosystem", ["python", "uv", "node"])
async def test_an_install_that_cannot_do_without_it_fails_and_names_the_advisory(
    gateway, upstream, osv, ecosystem
):
    upstream.add_both("lab-lib", "2.0.0")
    upstream.add_both("lab-app", "1.0.0", ["lab-lib"])
    block = installers.block(python=installers.UV) if ecosystem == "uv" else {}
    manager, ecosystem = gateway(**osv.source("exports"), **block), ecosystem.replace("uv", "python")
    assert (await manager.install_packages(["lab-app"], ecosystem=ecosystem)).exit_code == 0
    osv.publish(record("GHSA-1", "lab-lib", versions=["2.0.0"], severity="HIGH"))

    result = await manager.install_packages(["lab-app"], ecosystem=ecosystem)

    assert result.exit_code != 0 and "GHSA-1" in result.notice and "still in the sandbox" in result.notice
