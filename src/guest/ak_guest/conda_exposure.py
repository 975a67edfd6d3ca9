"""Lets the sandbox's programs find what conda's prefix has, without taking the place of what the image has.

A program that was asked for comes before the image's. Any other program, library or header is found only if the image lacks it.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re

from ak_guest import journal
from ak_guest.conda_places import DEFAULT, EXPOSED, FIRST, LAST, LIBRARIES, PREFIX, PYTHON_HOOK, VARIABLES
from ak_guest.conda_scripts import NOT_KEPT, read_activated

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from ak_guest.conda_records import Record

ASKED_PROGRAMS, HEADERS = f"{EXPOSED}/bin", f"{EXPOSED}/include"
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


def libraries() -> dict[str, str]:
    own = names_in(LIBRARY_FOLDERS)
    offered = {
        name: path for name, path in names_in([f"{PREFIX}/lib"]).items() if re.match(r"lib.*\.(so|a$)", name)
    }
    first = COMPILER_LIBRARIES[0]
    if first in offered and release_of(offered[first]) > release_of(own.get(first, ".so")):
        own = {name: path for name, path in own.items() if name not in COMPILER_LIBRARIES}
    return {name: path for name, path in offered.items() if name not in own}


def headers() -> dict[str, str]:
    own = names_in(HEADER_FOLDERS)
    return {name: path for name, path in names_in([f"{PREFIX}/include"]).items() if name not in own}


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
    yield from ((LAST, name, LIBRARIES) for name in ("LD_LIBRARY_PATH", "LIBRARY_PATH"))
    yield from ((LAST, name, HEADERS) for name in ("C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"))
    yield from ((LAST, "PKG_CONFIG_PATH", f"{PREFIX}/{folder}/pkgconfig") for folder in ("lib", "share"))
    yield LAST, "CMAKE_PREFIX_PATH", PREFIX
    # What is built finds the libraries that it was linked with. A linker passes the first over if it has any such option.
    yield LAST, "LD_RUN_PATH", f"{PREFIX}/lib"
    yield DEFAULT, "LDFLAGS", f"-Wl,-rpath,{PREFIX}/lib -Wl,--disable-new-dtags"


def replace(path: str, content: bytes) -> None:
    """In one step, since programs may be starting."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(partial := f"{path}.new", "wb") as file:
        file.write(content)
    os.replace(partial, path)


def expose(asked: Iterable[Record]) -> None:
    link_all(ASKED_PROGRAMS, {**compiler_names(), **programs(asked)})
    link_all(LIBRARIES, libraries())
    link_all(HEADERS, headers())
    replace(f"{PYTHON_HOOK}/sitecustomize.py", HOOK.encode())
    entries = (
        b"%c%b\0" % (how, f"{name}={value}".encode(errors="replace")) for how, name, value in variables()
    )
    replace(VARIABLES, b"".join(entries))
