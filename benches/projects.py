"""A locked npm project beside `npm ci`, and a source-only package in a first and a second sandbox."""

import asyncio
import os
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from lab import installers
from lab.app import App
from lab.backends import Backend, Docker
from lab.projects import SEALED, output, put
from lab.servers import serve
from lab.upstream import Upstream

PACKAGES, DIRECT, FILES, RELEASES = 250, 25, 12, 10
ROUNDS = int(os.environ.get("ROUNDS", "7"))


def publish(upstream):
    """Publishes a tree of packages, each with 12 files of 4 kB, and gives a project that locks them."""
    names, noise = [f"lab-{number}" for number in range(PACKAGES)], random.Random(0)
    for number, name in enumerate(names):
        needs = dict.fromkeys(names[DIRECT + 3 * number :][:3], "^1")
        for minor in range(RELEASES - 1):
            upstream.add_npm(name, f"1.{minor}.0", dependencies=needs)
        members = {f"lib/{file}.js": noise.randbytes(2048).hex() for file in range(FILES)}
        upstream.add_npm(name, "1.99.0", dependencies=needs, members=members)
    root = {"dependencies": dict.fromkeys(names[:DIRECT], "^1")}
    entries = {
        f"node_modules/{name}": upstream.lock_entry(name, "1.99.0", upstream.registries["node"])
        for name in names
    }
    return {
        "package.json": root,
        "package-lock.json": {"lockfileVersion": 3, "packages": {"": root, **entries}},
    }


async def timed(work):
    began = time.perf_counter()
    result = await work
    assert result.exit_code == 0, result
    return time.perf_counter() - began


async def npm_rows(app, upstream, scratch):
    """Both run on the local provider, where `npm ci` can reach the very index that the gateway does."""
    files, cache = publish(upstream), scratch / "cache"
    block = {
        "package_installers": {"node": installers.ON_PATH["node"]},
        "package_registries": {"node": upstream.registries["node"]},
        "package_cache_dir": str(cache),
    }
    profile = Backend("local_subprocess").profile({"package_install": {"ecosystems": ["node"]}}, **block)
    ci = f"npm ci --ignore-scripts --no-audit --no-update-notifier --cache=.cache --registry={upstream.registries['node']}"

    async def install(way):
        if way == "cold":
            shutil.rmtree(cache, ignore_errors=True)
        manager = app.start(profile)
        await put(manager, files)
        await output(manager, "true")
        seconds = await timed(manager.execute(command=ci) if way == "direct" else manager.install_project())
        assert await output(manager, "ls node_modules | wc -l") == str(PACKAGES)
        await app.close()
        return seconds

    timings = {"direct": [], "cold": [], "warm": []}
    for _ in range(ROUNDS):
        for way, seconds in timings.items():
            seconds.append(await install(way))
    theirs = statistics.median(timings.pop("direct"))
    medians = {way: statistics.median(seconds) for way, seconds in timings.items()}
    return [
        (
            f"{PACKAGES} locked npm packages, {way} cache",
            f"{ours:.2f} s; `npm ci` {theirs:.2f} s; {ours / theirs:.2f}x the time",
            "1.2x",
            ours <= 1.2 * theirs,
        )
        for way, ours in medians.items()
    ]


async def build_rows(app, upstream, scratch):
    upstream.add_wheel("lab-tool", "1.0")
    upstream.add_buildable("lab-source", "1.0", "FACTS['token'] = os.urandom(8).hex()", tools=["lab-tool"])
    block = {
        "package_registries": {"python": upstream.registries["python"]},
        "package_cache_dir": str(scratch / "built"),
    }
    policy = SEALED | {"package_install": {"build_from_source": True}}
    manager, seconds, tokens = (
        app.start(Docker("docker", {"image": "ak-lab/full"}).profile(policy, **block)),
        [],
        set(),
    )
    try:
        for _ in range(2):
            app.new_user()
            await output(manager, "true")
            seconds.append(await timed(manager.install_packages(["lab-source"])))
            tokens.add(await output(manager, "python -c 'import lab_source; print(lab_source.FACTS)'"))
    finally:
        await app.close()
    result = f"{seconds[0]:.1f} s, then {seconds[1]:.1f} s; {len(tokens)} build"
    return [("A source-only package in two sandboxes", result, "1 build", len(tokens) == 1)]


def measure():
    upstream = Upstream()
    with tempfile.TemporaryDirectory() as directory, serve(upstream.handler()) as upstream.url:
        app = App(Path(directory, "app"))
        os.environ["AK_CONFIG_PATH_OVERRIDE"] = str(app.directory / "config.yaml")
        for rows in (npm_rows, build_rows):
            yield from asyncio.run(rows(app, upstream, Path(directory)))
        del os.environ["AK_CONFIG_PATH_OVERRIDE"]
