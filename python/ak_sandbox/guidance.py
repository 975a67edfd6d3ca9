"""The sandbox's part of the system prompt. It is sent with every turn, so it leaves to each tool's schema what that says."""

import functools
import os
import platform
import re
import shutil
import subprocess

from ak_sandbox import _native
from ak_sandbox.deployment import profiles
from ak_sandbox.host.types import ProfileConfig, SandboxConfig
from ak_sandbox.rules import provider_key

_OPENING = (
    "[Sandbox execution]\n"
    "You have a sandbox in which you can run code and shell commands, and keep files. Prefer running real code to "
    "working a result out yourself, and report its actual output."
)
# What is said of the tools, by those that each line needs.
_TOOLS = {
    ("run_code", "run_command"): (
        "run_code runs code, and run_command a shell command. Each command is a new shell that starts in the "
        "workspace, so cd, export and source last only for that command."
    ),
    ("check_sandbox_task", "cancel_sandbox_task"): (
        'A slow call replies "pending" with a task_id. check_sandbox_task gives its output and can wait, and '
        "cancel_sandbox_task stops it."
    ),
    ("read_sandbox_file", "write_sandbox_file", "edit_sandbox_file"): (
        "read_sandbox_file and write_sandbox_file take whole text files, and edit_sandbox_file changes a part of one."
    ),
    ("install_packages",): (
        "install_packages installs from the registry. Give one spec an entry, with no spaces: name or name==1.2.3 "
        "for python, name or name@1.2.3 for node. URLs, paths and installer options are rejected."
    ),
    ("install_project",): (
        "install_project installs what a project in the workspace needs to run its tests, by its own lock file or "
        "from one requirements file. Name any other extras or dependency groups that you need."
    ),
    ("share_sandbox_file",): (
        "share_sandbox_file gives a download link for a file that you have made; give the user its url. The user "
        "cannot see the workspace. Files that the user attaches are in uploads/."
    ),
    ("new_sandbox_session", "list_sandbox_sessions", "destroy_sandbox_session"): (
        "Omit sandbox_session_id and profile to stay in the default sandbox. For a separate one, look in "
        "list_sandbox_sessions or call new_sandbox_session, and pass its id; never invent one. "
        "destroy_sandbox_session removes one."
    ),
}
_REPLIES = (
    'A reply with an "error" has failed: mend the cause or tell the user, and never describe it as done. '
    'A "notice" is for you: go on with your work, and tell the user only if work was lost or they did not get what '
    'they asked for. If a reply says that something is "not permitted", report that to the user, and do not work '
    "round it with run_command or run_code."
)
_MACHINE_PATH = "/usr/local/bin:/usr/bin:/bin"


def permissions(enforcement: _native.Enforcement) -> str:
    """The languages and ecosystems that a profile both permits and has."""
    languages, ecosystems = enforcement.languages, enforcement.ecosystems
    runs = "those of its provider" if languages is None else ", ".join(languages) or "none (commands only)"
    return f"languages: {runs}; package ecosystems: {', '.join(ecosystems) or 'none (no installs)'}"


def offered_tools(config: SandboxConfig) -> list[str]:
    """The names of those of our tools that some profile has a use for."""
    has_projects = any(
        profiles.enforcement(profile).project_ecosystems for profile in config.profiles.values()
    )
    is_offered = {
        "cancel_sandbox_task": True,
        "edit_sandbox_file": True,
        "install_packages": profiles.permits_installs(config),
        "install_project": has_projects,
        "share_sandbox_file": config.attachments,
    }
    return [name for name in is_offered if is_offered[name]]


@functools.cache
def _node_version(path: str | None) -> str | None:
    try:
        node = shutil.which("node", path=path)
        said = node and subprocess.run([node, "--version"], capture_output=True, text=True, timeout=5).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return found[1] if (found := re.fullmatch(r"v([\d.]+)\s*", said or "")) else None


def _programs(profile: ProfileConfig) -> list[str]:
    """Which Python and node a sandbox has, if they are this machine's and the worker is on it too."""
    is_here = profiles.sandbox_config().broker.flavor in ("embedded", "thread")
    if not is_here or profile.type not in ("bubblewrap", "local_subprocess"):
        return []
    variables = provider_key(profile, "env")
    path = os.environ.get("PATH") if profile.type == "local_subprocess" else _MACHINE_PATH
    node = _node_version(variables.get("PATH", path) if isinstance(variables, dict) else path)
    return [f"Python {platform.python_version()}, {f'node {node}' if node else 'no node'}"]


def _about(name: str, profile: ProfileConfig, is_default: bool) -> str:
    enforcement = profiles.enforcement(profile)
    facts = [permissions(enforcement), *_programs(profile), *enforcement.guidance]
    return f"- '{name}'{' (default)' if is_default else ''}: {'; '.join(facts)}"


def prompt(hosts_text: str, tools: list[str], config: SandboxConfig) -> str:
    """What takes the place of the host's text, of which only the lines about tools that we do not know are kept."""
    known = {name for names in _TOOLS for name in names}
    others = [found[0] for found in re.finditer(r"(?m)^- (\w+)\(.*$", hosts_text) if found[1] not in known]
    return "\n".join(
        [
            _OPENING,
            *(f"- {line}" for names, line in _TOOLS.items() if set(names) <= set(tools)),
            *others,
            _REPLIES,
            f"Output and file reads are cut to {config.tool_output_max_chars} characters.",
            "Profiles:",
            *(
                _about(name, profile, name == config.default_profile)
                for name, profile in config.profiles.items()
            ),
        ]
    )
