"""The test that we add to the host's `SandboxProviderContract`. Only a test imports this, since it needs pytest."""

import pytest
from agentkernel.sandbox import SandboxPolicy, SandboxPrincipal, SandboxProvider

from ak_sandbox import legacy
from ak_sandbox.errors import SandboxCapabilityError
from ak_sandbox.model import declared_ecosystems


@pytest.mark.asyncio
async def test_contract_undeclared_ecosystem_raises(
    self: object, provider: SandboxProvider, principal_policy: tuple[SandboxPrincipal, SandboxPolicy]
) -> None:
    """A provider installs from no ecosystem that it does not declare."""
    principal, policy = principal_policy
    declared = declared_ecosystems(provider.capabilities)
    sandbox = await provider.create(principal=principal, policy=policy)
    try:
        for ecosystem in {"python", "node", "not-an-ecosystem"}.difference(declared):
            with pytest.raises(SandboxCapabilityError):
                await legacy.install(sandbox, ["pip-noop"], ecosystem, policy.timeout)
    finally:
        await sandbox.close()
