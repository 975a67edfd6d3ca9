"""Many calls on Docker by users who come and go, under seeded faults. Exits 1 if a target is missed.

The seed fixes which fault comes after which call. What it hits also depends on timing.
"""

import argparse
import asyncio
import os
import random
import signal
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "py_tests"))

from lab.app import sandbox_block, write_config
from lab.backends import Docker, docker_cli
from lab.relay import Relay
from lab.sharing import DEPLOYMENT
from soak_worker import CALL_LIMIT, HANG_SECONDS, USERS

IDLE_TIMEOUT = 20
# Each fault comes once in this many calls, and at least once.
CALLS_A_FAULT = {
    "cancellation": 500,
    "timeout": 2000,
    "removal": 4000,
    "pause": 4000,
    "cut": 10_000,
    "kill": 33_000,
}
FAILURES = {
    "hung": "Calls that hung",
    "wrong": "Wrong answers, or another user's",
    "lost": "Workspaces lost with no notice or error",
    "untyped": "Errors that are not typed",
}
ENDINGS = {"answered", "cancelled", "timed_out", "error", *FAILURES}


def containers(*filters):
    """The ids of this run's containers. Nothing else is ever touched."""
    filters = (f"label=agentkernel.io/deployment={DEPLOYMENT}", *filters)
    return docker_cli("ps", "--all", "--quiet", *(f"--filter={text}" for text in filters)).split()


def plan(calls, chance):
    """The faults that follow each call. Kills come early, so that one worker lives long enough to grow."""
    faults = defaultdict(list)
    for fault, period in CALLS_A_FAULT.items():
        for _ in range(max(calls // period, 1)):
            last = calls // 3 if fault == "kill" else calls * 9 // 10
            faults[chance.randint(calls // 20, last)].append(fault)
    return faults


class Soak:
    def __init__(self, calls, seed, directory, relay):
        self.calls, self.seed, self.directory, self.relay = calls, seed, directory, relay
        self.chance = random.Random(seed)
        self.plan = plan(calls, self.chance)
        self.events, self.faults, self.errors = Counter(), Counter(), Counter()
        self.worker, self.samples, self.disturbances = None, [], []
        self.made, self.seconds, self.left, self.at_rest = 0, 0, None, []

    async def start_worker(self):
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("AK_", "DOCKER_"))
        }
        arguments = f"{self.seed}-{self.faults['kill']}", str(min(self.calls // USERS, 1000))
        with (self.directory / "log").open("a") as log:
            self.worker = await asyncio.create_subprocess_exec(
                *(sys.executable, Path(__file__).resolve().with_name("soak_worker.py"), *arguments),
                cwd=self.directory,
                env=inherited | {"DOCKER_HOST": f"tcp://127.0.0.1:{self.relay.port}"},
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
            )
        await self.next_event()
        self.samples, self.at_rest = [], [self.descriptors()]

    async def end_worker(self):
        if self.worker and self.worker.returncode is None:
            self.worker.kill()
            await self.worker.communicate()

    def megabytes(self):
        pages = int(Path(f"/proc/{self.worker.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") / 10**6

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.worker.pid}/fd"))

    async def next_event(self):
        line = await asyncio.wait_for(self.worker.stdout.readline(), HANG_SECONDS + 30)
        if not line:
            raise EOFError("the worker ended by itself:\n" + (self.directory / "log").read_text()[-3000:])
        event, _, detail = line.decode().strip().partition(" ")
        self.events[event] += 1
        self.made += event in ENDINGS
        if event in FAILURES:
            print(event, detail, file=sys.stderr)
        elif event == "error":
            self.errors[detail.partition("(")[0]] += 1
        return event

    async def inject(self, fault):
        self.faults[fault] += 1
        if fault == "kill":
            await self.end_worker()
            await self.start_worker()
        elif fault == "cut":
            self.relay.cut()
        elif fault in ("removal", "pause"):
            # The longest pause outlasts a call's limit and its kill.
            seconds = self.chance.choice([0.5, 3, CALL_LIMIT + 8])
            self.disturbances.append(asyncio.create_task(disturb(fault, self.chance.random(), seconds)))
        else:
            self.worker.stdin.write(f"{fault}\n".encode())

    async def run(self):
        await self.start_worker()
        began = time.monotonic()
        while self.made < self.calls:
            if await self.next_event() not in ENDINGS:
                continue
            for fault in self.plan.pop(self.made, ()):
                await self.inject(fault)
            if self.made % max(self.calls // 400, 1) == 0:
                self.samples.append((self.megabytes(), self.descriptors()))
            if self.made % (self.calls // 10) == 0:
                print(f"{self.made:,} calls in {time.monotonic() - began:.0f} s", file=sys.stderr)
        self.seconds = time.monotonic() - began
        self.worker.stdin.write(b"stop\n")
        while await self.next_event() != "stopped":
            pass
        await asyncio.gather(*self.disturbances)
        deadline = time.monotonic() + CALL_LIMIT + IDLE_TIMEOUT + 60
        while containers() and time.monotonic() < deadline:
            await asyncio.sleep(2)
        await asyncio.sleep(2)
        self.left = len(containers())
        self.at_rest.append(self.descriptors())

    def rows(self):
        events, faults = self.events, self.faults
        rate = f"{self.made:,} in {self.seconds:.0f} s; {self.calls / self.seconds:.0f} a second"
        yield f"Calls, by {USERS} users at a time", rate, "reported", True
        ended = f"{events['destroyed']} destroyed, {events['abandoned']} abandoned"
        yield "Conversations", ended, "reported", True
        yield "Faults", ", ".join(f"{faults[name]} x {name}" for name in CALLS_A_FAULT), "reported", True
        ended = f"{events['cancelled']}; {events['timed_out']}"
        yield "Calls that ended as cancelled; as timed out", ended, "reported", True
        yield "Users who found their files after a kill", events["returned"], "some", events["returned"] > 0
        # A cut can fail each user's call and their next, and a pause one call for each second of it.
        allowed = 2 * USERS * faults["cut"] + (CALL_LIMIT + 8) * faults["pause"] + 2 * faults["removal"]
        errors = ", ".join(f"{count} x {name}" for name, count in self.errors.most_common()) or 0
        yield "Calls that a fault failed", errors, f"at most {allowed}", events["error"] <= allowed
        for event, measure in FAILURES.items():
            yield measure, events[event], 0, events[event] == 0
        memory, descriptors = zip(*self.samples, strict=True)
        # The first quarter is left out, since caches fill in it.
        quarter = len(memory) // 4
        early, late = statistics.median(memory[quarter : 2 * quarter]), statistics.median(memory[-quarter:])
        result = f"{early:.1f} MB; {late:.1f} MB"
        yield (
            "The last worker's memory, second quarter; fourth",
            result,
            "at most 5 MB more",
            late - early <= 5,
        )
        # An abandoned sandbox keeps one until it is removed.
        yield "Its descriptors at their peak", max(descriptors), "at most 150", max(descriptors) <= 150
        # Its event loops start with the first call and keep 9, and a search for idle sandboxes takes a few.
        first, last = self.at_rest
        result = f"{first}; {last}"
        yield "Its descriptors before any call; after all", result, "at most 15 more", last - first <= 15
        yield "Containers left, with no `gc`", self.left, 0, self.left == 0


async def disturb(fault, position, seconds):
    """Removes or pauses one of the running containers. It may be gone by then."""

    async def docker(*arguments):
        await asyncio.to_thread(docker_cli, *arguments, check=False, timeout=60)

    running = await asyncio.to_thread(containers, "status=running")
    for container in running[int(position * len(running)) :][:1]:
        if fault == "removal":
            await docker("rm", "--force", container)
        else:
            await docker("pause", container)
            await asyncio.sleep(seconds)
            await docker("unpause", container)


async def soak(calls, seed, flavor):
    address = docker_cli("context", "inspect", "--format", "{{.Endpoints.docker.Host}}")
    if not address.startswith("unix://"):
        sys.exit("the soak relays to an engine's unix socket")

    def dial():
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address.removeprefix("unix://"))
        return connection

    policy = {"timeout": CALL_LIMIT, "network_egress": "deny"}
    profile = Docker("docker", {"image": "ak-lab/full"}).profile(policy) | {"idle_timeout": IDLE_TIMEOUT}
    with tempfile.TemporaryDirectory() as directory, Relay(dial) as relay:
        write_config(Path(directory), sandbox_block(profile, flavor=flavor))
        run = Soak(calls, seed, Path(directory), relay)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
        try:
            await asyncio.wait_for(run.run(), 400 + calls / 70)
        except TimeoutError:
            sys.exit(f"the worker fell silent, or the run took too long, after {run.made:,} calls")
        finally:
            await run.end_worker()
            if left := containers():
                docker_cli("rm", "--force", *left, check=False)
    return list(run.rows())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--flavor", choices=["thread", "embedded"], default="thread")
    options = parser.parse_args()
    if options.calls < 1000:
        parser.error("--calls must be at least 1000")
    rows = asyncio.run(soak(**vars(options)))
    print(f"\n## soak, seed {options.seed}, {options.flavor} flavor\n")
    print("| Measure | Result | Target | Met |\n|---|---|---|---|")
    for measure, result, target, is_met in rows:
        print(f"| {measure} | {result} | {target} | {'yes' if is_met else 'NO'} |")
    sys.exit(not all(row[-1] for row in rows))


if __name__ == "__main__":
    main()
