"""The interpreter of a stateful sandbox. This command starts it and exits; `cell` hands it each call.

It belongs to no runner and no worker, so its variables outlast both.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import importlib
import linecache
import marshal
import os
import resource
import signal
import socket
import sys
import threading
import traceback
import types

from ak_guest.clean_up import (
    CLEAN_UP_SECONDS,
    close_pools,
    forget_forkserver,
    retire_loky_workers,
    stop_threads,
)
from ak_guest.own_modules import OwnModules, imported_by
from ak_guest.packages import Packages
from ak_guest.rich_display import display
from ak_guest.sockets import receive_descriptors
from ak_guest.streams import drop_redirects, renew_streams
from ak_guest.support import own_frames, own_import, report, send_report, set_up, sources
from ak_guest.system import RLIMIT_LOCKS, exit_code

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

CO_COROUTINE = 0x80
# This command's exit code when an earlier interpreter has gone.
REPLACED = 3

ctypes: Any = None
with contextlib.suppress(ImportError):
    ctypes = importlib.import_module("ctypes")
LIBC = ctypes and ctypes.CDLL(None)


def mark(limit: int | None = None) -> None:
    """Set the mark that the processes of a call inherit, or take it off."""
    hard = resource.getrlimit(RLIMIT_LOCKS)[1]
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(RLIMIT_LOCKS, (hard if limit is None else limit, hard))


def flush() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
        with contextlib.suppress(Exception):
            stream.flush()
    if ctypes:
        LIBC.fflush(None)


def parts_of(module: ast.Module) -> list[list[ast.stmt]]:
    """Its statements, with each import apart, since edited modules are reloaded before one."""
    parts: list[list[ast.stmt]] = []
    for statement in module.body:
        if not parts or imported_by(statement) or imported_by(parts[-1][0]):
            parts.append([])
        parts[-1].append(statement)
    return parts


class Interpreter:
    def __init__(self) -> None:
        self.main: Any = types.ModuleType("__main__")
        sys.modules["__main__"] = self.main
        self.packages = Packages()
        self.own_modules = OwnModules()
        # What `_` was last set to here. With any other value it is the code's own.
        self.last_value: object = None
        self.environment = dict(os.environb)
        self.pid = os.getpid()
        self.loop: Any = None
        self.calls = 0
        self.is_running = self.was_interrupted = False
        self.flags: int = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        vars(builtins)["display"] = display
        self.null = os.open(os.devnull, os.O_RDWR)
        self.connection: socket.socket | None = None

    def interrupt(self, *_: object) -> None:
        if self.is_running:
            self.was_interrupted = True
            raise KeyboardInterrupt

    def serve(self, listener: socket.socket) -> None:
        def close_sockets() -> None:
            for held in filter(None, (listener, self.connection)):
                held.close()

        # A child that kept them would hide this process's death.
        os.register_at_fork(after_in_child=close_sockets)
        while True:
            signal.signal(signal.SIGINT, self.interrupt)
            self.connection, _ = listener.accept()
            with self.connection, contextlib.suppress(OSError, EOFError, ValueError):
                self.connection.sendall(bytes([self.call(self.connection) & 0xFF]))

    def call(self, connection: socket.socket) -> int:
        request, (stdin, stdout, stderr) = receive_descriptors(connection, 4)
        try:
            drop_redirects()
            for number, stream in ((1, stdout), (2, stderr)):
                os.dup2(stream, number)
                os.close(stream)
            with open(stdin, "rb") as file:
                request = connection.makefile("rb").read(int.from_bytes(request, "big"))
                environment, limit, size = marshal.loads(request)
                source = file.read(size)
            if len(source) < size:
                raise EOFError
            self.follow(environment)
            mark(limit)
            renew_streams()
            return self.run(source.decode())
        finally:
            flush()
            with contextlib.suppress(OSError):
                send_report()
            mark()
            for number in (1, 2):
                os.dup2(self.null, number)
            flush()  # What a closed pipe did not take must not reach the next call.

    def follow(self, environment: dict[bytes, bytes]) -> None:
        """Apply what the runner has changed since the last call, and leave the code's own changes."""
        for name in self.environment.keys() - environment.keys():
            os.environb.pop(name, None)
        os.environb.update(environment.items() - self.environment.items())
        self.environment = environment

    def run(self, source: str) -> int:
        self.calls, self.was_interrupted, threads = self.calls + 1, False, set(threading.enumerate())
        tasks = self.tasks()
        if replaced := self.packages.catch_up():
            report["replaced"] = replaced
        try:
            try:
                self.is_running = True
                self.execute(source, f"<call-{self.calls}>")
                code = 0
            finally:
                self.is_running = False
        except SystemExit as ending:
            code = ending.code if isinstance(ending.code, int) else int(ending.code is not None)
            if code and not isinstance(ending.code, int):
                print(ending.code, file=sys.stderr)
        except BaseException as error:
            code = 1
            with contextlib.suppress(Exception):
                traceback.print_exception(type(error), error, own_frames(error))
        if os.getpid() != self.pid:
            flush()
            os._exit(code)
        if self.was_interrupted:
            self.cancel(self.tasks() - tasks)
            close_pools(set(threading.enumerate()) - threads)
            stop_threads(set(threading.enumerate()) - threads, ctypes)
        self.packages.catch_up()
        if edited := self.own_modules.untold():
            report["edited"] = edited
        forget_forkserver()
        retire_loky_workers()
        with contextlib.suppress(Exception):
            sys.modules["matplotlib.pyplot"].close("all")
        return code

    def cancel(self, tasks: set[Any]) -> None:
        for task in tasks:
            task.cancel()
        if tasks:
            with contextlib.suppress(BaseException):
                self.loop.run_until_complete(sys.modules["asyncio"].wait(tasks, timeout=CLEAN_UP_SECONDS / 2))

    def tasks(self) -> set[Any]:
        return sys.modules["asyncio"].all_tasks(self.loop) if self.loop else set()

    def execute(self, source: str, filename: str) -> None:
        linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
        flags = self.flags
        module = compile(source, filename, "exec", flags | ast.PyCF_ONLY_AST, dont_inherit=True)
        last = module.body.pop() if module.body and isinstance(module.body[-1], ast.Expr) else None
        parts: list[tuple[Any, str, set[str]]] = [
            (ast.Module(part, []), "exec", imported_by(part[0])) for part in parts_of(module)
        ]
        parts += [(ast.Expression(last.value), "eval", set())] if last else []
        codes, value = [], None
        for tree, mode, imported in parts:
            codes.append((compile(tree, filename, mode, flags, dont_inherit=True), imported))
            flags |= codes[-1][0].co_flags & annotations.compiler_flag
        self.flags = flags
        if "class " in source or "annotations" in source:
            sources.append(source)
        for code, imported in codes:
            self.own_modules.refresh(imported)
            value = eval(code, vars(self.main))
            if code.co_flags & CO_COROUTINE:
                asyncio = own_import("asyncio")
                if self.loop is None or self.loop.is_closed():
                    self.loop = asyncio.new_event_loop()
                asyncio.set_event_loop(self.loop)
                value = self.loop.run_until_complete(value)
        # `gettext.install` puts its own among the built-ins, which ours would hide.
        if hasattr(builtins, "_") and vars(self.main).get("_") is self.last_value:
            vars(self.main).pop("_", None)
        if value is not None and not source.rstrip().endswith(";"):
            is_free = vars(self.main).get("_", self.last_value) is self.last_value and not hasattr(
                builtins, "_"
            )
            if is_free:
                self.main._ = self.last_value = value
            display(value)
        # As in a notebook, what has been drawn is shown.
        if pyplot := sys.modules.get("matplotlib.pyplot"):
            pyplot.show()


def supervise(listener: socket.socket, state_path: str) -> None:
    """Write the interpreter's id, and then its exit code, where the runner finds them."""
    for number in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), number)
    if (child := os.fork()) == 0:
        try:
            os.setsid()
            Interpreter().serve(listener)
        finally:
            os._exit(1)
    listener.close()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with open(state_path, "w", buffering=1) as state:
        print(child, file=state)
        status = os.waitpid(child, 0)[1]
        print(exit_code(status), file=state)


def start(address: str, state_path: str, used_path: str) -> int:
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(address) == 0:
            return 0
    for path in (address, state_path):
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
    listener, was_used = socket.socket(socket.AF_UNIX), os.path.exists(used_path)
    listener.bind(address)
    listener.listen()
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(used_path), exist_ok=True)
        open(used_path, "w").close()
    del sys.argv[1:]
    mark()
    if os.fork() == 0:
        try:
            supervise(listener, state_path)
        finally:
            os._exit(0)
    return REPLACED if was_used else 0


def main() -> None:
    set_up()
    os._exit(start(sys.argv[1], sys.argv[2], os.path.expanduser(sys.argv[3])))
