"""Which sandbox a sandbox session has, as the worker knows it.

A request can carry a stale id, or none: its caller may not have seen the previous call end.
"""

import hashlib
import re
import threading
from collections import OrderedDict
from typing import Protocol

from agentkernel.sandbox import SandboxSession

from ak_sandbox.host.config import profiles

_MAX_REMEMBERED = 10_000


def session_key(session: SandboxSession, ak_session_id: str) -> str:
    """A name for `session` that no other user's has, unless they are meant to share it.

    Every conversation's default session is called `default:<profile>`.
    """
    name = session.sandbox_session_id
    profile = profiles.sandbox_config().profiles.get(session.profile)
    is_shared = profile is not None and profile.scope == "per_runtime"
    if is_shared or name != f"default:{session.profile}":
        return name
    # With the creation time, a conversation that was cleared does not get its old sandbox back.
    owner = hashlib.sha256(repr((ak_session_id, session.created_at)).encode()).hexdigest()
    return f"{name}@{owner[:20]}"


def session_name(key: str) -> str:
    """The `sandbox_session_id` that `key` was made from."""
    return re.sub(r"^(default:.*)@[0-9a-f]{20}$", r"\1", key)


class Bindings(Protocol):
    """Remembers sandboxes by `session_key`."""

    async def find(self, key: str, claimed: str | None) -> str | None:
        """The session's sandbox, given that the request claims it is `claimed`."""

    async def record(self, key: str, session: SandboxSession, replaced: str | None, busy_for: float) -> None:
        """Note the session's sandbox, or that it has none. It is not idle for `busy_for` seconds."""


class MemoryBindings:
    """For a worker in the agent's process. Only recent sessions matter, so old ones are dropped."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._entries: OrderedDict[str, tuple[str, str | None]] = OrderedDict()

    async def find(self, key: str, claimed: str | None) -> str | None:
        """Trust the request unless it is known to be behind: another process may have moved on."""
        current, replaced = self._entries.get(key, (claimed, None))
        return current if claimed in (None, replaced) else claimed

    async def record(self, key: str, session: SandboxSession, replaced: str | None, busy_for: float) -> None:
        """Note the session's sandbox, or that it has none."""
        with self._guard:
            _, replaced_before = self._entries.pop(key, (None, None))
            if session.sandbox_id:
                self._entries[key] = (session.sandbox_id, replaced or replaced_before)
            if len(self._entries) > _MAX_REMEMBERED:
                self._entries.popitem(last=False)
