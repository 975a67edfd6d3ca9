"""Sandbox sessions in the in-process flavors, and what reaches the agent of long output."""

import asyncio
import json
import os
import pickle

import pytest
from agentkernel.core.model import AgentRequestAny
from agentkernel.sandbox import SandboxTask, tools
from agentkernel.sandbox.errors import SandboxTimeoutError
from agentkernel.sandbox.hooks import COMPLETION_REQUEST_NAME, SandboxPreHook

from lab.app import finished

FLAVORS = pytest.mark.parametrize("flavor", ["embedded", "thread"])
NOISY_FAILURE = "print('first' + 'x' * 9000 + 'the error')"


@FLAVORS
async def test_users_do_not_wait_for_each_other(app, local, tmp_path, flavor):
    manager = app.start(local.profile({"timeout": 20}), flavor=flavor)

    async def meet(mine, theirs):
        app.new_user()
        return await manager.execute(
            command=f"cd {tmp_path}; touch {mine}; until [ -e {theirs} ]; do sleep 0.02; done"
        )

    results = await asyncio.gather(meet("a", "b"), meet("b", "a"))

    assert [(result.exit_code, result.sandbox_session_id) for result in results] == [
        (0, "default:default")
    ] * 2


@FLAVORS
@pytest.mark.parametrize("scope", ["per_session", "per_runtime"])
async def test_parallel_first_calls_take_turns_in_one_sandbox(app, local, workdir, flavor, scope):
    manager = app.start(local.profile(scope=scope), flavor=flavor)

    async def call():
        if scope == "per_runtime":
            app.new_user()
        return await manager.execute(command="mkdir turn && sleep 0.05 && rmdir turn")

    assert [result.exit_code for result in await asyncio.gather(*(call() for _ in range(4)))] == [0] * 4
    assert len(os.listdir(workdir)) == 1


@FLAVORS
async def test_a_first_call_that_times_out_keeps_its_sandbox(app, local, workdir, flavor):
    manager = app.start(local.profile({"timeout": 1}), flavor=flavor)

    with pytest.raises(SandboxTimeoutError, match="it was killed"):
        await manager.execute(command="echo kept > file; sleep 99")

    assert manager.list_sessions()[0].sandbox_id == str(next(workdir.iterdir()))
    assert await manager.download("file") == b"kept\n"


async def test_a_call_after_an_unpolled_task_shares_its_sandbox(app, local, workdir):
    manager = app.start(local.profile(), flavor="thread")

    assert isinstance(await manager.execute(command="echo kept > file", wait=0), SandboxTask)

    assert await manager.download("file") == b"kept\n"
    await manager.destroy_session("default:default")
    assert os.listdir(workdir) == []


async def test_a_per_call_task_finishes_and_then_loses_its_sandbox(app, local, workdir):
    manager = app.start(local.profile(scope="per_call"), flavor="thread")

    task = await manager.execute(command="echo kept > file; sleep 0.3; cat file", wait=0.1)

    assert (await finished(manager, task)).result_summary["stdout"] == "kept\n"
    assert os.listdir(workdir) == []


async def test_a_sandbox_session_stored_by_the_stock_host_opens(app, local, workdir):
    manager = app.start(local.profile())
    (workdir / "ak-sandbox-old").mkdir()
    (workdir / "ak-sandbox-old/file").write_text("kept")
    stored = {
        "sandbox_session_id": "default:default",
        "profile": "default",
        "provider_type": "local_subprocess",
        "sandbox_id": str(workdir / "ak-sandbox-old"),
        "created_at": 1.0,
        "last_used_at": 4e9,
    }
    app.conversations[0].get_non_volatile_cache().set(
        "sandbox", {"sessions": {"default:default": stored}, "tasks": {}}
    )

    assert await manager.download("file") == b"kept"


async def test_an_install_runs_under_its_own_limit(app, local):
    policy = {"timeout": 0.01, "package_install": {"timeout": 3}}
    manager = app.start(
        local.profile(policy, package_installers={"python": ["sh", "-c", "echo started; sleep 99"]})
    )

    with pytest.raises(SandboxTimeoutError, match=r"timeout 3s.*started"):
        await manager.install_packages(["a"])


async def test_a_slow_install_becomes_a_task(app, local):
    profile = local.profile({"package_install": {}}, package_installers={"python": ["echo"]})
    app.start(profile, broker={"flavor": "thread", "wait_timeout": 0})

    pending = json.loads(await tools.install_packages(["a"]))

    assert pending["status"] == "pending"
    while (polled := json.loads(await tools.check_sandbox_task(pending["task_id"])))["status"] == "pending":
        await asyncio.sleep(0.02)
    assert polled["result"]["stdout"] == "a"


async def test_a_session_that_was_idle_is_reset_once_for_parallel_calls(app, local, workdir):
    manager = app.start(local.profile() | {"idle_timeout": 1}, flavor="thread")
    await manager.upload("file", b"")
    await asyncio.sleep(1.1)

    results = await asyncio.gather(*(manager.execute(command="ls") for _ in range(3)))

    assert [result.stdout for result in results] == [""] * 3
    assert sum("idle" in (result.notice or "") for result in results) == len(os.listdir(workdir)) == 1


async def test_every_reply_keeps_the_end_of_long_output(app, local):
    manager = app.start(local.profile(), flavor="thread")
    reply = json.loads(await tools.run_code(NOISY_FAILURE))
    await manager.upload("log", b"first" + b"x" * 9000 + b"the error")
    task = await manager.execute(code=NOISY_FAILURE, wait=0)
    while (completion := await manager._broker.result(task.task_id)) is None:
        await asyncio.sleep(0.02)
    summary = (await finished(manager, task)).result_summary
    event = AgentRequestAny(name=COMPLETION_REQUEST_NAME, content=completion)
    (injected,) = await SandboxPreHook().on_run(app.conversations[0], None, [event])

    assert json.loads(await tools.read_sandbox_file("log"))["content"].startswith("first")
    assert json.loads(await tools.read_sandbox_file("log", offset=-100))["content"].endswith("the error")
    for text in (reply["stdout"], summary["stdout"], injected.prompt):
        assert "first" in text and "characters omitted" in text and "the error" in text
    assert len(reply["stdout"]) <= 8000 and "truncated" in reply["notice"]


def held_bytes(manager):
    return len(pickle.dumps(list(manager._broker._completions._items.values())))


@FLAVORS
async def test_large_results_are_not_kept_once_they_are_delivered(app, local, flavor):
    manager = app.start(local.profile({"timeout": 2}), flavor=flavor)
    await manager.upload("file", b"x" * 2_000_000)

    assert len((await manager.execute(command="cat file")).stdout) == 2_000_000
    assert len((await manager.execute(command="cat file >&2; false")).stderr) == 2_000_000
    assert len(await manager.download("file")) == 2_000_000
    with pytest.raises(SandboxTimeoutError):
        await manager.execute(command="cat file; sleep 99")

    assert held_bytes(manager) < 100_000


async def test_results_of_unpolled_tasks_are_bounded_by_bytes_and_none_is_lost(app, local):
    manager = app.start(local.profile(), flavor="thread")
    await manager.upload("file", b"x" * 8_000_000)

    tasks = [await manager.execute(command=f"echo {n}; cat file; echo end {n}", wait=0) for n in range(7)]
    await manager.execute(command="true")  # Its turn comes after theirs.

    assert held_bytes(manager) < 33 * 2**20
    assert len((await manager._broker.result(tasks[-1].task_id)).result.stdout) > 8_000_000
    assert "waited too long" in (await manager._broker.result(tasks[0].task_id)).result.notice
    for n, task in enumerate(tasks):
        output = (await finished(manager, task)).result_summary["stdout"]
        assert output.startswith(f"{n}\n") and output.endswith(f"end {n}\n")
    assert held_bytes(manager) < 100_000
