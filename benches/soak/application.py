"""The application that the soak runs and kills: users who come, make calls, stay away for a while, and go.

It reads an order from each line of its input: `cancellation`, `timeout` or `stop`. It writes a line of JSON
for each event. Conversations are stored in the current directory, so that the next process finds them.
"""

import asyncio
import collections
import itertools
import json
import random
import sys
import time
from pathlib import Path

from agentkernel.sandbox import ExecutionManager
from agentkernel.sandbox.errors import SandboxError, SandboxTimeoutError

from terms import HANG_SECONDS, IDLE_TIMEOUT, PROFILES, USERS
from visit import Failed, Failure, Visit

INSTALLS = {"install": 14, "install_project": 4, "install_by_command": 2, "install_revocable": 4}
# Of 10,000 calls. The last is no call: the user stays away until about when the sandbox is saved.
MIX = {
    "command": 9510,
    "code": 200,
    "transfer": 100,
    "secret": 50,
    "job": 30,
    "check_ledger": 76,
    **INSTALLS,
    "away": 10,
}
CHECKS = ("check_ledger", "check_packages")

orders = collections.deque()


def report(event, **facts):
    print(json.dumps({"event": event} | facts), flush=True)


def outcome(task, fault):
    if not task.done():
        return "hung", ""
    if task.cancelled():
        return "cancelled" if fault == "cancellation" else "untyped", "CancelledError"
    match task.exception():
        case None:
            return "answered", ""
        case Failure(args=found):
            return found
        case SandboxTimeoutError() if fault == "timeout":
            return "timed_out", ""
        # A file is missing if its sandbox was removed since the upload.
        case SandboxError() | Failed() | FileNotFoundError() as error:
            return "error", repr(error)
        case error:
            return "untyped", repr(error)


async def call(visit, kind, fault=None):
    """Makes one call, and reports how it ended."""
    began, task = time.time(), asyncio.create_task(getattr(visit, kind)())
    if fault == "cancellation":
        await asyncio.sleep(visit.chance.choice([0, 0.002, 0.02, 0.2, 1, 3]) * visit.chance.random())
        task.cancel()
    await asyncio.wait([task], timeout=HANG_SECONDS)
    event, detail = outcome(task, fault)
    visit.sandboxes.add(visit.sandbox_id())
    if event == "answered":
        return report(event, kind=kind)
    visit.was_told = True
    about = {"user": visit.name, "profile": visit.profile, "sandboxes": list(visit.sandboxes)}
    report(event, kind=kind, detail=detail, began=began, notices=visit.notices, **about)
    await asyncio.sleep(event == "error")


async def check(visit):
    for kind in CHECKS:
        await call(visit, kind)


async def step(visit):
    fault, chance = orders.popleft() if orders else None, visit.chance
    if fault == "cancellation":
        kind = chance.choice(["endless", "endless", "install", "install_project"])
    else:
        kind = "endless" if fault else chance.choices(list(MIX), MIX.values())[0]
    if kind == "away":
        await asyncio.sleep(IDLE_TIMEOUT + chance.uniform(2, 12))
    else:
        await call(visit, kind, fault)
    if kind == "away" or kind in INSTALLS:
        await check(visit)


async def seat(number, seed, longest_visit, stop):
    """One user after another. After a kill, the last user comes back."""
    chance, file = random.Random(f"{seed}-{number}"), Path(f"seat-{number}.json")
    await asyncio.sleep(number * 0.2)
    for turn in itertools.count():
        if file.exists():
            visit = Visit(chance, *json.loads(file.read_text()))
            await check(visit)
            report("returned")
        else:
            visit = Visit(chance, f"user-{seed}-{number}-{turn}", PROFILES[number % 2])
        saved_at = 0
        for _ in range(chance.randint(1, longest_visit)):
            await step(visit)
            if time.monotonic() - saved_at > 1:
                saved_at = time.monotonic()
                file.with_suffix(".new").write_text(json.dumps(visit.arguments()))
                file.with_suffix(".new").replace(file)
            if stop.is_set():
                break
        await check(visit)
        file.unlink()
        if chance.random() < 0.5:
            await call(visit, "destroy")
        report("left")
        if stop.is_set():
            return


async def main(seed, longest_visit):
    stop, lines = asyncio.Event(), asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
    ExecutionManager.get()
    report("ready")

    async def take_orders():
        while (order := (await lines.readline()).decode().strip()) not in ("stop", ""):
            orders.append(order)
        stop.set()

    seats = (seat(number, seed, int(longest_visit), stop) for number in range(USERS))
    await asyncio.gather(take_orders(), *seats)
    report("stopped")
    await lines.read()  # It stays, to remove the sandboxes that were abandoned.


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
