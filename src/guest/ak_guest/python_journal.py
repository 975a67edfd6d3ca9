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
from ak_guest.python_folders import is_writable, project_of, read_lines

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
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


def overwritten(folder: str, members: list[str]) -> Iterator[str]:
    """Where the `members` of a wheel could go, if it is installed into `folder`."""
    prefix = prefix_of(folder)
    places = {"purelib": folder, "platlib": folder, "scripts": f"{prefix}/bin", "data": prefix}
    present = set(os.listdir(folder) if os.path.isdir(folder) else ())
    for member in members:
        top, _, rest = member.partition("/")
        kind, _, path = rest.partition("/")
        if top.endswith(".data") and kind in places:
            yield os.path.normpath(f"{places[kind]}/{path}")
        elif top in present:
            yield os.path.normpath(f"{folder}/{member}")


def save_package(name: str, paths: list[str]) -> None:
    """Save the files of any installed package `name`, and those that a wheel with the members `paths` will write over."""
    files: list[str] = []
    for folder in (journal.read() or {}).get("sites", ()):
        files += overwritten(folder, paths)
        for info in glob.glob(f"{glob.escape(folder)}/*.*-info"):
            if project_of(info) == name:
                files += [*files_of(info), *(path for path, _ in journal.walk(info))]
    journal.save_older(files)


def sites_of(found: dict[str, Any]) -> list[str]:
    """The folders of packages that the journal `found` covers."""
    of_environments = (glob.glob(f"{glob.escape(root)}/lib/*/site-packages") for root in found["whole"])
    return list(found.get("sites") or (folder for folders in of_environments for folder in folders))


def new_packages(found: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The folder and the `.dist-info` of each package that has been installed since the journal `found` began."""
    for folder in sites_of(found):
        for info in glob.glob(f"{glob.escape(folder)}/*.dist-info"):
            if not any(info in tree for tree in found["trees"].values()) and os.path.isfile(f"{info}/RECORD"):
                yield folder, info


def new_modules() -> Iterator[tuple[str, str]]:
    """The folder of packages and the path of each module that those have."""
    found = journal.read()
    for folder, info in new_packages(found) if found else ():
        yield from ((folder, path) for path in files_of(info) if path.endswith(".py"))


def is_bytecode_of_ours(path: str) -> bool:
    return "/__pycache__/" in path and path.endswith(f".{sys.implementation.cache_tag}.pyc")


def drop_bytecode(paths: Iterable[str]) -> None:
    """Remove any bytecode of the modules among `paths`, as pip would have written over it.

    Python knows a module's bytecode by a size and a second, which two packages' copies can share, and a wheel may bring its own.
    """
    for folder, _, name in (path.rpartition("/") for path in paths if path.endswith(".py")):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(f"{folder}/__pycache__/{name[:-3]}.{sys.implementation.cache_tag}.pyc")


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
