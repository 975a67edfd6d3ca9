"""The `e2b`, `daytona` and `ec2_ssm` providers. Each needs its vendor's SDK only once it is built."""

from typing import cast

from agentkernel.sandbox import (
    AttachedEnvironment,
    AttachedEnvironmentProvider,
)
from pydantic import BaseModel

from ak_sandbox.host.provider_config import DEFAULT_IDLE_TIMEOUT, DaytonaBlock, E2BBlock, SsmBlock
from ak_sandbox.providers.adapters.base import extra
from ak_sandbox.providers.base import NativeProvider, NativeSandbox, declared


class _HostedProvider(NativeProvider):
    """A provider whose service reclaims idle sandboxes itself."""

    def __init__(self, config: BaseModel, idle_timeout: float | None = None) -> None:
        super().__init__(config, idle_timeout=DEFAULT_IDLE_TIMEOUT if idle_timeout is None else idle_timeout)


class E2BSandbox(NativeSandbox):
    """A micro-VM at E2B."""


class E2BSandboxProvider(_HostedProvider):
    """A micro-VM at E2B for each sandbox."""

    type_name = "e2b"
    config_model = E2BBlock
    sandbox_class = E2BSandbox
    capabilities = declared(type_name)

    def _adapter(self, block: BaseModel) -> object:
        with extra("e2b"):
            from ak_sandbox.providers.adapters.e2b import E2BAdapter
        return E2BAdapter()


class DaytonaSandbox(NativeSandbox):
    """A container at Daytona."""


class DaytonaSandboxProvider(_HostedProvider):
    """A container at Daytona for each sandbox."""

    type_name = "daytona"
    config_model = DaytonaBlock
    sandbox_class = DaytonaSandbox
    capabilities = declared(type_name)

    def _adapter(self, block: BaseModel) -> object:
        with extra("daytona"):
            from ak_sandbox.providers.adapters.daytona import DaytonaAdapter
        return DaytonaAdapter(cast(DaytonaBlock, block).target)


class EC2SSMEnvironment(NativeSandbox, AttachedEnvironment):
    """An EC2 instance that exists apart from the application."""


class EC2SSMSandboxProvider(NativeProvider, AttachedEnvironmentProvider):
    """Runs commands on one existing instance, through SSM. It isolates nothing and installs nothing."""

    type_name = "ec2_ssm"
    config_model = SsmBlock
    sandbox_class = EC2SSMEnvironment
    capabilities = declared(type_name)

    def _adapter(self, block: BaseModel) -> object:
        with extra("aws"):
            from ak_sandbox.providers.adapters.ssm import SsmAdapter
        return SsmAdapter(cast(SsmBlock, block).region)
