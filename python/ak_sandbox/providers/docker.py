"""The `docker` provider."""

from pydantic import BaseModel

from ak_sandbox.host.provider_config import DockerBlock
from ak_sandbox.providers.base import NativeSandbox, declared
from ak_sandbox.providers.container import ContainerProvider


class DockerSandbox(NativeSandbox):
    """A container, whose id is the sandbox's."""


class DockerSandboxProvider(ContainerProvider):
    """A container for each sandbox, on the engine that the docker command would use."""

    type_name = "docker"
    config_model = DockerBlock
    sandbox_class = DockerSandbox
    capabilities = declared(type_name)

    def __init__(
        self, config: BaseModel, *, labels: dict[str, str] | None = None, idle_timeout: int = 0
    ) -> None:
        super().__init__(config, identity_labels=labels or {}, idle_timeout=int(idle_timeout))
