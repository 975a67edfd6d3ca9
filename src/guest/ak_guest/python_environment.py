"""The virtual environment of a project or a tool."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import shlex
import sys

from ak_guest.conda_places import HOOK_LINE, python_of
from ak_guest.conda_records import series_in
from ak_guest.places import PROJECT, link
from ak_guest.python_folders import read_lines
from ak_guest.shims import add_environment, write_script

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

# Puts the sandbox's own packages behind a project's. Python reads such files in the order of their names.
SANDBOX_PATHS = "zz_ak_sandbox.pth"
# These work on an environment from outside it, and a project's pins could break them.
MANAGERS = ("hatch", "nox", "pdm", "pipenv", "pipx", "poetry", "tox", "virtualenv")


class Environment:
    def __init__(self, path: str) -> None:
        self.path = os.path.abspath(path)
        self.python = f"{self.path}/bin/python"

    @classmethod
    def of_folder(cls, folder: str) -> Environment:
        """The one that `folder` is, or has."""
        return cls(
            folder if os.path.isfile(os.path.join(folder, "pyvenv.cfg")) else os.path.join(folder, ".venv")
        )

    @classmethod
    def active(cls) -> Environment | None:
        return cls(os.readlink(PROJECT)) if os.path.islink(PROJECT) and cls(PROJECT).works() else None

    def works(self) -> bool:
        return os.path.exists(self.python) and bool(self.sites())

    def has_our_python(self) -> bool:
        return os.path.realpath(self.python) == os.path.realpath(sys.executable)

    def runtime(self) -> str | None:
        """The conda prefix of its Python, unless that is the image's."""
        python = python_of(os.fsencode(self.path))
        return os.path.dirname(os.path.dirname(os.fsdecode(python))) if python else None

    def name(self) -> str:
        """Its path, from the workspace if it is in that."""
        relative = os.path.relpath(self.path)
        return self.path if relative.startswith("..") else relative

    def sites(self) -> list[str]:
        return glob.glob(f"{glob.escape(self.path)}/lib/*/site-packages")[:1]

    def package_folders(self) -> list[str]:
        lines = (line.strip() for site in self.sites() for line in read_lines(f"{site}/{SANDBOX_PATHS}"))
        return [*self.sites(), *(line for line in lines if line.startswith("/"))]

    def create(self, runtime: str | None = None) -> None:
        """Make it, with the Python of `runtime` if that is given, unless it works. One from another machine is made again."""
        if self.works() and runtime in (None, self.runtime()):
            return
        is_ours_to_clear = os.path.isfile(f"{self.path}/pyvenv.cfg")
        if (
            os.path.lexists(self.path)
            and not is_ours_to_clear
            and (not os.path.isdir(self.path) or os.listdir(self.path))
        ):
            sys.exit(f"{self.name()} is not a virtual environment; remove or rename it")
        if runtime:
            import subprocess

            # By this name it stops working, and is made again, if that prefix moves to another series.
            command = [
                f"{runtime}/bin/python{series_in(runtime)}",
                "-I",
                "-S",
                "-m",
                "venv",
                "--without-pip",
                "--clear",
                self.path,
            ]
            subprocess.run(command, stdout=sys.stderr, check=True)
        else:
            import venv

            venv.create(self.path, symlinks=True, clear=is_ours_to_clear)
        with open(f"{self.path}/.gitignore", "w") as file:
            file.write("*\n")

    def hide_sandbox(self) -> None:
        """So that an installer takes none of the sandbox's packages for the project's."""
        for site in self.sites():
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{site}/{SANDBOX_PATHS}")

    def show_sandbox(self, folders: list[str]) -> None:
        """Let it see the packages of its Python too, which for the image's are in `folders`, and run their commands."""
        if self.works() and (runtime := self.runtime()):
            self.show(glob.glob(f"{runtime}/lib/python{series_in(runtime)}/site-packages"))
        elif self.works() and self.has_our_python() and self.path != sys.prefix:
            self.show(folders)

    def show(self, folders: list[str]) -> None:
        with open(f"{self.sites()[0]}/{SANDBOX_PATHS}", "w") as file:
            file.write(paths_file(folders))
        write_commands(self.path, folders)

    def activate(self) -> None:
        earlier = self.active()
        add_environment(self.path, earlier.path if earlier else None)
        link(self.path, PROJECT)


def paths_file(folders: list[str]) -> str:
    return "".join(f"{folder}\nimport site; site.addsitedir({folder!r})\n" for folder in folders) + HOOK_LINE


def commands_in(folders: list[str]) -> Iterator[tuple[str, str, str]]:
    """The name, the module and the function of each command that the packages in `folders` have."""
    for folder in folders:
        for path in glob.glob(f"{glob.escape(folder)}/*-info/entry_points.txt"):
            section = re.search(r"(?ms)^\[console_scripts\](.*?)(^\[|\Z)", "".join(read_lines(path)))
            yield from re.findall(r"(?m)^(\w[\w.-]*) *= *([\w.]+):([\w.]+)", section[1] if section else "")


def write_commands(environment: str, folders: list[str]) -> None:
    """Give `environment` the commands of the packages that it imports from `folders`, so that they see its own too."""
    python = shlex.quote(f"{environment}/bin/python")
    # A first line cannot hold a path that needs quotes, so a shell then starts Python, which takes that line for a string.
    first = f"#!{python}" if python[0] != "'" else f"#!/bin/sh\n'''exec' {python} \"$0\" \"$@\"\n' '''"
    for name, module, function in commands_in(folders):
        if name not in MANAGERS and not os.path.lexists(path := f"{environment}/bin/{name}"):
            call = f"from {module} import {function.partition('.')[0]}\nsys.exit({function}())"
            write_script(
                path,
                f"{first}\nimport sys\n"
                + 'if __name__ == "__main__":\n    '
                + call.replace("\n", "\n    ")
                + "\n",
            )
