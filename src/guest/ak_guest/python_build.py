"""Builds a wheel from a source archive, one phase of recipe.rs at a time.

It runs with -I -S, in the empty workspace of a sandbox that is then thrown away.
"""

from __future__ import annotations

import glob
import json
import os
import shutil
import subprocess
import sys
import tarfile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

MAX_MANIFEST_CHARS = 256 << 10
# With -S, the backend sees the standard library and its own tools, and none of the image's packages.
HOOK = """
import sys
sys.path[:] = filter(None, sys.path)
import functools, importlib, json, os, site
backend, tools, name, arguments, answer = json.loads(sys.argv.pop())
site.setquit()
for folder in tools:
    site.addsitedir(folder)
sys.path[:0] = map(os.path.abspath, backend["path"])
module, _, inner = backend["name"].partition(":")
hooks = functools.reduce(getattr, filter(None, inner.split(".")), importlib.import_module(module))
result = getattr(hooks, name)(*arguments) if arguments or hasattr(hooks, name) else []
with open(answer, "w") as file:
    json.dump(result, file)
"""


def source() -> str:
    """The one folder in the archive, or else the archive's root."""
    folders = [path for path in glob.glob("source/*") if os.path.isdir(path)]
    is_flat = any(os.path.exists(f"source/{name}") for name in ("setup.py", "pyproject.toml"))
    return folders[0] if len(folders) == 1 and not is_flat else "source"


def extract(archive: str) -> None:
    """Unpack with the modes that pip gives: 755 and 644, and a file's x bit. Some archives have folders that cannot be entered."""
    if archive.endswith(".zip"):
        shutil.unpack_archive(archive, "source")
        return

    def with_plain_mode(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.mode = 0o755 if member.isdir() or member.mode & 0o111 else 0o644
        return member

    with tarfile.open(archive) as tar:
        tar.extractall("source", map(with_plain_mode, tar))


def unpack(request: dict[str, Any]) -> dict[str, object]:
    with open(request["filename"], "wb") as archive:
        for part in sorted(os.listdir("in"), key=int):
            with open(f"in/{part}", "rb") as file:
                shutil.copyfileobj(file, archive)
            os.remove(file.name)
    extract(archive.name)
    os.remove(archive.name)
    try:
        with open(f"{source()}/pyproject.toml", encoding="utf-8-sig") as manifest:
            return {"manifest": manifest.read(MAX_MANIFEST_CHARS)}
    except FileNotFoundError:
        return {}


def call(request: dict[str, Any], name: str, *arguments: str) -> Any:
    tools, answer = sorted(map(os.path.abspath, glob.glob("tools-*"))), os.path.abspath("answer")
    path = ":".join([*(f"{folder}/bin" for folder in tools), os.environ.get("PATH", os.defpath)])
    code = subprocess.call(
        [
            request["python"],
            "-S",
            "-c",
            HOOK,
            json.dumps([request["backend"], tools, name, arguments, answer]),
        ],
        cwd=source(),
        env={**os.environ, "PYTHONPATH": ":".join(tools), "PYTHONUNBUFFERED": "1", "PATH": path},
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
    )
    if code:
        sys.exit(code if code > 0 else 128 - code)
    with open(answer) as file:
        return json.load(file)


def ask(request: dict[str, Any]) -> dict[str, object]:
    return {"requires": call(request, "get_requires_for_build_wheel")}


def build(request: dict[str, Any]) -> dict[str, object]:
    os.mkdir("built")
    filename = call(request, "build_wheel", os.path.abspath("built"))
    os.mkdir("out")
    parts = 0
    with open(os.path.join("built", filename), "rb") as wheel:
        while part := wheel.read(request["part_bytes"]):
            with open(f"out/{parts}", "wb") as file:
                file.write(part)
            parts += 1
    return {"filename": os.path.basename(filename), "parts": parts}


def main() -> None:
    order = json.load(sys.stdin)
    python = f"{order['runtime']}/bin/python3" if order["runtime"] else sys.executable
    request = {**order["request"], "python": python}
    sys.stdout.write(json.dumps({"unpack": unpack, "ask": ask, "build": build}[request["phase"]](request)))
