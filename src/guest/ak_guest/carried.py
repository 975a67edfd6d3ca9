"""Lists and removes the packages among files that were carried over from another sandbox. It runs none of their code.

`session/reinstall.rs` is the other end.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import sys

from ak_guest import journal, python_journal
from ak_guest.conda_places import ROOT
from ak_guest.conda_records import Record, records_in
from ak_guest.node_packages import identity, read_object
from ak_guest.places import OWN, PLACE_MARK, PROJECT
from ak_guest.python_folders import read_headers, site_folders, source_folder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    Package = dict[str, object]

SUSPENDED = f"{PROJECT}.suspended"
NODE_RECORDS = (".package-lock.json", ".modules.yaml", ".yarn-integrity", ".yarn-state.yml")
# Yarn names a package's archive so, with a dash for the slash of a scope.
YARN_ARCHIVE = re.compile(r"(.+)-npm-(\d+\.\d+\.\d+.*?)(-[0-9a-f]{10}){1,2}(-\w+)?\.zip")


def python_package(info: str) -> Iterator[Package]:
    fields = dict(reversed(read_headers(f"{info}/METADATA")))
    if "name" in fields and "version" in fields:
        source = source_folder(info)
        folder = "" if source is None else f"./{source}"
        yield {"ecosystem": "python", "name": fields["name"], "version": fields["version"], "folder": folder}


def yarn_package(path: str, version: str) -> Iterator[Package]:
    import zipfile

    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        names = (
            re.fullmatch(r"node_modules/((?:@[^/]+/)?[^/]+)/package\.json", name)
            for name in archive.namelist()
        )
        for found in filter(None, names):
            yield {"ecosystem": "node", "name": found[1], "version": version}


def conda_packages(prefix: str) -> Iterator[Package]:
    for name, record in records_in(prefix).items():
        yield {
            "ecosystem": "conda",
            "name": name,
            "version": record.version,
            "path": record.path,
            "is_installed": True,
        }


def packages_at(folder: str, files: list[str]) -> Iterator[Package]:
    if folder.endswith(".dist-info"):
        # A project's own code is no registry's release.
        is_installed = os.path.isfile(f"{python_journal.prefix_of(os.path.dirname(folder))}/pyvenv.cfg")
        yield from (
            {**found, "path": folder, "is_installed": is_installed}
            for found in python_package(folder)
            if not found["folder"]
        )
    elif folder.endswith("/conda-meta"):
        yield from conda_packages(os.path.dirname(folder))
    elif "package.json" in files and (
        place := re.search(r"/node_modules/((?:@[^/]+/)?[^/.@][^/]*)$", folder)
    ):
        name, version = identity(read_object(f"{folder}/package.json"), place[1])
        top = folder.partition("/node_modules/")[0]
        is_installed = any(os.path.exists(f"{top}/node_modules/{record}") for record in NODE_RECORDS)
        yield {
            "ecosystem": "node",
            "name": name,
            "version": version,
            "path": folder,
            "is_installed": is_installed,
        }
    for archive in filter(None, map(YARN_ARCHIVE.fullmatch, files if folder.endswith("/cache") else ())):
        path = f"{folder}/{archive[0]}"
        yield from ({**found, "path": path, "is_installed": True} for found in yarn_package(path, archive[2]))


def carried_in(root: str) -> Iterator[Package]:
    for folder, folders, files in os.walk(root):
        folders[:] = [name for name in folders if name not in (".git", "__pycache__")]
        yield from packages_at(folder, files)


def outside() -> list[Package]:
    """The packages of the sandbox's own Python, wherever those are, and conda's."""
    folders = dict.fromkeys([*site_folders(), *glob.glob(f"{glob.escape(OWN)}/venv/lib/*/site-packages")])
    infos = (info for folder in folders for info in glob.glob(f"{glob.escape(folder)}/*.dist-info"))
    of_conda = (package for prefix in glob.glob(f"{ROOT}/*") for package in conda_packages(prefix))
    return [*(package for info in infos for package in python_package(info)), *of_conda]


def suspend() -> dict[str, list[Package]]:
    """List all, and put the project aside, so that what is installed next goes into the sandbox's own Python."""
    # Environments and scripts name their own paths, so in another home folder they would not work.
    if os.path.islink(PLACE_MARK) and os.readlink(PLACE_MARK) != OWN:
        for name in os.listdir(OWN):
            if f"{OWN}/{name}" not in (PROJECT, SUSPENDED):
                journal.remove(f"{OWN}/{name}")
    with contextlib.suppress(FileNotFoundError):
        os.rename(PROJECT, SUSPENDED)
    roots = [os.getcwd(), *([] if OWN.startswith(f"{os.getcwd()}/") else [OWN])]
    return {"carried": [package for root in roots for package in carried_in(root)], "outside": outside()}


def remove_python_package(info: str) -> None:
    site = os.path.dirname(info)
    prefix = python_journal.prefix_of(site)
    # A record is the package's own word.
    paths = [
        path
        for path in python_journal.files_of(info)
        if path.startswith(f"{prefix}/") and not path.startswith(f"{info}/")
    ]
    for path in paths:
        folder, name = os.path.split(path)
        bytecode = (
            glob.glob(f"{glob.escape(folder)}/__pycache__/{glob.escape(name[:-3])}.*.pyc")
            if name.endswith(".py")
            else []
        )
        for file in (path, *bytecode):
            with contextlib.suppress(FileNotFoundError, IsADirectoryError):
                os.unlink(file)
    # An empty folder would still be imported, as a namespace package.
    for folder in sorted({os.path.dirname(path) for path in paths}, reverse=True):
        with contextlib.suppress(OSError):
            os.rmdir(f"{folder}/__pycache__")
        with contextlib.suppress(OSError):
            while folder.startswith(f"{site}/"):
                os.rmdir(folder)
                folder = os.path.dirname(folder)


def remove(paths: list[str]) -> None:
    for path in paths:
        if path.endswith(".dist-info"):
            remove_python_package(path)
        elif os.path.dirname(path).endswith("/conda-meta"):
            Record(path).remove()
        journal.remove(path)
        if os.path.lexists(path):
            sys.exit(f"{path} cannot be removed")
        for command in glob.glob(f"{glob.escape(path.rpartition('/node_modules/')[0])}/node_modules/.bin/*"):
            if "/node_modules/" in path and os.path.realpath(command).startswith(f"{path}/"):
                os.unlink(command)


def main() -> None:
    request = json.load(sys.stdin)
    answer: object = None
    if request["action"] == "remove":
        remove(request["paths"])
    elif request["action"] == "resume":
        with contextlib.suppress(FileNotFoundError):
            os.rename(SUSPENDED, PROJECT)
    else:
        answer = outside() if request["action"] == "list_outside" else suspend()
    json.dump(answer, sys.stdout)
