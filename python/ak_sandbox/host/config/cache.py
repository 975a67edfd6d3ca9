"""Keeps profiles as the core reads them, since reading one takes longer than deciding a call."""

from agentkernel.sandbox import SandboxProvider

from ak_sandbox import _native
from ak_sandbox.host.config import profiles
from ak_sandbox.host.types import ProfileConfig


class ProfileCache:
    """A provider's block is read once, as the host does. Each call brings its own policy."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[ProfileConfig, object, _native.Profile]] = {}

    def get(self, name: str, config: ProfileConfig, built: SandboxProvider | None = None) -> _native.Profile:
        """`profiles.native` of the profile called `name`."""
        # What can change in a loaded config and take effect without a new provider.
        state = (built, config.type, config.scope, config.environment, dict(profiles.rules(config)))
        entry = self._entries.get(name)
        if entry is None or entry[0] is not config or entry[1] != state:
            entry = self._entries[name] = (config, state, profiles.native(config, built))
        return entry[2]


def cache_of(owner: object) -> ProfileCache:
    """The cache of a manager or a worker, which may have been built before activation."""
    key = "_ak_sandbox_profiles"
    cache: ProfileCache = vars(owner).get(key) or vars(owner).setdefault(key, ProfileCache())
    return cache
