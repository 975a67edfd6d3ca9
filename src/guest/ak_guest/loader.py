"""Imports this package from memory. `guest/mod.rs` sends this file, followed by a call of `load`."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, ModuleType
    from typing import Any


class Importer:
    def __init__(self, modules: dict[str, str | CodeType]) -> None:
        self.modules = modules

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        make_spec: Any = type(sys.__spec__)
        return make_spec(name, self, is_package="." not in name) if name in self.modules else None

    def create_module(self, spec: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        code = self.modules[module.__name__]
        exec(compile(code, "<ak-sandbox>", "exec") if isinstance(code, str) else code, vars(module))


def load(modules: tuple[tuple[str, str | CodeType], ...], program: str) -> ModuleType:
    """Import `program`, out of reach of the workspace's files."""
    # A process that was forked from another program has that one's modules, perhaps of another release.
    for name, _ in modules:
        sys.modules.pop(name, None)
    sys.meta_path.insert(0, Importer(dict(modules)))
    path = sys.path[:]
    sys.path[:] = filter(None, path)
    try:
        __import__(program)
    finally:
        sys.path[:] = path
    return sys.modules[program]
