"""Each provider's whole config block, with the host's keys and ours, and the file that has them."""

import os
from pathlib import Path

from agentkernel.core import config as host

from ak_sandbox.config import (
    BubblewrapKeys,
    BubblewrapPaths,
    DockerKeys,
    InstallerKeys,
    KubernetesKeys,
    LocalKeys,
    ProviderKeys,
)

DEFAULT_IDLE_TIMEOUT: int = host._SandboxProfileConfig.model_fields["idle_timeout"].default


def config_path() -> Path:
    """The file that the host reads its config from."""
    return Path(os.environ.get(host.AKConfig.yaml_file_env_var, host.AKConfig.yaml_file_default))


class LocalBlock(LocalKeys, host._SandboxLocalSubprocessConfig):
    """The `local_subprocess` block."""


class BubblewrapBlock(BubblewrapKeys, BubblewrapPaths):
    """The `bubblewrap` block, which the host does not have."""


class DockerBlock(DockerKeys, host._SandboxDockerConfig):
    """The `docker` block."""


class KubernetesBlock(KubernetesKeys, host._SandboxKubernetesConfig):  # type: ignore[misc]
    """The `kubernetes` block."""


class E2BBlock(InstallerKeys, host._SandboxE2BConfig):
    """The `e2b` block."""


class DaytonaBlock(InstallerKeys, host._SandboxDaytonaConfig):
    """The `daytona` block."""


class SsmBlock(ProviderKeys, host._SandboxEC2SSMConfig):
    """The `ec2_ssm` block."""
