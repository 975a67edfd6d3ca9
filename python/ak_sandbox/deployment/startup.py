"""What is checked and warned of before the first request."""

import logging
import weakref

from agentkernel.pipeline.transport.base import QueueTransportFactory

from ak_sandbox import _native, approval
from ak_sandbox.deployment import audit, checks, loading, profiles
from ak_sandbox.errors import SandboxConfigError
from ak_sandbox.host import compat_check
from ak_sandbox.host.types import ProfileConfig, SandboxConfig, WorkerCore
from ak_sandbox.rules import PackageSpecRuleFactory

_log = logging.getLogger("ak.sandbox")

# The host's own default, in a module that cannot be imported without the Kafka client.
_KAFKA_POLL_INTERVAL_MS = 900_000

# Tools are built several times for each agent, but a config is warned of once.
_checked: weakref.WeakValueDictionary[int, SandboxConfig] = weakref.WeakValueDictionary()


def check(config: SandboxConfig) -> None:
    """Resolve the operator's classes, try the audit log and `state_dir`, and log each profile's warnings."""
    PackageSpecRuleFactory.validate_config(config)
    if id(config) in _checked:
        return
    profiles.retry_imports()
    for name, profile in config.profiles.items():
        try:
            checks.check(profile)
            load_approver(profile)
        except SandboxConfigError as error:
            raise SandboxConfigError(f"sandbox profile '{name}': {error}") from error
    stale_keys = loading.stale_keys(config)
    if log := audit.log():
        log.require()
    if config.state_dir:
        _native.require_state_dir(config.state_dir)
    _checked[id(config)] = config
    if changed := compat_check.warning():
        _log.warning("Sandbox host: %s", changed)
    for warning in stale_keys:
        _log.warning("Sandbox config: %s", warning)
    for name, profile in config.profiles.items():
        for warning in warnings(config, profiles.enforcement(profile)):
            _log.warning("Sandbox profile '%s': %s", name, warning)


def load_approver(profile: ProfileConfig) -> None:
    """Raise `SandboxConfigError` if the profile has an approver that does not load."""
    if (install := profile.policy.package_install) and install.approver:
        approval.load(install.approver)


def warnings(config: SandboxConfig, enforcement: _native.Enforcement) -> list[str]:
    """What the operator should know of one profile. Each entry names its remedy."""
    return enforcement.warnings(_redelivery_window(config), WorkerCore.BACKSTOP_GRACE_SECONDS)


def _redelivery_window(config: SandboxConfig) -> tuple[str, float] | None:
    """The key and the seconds. SQS keeps its window in the queue's own settings, out of sight."""
    broker = config.broker
    if broker.flavor != "queue" or broker.queue is None:
        return None
    transport = QueueTransportFactory.resolve_type(broker.queue)
    block: object = getattr(broker.queue, transport, None)
    if transport == "kafka":
        milliseconds = getattr(block, "client_config", {}).get(
            "max.poll.interval.ms", _KAFKA_POLL_INTERVAL_MS
        )
        return "kafka.client_config's max.poll.interval.ms", float(milliseconds) / 1000
    if transport in ("nats", "in_memory"):
        return f"{transport}.ack_wait", getattr(block, "ack_wait", 300.0)
    return None
