"""Hooks ak-sandbox into the host, once."""

import threading

from ak_sandbox.deployment import log_filters, shutdown
from ak_sandbox.host import compat_check, config_keys, factory, files, smolagents, tools
from ak_sandbox.host.activation import contract, drop_in, exports, late_activation, models
from ak_sandbox.host.broker import completions, manager, replies, thread_broker, worker
from ak_sandbox.host.queue import client as queue_client
from ak_sandbox.host.queue import worker as queue_worker

_HOOKS = (
    models,
    config_keys,
    exports,
    drop_in,
    log_filters,
    factory,
    manager,
    worker,
    thread_broker,
    completions,
    queue_client,
    queue_worker,
    shutdown,
    replies,
    tools,
    files,
    smolagents,
    contract,
)

_lock = threading.RLock()
_hooked = False
_caught_up = False


def activate() -> None:
    """Activate ak-sandbox where `.pth` files are not read, as under `pip install --target`.

    Calling it again does nothing. It may come after the config has loaded, but raises
    `SandboxConfigError` if an agent that should have the install tool has already been built.
    """
    global _caught_up
    with _lock:
        if not _caught_up:
            _hook()
            late_activation.catch_up()
            _caught_up = True


def activate_fresh_host() -> None:
    """Activate on a host that has only just been imported, so has nothing to catch up on."""
    global _caught_up
    with _lock:
        _hook()
        _caught_up = True


def _hook() -> None:
    global _hooked
    if not _hooked:
        compat_check.check()
        for module in _HOOKS:
            module.hook()
        _hooked = True
