"""A request's course through `BrokerWorkerCore`, which every broker flavor drives."""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from typing import Any

from agentkernel.sandbox import Sandbox, SandboxFile, SandboxProvider, SandboxResult, SandboxSession
from agentkernel.sandbox.broker.base import ExecutionRequest
from agentkernel.sandbox.broker.worker import BrokerWorkerCore
from agentkernel.sandbox.factory import SandboxProviderFactory

from ak_sandbox import legacy
from ak_sandbox.errors import SandboxConfigError, SandboxTimeoutError
from ak_sandbox.host import profiles, receipts
from ak_sandbox.host.admission import Admission, kind_of
from ak_sandbox.host.bindings import Bindings, MemoryBindings, session_key
from ak_sandbox.host.models import effective_timeout
from ak_sandbox.host.replies import add_notice
from ak_sandbox.locks import KeyedLocks

__all__ = ["BrokerWorkerCore", "hook", "state_of"]

_log = logging.getLogger("ak.sandbox.broker")

BACKSTOP_GRACE_SECONDS = 10.0


@dataclass
class WorkerState:
    """What one `BrokerWorkerCore` keeps between requests."""

    admission: Admission = field(default_factory=Admission)
    locks: KeyedLocks = field(default_factory=KeyedLocks)
    bindings: Bindings = field(default_factory=MemoryBindings)


def state_of(core: BrokerWorkerCore) -> WorkerState:
    """The state of `core`, which may have been built before activation."""
    state: WorkerState = vars(core).get("_ak_sandbox") or vars(core).setdefault("_ak_sandbox", WorkerState())
    return state


async def _run(self: Any, request: ExecutionRequest) -> tuple[SandboxResult, SandboxSession]:
    """Check one request and execute it. Return the result and the updated sandbox session."""
    provider = SandboxProviderFactory.get(request.profile)
    if provider is None:
        raise SandboxConfigError("sandbox capability is disabled")
    call = _Call(self, provider, request)
    result = await (call.destroy() if request.operation == "destroy" else call.execute())
    result.sandbox_session_id = request.sandbox_session.sandbox_session_id
    return result, request.sandbox_session


class _Call:
    def __init__(self, core: Any, provider: SandboxProvider, request: ExecutionRequest) -> None:
        self._core, self._provider, self._request = core, provider, request
        self._state = state_of(core)
        self._session = request.sandbox_session
        self._key = session_key(self._session, request.ak_session_id)
        self._is_attached = core._environment_mode(request.profile) == "attached"

    async def execute(self) -> SandboxResult:
        core, request, session = self._core, self._request, self._session
        core._check_principal(self._provider, request)
        core._enforce_policy(self._provider, request)
        self._state.admission.check(self._provider, request)
        timeout = effective_timeout(request.policy, request.operation)
        backstop = max(timeout, 0) + core.BACKSTOP_GRACE_SECONDS
        async with self._state.locks.hold(self._key):
            previous = await self._find()
            sandbox, recreated = await core._acquire(self._provider, request, self._is_attached)
            session.status, session.sandbox_id, session.last_used_at = "active", sandbox.id, time.time()
            try:
                await self._state.bindings.record(
                    self._key, session, previous if recreated else None, backstop
                )
                async with asyncio.timeout(backstop):
                    result = await _dispatch(sandbox, request, timeout)
            except TimeoutError as error:
                raise SandboxTimeoutError(
                    f"sandbox operation '{request.operation}' exceeded timeout {timeout}s, and the provider "
                    "did not stop it; it may still be running"
                ) from error
            finally:
                await self._release()
        receipts.log(request, result)
        if recreated:
            add_notice(
                result,
                f"the sandbox behind session '{session.sandbox_session_id}' no longer existed, "
                "so it was recreated empty; its files and packages are gone",
            )
        return result

    async def destroy(self) -> SandboxResult:
        if await self._find() is None:
            # A call in flight may be about to make one.
            async with self._state.locks.hold(self._key):
                await self._find()
        await self._dispose()
        return SandboxResult()

    async def _find(self) -> str | None:
        self._session.sandbox_id = await self._state.bindings.find(self._key, self._session.sandbox_id)
        return self._session.sandbox_id

    async def _dispose(self) -> None:
        session = self._session
        if session.sandbox_id and not self._is_attached:
            await self._provider.destroy(session.sandbox_id)
        session.status, session.sandbox_id, session.last_used_at = "closed", None, time.time()
        await self._state.bindings.record(self._key, session, None, 0)

    async def _release(self) -> None:
        """Start the idle clock. A `per_call` sandbox goes here, since its caller may have left."""
        self._session.last_used_at = time.time()
        try:
            if profiles.named(profiles.sandbox_config(), self._request.profile).scope == "per_call":
                await self._dispose()
            elif await self._state.bindings.find(self._key, None) is not None:  # Else destroyed meanwhile.
                await self._state.bindings.record(self._key, self._session, None, 0)
        except Exception as error:
            _log.warning("Could not release sandbox %s: %s", self._session.sandbox_id, error)


async def _dispatch(sandbox: Sandbox, request: ExecutionRequest, timeout: float) -> SandboxResult:
    payload = request.payload
    match request.operation:
        case "execute_code":
            return await sandbox.execute_code(payload["code"], kind_of(payload, "language"), timeout=timeout)
        case "execute_command":
            return await sandbox.execute_command(payload["command"], timeout=timeout)
        case "install_packages":
            return await legacy.install(sandbox, payload["packages"], kind_of(payload, "ecosystem"), timeout)
        case "upload_file":
            await sandbox.upload_file(payload["path"], payload["content"])
            return SandboxResult()
        case "download_file":
            content = await sandbox.download_file(payload["path"])
            return SandboxResult(output_files=[SandboxFile(path=payload["path"], content=content)])
    raise SandboxConfigError(f"unknown sandbox operation: {request.operation}")


def hook() -> None:
    """Replace the core's `run`."""
    core: Any = BrokerWorkerCore
    core.BACKSTOP_GRACE_SECONDS = BACKSTOP_GRACE_SECONDS
    core.run = _run
