"""Saves what a notebook or a browser would show as a file, since a sandbox has neither."""

from __future__ import annotations

import sys

from ak_guest.support import has_room, own_import, report, save, save_figure

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# In the order of preference. `report.rs` has the same extensions.
FORMATS = {"png": "image/png", "jpeg": "image/jpeg", "svg": "image/svg+xml", "html": "text/html"}


def save_plotly(figure: Any, *_: object, **__: object) -> None:
    if has_room():
        # The page has the library in it, since whoever opens it may have no way to plotly's host.
        save(sys.modules["plotly.io"].to_html(figure, include_plotlyjs=True).encode(), "html")


def ask(value: object, method: str) -> Any:
    """What one of IPython's methods gives, less any metadata."""
    if isinstance(value, type) or not hasattr(type(value), method):
        return None
    answer = getattr(value, method)(**{"include": None, "exclude": None} if "bundle" in method else {})
    return answer[0] if isinstance(answer, tuple) else answer


def save_bundle(find: Callable[[str], Any], extensions: list[str]) -> bool:
    for extension in extensions:
        if content := find(extension):
            if isinstance(content, str):
                is_base64 = extension in ("png", "jpeg")
                content = own_import("base64").b64decode(content) if is_base64 else content.encode()
            if has_room():
                save(content, extension)
            return True
    return False


def show(value: Any) -> None:
    if isinstance(value, getattr(sys.modules.get("matplotlib.figure"), "Figure", ())):
        return save_figure(value)
    if isinstance(value, getattr(sys.modules.get("plotly.basedatatypes"), "BaseFigure", ())):
        __import__("plotly.io")
        return save_plotly(value)
    text = repr(value)
    # A model reads a table or an estimator better as text than as a page.
    says_little = "\n" not in text and (text.startswith("<") or text.endswith("(...)"))
    try:
        bundle = ask(value, "_repr_mimebundle_") or {}
        if save_bundle(
            lambda name: bundle.get(FORMATS[name]) or ask(value, f"_repr_{name}_"),
            list(FORMATS)[: 3 + says_little],
        ):
            return None
        text = (says_little and (ask(value, "_repr_markdown_") or ask(value, "_repr_latex_"))) or text
    except Exception as error:
        print(f"The value could be shown only as text: {error!r}", file=sys.stderr)
    return print(text)


def display(*values: Any, raw: bool = False, **_: object) -> None:
    """IPython's function of this name."""
    for value in values:
        if not raw:
            show(value)
        elif not save_bundle(lambda name: value.get(FORMATS[name]), list(FORMATS)):  # noqa: B023 (it is called at once)
            print(value.get("text/plain", value))


class NoBrowser:
    name = "none"

    def open(self, url: str, *_: object, **__: object) -> bool:
        report["unopened"] = str(url)[:200]
        return True

    open_new = open_new_tab = open


VIEWERS: dict[str, Callable[[Any], object]] = {
    "plotly.io._renderers": lambda module: setattr(module, "show", save_plotly),
    "PIL.ImageShow": lambda module: setattr(module, "show", lambda image, *_, **__: show(image)),
    "IPython.core.display_functions": lambda module: setattr(module, "display", display),
    "webbrowser": lambda module: module.register("none", None, NoBrowser(), preferred=True),
}
