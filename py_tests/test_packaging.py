"""The one wheel, in clean environments with the oldest host and the newest Python."""

import subprocess
import sys
from pathlib import Path

import pytest

from lab.servers import unavailable

ROOT = Path(__file__).parents[1]
UV = Path(sys.executable).with_name("uv")
OLDEST = ["agentkernel[pydanticai]==0.9.0", "pydantic-settings==2.10.1"]


@pytest.fixture
def wheel():
    return next(ROOT.glob("dist/*-abi3-*.whl"), None) or unavailable("no wheel in dist/; run make test")


def environment(path, version, *requirements):
    found = subprocess.run([ROOT / "scripts/find-python", version], capture_output=True, text=True)
    if found.returncode != 0:
        unavailable(found.stderr)
    subprocess.run([UV, "venv", "--quiet", "--python", found.stdout.strip(), path], check=True)
    subprocess.run([UV, "pip", "install", "--quiet", "--python", path, *requirements], check=True)
    return path / "bin/python"


@pytest.mark.parametrize(("version", "host"), [("3.12", OLDEST), ("3.13", ["agentkernel[pydanticai]"])])
def test_the_main_job_runs_on(tmp_path, wheel, version, host):
    python = environment(
        tmp_path / "venv", version, wheel, *host, "pytest", "pytest-asyncio", "pytest-timeout"
    )
    smoke = [f"py_tests/test_{name}.py" for name in ("agent", "config", "guard", "sessions")]

    run = subprocess.run([python, "-m", "pytest", "-q", *smoke], cwd=ROOT, capture_output=True, text=True)

    assert run.returncode == 0, run.stdout
