"""Records each call, in the audit log and in the application's metrics."""

import asyncio
import contextlib
import time
from collections.abc import Iterator, Mapping
from types import TracebackType
from typing import Self

from agentkernel.sandbox import SandboxResult

from ak_sandbox import _native, _telemetry
from ak_sandbox.errors import SandboxError, SandboxPermissionDeniedError, SandboxTimeoutError
from ak_sandbox.host.config import audit_log, profiles
from ak_sandbox.permission import Requester

# The key of a payload that has what its sender has had approved. Without it, the worker asks.
APPROVED = "approved"


class CallInterruptedError(SandboxError):
    """A call has no result, since the process that had it has stopped."""


_OUTCOMES = {
    SandboxPermissionDeniedError: "denied",
    SandboxTimeoutError: "timed_out",
    asyncio.CancelledError: "cancelled",
    ValueError: "rejected",
}


class AuditEntry:
    """One call, which is recorded when the block is left with an error or with `result` set."""

    def __init__(
        self,
        operation: str,
        payload: Mapping[str, object],
        who: Requester,
        subject: str | None,
        began: float,
    ) -> None:
        config = profiles.sandbox_config()
        self.log = audit_log.of(config)
        self.audit_context = _native.AuditContext(self.log, who, subject)
        self.result: SandboxResult | None = None
        self.sandbox_id: str | None = None
        self._operation, self._payload, self._began = operation, payload, began
        # A name that a model made up must not become a series of its own.
        self._profile = who.profile if who.profile in config.profiles else ""

    def progress(self) -> str:
        """How far the call has got."""
        return "; ".join(
            filter(None, (f"running for {time.monotonic() - self._began:.0f} s", self.audit_context.progress))
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        seconds, outcome, payload = time.monotonic() - self._began, self._outcome(error), self._payload
        _telemetry.count_call(self._operation, self._profile, outcome, seconds)
        if self.log is None:
            return
        is_program = self._operation.startswith(("execute_", "install_"))
        # Only the message of a denial or an interruption is sure to hold no code and no output.
        names = {
            "sandbox_id": self.sandbox_id,
            "error": error and type(error).__name__,
            "reason": str(error) if outcome == "denied" or isinstance(error, CallInterruptedError) else None,
        }
        self.audit_context.note(
            self.result.exit_code if self.result and is_program else None, list(names.items())
        )
        if self._operation == "download_file" and self.result and self.result.output_files:
            payload = {**payload, "content": self.result.output_files[0].content}
        # What the approver is about to be asked of a project, or has approved.
        needed, approved = getattr(self.result, "needs_approval", None), payload.get(APPROVED)
        if isinstance(about := (needed.ecosystem, needed.packages) if needed else approved, tuple | list):
            payload = {**payload, **dict(zip(("ecosystem", "packages"), about, strict=False))}
        self.audit_context.finish(self._operation, payload, outcome, seconds)

    def _outcome(self, error: BaseException | None) -> str:
        if error is not None or self.result is None:
            return next((word for kind, word in _OUTCOMES.items() if isinstance(error, kind)), "failed")
        if getattr(self.result, "needs_approval", None):
            return "needs_approval"
        return "failed" if self.result.exit_code else "succeeded"


@contextlib.contextmanager
def refusals(
    operation: str, payload: Mapping[str, object], who: Requester, subject: str | None = None
) -> Iterator[None]:
    """Record a call only if the block raises."""
    began = time.monotonic()
    try:
        yield
    except BaseException:
        with AuditEntry(operation, payload, who, subject, began):
            raise


def record_interruption(operation: str, payload: Mapping[str, object], who: Requester, cause: str) -> str:
    """Record a call that has no result and is not run again. Return what its caller is told."""
    message = f"the call was interrupted; it may have run, in whole or in part, so look at its effects before you repeat it ({cause})"
    with contextlib.suppress(CallInterruptedError), refusals(operation, payload, who):
        raise CallInterruptedError(message)
    return message
