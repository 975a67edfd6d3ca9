"""Gives agents our tools."""

from collections.abc import Awaitable, Callable
from typing import Any

from agentkernel.core.model import SystemTool
from agentkernel.sandbox import tools

from ak_sandbox import guidance, session_tools
from ak_sandbox.deployment import housekeeping, profiles, startup
from ak_sandbox.host.patching import assign, wrap
from ak_sandbox.task_tools import cancel_sandbox_task, check_sandbox_task, run_command
from ak_sandbox.tools import (
    edit_sandbox_file,
    install_packages,
    install_project,
    read_sandbox_file,
    share_sandbox_file,
    write_sandbox_file,
)

_OURS: dict[str, Callable[..., Awaitable[str]]] = {
    tool.__name__: tool
    for tool in (
        run_command,
        check_sandbox_task,
        cancel_sandbox_task,
        read_sandbox_file,
        edit_sandbox_file,
        install_packages,
        install_project,
        share_sandbox_file,
    )
}


def _get_sandbox_tools(original: Callable[[], list[SystemTool]]) -> list[SystemTool]:
    config = profiles.sandbox_config()
    startup.check(config)
    housekeeping.start_unless_queued(config)
    built = original()
    by_name = {tool.name: tool for tool in built}
    for name in _OURS.keys() & by_name.keys():
        by_name[name].func = _OURS[name]
    added = [name for name in guidance.offered_tools(config) if name not in by_name]
    # Copies, so that they have whatever else the host gives a tool that runs commands, such as a tier.
    built += [
        by_name["run_command"].model_copy(update={"name": name, "description": "", "func": _OURS[name]})
        for name in added
    ]
    # The host puts the first tool's description into the system prompt.
    built[0].description = guidance.prompt(built[0].description, [tool.name for tool in built], config)
    return built


async def _write_sandbox_file(_: object, *arguments: Any, **keywords: Any) -> str:
    return await write_sandbox_file(*arguments, **keywords)


def hook() -> None:
    """Add the tools."""
    assign(tools, **_OURS)
    wrap(tools, "get_sandbox_tools", _get_sandbox_tools)
    wrap(tools, "write_sandbox_file", _write_sandbox_file)
    wrap(tools, "new_sandbox_session", session_tools.new_sandbox_session)
    wrap(tools, "destroy_sandbox_session", session_tools.destroy_sandbox_session)
