"""Holds a profile's `access` and `max_sandboxes` on the agent's side. A worker holds them again."""

from collections.abc import Awaitable, Callable

from agentkernel.core import runtime
from agentkernel.core.base import Session
from agentkernel.sandbox import SandboxSession

from ak_sandbox.deployment import audit, profiles
from ak_sandbox.errors import SandboxPermissionDeniedError
from ak_sandbox.host.types import Manager
from ak_sandbox.permission import ACTING_USER, Requester
from ak_sandbox.providers.base import to_json

# The host's first 0.9 releases have no acting user.
_ACTING_USER_KEY = getattr(runtime, "ACTING_USER_CACHE_KEY", "")
_CACHE_KEY = Session.Keys.VOLATILE_CACHE.value
# What the log calls the making of a sandbox session, which no worker hears of.
NEW_SESSION = "new_session"


def acting_user() -> str | None:
    """The user that the application's request named. The host's way to its cache formats all of that for a debug record."""
    conversation = Session.current()
    cache = vars(conversation).get("_data", {}).get(_CACHE_KEY) if conversation else None
    user = None if cache is None else cache.get(_ACTING_USER_KEY)
    return None if user is None else str(user)


def requester(manager: Manager, profile: str, sandbox_session_id: str | None) -> Requester:
    """Who is calling now."""
    agent, conversation = manager._current_agent_name(), manager._current_session_id()
    return Requester(profile, agent, conversation, sandbox_session_id, acting_user())


def for_worker(user: str | None) -> dict[str, object]:
    """What a payload gains, so that a worker's log has the acting user too."""
    return {ACTING_USER: user} if user else {}


async def admit(manager: Manager, operation: str, who: Requester) -> None:
    """Raise unless the profile's `access` admits the host's principal."""
    profile = manager._config.profiles.get(who.profile)
    if profile is not None and profile.access is not None:
        principal = await manager._resolve_principal()
        profiles.cached(manager, who.profile, profile).admit(operation, who, to_json(principal))


def require_room(manager: Manager, operation: str, who: Requester) -> None:
    """Raise unless the conversation may have another sandbox session of the profile."""
    profile = manager._config.profiles.get(who.profile)
    if profile is not None and profile.scope == "per_session":
        held = sum(one["profile"] == who.profile for one in manager._nv_registry()["sessions"].values())
        profiles.cached(manager, who.profile, profile).require_room(operation, who, held)


async def admit_or_record(manager: Manager, operation: str, who: Requester) -> None:
    """The same, for an operation whose denial nothing else would record."""
    try:
        await admit(manager, operation, who)
    except SandboxPermissionDeniedError as denial:
        audit.record(operation, {}, who, denial, (await manager._resolve_principal()).subject)
        raise


def new_session(
    original: Callable[..., SandboxSession],
    self: Manager,
    profile: str | None = None,
    name: str | None = None,
) -> SandboxSession:
    """It cannot wait for the principal, so `access` is held by its tool, and by every call in the session."""
    who = requester(self, profile or self._config.default_profile, None)
    with audit.refusals(NEW_SESSION, {}, who):
        require_room(self, NEW_SESSION, who)
    return original(self, profile, name)


async def destroy_session(
    original: Callable[..., Awaitable[None]], self: Manager, sandbox_session_id: str
) -> None:
    """Every conversation can name the session of a `per_runtime` profile. The application may destroy a conversation's own."""
    session = self._find_session(sandbox_session_id)
    if session is not None and self._profile_scope(session.profile) == "per_runtime":
        await admit_or_record(self, "destroy", requester(self, session.profile, sandbox_session_id))
    await original(self, sandbox_session_id)
