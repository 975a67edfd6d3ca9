"""The audit log and the metrics, for what no engine records: a call that never reaches one, and another party's sandboxes."""

import contextlib
import functools
import time
from collections.abc import Iterator, Mapping

from agentkernel.sandbox import Sandbox, SandboxProvider

from ak_sandbox import _native, _telemetry
from ak_sandbox._hooks import engine_call
from ak_sandbox.deployment import profiles
from ak_sandbox.errors import CallInterruptedError
from ak_sandbox.permission import Requester

_open = functools.lru_cache(maxsize=16)(_native.AuditLog)


def log() -> _native.AuditLog | None:
    """The log that `sandbox.audit_log` names, if it names one."""
    target = profiles.sandbox_config().audit_log
    return _open(target) if target else None


def count(operation: str, who: Requester, outcome: str, seconds: float) -> None:
    """Add a call that has ended to the metrics. A profile that a model made up must not become a series of its own."""
    profile = who.profile if who.profile in profiles.sandbox_config().profiles else ""
    _telemetry.count_call(operation, profile, outcome, seconds)


def record(
    operation: str,
    payload: Mapping[str, object],
    who: Requester,
    error: BaseException,
    subject: str | None = None,
    seconds: float = 0,
) -> None:
    """Record a call that has ended with `error`."""
    outcome = _native.AuditContext(log(), who, subject).record(operation, payload, error, seconds)
    count(operation, who, outcome, seconds)


@contextlib.contextmanager
def refusals(operation: str, payload: Mapping[str, object], who: Requester) -> Iterator[None]:
    """Record a call only if the block raises."""
    began = time.monotonic()
    try:
        yield
    except BaseException as error:
        record(operation, payload, who, error, seconds=time.monotonic() - began)
        raise


def record_interruption(operation: str, payload: Mapping[str, object], who: Requester, cause: str) -> str:
    """Record a call that has no result and is not run again. Return what its caller is told."""
    message = f"the call was interrupted; it may have run, in whole or in part, so look at its effects before you repeat it ({cause})"
    record(operation, payload, who, CallInterruptedError(message))
    return message


def record_sandboxes(provider: SandboxProvider, profile: str) -> None:
    """Have another party's provider record what it makes and removes, as ours do."""
    create = provider.create
    destroy = provider.destroy

    def audit_context() -> _native.AuditContext:
        within = engine_call.get()
        return (
            within.audit_context if within else _native.AuditContext(log(), Requester(profile, "", "", None))
        )

    @functools.wraps(create)
    async def recorded_create(**access: object) -> Sandbox:
        sandbox = await create(**access)  # type: ignore[arg-type]
        audit_context().created(sandbox.id)
        return sandbox

    @functools.wraps(destroy)
    async def recorded_destroy(sandbox_id: str) -> None:
        await destroy(sandbox_id)
        audit_context().removed(sandbox_id)

    vars(provider).update(create=recorded_create, destroy=recorded_destroy)
