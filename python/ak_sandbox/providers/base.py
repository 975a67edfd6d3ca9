"""The host's `SandboxProvider` and `Sandbox`, over the native ones."""

import inspect
import json
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self, cast

from agentkernel.sandbox import (
    Sandbox,
    SandboxCapabilities,
    SandboxPolicy,
    SandboxPrincipal,
    SandboxProvider,
    SandboxResult,
)
from pydantic import BaseModel

from ak_sandbox import _native, _telemetry
from ak_sandbox._calls import call, drive
from ak_sandbox._hooks import Hooks, engine_call
from ak_sandbox.model import declared_ecosystems, derive
from ak_sandbox.packages import PackageInstaller
from ak_sandbox.permission import Requester
from ak_sandbox.providers.adapters.base import Adapter

PROFILE_LABEL = "agentkernel.io/profile"
DEPLOYMENT_LABEL = "agentkernel.io/deployment"


class _Caller(Hooks):
    """Who calls a handle, and what its provider declares now."""

    def __init__(self, handle: "NativeSandbox") -> None:
        within = engine_call.get()
        super().__init__(within.requester if within else handle._provider._requester(), handle._principal)
        self.audit_context = handle._provider._audit_context()
        self.class_name = type(handle).__name__
        self.capabilities = handle._provider.capabilities


class NativeSandbox(Sandbox):
    """A live sandbox. Its methods may be called from any thread and any event loop.

    Every call is checked against the policy that the handle was acquired under, and against what its
    provider declares at the time. A `timeout` of `None` means the policy's. Work that outruns it, or
    is cancelled, is killed.
    """

    # Who it was acquired for.
    _principal = SandboxPrincipal(subject="agent")

    def __init__(self, native: _native.Sandbox, provider: "NativeProvider") -> None:
        self.id = native.id
        self._native = native
        self._provider = provider

    async def _call(self, operation: str, timeout: float | None, **payload: object) -> Any:
        within = engine_call.get()
        admitted = within.admitted if within else None
        return await drive(self._native.call, _Caller(self), operation, payload, timeout, admitted)

    async def execute_code(
        self, code: str, language: str = "python", timeout: float | None = None
    ) -> SandboxResult:
        """Run `code` in one of the provider's languages."""
        return SandboxResult(**await self._call("execute_code", timeout, code=code, language=language))

    async def execute_command(self, command: str, timeout: float | None = None) -> SandboxResult:
        """Run a shell command."""
        return SandboxResult(**await self._call("execute_command", timeout, command=command))

    async def install_packages(
        self,
        packages: list[str],
        ecosystem: str = "python",
        timeout: float | None = None,
        *,
        path: str | None = None,
    ) -> SandboxResult:
        """Validate `packages` and run the installer, for the folder at `path` if one is given. One that fails gives a non-zero exit code."""
        fields = await self._call(
            "install_packages", timeout, packages=packages, ecosystem=ecosystem, path=path
        )
        return SandboxResult(**fields)

    async def install_project(
        self,
        path: str = ".",
        ecosystem: str | None = None,
        groups: list[str] | None = None,
        timeout: float | None = None,
    ) -> SandboxResult:
        """Install what the project at `path` in the workspace needs, through the gateway."""
        fields = await self._call("install_project", timeout, path=path, ecosystem=ecosystem, groups=groups)
        return SandboxResult(**fields)

    async def upload_file(self, path: str, content: bytes) -> None:
        """Write a file in the workspace."""
        await self._call("upload_file", None, path=path, content=content)

    async def download_file(self, path: str) -> bytes:
        """Read a file from the workspace."""
        return cast(bytes, await self._call("download_file", None, path=path))

    async def close(self) -> None:
        """Leave the sandbox running, so that it can be attached to again."""


class NativeProvider(SandboxProvider):
    """A provider whose work is done in Rust. An instance's `capabilities` follow its config."""

    type_name: ClassVar[str]
    config_model: ClassVar[type[BaseModel]]
    sandbox_class: ClassVar[type[NativeSandbox]]

    # Whether it can find its own sandboxes. The services of the others remove idle ones themselves.
    _lists_sandboxes: ClassVar[bool] = False
    # The capabilities that the block decides, whatever a subclass declares beyond them.
    _bounded_by_block: ClassVar[tuple[str, ...]] = ("package_ecosystems",)
    _profile_name = ""
    _idle_timeout = 0
    _retain: int | None = None
    _audit_log: _native.AuditLog | None = None

    def __init__(self, config: BaseModel, **facts: object) -> None:
        """`facts` are what the native provider needs beside its config block."""
        super().__init__(config)
        block = self._block = self.config_model.model_validate(config, from_attributes=True)
        PackageInstaller.from_config(block)  # So that a rule which does not resolve fails now.
        settings = json.dumps(block.model_dump(mode="json") | facts)
        self._native = _native.Provider(self.type_name, settings, self._adapter(block))
        vars(self)["capabilities"] = self.capabilities_for(block)
        self._set_profile(None, {})

    def _adapter(self, block: BaseModel) -> object:
        """The adapter over a vendor's SDK, for a provider that has one. Any other needs only its way to the host's secrets."""
        return Adapter()

    @classmethod
    def for_profile(
        cls, block: BaseModel, labels: dict[str, str], idle_timeout: int, retain: int | None = None
    ) -> Self:
        """Build the provider of a profile, whose sandboxes are found by `labels`."""
        # A subclass may take only its config, as the host passes no more to a dotted path.
        built_in = inspect.signature(cls._built_in().__init__).parameters
        own = inspect.signature(cls.__init__).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in own.values())
        # A container stops by itself at twice its lease, with nobody to save its work, so that waits as long as the work would.
        lease = idle_timeout + (retain or 0) // 2 if idle_timeout > 0 else idle_timeout
        facts: dict[str, object] = {"labels": labels, "idle_timeout": lease}
        provider = cls(
            block, **{name: facts[name] for name in facts if name in built_in and (takes_any or name in own)}
        )
        provider._profile_name, provider._idle_timeout = labels.get(PROFILE_LABEL, ""), idle_timeout
        provider._retain = retain
        _telemetry.providers.add(provider)
        return provider

    def _requester(self) -> Requester:
        """Who is said to ask for work that no request is behind."""
        return Requester(self._profile_name, "", "", None)

    def _audit_context(self) -> _native.AuditContext:
        within = engine_call.get()
        return within.audit_context if within else _native.AuditContext(self._audit_log, self._requester())

    def _set_profile(
        self,
        policy: SandboxPolicy | None,
        rules: Mapping[str, str],
        deployment: str = "",
        state_dir: str | None = None,
    ) -> None:
        """Say where its records go, and what `preinstall` is held to. With no `policy`, that is the request's."""
        paths = {**getattr(self._block, "package_rules", {}), **rules}
        asked = {name: Hooks.rule(path, name) for name, path in paths.items()}
        self._native.set_profile(policy, asked, deployment, state_dir, self._idle_timeout, self._retain)

    def _is_unchanged(self, operation: str) -> bool:
        """Whether nothing overrides or patches a method that `operation` would call, so that the engine need not."""
        return all(
            getattr(getattr(self, name), "__func__", None) is getattr(NativeProvider, name)
            for name in ("create", "attach", "destroy")
        ) and all(
            getattr(self.sandbox_class, name, None) is getattr(NativeSandbox, name, None)
            for name in ("__init__", operation)
        )

    def _live_sandboxes(self) -> tuple[str, int]:
        """Its profile, and how many of its sandboxes this process has in use."""
        # A service that removes idle sandboxes itself does not say when.
        expiry = math.inf if self._lists_sandboxes or self._idle_timeout <= 0 else self._idle_timeout
        return self._profile_name, self._native.count_live(expiry)

    def _handle(self, native: _native.Sandbox, principal: SandboxPrincipal) -> Sandbox:
        handle = self.sandbox_class(native, self)
        handle._principal = principal
        return handle

    @classmethod
    def _built_in(cls) -> type["NativeProvider"]:
        """The class of ours that `cls` is, or inherits from."""
        ours = (base for base in cls.__mro__ if base.__module__.startswith("ak_sandbox.providers."))
        return next(base for base in ours if issubclass(base, NativeProvider))

    @classmethod
    def capabilities_for(cls, block: BaseModel) -> SandboxCapabilities:
        """What an instance with this config block declares. A subclass's own declaration narrows it."""
        own, inherited = _fields(cls.capabilities), _fields(cls._built_in().capabilities)
        configured = {
            name: value if own[name] == inherited[name] else _in_both(value, own[name])
            for name, value in _native.capabilities(cls.type_name, block).items()
            if name != "package_install" and (value != inherited[name] or name in cls._bounded_by_block)
        }
        return derive(cls.capabilities, **configured)

    async def create(self, *, principal: SandboxPrincipal, policy: SandboxPolicy) -> Sandbox:
        """Make a sandbox. A call that fails or is cancelled leaves nothing behind."""
        native = await call(
            self._native.create,
            self._audit_context(),
            to_json(principal),
            policy,
            undo=lambda made: self.destroy(made.id),
        )
        return self._handle(native, principal)

    async def attach(self, sandbox_id: str, *, principal: SandboxPrincipal, policy: SandboxPolicy) -> Sandbox:
        """Find a sandbox again. `SandboxGoneError` means that it really no longer exists.

        One that is looser than `policy` is tightened, refused, or replaced by one with another id.
        """
        native = await call(
            self._native.attach, self._audit_context(), sandbox_id, to_json(principal), policy
        )
        return self._handle(native, principal)

    def check_policy(self, policy: SandboxPolicy) -> None:
        """Raise what `create` would raise of `policy`, without reaching the backend."""
        self._native.check_policy(policy)

    async def probe_registry(self, ecosystem: str, policy: SandboxPolicy | None = None) -> list[str]:
        """Raise unless the indexes of `ecosystem` can serve installs under `policy`. Return what could not be checked."""
        return await call(self._native.probe_registry, ecosystem, policy or SandboxPolicy())

    async def remove_idle(
        self, policy: SandboxPolicy, idle_timeout: int, profiles: list[str], spared: list[str]
    ) -> None:
        """Remove the sandboxes that are idle past their limit, but for those that `spared` names.

        Those are this profile's, and the strays of a deployment that has `profiles`.
        """
        await call(self._native.remove_idle, self._audit_context(), policy, (idle_timeout, profiles, spared))

    async def _retire(self, sandbox_id: str, is_stray: bool) -> bool:
        """Remove an idle sandbox, once its work is saved if it must be. Return whether it was removed."""
        return await call(self._native.retire, self._audit_context(), sandbox_id, is_stray)

    async def destroy(self, sandbox_id: str) -> None:
        """Remove a sandbox and its saved work. One that does not exist is no error. After a failure it is tried again."""
        await call(self._native.destroy, self._audit_context(), sandbox_id)


def declared(type_name: str) -> SandboxCapabilities:
    """What the class of a built-in provider declares."""
    return SandboxCapabilities(**_native.capabilities(type_name))


def _fields(capabilities: SandboxCapabilities) -> dict[str, object]:
    return vars(capabilities) | {"package_ecosystems": declared_ecosystems(capabilities)}


def _in_both(configured: object, declared: object) -> object:
    if isinstance(configured, list) and isinstance(declared, list):
        return [entry for entry in configured if entry in declared]
    return configured and declared


def to_json(principal: SandboxPrincipal) -> str:
    """`principal` for the core. Its credentials may hold objects for other providers, which ours do not read."""
    return principal.model_dump_json(fallback=lambda _: None)
