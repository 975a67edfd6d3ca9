"""A stateful Docker sandbox, beside a no-op command and a process for each call."""

import tempfile
from pathlib import Path

from containers import interleaved, medians
from driver import application
from gateway import mirror
from lab.backends import Docker
from lab.servers import serve
from lab.upstream import Upstream

PANDAS = "import pandas\nprint(pandas.DataFrame({'a': range(1000)}).a.sum())"


def measure():
    docker, upstream = Docker("docker", {"image": "ak-lab/full"}), Upstream()
    with tempfile.TemporaryDirectory() as directory, serve(upstream.handler()) as upstream.url:
        mirror(upstream, Path(directory, "wheels"), ["pandas"])
        docker.block |= {
            "package_registries": {"python": upstream.registries["python"]},
            "package_cache_dir": f"{directory}/cache",
            "package_store": False,
            "preinstall": {"python": ["pandas"]},
        }
        with application(docker.profile(stateful=True)) as stateful, application(docker.profile()) as fresh:
            apps = {"stateful": stateful, "fresh": fresh}
            interleaved(apps, 1, "grow", 1)
            interleaved(apps, 1, "evaluate", PANDAS)
            turns = {"code": lambda: stateful("evaluate", "1 + 1"), "command": lambda: fresh("no_op")}
            code, command = medians(interleaved(turns, 200)).values()
            kept, new = medians(interleaved(apps, 15, "evaluate", PANDAS)).values()
    yield (
        "`1 + 1`",
        f"{code * 1000:.1f} ms; a no-op command {command * 1000:.1f} ms",
        "no slower",
        code <= command,
    )
    result = f"{kept * 1000:.1f} ms; a new process {new * 1000:.0f} ms; {new / kept:.0f}x"
    yield "A second call that uses pandas", result, "20x", new >= 20 * kept
