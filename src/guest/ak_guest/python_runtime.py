"""A Python from conda that takes the place of the image's: the one that a project, or the agent, has asked for."""

from __future__ import annotations

import json
import sys

from ak_guest.conda_places import PREFIX
from ak_guest.conda_records import read_asked, records_in, series_in

FACTS = "import sys, json; print(json.dumps([sys.version.split()[0], sys.implementation.name, sys.implementation.version[:3], sys.abiflags]))"


def asked_runtime() -> str | None:
    return PREFIX if series_in(PREFIX) and "python" in read_asked(records_in(PREFIX)) else None


def facts_of(runtime: str | None) -> tuple[str, str, list[int], str]:
    """The version, the implementation with its own version, and the ABI flags of `runtime`, or else of this Python."""
    if runtime is None:
        return (
            sys.version.split()[0],
            sys.implementation.name,
            list(sys.implementation.version[:3]),
            sys.abiflags,
        )
    import subprocess

    version, name, own_version, flags = json.loads(
        subprocess.check_output([f"{runtime}/bin/python3", "-I", "-S", "-c", FACTS])
    )
    return version, name, own_version, flags
