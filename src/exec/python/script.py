"""Runs SOURCE as `python -c` would."""

# ruff: noqa: F821 (support.py is sent ahead of this file)
import sys

sources.append(SOURCE)
try:
    exec(compile(SOURCE, "<string>", "exec", dont_inherit=True), vars(sys.modules["__main__"]))
except Exception as error:
    if sys.version_info >= (3, 13):
        # `-c` shows the lines of its code from this version on.
        __import__("linecache").cache["<string>"] = (len(SOURCE), None, SOURCE.splitlines(True), "<string>")
    error.__traceback__ = own_frames(error)
    sys.excepthook(type(error), error, error.__traceback__)
    sys.exit(1)
