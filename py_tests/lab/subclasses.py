"""Subclasses of our providers and of the host's, and rules that report how they were run."""

import asyncio
import threading
from contextvars import ContextVar
from typing import ClassVar

from agentkernel.core import config as host_config
from agentkernel.sandbox import PackageSpecRule, SandboxResult
from agentkernel.sandbox.providers import daytona, docker, e2b, kubernetes, local_subprocess
from agentkernel.sandbox.testing import FakeSandbox, FakeSandboxProvider
from pydantic import BaseModel

from ak_sandbox import providers
from lab.plugins import OldProvider

Local = providers.LocalSubprocessSandboxProvider


class EmptyLocal(Local):
    pass


class EmptyDocker(providers.DockerSandboxProvider):
    pass


class EmptyKubernetes(providers.KubernetesSandboxProvider):
    pass


class ConfigOnlyLocal(Local):
    def __init__(self, config):
        super().__init__(config)


class ConfigOnlyDocker(providers.DockerSandboxProvider):
    def __init__(self, config):
        super().__init__(config)


class ConfigOnlyKubernetes(providers.KubernetesSandboxProvider):
    def __init__(self, config):
        super().__init__(config)


class ConfigOnlyE2B(providers.E2BSandboxProvider):
    def __init__(self, config):
        super().__init__(config)


class NoShell(Local):
    capabilities = Local.capabilities.derive(shell=False)


class NoFiles(Local):
    capabilities = Local.capabilities.derive(files=False)


class NoBash(Local):
    capabilities = Local.capabilities.derive(languages=["python"])


class NoShellDocker(providers.DockerSandboxProvider):
    capabilities = providers.DockerSandboxProvider.capabilities.derive(shell=False)


class HostLocal(local_subprocess.LocalSubprocessSandboxProvider):
    pass


class HostDocker(docker.DockerSandboxProvider):
    pass


class HostKubernetes(kubernetes.KubernetesSandboxProvider):
    pass


class HostE2B(e2b.E2BSandboxProvider):
    pass


class HostDaytona(daytona.DaytonaSandboxProvider):
    pass


class HostDockerWithHostBlock(HostDocker):
    config_model = host_config._SandboxDockerConfig


class HostDockerWithOwnKey(HostDocker):
    class config_model(BaseModel):
        package_installers: dict[str, list[str]]


class SlowSandbox(FakeSandbox):
    """Is told no limit, and would finish well inside the worker's grace."""

    async def upload_file(self, path, content):
        await asyncio.sleep(1.5)

    async def download_file(self, path):
        return await asyncio.sleep(1.5, b"")

    async def install_packages(self, packages):
        return await asyncio.sleep(1.5, SandboxResult())


class SlowProvider(OldProvider):
    sandbox_class = SlowSandbox


class SlowEcosystemProvider(OldProvider):
    class sandbox_class(FakeSandbox):
        async def install_packages(self, packages, ecosystem="python"):
            return await asyncio.sleep(1.5, SandboxResult())


class LateProvider(OldProvider):
    class sandbox_class(FakeSandbox):
        async def install_packages(self, packages, ecosystem="python", timeout=None):
            return await asyncio.sleep(timeout * 3, SandboxResult(stdout="late"))


class DeprecatedProvider(OldProvider):
    # For one test alone, since a class is warned of once in a process.
    class sandbox_class(FakeSandbox):
        async def install_packages(self, packages):
            return SandboxResult()


class EchoProvider(OldProvider):
    """Replies with the language that it was asked for."""

    capabilities = FakeSandboxProvider.capabilities.derive(languages=["python", "node"])

    class sandbox_class(FakeSandbox):
        async def execute_code(self, code, language="python", timeout=None):
            return SandboxResult(stdout=language)


caller = ContextVar("caller", default=None)


def is_on_a_loop():
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


class Recording(PackageSpecRule):
    runs: ClassVar[list] = []

    def validate(self, packages):
        self.runs.append({"is_on_a_loop": is_on_a_loop(), "caller": caller.get()})


class Waiting(PackageSpecRule):
    """Blocks until it is released. It gives up at last, so that a stalled loop fails and does not hang."""

    entered, released, gave_up = threading.Event(), threading.Event(), threading.Event()

    def validate(self, packages):
        self.entered.set()
        if not self.released.wait(5):
            self.gave_up.set()
            self.released.set()


class LocalWithOwnBlock(providers.LocalSubprocessSandboxProvider):
    """Ignores its params, and installs from node."""

    def __init__(self, config):
        super().__init__(self.config_model(package_installers={"node": ["echo"]}))


class DockerNeedingAKey(providers.DockerSandboxProvider):
    class config_model(providers.DockerSandboxProvider.config_model):
        team: str
