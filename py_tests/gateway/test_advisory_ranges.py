"""Seeded ranges, against a plain reading of the OSV schema in which `packaging` and npm's `semver` order the versions."""

import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest
from packaging.version import Version

from lab.osv import NAMES, record
from lab.servers import unavailable

SEEDS = range(*map(int, os.environ.get("AK_ORACLE_SEEDS", "0:2").split(":")))
PACKAGES, RELEASES = 60, 25


def python_version(rng):
    release = ".".join(rng.choices(["0", "1", "2", "10"], k=rng.randint(1, 3)))
    optional = [["1!"], ["a1", "b2", "rc1", "rc10"], [".post1", ".post2"], [".dev0", ".dev3"]]
    epoch, *suffixes = (rng.choice(options) if rng.random() < 0.2 else "" for options in optional)
    return epoch + release + "".join(suffixes)


def node_version(rng):
    labels = ["0", "1", "10", "alpha", "beta", "Beta", "rc-1", "1a"]
    prerelease = "-" + ".".join(rng.choices(labels, k=rng.randint(1, 3))) if rng.random() < 0.4 else ""
    return ".".join(rng.choices(["0", "1", "2", "10"], k=3)) + prerelease


def python_order(versions):
    return {version: Version(version) for version in versions}


def node_order(versions):
    npm = Path(shutil.which("npm") or unavailable("npm is not installed")).resolve()
    script = """
        const semver = require(require.resolve("semver", {paths: [process.argv[1]]}));
        console.log(JSON.stringify(JSON.parse(require("fs").readFileSync(0)).sort(semver.compare)));
    """
    ordered = subprocess.check_output(
        ["node", "-e", script, npm.parent], input=json.dumps(versions), text=True
    )
    return {version: place for place, version in enumerate(json.loads(ordered))}


def random_range(rng, pool, order):
    ending = rng.choice(["fixed", "last_affected"])
    kinds = [
        "introduced",
        *rng.choices(["introduced", ending, ending, "limit"], [3, 3, 3, 1], k=rng.randrange(6)),
    ]
    special = {"introduced": "0", "limit": "*"}
    # The schema does not say in which order two events at one version come.
    bounds = rng.sample(list({order[version]: version for version in pool}.values()), len(kinds))
    events = [
        {kind: special[kind] if kind in special and rng.random() < 0.2 else bound}
        for kind, bound in zip(kinds, bounds, strict=True)
    ]
    rng.shuffle(events)
    return {"type": rng.choice(["ECOSYSTEM", "ECOSYSTEM", "SEMVER", "GIT"]), "events": events}


def is_affected(version, affected, order):
    def place(kind, bound):
        return (0,) if (kind, bound) == ("introduced", "0") else (1, order[bound])

    here = (1, order[version])
    for found in affected["ranges"]:
        events = [pair for event in found["events"] for pair in event.items()]
        limits = [bound for kind, bound in events if kind == "limit"]
        is_below = not limits or any(limit == "*" or here < (1, order[limit]) for limit in limits)
        state = False
        for kind, bound in sorted(
            (pair for pair in events if pair[0] != "limit"), key=lambda pair: place(*pair)
        ):
            if here > place(kind, bound) or (here == place(kind, bound) and kind != "last_affected"):
                state = kind == "introduced"
        if state and is_below and found["type"] != "GIT":
            return True
    return any(order[listed] == order[version] for listed in affected["versions"])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    ("ecosystem", "make", "sort"),
    [("python", python_version, python_order), ("node", node_version, node_order)],
)
async def test_ranges_hide_what_the_schema_says(gateway, upstream, osv, explain, seed, ecosystem, make, sort):
    rng, cases = random.Random(seed), {}
    pools = [sorted({make(rng) for _ in range(RELEASES)}) for _ in range(PACKAGES)]
    order = sort(sorted(set().union(*pools)))
    for number, pool in enumerate(pools):
        name = f"lab-{number}"
        for version in pool:
            if ecosystem == "python":
                upstream.list_file(name, f"lab_{number}-{version}-py3-none-any.whl", b"")
            else:
                upstream.add_npm(name, version)
        entries = [
            {
                "package": {"ecosystem": NAMES[ecosystem], "name": name},
                "versions": rng.sample(pool, rng.choice([0, 0, 2])),
                "ranges": [random_range(rng, pool, order) for _ in range(rng.randrange(3))],
            }
            for _ in range(rng.randint(1, 2))
        ]
        cases[name] = (pool, entries)
    osv.publish(
        *(record(f"MAL-{name}", name) | {"affected": entries} for name, (_, entries) in cases.items())
    )
    gateway({"advisories": "malware"}, **osv.source("exports"))

    mixed = 0
    for name, (pool, entries) in cases.items():
        expected = [version for version in pool if any(is_affected(version, one, order) for one in entries)]
        assert sorted(await explain(name, ecosystem)) == expected, entries
        mixed += 0 < len(expected) < len(pool)
    assert mixed > PACKAGES / 2
