"""The host's types as they are after activation. At run time each name is the host's own class, and a type checker also
sees what activation adds to it.
"""

from typing import TYPE_CHECKING, Any, ClassVar, cast

from agentkernel import sandbox
from agentkernel.core import config
from agentkernel.sandbox.broker import base, worker

from ak_sandbox.config import PolicyKeys, ProfileKeys, SandboxKeys
from ak_sandbox.model import CompletionFields, PolicyFields, ResultFields, SessionFields

# The one operation that the host lacks.
INSTALL_PROJECT = cast(base.BrokerOperation, "install_project")

if TYPE_CHECKING:

    class PolicyConfig(PolicyKeys, config._SandboxPolicyConfig): ...

    class ProfileConfig(ProfileKeys, config._SandboxProfileConfig):
        policy: PolicyConfig

    class SandboxConfig(SandboxKeys, config._SandboxConfig):
        profiles: dict[str, ProfileConfig]  # type: ignore[assignment]

    class Policy(PolicyFields, sandbox.SandboxPolicy): ...

    class Result(ResultFields, sandbox.SandboxResult): ...

    class Session(SessionFields, sandbox.SandboxSession): ...

    class Completion(CompletionFields, base.ExecutionCompletion):
        result: Result | None = None

    class Manager(sandbox.ExecutionManager):
        _config: SandboxConfig

        async def execute(self, **options: Any) -> sandbox.SandboxResult | sandbox.SandboxTask: ...

        async def install_packages(
            self, packages: list[str], **options: Any
        ) -> Result | sandbox.SandboxTask: ...

        async def install_project(self, path: str = ".", **options: Any) -> Result | sandbox.SandboxTask: ...

    class WorkerCore(worker.BrokerWorkerCore):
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
