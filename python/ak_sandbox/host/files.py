"""Has the host bring attachments to the sandbox, and serve shared files."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from agentkernel.core.hooks import PreHook
from agentkernel.core.runtime import Runtime

from _ak_sandbox_autoload import when_imported
from ak_sandbox.deployment import profiles
from ak_sandbox.files.attachments import AttachmentsHook
from ak_sandbox.host.patching import wrap


def _get_system_pre_hooks(original: Callable[..., list[PreHook]], cls: type[Runtime]) -> list[PreHook]:
    """Ours comes after the input guardrail, and before the multimodal hook takes the files away."""
    guardrail, *others = original(cls)
    return [guardrail, *([AttachmentsHook()] if profiles.sandbox_config().attachments else []), *others]


def _build_app(original: Callable[..., object], cls: Any, *arguments: object, **keywords: object) -> object:
    from ak_sandbox.files.route import router

    if profiles.sandbox_config().attachments and not any(known is router for known in cls._custom_routers):
        cls.add(router)
    return original(cls, *arguments, **keywords)


def _extend(http: ModuleType) -> None:
    wrap(http.RESTAPI, "build_app", _build_app)


def hook() -> None:
    """Add the hook, and the route once the application imports the API, which needs FastAPI."""
    wrap(Runtime, "_get_system_pre_hooks", _get_system_pre_hooks)
    when_imported("agentkernel.api.http", _extend)
