"""Installs through the gateway, beside direct ones from the same index."""

import asyncio
import hashlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lab.app import App
from lab.backends import Docker, docker_cli
from lab.servers import serve
from lab.upstream import Upstream
from memory import PeakGrowth

SPECS = ["numpy", "pandas"]
ROUNDS = int(os.environ.get("ROUNDS", "5"))
CACHED_FILES = 100_000


def mirror(upstream, directory, specs=SPECS, version=None):
    """Copies the real wheels, so that both kinds of install read the same local index."""
    version = version or docker_cli("run", "--rm", "ak-lab/full", "python", "-V").split()[1]
    download = [
        "download",
        "--quiet",
        "--only-binary=:all:",
        "--python-version",
        version,
        "--dest",
        directory,
    ]
    subprocess.run([sys.executable, "-m", "pip", *download, *specs], check=True)
    for wheel in directory.iterdir():
        upstream.list_file(wheel.name.split("-")[0].replace("_", "-").lower(), wheel.name, wheel.read_bytes())


def fill(cache):
    cache.mkdir()
    for number in range(CACHED_FILES):
        (cache / f"sha256-{number:064x}").touch()


async def install(app, profile, specs=SPECS, prepare=None):
    """The seconds that one install takes in a new sandbox, and the worker's peak growth in it."""
    manager = app.start(profile)
    try:
        await manager.execute(command="true")
        if prepare:
            await prepare(manager)
        with PeakGrowth() as growth:
            began = time.perf_counter()
            result = await manager.install_packages(specs)
            seconds = time.perf_counter() - began
        assert result.exit_code == 0, result
        return seconds, growth.megabytes
    finally:
        await app.close()


async def rows(app, upstream, scratch):
    docker, policy = (
        Docker("docker", {"image": "ak-lab/full"}),
        {"network_egress": "deny", "package_install": {"timeout": 900}},
    )

    def through_gateway(cache):
        registries = {"python": upstream.registries["python"]}
        # With no store, so that the gateway's own cost shows.
        return docker.profile(
            policy, package_registries=registries, package_cache_dir=str(scratch / cache), package_store=False
        )

    async def serve_inside(manager):
        """A direct install gets the best case: the same files, from the sandbox's own loopback."""
        for project, (entry,) in upstream.projects.items():
            await manager.upload(f"simple/{project}/{entry['filename']}", upstream.files[entry["filename"]])
        await manager.execute(command="python -m http.server -b 127.0.0.1 8099 & sleep 1")

    pip = [
        "pip",
        "install",
        "--no-cache-dir",
        "--disable-pip-version-check",
        "--index-url=http://127.0.0.1:8099/simple/",
    ]
    direct = docker.profile(policy, package_installers={"python": pip})

    async def cold(cache):
        for content in upstream.files.values():
            (scratch / cache / f"sha256-{hashlib.sha256(content).hexdigest()}").unlink(missing_ok=True)
        upstream.requests.clear()
        measured = await install(app, through_gateway(cache))
        assert len(set(upstream.downloads())) == len(upstream.files), upstream.downloads()
        return measured

    fill(scratch / "full")
    ways = [
        ("direct", lambda: install(app, direct, prepare=serve_inside)),
        ("cold", lambda: cold("empty")),
        (f"cold, {CACHED_FILES:,} files in the cache", lambda: cold("full")),
    ]
    timings = {name: [] for name, _ in ways}
    for _ in range(ROUNDS):
        for name, way in ways:
            timings[name].append((await way())[0])
        ways.append(ways.pop(0))  # So that none always goes first.
    medians = {name: statistics.median(seconds) for name, seconds in timings.items()}
    theirs = medians.pop("direct")
    found = [
        (
            f"numpy and pandas, {name}",
            f"{ours:.1f} s; direct {theirs:.1f} s; {ours / theirs:.2f}x the time",
            "1.1x",
            ours <= 1.1 * theirs,
        )
        for name, ours in medians.items()
    ]

    upstream.requests.clear()
    await install(app, through_gateway("empty"))
    found.append(("Downloads from upstream, warm", len(upstream.downloads()), 0, not upstream.downloads()))

    upstream.add_wheel("lab-huge", "1.0", files={"padding": os.urandom(500 * 10**6)})
    _, growth = await install(app, through_gateway("huge"), ["lab-huge"])
    return [
        *found,
        ("Peak growth of the worker, 500 MB wheel", f"{growth:.0f} MB", "under 50 MB", growth < 50),
    ]


def measure():
    upstream = Upstream()
    with tempfile.TemporaryDirectory() as directory, serve(upstream.handler()) as upstream.url:
        app = App(Path(directory, "app"))
        os.environ["AK_CONFIG_PATH_OVERRIDE"] = str(app.directory / "config.yaml")
        mirror(upstream, Path(directory, "wheels"))
        yield from asyncio.run(rows(app, upstream, Path(directory)))
        del os.environ["AK_CONFIG_PATH_OVERRIDE"]
