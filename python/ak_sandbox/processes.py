"""Tells whether the process that was given a task still lives."""

import os
import socket
from pathlib import Path
from typing import NamedTuple


class Process(NamedTuple):
    """One process, which no later one with the same id is taken for."""

    machine: str
    # The boot and the namespace in which `pid` means something.
    namespace: str
    pid: int
    began: str

    @classmethod
    def at(cls, pid: int) -> "Process":
        """The one that has `pid` now."""
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        state, *fields = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
        began = "" if state == "Z" else fields[18]
        return cls(socket.gethostname(), f"{boot} {os.readlink('/proc/self/ns/pid')}", pid, began)

    def has_ended(self) -> bool | None:
        """`None` if that cannot be told from here."""
        me = self.at(os.getpid())
        if me.namespace != self.namespace:
            # The machine, or the container, of that name has started again.
            return True if me.machine == self.machine else None
        try:
            return self.at(self.pid).began != self.began
        except (FileNotFoundError, ProcessLookupError):
            return True
