"""The faults that strike from outside the application, and the errors that each of them explains."""

import asyncio
import contextlib
import math
import re
import subprocess
import sys
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

from lab.backends import docker_cli
from lab.sharing import DEPLOYMENT
from terms import CALL_LIMIT, REMOVED, REVOKED

# Each fault comes once in this many calls, and at least once.
CALLS_A_FAULT = {
    "cancellation": 500,
    "timeout": 2000,
    "removal": 4000,
    "pause": 4000,
    "revocation": 10_000,
    "outage": 10_000,
    "cut": 10_000,
    "kill": 33_000,
}


def plan(calls, chance):
    """The faults that follow each call. Kills come early, so that one worker lives long enough to grow."""
    faults = defaultdict(list)
    for fault, period in CALLS_A_FAULT.items():
        for _ in range(max(calls // period, 1)):
            last = calls // 3 if fault == "kill" else calls * 9 // 10
            faults[chance.randint(calls // 20, last)].append(fault)
    return faults


def containers(*filters):
    """The ids of this run's containers. Nothing else is ever touched."""
    filters = (f"label=agentkernel.io/deployment={DEPLOYMENT}", *filters)
    return docker_cli(
        "ps", "--all", "--quiet", "--no-trunc", *(f"--filter={text}" for text in filters)
    ).split()


async def docker(*arguments):
    """Says whether the engine answered."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        await asyncio.to_thread(docker_cli, *arguments, check=False, timeout=60)
        return True
    return False


@dataclass
class Strike:
    """It explains the errors of the calls that were under way while it lasted, and that have all of `marks`."""

    marks: set
    began: float
    ended: float = math.inf

    def explains(self, error):
        marks = {error["profile"], error["kind"], *error["sandboxes"]}
        # One that was struck while it took over saved work is named only by the error.
        marks.update(re.findall(r"[0-9a-f]{64}", error["detail"]))
        return self.marks <= marks and error["began"] <= self.ended


class Faults:
    def __init__(self, services, chance, environment):
        self.services, self.chance, self.environment = services, chance, environment
        self.directory, self.counts, self.strikes = services.directory, Counter(), []
        self.revoking, self.stuck = asyncio.Lock(), set()
        (self.directory / REMOVED).touch()

    def strike(self, *marks, seconds=math.inf):
        self.strikes.append(Strike(set(marks), time.time(), time.time() + seconds))
        return self.strikes[-1]

    def explain(self, error):
        return any(strike.explains(error) for strike in self.strikes)

    async def some_container(self):
        position, running = self.chance.random(), await asyncio.to_thread(containers, "status=running")
        return running[int(position * len(running)) :][:1]

    async def removal(self):
        for container in await self.some_container():
            self.strike(container)
            with (self.directory / REMOVED).open("a") as removed:
                print(container, file=removed)
            await docker("rm", "--force", container)

    async def pause(self):
        # The longest outlasts a call's limit and its kill.
        seconds = self.chance.choice([0.5, 3, CALL_LIMIT + 8])
        for container in await self.some_container():
            strike = self.strike(container)
            await docker("pause", container)
            await asyncio.sleep(seconds)
            # Docker can deadlock on a container that is paused as an exec starts in it.
            if await docker("unpause", container):
                strike.ended = time.time()
            else:
                self.stuck.add(container)

    async def cut(self):
        # A connection's next use finds out.
        self.strike("docker", seconds=3)
        self.services.relay.cut()

    async def outage(self):
        """The registries answer 503."""
        strike = self.strike()
        self.services.upstream.faults["/"] = self.services.channel.status = 503
        await asyncio.sleep(2)
        self.services.upstream.faults.clear()
        self.services.channel.status, strike.ended = None, time.time()

    async def revocation(self):
        async with self.revoking:
            # A recall ends a sandbox's jobs, and until then its proxy refuses every request.
            strikes = [
                self.strike(kind) for kind in ("install_revocable", "job", "secret", "install_by_command")
            ]
            await self.revoke()
            (self.directory / REVOKED).write_text(str(time.time()))
            await asyncio.sleep(15)
            (self.directory / REVOKED).unlink()
            await self.revoke("--undo")
            for strike in strikes:
                strike.ended = time.time()

    async def revoke(self, *options):
        command = await asyncio.create_subprocess_exec(
            *(Path(sys.executable).with_name("ak-sandbox"), "revoke", *options, REVOKED),
            cwd=self.directory,
            env=self.environment,
            stdout=asyncio.subprocess.DEVNULL,
        )
        if await command.wait():
            raise RuntimeError("ak-sandbox revoke failed")
