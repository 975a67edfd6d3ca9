"""A folder of the application's as a tar archive, and back. An archive from a sandbox is not trusted."""

import io
import os
import tarfile
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

from ak_sandbox import _native
from ak_sandbox.errors import SandboxPolicyError


def _leaves(name: str) -> SandboxPolicyError:
    return SandboxPolicyError(
        f"'{_native.printable(name)}' leaves its folder, so nothing was transferred; leave it or its folder out with exclude, or put a copy in its place"
    )


def pack(folder: Path, max_bytes: int, exclude: list[str]) -> bytes:
    """The archive of `folder`. It has links as links, so none can bring in a file from elsewhere."""
    if not folder.is_dir():
        raise FileNotFoundError(f"no folder at '{folder}'")
    root, packed = folder.resolve(), io.BytesIO()

    def check(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        # So that a file with two names is sent under each.
        archive.inodes.clear()  # type: ignore[attr-defined]
        if member.name != "." and any(
            fnmatchcase(os.path.basename(member.name), pattern) for pattern in exclude
        ):
            return None
        is_inside = Path(os.path.realpath(root / member.name)).is_relative_to(root)
        if member.issym() and (os.path.isabs(member.linkname) or not is_inside):
            raise _leaves(member.name)
        if packed.tell() + member.size > max_bytes:
            raise SandboxPolicyError(
                f"'{folder}' is over the limit of {max_bytes} bytes; split it, or raise max_file_bytes"
            )
        return member if member.isfile() or member.isdir() or member.issym() else None

    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.add(root, ".", filter=check)
    return packed.getvalue()


def require_empty(folder: Path) -> None:
    """Raise unless a download can become `folder` with nothing lost."""
    if os.path.lexists(folder) and (folder.is_symlink() or not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"'{folder}' exists and is not an empty folder; name a new one")


def unpack(packed: bytes, folder: Path) -> None:
    """Make `folder` of an archive, whole or not at all."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".ak-download-", dir=folder.parent) as parent:
        (staging := Path(parent, "folder").resolve()).mkdir()
        links: list[tarfile.TarInfo] = []
        try:
            with tarfile.open(fileobj=io.BytesIO(packed), mode="r:") as archive:
                for member in archive:
                    if member.issym():
                        links.append(member)
                    elif member.isdir() or (member.isfile() and not member.issparse()):
                        archive.extract(member, staging, filter="data")
                    else:
                        raise _leaves(member.name)
        except tarfile.FilterError as error:
            raise _leaves(error.tarinfo.name) from None
        except tarfile.TarError as error:
            raise SandboxPolicyError(f"the sandbox sent no valid archive ({error})") from None
        _add_links(links, staging)
        staging.replace(folder)


def _add_links(links: list[tarfile.TarInfo], folder: Path) -> None:
    """Every link's folder is made before any link is, so that nothing is ever written through one."""
    paths = [Path(os.path.normpath(folder / link.name)) for link in links]
    for link, path in zip(links, paths, strict=True):
        if os.path.isabs(link.linkname) or folder not in path.parents:
            raise _leaves(link.name)
        path.parent.mkdir(parents=True, exist_ok=True)
    for link, path in zip(links, paths, strict=True):
        path.symlink_to(link.linkname)
    for link, path in zip(links, paths, strict=True):
        try:
            target = path.resolve(strict=True)
        except (FileNotFoundError, NotADirectoryError):
            target = path.resolve()
        except (OSError, RuntimeError):
            raise _leaves(link.name) from None
        if not target.is_relative_to(folder):
            raise _leaves(link.name)
