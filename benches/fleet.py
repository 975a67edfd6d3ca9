"""Fifty users making twenty calls each, over two queue workers and the Docker provider."""

import asyncio
import logging
import os
import tempfile
import time
from pathlib import Path

from lab.app import App
from lab.backends import Docker
from lab.fleet import Fleet, queue_services
from lab.servers import wait_until

USERS, CALLS = 50, 20


async def user(app, manager, number):
    """How many answers were not the next line of this user's own file."""
    app.new_user()
    wrong = 0
    for call in range(1, CALLS + 1):
        result = await manager.execute(command=f"echo {number} >> mine; sort -u mine; wc -l < mine", wait=300)
        wrong += getattr(result, "stdout", None) != f"{number}\n{call}\n"
    return wrong


async def crowd(app, manager):
    return sum(await asyncio.gather(*(user(app, manager, number) for number in range(USERS))))


def measure():
    docker = Docker("docker", {"image": "ak-lab/full"})
    profile, before = docker.profile() | {"idle_timeout": 45}, docker.sandboxes()
    with tempfile.TemporaryDirectory() as directory, queue_services(directory) as urls:
        fleet, app = Fleet(urls, Path(directory), partitions=8), App(Path(directory, "app"))
        fleet.broker |= {"sweep_interval": 2, "wait_poll_interval": 0.1}
        os.environ["AK_CONFIG_PATH_OVERRIDE"] = str(app.directory / "config.yaml")
        try:
            for _ in range(2):
                fleet.start_worker(profile)
            manager, began = app.start(profile, broker=fleet.broker), time.perf_counter()
            wrong = asyncio.run(crowd(app, manager))
            rate = USERS * CALLS / (time.perf_counter() - began)
            yield (
                f"{USERS} users, {CALLS} calls each, with their creates",
                f"{rate:.0f} calls a second",
                "reported",
                True,
            )
            yield "Calls lost, or answered from another sandbox", wrong, 0, wrong == 0
            deadline = time.monotonic() + 120
            wait_until(lambda: docker.sandboxes() <= before or time.monotonic() > deadline, 180)
            left = len(docker.sandboxes() - before)
            yield "Sandboxes left after the sweep", left, 0, left == 0
        finally:
            fleet.stop()
            logging.getLogger("nats").setLevel(logging.CRITICAL)  # The host's client outlives the server.
            del os.environ["AK_CONFIG_PATH_OVERRIDE"]
