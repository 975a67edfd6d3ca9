"""One application in a process of its own, stock or not, that times what it is asked to.

It reads the name of a measure from each line of its input, and answers with a JSON line.
"""

import asyncio
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from agentkernel.core.base import Session
from agentkernel.sandbox import ExecutionManager

from memory import PeakGrowth, resident, status


class Measures:
    def __init__(self):
        self.manager = ExecutionManager.get()
        self.users = []

    async def command(self, user, command="true"):
        result = await self.manager.execute(command=command, sandbox_session_id=self.users[user])
        assert result.exit_code == 0, result
        return result.stdout

    async def grow(self, count, apart=False):
        """With `apart`, each has its own profile, and so its own provider and client."""
        while len(self.users) < count:
            # Not default sessions, which the stock host would make wait for each other.
            self.users.append(
                self.manager.new_session(str(len(self.users)) if apart else None).sandbox_session_id
            )
            await self.command(-1)

    async def no_op(self):
        return await timed(self.command(0))

    async def no_ops(self, count):
        """The median of that many in a row."""
        return statistics.median([await self.no_op() for _ in range(count)])

    async def code(self, code):
        """What it printed, and the worker's peak growth meanwhile."""
        with PeakGrowth() as growth:
            result = await self.manager.execute(code=code, sandbox_session_id=self.users[0])
        assert result.exit_code == 0, result
        return result.stdout, growth.megabytes

    async def evaluate(self, code):
        began = time.perf_counter()
        result = await self.manager.execute(code=code, sandbox_session_id=self.users[0])
        assert result.exit_code == 0, result
        return time.perf_counter() - began

    async def sleeps(self):
        """The seconds taken, and how many calls failed."""
        began = time.perf_counter()
        calls = (self.command(user, "sleep 1") for user in range(len(self.users)))
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        return time.perf_counter() - began, sum(isinstance(outcome, Exception) for outcome in outcomes)

    async def first_command(self):
        seconds = await timed(self.grow(len(self.users) + 1))
        await self.shrink(len(self.users) - 1)
        return seconds

    async def transfer(self, megabytes):
        """Seconds and peak growth, for the upload and for the download."""
        first = {"sandbox_session_id": self.users[0]}
        content = os.urandom(megabytes * 10**6)
        with PeakGrowth() as up:
            upload = await timed(self.manager.upload("file", content, **first))
        with PeakGrowth() as down:
            began = time.perf_counter()
            copy = await self.manager.download("file", **first)
            download = time.perf_counter() - began
        assert copy == content
        return upload, up.megabytes, download, down.megabytes

    async def soak(self, commands):
        """Memory, threads and descriptors after that many commands, spread over every sandbox."""
        for number in range(commands):
            await self.command(number % len(self.users))
        return resident(), status("Threads"), len(os.listdir("/proc/self/fd"))

    async def shrink(self, count):
        while len(self.users) > count:
            await self.manager.destroy_session(self.users.pop())


async def timed(call):
    began = time.perf_counter()
    await call
    return time.perf_counter() - began


@contextlib.contextmanager
def application(profile, *, stock=False, profiles=33):
    """Starts a driver, and yields a function that asks it for a measure."""
    with tempfile.TemporaryDirectory() as directory:
        config = {
            "sandbox": {
                "enabled": True,
                "broker": {"flavor": "embedded"},
                "profiles": dict.fromkeys(["default", *map(str, range(profiles - 1))], profile),
            }
        }
        Path(directory, "config.yaml").write_text(json.dumps(config))
        environment = os.environ | {"AK_SANDBOX_AUTO_ACTIVATE": "0" if stock else "1"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, __file__], cwd=directory, env=environment, **pipes) as process:

            def ask(*request):
                print(json.dumps(request), file=process.stdin, flush=True)
                return json.loads(process.stdout.readline())

            yield ask


async def serve():
    Session.current_session.set(Session("bench"))
    measures = Measures()
    try:
        for line in sys.stdin:
            name, *arguments = json.loads(line)
            print(json.dumps(await getattr(measures, name)(*arguments)), flush=True)
    finally:
        await measures.shrink(0)


if __name__ == "__main__":
    asyncio.run(serve())
