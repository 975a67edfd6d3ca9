"""Rules and providers as operators write them, for configs to name by dotted path."""

import asyncio
from typing import ClassVar

from agentkernel.sandbox import PackageSpecRule, SandboxPrincipal, SandboxResult
from agentkernel.sandbox.principal import PrincipalResolver
from agentkernel.sandbox.testing import FakeSandbox, FakeSandboxProvider

from ak_sandbox import InstallApprover


class OnlyLab(PackageSpecRule):
    def validate(self, packages):
        if not all(package.startswith("lab-") for package in packages):
            raise ValueError("only lab packages are approved")


class Crashing(PackageSpecRule):
    def validate(self, packages):
        raise KeyError(packages[0])


class Exiting(PackageSpecRule):
    def validate(self, packages):
        raise SystemExit


class ReturningFalse(PackageSpecRule):
    def validate(self, packages):
        return False


class Meddling(PackageSpecRule):
    def validate(self, packages):
        packages.append("--pre")


class Asynchronous(PackageSpecRule):
    async def validate(self, packages):
        raise ValueError("never awaited")


class Desk(InstallApprover):
    """It keeps what it is asked, and answers as `decide` does."""

    asked: ClassVar = []

    @staticmethod
    async def decide(request):
        return True

    async def approve(self, request):
        Desk.asked.append(request)
        return await Desk.decide(request)


class SignedIn(PrincipalResolver):
    """The user that the application has stored in the conversation."""

    async def resolve(self, session, agent):
        name, *groups = session.get_non_volatile_cache().get("login", "guest").split()
        return SandboxPrincipal(subject=name, groups=groups)


class BlockingDesk(InstallApprover):
    def approve(self, request):
        return True


class OldSandbox(FakeSandbox):
    async def install_packages(self, packages):
        return SandboxResult(stdout=f"old {packages}")

    async def execute_command(self, command, timeout=None):
        await asyncio.sleep(999 if command == "hang" else 0)
        return SandboxResult()


class KeywordSandbox(FakeSandbox):
    async def install_packages(self, packages, **options):
        return SandboxResult(stdout=str(options))


class OldProvider(FakeSandboxProvider):
    capabilities = FakeSandboxProvider.capabilities.model_copy(update={"package_install": True})
    sandbox_class = OldSandbox

    async def create(self, **access):
        sandbox = await super().create(**access)
        sandbox.__class__ = self.sandbox_class
        return sandbox


class OldProviderClaimingNode(OldProvider):
    capabilities = FakeSandboxProvider.capabilities.derive(package_ecosystems=["python", "node"])


class KeywordProvider(OldProviderClaimingNode):
    sandbox_class = KeywordSandbox
