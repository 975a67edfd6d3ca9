"""What the Docker, Kubernetes and bubblewrap providers share."""

from typing import Any, cast

from agentkernel.sandbox import SandboxPolicy
from pydantic import BaseModel

from ak_sandbox._calls import call
from ak_sandbox.config import RunnerKeys
from ak_sandbox.providers.base import NativeProvider


class ContainerProvider(NativeProvider):
    """A provider whose languages and shell depend on the image."""

    _lists_sandboxes = True

    @classmethod
    def _configured_capabilities(cls, block: BaseModel) -> dict[str, object]:
        keys = cast(RunnerKeys, block)
        return super()._configured_capabilities(block) | {
            "languages": list(keys.language_runtimes),
            "shell": getattr(keys, "shell", True),
        }

    async def find_sandboxes(self, policy: SandboxPolicy) -> list[dict[str, Any]]:
        """The `id`, `name`, `state` and `idle_seconds` of each sandbox that has this provider's labels."""
        return await call(self._native.list, policy)
