"""Where a call runs: the sandbox's folders, and the variables that follow from what is installed."""

from __future__ import annotations

import posix as os
import resource

from ak_guest.conda_places import python_of, use_conda
from ak_guest.system import RLIMIT_LOCKS, attempt, write_file

# The image's own file comes last, so that an identity there wins. The workspace may be root's, which git would not trust.
GIT_CONFIG = b"[user]\nname = Agent\nemail = agent@sandbox.invalid\n[safe]\ndirectory = *\n[include]\npath = /etc/gitconfig\n"


class Settings:
    """The runner's arguments, which `runner/channel.rs` gives."""

    def __init__(self, arguments: list[str]) -> None:
        self.idle_seconds, self.max_streams = map(int, arguments[:2])
        self.workspace, self.scratch, self.used_stamp = arguments[2:5]
        self.interpreter_paths = arguments[5:8]

    def stamp(self, content: bytes) -> None:
        """Record the start or the end of a call, by which its idle time is told."""
        write_file(self.used_stamp, content)


def prepare(settings: Settings, environment: dict[bytes, bytes], lock_limit: int) -> None:
    """What the launcher of a plain exec does, in `toolbox.rs`."""
    workspace = settings.workspace
    if not os.access(environment.get(b"HOME", b""), os.W_OK):
        environment[b"HOME"] = settings.scratch.encode()
    if not os.access(workspace, os.X_OK):
        attempt(os.mkdir, workspace)
        attempt(lambda: os.chmod(workspace, os.stat(workspace).st_mode | 0o700))
    attempt(os.chdir, workspace)
    attempt(resource.setrlimit, RLIMIT_LOCKS, (lock_limit, resource.getrlimit(RLIMIT_LOCKS)[1]))
    use_installed(workspace, environment)


def use_installed(workspace: str, environment: dict[bytes, bytes]) -> None:
    """Add the places that installs have made."""
    home, path = environment[b"HOME"], environment.get(b"PATH", b"/bin:/usr/bin").split(b":")
    overlay = home + b"/.ak-sandbox/venv"
    if is_folder(overlay + b"/site") and overlay + b"/bin" not in path:
        path.insert(0, overlay + b"/bin")
        environment[b"PYTHONPATH"] = b":".join(
            filter(None, (overlay + b"/site", environment.get(b"PYTHONPATH")))
        )
    scripts = (home + b"/.local/bin", workspace.encode() + b"/node_modules/.bin")
    path += [folder for folder in scripts if is_folder(folder) and folder not in path]
    environment[b"PATH"] = b":".join(path)
    use_conda(environment)


def use_project(environment: dict[bytes, bytes], argv: list[bytes]) -> None:
    """Give one of the agent's programs the last project's environment, behind the commands of `shims.py`."""
    own = environment[b"HOME"] + b"/.ak-sandbox"
    if not is_folder(own):
        return
    first = [own + b"/bin"] if is_folder(own + b"/bin") else []
    if os.access(own + b"/project/bin/python", os.X_OK):
        project = os.readlink(own + b"/project")
        first.append(project + b"/bin")
        # The environment has the overlay behind its own packages, and this variable would put it in front.
        rest = [
            path
            for path in environment.pop(b"PYTHONPATH", b"").split(b":")
            if path and path != own + b"/venv/site"
        ]
        environment.update({b"PYTHONPATH": b":".join(rest)} if rest else {})
        # `language_runtimes` may name the image's Python by its path.
        if (
            argv
            and argv[0].startswith(b"/")
            and is_same_file(argv[0], b"/proc/self/exe" if python_of(project) else project + b"/bin/python")
        ):
            argv[0] = project + b"/bin/python"
    environment[b"PATH"] = b":".join([*first, environment[b"PATH"]])


def use_script_shell(environment: dict[bytes, bytes]) -> None:
    """Put `script_shell.sh` on PATH as `sh`, since npx passes over npm's setting when it installs."""
    folder = environment.get(b"npm_config_script_shell", b"").rpartition(b"/")[0]
    if folder.startswith(b"/tmp/.ak-gateway"):
        environment[b"PATH"] = folder + b"/bin:" + environment[b"PATH"]


def give_git_an_identity(home: bytes) -> None:
    if os.access(b"/usr/bin/git", os.F_OK) or os.access(b"/usr/local/bin/git", os.F_OK):
        write_git_identity(home)


def write_git_identity(home: bytes) -> None:
    """Write the file that every other of git's overrides. `toolbox.rs` does the same for a plain exec."""
    folder = home + b"/.config/git"
    if not os.access(folder + b"/config", os.F_OK):
        attempt(os.mkdir, home + b"/.config")
        attempt(os.mkdir, folder)
        write_file(folder + b"/config", GIT_CONFIG)


def choose_shell(environment: dict[bytes, bytes], argv: list[bytes]) -> None:
    """Do here what the default shell's first line would, in `settings.rs`."""
    if len(argv) == 5 and argv[3] == b"ak-shell":
        argv[:4] = b"/bin/bash" if os.access(b"/bin/bash", os.X_OK) else b"/bin/sh", b"-c"
        environment[b"SHELL"] = environment.get(b"SHELL") or argv[0]


def is_same_file(one: bytes, other: bytes) -> bool:
    return os.access(one, os.F_OK) and os.stat(one)[1:3] == os.stat(other)[1:3]


def is_folder(path: bytes) -> bool:
    return os.access(path + b"/", os.F_OK)
