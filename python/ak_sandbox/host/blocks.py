"""Each provider's whole config block: the host's keys and ours."""

from agentkernel.core import config as host

from ak_sandbox.config import ContainerKeys, KubernetesKeys, LocalKeys

DEFAULT_IDLE_TIMEOUT: int = host._SandboxProfileConfig.model_fields["idle_timeout"].default


class LocalBlock(LocalKeys, host._SandboxLocalSubprocessConfig):
    """The `local_subprocess` block."""


class DockerBlock(ContainerKeys, host._SandboxDockerConfig):
    """The `docker` block."""


class KubernetesBlock(KubernetesKeys, host._SandboxKubernetesConfig):
    """The `kubernetes` block."""
