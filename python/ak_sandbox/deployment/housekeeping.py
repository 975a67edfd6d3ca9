"""What a worker does unasked: it fills the warm pools, and removes the sandboxes that nobody came back to."""

import asyncio
import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Iterable

from agentkernel.sandbox.factory import SandboxProviderFactory

from ak_sandbox import _native
from ak_sandbox.deployment import profiles
from ak_sandbox.host import stock
from ak_sandbox.host.types import ProfileConfig, SandboxConfig
from ak_sandbox.providers.base import NativeProvider
from ak_sandbox.providers.container import ContainerProvider
from ak_sandbox.rules import provider_key

_log = logging.getLogger("ak.sandbox")

_FIRST_INTERVAL = 10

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
        intervals = {
            name: _native.search_interval(profile.idle_timeout) for name, profile in self._profiles.items()
        }
        # The first search is soon, for what an earlier deployment has left.
        due = {
            name: time.monotonic() + min(interval, _FIRST_INTERVAL) for name, interval in intervals.items()
        }
        while not self._stopped.wait(min(due.values()) - time.monotonic()):
            if not stock.is_loaded(self.config):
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
                stock.policy_of(profile),
                profile.idle_timeout,
                list(self.config.profiles),
                spared,
            )


def _is_ours_to_remove(profile: ProfileConfig) -> bool:
    provider = profiles.provider_class(profile)
    return bool(provider and provider._lists_sandboxes and profile.environment == "managed")


_without_pools: list[SandboxConfig] = []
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
            _start_pools(config)


def leave_out_pools(config: SandboxConfig) -> None:
    """Start no pools for `config`, whose process uses one sandbox and exits."""
    _without_pools[:] = [config]


def _start_pools(config: SandboxConfig) -> None:
    """A provider that cannot be built is left to fail its calls."""
    for name, profile in config.profiles.items():
        if not provider_key(profile, "warm_pool") or any(config is other for other in _without_pools):
            continue
        try:
            if isinstance(provider := SandboxProviderFactory.get(name), ContainerProvider):
                provider.warm(stock.policy_of(profile))
        except Exception as error:
            _log.warning("Sandbox profile '%s' has no warm pool: %s", name, error)


def start_unless_queued(config: SandboxConfig) -> None:
    """Start the thread if this process is its own worker. An agent on a queue has no sandboxes."""
    if config.broker.flavor in ("embedded", "thread"):
        start(config)


@atexit.register
def _stop(wait: float = 2) -> None:
    """A daemon thread must not be inside the core when the interpreter exits."""
    if _current is not None:
        _current.stop(wait)
