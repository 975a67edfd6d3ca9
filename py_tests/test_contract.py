"""The host's provider contract, with our addition to it."""

import pytest
from agentkernel.sandbox import SandboxPolicy, SandboxPrincipal, SandboxResult
from agentkernel.sandbox.factory import SandboxProviderFactory
from agentkernel.sandbox.testing import FakeSandbox, FakeSandboxProvider, SandboxProviderContract

from lab.plugins import OldProvider


class TestOurProviders(SandboxProviderContract):
    @pytest.fixture(params=["built-in type", "dotted path"])
    async def provider(self, app, each_provider, request):
        offline = {"package_installers": {"python": ["pip", "install", "--no-index"]}}
        profile = each_provider.profile(**({} if each_provider.type == "ec2_ssm" else offline))
        app.load(profile)
        if request.param == "dotted path":
            name = type(SandboxProviderFactory.get()).__name__
            app.load(
                profile | {"type": f"ak_sandbox.providers.{name}", "params": profile[each_provider.type]}
            )
        provider, made = SandboxProviderFactory.get(), []
        create = provider.create

        async def create_and_remember(**access):
            made.append(await create(**access))
            return made[-1]

        provider.create = create_and_remember
        yield provider
        for sandbox in made:
            await provider.destroy(sandbox.id)


class TestProvidersWrittenForTheStockHost(SandboxProviderContract):
    @pytest.fixture(params=[FakeSandboxProvider, OldProvider])
    def provider(self, request):
        return request.param()


async def test_the_contract_fails_a_provider_that_installs_an_undeclared_ecosystem(monkeypatch):
    async def install_anything(self, packages, ecosystem="python", timeout=None):
        return SandboxResult()

    monkeypatch.setattr(FakeSandbox, "install_packages", install_anything, raising=False)
    access = SandboxPrincipal(subject="a"), SandboxPolicy()

    with pytest.raises(pytest.fail.Exception):
        await SandboxProviderContract().test_contract_undeclared_ecosystem_raises(
            FakeSandboxProvider(), access
        )
