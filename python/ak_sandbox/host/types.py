"""The host's types as they are after activation.

At run time each name is the host's own class. A type checker also sees what activation adds to it.
"""

from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, cast

from agentkernel import sandbox
from agentkernel.core import config
from agentkernel.sandbox.broker import base, worker

from ak_sandbox.config import PolicyKeys
from ak_sandbox.model import CompletionFields, PolicyFields, ResultFields, SessionFields

# The one operation that the host lacks.
INSTALL_PROJECT = cast(base.BrokerOperation, "install_project")


class Mistake(NamedTuple):
    """A key of the config that would have no effect. One that `is_stale` was not meant to restrict anything."""

    path: tuple[Any, ...]
    problem: str
    is_stale: bool = False


if TYPE_CHECKING:

    class PolicyConfig(PolicyKeys, config._SandboxPolicyConfig):
        """A profile's `policy` block."""

    class ProfileConfig(config._SandboxProfileConfig):
        """One entry of `sandbox.profiles`."""

        policy: PolicyConfig

    class SandboxConfig(config._SandboxConfig):
        """The `sandbox` block."""

        deployment: str | None = None
        audit_log: str | None = None
        # Whether it was written for the stock host alone, so that a stale key is only a warning.
        is_stock: bool = False
        stale_keys: tuple[Mistake, ...] = ()
        profiles: dict[str, ProfileConfig]  # type: ignore[assignment]

    class Policy(PolicyFields, sandbox.SandboxPolicy):
        """The policy that a request carries."""

    class Result(ResultFields, sandbox.SandboxResult):
        """What a call returns."""

    class Session(SessionFields, sandbox.SandboxSession):
        """A sandbox session, as a request and its completion carry it."""

    class Completion(CompletionFields, base.ExecutionCompletion):
        """What a worker sends back."""

        result: Result | None = None

    class Manager(sandbox.ExecutionManager):
        """The agent's side of every call."""

        _config: SandboxConfig

        async def install_packages(
            self,
            packages: list[str],
            *,
            ecosystem: str = "python",
            profile: str | None = None,
            sandbox_session_id: str | None = None,
            wait: float | None = None,
        ) -> Result | sandbox.SandboxTask:
            """Install packages into a sandbox session."""

        async def install_project(
            self,
            path: str = ".",
            *,
            ecosystem: str | None = None,
            groups: list[str] | None = None,
            profile: str | None = None,
            sandbox_session_id: str | None = None,
            wait: float | None = None,
        ) -> Result | sandbox.SandboxTask:
            """Install what a project in a sandbox session's workspace needs."""

    class WorkerCore(worker.BrokerWorkerCore):
        """The worker's side of every call."""

        BACKSTOP_GRACE_SECONDS: ClassVar[float]

else:
    PolicyConfig = config._SandboxPolicyConfig
    ProfileConfig = config._SandboxProfileConfig
    SandboxConfig = config._SandboxConfig
    Policy = sandbox.SandboxPolicy
    Result = sandbox.SandboxResult
    Session = sandbox.SandboxSession
    Completion = base.ExecutionCompletion
    Manager = sandbox.ExecutionManager
    WorkerCore = worker.BrokerWorkerCore
