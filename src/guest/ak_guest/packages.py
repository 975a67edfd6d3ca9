"""Lets the interpreter import what has been installed since it started."""

from __future__ import annotations

import contextlib
import glob
import importlib
import os
import site
import sys

from ak_guest.conda_places import PYTHON_HOOK
from ak_guest.places import PROJECT

OVERLAY_SITE = os.path.expanduser("~/.ak-sandbox/venv/site")


class Packages:
    """Follows the folders that installs write to."""

    def __init__(self) -> None:
        self.user_site = site.getusersitepackages() if site.ENABLE_USER_SITE else None
        self.folders = list(filter(None, [OVERLAY_SITE, self.user_site, *site.getsitepackages()]))
        self.project_site: str | None = None
        # What the project's environment has put on the path.
        self.project_paths: list[str] = []
        self.knows_conda = False
        self.own_executable = sys.executable
        self.seen: dict[str, set[tuple[str, int]]] = {}
        self.times: dict[str, int] = {}
        self.new_entries()

    def new_entries(self) -> list[tuple[str, str]]:
        """The `.pth` files and the records that have come since the last look, each with its folder."""
        found = []
        for folder in self.folders:
            try:
                changed_at = os.stat(folder).st_mtime_ns
                if self.times.get(folder) == changed_at:
                    continue
                entries = [
                    entry for entry in os.scandir(folder) if entry.name.endswith((".pth", ".dist-info"))
                ]
                now = {(entry.name, entry.stat().st_mtime_ns) for entry in entries}
            except OSError:
                continue
            found += [(folder, name) for name, _ in sorted(now - self.seen.get(folder, set()))]
            self.seen[folder], self.times[folder] = now, changed_at
        return found

    def follow_project(self) -> None:
        """Put the last project's environment first, in the place of an earlier project's."""
        project = os.path.realpath(PROJECT)
        sites = glob.glob(
            f"{glob.escape(project)}/lib/python{sys.version_info[0]}.{sys.version_info[1]}/site-packages"
        )
        if (current := sites[0] if sites else None) == self.project_site:
            return
        sys.path[:] = [path for path in sys.path if path not in self.project_paths]
        if self.project_site:
            self.folders.remove(self.project_site)
            self.seen.pop(self.project_site, None)
            self.times.pop(self.project_site, None)
        self.project_site, self.project_paths = current, []
        self.folders[:0] = sites[:1]
        sys.executable = f"{project}/bin/python" if current else self.own_executable

    def follow_conda(self) -> None:
        """Do what a new Python does as it starts, once conda has installed anything."""
        if not self.knows_conda and os.path.isfile(hook := f"{PYTHON_HOOK}/sitecustomize.py"):
            self.knows_conda = True
            with open(hook) as file:
                exec(file.read(), {"__name__": "conda_libraries"})

    def catch_up(self) -> list[str]:
        """Make what has been installed importable. Return the packages that replaced imported ones."""
        self.follow_project()
        self.follow_conda()
        entries = self.new_entries()
        # Before any `.pth` file has run, since that may import a module of its own package.
        replaced = [
            name.partition("-")[0]
            for folder, name in entries
            if is_imported(os.path.join(folder, name, "RECORD"))
        ]
        for folder, name in entries:
            before = set(sys.path)
            if folder not in sys.path:
                later = [
                    at
                    for at, path in enumerate(sys.path)
                    if path in self.folders[self.folders.index(folder) :]
                ]
                sys.path.insert(min(later, default=len(sys.path)), folder)
            if name.endswith(".pth"):
                site.addpackage(folder, name, None)
            if folder == self.project_site:
                self.project_paths += [path for path in sys.path if path not in before]
        if entries:
            importlib.invalidate_caches()
        return replaced


def is_imported(record: str) -> bool:
    with contextlib.suppress(OSError), open(record, errors="replace") as lines:
        for path in (line.partition(",")[0] for line in lines):
            if path.endswith(".py") and path[:-3].replace("/__init__", "").replace("/", ".") in sys.modules:
                return True
    return False
