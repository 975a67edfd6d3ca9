"""The fleet's memory of which sandbox a session has: the records that the host's idle sweep reads."""

import logging

from agentkernel.pipeline.response_store.base import ResponseStore
from agentkernel.sandbox import SandboxSession
from agentkernel.sandbox.errors import ExecutionBrokerError

from ak_sandbox.deployment import profiles
from ak_sandbox.model import idle_from

_log = logging.getLogger("ak.sandbox.broker.worker")

_PREFIX = "session:"
_LONGEST_CALL = 7 * 24 * 3600


class Inventory:
    """The engine's bindings, in the response store. Each message has a thread to itself, so calls may block."""

    def __init__(self, store: ResponseStore) -> None:
        self._store = store

    def find(self, key: str, claimed: str | None) -> str | None:
        """The sandbox that any worker last recorded for the session."""
        try:
            return (self._store.get_message(_PREFIX + key) or {}).get("sandbox_id") or claimed
        except Exception as error:
            if claimed is None:
                raise ExecutionBrokerError(
                    "the response store did not say which sandbox this session has; try again"
                ) from error
            return claimed

    def record(self, key: str, session: SandboxSession, busy_for: float) -> None:
        """Write the record now, so that it survives this worker and the next call finds it."""
        try:
            self._write(key, session, session.last_used_at + min(busy_for, _LONGEST_CALL))
        except Exception as error:
            _log.warning("Could not record sandbox %s; its completion will: %s", session.sandbox_id, error)

    def sandbox_ids(self) -> list[str]:
        """Every sandbox that the host's sweep removes, if the store can be searched."""
        records = self._store.scan_records(_PREFIX) if self._store.supports_key_scan() else ()
        bodies = (record.get("body") or {} for record in records)
        return [body["sandbox_id"] for body in bodies if body.get("sandbox_id") and not body.get("retain")]

    def catch_up(self, key: str, session: SandboxSession) -> None:
        """Apply a completion, which a stock worker may have sent and a later call may have overtaken."""
        known = self._store.get_message(_PREFIX + key) or {}
        is_closed = session.status == "closed" and not session.sandbox_id
        if (session.sandbox_id or is_closed) and session.last_used_at > known.get("last_used_at", 0):
            self._write(key, session, session.last_used_at)

    def _write(self, key: str, session: SandboxSession, used_until: float) -> None:
        profile = profiles.sandbox_config().profiles.get(session.profile)
        if profile is None or profile.environment == "attached":
            return
        if not session.sandbox_id:
            self._store.delete_message(_PREFIX + key)
            return
        body = session.model_dump(include={"provider_type", "sandbox_id", "profile"})
        body |= {
            "idle_timeout": max(profile.idle_timeout, 0),
            "last_used_at": max(used_until, idle_from(session)),
        }
        if (retain := profiles.retain_seconds(profile)) and profile.idle_timeout > 0:
            # The host's sweep saves nothing, so it comes only after our own, and once the saved work has expired.
            body |= {"idle_timeout": 2 * (profile.idle_timeout + retain), "retain": retain}
        self._store.add_message(
            {"request_id": _PREFIX + key, "session_id": key, "status_code": 200, "body": body}
        )
