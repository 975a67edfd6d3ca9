"""The host's `SandboxProvider` and `Sandbox`, over the native ones."""

import inspect
import json
import math
from typing import ClassVar, NamedTuple, Self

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
from ak_sandbox._calls import call
from ak_sandbox._checks import RuleInput, for_core, kind_of, run_rule, worker_audit_context, worker_call
from ak_sandbox.approval import Approval, Approved
from ak_sandbox.model import declared_ecosystems, derive
from ak_sandbox.packages import PackageInstaller
from ak_sandbox.permission import Requester

PROFILE_LABEL = "agentkernel.io/profile"
DEPLOYMENT_LABEL = "agentkernel.io/deployment"


class _Caller(NamedTuple):
    requester: Requester
    audit_context: _native.AuditContext
    class_name: str
    capabilities: SandboxCapabilities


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

    def _caller(self) -> _Caller:
        worker = worker_call.get()
        requester = worker.requester if worker else self._provider._requester()
        return _Caller(
            requester, self._provider._audit_context(), type(self).__name__, self._provider.capabilities
        )

    def _approval(self, decision: _native.Decision, caller: _Caller) -> Approval:
        return Approval(decision, caller.requester, self._principal)

    async def execute_code(
        self, code: str, language: str = "python", timeout: float | None = None
    ) -> SandboxResult:
        """Run `code` in one of the provider's languages."""
        fields = await call(self._native.execute_code, self._caller(), code, language, timeout)
        return SandboxResult.model_validate(fields)

    async def execute_command(self, command: str, timeout: float | None = None) -> SandboxResult:
        """Run a shell command."""
        fields = await call(self._native.execute_command, self._caller(), command, timeout)
        return SandboxResult.model_validate(fields)

    async def install_packages(
        self, packages: list[str], ecosystem: str = "python", timeout: float | None = None
    ) -> SandboxResult:
        """Validate `packages` and run the installer. One that fails gives a non-zero exit code."""
        caller, payload = self._caller(), {"packages": packages, "ecosystem": ecosystem}
        decision = self._native.authorize(caller, "install_packages", payload)
        decision.enforce(caller.requester)
        asked, worker = RuleInput.of(decision, payload), worker_call.get()
        if asked is not None:
            packages = asked.packages  # The copy that the rule sees.
            if worker is None or worker.accepted != asked:
                timeout = await run_rule(asked, decision.timeout if timeout is None else timeout)
        request = (kind_of(payload, "ecosystem"), packages)
        if decision.approver and (worker is None or worker.approved != request):
            request = await self._approval(decision, caller).ask(request[0], list(packages))
        arguments = (
            request,
            timeout,
            asked and for_core(asked.rule, asked.ecosystem),
            bool(decision.approver),
        )
        return SandboxResult.model_validate(await call(self._native.install_packages, caller, *arguments))

    async def install_project(
        self,
        path: str = ".",
        ecosystem: str | None = None,
        groups: list[str] | None = None,
        timeout: float | None = None,
    ) -> SandboxResult:
        """Install what the project at `path` in the workspace needs, through the gateway."""
        worker, payload = worker_call.get(), {"path": path, "ecosystem": ecosystem, "groups": groups}
        paths = {**getattr(self._provider._block, "package_rules", {}), **(worker.rules if worker else {})}
        rules = {name: for_core(rule, name) for name, rule in paths.items()}
        caller = self._caller()

        async def attempt(approved: Approved | None, _is_all: bool = True) -> SandboxResult:
            fields = await call(self._native.install_project, caller, payload, timeout, rules, approved)
            return SandboxResult.model_validate(fields)

        decision = self._native.authorize(caller, "install_project", payload)
        if decision.approver is None or (worker and worker.is_asked_by_sender):
            return await attempt(worker.approved if worker else None)
        return await self._approval(decision, caller).install_project(attempt)

    async def upload_file(self, path: str, content: bytes) -> None:
        """Write a file in the workspace."""
        await call(self._native.upload_file, self._caller(), path, content)

    async def download_file(self, path: str) -> bytes:
        """Read a file from the workspace."""
        return await call(self._native.download_file, self._caller(), path)

    async def close(self) -> None:
        """Leave the sandbox running, so that it can be attached to again."""


class NativeProvider(SandboxProvider):
    """A provider whose work is done in Rust. An instance's `capabilities` follow its config."""

    type_name: ClassVar[str]
    config_model: ClassVar[type[BaseModel]]
    sandbox_class: ClassVar[type[NativeSandbox]]

    # Whether it can find its own sandboxes. The services of the others remove idle ones themselves.
    _lists_sandboxes: ClassVar[bool] = False
    _profile_name = ""
    _idle_timeout = 0
    _audit_log: _native.AuditLog | None = None

    def __init__(self, config: BaseModel, **facts: object) -> None:
        """`facts` are what the native provider needs beside its config block."""
        super().__init__(config)
        block = self._block = self.config_model.model_validate(config, from_attributes=True)
        PackageInstaller.from_config(block)  # So that a rule which does not resolve fails now.
        settings = json.dumps(block.model_dump(mode="json") | facts)
        self._native = _native.Provider(self.type_name, settings, self._adapter(block))
        vars(self)["capabilities"] = self.capabilities_for(block)

    def _adapter(self, block: BaseModel) -> object:
        """The adapter over a vendor's SDK, for a provider that has one."""
        return None

    @classmethod
    def for_profile(cls, block: BaseModel, labels: dict[str, str], idle_timeout: int) -> Self:
        """Build the provider of a profile, whose sandboxes are found by `labels`."""
        # A subclass may take only its config, as the host passes no more to a dotted path.
        built_in = inspect.signature(cls._built_in().__init__).parameters
        own = inspect.signature(cls.__init__).parameters
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in own.values())
        facts: dict[str, object] = {"labels": labels, "idle_timeout": idle_timeout}
        provider = cls(
            block, **{name: facts[name] for name in facts if name in built_in and (takes_any or name in own)}
        )
        provider._profile_name, provider._idle_timeout = labels.get(PROFILE_LABEL, ""), idle_timeout
        _telemetry.providers.add(provider)
        return provider

    def _requester(self) -> Requester:
        """Who is said to ask for work that no request is behind."""
        return Requester(self._profile_name, "", "", None)

    def _audit_context(self) -> _native.AuditContext:
        return worker_audit_context.get() or _native.AuditContext(self._audit_log, self._requester())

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
        configured = cls._configured_capabilities(block)
        for name, value in configured.items():
            if (declared := own[name]) != inherited[name]:
                configured[name] = _in_both(value, declared)
        return derive(cls.capabilities, **configured)

    @classmethod
    def _configured_capabilities(cls, block: BaseModel) -> dict[str, object]:
        """The capabilities that follow from the config block."""
        return {"package_ecosystems": list(getattr(block, "package_installers", ()))}

    async def create(self, *, principal: SandboxPrincipal, policy: SandboxPolicy) -> Sandbox:
        """Make a sandbox. A call that fails or is cancelled leaves nothing behind."""
        native = await call(
            self._native.create,
            self._audit_context(),
            _to_json(principal),
            policy,
            undo=lambda made: self.destroy(made.id),
        )
        return self._handle(native, principal)

    async def attach(self, sandbox_id: str, *, principal: SandboxPrincipal, policy: SandboxPolicy) -> Sandbox:
        """Find a sandbox again. `SandboxGoneError` means that it really no longer exists.

        One that is looser than `policy` is tightened, refused, or replaced by one with another id.
        """
        wanted = (sandbox_id, _to_json(principal), policy)
        # The short cut makes no span.
        at_once = None if _telemetry.is_tracing() else self._native.attach_now(*wanted)
        native = at_once or await call(self._native.attach, self._audit_context(), *wanted)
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

    async def destroy(self, sandbox_id: str) -> None:
        """Remove a sandbox. One that does not exist is no error. After a failure it is tried again."""
        await call(self._native.destroy, self._audit_context(), sandbox_id)


def _fields(capabilities: SandboxCapabilities) -> dict[str, object]:
    return vars(capabilities) | {"package_ecosystems": declared_ecosystems(capabilities)}


def _in_both(configured: object, declared: object) -> object:
    if isinstance(configured, list) and isinstance(declared, list):
        return [entry for entry in configured if entry in declared]
    return configured and declared


def _to_json(principal: SandboxPrincipal) -> str:
    # Credentials may hold objects for other providers, which ours do not read.
    return principal.model_dump_json(fallback=lambda _: None)
