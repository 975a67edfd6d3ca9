"""The host as the command line uses it: with no application, no agent and no queue."""

import contextlib
import os
import sys
import uuid
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import cast

from agentkernel.core.base import Session
from agentkernel.core.config import AKConfig
from agentkernel.sandbox import ExecutionManager

from ak_sandbox.deployment import housekeeping, profiles
from ak_sandbox.errors import SandboxConfigError
from ak_sandbox.host.activation import activate
from ak_sandbox.host.provider_config import config_path
from ak_sandbox.host.types import Manager, SandboxConfig


def load(path: Path | None, *, fallback: Callable[[], object] | None = None) -> SandboxConfig:
    """The `sandbox` block, loaded as the application in this directory would load it. `fallback` gives one where there is none."""
    if path is not None:
        os.environ[AKConfig.yaml_file_env_var] = str(path)
    sys.path.append(os.getcwd())  # For the operator's rules and providers.
    activate()
    AKConfig.warn_if_missing = False
    config = AKConfig.get()
    if not config.sandbox.enabled:
        if fallback is None or config_path().exists():
            raise SandboxConfigError(
                f"no sandbox is enabled by {config_path()} or the AK_ variables; "
                "set sandbox.enabled: requires-ak-sandbox, or name the file with --config"
            )
        config.sandbox = SandboxConfig.model_validate(fallback())
    housekeeping.leave_out_pools(profiles.sandbox_config())
    return profiles.sandbox_config()


@contextlib.asynccontextmanager
async def throwaway_manager(config: SandboxConfig, name: str) -> AsyncIterator[Manager]:
    """A manager that runs profile `name` in this process, in one sandbox that is then destroyed."""
    config.broker.flavor = "embedded"
    profile = profiles.named(config, name)
    # Whoever can run this can read the config, and is no agent that `access` could name.
    profile.scope, profile.access = "per_session", None
    manager = cast(Manager, ExecutionManager.get())
    async with Session(f"ak-sandbox-run-{uuid.uuid4().hex}"):
        try:
            yield manager
        finally:
            await manager.destroy_session(f"default:{name}")
