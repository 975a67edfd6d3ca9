"""Spec validation, the cost to other interpreters, and memory under huge output."""

import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import venv
from importlib.metadata import distribution
from pathlib import Path

from agentkernel.sandbox import SandboxPolicy, SandboxPrincipal
from packaging.requirements import Requirement

from ak_sandbox import PackageInstaller
from ak_sandbox.providers import LocalSubprocessSandboxProvider
from memory import PeakGrowth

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


def measure():
    yield validation()
    yield start_up()
    yield asyncio.run(huge_output())
