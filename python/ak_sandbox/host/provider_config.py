"""Each provider's whole config block: the host's keys and ours."""

from agentkernel.core import config as host

from ak_sandbox.config import DockerKeys, InstallerKeys, KubernetesKeys, LocalKeys, ProviderKeys

DEFAULT_IDLE_TIMEOUT: int = host._SandboxProfileConfig.model_fields["idle_timeout"].default


class LocalBlock(LocalKeys, host._SandboxLocalSubprocessConfig):
    """The `local_subprocess` block."""


class DockerBlock(DockerKeys, host._SandboxDockerConfig):
    """The `docker` block."""


class KubernetesBlock(KubernetesKeys, host._SandboxKubernetesConfig):
    """The `kubernetes` block."""


class E2BBlock(InstallerKeys, host._SandboxE2BConfig):
    """The `e2b` block."""


class DaytonaBlock(InstallerKeys, host._SandboxDaytonaConfig):
    """The `daytona` block."""


class SsmBlock(ProviderKeys, host._SandboxEC2SSMConfig):
    """The `ec2_ssm` block."""
