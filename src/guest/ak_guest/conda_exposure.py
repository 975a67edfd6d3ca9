"""Lets the sandbox's programs find what conda's prefix has, without taking the place of what the image has.

A program that was asked for comes before the image's. Any other program, library or header is found only if the image lacks it.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import site

from ak_guest import journal
from ak_guest.conda_places import (
    DEFAULT,
    EXPOSED,
    FIRST,
    HOOK_LINE,
    LAST,
    LIBRARIES,
    PREFIX,
    PYTHON_HOOK,
    VARIABLES,
)
from ak_guest.conda_scripts import NOT_KEPT, read_activated
from ak_guest.places import replace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from ak_guest.conda_records import Record

ASKED_PROGRAMS, HEADERS = f"{EXPOSED}/bin", f"{EXPOSED}/include"
LINKED, DESCRIPTIONS = f"{EXPOSED}/linked", f"{EXPOSED}/pkgconfig"
USERS_HOOK = f"{site.getusersitepackages()}/ak_conda.pth"
LIBRARY_FOLDERS = ("/lib*", "/usr/lib*", "/usr/local/lib*", "/lib/*-linux-*", "/usr/lib/*-linux-*")
HEADER_FOLDERS = ("/usr/include", "/usr/local/include", "/usr/include/*-linux-*")
# A newer release of these serves older programs too, and conda's libraries need theirs.
COMPILER_LIBRARIES = ("libstdc++.so.6", "libgcc_s.so.1")
# `ctypes.util.find_library` asks ldconfig, which knows only the image, and then a compiler, which there may not be.
HOOK = f"""import os, sys


def _adapt(util):
    find = util.find_library

    def find_library(name):
        path = f"{PREFIX}/lib/lib{{name}}.so"
        return path if os.path.isfile(path) and os.path.getsize(path) > 1024 else find(name)

    if find.__module__ == util.__name__:
        util.find_library = find_library


class _AfterImport:
    def find_spec(self, name, path=None, target=None):
        if name == "ctypes.util":
            from importlib.machinery import PathFinder

            spec = PathFinder.find_spec(name, path)
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (load(module), _adapt(module))
            return spec


if "ctypes.util" in sys.modules:
    _adapt(sys.modules["ctypes.util"])
else:
    sys.meta_path.insert(0, _AfterImport())
if __name__ == "sitecustomize":
    # The image may have one of its own.
    sys.path[:] = [path for path in sys.path if path != os.path.dirname(__file__)]
    _own = sys.modules.pop(__name__)
    try:
        import sitecustomize
    except ImportError:
        sys.modules[__name__] = _own
"""


def names_in(patterns: Iterable[str]) -> dict[str, str]:
    """The path of each entry of the folders that match `patterns`, by its name."""
    folders = (
        folder for pattern in patterns for folder in glob.glob(pattern) if os.access(f"{folder}/.", os.R_OK)
    )
    return {entry.name: entry.path for folder in folders for entry in os.scandir(folder)}


def link_all(folder: str, targets: dict[str, str]) -> None:
    """Have `folder` hold just these links. One that is right stays, since programs may be using it."""
    os.makedirs(folder, exist_ok=True)
    for entry in list(os.scandir(folder)):
        if not entry.is_symlink() or os.readlink(entry.path) != targets.get(entry.name):
            journal.remove(entry.path)
    for name, target in targets.items():
        with contextlib.suppress(FileExistsError):
            os.symlink(target, f"{folder}/{name}")


def release_of(library: str) -> list[int]:
    return [int(part) for part in re.findall(r"\d+", os.path.realpath(library).rpartition(".so")[2])]


def offered_libraries() -> dict[str, str]:
    return {
        name: path for name, path in names_in([f"{PREFIX}/lib"]).items() if re.match(r"lib.*\.(so|a$)", name)
    }


def libraries_to_link(own: dict[str, str], offered: dict[str, str]) -> dict[str, str]:
    """Those that the image cannot link with. A program then runs with the release whose headers it was compiled with."""
    return {name: path for name, path in offered.items() if re.sub(r"\.(so.*|a)$", ".so", name) not in own}


def libraries_to_load(own: dict[str, str], offered: dict[str, str]) -> dict[str, str]:
    first = COMPILER_LIBRARIES[0]
    if first in offered and release_of(offered[first]) > release_of(own.get(first, ".so")):
        own = {name: path for name, path in own.items() if name not in COMPILER_LIBRARIES}
    return {name: path for name, path in offered.items() if name not in own}


def lacking(offered: Iterable[str], own: Iterable[str]) -> dict[str, str]:
    """The entries of the folders `offered` that none of the image's `own` has."""
    known = names_in(own)
    return {name: path for name, path in names_in(offered).items() if name not in known}


def providers(names: Iterable[str], records: dict[str, Record]) -> list[Record]:
    """The packages that were asked for. One that has no files, as `c-compiler`, stands for those that it needs."""
    found = [records[name] for name in names]
    for record in found:
        needed = () if record.strings("files") else record.needs().keys() & records.keys() - {"nodejs"}
        found += [records[name] for name in sorted(needed) if records[name] not in found]
    return found


def programs(asked: Iterable[Record]) -> dict[str, str]:
    """A Python is left out, since it takes over only together with an environment that pip installs into."""
    files = (path for record in asked if record.name != "python" for path in record.strings("files"))
    found = (re.fullmatch(r"bin/((?!\.|(python|pip)[\d.]*$)[^/]+)", path) for path in files)
    return {program[1]: f"{PREFIX}/{program[0]}" for program in found if program}


def compiler_names() -> dict[str, str]:
    """Debian's Python calls its compilers by longer names."""
    names = {f"{os.uname().machine}-linux-gnu-{name}": f"{PREFIX}/bin/{name}" for name in ("gcc", "g++")}
    return {
        name: path
        for name, path in names.items()
        if os.path.exists(path) and not os.path.exists(f"/usr/bin/{name}")
    }


def declared_variables() -> Iterator[tuple[str, str]]:
    """Those that packages give as data, and those that their permitted scripts have set."""
    for path in sorted(glob.glob(f"{PREFIX}/etc/conda/env_vars.d/*.json")):
        with contextlib.suppress(OSError, ValueError, AttributeError), open(path) as file:
            yield from json.load(file).items()
    yield from read_activated(PREFIX)[1].items()


def variables() -> Iterator[tuple[int, str, str]]:
    for name, value in dict(declared_variables()).items():
        is_plain = re.fullmatch(r"\w+", name) and isinstance(value, str) and "\0" not in value
        if is_plain and not NOT_KEPT.match(name):
            yield DEFAULT, name, value
    yield FIRST, "PATH", ASKED_PROGRAMS
    yield LAST, "PATH", f"{PREFIX}/bin"
    yield LAST, "LD_LIBRARY_PATH", LIBRARIES
    yield from ((LAST, name, HEADERS) for name in ("C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"))
    yield LAST, "PKG_CONFIG_PATH", DESCRIPTIONS
    yield LAST, "CMAKE_PREFIX_PATH", PREFIX
    yield from ((LAST, name, LINKED) for name in ("LIBRARY_PATH", "LD_RUN_PATH"))
    # A linker passes `LD_RUN_PATH` over if it has any such option.
    yield DEFAULT, "LDFLAGS", f"-Wl,-rpath,{LINKED} -Wl,--disable-new-dtags"


def expose(asked: Iterable[str], records: dict[str, Record]) -> None:
    own, offered = names_in(LIBRARY_FOLDERS), offered_libraries()
    link_all(ASKED_PROGRAMS, {**compiler_names(), **programs(reversed(providers(asked, records)))})
    link_all(LIBRARIES, libraries_to_load(own, offered))
    link_all(LINKED, libraries_to_link(own, offered))
    link_all(HEADERS, lacking([f"{PREFIX}/include"], HEADER_FOLDERS))
    link_all(
        DESCRIPTIONS,
        lacking(
            [f"{PREFIX}/*/pkgconfig"], [f"{folder}/pkgconfig" for folder in (*LIBRARY_FOLDERS, "/usr/share")]
        ),
    )
    replace(f"{PYTHON_HOOK}/sitecustomize.py", HOOK.encode())
    replace(USERS_HOOK, HOOK_LINE.encode())
    entries = (
        b"%c%b\0" % (how, f"{name}={value}".encode(errors="replace")) for how, name, value in variables()
    )
    replace(VARIABLES, b"".join(entries))
