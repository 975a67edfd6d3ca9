"""Copies a local folder into a sandbox, for `ak-sandbox run --project`."""

import io
import tarfile
from pathlib import Path

from ak_sandbox.errors import SandboxError
from ak_sandbox.host.types import Manager, Result

MAX_BYTES = 256 << 20
# History, and what was installed or compiled for this machine.
_LEFT_OUT = {".git", ".hg", ".tox", ".venv", "venv", "node_modules", "__pycache__"}
_ARCHIVE = ".ak-sandbox-project.tar"
_UNPACK = f"""
import os, tarfile
tarfile.TarFile.extraction_filter = staticmethod(lambda member, path: member)
with tarfile.open({_ARCHIVE!r}) as archive:
    archive.extractall()
os.remove({_ARCHIVE!r})
"""


def _pack(folder: Path) -> bytes:
    buffer = io.BytesIO()

    def choose(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        if Path(member.name).name in _LEFT_OUT or member.isdev():
            return None
        if buffer.tell() + member.size > MAX_BYTES:
            raise SandboxError(f"{folder} holds over {MAX_BYTES >> 20} MiB; give --project a smaller folder")
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return member

    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for child in sorted(folder.iterdir()):
            archive.add(child, child.name, filter=choose)
    return buffer.getvalue()


async def copy_in(manager: Manager, folder: Path, profile: str, *, runs_python: bool) -> None:
    """Put what `folder` holds in the workspace, with its links and permissions."""
    await manager.upload(_ARCHIVE, _pack(folder), profile=profile)
    if runs_python:
        result = await manager.execute(code=_UNPACK, profile=profile)
    else:
        result = await manager.execute(command=f"tar -xf {_ARCHIVE} && rm {_ARCHIVE}", profile=profile)
    if isinstance(result, Result) and result.exit_code != 0:
        raise SandboxError(f"could not unpack {folder} in the sandbox: {result.stderr.strip()[-300:]}")
