"""Runs an agent's code as `python -c` would."""

from __future__ import annotations

import sys

from ak_guest.support import own_frames, set_up, sources


def main(source: str) -> None:
    set_up()
    sources.append(source)
    try:
        exec(compile(source, "<string>", "exec", dont_inherit=True), vars(sys.modules["__main__"]))
    except Exception as error:
        if sys.version_info >= (3, 13):
            # `-c` shows the lines of its code from this version on.
            __import__("linecache").cache["<string>"] = (
                len(source),
                None,
                source.splitlines(True),
                "<string>",
            )
        error.__traceback__ = own_frames(error)
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)
