"""The Rust core. Models are read through their JSON; whatever comes from a request is checked there."""

import builtins
from asyncio import Future
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Protocol, Self, TypedDict, final, type_check_only

from agentkernel.sandbox import SandboxCapabilities
from pydantic import BaseModel

__all__ = [
    "E2B_TEMPLATE_WITHOUT_KERNEL",
    "ECOSYSTEMS",
    "Answers",
    "Cancellation",
    "Decision",
    "Enforcement",
    "Installer",
    "ProcessKiller",
    "Profile",
    "Provider",
    "RuleAnswer",
    "Sandbox",
    "authorize",
    "canonical_ecosystem",
    "canonical_language",
    "check_install_policy",
    "check_settings",
    "clip",
    "defaults",
    "idle_keys",
    "package_names",
    "printable",
    "sample_registry",
    "shut_down",
    "time_limit",
    "validate_specs",
]

E2B_TEMPLATE_WITHOUT_KERNEL: str
ECOSYSTEMS: list[str]

@type_check_only
class Requester(Protocol):
    """Who asked, for the log."""

    @property
    def profile(self) -> str: ...
    @property
    def agent(self) -> str: ...
    @property
    def ak_session_id(self) -> str: ...
    @property
    def sandbox_session_id(self) -> str | None: ...

@type_check_only
class Caller(Protocol):
    """Who makes a call, the class of its handle, and what the provider declares now."""

    @property
    def requester(self) -> Requester: ...
    @property
    def class_name(self) -> str: ...
    @property
    def capabilities(self) -> SandboxCapabilities: ...

@type_check_only
class Claim(TypedDict):
    """One setting in words, and how far it holds."""

    standing: Literal["enforced", "advice", "open"]
    text: str

def authorize(
    operation: object,
    payload: Mapping[str, object],
    policy: BaseModel,
    profile: Profile | None = None,
    provider: tuple[str, SandboxCapabilities] | None = None,
) -> Decision:
    """Decide as the guard; with `profile`, as the agent's side; with `provider` too, as the worker.

    `provider` is the name of the provider's class, and what it declares.
    """

def canonical_ecosystem(name: object) -> str | None: ...
def canonical_language(name: object) -> str | None: ...
def check_install_policy(_block: BaseModel) -> None: ...
def check_settings(settings: BaseModel) -> None: ...
def clip(text: str, limit: int) -> str: ...
def defaults(provider: str | None = None) -> dict[str, dict[str, Any]]:
    """The keys and defaults of the blocks `policy`, `package_install`, `settings` and `registry`."""

def idle_keys(operation: str, payload: Mapping[str, object], install: BaseModel) -> list[str]:
    """The keys of `package_install` that need not be sent with a request."""

def package_names(packages: list[str], ecosystem: str) -> list[str]: ...
def sample_registry(ecosystem: str, url: str) -> tuple[str, str, dict[str, bytes]]:
    """A tiny package's name, code that loads it, and the files of a registry at `url` that has it."""

def printable(name: object) -> str: ...
def shut_down() -> None: ...
def time_limit(operation: str, policy: BaseModel) -> tuple[float, str]:
    """The seconds that `operation` may take, and the config key that says so."""

def validate_specs(packages: object, ecosystem: object) -> None: ...

@final
class Decision:
    @property
    def refusal(self) -> tuple[str, str] | None:
        """The rule that refuses the call, and its reason."""
    @property
    def is_denial(self) -> bool:
        """Whether the guard refuses it, which is audited."""
    @property
    def rule(self) -> str | None:
        """The dotted path of the operator's rule, if that must still accept the specs."""
    @property
    def timeout(self) -> float: ...
    def enforce(self, requester: Requester) -> None:
        """Raise if the call is refused. A denial also writes its audit record."""

@final
class Profile:
    def __new__(
        cls,
        provider: str | None,
        scope: str,
        environment: str,
        policy: BaseModel,
        settings: BaseModel | None,
        rules: dict[str, str],
    ) -> Self:
        """`provider` is the `type` of our provider, or `None` for another party's.

        `rules` are the profile's `package_rules`, which hold whatever its provider's block says.
        """
    def check(self) -> None: ...
    @property
    def required_keys(self) -> list[str]: ...
    def enforcement(
        self, capabilities: SandboxCapabilities | None, policy: BaseModel | None = None
    ) -> Enforcement: ...
    def needs_our_worker(self, operation: str, payload: Mapping[str, object]) -> str | None: ...

@final
class Enforcement:
    @property
    def languages(self) -> list[str] | None: ...
    @property
    def ecosystems(self) -> list[str]: ...
    @property
    def project_ecosystems(self) -> list[str]: ...
    @property
    def undeclared(self) -> str | None: ...
    @property
    def claims(self) -> list[Claim]: ...
    def require(self) -> None: ...
    def warnings(self, redelivery: tuple[str, float] | None, backstop_seconds: float) -> list[str]: ...

@final
class Answers:
    def stdout(self, chunk: bytes) -> None: ...
    def stderr(self, chunk: bytes) -> None: ...
    def succeed(self, value: str, sandbox: object) -> None: ...
    def fail(self, description: str, exception: Exception) -> None: ...

@final
class RuleAnswer:
    def send(self, rejection: str | None) -> None: ...

@final
class Cancellation:
    def __new__(cls) -> Self: ...
    def cancel(self) -> None: ...

@final
class Installer:
    def __new__(cls, installers: str) -> Self: ...
    @property
    def ecosystems(self) -> list[str]: ...
    def require(self, ecosystem: object, subject: str) -> None: ...
    def argv(self, packages: object, ecosystem: str) -> list[str]: ...
    def command(self, packages: object, ecosystem: str) -> str: ...

class ProcessKiller:
    MARKER_ENV: ClassVar[str]
    KILL_TIMEOUT_SECONDS: ClassVar[float]
    def __new__(cls) -> Self: ...
    @staticmethod
    def new_marker() -> str: ...
    @staticmethod
    def environment(marker: str) -> dict[str, str]: ...
    @staticmethod
    def wrap(argv: list[str], marker: str) -> list[str]: ...
    @staticmethod
    def argv(marker: str) -> list[str]: ...

@final
class Provider:
    def __new__(cls, type_name: str, block: str, adapter: object) -> Self: ...
    def create(self, cancellation: Cancellation, principal: str, policy: BaseModel) -> Future[Sandbox]: ...
    def attach(
        self, cancellation: Cancellation, sandbox_id: str, principal: str, policy: BaseModel
    ) -> Future[Sandbox]: ...
    def attach_now(self, sandbox_id: str, principal: str, policy: BaseModel) -> Sandbox | None: ...
    def check_policy(self, policy: BaseModel) -> None: ...
    def list(
        self, cancellation: Cancellation, policy: BaseModel
    ) -> Future[builtins.list[dict[str, Any]]]: ...
    def probe_registry(
        self, cancellation: Cancellation, ecosystem: str, policy: BaseModel
    ) -> Future[builtins.list[str]]: ...
    def remove_idle(
        self, cancellation: Cancellation, policy: BaseModel, seconds: int, spared: builtins.list[str]
    ) -> Future[object]: ...
    def destroy(self, cancellation: Cancellation, sandbox_id: str) -> Future[object]: ...

@final
class Sandbox:
    @property
    def id(self) -> str: ...
    def authorize(self, caller: Caller, operation: str, payload: Mapping[str, object]) -> Decision: ...
    def execute_code(
        self, cancellation: Cancellation, caller: Caller, code: str, language: object, timeout: float | None
    ) -> Future[dict[str, object]]: ...
    def execute_command(
        self, cancellation: Cancellation, caller: Caller, command: str, timeout: float | None
    ) -> Future[dict[str, object]]: ...
    def install_packages(
        self,
        cancellation: Cancellation,
        caller: Caller,
        packages: object,
        ecosystem: str,
        timeout: float | None,
        rule: Callable[[list[str], RuleAnswer], None] | None,
    ) -> Future[dict[str, object]]: ...
    def install_project(
        self,
        cancellation: Cancellation,
        caller: Caller,
        payload: Mapping[str, object],
        timeout: float | None,
        rules: dict[str, Callable[[list[str], RuleAnswer], None]],
    ) -> Future[dict[str, object]]: ...
    def upload_file(
        self, cancellation: Cancellation, caller: Caller, path: str, content: bytes
    ) -> Future[None]: ...
    def download_file(self, cancellation: Cancellation, caller: Caller, path: str) -> Future[bytes]: ...
