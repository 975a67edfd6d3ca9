"""Gives a process that multiprocessing spawns the code's `__main__`, which has no file for it to import.

Functions travel as they are now. A class cannot, so its statement is run again. This file runs at both ends, so it imports no other of ours.
"""

from __future__ import annotations

import marshal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType
    from typing import Any

main = vars(sys.modules["__main__"])
FunctionType: Any = type(lambda: 0)
ModuleType = type(sys)


def make_function(code: bytes, cell_count: int) -> Any:
    closure: Any = (lambda: code).__closure__
    cells = tuple(type(closure[0])() for _ in range(cell_count))
    return FunctionType(marshal.loads(code), main, None, None, cells)


def fill_function(function: Any, state: tuple[dict[str, object], list[object]]) -> None:
    attributes, contents = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for cell, content in zip(function.__closure__ or (), contents):
        cell.cell_contents = content


def make_cached(function: Any, parameters: dict[str, object]) -> Any:
    return __import__("functools").lru_cache(**parameters)(function)


HELPERS = (make_function, fill_function, make_cached)


def names_in(code: CodeType) -> set[str]:
    return {*code.co_names}.union(
        *(names_in(inner) for inner in code.co_consts if hasattr(inner, "co_names"))
    )


class MainModule:
    """It is pickled among a new process's instructions, and rebuilds `__main__` as they are read."""

    def __init__(self, sources: list[str], own_import: Callable[[str], Any]) -> None:
        self.own_import = own_import
        ast = own_import("ast")
        flags = own_import("__future__").annotations.compiler_flag
        flags *= any("import annotations" in source for source in sources)
        classes = {
            name for name, value in main.items() if isinstance(value, type) and value.__module__ == "__main__"
        }
        self.classes: dict[str, CodeType] = {}
        self.values: dict[str, bytes] = {}
        for node in (node for source in sources for node in ast.walk(ast.parse(source))):
            if isinstance(node, ast.ClassDef) and node.name in classes:
                self.classes.pop(node.name, None)
                self.classes[node.name] = compile(
                    ast.Module([node], []), "<string>", "exec", flags, dont_inherit=True
                )
        self.wanted = {name for name, value in main.items() if callable(value)}
        self.wanted.update(*map(names_in, self.classes.values()))
        seen = {"__name__", "__builtins__"}
        while names := (self.wanted & main.keys()) - seen:
            seen |= names
            for name in names:
                try:
                    self.values[name] = self.dumps(main[name])
                except Exception:
                    pass

    def dumps(self, value: object) -> Any:
        own_import = self.own_import
        wanted = self.wanted
        file = own_import("io").BytesIO()

        class Pickler(own_import("pickle").Pickler):  # type: ignore[misc]
            def persistent_id(self, value: Any) -> int | None:
                return HELPERS.index(value) if isinstance(value, FunctionType) and value in HELPERS else None

            def reducer_override(self, value: Any) -> Any:
                if isinstance(value, ModuleType):
                    return own_import("importlib").import_module, (value.__name__,)
                if type(value).__name__ == "_lru_cache_wrapper" and value.__module__ == "__main__":
                    return make_cached, (value.__wrapped__, getattr(value, "cache_parameters", dict)())
                if not isinstance(value, FunctionType) or not (
                    value.__globals__ is main or value.__module__ == "__main__"
                ):
                    return NotImplemented
                if value.__globals__ is not main:
                    raise TypeError("a library's decorator has wrapped it")
                wanted.update(names_in(value.__code__))
                kept = (
                    "__name__",
                    "__qualname__",
                    "__module__",
                    "__defaults__",
                    "__kwdefaults__",
                    "__dict__",
                )
                contents = [cell.cell_contents for cell in value.__closure__ or ()]
                state = {name: getattr(value, name) for name in kept}, contents
                return (
                    make_function,
                    (marshal.dumps(value.__code__), len(contents)),
                    state,
                    None,
                    None,
                    fill_function,
                )

        Pickler(file).dump(value)
        return file.getvalue()

    def __reduce__(self) -> tuple[Any, ...]:
        parts = {"values": self.values, "classes": list(map(marshal.dumps, self.classes.values()))}
        importer: Any = __spec__.loader
        return exec, (importer.modules[__name__] + "\nrebuild(**parts)", {"parts": parts})


def rebuild(values: dict[str, bytes], classes: list[bytes]) -> None:
    import contextlib
    import io
    import pickle

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> object:
            return HELPERS[index]

    def load_values() -> None:
        for name, value in list(values.items()):
            with contextlib.suppress(Exception):
                main[name] = Unpickler(io.BytesIO(value)).load()
                del values[name]

    # A value may need a class, and a class a value.
    for statement in classes:
        load_values()
        with contextlib.suppress(Exception):
            exec(marshal.loads(statement), main)
    load_values()
