"""Ends a sandbox's processes, and takes recalled packages out of it. It runs none of their code.

`session/recall/cleaning.rs` is the other end, and says which of the copies that are listed here must go.
"""

from __future__ import annotations

import json
import os
import re
import sys
import time

from ak_guest.carried import packages_at, remove
from ak_guest.system import Process, attempt, kill, pids, read_file

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

# A local sandbox shares the machine, and has only this folder.
LOCAL = os.environ.get("AK_SANDBOX_DIRECTORY")
KILL_SECONDS = 10


def is_the_sandboxs(process: Process) -> bool:
    if LOCAL:
        mark = os.fsencode(f"AK_SANDBOX_DIRECTORY={LOCAL}")
        return mark in read_file(f"/proc/{process.pid}/environ").split(b"\0")
    return process.is_of_a_call()


def end_processes() -> None:
    """Any may have loaded the package. None is spared by its name, which it could have chosen."""
    spared, pid = set(), os.getpid()
    while pid > 0 and pid not in spared:
        spared.add(pid)
        pid = Process(pid).parent
    deadline = time.monotonic() + KILL_SECONDS
    while True:
        found = [one for one in map(Process, pids()) if one.pid not in spared and is_the_sandboxs(one)]
        for process in found:
            kill(process.pid)
        if not any(process.is_running for process in found):
            return
        if time.monotonic() > deadline:
            sys.exit("its processes cannot be ended")
        time.sleep(0.01)


def writable_folders() -> Iterator[tuple[str, list[str]]]:
    """Each folder that an installer could have written, with its files. A command can install anywhere."""
    roots, mounts = {LOCAL} if LOCAL else set(), set()
    for line in [] if LOCAL else os.fsdecode(read_file("/proc/self/mounts")).splitlines():
        _, place, _, options = line.split()[:4]
        mounts.add(place)
        if "rw" in options.split(",") and not re.match(r"/(proc|sys|dev(?!/shm))(/|$)", place):
            roots.add(place)
    for root in roots:
        for folder, folders, files in os.walk(root):
            inner = (name for name in folders if os.path.join(folder, name) not in mounts)
            folders[:] = [name for name in inner if name not in (".git", "__pycache__")]
            # What the image has is not the gateway's, and a package may have made its own folder read-only.
            if os.access(folder, os.W_OK) or os.stat(folder).st_uid == os.geteuid():
                yield folder, files


def folded(name: object) -> str:
    return re.sub(r"[-_.]+", "-", str(name)).lower()


def release_of(wheel: str) -> tuple[str, str]:
    """One that was built from a source archive has another name than the file that the record has."""
    name, _, rest = wheel.partition("-")
    return folded(name), rest.partition("-")[0]


def main() -> None:
    request = json.load(sys.stdin)
    if request["ends_processes"]:
        end_processes()
    remove(request["paths"])
    names, archives, copies = set(map(folded, request["names"])), set(request["files"]), []
    releases = set(zip(map(folded, request["names"]), request["versions"]))
    for folder, files in writable_folders():
        copies += [found for found in packages_at(folder, files) if folded(found["name"]) in names]
        # An archive that was only downloaded could be installed later, with no gateway.
        wheels = (name for name in files if name.endswith(".whl") and release_of(name) in releases)
        for name in {*archives.intersection(files), *wheels}:
            attempt(os.unlink, f"{folder}/{name}")
    json.dump(copies, sys.stdout)
