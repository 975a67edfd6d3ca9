"""Where a sandbox's Python packages are."""

from __future__ import annotations

import glob
import os
import shutil
import site

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

OVERLAY = os.path.expanduser("~/.ak-sandbox/venv")
MAX_METADATA_CHARS = 8 << 20
# Where files wait, in a folder of packages, until pip has finished.
STAGING = ".ak-sandbox-staging"
# In the record of a package whose files are still to be unpacked. skeleton.rs puts it there.
PENDING = "AK_SANDBOX_PENDING"


def site_folders() -> list[str]:
    """Where `site` would look, in its order."""
    folders = []

    def add(folder: str, known: object = None, **_: object) -> object:
        folders.append(folder)
        for path in sorted(glob.glob(os.path.join(glob.escape(folder), "*.pth"))):
            lines = (line.strip() for line in read_lines(path))
            folders.extend(
                os.path.join(folder, line) for line in lines if line and not line.startswith(("#", "import"))
            )
        return known

    site.addsitedir = add  # type: ignore[assignment]
    site.execsitecustomize = site.execusercustomize = lambda: None
    site.check_enableusersite = lambda: not os.environ.get("PYTHONNOUSERSITE")
    site.main()
    return folders


def installer_folders(installer: list[str]) -> list[str]:
    """Where an installer that is told a place, or that belongs to another environment, may write."""
    named = [token.rpartition("=")[2] for token in installer[1:]]
    named += [os.environ.get(name, "") for name in ("PIP_TARGET", "PIP_PREFIX", "UV_PYTHON", "VIRTUAL_ENV")]
    folders = []
    for place in filter(os.path.exists, [*named, shutil.which(installer[0]) or ""]):
        if os.path.isdir(place):
            folders.append(place)
        else:
            place = os.path.dirname(os.path.dirname(place))
        if os.path.isdir(place) and (place in named or os.path.exists(os.path.join(place, "pyvenv.cfg"))):
            for depth in ("", "local"):
                folders += glob.glob(os.path.join(glob.escape(place), depth, "lib/python*/*-packages"))
    return folders


def read_lines(path: str) -> Iterator[str]:
    if not os.path.isfile(path):
        return
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            left = MAX_METADATA_CHARS
            while line := file.readline(left):
                left -= len(line)
                yield line
    except OSError:
        return


def is_writable(folder: str) -> bool:
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    return os.access(folder, os.W_OK)


def package_folders(installer: list[str], sites: list[str]) -> list[str]:
    on_path = filter(None, os.environ.get("PYTHONPATH", "").split(":"))
    return list(dict.fromkeys(map(os.path.realpath, [*installer_folders(installer), *on_path, *sites])))


def pending(folders: list[str]) -> list[str]:
    """The `.dist-info` folder of each package that is still to be unpacked."""
    patterns = (os.path.join(glob.escape(folder), "*.dist-info", PENDING) for folder in folders)
    return [os.path.dirname(mark) for pattern in patterns for mark in glob.glob(pattern)]
