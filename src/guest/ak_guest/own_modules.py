"""Keeps the modules that the interpreter has imported from the workspace as new as their files."""

from __future__ import annotations

import ast
import contextlib
import importlib
import os
import re
import sys

from ak_guest.support import WORKSPACE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def stamp(path: str) -> tuple[int, int, int] | None:
    with contextlib.suppress(OSError):
        found = os.stat(path)
        return found.st_mtime_ns, found.st_size, found.st_ino
    return None


def imported_by(statement: ast.stmt) -> set[str]:
    """The top-level packages that an import statement names."""
    if isinstance(statement, ast.ImportFrom):
        return {(statement.module or "").partition(".")[0]}
    aliases = statement.names if isinstance(statement, ast.Import) else ()
    return {alias.name.partition(".")[0] for alias in aliases}


class OwnModules:
    def __init__(self) -> None:
        # By name, in the order in which their imports ended: each one's spec, and its file's stamp at that time.
        self.known: dict[str, tuple[Any, object]] = {}
        self.told: set[tuple[str, object]] = set()
        self.count = len(sys.modules)

    def look(self) -> None:
        """Note those that have been imported, or reloaded by the code itself, since the last look."""
        names = list(self.known if len(sys.modules) == self.count else sys.modules)
        self.count = len(sys.modules)
        for name in names:
            # Not by `getattr`, which would load a lazy module.
            spec = None
            with contextlib.suppress(Exception):
                spec = object.__getattribute__(sys.modules[name], "__dict__")["__spec__"]
            path = getattr(spec, "origin", None) or ""
            if not (path.startswith(WORKSPACE + "/") and path.endswith(".py")) or "-packages/" in path:
                self.known.pop(name, None)
            elif name not in self.known or self.known[name][0] is not spec:
                self.known[name] = spec, stamp(path)

    def changed(self) -> list[str]:
        self.look()
        names = [name for name, (spec, then) in self.known.items() if stamp(spec.origin) not in (then, None)]
        for name in names:
            # Bytecode goes by whole seconds and the size, so it can pass for that of a quick edit.
            with contextlib.suppress(OSError, TypeError):
                os.unlink(self.known[name][0].cached)
        return names

    def refresh(self, packages: set[str]) -> None:
        """Before an import of `packages`, reload what has changed, and then what imports that."""
        stale = self.changed()
        if not stale or not any(name.partition(".")[0] in packages for name in self.known):
            return
        importlib.invalidate_caches()
        for name, (spec, _) in list(self.known.items()):
            if name not in stale and stamp(spec.origin) and self.mentions(spec.origin, stale):
                stale.append(name)
        order = [name for name in self.known if name in stale]
        # If one fails, the next import tries the rest again.
        self.known.update({name: (self.known[name][0], ()) for name in order})
        for name in order:
            self.reload(name)

    @staticmethod
    def mentions(path: str, names: list[str]) -> bool:
        words = "|".join(re.escape(name.rpartition(".")[2]) for name in names)
        with open(path, errors="replace") as file:
            return bool(re.search(rf"(?m)^\s*(from|import)\s(.*|.*\([^)]*)\b({words})\b", file.read()))

    def reload(self, name: str) -> None:
        module = sys.modules[name]
        values, before = vars(module), stamp(self.known[name][0].origin)
        # What the file no longer defines must go, but a package keeps its submodules.
        for key in [key for key in values if not key.startswith("__") and f"{name}.{key}" not in sys.modules]:
            del values[key]
        try:
            importlib.reload(module)
        except BaseException:
            self.known[name] = module.__spec__, ()
            raise
        self.known[name] = module.__spec__, before

    def untold(self) -> list[str]:
        """Those that are stale, and have not been named since their files changed."""
        now: set[tuple[str, object]] = {(name, stamp(self.known[name][0].origin)) for name in self.changed()}
        new, self.told = now - self.told, now
        return sorted(name for name, _ in new)
