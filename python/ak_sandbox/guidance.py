"""What the model is told of our tools, and of what each profile permits."""

from ak_sandbox import _native
from ak_sandbox.deployment import profiles
from ak_sandbox.host.types import SandboxConfig

_INSTALLING = (
    "- install_packages(packages, ecosystem, sandbox_session_id, profile, path): install packages from the "
    "registry into a sandbox session. Give one spec an entry, with no spaces: name or name==1.2.3 for "
    "python, name or name@1.2.3 for node. URLs, paths and installer options are rejected."
)
_PROJECTS = (
    "- install_project(path, ecosystem, groups, sandbox_session_id, profile): install what a project in the "
    "workspace needs to run its tests, with its own tool and lock file, or from one requirements file. "
    "Name any other extras or dependency groups that you need."
)
_SHARING = (
    "- share_sandbox_file(path, sandbox_session_id, profile): get a download link for a file that you have made, "
    "and give the user its url. The user cannot see the workspace. Files that the user attaches are in uploads/."
)
_BY_TOOL = {"install_packages": _INSTALLING, "install_project": _PROJECTS, "share_sandbox_file": _SHARING}
_REFUSALS = (
    'If a result says that something is "not permitted", report that to the user. Do not work round it '
    "with run_command or run_code."
)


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
        "install_packages": profiles.permits_installs(config),
        "install_project": has_projects,
        "share_sandbox_file": config.attachments,
    }
    return [name for name in is_offered if is_offered[name]]


def extend(hosts_text: str, added_tools: list[str], config: SandboxConfig) -> str:
    """The host's guidance, followed by ours."""
    lines = [hosts_text]
    if added_tools:
        lines.append("One more tool:" if len(added_tools) == 1 else "More tools:")
        lines += [_BY_TOOL[name] for name in added_tools]
    lines.append("What each profile permits:")
    for name, profile in config.profiles.items():
        enforcement = profiles.enforcement(profile)
        lines.append(f"- '{name}': {'; '.join([permissions(enforcement), *enforcement.guidance])}")
    if "not permitted" not in hosts_text:
        lines.append(_REFUSALS)
    return "\n".join(lines)
