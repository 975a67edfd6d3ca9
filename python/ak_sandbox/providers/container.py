"""What the Docker and Kubernetes providers share."""

import json
from typing import Any

from agentkernel.sandbox import SandboxCapabilities, SandboxPolicy

from ak_sandbox._calls import call
from ak_sandbox.model import derive
from ak_sandbox.providers.base import NativeProvider


class ContainerProvider(NativeProvider):
    """A provider whose languages and shell depend on the image."""

    @classmethod
    def capabilities_for(cls, block: Any) -> SandboxCapabilities:
        """What an instance with this config block declares."""
        return derive(
            super().capabilities_for(block), languages=list(block.language_runtimes), shell=block.shell
        )

    async def find_sandboxes(self, policy: SandboxPolicy) -> list[dict[str, Any]]:
        """The `id`, `name`, `state` and `idle_seconds` of each sandbox that has this provider's labels."""
        found: list[dict[str, Any]] = json.loads(await call(self._native.find, policy.model_dump_json()))
        return found
