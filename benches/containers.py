"""Docker and Kubernetes through `ExecutionManager`, beside the stock providers and SWE-ReX."""

import contextlib
import statistics
import tempfile
import time
from pathlib import Path

from bare_shell import bare_shell, floor_row
from driver import application
from lab.backends import Docker
from lab.cluster import Cluster
from swe_rex import swe_rex

RUNNER_MEMORY = "for p in $(grep -l ak-runner /proc/[0-9]*/comm); do grep ^Pss: ${p%comm}smaps_rollup; done"


def interleaved(contenders, rounds, *request):
    """Each contender's answers. They take turns, so that all meet the same conditions."""
    answers = [[ask(*request) for ask in contenders.values()] for _ in range(rounds)]
    return dict(zip(contenders, zip(*answers, strict=True), strict=True))


def after(seconds, ask):
    """`ask`, with a pause before each request."""

    def paused(*request):
        time.sleep(seconds)
        return ask(*request)

    return paused


def medians(answers, column=None):
    return {
        name: statistics.median(answer if column is None else answer[column] for answer in series)
        for name, series in answers.items()
    }


def against_stock(measure, seconds, targets):
    """A row for each of our paths that has a target, which is a multiple of the stock speed."""
    for path, target in targets.items():
        speed = seconds["stock"] / seconds[path]
        result = f"{seconds[path] * 1000:.1f} ms; stock {seconds['stock'] * 1000:.1f} ms; {speed:.2f}x"
        yield f"{measure}, {path}", result, f"{target:.3g}x", speed >= target


def compare(backend, stack, *, megabytes, plain_concurrency):
    name = backend.type.capitalize()
    profiles = {
        "stock": backend.profile(),
        "runner": backend.profile(),
        "plain exec": backend.profile(resident_runner=False),
    }
    apps = {
        path: stack.enter_context(application(profile, stock=path == "stock"))
        for path, profile in profiles.items()
    }
    peers = {"SWE-ReX": stack.enter_context(swe_rex())} if backend.type == "docker" else {}
    # It follows a plain exec, which leaves the engine as busy as stock's does.
    floor = {"floor": stack.enter_context(bare_shell())} if backend.type == "docker" else {}
    interleaved(apps, 1, "grow", 1)

    no_op = medians(interleaved(apps | floor | peers, 150, "no_op"))
    yield from against_stock(
        f"{name}: no-op command", no_op, {"runner": 15 if name == "Docker" else 12, "plain exec": 1}
    )
    if floor:
        yield floor_row(f"{name}: no-op command", no_op)
    for peer in peers:
        yield (
            f"{name}: no-op command, {peer}",
            f"{no_op[peer] * 1000:.1f} ms",
            "slower than the runner",
            no_op[peer] > no_op["runner"],
        )

    first = medians(interleaved(apps, 9, "first_command"))
    yield from against_stock(f"{name}: create and first command", first, {"runner": 1 / 1.15})

    transfers = interleaved(apps, 3, "transfer", megabytes)
    for direction, column in (("up", 0), ("down", 2)):
        if backend.type == "kubernetes":
            yield from against_stock(
                f"{name}: {megabytes} MB {direction}",
                medians(transfers, column),
                {"runner": 1, "plain exec": 1},
            )
            continue
        # The caller's own bytes are the first copy of an upload.
        copies = {
            path: max(run[column + 1] for run in runs) / megabytes + (direction == "up")
            for path, runs in transfers.items()
        }
        result = "; ".join(f"{path} {count:.1f}" for path, count in copies.items())
        yield (
            f"{name}: copies in memory, {megabytes} MB {direction}",
            result,
            2,
            round(max(copies["runner"], copies["plain exec"]), 1) <= 2,
        )

    yield from concurrency(name, apps, plain_concurrency)


def concurrency(name, apps, plain_concurrency):
    for path, ask in apps.items():
        # The stock Kubernetes client breaks when two sandboxes use it at once, so each gets its own.
        ask("grow", 32, path == "stock" and name == "Kubernetes")
    apps["runner"]("soak", 32)  # Opens again the channels that idled while the others grew.
    sleeps = interleaved(apps, 3, "sleeps")
    yield from against_stock(
        f"{name}: 32 times `sleep 1`", medians(sleeps, 0), {"runner": 5, "plain exec": plain_concurrency}
    )
    errors = {path: sum(failed for _, failed in runs) for path, runs in sleeps.items()}
    yield (
        f"{name}: errors in those",
        "; ".join(f"{path} {count}" for path, count in errors.items()),
        0,
        not any(errors.values()),
    )


def soak(backend):
    with application(backend.profile() | {"max_sandboxes": 200}) as ask:
        ask("grow", 200)
        before, after = ask("soak", 1000), ask("soak", 10_000)
        runner = sum(int(line.split()[1]) for line in ask("command", 0, RUNNER_MEMORY).splitlines()) / 1000
    for measure, early, late, allowance in zip(
        ("MB", "threads", "descriptors"), before, after, (2, 0, 0), strict=True
    ):
        yield (
            f"200 sandboxes, 10,000 commands: {measure}",
            f"{early:.0f} before, {late:.0f} after",
            "flat",
            late <= early + allowance,
        )
    yield "The runner's two processes", f"{runner:.1f} MB", "under 15 MB", 0 < runner < 15


def measure():
    docker = Docker("docker", {"image": "ak-lab/full"})
    with contextlib.ExitStack() as stack:
        yield from compare(docker, stack, megabytes=100, plain_concurrency=2.5)
    yield from soak(docker)
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(Cluster(Path(stack.enter_context(tempfile.TemporaryDirectory()))))
        yield from compare(cluster.backend(), stack, megabytes=20, plain_concurrency=2)
