"""Native calls from any thread and loop, across fork, and at interpreter exit."""

import asyncio
import inspect
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from agentkernel.sandbox import SandboxPolicy, SandboxPrincipal
from agentkernel.sandbox.factory import SandboxProviderFactory

from lab.app import run_python, sandbox_block, write_config

ACCESS = {"principal": SandboxPrincipal(subject="agent"), "policy": SandboxPolicy()}
PRELUDE = """
import asyncio, os, sys, threading, time
from agentkernel.sandbox import ExecutionManager, SandboxPolicy, SandboxPrincipal
from agentkernel.sandbox.factory import SandboxProviderFactory
provider = SandboxProviderFactory.get()
sandbox = asyncio.run(provider.create(principal=SandboxPrincipal(subject="a"), policy=SandboxPolicy()))
"""


async def test_calls_are_coroutines_that_work_on_any_thread_and_loop(app, local):
    app.load(local.profile())
    sandbox = await SandboxProviderFactory.get().create(**ACCESS)
    # Each waits for all the others, so this ends only if no call holds the GIL or a shared thread.
    meet = "touch {0}; until [ $(ls | wc -l) = 16 ]; do sleep 0.05; done; echo {0}"

    def on_own_loop(number):
        call = sandbox.execute_command(meet.format(number), 60)
        assert inspect.iscoroutine(call)
        return int(asyncio.run(call).stdout)

    with ThreadPoolExecutor(16) as threads:
        assert list(threads.map(on_own_loop, range(16))) == list(range(16))


async def test_a_create_that_is_cancelled_at_any_moment_leaves_nothing(app, local, workdir):
    app.load(local.profile())
    provider = SandboxProviderFactory.get()

    for turns in range(40):
        call = asyncio.create_task(provider.create(**ACCESS))
        for _ in range(turns):
            await asyncio.sleep(0)
        if call.cancel():
            with pytest.raises(asyncio.CancelledError):
                await call
        else:
            await provider.destroy(call.result().id)
        assert os.listdir(workdir) == []


def test_a_forked_child_uses_what_its_parent_made(tmp_path, backend):
    write_config(tmp_path, sandbox_block(backend.profile(scope="per_call"), flavor="thread"))
    script = """
def use(who):
    print(asyncio.run(sandbox.execute_command(f"echo {who}")).stdout.strip(), flush=True)
    print(asyncio.run(ExecutionManager.get().execute(command=f"echo {who}")).stdout.strip(), flush=True)
use("parent")
if os.fork() == 0:
    use("child")
    sys.exit(7)
print(os.waitstatus_to_exitcode(os.wait()[1]))
use("parent")
asyncio.run(provider.destroy(sandbox.id))
"""

    result = run_python(PRELUDE + script, tmp_path)

    assert result.stdout.split() == ["parent"] * 2 + ["child"] * 2 + ["7"] + ["parent"] * 2, result.stderr


def test_exit_with_calls_in_flight_is_clean_and_kills_them(tmp_path, local, sleeper):
    write_config(tmp_path, sandbox_block(local.profile()))
    script = f"""
async def busy():
    await asyncio.gather(sandbox.execute_command("touch began; {sleeper}"), *(chatter() for _ in range(8)))
async def chatter():
    while True:
        await sandbox.upload_file("file", b"x")
for _ in range(30):
    if os.fork() == 0:
        threading.Thread(target=asyncio.run, args=(busy(),), daemon=True).start()
        while not os.path.exists(sandbox.id + "/began"):
            time.sleep(0.01)
        sys.exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
    os.remove(sandbox.id + "/began")
"""

    result = run_python(PRELUDE + script, tmp_path)

    assert result.stdout.split() == ["0"] * 30, result.stderr
    assert "panicked" not in result.stderr
    assert subprocess.run(["pgrep", "-fx", sleeper]).returncode == 1
