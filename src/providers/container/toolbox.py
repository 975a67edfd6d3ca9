"""The helpers of toolbox.rs for an image with no shell. The first argument names the one to run."""

import os
import signal
import stat
import sys
import time


def keep(stamp, renewed, *limits):
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps orphans.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    signal.signal(signal.SIGUSR1, lambda *_: kill_background({1}))  # noqa: F821 (starvation.py comes first)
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


def renewed_limits(path):
    if not os.path.isfile(path):
        return []
    with open(path) as file:
        return file.read(64).split()


def renew(path, limits):
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NONBLOCK, 0o644), "w") as file:
        file.write(limits)


def no_op():
    pass


def stamp(path, renewed):
    if os.path.exists(path):
        print(time.time() - os.stat(path).st_mtime, os.stat(path).st_size, *renewed_limits(renewed))


def touch(path):
    os.close(os.open(path, os.O_CREAT | os.O_NONBLOCK, 0o644))
    os.utime(path)


def hand_over(workspace, scratch):
    first = os.stat("/proc/1")
    try:
        os.chown(workspace, first.st_uid, first.st_gid)
        os.chmod(workspace, os.stat(workspace).st_mode | 0o700)
    except PermissionError:
        os.chmod(workspace, 0o1777)
    if scratch:
        os.chmod(scratch, 0o1777)


def seed(workspace, volume, was_empty):
    import contextlib
    import shutil

    with contextlib.suppress(OSError):
        if os.path.isdir(workspace) and os.listdir(workspace):
            shutil.copytree(workspace, volume, symlinks=True, dirs_exist_ok=True)
        else:
            with open("/dev/termination-log", "w") as message:
                message.write(was_empty)


def pack(workspace, force):
    import tarfile

    def make_readable(entry):
        if force and (entry.isdir() or entry.isfile()) and not os.access(entry.name, os.R_OK | entry.isdir()):
            os.chmod(entry.name, entry.mode | 0o400 | entry.isdir() * 0o100)
        return None if entry.ischr() or entry.isblk() else entry

    os.makedirs(workspace, exist_ok=True)
    os.chdir(workspace)
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive:
        archive.add(".", filter=make_readable)


def unpack(workspace, size):
    import contextlib
    import shutil
    import tarfile

    for entry in os.scandir(workspace):
        with contextlib.suppress(OSError):
            (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.remove)(entry.path)
    with tarfile.open(fileobj=sys.stdin.buffer, mode="r|", errorlevel=1) as archive:
        # This is the sandbox's own workspace, so whatever it held may be there again.
        archive.extraction_filter = lambda entry, _: entry
        archive.chown = lambda *_, **__: None
        archive.extractall(workspace, (entry for entry in archive if entry.name != "."))


def relieve(only_asks):
    cause = starved_by()  # noqa: F821
    if only_asks:
        sys.exit(cause == BY_MEMORY)  # noqa: F821
    sys.exit(cause if cause and kill_background({os.getpid()}) else 0)  # noqa: F821


def kill_all():
    """Spares only the first process's session, which no call can join."""
    deadline = time.monotonic() + 3
    while time.monotonic() < deadline:
        survivors = False
        for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
            try:
                with open(f"/proc/{pid}/stat", "rb") as file:
                    state, _, group, session = file.read().rpartition(b")")[2].split()[:4]
                if pid not in (1, os.getpid()) and session != b"1" and state != b"Z":
                    survivors = True
                    os.kill(pid if int(group) in (0, 1, os.getpgrp()) else -int(group), signal.SIGKILL)
            except (OSError, ValueError):
                pass
        if not survivors:
            return
    sys.exit(3)


def transfer(direction, workspace, path, size, upload):
    size, root = int(size), os.path.realpath(workspace)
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


def copy(source, sink, size):
    while size:
        chunk = source.read(min(size, 1 << 18))
        if not chunk:
            sys.exit("the file ended early")
        size -= len(chunk)
        try:
            sink.write(chunk)
        except OSError:
            # A cluster reports no exit while input is pending.
            while size and (chunk := source.read(min(size, 1 << 18))):
                size -= len(chunk)
            raise


try:
    globals()[sys.argv[1]](*sys.argv[2:])
except OSError as error:
    sys.exit(str(error))
