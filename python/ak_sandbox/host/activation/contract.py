"""Extends the host's `SandboxProviderContract`, once a test imports it."""

from types import ModuleType

from _ak_sandbox_autoload import when_imported


def _extend(testing: ModuleType) -> None:
    from ak_sandbox.provider_contract import test_contract_undeclared_ecosystem_raises as test

    if not hasattr(testing.SandboxProviderContract, test.__name__):
        setattr(testing.SandboxProviderContract, test.__name__, test)


def hook() -> None:
    """Wait for the import, since the host's testing module needs pytest."""
    when_imported("agentkernel.sandbox.testing", _extend)
