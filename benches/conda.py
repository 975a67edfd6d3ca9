"""graphviz from a conda channel, beside micromamba with the same channel; and the jobs that real tools must do.

The channel is the one that this machine's micromamba uses. Each of its files is fetched once, and then served from here.
"""

import asyncio
import functools
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import zstandard

from driver import timed
from lab.app import App
from lab.backends import Bubblewrap, Docker
from lab.channel import FOLDER, micromamba
from lab.cluster import Cluster
from lab.projects import put
from lab.servers import Handler, serve
from lab.store import StoreLog
from memory import PeakGrowth

ROUNDS = int(os.environ.get("ROUNDS", "5"))
PROVIDERS = os.environ.get("PROVIDERS", "bubblewrap docker").split()
LIST = f"{FOLDER}/repodata.json.zst"
# What `src/gateway/budget.rs` shares out.
BUDGET_MB = 512
TOOLS = "jq sqlite ffmpeg graphviz poppler git tesseract c-compiler imagemagick pandoc r-base fontconfig"
C_PROGRAM = "echo 'int main(void) { return 0; }' > a.c"
JOBS = {
    "jq": "echo '{\"a\": 1}' | jq -e '.a == 1'",
    "sqlite": "sqlite3 :memory: 'select 6 * 7' | grep 42",
    "ffmpeg": "ffmpeg -v error -f lavfi -i sine=duration=1 a.mp3 && ffprobe a.mp3 2>&1 | grep mp3",
    "dot": "echo 'digraph { a -> words }' > a.dot && dot -Tpng a.dot | grep -a PNG",
    "pdftotext": "dot -Tpdf a.dot -o a.pdf && pdftotext a.pdf - | grep words",
    "git submodule": "git init -q one && git -C one commit -q --allow-empty -m . && git init -q two && cd two && "
    "git -c protocol.file.allow=always submodule add ../one",
    "tesseract": "tesseract --list-langs | grep -x eng",
    "gcc": f"{C_PROGRAM} && gcc a.c -o a && ./a",
    "cc": f"{C_PROGRAM} && cc a.c -o b && ./b",
    "ImageMagick": "magick -size 8x8 xc:red a.png && identify a.png | grep 8x8",
    "pandoc": "echo '# Title' | pandoc -o a.docx && pandoc a.docx -t plain | grep Title",
    "Rscript": "Rscript -e 'cat(mean(c(41, 43)))' | grep 42",
    "fc-list": "fc-list | grep -i dejavu",
}
NEWER_PYTHON = {"app/requirements.txt": "", "app/.python-version": "3.14"}


@functools.cache
def real_channel():
    listed = json.loads(subprocess.check_output([micromamba(), "info", "--json"]))["channels"]
    return listed[0].rpartition("/")[0]


@functools.cache
def fetched(path):
    try:
        return urllib.request.urlopen(f"{real_channel()}/{path}").read()
    except urllib.error.HTTPError:
        return None


def mirror(own):
    """Serves `own` files, and the real channel's for any other path."""

    class Mirror(Handler):
        def do_GET(self):
            path = self.path.removeprefix("/channel/")
            body = own.get(path) or fetched(path)
            self.reply(404) if body is None else self.reply(200, body)

        do_HEAD = do_GET

    return serve(Mirror)


def ten_times(listed):
    """Each record ten times, under further build strings, so that what an install reads grows as the whole does."""
    repodata = json.loads(zstandard.ZstdDecompressor().decompressobj().decompress(listed))
    for section, ending in (("packages", ".tar.bz2"), ("packages.conda", ".conda")):
        records = {}
        for filename, record in repodata[section].items():
            records[filename] = record
            for copy in range(9 * (record["name"] != "micromamba")):
                # A solver takes the original, whose file there is.
                older = {"build": f"{record['build']}c{copy}", "track_features": "copy"}
                records[f"{filename.removesuffix(ending)}c{copy}{ending}"] = record | older
        repodata[section] = records
    return zstandard.compress(json.dumps(repodata).encode())


async def succeed(call):
    result = await call
    assert result.exit_code == 0, result


def install(manager, *specs):
    return succeed(manager.install_packages(list(specs), ecosystem="conda"))


async def started(app, backend, channel, cache, **block):
    """A new worker, whose sandbox is hardened, has no network and has been made."""
    await app.close()
    install = {"ecosystems": ["python", "conda"], "timeout": 900}
    policy = {"network_egress": "deny", "strict": False, "package_install": install}
    registries = {"conda": channel, "python": "http://127.0.0.1:1/"}
    keys = {"hardened": True, "package_registries": registries, "package_cache_dir": str(cache)}
    manager = app.start(backend.profile(policy, **keys | block))
    await succeed(manager.execute(command="true"))
    os.sync()
    return manager


def by_micromamba(channel, scratch):
    with tempfile.TemporaryDirectory(dir=scratch) as home:
        command = [
            micromamba(),
            "create",
            "-qy",
            "--no-rc",
            "--override-channels",
            "-c",
            channel,
            "-p",
            f"{home}/env",
        ]
        os.sync()
        began = time.perf_counter()
        subprocess.run(
            [*command, "graphviz"],
            env={"HOME": home, "MAMBA_ROOT_PREFIX": home, "PATH": os.defpath},
            check=True,
            capture_output=True,
        )
        return time.perf_counter() - began


async def speed(app, backend, channel, scratch):
    warm, cold = scratch / "warm", scratch / "cold"
    with StoreLog() as store:
        await install(await started(app, backend, channel, warm), "graphviz")
        await store.remembered()
    rounds = []
    for _ in range(ROUNDS):
        shutil.rmtree(cold, ignore_errors=True)
        ours = [
            await timed(install(await started(app, backend, channel, cache), "graphviz"))
            for cache in (cold, warm)
        ]
        await app.close()
        rounds.append([*ours, await asyncio.to_thread(by_micromamba, channel, scratch)])
    first, again, peer = map(statistics.median, zip(*rounds, strict=True))
    return [
        (
            f"graphviz on {backend.type}, cold",
            f"{first:.2f} s; micromamba {peer:.2f} s; {first / peer:.2f} times",
            "1.3 times",
            first <= 1.3 * peer,
        ),
        (
            f"graphviz on {backend.type}, repeated",
            f"{again:.2f} s; {peer / again:.1f} times as fast",
            "3 times",
            3 * again <= peer,
        ),
    ]


async def large_index(app, backend, channel, scratch):
    manager = await started(app, backend, channel, scratch / "large", package_store=False)
    other = {"sandbox_session_id": manager.new_session().sandbox_session_id}
    await succeed(manager.execute(command="true", **other))
    waits = []
    with PeakGrowth() as growth:
        work = asyncio.create_task(timed(install(manager, "graphviz")))
        while not work.done():
            waits.append(await timed(succeed(manager.execute(command="true", **other))))
            await asyncio.sleep(0.02)
    median, worst = statistics.median(waits) * 1000, max(waits) * 1000
    return [
        (
            "An index ten times the size: the worker's growth",
            f"{growth.megabytes:.0f} MB, in an install of {await work:.1f} s",
            f"{BUDGET_MB} MB",
            growth.megabytes < BUDGET_MB,
        ),
        ("Another user's no-op meanwhile", f"{median:.1f} ms, at worst {worst:.0f} ms", "1 s", worst < 1000),
    ]


async def jobs(app, backend, scratch):
    async def does(command):
        return (await manager.execute(command=f"set -o pipefail; {command}")).exit_code == 0

    manager = await started(app, backend, real_channel(), scratch / "tools", package_store=False)
    await install(manager, *TOOLS.split())
    done = {name: await does(command) for name, command in JOBS.items()}
    manager = await started(app, backend, real_channel(), scratch / "tools", package_store=False)
    await install(manager, "rust")
    done["a Rust crate"] = await does("cargo new -q hello && cd hello && cargo run -q --offline | grep Hello")
    await put(manager, NEWER_PYTHON)
    await succeed(manager.install_project("app"))
    done["a newer Python"] = await does("python -V | grep -F 3.14")
    failed = [name for name, has_worked in done.items() if not has_worked]
    result = f"{len(done) - len(failed)} of {len(done)}" + f"; not {', '.join(failed)}" * bool(failed)
    return [(f"Real jobs on {backend.type}", result, "all", not failed)]


def measure():
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder)) as cluster:
        scratch = Path(folder)
        app = App(scratch / "app")
        os.environ["AK_CONFIG_PATH_OVERRIDE"] = str(app.directory / "config.yaml")
        makers = {
            "bubblewrap": lambda: Bubblewrap("bubblewrap", {"workdir": folder}),
            "docker": lambda: Docker("docker", {"image": "ak-lab/full"}),
            "kubernetes": cluster.backend,
        }
        backends = [makers[name]() for name in PROVIDERS]

        def run(work):
            async def and_close():
                try:
                    return await work
                finally:
                    await app.close()

            return asyncio.run(and_close())

        # First, and made elsewhere, since memory that this process had freed would hide its growth.
        with ProcessPoolExecutor(1) as other:
            large = other.submit(ten_times, fetched(LIST)).result()
        with mirror({}) as url:
            by_micromamba(f"{url}/channel", scratch)
        with mirror({LIST: large}) as url:
            yield from run(large_index(app, backends[0], f"{url}/channel", scratch))
        with mirror({}) as url:
            for backend in backends:
                yield from run(speed(app, backend, f"{url}/channel", scratch))
        for backend in backends:
            yield from run(jobs(app, backend, scratch))
