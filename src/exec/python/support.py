"""What an agent's Python code gets, in a process of its own or in the interpreter. Python 3.8 or later.

It imports little until the code needs it, since it is paid for on every call.
"""

# ruff: noqa: F821 (SPAWN is given, and is the source of spawn.py)
import os
import sys

MAX_FIGURES = 20
WORKSPACE = os.getcwd()
# The source of all the code that has run, and what the worker is to be told of this call. report.rs reads that.
sources, report = [], {}
# The last figure that was shown, and its image.
shown = []


def own_import(name):
    """A module of the standard library, even if the workspace has a file of its name."""
    path = sys.path[:]
    sys.path[:] = filter(None, path)
    try:
        return __import__(name)
    finally:
        sys.path[:] = path


def send_report():
    if report:
        os.write(2, b"\x1eak-sandbox:" + own_import("json").dumps(report).encode() + b"\n")
        report.clear()


def save_figure(figure):
    files, number, image = report.setdefault("files", []), 1, own_import("io").BytesIO()
    if len(files) >= MAX_FIGURES:
        report["has_more_figures"] = True
        return
    figure.savefig(image, format="png", bbox_inches="tight")
    if files and shown == [figure, image.getvalue()]:
        return
    shown[:] = figure, image.getvalue()
    while os.path.lexists(os.path.join(WORKSPACE, name := f"figures/figure-{number}.png")):
        number += 1
    try:
        os.makedirs(os.path.join(WORKSPACE, "figures"), exist_ok=True)
        with open(os.path.join(WORKSPACE, name), "wb") as file:
            file.write(image.getvalue())
        files.append(name)
    except OSError as error:
        print(f"The figure could not be saved: {error}", file=sys.stderr)


def adapt_pyplot(pyplot):
    save_current = pyplot.savefig

    def show(*_, block=None, **__):
        for number in pyplot.get_fignums():
            save_figure(pyplot.figure(number))
        # As when their windows are closed, the next plot starts afresh.
        if block is not False:
            pyplot.close("all")

    def savefig(*arguments, **options):
        """With no screen, `show` leaves its figure to be saved, and code counts on that."""
        save = shown[0].savefig if shown and not pyplot.get_fignums() else save_current
        return save(*arguments, **options)

    pyplot.show, pyplot.savefig, pyplot.pause = (
        show,
        savefig,
        lambda interval: own_import("time").sleep(interval),
    )
    pyplot.Figure.show = lambda figure, *_, **__: save_figure(figure)
    own_import("atexit").register(send_report)


def adapt_spawn(spawn):
    prepare, names = (
        spawn.get_preparation_data,
        {"own_import": own_import, "sources": sources, "SPAWN": SPAWN},
    )
    exec(compile(SPAWN, "<ak-sandbox>", "exec"), names)
    spawn.get_preparation_data = lambda name: {**prepare(name), "ak_sandbox_main": names["MainModule"]()}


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
