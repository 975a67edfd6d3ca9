"""The helpers of toolbox.rs for an image with no shell. The first argument names the one to run."""

from __future__ import annotations

import os
import signal
import stat
import sys
import time

from ak_guest.starvation import BY_MEMORY, kill_background, starved_by
from ak_guest.system import Process, exit_code, kill, kill_group, pids

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Any


def keep(stamp: str, renewed: str, *limits: str) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps orphans.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    signal.signal(signal.SIGUSR1, lambda *_: kill_background({1}))
    began = time.time()
    while True:
        try:
            idle, call = map(int, renewed_limits(renewed) or limits)
            used, is_running = (
                (os.stat(stamp).st_mtime, os.stat(stamp).st_size) if os.path.isfile(stamp) else (began, 0)
            )
            left = used + 2 * idle + 5 + (call if is_running else 0) - time.time() if idle else 3600
        except (OSError, ValueError, OverflowError):
            left = 60
        if left <= 0:
            return
        time.sleep(min(left, 3600))


def renewed_limits(path: str) -> list[str]:
    if not os.path.isfile(path):
        return []
    with open(path) as file:
        return file.read(64).split()


def renew(path: str, limits: str) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK, 0o644), "w") as file:
        file.write(limits)


def no_op() -> None:
    pass


def stamp(path: str, renewed: str) -> None:
    if os.path.exists(path):
        print(time.time() - os.stat(path).st_mtime, os.stat(path).st_size, *renewed_limits(renewed))


def show(path: str) -> None:
    if os.path.isfile(path):
        with open(path, "rb") as file:
            sys.stdout.buffer.write(file.read(4096))


def touch(path: str) -> None:
    os.close(os.open(path, os.O_CREAT | os.O_NONBLOCK, 0o644))
    os.utime(path)


def hand_over(workspace: str, scratch: str) -> None:
    first = os.stat("/proc/1")
    try:
        os.chown(workspace, first.st_uid, first.st_gid)
        os.chmod(workspace, os.stat(workspace).st_mode | 0o700)
    except PermissionError:
        os.chmod(workspace, 0o1777)
    if scratch:
        os.chmod(scratch, 0o1777)


def seed(workspace: str, volume: str, was_empty: str) -> None:
    import contextlib
    import shutil

    with contextlib.suppress(OSError):
        if os.path.isdir(workspace) and os.listdir(workspace):
            shutil.copytree(workspace, volume, symlinks=True, dirs_exist_ok=True)
        else:
            with open("/dev/termination-log", "w") as message:
                message.write(was_empty)


def locate(tree: str) -> str:
    home = os.environ.get("HOME", "")
    folder = f"{home if os.access(home, os.W_OK) else '/tmp'}/.ak-sandbox" if tree == "~" else tree
    os.makedirs(folder, exist_ok=True)
    return folder


def pack(tree: str, force: str) -> None:
    import tarfile

    def make_readable(entry: Any) -> Any:
        if force and (entry.isdir() or entry.isfile()) and not os.access(entry.name, os.R_OK | entry.isdir()):
            os.chmod(entry.name, entry.mode | 0o400 | entry.isdir() * 0o100)
        return None if entry.ischr() or entry.isblk() else entry

    os.chdir(locate(tree))
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive:
        archive.add(".", filter=make_readable)


def unpack(tree: str, size: str) -> None:
    import contextlib
    import shutil
    import tarfile

    workspace = locate(tree)
    skipped = ("./has-", "./undo-", "./install-") if tree == "~" else ()
    for entry in os.scandir(workspace):
        with contextlib.suppress(OSError):
            (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.remove)(entry.path)
    with tarfile.open(fileobj=sys.stdin.buffer, mode="r|", errorlevel=1) as archive:
        # This is the sandbox's own workspace, so whatever it held may be there again.
        archive.extraction_filter = lambda entry, _: entry
        archive.chown = lambda *_, **__: None  # type: ignore[method-assign]
        archive.extractall(
            workspace,
            (entry for entry in archive if entry.name != "." and not entry.name.startswith(skipped)),
        )


def kill_background_if_exhausted(only_asks: str) -> None:
    cause = starved_by()
    if only_asks:
        sys.exit(cause == BY_MEMORY)
    sys.exit(cause if cause and kill_background({os.getpid()}) else 0)


def kill_all() -> None:
    """Spares only the first process's session, which no call can join."""
    deadline = time.monotonic() + 3
    while time.monotonic() < deadline:
        survivors = False
        for process in map(Process, pids()):
            if process.is_of_a_call() and process.is_running and process.pid != os.getpid():
                survivors = True
                if process.group in (0, 1, os.getpgrp()):
                    kill(process.pid)
                else:
                    kill_group(process.group)
        if not survivors:
            return
    sys.exit(3)


def transfer(direction: str, workspace: str, path: str, most: str, upload: str) -> None:
    size = int(most)
    root = os.path.realpath(workspace)
    target = os.path.realpath(os.path.join(root, path))
    if os.path.commonpath([root, target]) != root:
        sys.exit(67)
    existing = os.stat(target) if os.path.exists(target) else None
    if existing and not stat.S_ISREG(existing.st_mode):
        sys.exit(65 if stat.S_ISDIR(existing.st_mode) else 66)
    if direction == "read":
        if not existing or existing.st_size > size:
            sys.exit(68 if existing else 64)
        with open(target, "rb") as file:
            copy(file, sys.stdout.buffer, existing.st_size)
        return
    partial = os.path.join(os.path.dirname(target), f".ak-upload-{upload}")
    try:
        if direction == "discard":
            return
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with open(partial, "wb") as file:
            copy(sys.stdin.buffer, file, size)
        if existing:
            os.chmod(partial, stat.S_IMODE(existing.st_mode))
        os.replace(partial, target)
    finally:
        if os.path.exists(partial):
            os.remove(partial)


def copy(source: IO[bytes], sink: IO[bytes], size: int) -> None:
    while size:
        chunk = source.read(min(size, 1 << 18))
        if not chunk:
            sys.exit("the file ended early")
        size -= len(chunk)
        sink.write(chunk)


def reporting_exit(*argv: str) -> None:
    child = os.posix_spawnp(argv[0], argv, os.environ, setsigdef=[signal.SIGPIPE, signal.SIGXFSZ])
    code = exit_code(os.waitpid(child, 0)[1])
    os.write(2, b"\0%d\n" % code)
    while code and os.read(0, 1 << 16):
        pass
    sys.exit(code)


def main() -> None:
    try:
        globals()[sys.argv[1]](*sys.argv[2:])
    except OSError as error:
        sys.exit(str(error))
