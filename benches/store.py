"""pandas and matplotlib into a new Docker sandbox, beside pip and uv with the same wheels already inside it."""

import asyncio
import logging
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

from driver import timed
from gateway import mirror
from lab.app import App
from lab.backends import Docker
from lab.servers import serve, wait_until
from lab.upstream import Upstream

SPECS = ["pandas", "matplotlib"]
IMPORT = "import pandas, matplotlib.pyplot"
ROUNDS = int(os.environ.get("ROUNDS", "9"))
LOCAL = f"--quiet --no-index --find-links wheels {' '.join(SPECS)}"
PEERS = {
    "pip": f"pip install --no-cache-dir --disable-pip-version-check {LOCAL}",
    "uv": f"./uv pip install --system --no-cache {LOCAL}",
}
DOCKER, POLICY = Docker("docker", {"image": "ak-lab/full"}), {"network_egress": "deny", "package_install": {}}


async def succeed(call):
    result = await call
    assert result.exit_code == 0, result


async def by_peer(app, upstream, peer):
    """The seconds of the install, and of the first import."""
    manager = app.start(DOCKER.profile(POLICY))
    for name, content in upstream.files.items():
        await manager.upload(f"wheels/{name}", content)
    await manager.upload("uv", Path(sys.executable).with_name("uv").read_bytes())
    await succeed(manager.execute(command="chmod +x uv"))
    return await timed(succeed(manager.execute(command=PEERS[peer]))), await timed(
        succeed(manager.execute(code=IMPORT))
    )


def block(upstream, cache):
    return {"package_registries": {"python": upstream.registries["python"]}, "package_cache_dir": str(cache)}


async def by_us(app, upstream, cache):
    manager = app.start(DOCKER.profile(POLICY, **block(upstream, cache)))
    await succeed(manager.execute(command="true"))
    return await timed(succeed(manager.install_packages(SPECS))), await timed(
        succeed(manager.execute(code=IMPORT))
    )


async def fill_store(app, upstream, cache):
    """Gives the seconds until nothing more is being compiled."""
    await by_us(app, upstream, cache)
    began = changed = time.monotonic()
    while time.monotonic() - changed < 5:
        changed = time.monotonic() if any(cache.glob("*.turn")) else changed
        await asyncio.sleep(0.05)
    await app.close()
    return changed - began


async def preinstalled(app, upstream, cache):
    """The seconds of each conversation's first `import pandas`, and of its second."""
    warm, logger = [], logging.getLogger("ak.sandbox.provider")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: warm.extend(["is warm"] * ("is warm" in record.getMessage())))
    manager = app.start(
        DOCKER.profile(POLICY, preinstall={"python": SPECS}, warm_pool=2, **block(upstream, cache))
    )
    timings = []
    for claimed in range(5):
        wait_until(lambda claimed=claimed: len(warm) == 2 + claimed)
        app.new_user()
        timings.append([await timed(succeed(manager.execute(code="import pandas"))) for _ in range(2)])
    await app.close()
    return map(statistics.median, zip(*timings, strict=True))


async def rows(app, upstream, scratch):
    filling = await fill_store(app, upstream, scratch / "seen")
    ways = {
        "pip": lambda: by_peer(app, upstream, "pip"),
        "uv": lambda: by_peer(app, upstream, "uv"),
        "seen": lambda: by_us(app, upstream, scratch / "seen"),
        "new": lambda: by_us(app, upstream, Path(tempfile.mkdtemp(dir=scratch))),
    }
    timings = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, way in ways.items():
            timings[name].append(await way())
            await app.close()
    alone = {name: statistics.median(install for install, _ in runs) for name, runs in timings.items()}
    both = {name: statistics.median(map(sum, runs)) for name, runs in timings.items()}

    def against(what, times, ours, peer, target):
        speed = times[peer] / times[ours]
        return (
            what,
            f"{times[ours]:.2f} s; {peer} {times[peer]:.2f} s; {speed:.2f}x",
            f"{target}x",
            speed >= target,
        )

    first, second = await preinstalled(app, upstream, scratch / "seen")
    return [
        against("Seen before: the install", alone, "seen", "pip", 4),
        against("Seen before: with the first import", both, "seen", "uv", 1),
        against("The first time: with the first import", both, "new", "pip", 1.5),
        ("Compiling them for the store, in the background", f"{filling:.1f} s", "none", True),
        (
            "Preinstalled, from a pool: the first `import pandas`",
            f"{first:.2f} s; the second {second:.2f} s; {first / second:.2f}x",
            "1.3x",
            first <= 1.3 * second,
        ),
    ]


def measure():
    upstream = Upstream()
    with tempfile.TemporaryDirectory() as directory, serve(upstream.handler()) as upstream.url:
        app = App(Path(directory, "app"))
        os.environ["AK_CONFIG_PATH_OVERRIDE"] = str(app.directory / "config.yaml")
        mirror(upstream, Path(directory, "wheels"), SPECS)
        yield from asyncio.run(rows(app, upstream, Path(directory)))
        del os.environ["AK_CONFIG_PATH_OVERRIDE"]
