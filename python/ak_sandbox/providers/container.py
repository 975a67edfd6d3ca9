"""What the Docker, Kubernetes and bubblewrap providers share."""

from collections.abc import Mapping
from typing import Any, cast

from agentkernel.sandbox import SandboxPolicy
from pydantic import BaseModel

from ak_sandbox import _native
from ak_sandbox._calls import call
from ak_sandbox._checks import for_core
from ak_sandbox.config import RunnerKeys
from ak_sandbox.providers.base import NativeProvider


class ContainerProvider(NativeProvider):
    """A provider whose languages and shell depend on the image."""

    _lists_sandboxes = True

    def __init__(self, config: BaseModel, **facts: object) -> None:
        super().__init__(config, **facts)
        self._set_profile(None, {})

    def _set_profile(self, policy: SandboxPolicy | None, rules: Mapping[str, str]) -> None:
        """Set what `preinstall` is held to. With no `policy`, that is the request's."""
        paths = {**cast(RunnerKeys, self._block).package_rules, **rules}
        self._native.set_profile(policy, {name: for_core(path, name) for name, path in paths.items()})

    @classmethod
    def _configured_capabilities(cls, block: BaseModel) -> dict[str, object]:
        keys = cast(RunnerKeys, block)
        return super()._configured_capabilities(block) | {
            "languages": list(keys.language_runtimes),
            "shell": keys.shell is not False,
            "stateful": keys.stateful,
        }

    def warm(self, policy: SandboxPolicy) -> None:
        """Start to keep `warm_pool` sandboxes ready in this process, for requests under `policy`."""
        self._native.warm(
            _native.AuditContext(self._audit_log, self._requester()), policy, self._idle_timeout
        )

    async def shut_down(self) -> None:
        """Remove the pool's sandboxes, and start no more background work. The process's exit does this too."""
        await call(self._native.shut_down)

    async def find_sandboxes(
        self, policy: SandboxPolicy, profiles: list[str] | None = None
    ) -> list[dict[str, Any]]:
        """The `id`, `name`, `state` and `idle_seconds` of each sandbox that has this provider's labels.

        Given the deployment's `profiles`, it also finds the strays, each with its lease as `stray`.
        """
        return await call(self._native.list, policy, profiles)
