"""The application that the soak runs and kills: users who come, make calls and go.

It reads an order from each line of its input: `cancellation`, `timeout` or `stop`. It writes a line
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

from agentkernel.core.base import Session
from agentkernel.sandbox import ExecutionManager
from agentkernel.sandbox.errors import SandboxError, SandboxTimeoutError

USERS = 20
CALL_LIMIT = 10
# A call may wait for several answers of the engine's, each under the limit, and then for its kill.
HANG_SECONDS = 90

orders = collections.deque()


def report(event):
    print(event, flush=True)


class Visit:
    """One conversation. Its sandbox has its name in the file `owner`."""

    def __init__(self, name, stored, chance):
        self.name, self.chance, self.manager = name, chance, ExecutionManager.get()
        self.session, self.is_returning = Session(name), stored is not None
        # Whether the last call was a command that saw the file, so that no notice can have been missed.
        self.has_file = False
        Session.current_session.set(self.session)
        if stored:
            self.session.get_non_volatile_cache().set("sandbox", stored)

    async def command(self, tail=""):
        token = f"{self.chance.getrandbits(64):x}"
        had_file, self.has_file = self.has_file, False
        # Only built-ins, so that the time goes to the product.
        claim = f"[ -s owner ] || {{ echo {self.name} > owner; echo new; }}"
        result = await self.manager.execute(command=f"{claim}; read o < owner; echo $o {token}; {tail}")
        if result.exit_code:
            return f"error exit code {result.exit_code}"
        if result.stdout.removeprefix("new\n") != f"{self.name} {token}\n":
            return f"wrong {self.name} {token} got {result.stdout!r}"
        is_new, self.has_file = result.stdout.startswith("new\n"), True
        if self.is_returning and not is_new:
            report("returned")
        self.is_returning = False
        return f"lost {self.name}" if is_new and had_file and not result.notice else "answered"

    async def code(self):
        self.has_file = False
        result = await self.manager.execute(code=f"print({self.name!r})")
        if result.exit_code:
            return f"error exit code {result.exit_code}"
        return "answered" if result.stdout == f"{self.name}\n" else f"wrong {self.name} got {result.stdout!r}"

    async def transfer(self):
        self.has_file, content = False, self.chance.randbytes(self.chance.randrange(100_000))
        await self.manager.upload("file", content)
        return "answered" if await self.manager.download("file") == content else f"wrong file for {self.name}"

    async def call(self):
        """Makes one call, with a fault if one has been ordered, and says how it ended."""
        fault = orders.popleft() if orders else None
        if fault:
            task = asyncio.create_task(self.command("sleep 999"))
        else:
            (work,) = self.chance.choices([self.command, self.transfer, self.code], [988, 10, 2])
            task = asyncio.create_task(work())
        if fault == "cancellation":
            await asyncio.sleep(self.chance.choice([0, 0.002, 0.02, 0.2, 1]))
            task.cancel()
        return await outcome(task, fault)

    async def leave(self):
        if self.chance.random() < 0.5:
            return "abandoned"
        task = asyncio.create_task(self.manager.destroy_session("default:default"))
        return await outcome(task) or "destroyed"


async def outcome(task, fault=None):
    await asyncio.wait([task], timeout=HANG_SECONDS)
    if not task.done():
        return f"hung in {task.get_coro().__name__}"
    if task.cancelled():
        return "cancelled" if fault == "cancellation" else "untyped CancelledError"
    error = task.exception()
    if isinstance(error, SandboxTimeoutError) and fault == "timeout":
        return "timed_out"
    # A file is missing if its container was removed between the upload and the download.
    if isinstance(error, SandboxError | FileNotFoundError):
        return f"error {error!r}"
    return f"untyped {error!r}" if error else task.result()


async def seat(number, seed, longest_visit, stop):
    """One user after another. After a kill, every other seat's last user comes back."""
    chance, file = random.Random(f"{seed}-{number}"), Path(f"seat-{number}.json")
    last = json.loads(file.read_text()) if file.exists() and number % 2 else None
    await asyncio.sleep(number * 0.2)
    for turn in itertools.count():
        visit = Visit(*(last or (f"user-{seed}-{number}-{turn}", None)), chance)
        last, saved_at = None, 0
        for _ in range(chance.randint(1, longest_visit)):
            report(event := await visit.call())
            if time.monotonic() - saved_at > 1:
                saved_at, stored = time.monotonic(), visit.session.get_non_volatile_cache().get("sandbox")
                file.with_suffix(".new").write_text(json.dumps([visit.name, stored]))
                file.with_suffix(".new").replace(file)
            if stop.is_set():
                break
            if event.startswith("error"):
                await asyncio.sleep(1)
        report(await visit.leave())
        if stop.is_set():
            return


async def main(seed, longest_visit):
    stop, lines = asyncio.Event(), asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
    ExecutionManager.get()
    report("ready")
    seats = asyncio.gather(*(seat(number, seed, int(longest_visit), stop) for number in range(USERS)))
    while (order := (await lines.readline()).decode().strip()) not in ("stop", ""):
        orders.append(order)
    stop.set()
    await seats
    report("stopped")
    await lines.read()  # It stays, to remove the sandboxes that were abandoned.


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
