"""Holds a profile's `access` in the host's tools that make and destroy sandbox sessions."""

from collections.abc import Awaitable, Callable

from ak_sandbox import callers
from ak_sandbox.host.tool_calls import answer
from ak_sandbox.host.types import Manager

type Tool = Callable[..., Awaitable[str]]


async def new_sandbox_session(original: Tool, name: str | None = None, profile: str | None = None) -> str:
    """The host's tool, for a caller who may use the profile."""

    async def work(manager: Manager) -> str:
        who = callers.requester(manager, profile or manager._config.default_profile, None)
        await callers.admit_or_record(manager, callers.NEW_SESSION, who)
        return await original(name, profile)

    return await answer("new_sandbox_session", work, None)


async def destroy_sandbox_session(original: Tool, sandbox_session_id: str) -> str:
    """The host's tool, for a caller who may use the session's profile."""

    async def work(manager: Manager) -> str:
        if session := manager._find_session(sandbox_session_id):
            who = callers.requester(manager, session.profile, sandbox_session_id)
            await callers.admit_or_record(manager, "destroy", who)
        return await original(sandbox_session_id)

    return await answer("destroy_sandbox_session", work, sandbox_session_id)
