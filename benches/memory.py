"""This process's memory, in MB, as Linux reports it."""

import re
from pathlib import Path


def status(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def resident():
    return status("VmRSS") / 1000


class PeakGrowth:
    """How far resident memory peaked above its level at the start of the block."""

    def __enter__(self):
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        self._before = resident()
        return self

    def __exit__(self, *error):
        self.megabytes = status("VmHWM") / 1000 - self._before
