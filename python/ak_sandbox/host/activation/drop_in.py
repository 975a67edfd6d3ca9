"""Makes our providers and handles instances of the host's classes that they replace."""

from functools import partial
from types import ModuleType

from _ak_sandbox_autoload import when_imported
from ak_sandbox.providers import BY_TYPE
from ak_sandbox.providers.base import NativeProvider


def _register(provider: type[NativeProvider], module: ModuleType) -> None:
    for ours in (provider, provider.sandbox_class):
        if (theirs := getattr(module, ours.__name__, None)) is not None:
            theirs.register(ours)


def hook() -> None:
    """Register ours as virtual subclasses. Each of the host's modules needs its SDK, so none is imported."""
    for name, provider in BY_TYPE.items():
        when_imported(f"agentkernel.sandbox.providers.{name}", partial(_register, provider))
