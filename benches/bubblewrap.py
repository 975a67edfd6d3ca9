"""The bubblewrap provider through `ExecutionManager`, beside the stock host's Docker provider."""

import tempfile

from containers import after, against_stock, interleaved, medians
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
        for how, rounds, count in (("15 in a row", 10, 15), ("each after one of stock's", 150, 1)):
            no_op = medians(interleaved(apps, rounds, "no_ops", count))
            yield from against_stock(f"No-op command, {how}", no_op, {"bubblewrap": 25})
        # The engine is still busy with a removed container for a moment.
        settled = {name: after(0.5, ask) for name, ask in apps.items()}
        first = medians(interleaved(settled, 15, "first_command"))
        yield from against_stock("Create and first command", first, {"bubblewrap": 8})
