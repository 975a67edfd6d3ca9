"""The agent's `install_packages` tool, and what the model is told of its permissions."""

import logging
from collections.abc import Callable
from typing import cast

from agentkernel.core.model import SystemTool
from agentkernel.sandbox import ExecutionManager, tools

from ak_sandbox import _native
from ak_sandbox.errors import SandboxConfigError
from ak_sandbox.host.config import idle, profiles, startup
from ak_sandbox.host.patching import assign, wrap
from ak_sandbox.host.types import Manager

_log = logging.getLogger("ak.sandbox.tools")

_INSTALLING = (
    "- install_packages(packages, ecosystem, sandbox_session_id, profile): install packages from the "
    "registry into a sandbox session. Give one spec an entry, with no spaces: name or name==1.2.3 for "
    "python, name or name@1.2.3 for node. URLs, paths and installer options are rejected."
)
_REFUSALS = (
    'If a result says that something is "not permitted", report that to the user. Do not work round it '
    "with run_command or run_code."
)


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
    try:
        manager = cast(Manager | None, ExecutionManager.get())
        if manager is None:
            return tools._DISABLED
        outcome = await manager.install_packages(
            packages,
            ecosystem=ecosystem,
            profile=profile,
            sandbox_session_id=sandbox_session_id,
            wait=profiles.sandbox_config().broker.wait_timeout,
        )
        return tools._outcome_json(outcome)
    except Exception as error:
        # Only the type: an operator's rule may quote a spec in its message.
        _log.warning("install_packages failed with %s", type(error).__name__)
        return tools._error_json(error, sandbox_session_id)


def permissions(enforcement: _native.Enforcement) -> str:
    """The languages and ecosystems that a profile both permits and has."""
    languages, ecosystems = enforcement.languages, enforcement.ecosystems
    runs = "those of its provider" if languages is None else ", ".join(languages) or "none (commands only)"
    return f"languages: {runs}; package ecosystems: {', '.join(ecosystems) or 'none (no installs)'}"


def _get_sandbox_tools(original: Callable[[], list[SystemTool]]) -> list[SystemTool]:
    config = profiles.sandbox_config()
    startup.check(config)
    idle.start_unless_queued(config)
    built = original()
    by_name = {tool.name: tool for tool in built}
    if "install_packages" in by_name:
        raise SandboxConfigError(
            "this agentkernel has its own install_packages tool; upgrade ak-sandbox, or pin agentkernel to a release without it"
        )
    guidance = [built[0].description]
    if profiles.permits_installs(config):
        # A copy, so that it has whatever else the host gives a tool that runs commands, such as a tier.
        ours = {"name": "install_packages", "description": "", "func": install_packages}
        built.append(by_name["run_command"].model_copy(update=ours))
        guidance += ["One more tool:", _INSTALLING]
    guidance.append("What each profile permits:")
    guidance += [
        f"- '{name}': {permissions(profiles.enforcement(profile))}"
        for name, profile in config.profiles.items()
    ]
    # The host puts the first tool's description into the system prompt.
    built[0].description = "\n".join([*guidance, _REFUSALS])
    return built


def hook() -> None:
    """Add the tool."""
    assign(tools, install_packages=install_packages)
    wrap(tools, "get_sandbox_tools", _get_sandbox_tools)
