"""Commands that come first on the agent's PATH, and run the copy of the project that they are started in."""

from __future__ import annotations

import os
import shlex

from ak_guest.places import OWN, link, replace

# Has a folder for each project, by its whole path. The top one stands for anywhere else.
PLACES = f"{OWN}/places-1"
HAS_ENVIRONMENT = ".has-environment"
SHIM = f"""#!/bin/sh
own=${{0%/bin/*}} name=${{0##*/}} place=${{PWD%/}} environment=
rest=${{PATH#*"$own/bin:"}}
while :; do
  [ -x "$own/places-1$place/.run-$name" ] && exec "$own/places-1$place/.run-$name" "$@"
  if [ -f "$own/places-1$place/{HAS_ENVIRONMENT}" ] && [ -x "$place/.venv/bin/python" ] && [ -z "$environment" ]; then
    environment=$place/.venv/bin
    [ -x "$environment/$name" ] && exec "$environment/$name" "$@"
    # Another project's copy would run with that project's packages.
    case ${{rest%%:*}} in */.venv/bin) rest=${{rest#*:}} ;; esac
  fi
  [ -n "$place" ] || break
  place=${{place%/*}}
done
found=$(PATH=$rest && command -v "$name") || {{ echo "$name: not found" >&2; exit 127; }}
exec "$found" "$@"
"""


def write_script(path: str, text: str) -> None:
    replace(path, os.fsencode(text), 0o755)


def add_shims(names: list[str]) -> None:
    write_script(f"{OWN}/shim", SHIM)
    for name in names:
        link(f"{OWN}/shim", f"{OWN}/bin/{name}")


def write_runner(place: str, program: str, variables: dict[str, str]) -> None:
    exports = "".join(f"export {key}={shlex.quote(value)}\n" for key, value in variables.items())
    script = f'#!/bin/sh\n{exports}exec {shlex.quote(program)} "$@"\n'
    write_script(f"{PLACES}{place}/.run-{os.path.basename(program)}", script)


def add_program(program: str, project: str, variables: dict[str, str]) -> None:
    """Have the name of `program` run it with `variables`, in the folder of `project`."""
    name = os.path.basename(program)
    if os.path.exists("/bin/sh"):
        write_runner(os.path.abspath(project), program, variables)
        add_shims([name])
    else:
        link(program, f"{OWN}/bin/{name}")


def add_tool(program: str, project: str, variables: dict[str, str]) -> None:
    """The same, and with no variables anywhere else."""
    write_runner("", program, {})
    add_program(program, project, variables)


def add_environment(environment: str, earlier: str | None) -> None:
    """Have programs that start in the folder of a project use its `environment`, once there is more than one."""
    project = os.path.dirname(environment)
    # Everything starts in the workspace, where the last project counts.
    if project != os.getcwd():
        write_script(f"{PLACES}{project}/{HAS_ENVIRONMENT}", "")
    if earlier not in (None, environment) and os.path.exists("/bin/sh"):
        programs = [entry for one in (earlier, environment) for entry in os.scandir(f"{one}/bin")]
        add_shims([entry.name for entry in programs if os.access(entry.path, os.X_OK)])
