"""The methods that the host's `ExecutionManager` gains."""

import asyncio
import os
from collections.abc import Sequence
from pathlib import Path

from agentkernel.sandbox import SandboxResult, SandboxTask
from agentkernel.sandbox.errors import SandboxError

from ak_sandbox.deployment import profiles
from ak_sandbox.dispatch import AS_GIVEN, EDIT, IS_FOLDER
from ak_sandbox.errors import SandboxConfigError
from ak_sandbox.files import folders, sharing
from ak_sandbox.host.types import INSTALL_PROJECT, Manager


async def install_packages(
    self: Manager,
    packages: list[str],
    *,
    ecosystem: str = "python",
    path: str | None = None,
    profile: str | None = None,
    sandbox_session_id: str | None = None,
    wait: float | None = None,
) -> SandboxResult | SandboxTask:
    """Install `packages` into a sandbox session. As with `execute`, a slow call becomes a task."""
    # Copied, so that what was checked is what is installed.
    payload = {"packages": packages[:] if isinstance(packages, list) else packages, "ecosystem": ecosystem}
    payload |= {"path": path} if path else {}
    return await self._submit_op(
        "install_packages", payload, profile=profile, sandbox_session_id=sandbox_session_id, wait=wait
    )


async def install_project(
    self: Manager,
    path: str = ".",
    *,
    ecosystem: str | None = None,
    groups: list[str] | None = None,
    profile: str | None = None,
    sandbox_session_id: str | None = None,
    wait: float | None = None,
) -> SandboxResult | SandboxTask:
    """Install what the project at `path` in the workspace needs, with its extras or dependency `groups`."""
    payload: dict[str, object] = {"path": path, "ecosystem": ecosystem or None, "groups": groups}
    return await self._submit_op(
        INSTALL_PROJECT, payload, profile=profile, sandbox_session_id=sandbox_session_id, wait=wait
    )


async def edit_file(
    self: Manager,
    path: str,
    old: str,
    new: str,
    *,
    replace_all: bool = False,
    profile: str | None = None,
    sandbox_session_id: str | None = None,
) -> SandboxResult | SandboxTask:
    """Replace the text `old` in the file at `path`. A result's `provider_data` has `replacements` and their `lines`."""
    payload = {"path": path, EDIT: {"old": old, "new": new, "replace_all": bool(replace_all)}, AS_GIVEN: True}
    return await self._submit_op(
        "upload_file", payload, profile=profile, sandbox_session_id=sandbox_session_id
    )


def _patterns(exclude: Sequence[str]) -> list[str]:
    return [exclude] if isinstance(exclude, str) else list(exclude)


async def upload_folder(
    self: Manager,
    path: str,
    source: str | os.PathLike[str],
    *,
    exclude: Sequence[str] = (),
    profile: str | None = None,
    sandbox_session_id: str | None = None,
) -> None:
    """Add all that the application's folder `source` has to the folder at `path` in the workspace."""
    config = profiles.named(self._config, self._resolve_profile_name(profile, sandbox_session_id))
    content = await asyncio.to_thread(
        folders.pack, Path(source), profiles.max_file_bytes(config), _patterns(exclude)
    )
    payload = {"path": path, "content": content, IS_FOLDER: True}
    await self._submit_op("upload_file", payload, profile=profile, sandbox_session_id=sandbox_session_id)


async def _download(
    manager: Manager, payload: dict[str, object], profile: str | None, session_id: str | None
) -> bytes:
    result = await manager._submit_op(
        "download_file", payload, profile=profile, sandbox_session_id=session_id
    )
    if not isinstance(result, SandboxResult) or not result.output_files:
        raise SandboxError("the sandbox did not send the file in time; try again")
    return result.output_files[0].content


async def download_folder(
    self: Manager,
    path: str,
    destination: str | os.PathLike[str],
    *,
    exclude: Sequence[str] = (),
    profile: str | None = None,
    sandbox_session_id: str | None = None,
) -> None:
    """Copy the folder at `path` in the workspace to `destination`, which must be new or empty."""
    folders.require_empty(Path(destination))
    packed = await _download(
        self, {"path": path, IS_FOLDER: True, "exclude": _patterns(exclude)}, profile, sandbox_session_id
    )
    await asyncio.to_thread(folders.unpack, packed, Path(destination))


async def share_file(
    self: Manager, path: str, *, profile: str | None = None, sandbox_session_id: str | None = None
) -> sharing.SharedFile:
    """Keep a copy of the file at `path` in the workspace, which the host's REST API then serves."""
    if not self._config.attachments:
        raise SandboxConfigError("files can be shared only with sandbox.attachments: true")
    content = await _download(self, {"path": path, AS_GIVEN: True}, profile, sandbox_session_id)
    return await asyncio.to_thread(sharing.share, path, content)


def shared_files(self: Manager, session_id: str | None = None) -> list[sharing.SharedFile]:
    """The files that were shared in the conversation `session_id`, or in the current one, the oldest first."""
    return sharing.shared_files(session_id)


_METHODS = (
    install_packages,
    install_project,
    edit_file,
    upload_folder,
    download_folder,
    share_file,
    shared_files,
)
ADDED = {method.__name__: method for method in _METHODS}
