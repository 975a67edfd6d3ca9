"""Fetches micromamba from the gateway and runs it, or runs the scripts that are permitted.

It takes an installer's arguments, and `ecosystems/conda/tooling.rs` has the variable that tells it the rest.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys

from ak_guest import conda_scripts
from ak_guest.conda_places import PREFIX, ROOT
from ak_guest.conda_records import in_order, name_in, read_asked, records_in, series_in

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# On the prefix's own file system, so that files are linked from there and not copied.
WORK = f"{ROOT}/work"
PROGRAM = f"{WORK}/micromamba"
NO_DEPENDENCIES = "--no-deps"
# What micromamba exits with for an option that it does not know.
UNKNOWN_OPTION = 109
# The gateway serves the index in one form, and has itself tried again whatever fails.
SETTINGS = {
    "use_sharded_repodata": False,
    "repodata_use_zst": False,
    "remote_max_retries": 0,
    "download_threads": 12,
}
VARIABLES = {
    "MAMBA_ROOT_PREFIX": f"{WORK}/root",
    # The gateway verifies a whole file before it sends any of it.
    "MAMBA_NO_LOW_SPEED_LIMIT": "1",
    # It would list the prefix there, and keep locks.
    "HOME": WORK,
    "XDG_CACHE_HOME": WORK,
}


def fetch_installer(request: dict[str, Any]) -> None:
    import urllib.error
    import urllib.request

    try:
        with urllib.request.urlopen(request["installer"]) as answer, open(PROGRAM, "wb") as program:
            shutil.copyfileobj(answer, program, 1 << 20)
    except urllib.error.HTTPError as refusal:
        sys.exit(f"micromamba could not be fetched: the gateway answered {refusal.code}")
    except OSError as error:
        sys.exit(f"micromamba could not be fetched: {error}")
    os.chmod(PROGRAM, 0o755)


def with_earlier(specs: list[str], prefix: str) -> list[str]:
    """`specs`, what was asked for before, and any dependency of theirs that a recall has taken out."""
    records, names = records_in(prefix), set(map(name_in, specs))
    earlier = read_asked(records) if prefix == PREFIX else {}
    needed = (entry for record in in_order(names, records) for entry in record.needs().items())
    # A solver passes over what an installed package lacks, and would call the install done.
    lacking = {name: line for name, line in needed if name not in records and "[" not in line}
    # Environments have been made with a Python that the agent asked for. Any other may move as its dependents need.
    series = (
        [f"python={series_in(prefix)}"] if "python" in earlier.keys() - names and series_in(prefix) else []
    )
    return [*specs, *series, *(spec for name, spec in {**lacking, **earlier}.items() if name not in names)]


def unlink_for_new_python(prefix: str, plan: Callable[[], bytes]) -> list[str]:
    """Take out the packages that suit any Python, if the install moves to another series. Return their specs.

    micromamba would link them again from its cache, which does not outlast an install.
    """
    records = records_in(prefix)
    portable = [record for record in records.values() if record.is_for_any_python()]
    try:
        actions = json.loads(plan())["actions"] if portable and "python" in records else {}
    except (ValueError, KeyError):
        # There is nothing to do, or the install itself will say why it cannot be done.
        return []
    linked = {package["name"]: package["version"] for package in actions.get("LINK", ())}
    if "python" not in linked or linked["python"].split(".")[:2] == records["python"].version.split(".")[:2]:
        return []
    removed = {package["name"] for package in actions.get("UNLINK", ())} - linked.keys()
    for record in portable:
        record.remove()
    return [f"{one.name}=={linked.get(one.name, one.version)}" for one in portable if one.name not in removed]


def remove_orphaned_pip(prefix: str) -> None:
    """micromamba runs it at every install, and fails if a recall has taken its Python. A new Python brings it back."""
    if (pip := records_in(prefix).get("pip")) and not os.path.exists(f"{prefix}/bin/python"):
        pip.remove()


def install(request: dict[str, Any], specs: list[str]) -> int:
    prefix = request["prefix"]
    fetch_installer(request)
    os.makedirs(f"{prefix}/conda-meta", exist_ok=True)
    remove_orphaned_pip(prefix)
    with open(f"{WORK}/settings.yaml", "w") as settings:
        json.dump(SETTINGS, settings)
    options = [
        *("--yes", "--rc-file", settings.name, "--override-channels", "--allow-downgrade", "--no-py-pin"),
        *("--channel", request["channel"], "--prefix", prefix, "--ssl-verify", request["certificate"]),
        # Bytecode is compiled by the prefix's own Python, which would run a package's `.pth` file.
        *(() if request["permits_scripts"] else ("--skip-run-link-scripts", "--no-pyc")),
    ]
    wanted = specs if NO_DEPENDENCIES in specs else with_earlier(specs, prefix)
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("CONDA", "MAMBA"))}
    command, variables = [PROGRAM, "install", *options, *wanted], {**inherited, **VARIABLES}
    dry_run = [*command, "--dry-run", "--json"]
    command += unlink_for_new_python(
        prefix, lambda: subprocess.run(dry_run, env=variables, cwd=WORK, capture_output=True).stdout
    )
    # Its output is progress, and `--quiet` would drop its errors too.
    code = subprocess.call(command, env=variables, cwd=WORK, stdout=subprocess.DEVNULL)
    if code == UNKNOWN_OPTION:
        sys.exit(
            "the newest micromamba that the channel and the rules leave is too old; tell the operator that 2.9 is needed"
        )
    if code == 0 and request["permits_scripts"]:
        conda_scripts.activate(prefix, records_in(prefix).values())
    return code if code >= 0 else 128 - code


def main() -> None:
    request = json.loads(os.environ.pop("AK_CONDA_REQUEST"))
    action, *arguments = sys.argv[1:]
    if action == "run-scripts":
        sys.exit(conda_scripts.run(request["prefix"], arguments))
    if "CS_GNU_LIBC_VERSION" not in os.confstr_names:
        sys.exit("conda's packages need the GNU C library, which this image lacks; tell the operator")
    os.makedirs(WORK, exist_ok=True)
    try:
        sys.exit(install(request, arguments))
    finally:
        shutil.rmtree(WORK, ignore_errors=True)
