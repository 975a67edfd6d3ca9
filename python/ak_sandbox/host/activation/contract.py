"""Extends the host's `SandboxProviderContract`, once a test imports it."""

from types import ModuleType

from agentkernel.sandbox import SandboxPolicy, SandboxPrincipal, SandboxProvider

from _ak_sandbox_autoload import when_imported
from ak_sandbox import legacy
from ak_sandbox.errors import SandboxCapabilityError
from ak_sandbox.model import declared_ecosystems


def _extend(testing: ModuleType) -> None:
    pytest = testing.pytest

    async def test_contract_undeclared_ecosystem_raises(
        self: object, provider: SandboxProvider, principal_policy: tuple[SandboxPrincipal, SandboxPolicy]
    ) -> None:
        principal, policy = principal_policy
        declared = declared_ecosystems(provider.capabilities)
        sandbox = await provider.create(principal=principal, policy=policy)
        try:
            for ecosystem in {"python", "node", "not-an-ecosystem"}.difference(declared):
                with pytest.raises(SandboxCapabilityError):
                    await legacy.install(sandbox, ["pip-noop"], ecosystem, policy.timeout)
        finally:
            await sandbox.close()

    test = test_contract_undeclared_ecosystem_raises
    if not hasattr(testing.SandboxProviderContract, test.__name__):
        setattr(testing.SandboxProviderContract, test.__name__, pytest.mark.asyncio(test))


def hook() -> None:
    """Wait for the import, since the host's testing module needs pytest."""
    when_imported("agentkernel.sandbox.testing", _extend)
