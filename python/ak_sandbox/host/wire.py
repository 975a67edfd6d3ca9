"""What differs on the queue from what agents see, so that stock and new processes can be mixed.

Both are suffixes of fields that the host already has. A stock worker takes the profile's for an
unknown profile, and so fails at once, with the suffix as its message and with no sandbox made.
"""

import re
from typing import Any

from agentkernel.sandbox import SandboxPolicy, SandboxSession
from agentkernel.sandbox.broker.base import ExecutionCompletion, ExecutionRequest

from ak_sandbox import _native
from ak_sandbox.host import profiles
from ak_sandbox.host.admission import kind_of
from ak_sandbox.host.bindings import session_key, session_name
from ak_sandbox.host.models import effective_timeout
from ak_sandbox.model import PackageInstallPolicy

_REFUSAL = re.compile(r" \[ak-sandbox: [^\]]*\]$")


def outgoing(request: ExecutionRequest, ceiling: float | None) -> ExecutionRequest:
    """The copy of `request` that is sent."""
    session = request.sandbox_session
    # A stock worker, like the ceiling check, knows only `timeout`.
    timeout = effective_timeout(request.policy, request.operation)
    if request.operation == "destroy" and ceiling is not None:
        timeout = min(timeout, ceiling)
    profile = request.profile + _refusal(request)
    # The id is also the queue's group and the sweep's record, so it must be this user's alone.
    # The profile's suffix keeps a stock worker from taking a refusal for the sandbox's end.
    sent = {"sandbox_session_id": session_key(session, request.ak_session_id), "profile": profile}
    return request.model_copy(
        update={
            "profile": profile,
            "policy": request.policy.model_copy(update={"timeout": timeout}),
            "sandbox_session": session.model_copy(update=sent),
        }
    )


def _refusal(request: ExecutionRequest) -> str:
    profile = profiles.sandbox_config().profiles.get(request.profile)
    need = profile and _native.needs_our_worker(
        profiles.to_json(profile), request.operation, kind_of(request.payload, "ecosystem")
    )
    if request.operation == "destroy" and not request.sandbox_session.sandbox_id:
        need = "destroying a sandbox whose id is not known yet"
    return f" [ak-sandbox: {need} needs a worker that has ak-sandbox; upgrade this worker]" if need else ""


def arrive(request: ExecutionRequest) -> None:
    """Take off what was meant for a stock worker."""
    request.profile = _REFUSAL.sub("", request.profile)
    request.sandbox_session.profile = _REFUSAL.sub("", request.sandbox_session.profile)


def restore(completion: ExecutionCompletion) -> ExecutionCompletion:
    """Give `completion` the names that the agent knows."""
    session: SandboxSession = completion.sandbox_session
    key, session.profile = session.sandbox_session_id, _REFUSAL.sub("", session.profile)
    name = session.sandbox_session_id = session_name(key)
    if result := completion.result:
        result.sandbox_session_id = name
        result.notice = result.notice and result.notice.replace(key, name)
    return completion


def take_unknown_permissions(message: dict[str, Any]) -> list[str]:
    """Remove the policy fields of a later release from a request's JSON, and name those that are set."""
    policy, unknown = message["policy"], []
    parts = [
        ("policy", policy, SandboxPolicy.model_fields),
        ("policy.package_install", policy.get("package_install") or {}, PackageInstallPolicy.model_fields),
    ]
    for path, given, known in parts:
        for name in given.keys() - known.keys():
            if given.pop(name) is not None:
                unknown.append(f"{path}.{_native.printable(name)}")
    return sorted(unknown)
