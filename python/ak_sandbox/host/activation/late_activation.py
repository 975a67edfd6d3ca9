"""Brings what the application made before `activate()` up to date."""

import gc
from typing import cast

from agentkernel.core.base import Agent
from agentkernel.core.config import AKConfig
from agentkernel.core.tool import SystemToolFactory
from agentkernel.sandbox.factory import SandboxProviderFactory
from pydantic import BaseModel

from ak_sandbox.deployment import profiles
from ak_sandbox.errors import SandboxConfigError
from ak_sandbox.host import config_keys
from ak_sandbox.host.activation import models
from ak_sandbox.host.types import SandboxConfig


def catch_up() -> None:
    """Give older model instances the new fields, and refuse agents that lack the tool."""
    extensions = models.EXTENSIONS | config_keys.EXTENSIONS
    agents: list[Agent] = []
    for instance in gc.get_objects():
        # By type alone: `isinstance` would wake lazy proxies.
        for base in type(instance).__mro__:
            if base is Agent:
                agents.append(instance)
            elif base in extensions:
                for name, field in extensions[base].model_fields.items():
                    vars(instance).setdefault(name, field.get_default(call_default_factory=True))
    SandboxProviderFactory._reset()
    if AKConfig._instance is None:
        return
    sandbox = profiles.sandbox_config()
    # The stock models dropped our keys, so they are read again.
    fresh = cast(SandboxConfig, AKConfig().sandbox)
    for key in config_keys.EXTENSIONS[SandboxConfig].model_fields:
        setattr(sandbox, key, getattr(fresh, key))
    for name, profile in fresh.profiles.items():
        if name in sandbox.profiles:
            _copy_new_keys(profile, sandbox.profiles[name])
    if sandbox.enabled and profiles.permits_installs(sandbox):
        for agent in agents:
            if SystemToolFactory._agent_allowed(sandbox, agent.name):
                raise SandboxConfigError(
                    f"agent '{agent.name}' was built before ak_sandbox.activate(), so it lacks "
                    "ak-sandbox's install tools; call activate() before any agent is built"
                )


def _copy_new_keys(fresh: BaseModel, loaded: BaseModel) -> None:
    for name, part in fresh:
        extension, target = config_keys.EXTENSIONS.get(type(part)), getattr(loaded, name)
        if extension is not None and target is not None:
            for key in extension.model_fields:
                setattr(target, key, getattr(part, key))
