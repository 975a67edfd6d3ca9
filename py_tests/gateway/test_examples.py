"""The examples, and figures, with real packages from an index that the test serves."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from agentkernel.sandbox import tools

from lab import installers, sharing
from lab.servers import unavailable

ROOT = Path(__file__).parents[2]
PACKAGES = ["pandas", "matplotlib", "humanize", "pytest", "plotly", "joblib"]


@pytest.fixture
def real(upstream):
    """Adds the real wheels to `upstream`. They are downloaded once, from the index that this machine's pip uses."""
    folder = installers.DIRECTORY / f"wheels-{sys.implementation.cache_tag}"
    with sharing.locked("wheels"):
        if not (whole := folder / "-".join(PACKAGES)).exists():
            download = [sys.executable, "-m", "pip", "download", "--only-binary=:all:", "--dest", folder]
            if (done := subprocess.run([*download, *PACKAGES], capture_output=True, text=True)).returncode:
                unavailable(f"the real wheels could not be downloaded: {done.stderr[-300:]}")
            whole.touch()
    for wheel in folder.glob("*.whl"):
        upstream.list_file(wheel.name.split("-")[0].replace("_", "-").lower(), wheel.name, wheel.read_bytes())
    return upstream


@pytest.mark.parametrize("name", ["analyst", "coder", "locked-down"])
def test_an_example_goes_as_its_steps_expect(real, bubblewrap, tmp_path, name):
    kept = {key: value for key, value in os.environ.items() if not key.startswith(("AK_", "PIP_", "XDG_"))}
    environment = kept | {"HOME": str(tmp_path), "PIP_INDEX_URL": real.registries["python"]}

    run = subprocess.run(
        [sys.executable, ROOT / "examples/run.py", name], env=environment, capture_output=True, text=True
    )

    assert run.returncode == 0 and run.stdout.endswith("Done.\n"), run.stdout + run.stderr


async def test_figures_that_are_shown_are_saved_named_and_returned(gateway, real, bubblewrap):
    manager = gateway(
        {"timeout": 200}, backend=bubblewrap, preinstall={"python": ["matplotlib"]}, max_file_bytes=200_000
    )
    start = "import matplotlib.pyplot as plt, numpy\n"

    two = await manager.execute(
        code=start + "plt.plot([1, 2]); plt.figure(); plt.plot([2, 1]); plt.show(); plt.plot([0]); 1 / 0"
    )
    large = await manager.execute(
        code=start + "plt.figure(dpi=200); plt.imshow(numpy.random.rand(600, 600)); plt.gcf().show()"
    )
    many = await tools.run_code(
        start + "for _ in range(21): plt.figure(figsize=(0.1, 0.1)).text(0, 0, '.'); plt.show()"
    )

    saved = await manager.execute(
        code=start
        + "plt.plot([1, 2]); plt.show(); plt.savefig('a.png'); print(plt.imread('a.png').min() < 1)"
    )

    assert saved.stdout == "True\n"
    assert (
        two.files
        == [file.path for file in two.output_files]
        == ["figures/figure-1.png", "figures/figure-2.png"]
    )
    assert {(file.mime_type, file.content[:4]) for file in two.output_files} == {("image/png", b"\x89PNG")}
    assert two.output_files[1].content == await manager.download(two.files[1])
    assert two.stderr.endswith("ZeroDivisionError: division by zero\n")
    assert (large.files, large.output_files) == (
        ["figures/figure-3.png"],
        [],
    ) and "1 of the figures" in large.notice
    assert "figures/figure-23.png" in many and "figure-24" not in many and "first 20" in many


async def test_what_a_notebook_would_show_is_a_file_and_joblibs_workers_are_heard(gateway, real, bubblewrap):
    manager = gateway(
        {"timeout": 200},
        backend=bubblewrap,
        stateful=True,
        preinstall={"python": ["plotly", "pillow", "joblib"]},
    )
    in_workers = (
        "import joblib; joblib.Parallel(2)(joblib.delayed(print)('heard', flush=True) for _ in 'ab');"
    )

    chart = await manager.execute(
        code="import plotly.graph_objects as go; go.Figure(go.Bar(y=[1, 2])).show()"
    )
    images = await manager.execute(
        code="from PIL import Image; dot = Image.new('L', (1, 1)); dot.show(); dot"
    )
    printed = [(await manager.execute(code=in_workers)).stdout for _ in range(2)]

    assert (chart.files, chart.output_files[0].mime_type) == (["figures/figure-1.html"], "text/html")
    assert b'"type":"bar"' in chart.output_files[0].content
    assert [file.content[:4] for file in images.output_files] == [b"\x89PNG"] * 2
    assert [text.count("heard") for text in printed] == [2, 2]
