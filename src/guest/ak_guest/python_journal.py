"""The parts of an install's journal that follow from how Python's packages are laid out."""

from __future__ import annotations

import contextlib
import csv
import glob
import os
import re
import site
import sys

from ak_guest import journal
from ak_guest.python_folders import is_writable, read_lines

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any


def prefix_of(folder: str) -> str:
    """The folder above the `lib` that has the packages' `folder`, and the `bin` that has their commands."""
    found = re.fullmatch(r"(.*)/lib\w*/[^/]+/\w+-packages", folder)
    return found[1] if found else folder


def destinations(installer: list[str], folders: list[str]) -> list[str]:
    """Where the sandbox's own installer may write. `folders` also has the sources of editable installs."""
    found = [folder for folder in folders if folder.endswith("-packages")]
    found += [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    line = "\0".join([*installer, *(f"{name}={value}" for name, value in os.environ.items())])
    found += re.findall(r"\0(?:--target|-t|PIP_TARGET)[=\0]([^\0]+)", line)
    prefixes = re.findall(r"\0(?:--prefix|PIP_PREFIX)[=\0]([^\0]+)", line)
    found += [
        f"{prefix}/lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages" for prefix in prefixes
    ]
    # A folder that holds the workspace has the agent's own files too.
    real = (path for path in map(os.path.realpath, found) if not f"{os.getcwd()}/".startswith(f"{path}/"))
    return list(filter(is_writable, dict.fromkeys(real)))


def is_in_image(path: str) -> bool:
    """Whether a link to a file there could make the engine copy it, which for a large image would take minutes."""
    is_local = "AK_SANDBOX_DIRECTORY" in os.environ
    return not is_local and os.path.exists(path) and os.stat(path).st_dev == os.stat("/").st_dev


def begin(sites: list[str]) -> None:
    """Begin the journal of an install into the sandbox's own Python."""
    commands = [f"{prefix_of(folder)}/bin" for folder in sites if prefix_of(folder) != folder]
    roots = [*sites, *filter(is_writable, map(os.path.realpath, commands))]
    journal.begin([root for root in roots if not is_in_image(root)], listed=roots, sites=sites)


def files_of(info: str) -> Iterator[str]:
    """The paths in the record of the package whose `.dist-info` or `.egg-info` is `info`."""
    folder = os.path.dirname(info)
    with contextlib.suppress(csv.Error):
        for path, *_ in filter(None, csv.reader(read_lines(f"{info}/RECORD"))):
            # Until pip has written its own record, this is the wheel's.
            data = re.fullmatch(r"[^/]+\.data/data/(.*)", path)
            yield os.path.normpath(
                os.path.join(prefix_of(folder), data[1]) if data else os.path.join(folder, path)
            )
    for line in read_lines(f"{info}/installed-files.txt"):
        yield os.path.normpath(os.path.join(info, line.rstrip("\n")))


def save_package(name: str) -> None:
    """Save the files of the installed package `name`, which the installer is about to replace."""
    paths = []
    for folder in (journal.read() or {}).get("sites", ()):
        for info in glob.glob(f"{glob.escape(folder)}/*.*-info"):
            stem = os.path.splitext(os.path.basename(info))[0].partition("-")[0]
            if re.sub(r"[_.]+", "-", stem).lower() == name:
                paths += [*files_of(info), *(path for path, _ in journal.walk(info))]
    known = journal.saved()
    files = (path for path in dict.fromkeys(paths) if os.path.isfile(path) and not os.path.islink(path))
    journal.save((path for path in files if path not in known), "")


def remove_data_files(found: dict[str, Any]) -> None:
    """Remove what new packages have put outside the trees that the journal `found` lists, such as in `share`."""
    trees = found["trees"]
    for folder in found.get("sites", ()):
        prefix = prefix_of(folder)
        for info in glob.glob(f"{glob.escape(folder)}/*.dist-info"):
            for path in () if any(info in tree for tree in trees.values()) else list(files_of(info)):
                is_outside = path.startswith(f"{prefix}/") and not path.startswith(
                    tuple(f"{root}/" for root in trees)
                )
                with contextlib.suppress(OSError):
                    if is_outside and os.lstat(path).st_ctime_ns >= found["began"]:
                        os.unlink(path)
                        os.removedirs(os.path.dirname(path))
