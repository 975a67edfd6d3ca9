"""What a conda prefix has, by the records that its installer keeps in `conda-meta`."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re

from ak_guest.places import OWN

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

# The spec with which the agent last asked for each package. It is carried over with the agent's files.
ASKED = f"{OWN}/conda-asked-1.json"
ACTIVATION_FOLDER = "etc/conda/activate.d/"


class Record:
    """One package. Its file is read only if more than its name and its version are needed."""

    def __init__(self, path: str) -> None:
        self.path, self.prefix = path, os.path.dirname(os.path.dirname(path))
        self.name, self.version, _ = os.path.basename(path).rsplit("-", 2)
        self.fields: dict[str, object] | None = None

    def text(self) -> bytes:
        with open(self.path, "rb") as file:
            return file.read()

    def field(self, key: str) -> object:
        if self.fields is None:
            self.fields = {}
            with contextlib.suppress(ValueError, TypeError, RecursionError):
                self.fields = dict(json.loads(self.text()))
        return self.fields.get(key)

    def strings(self, key: str) -> list[str]:
        found = self.field(key)
        return [item for item in found if isinstance(item, str)] if isinstance(found, list) else []

    def is_for_any_python(self) -> bool:
        return self.field("noarch") in ("python", {"type": "python"})

    def needs(self) -> dict[str, str]:
        """Each of its dependencies, by its name. One on a fact of the machine is no package."""
        return {name_in(line): line for line in self.strings("depends") if not line.startswith("__")}

    def link_script(self) -> str | None:
        path = f"{self.prefix}/bin/.{self.name}-post-link.sh"
        return path if os.path.isfile(path) else None

    def activation_scripts(self) -> list[str]:
        if f'"{ACTIVATION_FOLDER}'.encode() not in self.text():
            return []
        files = (path for path in self.strings("files") if path.startswith(ACTIVATION_FOLDER))
        return [f"{self.prefix}/{path}" for path in files if path.endswith(".sh")]

    def remove(self) -> None:
        # A record is its package's own word.
        paths = [os.path.normpath(f"{self.prefix}/{path}") for path in self.strings("files")]
        for path in filter(lambda path: path.startswith(f"{self.prefix}/"), paths):
            folder, name = os.path.split(path)
            bytecode = f"{glob.escape(folder)}/__pycache__/{glob.escape(name[:-3])}.*.pyc"
            for file in (path, *(glob.glob(bytecode) if name.endswith(".py") else ())):
                with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                    os.unlink(file)
                    # An empty folder would still be imported, as a namespace package.
                    with contextlib.suppress(OSError):
                        os.removedirs(os.path.dirname(file))
        os.unlink(self.path)


def records_in(prefix: str) -> dict[str, Record]:
    paths = sorted(glob.glob(f"{glob.escape(prefix)}/conda-meta/*-*-*.json"))
    return {record.name: record for record in map(Record, filter(os.path.isfile, paths))}


def series_in(prefix: str) -> str | None:
    """Such as `3.13`, if `prefix` has a Python that our own programs run on."""
    for path in glob.glob(f"{glob.escape(prefix)}/conda-meta/python-3.*.json"):
        if (found := re.match(r"python-(3\.(\d+))", os.path.basename(path))) and int(found[2]) >= 8:
            return found[1]
    return None


def name_in(spec: str) -> str:
    return re.split(r"[^\w.+-]", spec, maxsplit=1)[0].lower()


def in_order(names: Iterable[str], records: dict[str, Record]) -> list[Record]:
    """The records of `names` and of all that those need, each after what it needs."""
    done: dict[str, Record] = {}
    seen, stack = set(), [(name, False) for name in names]
    while stack:
        name, is_ready = stack.pop()
        if is_ready:
            done[name] = records[name]
        elif name in records and name not in seen:
            seen.add(name)
            stack += [(name, True), *((needed, False) for needed in records[name].needs())]
    return list(done.values())


def read_asked(records: dict[str, Record]) -> dict[str, str]:
    """The specs of those of `records` that the agent has asked for."""
    try:
        with open(ASKED) as file:
            return {name: str(spec) for name, spec in json.load(file).items() if name in records}
    except (OSError, ValueError, AttributeError):
        return {}
