"""Lists a sandbox's Python packages and platform, and gives the installer somewhere to write.

It runs with -I -S, and runs no code of any package: not even a .pth file.
"""

from __future__ import annotations

import glob
import json
import os
import re
import site
import sys

from ak_guest import install_files, journal, python_journal, python_state
from ak_guest.places import PROJECT
from ak_guest.python_environment import Environment, paths_file, write_commands
from ak_guest.python_folders import (
    OVERLAY,
    is_writable,
    package_folders,
    read_headers,
    read_lines,
    site_folders,
    source_folder,
)
from ak_guest.python_runtime import asked_runtime, facts_of
from ak_guest.shims import add_tool

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

DESTINATION_OPTIONS = ("--target", "-t", "--prefix", "--root", "--python", "--user")


def packages(folders: list[str], with_requirements: bool) -> Iterator[dict[str, object]]:
    for folder in folders:
        # pip puts `~` before the name of what it is about to remove.
        for info in sorted(glob.glob(os.path.join(glob.escape(folder), "[!~]*.*-info"))):
            candidates = [os.path.join(info, "METADATA"), os.path.join(info, "PKG-INFO"), info]
            path = next(filter(os.path.isfile, candidates), None)
            headers = read_headers(path) if path else []
            fields = dict(reversed(headers))
            if path and "name" in fields and "version" in fields:
                status = os.stat(path)
                package: dict[str, object] = {
                    "name": fields["name"],
                    "version": fields["version"],
                    "stamp": f"{status.st_ino}:{status.st_mtime_ns}",
                    "folder": source_folder(info),
                }
                if with_requirements:
                    package["requires"] = [value for name, value in headers if name == "requires-dist"]
                yield package


def platform(runtime: str | None) -> dict[str, str]:
    system, (version, implementation, own_version, abi_flags) = os.uname(), facts_of(runtime)
    series = ".".join(version.split(".")[:2])
    tag = {"cpython": "cp", "pypy": "pp"}.get(implementation, "") + series.replace(".", "")
    try:
        glibc = (os.confstr("CS_GNU_LIBC_VERSION") or "").split()[1]
    except (IndexError, OSError, ValueError):
        glibc = ""
    return {
        "python_version": series,
        "python_full_version": version.rstrip("+"),
        "implementation_name": implementation,
        "implementation_version": ".".join(map(str, own_version)),
        "platform_python_implementation": {"cpython": "CPython", "pypy": "PyPy"}.get(implementation, ""),
        "platform_machine": system.machine,
        "platform_release": system.release,
        "interpreter_tag": tag,
        "abi_tag": tag + abi_flags,
        "glibc": glibc,
        **({"runtime": runtime} if runtime else {}),
    }


def make_overlay(folders: list[str]) -> None:
    """An environment in the home directory that also sees the image's packages. The runner puts it on PATH."""
    import venv

    venv.create(OVERLAY, symlinks=True, clear=True)
    (own,) = glob.glob(os.path.join(glob.escape(OVERLAY), "lib/*/site-packages"))
    with open(os.path.join(own, "image.pth"), "w") as file:
        file.write(paths_file(folders))
    write_commands(OVERLAY, folders)
    # Last, since it marks the environment as whole.
    os.symlink(own, os.path.join(OVERLAY, "site"))


def runs_uv(installer: list[str]) -> bool:
    return "uv" in map(os.path.basename, installer)


def prepare(installer: list[str], folders: list[str]) -> dict[str, str]:
    """The variables that give the installer a place that it can write and that Python reads."""
    import sysconfig

    if any(token.split("=")[0] in DESTINATION_OPTIONS for token in installer) or any(
        map(os.environ.get, ("PIP_TARGET", "PIP_PREFIX", "PIP_PYTHON"))
    ):
        return {}
    is_uv = runs_uv(installer)
    if not os.path.exists(os.path.join(OVERLAY, "site")):
        # pip falls back to the user's own folder by itself, if Python reads that.
        if is_writable(sysconfig.get_path("purelib")) or (site.ENABLE_USER_SITE and not is_uv):
            is_aimed = "--system" in installer or any(
                map(os.environ.get, ("UV_PYTHON", "UV_SYSTEM_PYTHON", "VIRTUAL_ENV"))
            )
            return {"UV_PYTHON": sys.executable} if is_uv and not is_aimed else {}
        make_overlay(folders)
    python = os.path.join(OVERLAY, "bin/python")
    return {"PIP_PYTHON": python, "PIP_USER": "", "UV_PYTHON": python, "UV_SYSTEM_PYTHON": ""}


def is_built_in(name: str) -> bool:
    from importlib.machinery import PathFinder

    module = name.replace("-", "_")
    return module in sys.builtin_module_names or PathFinder.find_spec(module) is not None


def default_index(folders: list[str]) -> str:
    """The address that the sandbox's pip was built with."""
    sources = ("".join(read_lines(f"{folder}/pip/_internal/models/index.py")) for folder in folders)
    found = (re.search(r"""(?m)^PyPI = PackageIndex\(\s*["'](.*?)["']""", source) for source in sources)
    return next((f"{match[1]}simple/" for match in found if match), "")


def environment_of(request: dict[str, Any]) -> Environment | None:
    """Where the install goes, unless that is the sandbox's own Python."""
    kind = request["target"]["kind"]
    if kind == "sandbox":
        return Environment.active()
    return Environment(request["folder"]) if kind == "tool" else Environment.of_folder(request["folder"])


def runtime_of(request: dict[str, Any], environment: Environment | None) -> str | None:
    """The conda prefix whose Python the install is for, unless it is for the image's."""
    kind = request["target"]["kind"]
    if kind == "tool":
        return str(request["runtime_of_tool"] or "") or None
    if request["runtime"]:
        return str(request["runtime"])
    # A project is read before its folder is known, and a build's sandbox has only the runtime that it is told.
    if request["only_looks"] or kind == "project":
        asked = asked_runtime() if request["has_journal"] else None
        if asked or request["only_looks"]:
            return asked
    if environment and environment.works():
        return environment.runtime()
    return asked_runtime() if environment else None


def with_runtime(runtime: str | None) -> dict[str, str]:
    """The image's pip may not run on another Python, so that one's own comes first."""
    return (
        {"PATH": f"{runtime}/bin:{os.environ.get('PATH', os.defpath)}", "UV_PYTHON": f"{runtime}/bin/python3"}
        if runtime
        else {}
    )


def set_up(
    request: dict[str, Any], environment: Environment | None, runtime: str | None, own: list[str]
) -> dict[str, str]:
    """Prepare for the install, and return the variables that its installer needs."""
    install_files.set_up(request)
    if environment is None:
        variables = prepare(request["installer"], own)
        folders = seen_by_installer(request, None, own)
        if request["has_journal"]:
            python_journal.begin(python_journal.destinations(request["installer"], folders))
        return {**variables, **with_runtime(runtime)}
    if request["has_journal"]:
        # A folder that is no environment is left alone.
        is_ours = os.path.isfile(f"{environment.path}/pyvenv.cfg") or not glob.glob(
            f"{glob.escape(environment.path)}/*"
        )
        roots = map(os.path.realpath, [environment.path] * is_ours + request["kept_files"])
        journal.begin(
            [*roots, PROJECT], writes_into_files="poetry" in os.path.basename(request["program"] or "")
        )
    environment.create(runtime)
    if request["target"]["kind"] == "project":
        environment.hide_sandbox()
    elsewhere = ("PIP_USER", "PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "UV_SYSTEM_PYTHON", "PYTHONPATH")
    aimed = {"PIP_PYTHON": environment.python, "UV_PYTHON": environment.python}
    return {**with_runtime(runtime), **aimed, **dict.fromkeys(elsewhere, "")}


def finish(request: dict[str, Any], environment: Environment | None, own: list[str]) -> None:
    install_files.put_back(request)
    if environment and request["target"]["kind"] == "project":
        environment.show_sandbox(own)
        if request["has_succeeded"]:
            environment.activate()
        if request["has_succeeded"] and request["program"]:
            # uv would otherwise download the Python that this file names.
            is_pinned = os.path.isfile(os.path.join(request["folder"], ".python-version"))
            add_tool(
                request["program"], request["folder"], {"UV_PYTHON": environment.python} if is_pinned else {}
            )


def describe(
    request: dict[str, Any], environment: Environment | None, runtime: str | None, own: list[str]
) -> dict[str, str]:
    active = Environment.active()
    return {
        **platform(runtime),
        "installer": "uv"
        if runs_uv([request["program"]] if request["program"] else request["installer"])
        else "pip",
        "default_index": default_index(own),
        "temporary": install_files.temporary_folder(request),
        **({"environment": environment.name()} if environment else {}),
        **({"active": active.name()} if active else {}),
    }


def seen_by_installer(request: dict[str, Any], environment: Environment | None, own: list[str]) -> list[str]:
    if environment is None:
        # The first install has made the overlay since this program started.
        overlay = [f"{OVERLAY}/site"] if os.path.exists(f"{OVERLAY}/site") else []
        return package_folders(request["installer"], overlay + own)
    return environment.package_folders() if request["target"]["kind"] != "project" else environment.sites()


def for_store(
    request: dict[str, Any], environment: Environment | None, folders: list[str]
) -> dict[str, object]:
    """What the store needs to know, if it can serve this installer. In a rehearsal, that is first made as it is asked for."""
    installer = request["installer"]
    if not python_state.is_plain_pip(installer) or (environment and not environment.has_our_python()):
        return {}
    if environment:
        destinations = list(map(os.path.realpath, environment.sites()))
    else:
        destinations = python_journal.destinations(installer, folders)
    # The user's own folder is not looked in until it exists.
    folders = list(dict.fromkeys([*destinations, *map(os.path.realpath, folders)]))
    if request["rehearses"]:
        python_state.pretend(request["rehearses"], folders, destinations)
        journal.mark_surveyed()
    # A new sandbox has no project.
    is_repeatable = environment is None or request["target"]["kind"] == "folder"
    return {
        "state": python_state.describe(sorted(folders), destinations) if is_repeatable else None,
        "module_folders": destinations,
        "writes_no_bytecode": bool(os.environ.get("PYTHONDONTWRITEBYTECODE")),
    }


def main() -> None:
    request = json.loads(sys.stdin.readline())
    is_before, installer = request["is_before"], request["installer"]
    sites = site_folders()
    environment = environment_of(request)
    survey: dict[str, object] = {}
    if is_before:
        runtime = runtime_of(request, environment)
        survey["variables"] = {} if request["only_looks"] else set_up(request, environment, runtime, sites)
        survey["platform"] = describe(request, environment, runtime, sites)
        survey["saves_by_name"] = environment is None
        survey["built_in"] = list(filter(is_built_in, request["names"]))
    folders = seen_by_installer(request, environment, sites)
    if is_before and not request["only_looks"]:
        survey.update(for_store(request, environment, folders))
    survey["installed"] = list(packages(folders, is_before))
    if not is_before:
        finish(request, environment, package_folders(installer[:1], sites))
    sys.stdout.write(json.dumps(survey))
