"""The agent's install tools."""

import logging
from collections.abc import Awaitable, Callable
from typing import cast

from agentkernel.core.model import SystemTool
from agentkernel.sandbox import ExecutionManager, SandboxResult, SandboxTask, tools

from ak_sandbox import guidance
from ak_sandbox.deployment import housekeeping, profiles, startup
from ak_sandbox.host import file_tools
from ak_sandbox.host.patching import assign, wrap
from ak_sandbox.host.types import Manager

_log = logging.getLogger("ak.sandbox.tools")


async def install_packages(
    packages: list[str],
    ecosystem: str = "python",
    sandbox_session_id: str | None = None,
    profile: str | None = None,
) -> str:
    """Install packages from the registry into the sandbox, and return the outcome as a JSON string.

    Args:
        packages: One spec an entry, with no spaces, such as "requests==2.32.3" or "lodash@4".
        ecosystem: Where the packages come from, such as "python" (the default) or "node".
        sandbox_session_id: The sandbox session to install into; omit for the default session.
        profile: The workload profile to run under; omit for the default profile.

    Returns:
        JSON with the installer's stdout, stderr and exit_code, and sandbox_session_id; or a task_id
        with status "pending" if the install goes on in the background; or an "error". A "notice" says
        which package a rule blocked, and "installed" may list what was installed.
    """
    return await _reply(
        "install_packages",
        lambda manager, wait: manager.install_packages(
            packages, ecosystem=ecosystem, wait=wait, profile=profile, sandbox_session_id=sandbox_session_id
        ),
        sandbox_session_id,
    )


async def install_project(
    path: str = ".",
    ecosystem: str | None = None,
    groups: list[str] | None = None,
    sandbox_session_id: str | None = None,
    profile: str | None = None,
) -> str:
    """Install the dependencies of a project in the workspace, and return the outcome as a JSON string.

    Args:
        path: The project's folder, or one manifest, such as "requirements-dev.txt".
        ecosystem: "python" or "node"; omit unless the folder has a project of each.
        groups: The extras or dependency groups to install too. "dev" adds a node project's devDependencies.
        sandbox_session_id: The sandbox session that has the project; omit for the default session.
        profile: The workload profile to run under; omit for the default profile.

    Returns:
        JSON as install_packages gives it. An "error" names the file and the line that was refused.
    """
    return await _reply(
        "install_project",
        lambda manager, wait: manager.install_project(
            path,
            ecosystem=ecosystem,
            groups=groups,
            wait=wait,
            profile=profile,
            sandbox_session_id=sandbox_session_id,
        ),
        sandbox_session_id,
    )


async def _reply(
    tool: str,
    install: Callable[[Manager, float | None], Awaitable[SandboxResult | SandboxTask]],
    sandbox_session_id: str | None,
) -> str:
    try:
        manager = cast(Manager | None, ExecutionManager.get())
        if manager is None:
            return tools._DISABLED
        return tools._outcome_json(await install(manager, profiles.sandbox_config().broker.wait_timeout))
    except Exception as error:
        # Only the type: an operator's rule may quote a spec in its message.
        _log.warning("%s failed with %s", tool, type(error).__name__)
        return tools._error_json(error, sandbox_session_id)


def _get_sandbox_tools(original: Callable[[], list[SystemTool]]) -> list[SystemTool]:
    config = profiles.sandbox_config()
    startup.check(config)
    housekeeping.start_unless_queued(config)
    built = original()
    by_name = {tool.name: tool for tool in built}
    ours: dict[str, Callable[..., Awaitable[str]]] = {
        "install_packages": install_packages,
        "install_project": install_project,
    }
    for name in ours.keys() & by_name.keys():
        # The host has described its tool, whose parameters ours shares.
        by_name[name].func = ours[name]
    added = [name for name in guidance.offered_tools(config) if name not in by_name]
    # Copies, so that they have whatever else the host gives a tool that runs commands, such as a tier.
    built += [
        by_name["run_command"].model_copy(update={"name": name, "description": "", "func": ours[name]})
        for name in added
    ]
    # The host puts the first tool's description into the system prompt.
    built[0].description = guidance.extend(built[0].description, added, config)
    return built


def hook() -> None:
    """Add the tools."""
    assign(tools, install_packages=install_packages, install_project=install_project)
    wrap(tools, "get_sandbox_tools", _get_sandbox_tools)
    file_tools.hook()
