"""What the Docker, Kubernetes and bubblewrap providers share."""

from typing import Any

from agentkernel.sandbox import SandboxPolicy

from ak_sandbox import _native
from ak_sandbox._calls import call
from ak_sandbox.providers.base import NativeProvider


class ContainerProvider(NativeProvider):
    """A provider whose languages and shell depend on the image."""

    _lists_sandboxes = True
    _bounded_by_block = ("package_ecosystems", "languages", "shell", "stateful")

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
