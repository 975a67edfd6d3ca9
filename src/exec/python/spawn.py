"""Gives a process that multiprocessing spawns the code's `__main__`, which has no file for it to import.

Functions travel as they are now. A class cannot, so its statement is run again. This file runs at both ends.
"""

# ruff: noqa: F821 (support.py gives own_import, sources and SPAWN)
import marshal
import sys

main = vars(sys.modules["__main__"])
FunctionType, ModuleType = type(lambda: 0), type(sys)


def make_function(code, cell_count):
    cells = tuple(type((lambda: code).__closure__[0])() for _ in range(cell_count))
    return FunctionType(marshal.loads(code), main, None, None, cells)


def fill_function(function, state):
    attributes, contents = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for cell, content in zip(function.__closure__ or (), contents):  # noqa: B905 (it runs on 3.8)
        cell.cell_contents = content


def make_cached(function, parameters):
    return __import__("functools").lru_cache(**parameters)(function)


HELPERS = (make_function, fill_function, make_cached)


def names_in(code):
    return {*code.co_names}.union(
        *(names_in(inner) for inner in code.co_consts if hasattr(inner, "co_names"))
    )


class MainModule:
    """It is pickled among a new process's instructions, and rebuilds `__main__` as they are read."""

    def __init__(self):
        ast, flags = own_import("ast"), own_import("__future__").annotations.compiler_flag
        flags *= any("import annotations" in source for source in sources)
        classes = {
            name for name, value in main.items() if isinstance(value, type) and value.__module__ == "__main__"
        }
        self.classes, self.values = {}, {}
        for node in (node for source in sources for node in ast.walk(ast.parse(source))):
            if isinstance(node, ast.ClassDef) and node.name in classes:
                self.classes.pop(node.name, None)
                self.classes[node.name] = compile(ast.Module([node], []), "<string>", "exec", flags)
        self.wanted = {name for name, value in main.items() if callable(value)}
        self.wanted.update(*map(names_in, self.classes.values()))
        seen = {"__name__", "__builtins__"}
        while names := (self.wanted & main.keys()) - seen:
            seen |= names
            for name in names:
                try:  # noqa: SIM105 (what is left out fails in the process that needs it)
                    self.values[name] = self.dumps(main[name])
                except Exception:
                    pass

    def dumps(self, value):
        wanted, file = self.wanted, own_import("io").BytesIO()

        class Pickler(own_import("pickle").Pickler):
            def persistent_id(self, value):
                return HELPERS.index(value) if isinstance(value, FunctionType) and value in HELPERS else None

            def reducer_override(self, value):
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

    def __reduce__(self):
        parts = {"values": self.values, "classes": list(map(marshal.dumps, self.classes.values()))}
        return exec, (SPAWN + "\nrebuild(**parts)", {"parts": parts})


def rebuild(values, classes):
    import contextlib
    import io
    import pickle

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index):
            return HELPERS[index]

    def load_values():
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
