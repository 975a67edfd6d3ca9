"""The tools with which an agent runs commands and looks after tasks. A model reads their docstrings."""

from dataclasses import asdict, replace

from agentkernel.sandbox import SandboxTask

from ak_sandbox import _native
from ak_sandbox.host.broker.replies import to_model
from ak_sandbox.host.tool_calls import answer, outcome_reply
from ak_sandbox.host.types import Manager
from ak_sandbox.tasks.methods import cancel_task, check_task, pending_tasks
from ak_sandbox.tasks.progress import TaskProgress

_ID_CHARS = 200
# A tool waits no longer than `broker.wait_timeout`, unless that is too short to be of use.
_SHORTEST_LIMIT_SECONDS = 10
_NOT_A_JOB = (
    "this command is still running, or waits for an earlier one. Later calls wait for it, and it is stopped at the time "
    "limit of a call; if it is a server, cancel it and start it with background=true"
)
_MAX_LISTED_TASKS = 20


async def run_command(
    command: str, sandbox_session_id: str | None = None, profile: str | None = None, background: bool = False
) -> str:
    """Run a shell command in the sandbox. Each command gets a new shell, which starts in the workspace.

    Args:
        command: The command line.
        sandbox_session_id: The sandbox session to run it in; omit for the default session.
        profile: The workload profile to run under; omit for the default profile.
        background: True for a server or other long job, which then runs beside your other calls. The default is false.

    Returns:
        JSON with stdout, stderr, exit_code and sandbox_session_id; or, for a job or a slow command, status
        "pending" and the task_id for check_sandbox_task; or an "error".
    """

    async def run(manager: Manager) -> str:
        options = {
            "profile": profile,
            "sandbox_session_id": sandbox_session_id,
            "wait": manager._config.broker.wait_timeout,
        }
        outcome = await manager.execute(command=command, background=background, **options)
        if isinstance(outcome, SandboxTask) and not background:
            # A job's reply is the same in all else.
            outcome = outcome.model_copy(
                update={"notice": "; ".join(filter(None, (outcome.notice, _NOT_A_JOB)))}
            )
        return outcome_reply(outcome)

    return await answer("run_command", run, sandbox_session_id)


async def check_sandbox_task(task_id: str, offset: int | None = None, wait: float = 0) -> str:
    """Get the status and the output of a background job, or of any call that replied "pending".

    Args:
        task_id: The task_id of that reply.
        offset: The byte of the output to start at. Omit it for what is new since your last check. A negative one,
            such as -4000, gives the end of the output, and makes wait last until the task ends.
        wait: The most seconds to wait for new output or for the task's end. The default is 0.

    Returns:
        JSON with status ("pending", "succeeded", "failed", "timed_out", "cancelled" or "unknown"), output and
        next_offset, and the result once the task has ended. "skipped" and "remaining" count the bytes that were
        left out before and after the output.
    """

    async def check(manager: Manager) -> str:
        longest = max(manager._config.broker.wait_timeout, _SHORTEST_LIMIT_SECONDS)
        return _reply(
            manager,
            task_id,
            await check_task(manager, task_id, offset=offset, wait=min(float(wait or 0), longest)),
        )

    return await answer("check_sandbox_task", check, None)


async def cancel_sandbox_task(task_id: str) -> str:
    """Stop a background job or a pending call, with every process that it has started.

    Args:
        task_id: The task_id of the reply that said "pending".

    Returns:
        JSON as check_sandbox_task gives it, with the last of the output.
    """

    async def cancel(manager: Manager) -> str:
        return _reply(manager, task_id, await cancel_task(manager, task_id))

    return await answer("cancel_sandbox_task", cancel, None)


def _reply(manager: Manager, task_id: str, found: TaskProgress | None) -> str:
    if found is None:
        pending = ", ".join(pending_tasks(manager)[-_MAX_LISTED_TASKS:]) or "none"
        notice = f"this conversation has no such task; those that were running when last seen are: {pending}"
        return to_model(
            {"task_id": _native.clip_reply(str(task_id), _ID_CHARS), "status": "unknown", "notice": notice},
            None,
        )
    fields = asdict(replace(found, output=found.output and _native.without_colours(found.output)))
    carried = (fields["result"] or {}).pop("changes", None)
    has_output = found.output is not None
    return to_model(
        {
            name: value
            for name, value in fields.items()
            if value or (has_output and name in ("output", "next_offset"))
        },
        carried,
    )
