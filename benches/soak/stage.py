"""Runs the application, and on a queue its workers, through a number of calls and their faults."""

import asyncio
import json
import os
import random
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

from faults import Faults, containers, plan
from lab.fleet import WORKER
from terms import FAILURES, HANG_SECONDS, IDLE_TIMEOUT, PROFILES, RETAIN, USERS


def megabytes(process):
    pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 10**6


def descriptors(process):
    return len(os.listdir(f"/proc/{process.pid}/fd"))


class Stage:
    def __init__(self, services, calls, seed, workers):
        self.directory, self.calls, self.seed, self.workers = services.directory, calls, seed, workers
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(("AK_", "DOCKER_"))
        }
        (self.directory / "tmp").mkdir()
        self.environment = inherited | services.variables() | {"TMPDIR": str(self.directory / "tmp")}
        chance = random.Random(seed)
        self.plan, self.faults = plan(calls, chance), Faults(services, chance, self.environment)
        self.events, self.answered, self.tasks = Counter(), Counter(), []
        # By the name of each process that lives: it, its megabytes and descriptors over time, and the latter at rest.
        self.processes, self.samples, self.at_rest = {}, defaultdict(list), {}
        self.made = self.seconds = 0

    @property
    def application(self):
        return self.processes["application"]

    async def start(self, name):
        if name == "application":
            seed, longest_visit = f"{self.seed}-{self.faults.counts['kill']}", min(self.calls // USERS, 1000)
            arguments = Path(__file__).resolve().with_name("application.py"), seed, str(longest_visit)
        else:
            arguments = "-c", WORKER.replace("INFO", "WARNING")
        with (self.directory / "log").open("a") as log:
            pipe = asyncio.subprocess.PIPE if name == "application" else None
            self.processes[name] = await asyncio.create_subprocess_exec(
                sys.executable,
                *arguments,
                cwd=self.directory,
                env=self.environment,
                stdin=pipe,
                stdout=pipe,
                stderr=log,
            )
        self.samples[name].clear()
        if name == "application":
            await self.next_event()

    async def kill(self, name):
        if (process := self.processes[name]).returncode is None:
            process.kill()
            await process.communicate()

    async def next_event(self):
        line = await asyncio.wait_for(self.application.stdout.readline(), HANG_SECONDS + 30)
        if not line:
            raise EOFError(
                "the application ended by itself:\n" + (self.directory / "log").read_text()[-3000:]
            )
        facts = json.loads(line)
        event = facts["event"]
        if event == "error" and not self.faults.explain(facts):
            event = "unexplained"
        if event in FAILURES:
            print(time.strftime("%T"), event, line.decode(), end="", file=sys.stderr)
        self.events[event] += 1
        self.answered[facts.get("kind")] += event == "answered"
        self.made += "kind" in facts
        return facts

    async def inject(self, fault):
        self.faults.counts[fault] += 1
        if fault == "kill":
            name = "worker 1" if self.workers else "application"
            self.faults.strike(seconds=1)
            await self.kill(name)
            await self.start(name)
        elif fault in ("cancellation", "timeout"):
            self.application.stdin.write(f"{fault}\n".encode())
        else:
            self.tasks.append(asyncio.create_task(getattr(self.faults, fault)()))

    async def run(self):
        for name in [*(f"worker {number + 1}" for number in range(self.workers)), "application"]:
            await self.start(name)
        began = time.monotonic()
        while self.made < self.calls:
            if "kind" not in await self.next_event():
                continue
            for fault in self.plan.pop(self.made, ()):
                await self.inject(fault)
            if self.made % max(self.calls // 400, 1) == 0:
                for name, process in self.processes.items():
                    self.samples[name].append((megabytes(process), descriptors(process)))
            if self.made % (self.calls // 10) == 0:
                print(f"{self.made:,} calls in {time.monotonic() - began:.0f} s", file=sys.stderr)
        self.application.stdin.write(b"stop\n")
        while (await self.next_event())["event"] != "stopped":
            pass
        self.seconds = time.monotonic() - began
        await asyncio.gather(*self.tasks)
        await self.wind_down()

    def sandboxes(self):
        return len(set(containers()) - self.faults.stuck) + len(list(self.directory.glob("sandboxes/*")))

    async def wind_down(self):
        """Waits for the workers to remove all but their pools, and then ends them as a deployment would."""
        pooled = len(PROFILES) * max(self.workers, 1)
        deadline = time.monotonic() + 4 * IDLE_TIMEOUT + RETAIN + 60
        while time.monotonic() < deadline and (
            self.sandboxes() > pooled or any(self.directory.glob("state/saved-1/*"))
        ):
            await asyncio.sleep(2)
        self.at_rest = {name: descriptors(process) for name, process in self.processes.items()}
        for name, process in self.processes.items():
            process.stdin.close() if name == "application" else process.terminate()
        await asyncio.wait_for(asyncio.gather(*(process.wait() for process in self.processes.values())), 90)
