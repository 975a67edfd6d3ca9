"""What the installed host has of its own. From 0.10 it has the contract, and ours then extends that.

This module is imported before activation changes anything, and asks for names, never for a version.
"""

import importlib
import importlib.util

from agentkernel.core import config
from agentkernel.sandbox import ExecutionManager, SandboxPolicy
from pydantic import BaseModel

# The keys of each of the host's config models, as it defines them.
KEYS: dict[type[BaseModel], frozenset[str]] = {
    model: frozenset(model.model_fields)
    for name, model in vars(config).items()
    if name.startswith("_Sandbox") and isinstance(model, type) and issubclass(model, BaseModel)
}


def own_class(module: str, name: str) -> type | None:
    """The host's class `name` in `agentkernel.sandbox.<module>`, if it has one."""
    path = f"agentkernel.sandbox.{module}"
    found = getattr(importlib.import_module(path), name, None) if importlib.util.find_spec(path) else None
    return found if isinstance(found, type) else None


def block_keys(type_name: str) -> frozenset[str]:
    """The keys that the host's own provider of that type reads."""
    field = config._SandboxProfileConfig.model_fields.get(type_name)
    members = getattr(field and field.annotation, "__args__", ())
    return next((KEYS[model] for model in members if model in KEYS), frozenset())


def policy_of(profile: BaseModel) -> SandboxPolicy:
    """The policy that the requests of `profile` carry."""
    return ExecutionManager._policy_from(profile)


def is_loaded(sandbox: BaseModel) -> bool:
    """Whether `sandbox` is the block that the host has now. Asking loads nothing."""
    return getattr(config.AKConfig._instance, "sandbox", None) is sandbox
