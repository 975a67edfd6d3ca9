"""An agent's calls about tasks."""

import json

from agentkernel.sandbox import tools


async def start_job(command):
    reply = json.loads(await tools.run_command(command, background=True))
    assert reply.get("status") == "pending", reply
    return reply["task_id"]


async def check(task_id, **options):
    return json.loads(await tools.check_sandbox_task(task_id, **options))


async def read_until(task_id, text):
    """The task's new output, once that has `text`."""
    output = ""
    for _ in range(12):
        reply = await check(task_id, wait=10)
        if text in (output := output + reply.get("output", "")):
            return output
        assert reply.get("status") == "pending", reply
    raise AssertionError(f"{text!r} never came: {output!r}")
