"""What pip goes by in a sandbox, and how a new sandbox is made to look the same to it for a rehearsal."""

from __future__ import annotations

import glob
import json
import os
import re
import shutil
import site
import sys

from ak_guest.python_folders import read_headers, read_lines

# With any of these, pip may write where the journal does not look, or read a file that the agent can change.
UNSEEN = (
    "PIP_TARGET",
    "PIP_PREFIX",
    "PIP_ROOT",
    "PIP_PYTHON",
    "PIP_REQUIREMENT",
    "PIP_CONSTRAINT",
    "PIP_EDITABLE",
)
RESOLVED_BY = ("metadata-version", "name", "version", "requires-dist", "provides-extra", "requires-python")


def is_plain_pip(installer: list[str]) -> bool:
    """Whether the installer is a plain pip of this interpreter, so that what it installs can be found again."""
    program = shutil.which(installer[0]) or ""
    if installer in (["pip", "install"], ["pip3", "install"]):
        program = next(read_lines(program), "")[2:].strip()
    elif installer[1:] != ["-m", "pip", "install"]:
        return False
    is_ours = os.path.realpath(program) == os.path.realpath(sys.executable)
    is_unseen = os.environ.get("PIP_USER") and not site.ENABLE_USER_SITE
    return is_ours and not is_unseen and not any(map(os.environ.get, UNSEEN))


def packages(folders: list[str]) -> dict[str, list[str]]:
    """The lines of each package's metadata that a resolver reads, by the path of its record."""
    found = {}
    for folder in folders:
        for info in sorted(glob.glob(f"{glob.escape(folder)}/*.*-info")):
            path = next(filter(os.path.isfile, [f"{info}/METADATA", f"{info}/PKG-INFO", info]), "")
            lines = [f"{name}: {value}" for name, value in read_headers(path) if name in RESOLVED_BY]
            found[info] = [*lines, *read_lines(f"{info}/requires.txt")]
    return found


def describe(folders: list[str], destinations: list[str]) -> str:
    umask = os.umask(0)
    os.umask(umask)
    options = sorted(entry for entry in os.environ.items() if entry[0].startswith("PIP_"))
    facts = [os.path.realpath(sys.executable), os.geteuid() == 0, umask, sorted(destinations), options]
    return json.dumps({"facts": facts, "packages": packages(folders)})


def pretend(state: str, folders: list[str], destinations: list[str]) -> None:
    """Give the sandbox the packages in `state`, as far as their metadata goes.

    The state is another sandbox's word. A rehearsal holds only for sandboxes that say the same as this one then does.
    """
    present = packages(folders)
    wanted = (json.loads(state) or {}).get("packages", present)
    for info in {**present, **wanted}:
        folder, name = os.path.split(info)
        # Another release of pip would write other files.
        is_ours_to_change = folder in destinations and re.fullmatch(r"(?!pip-)[\w.+!-]+\.dist-info", name)
        if is_ours_to_change and wanted.get(info) != present.get(info):
            shutil.rmtree(info, ignore_errors=True)
            if info in wanted:
                os.makedirs(info)
                with open(f"{info}/METADATA", "w", encoding="utf-8") as file:
                    file.writelines(f"{line}\n" for line in wanted[info])
