"""The `kubernetes` provider."""

from typing import Any, Self

from agentkernel.sandbox import IsolationTier, SandboxCapabilities
from pydantic import BaseModel

from ak_sandbox.host.blocks import DEFAULT_IDLE_TIMEOUT, KubernetesBlock
from ak_sandbox.model import derive
from ak_sandbox.providers.base import NativeSandbox
from ak_sandbox.providers.container import ContainerProvider


class KubernetesSandbox(NativeSandbox):
    """A pod. The sandbox's id is `<namespace>/<pod>`."""


class KubernetesSandboxProvider(ContainerProvider):
    """A pod for each sandbox. In user mode, every call is made as the user."""

    type_name = "kubernetes"
    config_model = KubernetesBlock
    sandbox_class = KubernetesSandbox
    capabilities = SandboxCapabilities(
        isolation=IsolationTier.CONTAINER,
        shell=True,
        files=True,
        package_install=True,
        attach=True,
        attaches_external=True,
        principal_user=True,
        policy_filesystem=True,
        policy_resources=True,
    )

    def __init__(
        self,
        config: BaseModel,
        idle_timeout: int = DEFAULT_IDLE_TIMEOUT,
        *,
        labels: dict[str, str] | None = None,
    ) -> None:
        super().__init__(config, idle_timeout=int(idle_timeout), identity_labels=labels or {})

    @classmethod
    def for_profile(cls, block: BaseModel, labels: dict[str, str], idle_timeout: int) -> Self:
        """Build the provider of a profile, whose sandboxes are found by `labels`."""
        return cls(block, idle_timeout, labels=labels)

    @classmethod
    def capabilities_for(cls, block: Any) -> SandboxCapabilities:
        """Only the operator can know whether the cluster enforces NetworkPolicies."""
        return derive(super().capabilities_for(block), policy_network=block.network_policy)
