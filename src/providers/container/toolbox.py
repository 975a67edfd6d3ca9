"""The helpers of toolbox.rs for an image with no shell. The first argument names the one to run."""

import os
import signal
import stat
import sys
import time


def keep():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps orphans.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    while True:
        signal.pause()


def no_op():
    pass


def stamp(path):
    if os.path.exists(path):
        print(time.time() - os.stat(path).st_mtime, os.stat(path).st_size)


def hand_over(workspace, scratch):
    first = os.stat("/proc/1")
    os.chown(workspace, first.st_uid, first.st_gid)
    os.chmod(workspace, os.stat(workspace).st_mode | 0o700)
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


def transfer(direction, workspace, path, size):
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
    os.makedirs(os.path.dirname(target), exist_ok=True)
    partial = os.path.join(os.path.dirname(target), f".ak-upload-{os.getpid()}")
    try:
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
        sink.write(chunk)
        size -= len(chunk)


try:
    globals()[sys.argv[1]](*sys.argv[2:])
except OSError as error:
    sys.exit(str(error))
