"""The Rust core. Models are read through their JSON; whatever comes from a request is checked there."""

import builtins
from asyncio import Future
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, NotRequired, Protocol, Self, TypedDict, final, type_check_only

from agentkernel.sandbox import SandboxCapabilities
from pydantic import BaseModel

__all__ = [
    "BACKSTOP_GRACE_SECONDS",
    "ECOSYSTEMS",
    "OSV_ECOSYSTEMS",
    "VERSION",
    "Admitted",
    "Answers",
    "AuditContext",
    "AuditLog",
    "Cancellation",
    "Decision",
    "Enforcement",
    "Engine",
    "Installer",
    "ProcessKiller",
    "Profile",
    "Provider",
    "RuleAnswer",
    "Sandbox",
    "SharedFiles",
    "Wakeups",
    "Work",
    "authorize",
    "bubblewrap_programs",
    "canonical_ecosystem",
    "canonical_language",
    "capabilities",
    "check_export",
    "check_install_policy",
    "check_settings",
    "clip",
    "clip_reply",
    "default_state_dir",
    "defaults",
    "edit_text",
    "fit_install",
    "fit_reply",
    "fit_storage",
    "inventory",
    "is_idle",
    "package_names",
    "page_output",
    "printable",
    "raise_destroyed",
    "require_state_dir",
    "revocations",
    "revoke",
    "safe_name",
    "sample_registry",
    "search_interval",
    "seconds_in",
    "session_name",
    "shut_down",
    "submit",
    "time_limit",
    "validate_specs",
    "view_file",
    "without_colours",
]

BACKSTOP_GRACE_SECONDS: float
ECOSYSTEMS: list[str]
OSV_ECOSYSTEMS: dict[str, str]
VERSION: str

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
class Claim(TypedDict):
    """One setting in words, and how far it holds."""

    standing: Literal["enforced", "advice", "open"]
    text: str

@type_check_only
class Span(TypedDict):
    """`parent` is a place in its call's list, and times are in nanoseconds."""

    name: str
    parent: int | None
    start: int
    end: int
    fields: dict[str, str | int]

@type_check_only
class Match(TypedDict):
    """An advisory that covers a release."""

    id: str
    severity: str
    ignored: bool

@type_check_only
class Verdict(TypedDict):
    """What the rules make of one release. `rule` is the key that hides it, and `hidden` says why."""

    version: str
    rule: str | None
    hidden: str | None
    advisories: list[Match]
    has_advisories: bool

@type_check_only
class Explained(TypedDict):
    """The releases that satisfy a spec, oldest first, and the one that an installer would try first."""

    releases: list[Verdict]
    picked: str | None

def authorize(
    operation: object,
    payload: Mapping[str, object],
    policy: BaseModel,
    worker: tuple[Profile, str, SandboxCapabilities] | None = None,
) -> Decision:
    """Decide as the guard, or as the worker: with its profile, the class of its provider, and what that declares."""

def submit(_cancellation: Cancellation, submission: object, profile: Profile) -> Work:
    """Admit a call on the agent's side, and have `submission` send it."""

def bubblewrap_programs() -> list[tuple[str, str]]:
    """The name and the source of each program that a bubblewrap sandbox starts with."""

def capabilities(provider: str, block: BaseModel | None = None) -> dict[str, Any]:
    """What a provider of a `type` declares with a `block`, or with its defaults."""

def clip_reply(text: str, limit: int) -> str: ...
def without_colours(text: str) -> str: ...
def fit_reply(result: BaseModel, limit: int) -> dict[str, Any]: ...
def fit_install(result: BaseModel, requested: list[str], limit: int, other_chars: int) -> dict[str, Any]: ...
def fit_storage(result: BaseModel, limit: int, why: str) -> dict[str, Any]: ...
def page_output(window: BaseModel, start: int, kept: bytes, has_ended: bool) -> dict[str, Any]: ...
def edit_text(
    path: str, content: bytes, old: str, new: str, replace_all: bool
) -> tuple[bytes, list[int]]: ...
def view_file(content: bytes, media_type: str, offset: int, limit: int) -> dict[str, object]: ...
def seconds_in(written: str) -> int:
    """The seconds in a length of time such as `7d`."""

def safe_name(name: str) -> str:
    """A file's name that means only itself in a path, a command, a URL and a prompt."""

@final
class SharedFiles:
    """The files that agents have shared. Its methods block."""

    def __new__(cls, state_dir: str | None) -> Self: ...
    def add(self, conversation: str, name: str, content: bytes, seconds: int) -> dict[str, Any]: ...
    def find(self, token: str) -> dict[str, Any] | None: ...
    def of_conversation(self, conversation: str) -> list[dict[str, Any]]: ...

def default_state_dir() -> Path | None: ...
def require_state_dir(state_dir: str) -> None: ...
def is_idle(idle_timeout: int, seconds: float) -> bool: ...
def search_interval(idle_timeout: int) -> float: ...
def raise_destroyed(name: str) -> None: ...
def session_name(key: str) -> str: ...
def canonical_ecosystem(name: object) -> str | None: ...
def canonical_language(name: object) -> str | None: ...
def check_export(path: str, ecosystem: str) -> None: ...
def check_install_policy(_block: BaseModel) -> None: ...
def check_settings(settings: BaseModel) -> None: ...
def clip(text: str, limit: int) -> str: ...
def defaults(provider: str | None = None) -> dict[str, dict[str, Any]]:
    """The keys and defaults of the config's blocks, such as `policy`, `package_install` and `settings`."""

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
    def rule(self) -> str | None:
        """The dotted path of the operator's rule, if that must still accept the specs."""
    @property
    def timeout(self) -> float: ...
    @property
    def approver(self) -> tuple[str, float] | None:
        """The dotted path of the approver that must approve the call, and its seconds."""
    def enforce(self, requester: Requester) -> None:
        """Raise if the call is refused. A denial also writes its audit record."""

@final
class Profile:
    def __new__(
        cls,
        provider: str | None,
        kind: tuple[str, str, str],
        keys: BaseModel,
        policy: BaseModel,
        settings: BaseModel | None,
        rules: dict[str, str],
    ) -> Self:
        """`provider` is the `type` of our provider, or `None` for another party's.

        `kind` is its scope, its environment and its identity's mode. `keys` are the others that we add to a profile.
        `rules` are the profile's `package_rules`, which hold whatever its provider's block says.
        """
    def check(self) -> None: ...
    def admit(self, operation: str, requester: Requester, principal: str) -> None:
        """Raise unless its `access` admits `requester`, whose principal is this JSON."""
    def require_room(self, operation: str, requester: Requester, held: int) -> None:
        """Raise unless a conversation that has `held` of its sandboxes may have another."""
    @property
    def max_export_age(self) -> float | None:
        """How many seconds old an export of advisories may be, if exports are its source."""
    @property
    def required_keys(self) -> list[str]: ...
    def enforcement(self, capabilities: SandboxCapabilities | None) -> Enforcement: ...
    def needs_our_worker(self, operation: str, payload: Mapping[str, object]) -> str | None: ...

@final
class Enforcement:
    def open_beside(self, default: Enforcement, name: str, others: list[str]) -> str | None:
        """What to say if any caller can get more from it than from the `default` profile, which is called `name`."""
    @property
    def languages(self) -> list[str] | None: ...
    @property
    def ecosystems(self) -> list[str]: ...
    @property
    def project_ecosystems(self) -> list[str]: ...
    @property
    def undeclared(self) -> str | None: ...
    @property
    def guidance(self) -> list[str]: ...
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
    def __new__(cls, is_traced: bool = False) -> Self: ...
    def cancel(self) -> None: ...
    def take_spans(self) -> list[Span]: ...

@final
class AuditLog:
    def __new__(cls, target: str) -> Self:
        """`target` is a file, or `stderr`."""
    def require(self) -> None:
        """Raise unless it can be written."""

@final
class AuditContext:
    """Who makes a call, and where its events go."""

    def __new__(cls, log: AuditLog | None, requester: Requester, subject: str | None = None) -> Self: ...
    @property
    def progress(self) -> str | None: ...
    @property
    def output_size(self) -> int: ...
    def output(self, offset: int) -> tuple[int, bytes]:
        """What is kept of its call's output from `offset` on, or from the end if that is negative, with where it starts."""

    def note_approval(self, by: object, reason: object) -> None: ...
    def created(self, sandbox_id: str) -> None: ...
    def removed(self, sandbox_id: str) -> None: ...
    def record(
        self, operation: str, payload: Mapping[str, object], error: BaseException, seconds: float
    ) -> str:
        """Write the event of a call that ended with `error` before any engine had it. Return its outcome."""

@final
class Installer:
    def __new__(cls, installers: str) -> Self: ...
    @property
    def ecosystems(self) -> list[str]: ...
    def require(self, ecosystem: object) -> None: ...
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
    def create(
        self, cancellation: Cancellation, audit_context: AuditContext, principal: str, policy: BaseModel
    ) -> Future[Sandbox]: ...
    def attach(
        self,
        cancellation: Cancellation,
        audit_context: AuditContext,
        sandbox_id: str,
        principal: str,
        policy: BaseModel,
    ) -> Future[Sandbox]: ...
    def check_policy(self, policy: BaseModel) -> None: ...
    def list(
        self, cancellation: Cancellation, policy: BaseModel, profiles: builtins.list[str] | None
    ) -> Future[builtins.list[dict[str, Any]]]: ...
    def probe_registry(
        self, cancellation: Cancellation, ecosystem: str, policy: BaseModel
    ) -> Future[builtins.list[str]]: ...
    def probe_secret(self, cancellation: Cancellation, name: str) -> Future[str | None]: ...
    def explain(
        self, cancellation: Cancellation, ecosystem: str, spec: str, policy: BaseModel
    ) -> Future[Explained]: ...
    def review(
        self,
        cancellation: Cancellation,
        ecosystem: str,
        installed: builtins.list[tuple[str, str]],
        policy: BaseModel,
    ) -> Future[builtins.list[Verdict]]:
        """What `deny` and the advisories make of each name and version, in their order."""
    def count_live(self, expiry: float) -> int: ...
    def set_profile(
        self,
        policy: BaseModel | None,
        rules: Mapping[str, Callable[[builtins.list[str], RuleAnswer], None]],
        deployment: str,
        state_dir: str | None,
        idle_timeout: int,
        retain: int | None,
    ) -> None: ...
    def retire(
        self, cancellation: Cancellation, audit_context: AuditContext, sandbox_id: str, is_stray: bool
    ) -> Future[bool]: ...
    def warm(self, audit_context: AuditContext, policy: BaseModel, idle_timeout: int) -> None: ...
    def shut_down(self, cancellation: Cancellation) -> Future[None]: ...
    def remove_idle(
        self,
        cancellation: Cancellation,
        audit_context: AuditContext,
        policy: BaseModel,
        sweep: tuple[int, builtins.list[str], builtins.list[str]],
    ) -> Future[object]: ...
    def destroy(
        self, cancellation: Cancellation, audit_context: AuditContext, sandbox_id: str
    ) -> Future[object]: ...

@final
class Sandbox:
    @property
    def id(self) -> str: ...
    def require_as_given(self, path: str) -> None: ...
    def call(
        self,
        cancellation: Cancellation,
        hooks: object,
        operation: str,
        payload: Mapping[str, object],
        timeout: float | None,
        earlier: Admitted | None,
    ) -> Work: ...

@final
class Admitted:
    """A call that the engine has admitted, on its way through a handle's overridden method."""

@final
class Engine:
    def __new__(cls) -> Self: ...
    def call(self, cancellation: Cancellation, call: object) -> Work: ...
    def check(self, call: object) -> None: ...

@final
class Wakeups:
    """Tells an event loop which of its calls can go on."""

    def fileno(self) -> int: ...
    def take(self) -> list[int]: ...

@final
class Work:
    """A call that has not ended, for `drive`."""

    def step(self, wakeups: Wakeups, number: int) -> tuple[bool, Any]: ...
    def resume(self, value: object) -> None: ...
    def fail(self, exception: BaseException) -> None: ...

@type_check_only
class Owner(TypedDict):
    agent: str
    subject: str
    acting_user: NotRequired[str]
    ak_session_id: str
    sandbox_session_id: str

@type_check_only
class ListedPackage(TypedDict):
    ecosystem: str
    name: str
    version: str
    purl: str | None
    hash: str
    folder: str
    index: str
    by_command: bool
    revoked: bool

@type_check_only
class ListedSandbox(TypedDict):
    id: str
    state: str
    provider: str
    deployment: str
    profile: str
    image: str | None
    owner: Owner | None
    used_at: str
    packages: list[ListedPackage]

def inventory(state_dir: Path, wanted: str | None) -> tuple[list[ListedSandbox], int]:
    """The sandboxes, and how many records could not be read. With `wanted`, only that package's releases are listed."""

def revocations(state_dir: Path) -> list[dict[str, str]]: ...
def revoke(state_dir: Path, ecosystem: str, specs: list[str], is_undo: bool) -> None:
    """Revoke `specs`, or no longer. It returns once every worker goes by that."""
