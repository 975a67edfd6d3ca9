"""Runs conda packages' own scripts: those that follow their linking, and those that set variables.

An activation script runs once, at the install, and what it sets is kept. So no later command waits for it, or runs it.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys

from ak_guest.conda_records import in_order, records_in
from ak_guest.places import replace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from ak_guest.conda_records import Record

# In a prefix: the packages whose activation scripts have been permitted, and the variables that those set.
ACTIVATED = "conda-meta/ak-activated"
# A shell's own, conda's way back, and those that would change which Python, loader or programs the sandbox uses.
# PROJ would ask the network for its grids, and give infinity for a coordinate when that fails.
NOT_KEPT = re.compile(
    r"_|PYTHON|LD_|CONDA_|(PROJ_NETWORK|PATH|HOME|PWD|OLDPWD|SHLVL|PREFIX|HOST|BUILD)$|.*_BACKUP"
)


def shell() -> str:
    return (
        shutil.which("bash")
        or shutil.which("sh")
        or sys.exit("a package's script needs a shell, and the image has none")
    )


def variables_for(prefix: str) -> dict[str, str]:
    return {
        **os.environ,
        "PREFIX": prefix,
        "CONDA_PREFIX": prefix,
        "PATH": f"{prefix}/bin:{os.environ.get('PATH', os.defpath)}",
    }


def read_activated(prefix: str) -> tuple[list[str], dict[str, str]]:
    try:
        with open(f"{prefix}/{ACTIVATED}") as file:
            names, variables = json.load(file)
        return list(names), dict(variables)
    except (OSError, ValueError, TypeError):
        return [], {}


def activate(prefix: str, permitted: Iterable[Record]) -> None:
    """Source the activation scripts of `permitted` and of those that were before, in conda's order, and keep what they set."""
    new = [record.name for record in permitted if record.activation_scripts()]
    if not new:
        return
    records, (earlier, was_set) = records_in(prefix), read_activated(prefix)
    names = sorted({*new, *earlier} & records.keys())
    scripts = sorted(script for name in names for script in records[name].activation_scripts())
    before = {name: value for name, value in variables_for(prefix).items() if was_set.get(name) != value}
    show = "import json, os; print(json.dumps(dict(os.environ)))"
    source = '_ak_python=$0 _ak_show=$1; shift; for _ak; do . "$_ak" >&2; done; exec "$_ak_python" -I -S -c "$_ak_show"'
    said = subprocess.run(
        [shell(), "-c", source, sys.executable, show, *scripts], env=before, stdout=subprocess.PIPE
    )
    try:
        after = json.loads(said.stdout)
    except ValueError:
        sys.exit(f"an activation script of {', '.join(new)} ended its shell")
    changed = {
        name: value for name, value in after.items() if before.get(name) != value and not NOT_KEPT.match(name)
    }
    replace(f"{prefix}/{ACTIVATED}", json.dumps([names, changed]).encode())


def run(prefix: str, paths: list[str]) -> int:
    """Run the scripts of the packages whose records are at `paths`. Return the exit code of the first that fails."""
    records = records_in(prefix)
    names = [name for name, record in records.items() if record.path in paths]
    permitted = [record for record in in_order(names, records) if record.name in names]
    for record in permitted:
        if script := record.link_script():
            number = str(record.field("build_number") or 0)
            own = {"PKG_NAME": record.name, "PKG_VERSION": record.version, "PKG_BUILDNUM": number}
            if code := subprocess.call(
                [shell(), script], env={**variables_for(prefix), **own}, cwd=os.path.dirname(script)
            ):
                print(f"the post-link script of {record.name} ended with exit code {code}", file=sys.stderr)
                return 1
    # A script leaves there what it has to say.
    with contextlib.suppress(FileNotFoundError), open(
        f"{prefix}/.messages.txt", errors="replace"
    ) as messages:
        sys.stderr.write(messages.read(1 << 16))
        os.unlink(messages.name)
    activate(prefix, permitted)
    return 0
