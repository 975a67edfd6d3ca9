"""pandas and matplotlib into a new sandbox, beside pip and uv with the same wheels already inside it."""

import asyncio
import logging
import os
import statistics
import sys
import tempfile
from pathlib import Path

from driver import timed
from gateway import mirror
from lab.app import App
from lab.backends import Bubblewrap, Docker
from lab.cluster import Cluster
from lab.servers import serve, wait_until
from lab.store import StoreLog
from lab.upstream import Upstream
from memory import PeakGrowth

SPECS = ["pandas", "matplotlib"]
IMPORT = "import pandas, matplotlib.pyplot"
ROUNDS = int(os.environ.get("ROUNDS", "5"))
PROVIDERS = os.environ.get("PROVIDERS", "bubblewrap docker kubernetes").split()
LOCAL = f"--quiet --no-index --find-links wheels {' '.join(SPECS)}"
UV = "./uv pip install --cache-dir uv-cache --python {}/bin/python " + LOCAL
VENV = "./uv venv --quiet --no-cache {}"
# What is done beforehand, the install, and the interpreter that then imports.
PEERS = {
    "pip": (
        "true",
        f"pip install --no-cache-dir --disable-pip-version-check --break-system-packages {LOCAL}",
        "python3",
    ),
    "uv": (f"{VENV.format('a')} && {UV.format('a')} && {VENV.format('b')}", UV.format("b"), "b/bin/python"),
    "uv, compiling": (
        f"{VENV.format('a')} && {UV.format('a')} && {VENV.format('b')}",
        UV.format("b") + " --compile-bytecode",
        "b/bin/python",
    ),
}
SEALED = {"network_egress": "deny", "strict": False}
POLICY = SEALED | {"package_install": {}}


async def succeed(call):
    result = await call
    assert result.exit_code == 0, result


def first_import(manager, python="python3"):
    return timed(succeed(manager.execute(command=f"{python} -c '{IMPORT}'")))


class Bench:
    def __init__(self, app, backend, upstream, scratch):
        self.app, self.backend, self.upstream, self.scratch = app, backend, upstream, scratch
        self.growth = 0

    def start(self, cache, **block):
        registries = {"python": self.upstream.registries["python"]}
        profile = self.backend.profile(
            POLICY, package_registries=registries, package_cache_dir=str(cache), **block
        )
        return self.app.start(profile)

    async def by_peer(self, peer):
        """The seconds of the install, and of the first import."""
        before, install, python = PEERS[peer]
        manager = self.app.start(self.backend.profile(SEALED))
        for name, content in self.upstream.files.items():
            await manager.upload(f"wheels/{name}", content)
        await manager.upload("uv", Path(sys.executable).with_name("uv").read_bytes())
        await succeed(manager.execute(command=f"chmod +x uv && {before}"))
        os.sync()
        return await timed(succeed(manager.execute(command=install))), await first_import(manager, python)

    async def by_us(self, cache):
        return await self.install_and_import(self.start(cache))

    async def by_a_worker_that_has_seen_them(self):
        """The peers' turns restart the application, so it first installs them for another user."""
        manager = self.start(self.scratch / "seen")
        await succeed(manager.install_packages(SPECS))
        self.app.new_user()
        return await self.install_and_import(manager)

    async def install_and_import(self, manager):
        await succeed(manager.execute(command="true"))
        os.sync()
        with PeakGrowth() as growth:
            seconds = await timed(succeed(manager.install_packages(SPECS)))
        self.growth = max(self.growth, growth.megabytes)
        return seconds, await first_import(manager)

    async def fill_store(self):
        """Gives the seconds from the first import until the install is remembered."""
        with StoreLog() as log:
            await self.by_us(self.scratch / "seen")
            with PeakGrowth() as growth:
                seconds = await timed(asyncio.to_thread(wait_until, lambda: log.count("is remembered"), 300))
        self.growth = max(self.growth, growth.megabytes)
        await self.app.close()
        return seconds

    async def preinstalled(self):
        """The seconds of each conversation's first `import pandas`, and of its second."""
        warm, logger = [], logging.getLogger("ak.sandbox.provider")
        logger.setLevel(logging.INFO)
        logger.addFilter(lambda record: warm.extend(["is warm"] * ("is warm" in record.getMessage())))
        manager = self.start(self.scratch / "seen", preinstall={"python": SPECS}, warm_pool=2)
        timings = []
        for claimed in range(5):
            wait_until(lambda claimed=claimed: len(warm) == 2 + claimed)
            self.app.new_user()
            timings.append([await timed(succeed(manager.execute(code="import pandas"))) for _ in range(2)])
        await self.app.close()
        first, second = map(statistics.median, zip(*timings, strict=True))
        result = f"{first:.2f} s; the second {second:.2f} s; {first / second:.2f}x"
        return "preinstalled, from a pool: the first `import pandas`", result, "1.3x", first <= 1.3 * second

    async def rows(self):
        filling = await self.fill_store()
        ways = {peer: lambda peer=peer: self.by_peer(peer) for peer in PEERS}
        ways["seen"] = self.by_a_worker_that_has_seen_them
        ways["restarted"] = lambda: self.by_us(self.scratch / "seen")
        ways["new"] = lambda: self.by_us(Path(tempfile.mkdtemp(dir=self.scratch)))
        timings = {name: [] for name in ways}
        for _ in range(ROUNDS):
            for name, way in ways.items():
                timings[name].append(await way())
                await self.app.close()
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

        stored = sum(path.stat().st_size for path in (self.scratch / "seen").iterdir())
        return [
            against(
                "seen before: the install",
                alone,
                "seen",
                "pip",
                8 if self.backend.type == "kubernetes" else 15,
            ),
            (
                *against("the same, in a worker that has just started", alone, "restarted", "pip", 0)[:2],
                "none",
                True,
            ),
            against("seen before: with the first import", both, "seen", "uv", 1.5),
            against(
                "the same, against uv's best", both, "seen", min(["uv", "uv, compiling"], key=both.get), 1
            ),
            against("the first time: with the first import", both, "new", "pip", 2),
            (
                "stocking the store, in the background",
                f"{filling:.1f} s; {stored / 1e6:.0f} MB",
                "none",
                True,
            ),
            ("the worker's peak growth", f"{self.growth:.0f} MB", "50 MB", self.growth < 50),
            *([await self.preinstalled()] if self.backend.type == "docker" else []),
        ]


async def python_version(app, backend):
    result = await app.start(backend.profile(SEALED)).execute(command="python3 -V")
    await app.close()
    return result.stdout.split()[1]


def rows(backend):
    upstream = Upstream()
    with tempfile.TemporaryDirectory() as directory, serve(upstream.handler()) as upstream.url:
        scratch, app = Path(directory), App(Path(directory, "app"))
        os.environ["AK_CONFIG_PATH_OVERRIDE"] = str(app.directory / "config.yaml")
        mirror(upstream, scratch / "wheels", SPECS, asyncio.run(python_version(app, backend)))
        found = asyncio.run(Bench(app, backend, upstream, scratch).rows())
        del os.environ["AK_CONFIG_PATH_OVERRIDE"]
    return [(f"{backend.type}, {what}", *rest) for what, *rest in found]


def measure():
    with tempfile.TemporaryDirectory() as directory:
        if "bubblewrap" in PROVIDERS:
            yield from rows(Bubblewrap("bubblewrap", {"workdir": directory}))
        if "docker" in PROVIDERS:
            yield from rows(Docker("docker", {"image": "ak-lab/full"}))
        if "kubernetes" in PROVIDERS:
            with Cluster(Path(directory)) as cluster:
                yield from rows(cluster.backend())
