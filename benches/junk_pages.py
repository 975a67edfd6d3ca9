"""Three users are each given a huge junk page, while a fourth runs no-ops.

This process serves the pages. Each kind gets a new worker process, so that neither the server nor
memory left over from another kind counts in its figures.
"""

import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from lab.app import App
from lab.backends import Docker
from lab.servers import serve
from lab.upstream import Upstream
from memory import PeakGrowth

PAGE_BYTES = 120 * 2**20
KEPT_BYTES = 64 * 2**20
NAMES = ["lab-junk-a", "lab-junk-b", "lab-junk-c"]


def zeros(url, name):
    return b'{"files":[%b0]}' % (b"0," * (PAGE_BYTES // 2))


def one_tag(url, name):
    tag = bytearray(b"<a ")
    for number in range(PAGE_BYTES // 10):
        tag += b"a%08d " % number
    return tag + b">"


def npm_document(url, name):
    """Just inside the gateway's limits, so that all of it is read and passed on. Its tarballs are missing."""
    count = 90_000
    manifest = {
        "dist": {"tarball": f"{url}/files/missing.tgz", "shasum": "0" * 40},
        "dependencies": {f"lab-dependency-{number}": "^1.0.0" for number in range(20)},
    }
    manifest["description"] = "x" * (PAGE_BYTES // count - len(json.dumps(manifest)) - 32)
    versions = {f"1.0.{number}": manifest for number in range(count)}
    return json.dumps({"dist-tags": {"latest": "1.0.0"}, "versions": versions}).encode()


def python_page(url, name):
    """Just inside the gateway's limits too. Its wheels are missing."""
    count = 90_000

    def entry(number):
        filename = f"{name.replace('-', '_')}-1.0.{number}-py3-none-any.whl"
        address = f"{url}/files/{filename}?".ljust(KEPT_BYTES // count, "x")
        listed = {"filename": filename, "url": address, "hashes": {"sha256": "0" * 64}, "_junk": ""}
        return listed | {"_junk": "x" * (PAGE_BYTES // count - len(json.dumps(listed)) - 2)}

    return json.dumps({"files": [entry(number) for number in range(count)]}).encode()


KINDS = [
    ("JSON list of zeros", zeros, "python", "/simple/{}/", "application/vnd.pypi.simple.v1+json"),
    ("HTML tag", one_tag, "python", "/simple/{}/", "text/html"),
    ("Python page", python_page, "python", "/simple/{}/", "application/vnd.pypi.simple.v1+json"),
    ("npm document", npm_document, "node", "/npm/{}", "application/json"),
]


async def work(directory, ecosystem, registry):
    """The worker's peak growth, and the seconds of each no-op before and during the installs."""
    app = App(directory)
    os.environ["AK_CONFIG_PATH_OVERRIDE"] = str(directory / "config.yaml")
    manager = app.start(
        Docker("docker", {"image": "ak-lab/full"}).profile(
            {"network_egress": "deny", "package_install": {"ecosystems": [ecosystem], "timeout": 900}},
            package_installers={"python": ["pip", "install"], "node": ["npm", "install"]},
            package_registries={ecosystem: registry},
            package_cache_dir=str(directory / "cache"),
        )
    )

    async def no_op():
        await asyncio.sleep(0.02)
        began = time.perf_counter()
        await manager.execute(command="true")
        return time.perf_counter() - began

    async def install(user, name):
        app.switch_to(user)
        result = await manager.install_packages([name], ecosystem=ecosystem)
        assert result.exit_code != 0, result

    try:
        users = []
        for _ in range(len(NAMES) + 1):  # The last stays the current user, and runs the no-ops.
            users.append(app.new_user())
            await no_op()
        usual, busy = [await no_op() for _ in range(100)], []
        with PeakGrowth() as growth:
            installs = asyncio.gather(*map(install, users, NAMES))
            while not installs.done():
                busy.append(await no_op())
            await installs
        return growth.megabytes, usual, busy
    finally:
        await app.close()


def run_worker(ecosystem, registry):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1] / "py_tests")}
    printed = subprocess.check_output([sys.executable, __file__, ecosystem, registry], env=environment)
    return json.loads(printed.splitlines()[-1])


def measure():
    for kind, make, ecosystem, path, content_type in KINDS:
        upstream = Upstream()
        with serve(upstream.handler()) as upstream.url:
            upstream.pages = {path.format(name): (make(upstream.url, name), content_type) for name in NAMES}
            growth, usual, busy = run_worker(ecosystem, upstream.registries[ecosystem])
        assert upstream.pages.keys() <= dict(upstream.requests).keys(), upstream.requests
        yield (
            f"Three 120 MiB pages, {kind}: peak growth of the worker",
            f"{growth:.0f} MB",
            "under 400 MB",
            growth < 400,
        )
        # Means, since one long stall would not move a median.
        before, during = statistics.mean(usual) * 1000, statistics.mean(busy) * 1000
        yield (
            f"Three 120 MiB pages, {kind}: another user's no-op",
            f"{during:.1f} ms; usually {before:.1f} ms; {during / before:.1f}x; slowest {max(busy) * 1000:.0f} ms",
            "5x",
            during <= 5 * before,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(asyncio.run(work(Path(scratch), *sys.argv[1:]))))
