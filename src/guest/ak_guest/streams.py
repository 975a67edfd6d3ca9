"""The interpreter's standard streams, which no call can spoil for the next."""

from __future__ import annotations

import contextlib
import io
import sys

NAMES = ("stdin", "stdout", "stderr")


class StaysOpen(io.BufferedWriter):
    """A wrapper that code has put round it closes it when the wrapper is collected."""

    def close(self) -> None:
        self.flush()


class Streams:
    def __init__(self) -> None:
        self.own = [self.open(number) for number in range(3)]

    @staticmethod
    def open(number: int) -> io.TextIOWrapper:
        file = io.FileIO(number, "w" if number else "r", closefd=False)
        file.name = f"<{NAMES[number]}>"
        buffer = StaysOpen(file) if number else io.BufferedReader(file)
        stream = io.TextIOWrapper(buffer, "utf-8", "backslashreplace", line_buffering=True)
        vars(stream)["mode"] = "w" if number else "r"
        return stream

    def drop_others(self) -> None:
        """Undo an earlier call's redirects. One of those may close its descriptor as it goes, so this comes before they are set."""
        for name, stream in zip(NAMES, self.own):
            setattr(sys, name, stream)

    def mend(self) -> None:
        """Replace those that an earlier call has closed or detached."""
        for number, name in enumerate(NAMES):
            is_usable = False
            with contextlib.suppress(ValueError):
                is_usable = not self.own[number].closed
            if not is_usable:
                self.own[number] = self.open(number)
            setattr(sys, name, self.own[number])
            setattr(sys, f"__{name}__", self.own[number])
