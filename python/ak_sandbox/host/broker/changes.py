"""Keeps the notice of a loss until a reply to the model has carried it.

The call that meets a loss may be the application's own upload, or may fail, and neither has a result for the model.
An outcome lists those that it carries as its `changes`, so that a reply has none twice.
"""

from typing import TypedDict, cast

from agentkernel.sandbox import ExecutionManager, SandboxResult, SandboxSession, SandboxTask

from ak_sandbox.dispatch import add_notices
from ak_sandbox.errors import SandboxTimeoutError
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
    return cast(list[_Notice], vars(manager).setdefault(_KEY, []))


def _waiting(manager: ExecutionManager) -> list[_Notice]:
    return [*_shared(manager), *manager._nv_registry().get(_KEY, ())]


def take(session: SandboxSession) -> list[str]:
    """What a worker has reported on `session`, which then no longer has it."""
    texts, cast(Session, session).changes = cast(Session, session).changes, None
    return texts or []


def keep(
    manager: ExecutionManager, session: SandboxSession, texts: list[str], *, is_returned: bool = False
) -> None:
    """Remember `texts`, which are about `session`."""
    if not texts:
        return
    registry = manager._nv_registry()
    is_shared = manager._profile_scope(session.profile) == "per_runtime"
    notices = _shared(manager) if is_shared else registry.setdefault(_KEY, [])
    notices[:] = [notice for notice in notices if notice["text"] not in texts]
    notices += [
        _Notice(sandbox_session_id=session.sandbox_session_id, text=text, is_returned=is_returned)
        for text in texts
    ]
    del notices[:-_MAX_KEPT]
    manager._save_nv_registry(registry)


def arrive_with(
    manager: ExecutionManager,
    session: SandboxSession,
    outcome: SandboxResult | SandboxTask | Exception,
    *,
    is_returned: bool,
) -> None:
    """Keep what a worker has reported with `outcome`. One that `is_returned` gets those that no result has had yet."""
    # A call that has become a task still has the session, and its result will have them.
    reported = [] if isinstance(outcome, SandboxTask) else take(session)
    carried = reported if isinstance(outcome, SandboxResult | SandboxTimeoutError | FileNotFoundError) else []
    keep(manager, session, reported, is_returned=is_returned and bool(carried))
    for notice in _waiting(manager) if is_returned and not isinstance(outcome, Exception) else ():
        if notice["sandbox_session_id"] == session.sandbox_session_id and not notice["is_returned"]:
            notice["is_returned"] = True
            add_notices(cast(SandboxResult, outcome), notice["text"])
            carried = [*carried, notice["text"]]
    if carried:
        vars(outcome)["changes"] = carried


def untold(carried: list[str] | None) -> list[str]:
    """Those that wait, for a reply that has `carried`. All are then forgotten."""
    manager = ExecutionManager._instance
    if manager is None or not (waiting := _waiting(manager)):
        return []
    _shared(manager).clear()
    manager._nv_registry().pop(_KEY, None)
    return [notice["text"] for notice in waiting if notice["text"] not in (carried or ())]


def forget(manager: ExecutionManager, sandbox_session_id: str) -> None:
    """Drop those of a sandbox session that is destroyed."""
    for notices in (_shared(manager), manager._nv_registry().get(_KEY, [])):
        notices[:] = [notice for notice in notices if notice["sandbox_session_id"] != sandbox_session_id]
