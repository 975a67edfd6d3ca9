"""The host's `SandboxProvider` and `Sandbox`, over the native ones."""

import json
from typing import Any, ClassVar, Self

from agentkernel.sandbox import (
    Sandbox,
    SandboxCapabilities,
    SandboxPolicy,
    SandboxPrincipal,
    SandboxProvider,
    SandboxResult,
)
from pydantic import BaseModel

from ak_sandbox import _native
from ak_sandbox._calls import call
from ak_sandbox.model import derive
from ak_sandbox.packages import PackageInstaller


class NativeSandbox(Sandbox):
    """A live sandbox. Its methods may be called from any thread and any event loop.

    A `timeout` of `None` means the policy's. Work that outruns it, or is cancelled, is killed.
    """

    def __init__(self, native: _native.Sandbox, installer: PackageInstaller) -> None:
        self.id = native.id
        self._native = native
        self._installer = installer

    async def execute_code(
        self, code: str, language: str = "python", timeout: float | None = None
    ) -> SandboxResult:
        """Run `code` in one of the provider's languages."""
        return SandboxResult(**await call(self._native.execute_code, code, language, timeout))

    async def execute_command(self, command: str, timeout: float | None = None) -> SandboxResult:
        """Run a shell command."""
        return SandboxResult(**await call(self._native.execute_command, command, timeout))

    async def install_packages(
        self, packages: list[str], ecosystem: str = "python", timeout: float | None = None
    ) -> SandboxResult:
        """Validate `packages` and run the installer. One that fails gives a non-zero exit code."""
        self._installer.validate(packages, ecosystem, subject=type(self).__name__)
        return SandboxResult(**await call(self._native.install_packages, packages, ecosystem, timeout))

    async def upload_file(self, path: str, content: bytes) -> None:
        """Write a file in the workspace."""
        await call(self._native.upload_file, path, content)

    async def download_file(self, path: str) -> bytes:
        """Read a file from the workspace."""
        return await call(self._native.download_file, path)

    async def close(self) -> None:
        """Leave the sandbox running, so that it can be attached to again."""


class NativeProvider(SandboxProvider):
    """A provider whose work is done in Rust. An instance's `capabilities` follow its config."""

    type_name: ClassVar[str]
    config_model: ClassVar[type[BaseModel]]
    sandbox_class: ClassVar[type[NativeSandbox]]

    def __init__(self, config: BaseModel, **facts: object) -> None:
        """`facts` are what the native provider needs beside its config block."""
        super().__init__(config)
        block = self.config_model.model_validate(config, from_attributes=True)
        self._installer = PackageInstaller.from_config(block)
        settings = json.dumps(block.model_dump(mode="json") | facts)
        self._native = _native.Provider(self.type_name, settings, self._adapter(block))
        vars(self)["capabilities"] = self.capabilities_for(block)

    def _adapter(self, block: Any) -> object:
        """The adapter over a vendor's SDK, for a provider that has one."""
        return None

    @classmethod
    def for_profile(cls, block: BaseModel, labels: dict[str, str], idle_timeout: int) -> Self:
        """Build the provider of a profile, whose sandboxes are found by `labels`."""
        return cls(block)

    @classmethod
    def capabilities_for(cls, block: Any) -> SandboxCapabilities:
        """What an instance with this config block declares."""
        ecosystems = list(getattr(block, "package_installers", ()))
        return derive(cls.capabilities, package_ecosystems=ecosystems)

    async def create(self, *, principal: SandboxPrincipal, policy: SandboxPolicy) -> Sandbox:
        """Make a sandbox. A call that fails or is cancelled leaves nothing behind."""
        native = await call(
            self._native.create, *_access(principal, policy), undo=lambda made: self.destroy(made.id)
        )
        return self.sandbox_class(native, self._installer)

    async def attach(self, sandbox_id: str, *, principal: SandboxPrincipal, policy: SandboxPolicy) -> Sandbox:
        """Find a sandbox again. `SandboxGoneError` means that it really no longer exists."""
        native = await call(self._native.attach, sandbox_id, *_access(principal, policy))
        return self.sandbox_class(native, self._installer)

    def check_policy(self, policy: SandboxPolicy) -> None:
        """Raise what `create` would raise of `policy`, without reaching the backend."""
        self._native.check_policy(policy.model_dump_json())

    async def probe_registry(self, ecosystem: str) -> None:
        """Raise unless the registry of `ecosystem` answers and takes our credentials."""
        await call(self._native.probe_registry, ecosystem)

    async def destroy(self, sandbox_id: str) -> None:
        """Remove a sandbox. One that does not exist is no error."""
        await call(self._native.destroy, sandbox_id)


def _access(principal: SandboxPrincipal, policy: SandboxPolicy) -> tuple[str, str]:
    # Credentials may hold objects for other providers, which ours do not read.
    return principal.model_dump_json(fallback=lambda _: None), policy.model_dump_json()
