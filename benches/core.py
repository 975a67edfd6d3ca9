"""Spec validation, the cost to other interpreters and of a large heap, and memory under huge output."""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import venv
from importlib.metadata import distribution
from pathlib import Path
from unittest import mock

from agentkernel.sandbox import SandboxPolicy, SandboxPrincipal
from packaging.requirements import Requirement

from ak_sandbox import PackageInstaller
from ak_sandbox.providers import LocalSubprocessSandboxProvider
from lab.app import App
from lab.backends import Backend
from memory import PeakGrowth, resident

SPECS = [
    "httpx",
    "numpy==2.1.3",
    "pandas>=2.0,<3",
    "uvicorn[standard]",
    "django~=5.1",
    "attrs==24.*",
    "pydantic[email]>=2.7",
    "scikit-learn",
    "rich!=13.5.*,>=13",
    "torch==2.5.1+cpu",
]


def validation():
    installer = PackageInstaller({"python": ["pip", "install"]})
    calls = (lambda: installer.validate(SPECS, "python"), lambda: [Requirement(spec) for spec in SPECS])
    rounds = [[timeit.timeit(call, number=1000) * 1000 for call in calls] for _ in range(9)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    result = f"{ours:.1f} µs; `packaging` {theirs:.0f} µs; {theirs / ours:.0f}x"
    return "Validating ten specs", result, "5x", theirs / ours >= 5


def start_up():
    """Two empty environments, one of which has our start-up hook."""
    with tempfile.TemporaryDirectory() as directory:
        bare, hooked = Path(directory, "bare"), Path(directory, "hooked")
        for path in (bare, hooked):
            venv.create(path, symlinks=True)
        site = next(hooked.glob("lib/*/site-packages"))
        for name in ("ak_sandbox_autoload.pth", "_ak_sandbox_autoload.py"):
            (site / name).write_text(distribution("ak-sandbox").locate_file(name).read_text())
        subprocess.run([sys.executable, "-m", "compileall", "-q", site], check=True)

        def once(path):
            began = time.perf_counter()
            subprocess.run([path / "bin/python", "-c", "pass"], check=True)
            return (time.perf_counter() - began) * 1000

        added = statistics.median(once(hooked) - once(bare) for _ in range(200))
    return "Added to an interpreter that never imports the host", f"{added:.1f} ms", "under 3 ms", added < 3


async def huge_output():
    provider = LocalSubprocessSandboxProvider(LocalSubprocessSandboxProvider.config_model())
    sandbox = await provider.create(principal=SandboxPrincipal(subject="bench"), policy=SandboxPolicy())
    await sandbox.execute_command("true")
    with PeakGrowth() as growth:
        result = await sandbox.execute_command("yes | head -c 1000000000")
    await provider.destroy(sandbox.id)
    assert result.exit_code == 0 and "truncated" in result.notice
    return (
        "Peak growth reading 1 GB of output",
        f"{growth.megabytes:.0f} MB",
        "under 50 MB",
        growth.megabytes < 50,
    )


async def in_application(flavor, measure):
    """Gives `measure` the manager of an application on the local provider."""
    with tempfile.TemporaryDirectory() as directory:
        app = App(Path(directory))
        with mock.patch.dict(os.environ, AK_CONFIG_PATH_OVERRIDE=f"{directory}/config.yaml"):
            try:
                return await measure(app.start(Backend("local_subprocess").profile(), flavor=flavor))
            finally:
                await app.close()


async def large_heap(manager):
    async def no_op():
        began = time.perf_counter()
        assert (await manager.execute(command="true")).exit_code == 0
        return (time.perf_counter() - began) * 1000

    without, beside = [], []
    for _ in range(3):
        without += [await no_op() for _ in range(50)]
        # Small objects, as an application has. One block could get huge pages, which are cheap to fork.
        heap = [bytearray(1000) for _ in range(10**6)]
        beside += [await no_op() for _ in range(50)]
        del heap
    without, beside = statistics.median(without), statistics.median(beside)
    result = f"{beside:.1f} ms; without it {without:.1f} ms"
    return "A local no-op beside a 1 GB heap", result, "within 25%", beside < 1.25 * without


async def kept_results(manager):
    await manager.execute(command="yes | head -c 9000000 > file")
    before = resident()
    for _ in range(100):
        assert len((await manager.execute(command="cat file")).stdout) > 8_000_000
    return resident() - before


def growth():
    flavors = ("embedded", "thread")
    grown = {flavor: asyncio.run(in_application(flavor, kept_results)) for flavor in flavors}
    result = "; ".join(f"{flavor} {megabytes:.0f} MB" for flavor, megabytes in grown.items())
    return "Growth over 100 x `cat` of a 9 MB file", result, "under 100 MB", max(grown.values()) < 100


def measure():
    yield validation()
    yield start_up()
    yield asyncio.run(huge_output())
    yield growth()
    # Last, since memory that the heap has freed would hide growth.
    yield asyncio.run(in_application("embedded", large_heap))
