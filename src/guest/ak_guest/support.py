"""What an agent's Python code gets, in a process of its own or in the interpreter.

It imports little until the code needs it, since it is paid for on every call.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType, TracebackType
    from typing import Any

MAX_FIGURES = 20
WORKSPACE = os.getcwd()
# The source of all the code that has run, and what the worker is to be told of this call. report.rs reads that.
sources: list[str] = []
report: dict[str, Any] = {}
# The last figure that was shown, and its image.
shown: list[Any] = []


def own_import(name: str) -> Any:
    """A module of the standard library, even if the workspace has a file of its name."""
    path = sys.path[:]
    sys.path[:] = filter(None, path)
    try:
        return __import__(name)
    finally:
        sys.path[:] = path


def send_report() -> None:
    if report:
        os.write(2, b"\x1eak-sandbox:" + own_import("json").dumps(report).encode() + b"\n")
        report.clear()


def has_room() -> bool:
    if len(report.get("files", ())) >= MAX_FIGURES:
        report["has_more_figures"] = True
    return "has_more_figures" not in report


def save(content: bytes, extension: str) -> None:
    """Write what the code has shown to a new file, and name that in the report."""
    number = 1
    while os.path.lexists(os.path.join(WORKSPACE, name := f"figures/figure-{number}.{extension}")):
        number += 1
    try:
        os.makedirs(os.path.join(WORKSPACE, "figures"), exist_ok=True)
        with open(os.path.join(WORKSPACE, name), "wb") as file:
            file.write(content)
        report.setdefault("files", []).append(name)
    except OSError as error:
        print(f"The figure could not be saved: {error}", file=sys.stderr)


def save_figure(figure: Any) -> None:
    if has_room():
        image = own_import("io").BytesIO()
        figure.savefig(image, format="png", bbox_inches="tight")
        if not report.get("files") or shown != [figure, image.getvalue()]:
            shown[:] = figure, image.getvalue()
            save(image.getvalue(), "png")


def adapt_pyplot(pyplot: Any) -> None:
    save_current = pyplot.savefig

    def show(*_: object, block: object = None, **__: object) -> None:
        for number in pyplot.get_fignums():
            save_figure(pyplot.figure(number))
        # As when their windows are closed, the next plot starts afresh.
        if block is not False:
            pyplot.close("all")

    def savefig(*arguments: object, **options: object) -> object:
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


def adapt_viewer(module: Any) -> None:
    from ak_guest.rich_display import VIEWERS

    VIEWERS[module.__name__](module)
    own_import("atexit").register(send_report)


def adapt_spawn(spawn: Any) -> None:
    from ak_guest.main_module import MainModule

    prepare = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: {
        **prepare(name),
        "ak_sandbox_main": MainModule(sources, own_import),
    }


class AfterImport:
    """Adapts a module once it has been imported."""

    def __init__(self) -> None:
        self.adapters = {"matplotlib.pyplot": adapt_pyplot, "multiprocessing.spawn": adapt_spawn}
        viewers = ("plotly.io._renderers", "PIL.ImageShow", "IPython.core.display_functions", "webbrowser")
        self.adapters.update(dict.fromkeys(viewers, adapt_viewer))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.adapters:
            return None
        finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            load = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                load(module)
                if module.__name__ == name:
                    self.adapters[name](module)

            spec.loader.exec_module = exec_module
        return spec


def own_frames(error: BaseException) -> TracebackType | None:
    """The traceback of `error` from the agent's first line on."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is not vars(sys.modules["__main__"]):
        frames = frames.tb_next
    return frames


def set_up() -> None:
    # So that what was printed before a timeout has left the process.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    sys.meta_path.insert(0, AfterImport())
