"""Coming back to saved work on Docker, beside making the same sandbox afresh."""

import asyncio
import os
import statistics
import tempfile
from pathlib import Path

from driver import timed
from gateway import mirror
from lab.app import App
from lab.backends import Docker
from lab.servers import serve
from lab.upstream import Upstream
from memory import PeakGrowth
from store import PEERS, POLICY, SEALED, SPECS, succeed

ROUNDS = int(os.environ.get("ROUNDS", "5"))
FILES = {f"data/{number}.bin": os.urandom(1_000_000) for number in range(100)}
DOCKER = Docker("docker", {"image": "ak-lab/full"})


async def afresh(app, upstream):
    """pip's wheels are uploaded off the clock."""
    manager = app.start(DOCKER.profile(SEALED))

    async def upload(files, folder="."):
        for name, content in files.items():
            await manager.upload(f"{folder}/{name}", content)

    seconds = await timed(upload(FILES))
    await upload(upstream.files, "wheels")
    seconds += await timed(succeed(manager.execute(command=PEERS["pip"][1])))
    await app.close()
    return seconds


async def come_back(app, upstream, scratch, prepare):
    """The seconds of the first call after the sandbox has gone, and the worker's peak growth from before the save."""
    block = {
        "package_registries": {"python": upstream.registries["python"]},
        "package_cache_dir": str(scratch / "cache"),
    }
    profile = DOCKER.profile(POLICY, **block) | {"retain": "1h", "idle_timeout": 5}
    manager = app.start(profile, state_dir=str(scratch / "state"))
    await prepare(manager)
    with PeakGrowth() as growth:
        while list(scratch.glob("state/records-1/*.json")):
            await asyncio.sleep(0.5)
        # People come back after hours, by when the store's work in the background has ended.
        await asyncio.sleep(12)
        seconds = await timed(succeed(manager.execute(command="test -e data")))
    await app.close()
    return seconds, growth.megabytes


async def rows(app, upstream, scratch):
    async def analyse(manager):
        for name, content in FILES.items():
            await manager.upload(name, content)
        await succeed(manager.install_packages(SPECS))

    async def fill(manager):
        await succeed(manager.execute(command="head -c 1000000000 /dev/zero > data"))

    timings = [
        (await afresh(app, upstream), (await come_back(app, upstream, scratch, analyse))[0])
        for _ in range(ROUNDS)
    ]
    new, back = map(statistics.median, zip(*timings, strict=True))
    seconds, megabytes = await come_back(app, upstream, scratch, fill)
    return [
        (
            "100 MB of files, pandas and matplotlib",
            f"{back:.2f} s; afresh {new:.2f} s; {new / back:.2f}x",
            "3x",
            new >= 3 * back,
        ),
        (
            "1 GB saved and restored: the worker's growth",
            f"{megabytes:.0f} MB; restored in {seconds:.1f} s",
            "50 MB",
            megabytes < 50,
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
