"""The versions of pip, uv, npm and pnpm that the gateway is tested with, as argv for the local provider."""

import os
import sys
from pathlib import Path

from lab.servers import unavailable

ON_PATH = {"python": ["pip", "install"], "node": ["npm", "install"]}
UV = [str(Path(sys.executable).with_name("uv")), "pip", "install"]
PYTHON = ["pip-oldest", "pip-newest", "uv"]
NODE = ["npm-oldest", "npm-newest"]

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
DIRECTORY = Path(os.environ.get("AK_LAB_DIR") or _CACHE / "ak-lab") / "installers"


def folder(name):
    if not (DIRECTORY / name / "version").exists():
        unavailable(f"{name} is not installed; py_tests/lab/installers.sh installs it")
    return DIRECTORY / name


def argv(name):
    """The command of one of PYTHON or NODE, or of `pnpm`."""
    if name == "uv":
        return UV
    tool = name.partition("-")[0]
    return [str(folder(name) / "bin" / tool), "add" if tool == "pnpm" else "install"]


def defaults():
    """The oldest pip, if it is installed, and what is on PATH, unless AK_TEST_INSTALLERS is `oldest` or `newest`."""
    if not (age := os.environ.get("AK_TEST_INSTALLERS")):
        # A local sandbox's own pip compiles itself on its first run, which takes longer than most tests.
        is_installed = (DIRECTORY / "pip-oldest" / "version").exists()
        return ON_PATH | ({"python": argv("pip-oldest")} if is_installed else {})
    assert age in ("oldest", "newest"), "AK_TEST_INSTALLERS is oldest or newest"
    return {"python": argv(f"pip-{age}"), "node": argv(f"npm-{age}")}


def block(**commands):
    """The local provider's keys for these installers, with the default for any other ecosystem."""
    return {"package_installers": defaults() | commands}
