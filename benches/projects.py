"""Large locked projects beside their own tools, and a source-only package in a first and a second sandbox."""

import asyncio
import os
import random
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from lab import installers, managers
from lab.app import App
from lab.backends import Bubblewrap, Docker
from lab.projects import SEALED, output, put
from lab.servers import serve
from lab.upstream import Upstream
from memory import PeakGrowth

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


def on_bubblewrap(upstream, scratch, ecosystem, is_sealed):
    """With the machine's network, a sandbox reaches the very index that the gateway does."""
    uv = shutil.copy(installers.UV[0], scratch)
    block = {
        "workdir": str(scratch / "sandboxes"),
        "read_only_paths": [uv],
        "env": {"PATH": f"{scratch}:/usr/local/bin:/usr/bin:/bin"},
    }
    if not is_sealed:
        return Bubblewrap("bubblewrap", block).profile({"timeout": 600}, network="host")
    install = {"ecosystems": [ecosystem], "commands": True, "timeout": 600}
    return Bubblewrap("bubblewrap", block).profile(
        SEALED | {"package_install": install, "timeout": 600},
        package_installers=installers.ON_PATH,
        package_registries={ecosystem: upstream.registries[ecosystem]},
        package_cache_dir=str(scratch / "cache"),
    )


async def in_turns(app, ways, files, count, rounds):
    """The median seconds of each way, which is a profile and a command or `None`, and the worker's peak growth."""
    timings, growth = {way: [] for way in ways}, 0
    for _ in range(rounds):
        for way, (profile, command) in ways.items():
            manager = app.start(profile)
            await put(manager, files)
            with PeakGrowth() as peak:
                timings[way].append(
                    await timed(manager.execute(command=command) if command else manager.install_project())
                )
            growth = max(growth, peak.megabytes)
            listed = "ls node_modules .venv/lib/*/site-packages 2>/dev/null | grep -c -E '^lab-|dist-info'"
            assert await output(manager, listed) == str(count)
            await app.close()
    return {way: statistics.median(seconds) for way, seconds in timings.items()}, growth


def beside(measure, ours, theirs, most):
    return (
        measure,
        f"{ours:.2f} s; directly {theirs:.2f} s; {ours / theirs:.2f}x the time",
        f"{most}x",
        ours <= most * theirs,
    )


async def npm_rows(app, upstream, scratch):
    files, sealed = publish(upstream), on_bubblewrap(upstream, scratch, "node", True)
    direct = (
        f"npm ci --ignore-scripts --no-audit --no-update-notifier --registry={upstream.registries['node']}"
    )
    ways = {
        "direct": (on_bubblewrap(upstream, scratch, "node", False), direct),
        "install_project": (sealed, None),
        # A command cannot name the worker's loopback.
        "`npm ci` as a command": (sealed, "npm ci --replace-registry-host=always"),
    }
    medians, _ = await in_turns(app, ways, files, PACKAGES, ROUNDS)
    theirs = medians.pop("direct")
    return [
        beside(f"{PACKAGES} locked npm packages, {way}", ours, theirs, 1.2) for way, ours in medians.items()
    ]


def lock_wheels(upstream, scratch, count):
    """Publishes a tree of wheels, each with 12 modules of 4 kB, and gives a project that uv has locked."""
    names, noise = [f"lab-{count}-{number}" for number in range(count)], random.Random(0)
    for number, name in enumerate(names):
        modules = {
            f"{name.replace('-', '_')}_lib/{file}.py": f"# {noise.randbytes(2048).hex()}"
            for file in range(FILES)
        }
        upstream.add_wheel(name, "1.0", names[DIRECT + 3 * number :][:3], files=modules, with_metadata=True)
    checkout = managers.Checkout(scratch / f"locked-{count}", "uv", upstream.registries)
    return checkout.lock(managers.python_manifest("uv", names[:DIRECT], None))


async def uv_rows(app, upstream, scratch):
    ways = {
        "direct": (on_bubblewrap(upstream, scratch, "python", False), "uv sync --frozen --no-cache"),
        "ours": (on_bubblewrap(upstream, scratch, "python", True), None),
    }
    small, _ = await in_turns(app, ways, lock_wheels(upstream, scratch, 400), 400, ROUNDS)
    large, growth = await in_turns(app, ways, lock_wheels(upstream, scratch, 2000), 2000, 3)
    scale = large["ours"] / small["ours"]
    return [
        beside("A uv.lock of 400 packages", small["ours"], small["direct"], 1.5),
        (
            "A uv.lock of 2,000",
            f"{large['ours']:.2f} s; directly {large['direct']:.2f} s; {scale:.1f} times that of 400",
            "5 times",
            scale <= 5,
        ),
        ("The worker's peak growth for that", f"{growth:.0f} MB", "under 100 MB", growth < 100),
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
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory, serve(upstream.handler()) as upstream.url:
        Path(directory).chmod(0o755)
        app = App(Path(directory, "app"))
        os.environ["AK_CONFIG_PATH_OVERRIDE"] = str(app.directory / "config.yaml")
        for rows in (uv_rows, npm_rows, build_rows):
            yield from asyncio.run(rows(app, upstream, Path(directory)))
        del os.environ["AK_CONFIG_PATH_OVERRIDE"]
