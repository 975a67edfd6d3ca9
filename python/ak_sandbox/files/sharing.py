"""The files that agents have shared with people. They are in `state_dir`, and outlast their sandboxes."""

import mimetypes
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from agentkernel.core.base import Session
from agentkernel.core.config import AKConfig

from ak_sandbox import _native
from ak_sandbox.deployment import profiles

ROUTE = "/sandbox/files"
_LEAST_SECONDS = 7 * 24 * 3600


@dataclass(frozen=True)
class SharedFile:
    """A file that an agent has shared. `url` is its path at the host's REST API."""

    name: str
    type: str
    size: int
    url: str
    expires_at: datetime
    path: Path

    def read(self) -> bytes:
        """Its content."""
        return self.path.read_bytes()


def _files() -> _native.SharedFiles:
    return _native.SharedFiles(profiles.sandbox_config().state_dir)


def _described(found: dict[str, Any]) -> SharedFile:
    name = found["name"]
    media_type, encoding = mimetypes.guess_type(name)
    return SharedFile(
        name=name,
        type=(None if encoding else media_type) or "application/octet-stream",
        size=found["size"],
        url=f"{AKConfig.get().api.custom_router_prefix}{ROUTE}/{found['token']}/{quote(name)}",
        expires_at=datetime.fromisoformat(found["expires_at"]),
        path=Path(found["path"]),
    )


def _conversation() -> str:
    session = Session.current()
    return session.id if session else ""


def share(name: str, content: bytes) -> SharedFile:
    """Keep a file of the current conversation's for a week, or for the longest `retain` if that is longer."""
    retained = (
        profiles.retain_seconds(profile) or 0 for profile in profiles.sandbox_config().profiles.values()
    )
    return _described(_files().add(_conversation(), name, content, max([_LEAST_SECONDS, *retained])))


def find(token: str) -> SharedFile | None:
    """The file whose link has `token`, unless it has expired."""
    found = _files().find(token)
    return _described(found) if found else None


def shared_files(session_id: str | None = None) -> list[SharedFile]:
    """The files that were shared in the conversation `session_id`, or in the current one, the oldest first."""
    return list(
        map(_described, _files().of_conversation(_conversation() if session_id is None else session_id))
    )
