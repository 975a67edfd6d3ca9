"""The calls that this process's worker is running, which can be followed and cancelled."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from agentkernel.sandbox.broker.base import ExecutionRequest
from agentkernel.sandbox.errors import SandboxError

from ak_sandbox import _native

# The error of a task that was cancelled, for which the host has no status.
CANCELLED = "the task was cancelled"
_MAX_ENDED = 32


class RunningCall:
    """One of them. Its methods may be called from any thread."""

    def __init__(self, audit_context: _native.AuditContext) -> None:
        self.audit_context = audit_context
        self.is_cancelled = self.has_ended = False
        self._began = time.monotonic()
        self._task = asyncio.current_task()

    def progress(self) -> str:
        """How far it has got."""
        running = f"running for {time.monotonic() - self._began:.0f} s"
        return "; ".join(filter(None, (running, self.audit_context.progress)))

    def cancel(self) -> None:
        """Have it kill its work and fail, unless it has ended."""
        if task := self._task:
            with contextlib.suppress(RuntimeError):
                task.get_loop().call_soon_threadsafe(self._cancel)

    def _cancel(self) -> None:
        if self._task and not self.is_cancelled:
            self.is_cancelled = True
            self._task.cancel()


# By their task ids.
in_flight: dict[str, RunningCall] = {}
# The latest of those that had become tasks, whose output may still be asked for.
_ended: dict[str, RunningCall] = {}


def find(task_id: str) -> RunningCall | None:
    """The call, if it is running here or has lately."""
    return in_flight.get(task_id) or _ended.get(task_id)


@contextlib.contextmanager
def running(request: ExecutionRequest, audit_context: _native.AuditContext) -> Iterator[None]:
    """Around a worker's work on `request`."""
    call = in_flight[request.task_id] = RunningCall(audit_context)
    try:
        yield
    except asyncio.CancelledError:
        if call.is_cancelled and call._task and not call._task.uncancel():
            raise SandboxError(CANCELLED) from None
        raise
    finally:
        call._task, call.has_ended = None, True
        if request.wait_deadline is not None and time.time() >= request.wait_deadline:
            _ended[request.task_id] = call
            for oldest in list(_ended)[:-_MAX_ENDED]:
                _ended.pop(oldest, None)
        in_flight.pop(request.task_id, None)
