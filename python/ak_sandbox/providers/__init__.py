"""The providers. Each also works by dotted path, with its block's keys under `params`."""

from ak_sandbox.providers.base import NativeProvider
from ak_sandbox.providers.docker import DockerSandbox, DockerSandboxProvider
from ak_sandbox.providers.kubernetes import KubernetesSandbox, KubernetesSandboxProvider
from ak_sandbox.providers.local import LocalSubprocessSandbox, LocalSubprocessSandboxProvider

BY_TYPE: dict[str, type[NativeProvider]] = {
    provider.type_name: provider for provider in (LocalSubprocessSandboxProvider, DockerSandboxProvider, KubernetesSandboxProvider)
}

__all__ = [
    "DockerSandbox",
    "DockerSandboxProvider",
    "KubernetesSandbox",
    "KubernetesSandboxProvider",
    "LocalSubprocessSandbox",
    "LocalSubprocessSandboxProvider",
]
