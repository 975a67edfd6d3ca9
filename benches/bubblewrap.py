"""The bubblewrap provider through `ExecutionManager`, beside the stock host's Docker provider."""

import tempfile

from containers import against_stock, interleaved, medians
from driver import application
from lab.backends import Bubblewrap, Docker


def measure():
    with (
        tempfile.TemporaryDirectory() as workdir,
        application(Docker("docker", {"image": "ak-lab/full"}).profile(), stock=True) as stock,
        application(
            Bubblewrap("bubblewrap", {"workdir": workdir}).profile({"network_egress": "deny"})
        ) as ours,
    ):
        apps = {"stock": stock, "bubblewrap": ours}
        interleaved(apps, 1, "grow", 1)
        yield from against_stock(
            "No-op command", medians(interleaved(apps, 150, "no_op")), {"bubblewrap": 25}
        )
        first = medians(interleaved(apps, 15, "first_command"))
        yield from against_stock("Create and first command", first, {"bubblewrap": 8})
