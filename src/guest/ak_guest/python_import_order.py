"""Orders the modules of some wheels by how likely a first import is to need them, since there is seldom time to compile all."""

from __future__ import annotations

import heapq
import itertools
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection, Iterator

# A parser would take as long as the compiler does, and a mistake here changes only the order.
# Names are bounded, since each of their prefixes is kept.
IMPORT = re.compile(rb"\n[ \t]*(?:from +([\w.]{1,200}) +import +(\([^()]*|.*)|import +(.*))")
NAME = re.compile(rb"[\w.]{1,200}")
# What a module that another imports has in the place of its depth.
IMPORTED = -1


def imports_of(path: str, source: bytes, top_level_names: Collection[str]) -> Iterator[list[str]]:
    """The parts of each name that the module at `path` may import as it is itself imported."""
    for origin, taken, whole in IMPORT.findall(b"\n" + source):
        relative = origin.decode().lstrip(".")
        if origin and relative not in top_level_names:
            continue
        level = len(origin) - len(relative)
        package = (path.split("/")[:-level] if level else []) + (relative.split(".") if relative else [])
        yield package
        for name in map(bytes.decode, NAME.findall(taken or whole)):
            if name in top_level_names:
                yield package + name.split(".")


class ImportOrder:
    """What other modules import comes first, then the shallowest, and then what was added first."""

    def __init__(self) -> None:
        self.waiting: set[str] = set()
        # It may have a module whose wheel is still to come.
        self.imported: set[str] = set()
        self.heap: list[tuple[int, int, str]] = []
        self.numbers = itertools.count()

    def add(self, path: str) -> None:
        """Add the module that is at `path` in its wheel."""
        self.waiting.add(path)
        depth = IMPORTED if path in self.imported else path.replace("/__init__.py", "").count("/")
        heapq.heappush(self.heap, (depth, next(self.numbers), path))

    def follow_imports(self, path: str, source: bytes, top_level_names: Collection[str]) -> None:
        """Put first what that module imports. `top_level_names` tell those imports from its functions'."""
        for parts in imports_of(path, source, top_level_names):
            for stem in itertools.accumulate(parts, "{}/{}".format):
                for needed in (f"{stem}/__init__.py", f"{stem}.py"):
                    if needed not in self.imported:
                        self.imported.add(needed)
                        if needed in self.waiting:
                            self.add(needed)

    def take(self) -> str | None:
        while self.heap:
            path = heapq.heappop(self.heap)[2]
            if path in self.waiting:
                self.waiting.remove(path)
                return path
        return None
