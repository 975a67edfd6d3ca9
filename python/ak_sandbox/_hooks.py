"""Runs the operator's rule and approver when the core asks for them. `src/py/hooks.rs` is the other end."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context, ContextVar, copy_context

from agentkernel.sandbox import SandboxPrincipal

from ak_sandbox import _native, approval
from ak_sandbox.errors import SandboxError
from ak_sandbox.permission import Requester
from ak_sandbox.rules import PackageSpecRuleFactory, validate

# The key of a payload that takes what the approver has said to a worker.
APPROVAL = "approval"
_MAX_APPROVAL_CHARS = 500
# A rule that never returns keeps its thread, so their number is bounded.
_MAX_RULE_THREADS = 256
_rule_threads = threading.BoundedSemaphore(_MAX_RULE_THREADS)


class Hooks:
    """What the core calls back, for one call."""

    # Who answered for the approver and why, if it has said.
    approval: list[str | None] | None = None

    def __init__(self, requester: Requester, principal: SandboxPrincipal) -> None:
        self.requester = requester
        self.principal = principal

    @staticmethod
    async def run_rule(rule: str, ecosystem: str, specs: list[str], seconds: float) -> bool:
        """Run the rule at a dotted path off the event loop. Return whether it answered in time."""
        answer = _start(rule, ecosystem, specs, copy_context())
        try:
            await asyncio.wait_for(asyncio.wrap_future(answer), seconds)
        except TimeoutError:
            return False
        return True

    @staticmethod
    def rule(rule: str, ecosystem: str) -> Callable[[list[str], _native.RuleAnswer], None]:
        """How the gateway asks that rule about specs that the request did not name."""
        context = copy_context()

        def ask(specs: list[str], answer: _native.RuleAnswer) -> None:
            def send(done: Future[None]) -> None:
                rejection = done.exception()
                answer.send(None if rejection is None else str(rejection))

            _start(rule, ecosystem, specs, context.copy()).add_done_callback(send)

        return ask

    async def ask_approver(self, path: str, seconds: float, ecosystem: str, packages: list[str]) -> object:
        """The answer of the approver at a dotted path."""
        who = self.requester
        request = approval.InstallRequest(
            packages, ecosystem, who.profile, who.agent, who.ak_session_id, self.principal.model_copy()
        )
        answer = await approval.ask(path, request, seconds)
        if not isinstance(answer, approval.Approval):
            return answer
        self.approval = [
            text and _native.clip(str(text), _MAX_APPROVAL_CHARS) for text in (answer.by, answer.reason)
        ]
        # On the agent's side, the call's event is written later, or by a worker.
        if context := vars(self).get("audit_context"):
            self.with_approval(context)
        return answer.approved

    def with_approval(self, context: _native.AuditContext) -> _native.AuditContext:
        """`context`, whose call's event will say what the approver has."""
        if self.approval:
            context.note_approval(*self.approval)
        return context


class EngineCall(Hooks):
    """A call in the engine, as our providers and handles see it from below a method that is overridden."""

    audit_context: _native.AuditContext
    admitted: _native.Admitted | None = None


# The host's method signatures have no place for it.
engine_call: ContextVar[EngineCall | None] = ContextVar("engine_call", default=None)


def _start(rule: str, ecosystem: str, specs: list[str], context: Context) -> Future[None]:
    """Run the rule on a thread of its own, in `context`."""
    rules = PackageSpecRuleFactory.resolve(ecosystem, {ecosystem: rule})
    if not _rule_threads.acquire(blocking=False):
        raise SandboxError(
            f"package rule {rule.rpartition('.')[2]} is busy with {_MAX_RULE_THREADS} requests; try again later"
        )
    answer: Future[None] = Future()
    answer.set_running_or_notify_cancel()

    def run() -> None:
        try:
            validate(specs, ecosystem, rules)
            answer.set_result(None)
        except BaseException as rejection:
            answer.set_exception(rejection)
        finally:
            _rule_threads.release()

    # A daemon, since an executor's thread would hold up the application's exit.
    threading.Thread(target=context.run, args=(run,), name="ak-sandbox-rule", daemon=True).start()
    return answer
