"""Runs adapters on an event loop of their own, so that a slow service holds nothing of the application's."""

import asyncio
import atexit
import contextlib
import importlib.util
import json
import os
import re
import threading
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

from ak_sandbox import _native

_BLOCKING_REQUESTS = 64
_CLOSE_TIMEOUT_SECONDS = 2


@dataclass
class Call:
    """What one request has beside its arguments. A method that finds a sandbox sets `sandbox`."""

    sandbox: Any
    content: bytes | None
    answers: _native.Answers


class Adapter:
    """Each public coroutine method of a subclass is a request that the core can make."""

    def submit(
        self,
        method: str,
        arguments: dict[str, object],
        sandbox: object,
        content: bytes | None,
        answers: _native.Answers,
    ) -> Future[None]:
        """Start a request. Cancelling the future abandons it."""
        request = self._run(method, arguments, Call(sandbox, content, answers))
        return asyncio.run_coroutine_threadsafe(request, _loop(os.getpid()))

    async def secret(self, call: Call, name: str) -> dict[str, str | None]:
        """The value that the host's secret provider has for `name`."""
        return {"value": await asyncio.to_thread(_host_secret, name)}

    async def _run(self, method: str, arguments: dict[str, object], call: Call) -> None:
        try:
            value = await getattr(self, method)(call, **arguments)
            call.answers.succeed(json.dumps(value or {"exit_code": 0}, default=str), call.sandbox)
        except Exception as error:
            call.answers.fail(json.dumps(_describe(error)), error)


def _host_secret(name: str) -> str | None:
    # The host's first 0.9 releases have no secret providers, and later ones raise for any other kind of name.
    if not importlib.util.find_spec("agentkernel.secret") or not re.fullmatch("[A-Z][A-Z0-9_]*", name):
        return None
    from agentkernel.secret import SecretManager

    return SecretManager.current().get(name, default=None)


def _describe(error: Exception) -> dict[str, Any]:
    response = getattr(error, "response", None)
    aws = response if isinstance(response, dict) else {}
    statuses = (
        getattr(error, "status_code", None),
        getattr(error, "status", None),
        aws.get("ResponseMetadata", {}).get("HTTPStatusCode"),
    )
    return {
        "classes": [base.__name__ for base in type(error).__mro__],
        "status": next((status for status in statuses if isinstance(status, int)), None),
        "code": aws.get("Error", {}).get("Code"),
        "message": str(error),
    }


# By process id, because a forked child does not have its parent's thread.
@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(_BLOCKING_REQUESTS, "ak-sandbox-sdk"))
    threading.Thread(target=loop.run_forever, name="ak-sandbox-sdk", daemon=True).start()
    return loop


def close_at_exit(close: Callable[[], Awaitable[None]]) -> None:
    """Close a client of the adapters' loop, once the work in flight has been killed through it."""
    process = os.getpid()

    async def closing() -> None:
        await close()

    def at_exit() -> None:
        if process == os.getpid():
            _native.shut_down()
            with contextlib.suppress(Exception):
                asyncio.run_coroutine_threadsafe(closing(), _loop(process)).result(_CLOSE_TIMEOUT_SECONDS)

    atexit.register(at_exit)


@contextlib.contextmanager
def extra(name: str) -> Iterator[None]:
    """Around the import of an adapter, name the extra that brings its SDK."""
    try:
        yield
    except ImportError as error:
        raise ImportError(f'this sandbox provider needs its SDK: pip install "ak-sandbox[{name}]"') from error
