"""Lets smolagents have the sandbox's tools. It takes no coroutine, so on the stock host its agents cannot start."""

import asyncio
import contextvars
import functools
import inspect
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from types import ModuleType
from typing import Any

from _ak_sandbox_autoload import when_imported
from ak_sandbox.host.patching import assign, wrap


class _InCallersContext(ThreadPoolExecutor):
    """A `CodeAgent` runs its code in a thread, which would otherwise have no conversation, and so no sandbox session."""

    def submit[T](self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        return super().submit(contextvars.copy_context().run, function, *arguments, **keywords)


def _wrap(original: Callable[..., Any], cls: type, func: Callable[..., Any]) -> Any:
    if not inspect.iscoroutinefunction(func):
        return original(cls, func)

    def call(*arguments: Any, **keywords: Any) -> Any:
        return asyncio.run(func(*arguments, **keywords))

    # smolagents reads the source of whatever is wrapped.
    del functools.update_wrapper(call, func).__wrapped__
    vars(call)["__signature__"] = inspect.signature(func)
    return original(cls, call)


def _extend(adapter: ModuleType) -> None:
    wrap(adapter.SmolagentsToolBuilder, "_wrap", _wrap)
    when_imported(
        "smolagents.local_python_executor",
        lambda executor: assign(executor, ThreadPoolExecutor=_InCallersContext),
    )


def hook() -> None:
    """Extend the host's adapter, once the application imports it."""
    when_imported("agentkernel.framework.smolagents.smolagents", _extend)
