"""Many calls with every feature on, by users who come and go, under seeded faults. Exits 1 if a target is missed.

Most are made in the application's own process, and the rest by two workers on a queue.
The seed fixes which fault comes after which call. What it hits also depends on timing.
"""

import argparse
import asyncio
import contextlib
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "py_tests"))

import report
from faults import containers
from lab.app import sandbox_block, write_config
from lab.backends import docker_cli
from lab.fleet import Fleet, queue_services
from services import Services
from stage import Stage
from terms import HANG_SECONDS, INSTALL_LIMIT


@contextlib.contextmanager
def broker(flavor, directory):
    # No call becomes a task, so that each has one ending.
    waits = {"wait_timeout": HANG_SECONDS}
    if flavor != "queue":
        yield {"flavor": flavor} | waits
        return
    with queue_services(directory) as urls:
        fleet = Fleet(urls, directory, partitions=16)
        fleet.nats["ack_wait"] = INSTALL_LIMIT + 15
        yield fleet.broker | waits | {"sweep_interval": 5}


async def soak(flavor, calls, seed, directory):
    with Services(directory) as services, broker(flavor, directory) as block:
        write_config(directory, sandbox_block(broker=block, **services.keys()))
        stage = Stage(services, calls, seed, workers=2 if flavor == "queue" else 0)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
        try:
            await stage.run()
            return report.rows(stage)
        finally:
            for name in stage.processes:
                await stage.kill(name)
            if left := set(containers()) - stage.faults.stuck:
                docker_cli("rm", "--force", *left, check=False)
            if left := [path.name for path in directory.glob("sandboxes/*")]:
                remove = Path(sys.executable).with_name("ak-sandbox"), "rm", "--profile=bubblewrap", *left
                subprocess.run(remove, cwd=directory, env=stage.environment, capture_output=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=190_000, help="in the application's process")
    parser.add_argument("--queued", type=int, default=30_000, help="on a queue")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--flavor", choices=["thread", "embedded"], default="thread")
    options = parser.parse_args()
    stages = {
        flavor: calls
        for flavor, calls in [(options.flavor, options.calls), ("queue", options.queued)]
        if calls
    }
    if not stages or min(stages.values()) < 1000:
        parser.error("--calls and --queued must each be 0 or at least 1000, and not both 0")
    has_missed = False
    for flavor, calls in stages.items():
        directory = Path(tempfile.mkdtemp(prefix="ak-soak-"))
        print(
            f"The config, the logs and the state are in {directory}, and stay if a target is missed.",
            file=sys.stderr,
        )
        rows = asyncio.run(soak(flavor, calls, options.seed, directory))
        print(f"\n## soak, seed {options.seed}, {flavor} flavor\n")
        print("| Measure | Result | Target | Met |\n|---|---|---|---|")
        for measure, result, target, is_met in rows:
            print(f"| {measure} | {result} | {target} | {'yes' if is_met else 'NO'} |", flush=True)
        if all(row[-1] for row in rows):
            shutil.rmtree(directory)
        else:
            has_missed = True
    sys.exit(has_missed)


if __name__ == "__main__":
    main()
