"""Where a sandbox has its conda packages, and how a program comes to find them. The runner imports it, so it imports little."""

from __future__ import annotations

import posix as os

from ak_guest.system import attempt, read_file

# The number is the version of the layout. `ecosystems/conda/mod.rs` has it too.
ROOT = "/tmp/.ak-conda-1"
# The prefix of the packages that the agent asks for. A project's Python or node has another beside it.
PREFIX = f"{ROOT}/env"
# What `conda_exposure.py` makes of that prefix for the sandbox's other programs.
EXPOSED = f"{ROOT}/exposed"
LIBRARIES, VARIABLES, PYTHON_HOOK = f"{EXPOSED}/lib", f"{EXPOSED}/variables", f"{EXPOSED}/python"
# For a `.pth` file, since a command that sets `PYTHONPATH` loses the hook's folder.
HOOK_LINE = f"import os; os.path.isfile(_ak := '{PYTHON_HOOK}/sitecustomize.py') and exec(open(_ak).read(), {{'__name__': ''}})\n"
# How an entry of that file changes its variable: it is set unless it is, or a folder comes first or last in it.
DEFAULT, FIRST, LAST = b"=^+"
# Set for the command that starts the interpreter, to whether the profile has conda.
STARTS_INTERPRETER = b"AK_STARTS_INTERPRETER"


def add(environment: dict[bytes, bytes], name: bytes, how: int, value: bytes) -> None:
    now = environment.get(name, b"")
    if not now:
        environment[name] = value
    elif how != DEFAULT and value not in now.split(b":"):
        environment[name] = b":".join((value, now) if how == FIRST else (now, value))


def use_conda(environment: dict[bytes, bytes]) -> None:
    for entry in filter(None, read_file(VARIABLES, 1 << 16).split(b"\0")):
        name, _, value = entry[1:].partition(b"=")
        add(environment, name, entry[0], value)


def hook_python(environment: dict[bytes, bytes]) -> None:
    """Have `ctypes` find conda's libraries in one of the agent's programs."""
    if os.access(PYTHON_HOOK, os.F_OK):
        add(environment, b"PYTHONPATH", FIRST, PYTHON_HOOK.encode())


def python_of(environment: bytes) -> bytes:
    """The conda Python that the virtual `environment` was made with, or nothing."""
    for line in read_file(environment + b"/pyvenv.cfg").splitlines():
        if line.startswith(b"home = %b/" % ROOT.encode()) and os.access(line[7:] + b"/python3", os.X_OK):
            return line[7:] + b"/python3"
    return b""


def prepare_interpreter(environment: dict[bytes, bytes], argv: list[bytes]) -> None:
    """For the command that starts the interpreter, if it is that."""
    if has_conda := environment.pop(STARTS_INTERPRETER, None):
        argv[0] = python_of(environment[b"HOME"] + b"/.ak-sandbox/project") or argv[0]
    if has_conda == b"true":
        # The loader reads its path as a process starts, and never again looks in a folder that was missing.
        for folder in (ROOT, EXPOSED, LIBRARIES):
            attempt(os.mkdir, folder)
        add(environment, b"LD_LIBRARY_PATH", LAST, LIBRARIES.encode())
