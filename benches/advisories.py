"""Indexing a made-up export of 220,000 records, and what advisories add to an install of 250 packages."""

import asyncio
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ak_sandbox._calls import call
from ak_sandbox.cli import application
from ak_sandbox.deployment import profiles
from ak_sandbox.host import stock
from lab import installers
from lab.app import App
from lab.backends import Backend
from lab.osv import CRITICAL, Osv, record, write_exports
from lab.projects import output, put
from lab.servers import serve
from lab.upstream import Upstream
from memory import PeakGrowth
from projects import DIRECT, PACKAGES, publish

RECORDS, API_SECONDS = 220_000, 0.1
ROUNDS = int(os.environ.get("ROUNDS", "5"))


def about_the_install():
    """Every fifth package has three advisories, on releases that are not installed."""
    fields = {"severity": [{"type": "CVSS_V3", "score": CRITICAL}], "details": "text " * 200}
    return [
        record(f"GHSA-{number}-{minor}", f"lab-{number}", "introduced 0", f"fixed 1.{minor}.0") | fields
        for number in range(0, PACKAGES, 5)
        for minor in range(1, 4)
    ]


def malware(count):
    noise = random.Random(0)
    for number in range(count):
        fields = {"aliases": [f"GHSA-{noise.randbytes(6).hex()}"], "details": noise.randbytes(600).hex()}
        yield record(
            f"MAL-2026-{number}",
            f"made-up-{noise.randbytes(6).hex()}",
            "introduced 0",
            versions=["1.0.0"],
            **fields,
        )


async def open_export():
    """Run in a new process, as a worker that has just started. Prints the seconds and the peak growth of its first look-up."""
    config = application.load(None)
    provider, policy = profiles.provider("default"), stock.policy_of(config.profiles["default"])
    await call(provider._native.review, "node", [], policy)  # Starts the threads and the HTTP client.
    with PeakGrowth() as growth:
        began = time.perf_counter()
        (verdict,) = await call(provider._native.review, "node", [("lab-0", "1.0.0")], policy)
        seconds = time.perf_counter() - began
    assert verdict["rule"] == "advisories"
    print(json.dumps([seconds, growth.megabytes]))


def export_rows(app, profile):
    app.load(profile)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    (first, megabytes), *later = [
        json.loads(subprocess.check_output([sys.executable, __file__], env=environment)) for _ in range(6)
    ]
    again = statistics.median(seconds for seconds, _ in later)
    yield (
        f"Indexing {RECORDS:,} records",
        f"{first:.1f} s; peak growth {megabytes:.0f} MB",
        "200 MB",
        megabytes < 200,
    )
    yield (
        "Opening the index in another process",
        f"{again * 1000:.1f} ms ({first / again:.0f}x as fast)",
        "50x",
        first >= 50 * again,
    )


async def install_rows(app, profiles, what, files):
    """Each install has a new provider, so no answer of the API is cached."""

    async def install(profile):
        manager = app.start(profile)
        await put(manager, files)
        await output(manager, "true")
        began = time.perf_counter()
        result = await manager.install_project()
        seconds = time.perf_counter() - began
        assert (result.exit_code, len(result.installed)) == (0, PACKAGES), result
        await app.close()
        return seconds

    await install(profiles["none"])  # Fills the cache of files.
    timings = {way: [] for way in profiles}
    for _ in range(ROUNDS):
        for way, seconds in timings.items():
            seconds.append(await install(profiles[way]))
    medians = {way: statistics.median(seconds) for way, seconds in timings.items()}
    without = medians["none"]
    return [
        (
            f"{what}, with {way}",
            f"{medians[way]:.2f} s; without {without:.2f} s; {medians[way] / without:.2f}x",
            f"{target}x",
            medians[way] <= target * without,
        )
        for way, target in (("the export", 1.1), ("the API", 1.3))
    ]


def publish_wheels(upstream):
    names = [f"lab-{number}" for number in range(PACKAGES)]
    for number, name in enumerate(names):
        for version in ("1.0.0", "1.99.0"):
            upstream.add_wheel(name, version, names[DIRECT + 3 * number :][:3], with_metadata=True)
    return {"requirements.txt": "\n".join(names[:DIRECT])}


def measure():
    upstream = Upstream()
    with tempfile.TemporaryDirectory() as directory, serve(upstream.handler()) as upstream.url:
        app, osv = App(Path(directory, "app")), Osv(Path(directory, "osv"))
        os.environ["AK_CONFIG_PATH_OVERRIDE"] = str(app.directory / "config.yaml")
        osv.records, osv.delay, osv.page_size = about_the_install(), API_SECONDS, None
        write_exports(osv.folder, [*osv.records, *malware(RECORDS - len(osv.records) - 1)])
        block = {
            "package_installers": installers.ON_PATH,
            "package_registries": upstream.registries,
            "package_cache_dir": f"{directory}/cache",
        }
        with serve(osv.handler()) as osv.url:
            install = {"ecosystems": ["python", "node"]}
            on, local = {"package_install": install | {"advisories": "high"}}, Backend("local_subprocess")
            profiles = {
                "none": local.profile({"package_install": install}, **block),
                "the export": local.profile(on, **block, **osv.source("exports")),
                "the API": local.profile(on, **block, **osv.source("api")),
            }
            yield from export_rows(app, profiles["the export"])
            locked = publish(upstream)
            for what, files in [
                ("250 locked npm packages", locked),
                ("250 npm packages with no lock", {"package.json": locked["package.json"]}),
                ("250 wheels by pip, with no lock", publish_wheels(upstream)),
            ]:
                yield from asyncio.run(install_rows(app, profiles, what, files))
        del os.environ["AK_CONFIG_PATH_OVERRIDE"]


if __name__ == "__main__":
    asyncio.run(open_export())
