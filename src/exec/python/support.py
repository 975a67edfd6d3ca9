"""What an agent's Python code gets, in a process of its own or in the interpreter. Python 3.8 or later.

It imports little until the code needs it, since it is paid for on every call.
"""

import os
import sys

MAX_FIGURES = 20
WORKSPACE = os.getcwd()
# The source of all the code that has run, and what the worker is to be told of this call. report.rs reads that.
sources, report = [], {}

# It runs in a new process of multiprocessing, as that reads its instructions.
REBUILD_MAIN = """
import marshal, pickle, sys
main = vars(sys.modules['__main__'])
def load_values():
    for name, value in values.items():
        try:
            main[name] = pickle.loads(value)
        except Exception:
            pass
load_values()
for definition in definitions:
    try:
        exec(marshal.loads(definition), main)
    except Exception:
        pass
load_values()
"""


def send_report():
    if report:
        import json

        line = json.dumps(report).encode()
        report.clear()
        os.write(2, b"\x1eak-sandbox:" + line + b"\n")


def save_figure(figure):
    files, number = report.setdefault("files", []), 1
    if len(files) >= MAX_FIGURES:
        report["has_more_figures"] = True
        return
    os.makedirs(os.path.join(WORKSPACE, "figures"), exist_ok=True)
    while os.path.lexists(os.path.join(WORKSPACE, name := f"figures/figure-{number}.png")):
        number += 1
    figure.savefig(os.path.join(WORKSPACE, name), format="png", bbox_inches="tight")
    files.append(name)


def adapt_pyplot(pyplot):
    import atexit

    def show(*_, **__):
        for number in pyplot.get_fignums():
            save_figure(pyplot.figure(number))
        pyplot.close("all")

    def show_one(figure, *_, **__):
        save_figure(figure)
        pyplot.close(figure)

    pyplot.show, pyplot.Figure.show = show, show_one
    atexit.register(send_report)


class MainModule:
    """A spawned process would import `__main__` from its file. There is none, so it is sent in parts."""

    def __init__(self):
        import ast
        import contextlib
        import marshal
        import pickle

        kinds = (ast.Import, ast.ImportFrom, ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
        statements = [
            node for source in sources for node in ast.parse(source).body if isinstance(node, kinds)
        ]
        used = {node.id for top in statements for node in ast.walk(top) if isinstance(node, ast.Name)}
        main, values = vars(sys.modules["__main__"]), {}
        for name in used & main.keys() - {"__name__", "__builtins__"}:
            with contextlib.suppress(Exception):
                values[name] = pickle.dumps(main[name])
        modules = (ast.Module([statement], []) for statement in statements)
        # As the code may have been written: its annotations need not be names that exist.
        flags = __import__("__future__").annotations.compiler_flag * any(
            "import annotations" in s for s in sources
        )
        definitions = [marshal.dumps(compile(module, "<string>", "exec", flags)) for module in modules]
        self.parts = {"values": values, "definitions": definitions}

    def __reduce__(self):
        return exec, (REBUILD_MAIN, self.parts)


def adapt_spawn(spawn):
    prepare = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: {**prepare(name), "ak_sandbox_main": MainModule()}


class AfterImport:
    """Adapts a module once it has been imported."""

    def __init__(self):
        self.adapters = {"matplotlib.pyplot": adapt_pyplot, "multiprocessing.spawn": adapt_spawn}

    def find_spec(self, name, path=None, target=None):
        if name not in self.adapters:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            load = spec.loader.exec_module

            def exec_module(module):
                load(module)
                if module.__name__ == name:
                    self.adapters[name](module)

            spec.loader.exec_module = exec_module
        return spec


def own_frames(error):
    """The traceback of `error` from the agent's first line on."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is not vars(sys.modules["__main__"]):
        frames = frames.tb_next
    return frames


# So that what was printed before a timeout has left the process.
sys.stdout.reconfigure(line_buffering=True)
sys.meta_path.insert(0, AfterImport())
