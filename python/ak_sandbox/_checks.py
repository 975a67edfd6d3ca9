"""Carries out a decision of the core, whose one part in Python is the operator's rule."""

import asyncio
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextvars import Context, ContextVar, copy_context
from typing import NamedTuple, cast

from ak_sandbox import _native
from ak_sandbox.errors import SandboxError, SandboxTimeoutError
from ak_sandbox.permission import Requester
from ak_sandbox.rules import PackageSpecRuleFactory, validate

# A rule that never returns keeps its thread, so their number is bounded.
_MAX_RULE_THREADS = 256
_rule_threads = threading.BoundedSemaphore(_MAX_RULE_THREADS)


class RuleInput(NamedTuple):
    """An operator's rule, by its dotted path, and what it is asked."""

    rule: str
    ecosystem: str
    packages: list[str]

    @property
    def name(self) -> str:
        """The rule's class."""
        return self.rule.rpartition(".")[2]

    @classmethod
    def of(cls, decision: _native.Decision, payload: Mapping[str, object]) -> "RuleInput | None":
        """What `decision` leaves to the operator's rule, if anything."""
        if decision.rule is None:
            return None
        return cls(decision.rule, kind_of(payload, "ecosystem"), list(cast(list[str], payload["packages"])))


class WorkerCall(NamedTuple):
    """What the worker tells our handles, which the host's method signatures cannot carry."""

    requester: Requester
    accepted: RuleInput | None
    approved: tuple[str, list[str]] | None
    # Whether the request's sender asks the approver about a project, once it is told what that needs.
    is_asked_by_sender: bool
    # The profile's `package_rules`, which hold whatever the provider's own block says.
    rules: Mapping[str, str]


worker_call: ContextVar[WorkerCall | None] = ContextVar("worker_call", default=None)
# Set for all of a call in the worker, so also while its sandbox is made or removed.
worker_audit_context: ContextVar[_native.AuditContext | None] = ContextVar(
    "worker_audit_context", default=None
)


def kind_of(payload: Mapping[str, object], key: str) -> str:
    """The payload's `language` or `ecosystem`. As for the guard, a missing one means python."""
    return "python" if payload.get(key) is None else cast(str, payload[key])


def _start(asked: RuleInput, context: Context) -> Future[None]:
    """Run the rule on a thread of its own, in `context`."""
    rules = PackageSpecRuleFactory.resolve(asked.ecosystem, {asked.ecosystem: asked.rule})
    if not _rule_threads.acquire(blocking=False):
        raise SandboxError(
            f"package rule {asked.name} is busy with {_MAX_RULE_THREADS} requests; try again later"
        )
    answer: Future[None] = Future()
    answer.set_running_or_notify_cancel()

    def run() -> None:
        try:
            validate(asked.packages, asked.ecosystem, rules)
            answer.set_result(None)
        except BaseException as rejection:
            answer.set_exception(rejection)
        finally:
            _rule_threads.release()

    # A daemon, since an executor's thread would hold up the application's exit.
    threading.Thread(target=context.run, args=(run,), name="ak-sandbox-rule", daemon=True).start()
    return answer


def for_core(rule: str, ecosystem: str) -> Callable[[list[str], _native.RuleAnswer], None]:
    """How the core asks the rule at a dotted path about specs that the request did not name."""
    context = copy_context()

    def ask(specs: list[str], answer: _native.RuleAnswer) -> None:
        def send(done: Future[None]) -> None:
            rejection = done.exception()
            answer.send(None if rejection is None else str(rejection))

        _start(RuleInput(rule, ecosystem, specs), context.copy()).add_done_callback(send)

    return ask


async def run_rule(asked: RuleInput | None, timeout: float) -> float:
    """Run the operator's rule, if there is one, off the event loop. Return what is left of `timeout`."""
    if asked is None:
        return timeout
    began, answer = time.monotonic(), _start(asked, copy_context())
    try:
        async with asyncio.timeout(timeout):
            await asyncio.wrap_future(answer)
    except TimeoutError:
        raise SandboxTimeoutError(
            f"package rule {asked.name} did not answer within the install's timeout of {timeout:g}s, "
            "so nothing was installed; tell the operator"
        ) from None
    # In tenths, so that after a quick rule messages still quote the configured limit.
    return round(timeout - round(time.monotonic() - began, 1), 3)
