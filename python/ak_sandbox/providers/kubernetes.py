"""The `kubernetes` provider."""

from typing import cast

from agentkernel.sandbox import IsolationTier, SandboxCapabilities
from pydantic import BaseModel

from ak_sandbox.host.provider_config import DEFAULT_IDLE_TIMEOUT, KubernetesBlock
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
    def _configured_capabilities(cls, block: BaseModel) -> dict[str, object]:
        """Only the operator can know whether the cluster enforces NetworkPolicies."""
        return super()._configured_capabilities(block) | {
            "policy_network": bool(cast(KubernetesBlock, block).network_policy)
        }
