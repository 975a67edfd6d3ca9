"""The `kubernetes` provider."""

from pydantic import BaseModel

from ak_sandbox.host.provider_config import DEFAULT_IDLE_TIMEOUT, KubernetesBlock
from ak_sandbox.providers.base import NativeSandbox, declared
from ak_sandbox.providers.container import ContainerProvider


class KubernetesSandbox(NativeSandbox):
    """A pod. The sandbox's id is `<namespace>/<pod>`."""


class KubernetesSandboxProvider(ContainerProvider):
    """A pod for each sandbox. In user mode, every call is made as the user."""

    type_name = "kubernetes"
    config_model = KubernetesBlock
    sandbox_class = KubernetesSandbox
    capabilities = declared(type_name)

    def __init__(
        self,
        config: BaseModel,
        idle_timeout: int = DEFAULT_IDLE_TIMEOUT,
        *,
        labels: dict[str, str] | None = None,
    ) -> None:
        super().__init__(config, idle_timeout=int(idle_timeout), identity_labels=labels or {})
