"""All the Python that runs inside a sandbox. It needs only the standard library of Python 3.8.

Nothing is installed there: the worker sends each program with the modules that it imports, and `loader` runs it from memory.
A module with a `main` is a program. Those that every call waits for import little, so they take `posix` for `os`, `_signal`
and `_socket`, and define `TYPE_CHECKING` themselves.
"""
