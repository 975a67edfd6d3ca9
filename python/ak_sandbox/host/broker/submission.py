"""One call on the agent's side, from its admission to its outcome."""

import contextlib
import time
import uuid
from collections.abc import Awaitable
from dataclasses import replace

from agentkernel.core.base import Session
from agentkernel.sandbox import (
    SandboxResult,
    SandboxSession,
    SandboxTask,
)
from agentkernel.sandbox.broker.base import BrokerOperation, ExecutionRequest

from ak_sandbox import _native, _telemetry, callers
from ak_sandbox._hooks import APPROVAL, Hooks
from ak_sandbox.deployment import audit, profiles
from ak_sandbox.dispatch import JOB, WATCH
from ak_sandbox.errors import SandboxCapabilityError
from ak_sandbox.host.broker import changes
from ak_sandbox.host.broker.worker import WorkerCall
from ak_sandbox.host.types import Manager, WorkerCore
from ak_sandbox.locks import KeyedLocks
from ak_sandbox.model import expect_jobs
from ak_sandbox.tasks import following, orphans

_DAY_SECONDS = 24 * 3600
_resolving = KeyedLocks()
# On a queue, a call that was sent behind its session's destroy would make a sandbox that nothing knows.
destroying: list[tuple[str, float]] = []


class Submission(Hooks):
    """One call on the agent's side, and what the core calls back as it admits it. `src/py/submit.rs` is the other end.

    The approver is asked here, since in a worker a slow answer would hold up a queue's other users.
    """

    def __init__(
        self,
        manager: Manager,
        operation: BrokerOperation,
        payload: dict[str, object],
        name: str,
        asked_id: str | None,
        wait: float | None,
    ) -> None:
        self._manager = manager
        self._asked_id = asked_id
        self._wait = wait
        self.operation = operation
        self.payload = payload
        self.requester = callers.requester(manager, name, asked_id or f"default:{name}")

    def read_profile(self, profile: str | None) -> _native.Profile:
        """Find the profile, which a sandbox session's id decides, and what follows from it."""
        manager = self._manager
        name = manager._resolve_profile_name(profile, self._asked_id)
        self.requester = replace(self.requester, profile=name)
        self._config = profiles.named(manager._config, name)
        self.policy = manager._policy_from(self._config)
        self.payload = self.payload | profiles.canonical_names(self.payload, self._config)
        self.payload |= _telemetry.carrier() | callers.for_worker(self.requester.acting_user)
        return profiles.cached(manager, name, self._config)

    async def subject(self) -> str | None:
        """Who a call that is refused would have run as, if the audit log needs that."""
        with contextlib.suppress(Exception):
            return (await self._manager._resolve_principal()).subject if audit.log() else None
        return None

    async def audit_context(self) -> _native.AuditContext:
        """Where its refusal is recorded."""
        return self.with_approval(_native.AuditContext(audit.log(), self.requester, await self.subject()))

    def call_ended(self, outcome: str, seconds: float) -> None:
        """Count its refusal."""
        audit.count(self.operation, self.requester, outcome, seconds)

    async def before_approver(self) -> None:
        """Raise what is known to come later, so that nobody is asked about an install that cannot run."""
        manager = self._manager
        who = self.requester
        target = str(who.sandbox_session_id)
        self.principal = await manager._resolve_principal()
        if target != f"default:{who.profile}" and manager._find_session(target) is None:
            await manager._resolve_session(who.profile, target, self._config)
        if log := audit.log():
            log.require()
        if isinstance(core := getattr(manager._broker, "_worker", None), WorkerCore):
            session = SandboxSession(
                sandbox_session_id=target, profile=who.profile, provider_type="", created_at=0, last_used_at=0
            )
            call = WorkerCall(core, self._request(self.payload, session, None))
            call.engine.check(call)

    async def send(
        self, has_approver: bool, approved: object, must_wait: float | None
    ) -> SandboxResult | SandboxTask:
        """Submit the call, and keep its sandbox session however it ends. It may not become a task for `must_wait` seconds."""
        manager = self._manager
        payload = (
            self.payload | {"approved": approved, APPROVAL: self.approval} if has_approver else self.payload
        )
        wait = (
            self._wait
            if must_wait is None
            else min(must_wait + WorkerCore.BACKSTOP_GRACE_SECONDS, _DAY_SECONDS)
        )
        with audit.refusals(self.operation, payload, self.requester):
            session, is_ephemeral = await self._resolve()
        request = self._request(payload, session, wait)
        if WATCH in payload:
            return await self._watch(request)
        is_pending = False
        try:
            answer: Awaitable[SandboxResult | SandboxTask] = manager._broker.submit(request, wait)
            if on_output := following.callback.get():
                answer = following.followed(manager, request.task_id, answer, on_output)
            outcome = await answer
            is_pending = isinstance(outcome, SandboxTask)
            # The manager's `upload` and `download` drop their results.
            changes.arrive_with(
                manager, session, outcome, is_returned=self.operation not in ("upload_file", "download_file")
            )
        except Exception as error:
            changes.arrive_with(manager, session, error, is_returned=True)
            self._word_for_model(error)
            raise
        finally:
            # Our workers dispose of an ephemeral sandbox themselves; a stock one leaves that to the agent.
            if is_ephemeral and session.sandbox_id and not is_pending:
                await manager._destroy_backend(session)
            elif not is_ephemeral and manager._find_session(session.sandbox_session_id) is not None:
                # A task's session is its worker's too, which must not lose the changes that it is to report.
                manager._write_session(
                    session.model_copy(update={"changes": None}) if is_pending else session
                )
        if isinstance(outcome, SandboxTask):
            manager._record_task(outcome)
            orphans.note_owner(manager, request)
        return outcome

    async def _watch(self, request: ExecutionRequest) -> SandboxResult | SandboxTask:
        """A look at a job runs beside other calls, so its session is kept only if it has found the sandbox moved."""
        session = request.sandbox_session = request.sandbox_session.model_copy()
        known = session.sandbox_id
        outcome: SandboxResult | SandboxTask = await self._manager._broker.submit(request, self._wait)
        if session.sandbox_id != known and self._manager._find_session(session.sandbox_session_id):
            self._manager._write_session(session)
        await self._manager._broker.discard(request.task_id)
        return outcome

    async def _resolve(self) -> tuple[SandboxSession, bool]:
        """Its sandbox session, and whether that is ephemeral. It is stored at once, so that parallel calls get the same."""
        manager = self._manager
        who = self.requester
        is_shared = self._config.scope == "per_runtime"
        async with _resolving.hold((who.sandbox_session_id, "" if is_shared else who.ak_session_id)):
            session, is_ephemeral, notice = await manager._resolve_session(
                who.profile, self._asked_id, self._config
            )
            if manager._find_session(session.sandbox_session_id) is None:
                callers.require_room(manager, self.operation, who)
            if JOB in self.payload and WATCH not in self.payload:
                expect_jobs(session, time.time() + profiles.job_timeout(self._config))
            if not is_ephemeral:
                manager._write_session(session)
            if notice:
                changes.keep(manager, session, [notice])
        # Outside a conversation, only a `per_runtime` session has anywhere to be stored.
        was_stored = not is_ephemeral and (is_shared or Session.current() is not None)
        self.principal = await manager._resolve_principal()
        is_going = (session.sandbox_session_id, session.created_at) in destroying
        if is_going or (was_stored and manager._find_session(session.sandbox_session_id) is None):
            _native.raise_destroyed(session.sandbox_session_id)
        return session, is_ephemeral

    def _request(
        self, payload: dict[str, object], session: SandboxSession, wait: float | None
    ) -> ExecutionRequest:
        return ExecutionRequest(
            task_id=uuid.uuid4().hex,
            operation=self.operation,
            payload=payload,
            profile=self.requester.profile,
            principal=self.principal,
            policy=self.policy,
            sandbox_session=session,
            ak_session_id=self.requester.ak_session_id,
            agent=self.requester.agent,
            wait_deadline=self._manager._deadline(wait),
        )

    def _word_for_model(self, error: Exception) -> None:
        """Only the reply has these words. Callers match the host's text, and its notes."""
        is_of_a_language = isinstance(error, SandboxCapabilityError) and str(error.capability).startswith(
            "language:"
        )
        if is_of_a_language and (known := profiles.enforcement(self._config).languages):
            language = _native.printable(str(vars(error)["capability"]).removeprefix("language:"))
            vars(error)["for_model"] = (
                f"this sandbox cannot run {language} code; its languages are {', '.join(known)}, "
                "and run_command can start any other program that it has"
            )
