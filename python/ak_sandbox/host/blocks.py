"""Each provider's whole config block: the host's keys and ours."""

from agentkernel.core import config as host

from ak_sandbox.config import ContainerKeys, LocalKeys


class LocalBlock(LocalKeys, host._SandboxLocalSubprocessConfig):
    """The `local_subprocess` block."""


class DockerBlock(ContainerKeys, host._SandboxDockerConfig):
    """The `docker` block."""
