"""Where a sandbox's Python packages are."""

from __future__ import annotations

import glob
import json
import os
import re
import shutil
import site

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

OVERLAY = os.path.expanduser("~/.ak-sandbox/venv")
MAX_METADATA_CHARS = 8 << 20
# Beyond this a file is data that only looks like a module, and Python can compile it if it is ever imported.
MAX_SOURCE_BYTES = 8 << 20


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


def read_headers(path: str) -> list[tuple[str, str]]:
    headers: list[tuple[str, list[str]]] = []
    for line in read_lines(path):
        if line == "\n":
            break
        if line[0] in " \t" and headers:
            headers[-1][1].append(line)
        else:
            name, _, value = line.partition(":")
            headers.append((name.lower(), [value]))
    return [(name, "".join(lines).replace("\n", "").strip()) for name, lines in headers]


def source_folder(info: str) -> str | None:
    """The folder that a package was installed from, from the workspace."""
    try:
        origin = json.loads("".join(read_lines(os.path.join(info, "direct_url.json"))))
        if "dir_info" in origin:
            from urllib.parse import unquote, urlsplit

            folder = os.path.relpath(unquote(urlsplit(origin["url"]).path))
            return "" if folder == "." else folder
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    return None


def is_writable(folder: str) -> bool:
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    return os.access(folder, os.W_OK)


def package_folders(installer: list[str], sites: list[str]) -> list[str]:
    on_path = filter(None, os.environ.get("PYTHONPATH", "").split(":"))
    return list(dict.fromkeys(map(os.path.realpath, [*installer_folders(installer), *on_path, *sites])))


def project_of(path: str) -> str:
    """The normalised name of the package whose wheel, `.dist-info` or `.egg-info` is at `path`."""
    stem = os.path.splitext(os.path.basename(path))[0]
    return re.sub(r"[_.]+", "-", stem.partition("-")[0]).lower()


def is_worth_compiling(name: str, size: int) -> bool:
    # Tests are most of some wheels' modules, and are seldom imported.
    return name.endswith(".py") and size <= MAX_SOURCE_BYTES and "tests" not in name.split("/")
