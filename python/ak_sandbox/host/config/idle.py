"""Removes the sandboxes that nobody came back to, from a thread of the worker's."""

import asyncio
import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable

from agentkernel.core.config import AKConfig
from agentkernel.sandbox import ExecutionManager
from agentkernel.sandbox.factory import SandboxProviderFactory

from ak_sandbox.host.config import pools, profiles
from ak_sandbox.host.types import ProfileConfig, SandboxConfig
from ak_sandbox.providers.base import NativeProvider
from ak_sandbox.rules import provider_key

_log = logging.getLogger("ak.sandbox")

_SHORTEST_INTERVAL, _FIRST_INTERVAL, _LONGEST_INTERVAL = 1, 10, 60

type Spared = Callable[[], Iterable[str]]


class _Remover:
    def __init__(self, config: SandboxConfig, spared: Spared) -> None:
        self.config, self.process, self._spared = config, os.getpid(), spared
        self._stopped, self._failing = threading.Event(), set[str]()
        self._thread = threading.Thread(target=self._run, name="ak-sandbox-idle", daemon=True)
        self._profiles = {
            name: profile for name, profile in config.profiles.items() if _is_ours_to_remove(profile)
        }
        if self._profiles:
            self._thread.start()

    def stop(self, wait: float) -> None:
        self._stopped.set()
        if self.process == os.getpid() and self._thread.is_alive():
            self._thread.join(wait)

    def _run(self) -> None:
        intervals = {name: _interval(profile.idle_timeout) for name, profile in self._profiles.items()}
        # The first search is soon, for what an earlier deployment has left.
        due = {
            name: time.monotonic() + min(interval, _FIRST_INTERVAL) for name, interval in intervals.items()
        }
        while not self._stopped.wait(min(due.values()) - time.monotonic()):
            if getattr(AKConfig._instance, "sandbox", None) is not self.config:
                return
            name = min(due, key=due.__getitem__)
            try:
                asyncio.run(self._remove(name))
                self._failing.discard(name)
            except Exception as error:
                if name not in self._failing and not self._stopped.is_set():
                    self._failing.add(name)
                    _log.warning(
                        "Sandbox profile '%s': idle sandboxes cannot be looked for, and will be again: %s",
                        name,
                        error,
                    )
            due[name] = time.monotonic() + intervals[name]

    async def _remove(self, name: str) -> None:
        provider, profile = SandboxProviderFactory.get(name), self._profiles[name]
        targets = (provider_key(other, "attach_to") for other in self.config.profiles.values())
        spared = [*map(str, filter(None, targets)), *self._spared()]
        if isinstance(provider, NativeProvider):
            await provider.remove_idle(
                ExecutionManager._policy_from(profile),
                profile.idle_timeout,
                list(self.config.profiles),
                spared,
            )


def _interval(idle_timeout: int) -> float:
    """A profile whose own sandboxes never expire is still searched, for strays."""
    return (
        min(max(idle_timeout / 4, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
        if idle_timeout > 0
        else _LONGEST_INTERVAL
    )


def _is_ours_to_remove(profile: ProfileConfig) -> bool:
    provider = profiles.provider_class(profile)
    return bool(provider and provider._lists_sandboxes and profile.environment == "managed")


_lock = threading.Lock()
_current: _Remover | None = None


def start(config: SandboxConfig, spared: Spared = tuple) -> None:
    """Start the thread and the pools, unless this process has them for `config`. `spared` gives the ids to leave alone."""
    global _current
    if _current is not None and _current.config is config and _current.process == os.getpid():
        return
    with _lock:
        if _current is None or _current.config is not config or _current.process != os.getpid():
            _stop(0)
            _current = _Remover(config, spared)
            pools.start(config)


def start_unless_queued(config: SandboxConfig) -> None:
    """Start the thread if this process is its own worker. An agent on a queue has no sandboxes."""
    if config.broker.flavor in ("embedded", "thread"):
        start(config)


@atexit.register
def _stop(wait: float = 2) -> None:
    """A daemon thread must not be inside the core when the interpreter exits."""
    if _current is not None:
        _current.stop(wait)
