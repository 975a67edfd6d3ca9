"""Bounds the results that the embedded and thread flavors keep. The host keeps 1,024, whole."""

from collections.abc import Awaitable, Callable
from typing import cast

from agentkernel.sandbox import SandboxResult, SandboxTask
from agentkernel.sandbox.broker.base import BoundedCompletionStore, ExecutionRequest
from agentkernel.sandbox.broker.embedded import EmbeddedBroker
from agentkernel.sandbox.broker.thread import ThreadBroker

from ak_sandbox import replies
from ak_sandbox.host.patching import wrap
from ak_sandbox.host.types import Completion

_MAX_LARGE_BYTES = 32 * 1024 * 1024
# A result of up to this size is kept as it is, and one that must shrink is cut to about this.
_SMALL_BYTES = 32 * 1024


def _set(
    original: Callable[..., None], self: BoundedCompletionStore, task_id: str, completion: Completion
) -> None:
    """Past the bound, the oldest large results shrink. Dropping one would leave its task pending for ever."""
    original(self, task_id, completion)
    if replies.size(completion.result) <= _SMALL_BYTES:
        return
    total = 0
    for key, kept in reversed(list(self._items.items())):
        if (size := replies.size(kept.result)) > _SMALL_BYTES:
            total += size
            if total > _MAX_LARGE_BYTES and key in self._items:
                self._items[key] = replies.shrunk(cast(Completion, kept), _SMALL_BYTES // 2)


async def _submit(
    original: Callable[..., Awaitable[SandboxResult | SandboxTask]],
    self: EmbeddedBroker | ThreadBroker,
    request: ExecutionRequest,
    wait: float | None = None,
) -> SandboxResult | SandboxTask:
    """A result that has been delivered will not be polled for."""
    outcome = await original(self, request, wait)
    if isinstance(outcome, SandboxResult) and replies.size(outcome) > _SMALL_BYTES:
        await self.discard(request.task_id)
    return outcome


def hook() -> None:
    """Wrap the store, and both flavors."""
    wrap(BoundedCompletionStore, "set", _set)
    wrap(EmbeddedBroker, "submit", _submit)
    wrap(ThreadBroker, "submit", _submit)
