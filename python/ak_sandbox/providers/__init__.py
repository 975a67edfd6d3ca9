"""The providers. Each also works by dotted path, with its block's keys under `params`."""

from ak_sandbox.providers.base import NativeProvider
from ak_sandbox.providers.bubblewrap import BubblewrapSandbox, BubblewrapSandboxProvider
from ak_sandbox.providers.cloud import (
    DaytonaSandbox,
    DaytonaSandboxProvider,
    E2BSandbox,
    E2BSandboxProvider,
    EC2SSMEnvironment,
    EC2SSMSandboxProvider,
)
from ak_sandbox.providers.docker import DockerSandbox, DockerSandboxProvider
from ak_sandbox.providers.kubernetes import KubernetesSandbox, KubernetesSandboxProvider
from ak_sandbox.providers.local import LocalSubprocessSandbox, LocalSubprocessSandboxProvider

BY_TYPE: dict[str, type[NativeProvider]] = {
    provider.type_name: provider
    for provider in (
        LocalSubprocessSandboxProvider,
        BubblewrapSandboxProvider,
        DockerSandboxProvider,
        KubernetesSandboxProvider,
        E2BSandboxProvider,
        DaytonaSandboxProvider,
        EC2SSMSandboxProvider,
    )
}

__all__ = [
    "BubblewrapSandbox",
    "BubblewrapSandboxProvider",
    "DaytonaSandbox",
    "DaytonaSandboxProvider",
    "DockerSandbox",
    "DockerSandboxProvider",
    "E2BSandbox",
    "E2BSandboxProvider",
    "EC2SSMEnvironment",
    "EC2SSMSandboxProvider",
    "KubernetesSandbox",
    "KubernetesSandboxProvider",
    "LocalSubprocessSandbox",
    "LocalSubprocessSandboxProvider",
]
