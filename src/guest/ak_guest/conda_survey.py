"""Lists a sandbox's conda packages, and after an install has its programs find them. It runs no code of any package."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import json
import os
import re
import sys

from ak_guest import carried, conda_exposure, install_files, journal
from ak_guest.conda_places import PREFIX, ROOT
from ak_guest.conda_records import ASKED, name_in, read_asked, records_in, series_in
from ak_guest.places import OWN, PROJECT, replace
from ak_guest.python_environment import Environment
from ak_guest.python_folders import project_of
from ak_guest.python_journal import files_of
from ak_guest.surroundings import write_git_identity

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from ak_guest.conda_records import Record

# Has an environment for each series of Python that the agent has asked for.
ENVIRONMENTS = f"{OWN}/conda-python-1"


def describe(record: Record, with_requirements: bool) -> dict[str, object]:
    status = os.stat(record.path)
    return {
        "name": record.name,
        "version": record.version,
        "stamp": f"{os.path.basename(record.path)}:{status.st_mtime_ns}",
        "recorded_as": [record.name, record.version],
        "recorded_at": record.path,
        "has_build": bool(record.link_script() or record.activation_scripts()),
        "requires": record.strings("depends") if with_requirements else None,
    }


def state(prefix: str) -> str | None:
    """What micromamba goes by beside the image, if the prefix is yet to be made."""
    if os.path.lexists(prefix):
        return None
    umask = os.umask(0)
    os.umask(umask)
    features = ""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        features = next((line for line in file if line.startswith(("flags", "Features"))), "")
    machine = [os.uname().release, hashlib.sha256(features.encode()).hexdigest(), glob.glob("/dev/nvidia0")]
    return json.dumps([umask, machine])


def use_python() -> str:
    """Have the agent's code and pip use the Python that it has asked for, and say so."""
    series = series_in(PREFIX)
    if series is None:
        return f"that Python is older than 3.8, so python and run_code stay the sandbox's own; run it as {PREFIX}/bin/python"
    environment = Environment(f"{ENVIRONMENTS}/{series}")
    environment.create(PREFIX)
    environment.show_sandbox([])
    environment.activate()
    return f"python, run_code and install_packages now use conda's Python {series}, which has none of the packages that were installed for another, so install any project again"


def infos_in(prefix: str, series: str | None) -> dict[str, str]:
    """The `.dist-info` folder of each Python package under `prefix`, by the package's name."""
    paths = glob.glob(f"{glob.escape(prefix)}/lib/python{series}/site-packages/*.dist-info")
    return {project_of(path): path for path in paths}


def replace_pips_copies() -> list[str]:
    """Remove pip's copies of the Python packages that this install has added, since they would hide those. Return their names."""
    series, before = series_in(PREFIX), (journal.read() or {}).get("trees", {}).get(ROOT, {})
    of_pip, of_conda = infos_in(f"{ENVIRONMENTS}/{series}", series), infos_in(PREFIX, series)
    names = sorted(name for name, info in of_conda.items() if name in of_pip and info not in before)
    for info in map(of_pip.__getitem__, names):
        journal.save_older([*files_of(info), *(path for path, _ in journal.walk(info))])
        carried.remove([info])
    return names


def notes(new: dict[str, str], asked: dict[str, str], records: dict[str, Record]) -> Iterator[str]:
    if replaced := replace_pips_copies():
        yield f"conda's {', '.join(replaced)} replaced what pip had installed"
    if "python" in new:
        yield use_python()
    elif "python" not in asked:
        is_module = re.compile(r"lib/python[^/]+/site-packages/|site-packages/").match
        modules = [
            name for name in new if name in records and any(map(is_module, records[name].strings("files")))
        ]
        if modules:
            yield (
                f"the Python modules and commands of {', '.join(modules)} are for conda's own Python, which python and run_code do not use; "
                "install them from the python ecosystem, or install conda's python too to switch to it"
            )


def finish(request: dict[str, Any], records: dict[str, Record]) -> list[str]:
    """Put the install to use. It is done again once scripts have run."""
    restored = {name: name for name in request["first_requested"] or ()}
    new = {name_in(spec): spec for spec in request["specs"] if request["first_requested"] is None}
    asked = {
        name: spec for name, spec in {**restored, **read_asked(records), **new}.items() if name in records
    }
    replace(ASKED, json.dumps(asked).encode())
    conda_exposure.expose(asked, records)
    if "git" in records:
        write_git_identity(os.fsencode(os.path.expanduser("~")))
    return list(notes(new, asked, records))


def main() -> None:
    request = json.loads(sys.stdin.readline())
    is_before, prefix = request["is_before"], request["folder"] or PREFIX
    survey: dict[str, object] = {}
    if is_before and not request["only_looks"]:
        install_files.set_up(request)
        # micromamba writes into the first, so it needs a copy of its own.
        journal.begin(
            [f"{prefix}/conda-meta/history", ROOT, ASKED, PROJECT, conda_exposure.USERS_HOOK],
            listed=[ENVIRONMENTS],
        )
        survey["state"] = state(prefix)
    elif request["discard"] and (found := journal.read()):
        # What needs a package would be broken without it, so all of the install goes.
        journal.Undo(found, None).run()
    records = records_in(prefix)
    survey["installed"] = [describe(record, is_before) for record in records.values()]
    if is_before:
        survey["manifest"] = list(read_asked(records).values()) if prefix == PREFIX else []
        survey["platform"] = {
            "machine": os.uname().machine,
            "python": sys.executable,
            "prefix": prefix,
            "temporary": install_files.temporary_folder(request),
        }
    elif request["has_succeeded"] and prefix == PREFIX and not request["discard"]:
        survey["notes"] = finish(request, records)
    if not is_before:
        install_files.put_back(request)
    if request["rehearses"]:
        journal.mark_surveyed()
    sys.stdout.write(json.dumps(survey))
