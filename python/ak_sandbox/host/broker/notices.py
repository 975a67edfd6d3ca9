"""Keeps the notice of a loss until a reply to the model has carried it.

The call that meets a loss may be the application's own upload, or may fail, and neither has a result for the model.
"""

from typing import TypedDict, cast

from agentkernel.sandbox import ExecutionManager, SandboxResult, SandboxSession, SandboxTask

from ak_sandbox.host.broker.results import add_notice
from ak_sandbox.host.types import Session

# Its key in a conversation's registry of sandbox sessions. The number is the version of its format.
_KEY = "ak_sandbox_notices_1"
_MAX_KEPT = 8


class _Notice(TypedDict):
    sandbox_session_id: str
    text: str
    # Whether a result has had it. The application may not have passed that on to the model.
    is_returned: bool


def _shared(manager: ExecutionManager) -> list[_Notice]:
    """Those of `per_runtime` sessions, which belong to no conversation."""
    notices: list[_Notice] = vars(manager).setdefault(_KEY, [])
    return notices


def _waiting(manager: ExecutionManager) -> list[_Notice]:
    return [*_shared(manager), *manager._nv_registry().get(_KEY, ())]


def keep(manager: ExecutionManager, session: SandboxSession, texts: list[str]) -> None:
    """Remember `texts`, which are about `session`."""
    registry = manager._nv_registry()
    is_shared = manager._profile_scope(session.profile) == "per_runtime"
    notices = _shared(manager) if is_shared else registry.setdefault(_KEY, [])
    notices[:] = [notice for notice in notices if notice["text"] not in texts]
    notices += [
        _Notice(sandbox_session_id=session.sandbox_session_id, text=text, is_returned=False) for text in texts
    ]
    del notices[:-_MAX_KEPT]
    manager._save_nv_registry(registry)


def keep_changes(manager: ExecutionManager, session: SandboxSession) -> None:
    """Remember what a worker has reported on `session`."""
    if changes := cast(Session, session).changes:
        cast(Session, session).changes = None
        keep(manager, session, changes)


def add_to_outcome(manager: ExecutionManager, outcome: SandboxResult | SandboxTask) -> None:
    """Add those of the outcome's sandbox session that no result has had yet."""
    for notice in _waiting(manager):
        if notice["sandbox_session_id"] == outcome.sandbox_session_id and not notice["is_returned"]:
            notice["is_returned"] = True
            if notice["text"] not in (outcome.notice or ""):
                add_notice(outcome, notice["text"])


def note_error(manager: ExecutionManager, error: BaseException) -> None:
    """Note those that the text of `error` has."""
    for notice in _waiting(manager):
        notice["is_returned"] |= notice["text"] in str(error)


def add_to_reply(reply: dict[str, object]) -> dict[str, object]:
    """`reply`, with every notice that waits. They are then forgotten."""
    manager = ExecutionManager._instance
    if manager is None or not (waiting := _waiting(manager)):
        return reply
    _shared(manager).clear()
    manager._nv_registry().pop(_KEY, None)
    parts = [reply, *[part for part in [reply.get("result")] if isinstance(part, dict)]]
    said = " ".join(str(part.get(key, "")) for part in parts for key in ("notice", "error"))
    untold = [notice["text"] for notice in waiting if notice["text"] not in said]
    own = [str(reply["notice"])] if reply.get("notice") else []
    return reply | {"notice": "; ".join([*untold, *own])} if untold else reply


def forget(manager: ExecutionManager, sandbox_session_id: str) -> None:
    """Drop those of a sandbox session that is destroyed."""
    for notices in (_shared(manager), manager._nv_registry().get(_KEY, [])):
        notices[:] = [notice for notice in notices if notice["sandbox_session_id"] != sandbox_session_id]
