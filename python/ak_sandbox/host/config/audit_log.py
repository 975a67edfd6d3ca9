"""The log that `sandbox.audit_log` names."""

import functools

from agentkernel.sandbox import Sandbox, SandboxProvider

from ak_sandbox import _native
from ak_sandbox._checks import worker_audit_context
from ak_sandbox.host.types import SandboxConfig
from ak_sandbox.permission import Requester

_open = functools.lru_cache(maxsize=16)(_native.AuditLog)


def of(config: SandboxConfig) -> _native.AuditLog | None:
    """The audit log, if `config` has one."""
    return _open(config.audit_log) if config.audit_log else None


def record_sandboxes(provider: SandboxProvider, profile: str, log: _native.AuditLog) -> None:
    """Have another party's provider record what it makes and removes, as ours do."""
    create, destroy = provider.create, provider.destroy

    def audit_context() -> _native.AuditContext:
        return worker_audit_context.get() or _native.AuditContext(log, Requester(profile, "", "", None))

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
