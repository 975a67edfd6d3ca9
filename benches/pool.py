"""A new conversation's first command from a warm pool, and a call after a pause, beside the stock host."""

import contextlib
import tempfile
from pathlib import Path

from bare_shell import bare_shell, floor_row
from containers import after, against_stock, interleaved, medians
from driver import application
from lab.backends import Docker
from lab.cluster import Cluster
from llm_sandbox_pool import llm_sandbox_pool


def first_commands(backend, stack, peers):
    name = backend.type.capitalize()
    apps = {
        "stock": stack.enter_context(application(backend.profile(), stock=True)),
        "warm pool": stack.enter_context(application(backend.profile(warm_pool=2), profiles=1)),
        **peers,
    }
    interleaved(apps, 1, "first_command")
    # Stock's turn comes after a pause in which the pool has been filled again.
    first = medians(interleaved(apps | {"stock": after(4, apps["stock"])}, 9, "first_command"))
    yield from against_stock(f"{name}: create and first command", first, {"warm pool": 20})
    for peer in peers:
        result = f"{first[peer] * 1000:.1f} ms"
        yield (
            f"{name}: create and first command, {peer}",
            result,
            "slower than ours",
            first[peer] > first["warm pool"],
        )


def no_ops(docker):
    with (
        application(docker.profile(), stock=True) as stock,
        application(docker.profile()) as ours,
        bare_shell() as floor,
    ):
        apps = {"stock": stock, "runner": ours}
        interleaved(apps, 1, "grow", 1)
        in_a_row = medians(interleaved(apps | {"floor": floor}, 10, "no_ops", 15))
        yield from against_stock("Docker: no-op command, 15 in a row", in_a_row, {"runner": 20})
        yield floor_row("Docker: no-op command, 15 in a row", in_a_row)
        quiet = medians(interleaved({name: after(2, ask) for name, ask in apps.items()}, 15, "no_op"))
        yield from against_stock("Docker: no-op command after 2 s of quiet", quiet, {"runner": 15})


def measure():
    docker = Docker("docker", {"image": "ak-lab/full"})
    yield from no_ops(docker)
    with contextlib.ExitStack() as stack:
        yield from first_commands(
            docker, stack, {"llm-sandbox's pool": stack.enter_context(llm_sandbox_pool())}
        )
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(Cluster(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        yield from first_commands(cluster.backend(), stack, {})
