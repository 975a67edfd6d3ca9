"""The virtual environment of a project or a tool."""

from __future__ import annotations

import contextlib
import glob
import os
import sys

from ak_guest.places import PROJECT, TOOLS, link
from ak_guest.python_folders import read_lines

# Puts the sandbox's own packages behind a project's. Python reads such files in the order of their names.
SANDBOX_PATHS = "zz_ak_sandbox.pth"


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

    def name(self) -> str:
        """Its path, from the workspace if it is in that."""
        relative = os.path.relpath(self.path)
        return self.path if relative.startswith("..") else relative

    def sites(self) -> list[str]:
        return glob.glob(f"{glob.escape(self.path)}/lib/*/site-packages")[:1]

    def package_folders(self) -> list[str]:
        lines = (line.strip() for site in self.sites() for line in read_lines(f"{site}/{SANDBOX_PATHS}"))
        return [*self.sites(), *(line for line in lines if line.startswith("/"))]

    def create(self) -> None:
        """Make it, unless it works. One that came from another machine is made again."""
        if self.works():
            return
        is_ours_to_clear = os.path.isfile(f"{self.path}/pyvenv.cfg")
        if (
            os.path.lexists(self.path)
            and not is_ours_to_clear
            and (os.path.isfile(self.path) or os.listdir(self.path))
        ):
            sys.exit(f"{self.name()} is not a virtual environment; remove or rename it")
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
        """Let it see the packages in `folders` too, pip among them."""
        if not self.works() or not self.has_our_python() or self.path == sys.prefix:
            return
        with open(f"{self.sites()[0]}/{SANDBOX_PATHS}", "w") as file:
            file.write(paths_file(folders))
        if any(os.path.isdir(f"{folder}/pip") for folder in folders):
            write_pip_scripts(self.path)

    def activate(self) -> None:
        link(self.path, PROJECT)

    def offer(self, program: str) -> None:
        link(f"{self.path}/bin/{program}", f"{TOOLS}/{program}")


def paths_file(folders: list[str]) -> str:
    return "".join(f"{folder}\nimport site; site.addsitedir({folder!r})\n" for folder in folders)


def write_pip_scripts(environment: str) -> None:
    """Give `environment` a `pip` command, for a pip that it imports from elsewhere."""
    for name in ("pip", "pip3"):
        with contextlib.suppress(FileExistsError), open(f"{environment}/bin/{name}", "x") as file:
            # A first line cannot hold a path with a space.
            file.write(
                '#!/bin/sh\nexec "${0%/*}/python" -m pip "$@"\n'
                if " " in environment
                else pip_script(environment)
            )
            os.fchmod(file.fileno(), 0o755)


def pip_script(environment: str) -> str:
    return f"#!{environment}/bin/python\nimport runpy\nrunpy.run_module('pip', run_name='__main__', alter_sys=True)\n"
