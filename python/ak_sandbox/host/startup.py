"""What is checked and warned of before the first request."""

import logging
import weakref
from typing import Any

from agentkernel.pipeline.transport.base import QueueTransportFactory
from agentkernel.sandbox.broker.worker import BrokerWorkerCore

from ak_sandbox import _native
from ak_sandbox.host import profiles
from ak_sandbox.rules import PackageSpecRuleFactory

_log = logging.getLogger("ak.sandbox")

# The host's own default, in a module that cannot be imported without the Kafka client.
_KAFKA_POLL_INTERVAL_MS = 900_000

# Tools are built several times for each agent, but a config is warned of once.
_warned: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def check(config: Any) -> None:
    """Resolve the operator's rules, and log each profile's warnings."""
    PackageSpecRuleFactory.validate_config(config)
    if id(config) not in _warned:
        _warned[id(config)] = config
        for typo in getattr(config, "typos", ()):
            _log.warning("Sandbox config: %s", typo.message)
        for name, profile in config.profiles.items():
            for warning in warnings(config, profile):
                _log.warning("Sandbox profile '%s': %s", name, warning)


def warnings(config: Any, profile: Any) -> list[str]:
    """What the operator should know of one profile. Each entry names its remedy."""
    found = _native.profile_warnings(profiles.to_json(profile))
    window = _redelivery_window(config.broker)
    if window is not None and profile.policy.package_install is not None:
        key, seconds = window
        limit = _native.effective_timeout(profile.policy.model_dump_json(), "install_packages")
        core: Any = BrokerWorkerCore
        if (longest := limit + core.BACKSTOP_GRACE_SECONDS) > seconds:
            found.append(
                f"an install may take {longest:g} s with the backstop, but the queue delivers it again after "
                f"{seconds:g} s, so it could run twice; raise sandbox.broker.queue.{key}, or lower the install's timeout"
            )
    return found


def _redelivery_window(broker: Any) -> tuple[str, float] | None:
    """The key and the seconds. SQS keeps its window in the queue's own settings, out of sight."""
    if broker.flavor != "queue" or broker.queue is None:
        return None
    transport = QueueTransportFactory.resolve_type(broker.queue)
    block: Any = getattr(broker.queue, transport, None)
    if transport == "kafka":
        milliseconds = getattr(block, "client_config", {}).get(
            "max.poll.interval.ms", _KAFKA_POLL_INTERVAL_MS
        )
        return "kafka.client_config's max.poll.interval.ms", float(milliseconds) / 1000
    if transport in ("nats", "in_memory"):
        return f"{transport}.ack_wait", getattr(block, "ack_wait", 300.0)
    return None
