"""The interpreter's standard streams, which no call can spoil for the next."""

from __future__ import annotations

import io
import sys

NAMES = ("stdin", "stdout", "stderr")


class StaysOpen(io.BufferedWriter):
    """A wrapper that code has put round it closes it when the wrapper is collected."""

    def close(self) -> None:
        self.flush()


def drop_redirects() -> None:
    """One that an earlier call has left may close its descriptor as it goes, so this comes before those are set."""
    for name in NAMES:
        setattr(sys, name, getattr(sys, f"__{name}__"))


def renew_streams() -> None:
    """An earlier call may have closed or detached its own. Those that a logger has kept still work."""
    for number, name in enumerate(NAMES):
        mode = "w" if number else "r"
        file = io.FileIO(number, mode, closefd=False)
        file.name = f"<{name}>"
        buffer = StaysOpen(file) if number else io.BufferedReader(file)
        stream = io.TextIOWrapper(buffer, "utf-8", "backslashreplace", line_buffering=True)
        vars(stream)["mode"] = mode
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
