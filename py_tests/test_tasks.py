"""Jobs and slow calls: their output so far, their limits, and their end."""

import asyncio
import json
import os

import pytest
from agentkernel.sandbox import tools
from agentkernel.sandbox.errors import SandboxPolicyError

from lab.backends import running, started
from lab.tasks import check, read_until, start_job

# It leaves its process group and its parent, and ignores the polite signal.
ESCAPES = "(setsid sh -c 'trap \"\" TERM; {0}' &) ; echo up; {0}"


async def test_a_job_outlasts_the_calls_limit_and_is_read_as_it_goes(app, backend):
    manager = app.start(backend.profile({"timeout": 4}))
    job = await start_job(
        "echo one; echo two >&2; sleep 5; until [ -e go ]; do sleep 0.1; done; echo é; exit 3"
    )

    assert await read_until(job, "two\n") == "one\ntwo\n"
    assert (await manager.execute(command="touch go")).exit_code == 0
    ended = await check(job, offset=-3, wait=10)

    assert ended == {
        "task_id": job,
        "status": "failed",
        "sandbox_session_id": "default:default",
        "output": "é\n",
        "next_offset": 11,
        "result": {"exit_code": 3},
    }
    assert (await check(job, offset=4))["output"] == "two\né\n"
    assert (await manager.task_status(job)).status == "failed"


async def test_a_cancel_ends_the_whole_tree_of_that_job_alone(app, backend, sleeper):
    manager = app.start(backend.profile())
    job, other = await start_job(ESCAPES.format(sleeper)), await start_job(f"echo up; {sleeper}1")
    for each in (job, other):
        await read_until(each, "up")

    cancelled = json.loads(await tools.cancel_sandbox_task(job))

    assert cancelled["status"] == "cancelled"
    assert (await running(manager, sleeper), await running(manager, f"{sleeper}1")) == (0, 1)
    assert [(await check(each))["status"] for each in (job, other)] == ["cancelled", "pending"]


async def test_a_job_outlives_another_calls_timeout(app, backend, sleeper):
    app.start(backend.profile({"timeout": 4}))
    job = await start_job(sleeper)

    assert "error" in json.loads(await tools.run_command("sleep 99"))
    assert (await check(job))["status"] == "pending"


async def test_jobs_are_limited_in_number_and_in_life(app, bubblewrap, sleeper):
    manager = app.start(bubblewrap.profile(max_jobs=1, job_timeout=2))
    job = await start_job(ESCAPES.format(sleeper))

    with pytest.raises(SandboxPolicyError, match=r"max_jobs.*cancel one"):
        await manager.execute(command="true", background=True)
    ended = await check(job, offset=-100, wait=10)

    assert (ended["status"], ended["output"]) == ("timed_out", "up\n")
    assert "job_timeout" in ended["notice"]
    assert await running(manager, sleeper) == 0
    assert (await check(await start_job("true"), wait=10))["status"] == "succeeded"


async def test_only_the_end_of_much_output_is_kept(app, bubblewrap):
    manager = app.start(bubblewrap.profile(), tool_output_max_chars=100)
    job = await start_job("seq 3000000")

    end = await check(job, offset=-8, wait=10)
    first = await check(job, offset=0)
    kept = await manager.execute(command="cat ~/.ak-sandbox/jobs-1/*/[0-9]* | wc -c")

    assert (end["status"], end["output"]) == ("succeeded", "3000000\n")
    assert (
        first["skipped"] + int(kept.stdout) == end["next_offset"] == first["next_offset"] + first["remaining"]
    )
    assert 2**20 - 2**17 <= int(kept.stdout) <= 3 * 2**19


async def test_a_task_is_its_conversations_alone(app, bubblewrap, sleeper):
    app.start(bubblewrap.profile(scope="per_runtime"))
    job, owner = await start_job(sleeper), app.conversations[0]

    app.new_user()
    replies = [await check(job), json.loads(await tools.cancel_sandbox_task(job))]
    app.switch_to(owner)

    assert all(reply["status"] == "unknown" and reply["notice"].endswith("are: none") for reply in replies)
    assert (await check(job))["status"] == "pending"


async def test_a_job_ends_with_its_sandbox_and_says_so(app, bubblewrap, sleeper):
    manager = app.start(bubblewrap.profile())
    removed, destroyed = await start_job(sleeper), await start_job(sleeper)
    await manager.destroy_session("default:default")

    first = await check(destroyed)
    await manager.execute(command="true")
    second = await check(removed)

    assert (first["status"], second["status"]) == ("failed", "failed")
    assert all("no longer running" in reply["result"]["error"] for reply in (first, second))


async def test_a_sandbox_with_a_job_is_not_idle(app, bubblewrap):
    manager = app.start(bubblewrap.profile() | {"idle_timeout": 1})
    job = await start_job("sleep 4; echo done")
    sandbox_id = await started(manager)

    await asyncio.sleep(3.5)

    assert (await check(job, offset=-5, wait=10))["output"] == "done\n"
    assert await started(manager) == sandbox_id


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"scope": "per_call"}, "after each call"), ({"max_jobs": 0}, "max_jobs is 0")],
)
async def test_where_there_are_no_jobs_the_reply_says_why(app, local, changes, cause):
    app.start(local.profile(**changes))

    assert cause in json.loads(await tools.run_command("true", background=True))["error"]


async def test_a_jobs_start_and_end_are_audited_and_looks_are_not(app, local, audit_log):
    app.start(local.profile(), **audit_log.keys)
    job = await start_job("exit 4")
    for _ in range(2):
        await check(job, wait=10)

    start, end = audit_log.events()[1:]

    assert (start["event"], start["task_id"], start["background"]) == ("execute_command", job, True)
    assert start["command"]["bytes"] == 6 and "exit_code" not in start
    assert (end["event"], end["outcome"], end["task_id"], end["exit_code"]) == ("job_ended", "failed", job, 4)


async def test_a_slow_call_is_read_and_cancelled_and_holds_up_no_look(app, each_provider, sleeper):
    manager = app.start(each_provider.profile(), broker={"flavor": "thread", "wait_timeout": 1})
    job = await start_job(f"echo job; {sleeper}1")
    await read_until(job, "job")
    slow = json.loads(await tools.run_command(f"echo first; {sleeper}"))["task_id"]
    queued = await start_job("echo late")

    assert await read_until(slow, "first\n") == "first\n"
    assert (await check(job, offset=0))["output"] == "job\n"
    assert "earlier call" in (await check(queued))["progress"]
    assert json.loads(await tools.cancel_sandbox_task(slow))["status"] == "cancelled"
    assert await read_until(queued, "late\n") == "late\n"
    assert await running(manager, sleeper) == 0


@pytest.mark.parametrize("flavor", ["embedded", "thread"])
async def test_an_application_follows_output_as_it_comes(app, bubblewrap, flavor):
    manager = app.start(bubblewrap.profile(), flavor=flavor)
    workspace = f"{bubblewrap.block['workdir']}/{await started(manager)}/workspace"
    told = []

    async def on_output(task_id, text):
        told.append(text)
        await asyncio.to_thread(os.mkdir, f"{workspace}/heard-{len(told)}")

    with manager.follow_output(on_output):
        result = await manager.execute(command="echo a; until [ -e heard-1 ]; do sleep 0.05; done; echo b")
        await manager.execute(command="echo quick")
    await manager.execute(command="echo unheard")

    assert (told, result.stdout) == (["a\n", "b\n", "quick\n"], "a\nb\n")


async def test_a_slow_command_says_that_it_is_no_job_and_shows_what_python_has_printed_without_colours(
    app, each_provider
):
    app.start(each_provider.profile(), broker={"flavor": "thread", "wait_timeout": 1})
    command = r"""python -c 'import time; print("\033[32mserving\033[0m on"); time.sleep(600)'"""

    reply = json.loads(await tools.run_command(command))

    assert "start it with background=true" in reply["notice"]
    await read_until(reply["task_id"], "serving on")
    assert reply["task_id"] in (await check("mistyped"))["notice"]
    await tools.cancel_sandbox_task(reply["task_id"])


async def test_a_job_that_is_killed_for_its_memory_is_told_why(app, docker):
    app.start(docker.profile({"memory_mb": 128}))

    job = await start_job("python -c 'b\"x\" * (400 << 20)'")

    assert "memory limit of 128 MB" in (await check(job, offset=-1, wait=30))["notice"]
