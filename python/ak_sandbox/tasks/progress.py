"""What a look at a task asks for, and what it finds."""

from dataclasses import dataclass
from typing import Any, Literal

from agentkernel.sandbox import SandboxTask
from pydantic import BaseModel

from ak_sandbox.running_calls import CANCELLED

type Status = Literal["pending", "succeeded", "failed", "timed_out", "cancelled"]


class Window(BaseModel):
    """Which part of the output is wanted. `src/reply/page.rs` has the meanings."""

    offset: int | None
    seen: int
    limit: int

    def has_news(self, size: int) -> bool:
        """Whether output of `size` bytes ends a wait. One who asks for the end waits for that."""
        start = self.seen if self.offset is None else self.offset
        return 0 <= start < size


@dataclass(frozen=True, kw_only=True)
class TaskProgress:
    """How a task is doing, with a part of its output. Offsets count bytes from the start of that."""

    task_id: str
    status: Status
    sandbox_session_id: str
    progress: str | None = None
    # Both streams, in the order that they came.
    output: str | None = None
    next_offset: int | None = None
    # The bytes that were passed over before `output`, and those that follow it.
    skipped: int = 0
    remaining: int = 0
    # The host's `result_summary`, once it has ended.
    result: dict[str, Any] | None = None
    notice: str | None = None

    @classmethod
    def of(cls, task: SandboxTask, **fields: Any) -> "TaskProgress":
        """That of `task`, with more `fields`."""
        is_cancelled = (task.result_summary or {}).get("error") == CANCELLED
        return cls(
            task_id=task.task_id,
            status="cancelled" if is_cancelled else task.status,
            sandbox_session_id=task.sandbox_session_id,
            result=None if is_cancelled else task.result_summary,
            **fields,
        )
