"""What the Docker and Kubernetes providers share."""

from typing import Any

from agentkernel.sandbox import SandboxCapabilities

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


def identity_labels(profile: str | None) -> dict[str, str]:
    """The labels by which a profile's sandboxes are found."""
    return {} if profile is None else {"agentkernel.io/profile": profile}
