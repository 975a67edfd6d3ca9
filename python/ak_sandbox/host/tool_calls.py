"""Makes a tool's call on the host's manager, and gives its reply in the host's form."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from typing import cast

from agentkernel.sandbox import ExecutionManager, SandboxResult, SandboxTask, tools
from agentkernel.sandbox.broker.base import BrokerOperation

from ak_sandbox import _native
from ak_sandbox.dispatch import AS_GIVEN
from ak_sandbox.host.broker.replies import to_model
from ak_sandbox.host.types import Manager

_log = logging.getLogger("ak.sandbox.tools")

_PATH_CHARS = 500


async def answer(tool: str, work: Callable[[Manager], Awaitable[str]], sandbox_session_id: str | None) -> str:
    """The reply that `work` gives, or that of its error."""
    try:
        manager = ExecutionManager.get()
        return tools._DISABLED if manager is None else await work(cast(Manager, manager))
    except Exception as error:
        # An operator's rule may quote a spec in its message, and a spec may hold a password.
        _log.warning("%s failed: %s", tool, type(error).__name__ if tool.startswith("install") else error)
        return tools._error_json(error, sandbox_session_id)


def outcome_reply(outcome: SandboxResult | SandboxTask) -> str:
    """The reply about a program that has run, or is running."""
    return tools._outcome_json(outcome)


async def transfer(
    manager: Manager,
    operation: BrokerOperation,
    payload: Mapping[str, object],
    sandbox_session_id: str | None,
    profile: str | None,
) -> SandboxResult | SandboxTask:
    """Move a file that a model has named. The manager's `upload` and `download` would drop the result."""
    return await manager._submit_op(
        operation, {**payload, AS_GIVEN: True}, profile=profile, sandbox_session_id=sandbox_session_id
    )


def file_reply(
    path: str,
    fields: dict[str, object],
    sandbox_session_id: str | None,
    profile: str | None,
    carried: list[str] | None = None,
) -> str:
    """The reply about the file at `path`."""
    session = tools._default_session_echo(sandbox_session_id, profile)
    return to_model(
        {"path": _native.clip_reply(path, _PATH_CHARS), **fields, "sandbox_session_id": session}, carried
    )
