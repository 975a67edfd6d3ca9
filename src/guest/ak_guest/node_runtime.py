"""A node from conda that takes the place of the sandbox's, in the folder of a project that has asked for it."""

from __future__ import annotations

import contextlib
import os
import shutil

from ak_guest.places import OWN, link
from ak_guest.shims import PLACES, add_program

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PROGRAMS = ("node", "npm", "npx")


def mark_of(folder: str) -> str:
    return f"{PLACES}{os.path.abspath(folder)}/.node-runtime"


def of_install(request: dict[str, Any]) -> str | None:
    """The prefix of the node that the install is for. A package that is added to a project gets that project's."""
    if request["runtime"] or (request["target"]["kind"] == "project" and not request["is_addition"]):
        return str(request["runtime"] or "") or None
    mark = mark_of(request["folder"] or ".")
    return os.readlink(mark) if os.path.isdir(mark) else None


def keep_for_project(folder: str, runtime: str | None) -> None:
    """Have commands in `folder` run the node of `runtime`, or else the sandbox's own and not that of a project above."""
    if runtime:
        link(runtime, mark_of(folder))
    else:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(mark_of(folder))
    for name in PROGRAMS if runtime or os.path.lexists(f"{OWN}/bin/node") else ():
        if program := shutil.which(name, path=runtime and f"{runtime}/bin"):
            add_program(program, folder, {})
