"""The resident runner, which serves commands on its standard streams.

It is two processes. When a call leaves processes behind, the server hands their pipes to its parent and exits, and the
parent forks a new one: so no later kill can reach them, and they can go on writing.
"""

from __future__ import annotations

import _socket as socket
import posix as os
import select
import sys
import time

from ak_guest.background import has_other_processes, is_any_running
from ak_guest.disk import DiskWatch, file_system_of
from ak_guest.frames import CHUNK, DIED, greet, send
from ak_guest.server import Server
from ak_guest.sockets import listen_at, receive_descriptors
from ak_guest.surroundings import Settings
from ak_guest.system import name_of, own_environment

DISK_WATCHER_ADDRESS = "\0ak-sandbox-disk-1"


def disk_watch(workspace: str) -> DiskWatch | None:
    """A workspace in memory has a size of its own, and in bubblewrap the first process keeps the watch."""
    if name_of(1) == b"ak-init" or file_system_of(workspace) == b"tmpfs":
        return None
    return DiskWatch(workspace)


def keep_pipes(pipes: set[int], disk: DiskWatch | None, server: socket.socket | None = None) -> None:
    """Discard what background processes write, until `server` exits or, with none, until they all have."""
    next_look = 0.0
    while server or pipes or (disk and is_any_running()):
        if disk and time.monotonic() >= next_look:
            next_look = time.monotonic() + disk.look()
        poll = select.poll()
        for descriptor in [*pipes, server.fileno()] if server else pipes:
            poll.register(descriptor, select.POLLIN)
        for descriptor, _ in poll.poll(max(next_look - time.monotonic(), 0) * 1000 if disk else None):
            if server and descriptor not in pipes:
                message, handed_over = receive_descriptors(server, 1)
                if not message:
                    return
                pipes.update(handed_over)
                continue
            try:
                if not os.read(descriptor, CHUNK):
                    pipes.remove(descriptor)
                    os.close(descriptor)
            except BlockingIOError:
                pass


def main() -> None:
    if not hasattr(os, "posix_spawnp"):
        sys.exit("the runner needs Python 3.8")
    environment = own_environment()
    settings = Settings(sys.argv[1:])
    greet(b"ak-runner")
    has_background = has_other_processes(runners=1)
    pipes: set[int] = set()
    status = 0
    disk = disk_watch(settings.workspace)
    while status == 0:
        ours, theirs = socket.socketpair()
        server = os.fork()
        if server == 0:
            ours.close()
            for pipe in pipes:
                os.close(pipe)
            Server(settings, theirs, environment, has_background).serve()
        theirs.close()
        keep_pipes(pipes, disk, ours)
        ours.close()
        status = os.waitpid(server, 0)[1]
        has_background = True
    try:
        send(DIED, 0)
    finally:
        # Background processes may write for long after this channel has closed. One runner stays to watch them.
        watcher = listen_at(DISK_WATCHER_ADDRESS, socket.AF_UNIX)
        keep_pipes(pipes, disk if watcher else None)
