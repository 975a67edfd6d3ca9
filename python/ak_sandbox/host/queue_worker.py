"""The `queue` flavor's worker."""

from collections.abc import Callable
from typing import Any

from agentkernel.sandbox import QueueBrokerWorker

from ak_sandbox.host import startup
from ak_sandbox.host.patching import wrap


def _validated_broker(original: Callable[..., Any], config: Any) -> Any:
    broker = original(config)
    startup.check(config)
    return broker


def hook() -> None:
    """Extend the worker."""
    wrap(QueueBrokerWorker, "_validated_broker", _validated_broker)
