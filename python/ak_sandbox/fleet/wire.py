"""What differs on the queue from what agents see, so that stock and new processes can be mixed.

A session's key and the mark of a request that needs our worker are suffixes of the host's own fields.
A stock worker takes a marked profile for an unknown one, and so fails at once, with the mark as its
message and with no sandbox made. It could not decode `install_project` to read the mark, so that
travels as `install_packages` with a policy field.
"""

import json
import re
from typing import Any, cast

from agentkernel.sandbox import SandboxPolicy, SandboxSession
from agentkernel.sandbox.broker.base import ExecutionRequest
from agentkernel.sandbox.broker.wire import BrokerWireCodec

from ak_sandbox import _native
from ak_sandbox.deployment import profiles
from ak_sandbox.dispatch import EDIT, IS_FOLDER, JOB, WATCH
from ak_sandbox.errors import SandboxCapabilityError, SandboxPolicyError
from ak_sandbox.fleet import parts
from ak_sandbox.host.types import INSTALL_PROJECT, Completion, Policy
from ak_sandbox.model import PackageInstallPolicy

_REFUSAL = re.compile(r" \[ak-sandbox: [^\]]*\]$")
# In the payload of a look at a job, the key and the sandbox of its session.
_WATCHED = "watched_session"


def outgoing(request: ExecutionRequest, ceiling: float | None) -> ExecutionRequest:
    """The copy of `request` that is sent."""
    session = request.sandbox_session
    # A stock worker knows only `timeout`.
    timeout, key = _native.time_limit(request.operation, request.policy)
    if ceiling is not None and timeout > ceiling:
        if request.operation != "destroy":
            raise SandboxPolicyError(
                f"{key} of {timeout}s exceeds the provisioned worker's timeout ceiling "
                f"(sandbox.broker.worker_timeout_ceiling={ceiling}s); lower the one or raise the other"
            )
        timeout = ceiling
    profile = request.profile + _mark(request)
    # The id is also the queue's group and the sweep's record, so it must be this user's alone.
    # The profile's suffix keeps a stock worker from taking a refusal for the sandbox's end.
    sent: dict[str, object] = {
        "sandbox_session_id": profiles.session_key(session, request.ak_session_id),
        "profile": profile,
    }
    payload = request.payload
    if WATCH in payload:
        # In a group of its own, a look at a job waits for no call. With no sandbox, no worker records one under that name.
        payload = payload | {_WATCHED: [sent["sandbox_session_id"], session.sandbox_id]}
        sent |= {"sandbox_session_id": request.task_id, "sandbox_id": None}
    is_project = request.operation == INSTALL_PROJECT
    policy = {
        "timeout": timeout,
        "provider_keys": _provider_keys(request) or None,
        "install_project": is_project or None,
    }
    return request.model_copy(
        update={
            "operation": "install_packages" if is_project else request.operation,
            "profile": profile,
            "payload": payload,
            "policy": request.policy.model_copy(update=policy),
            "sandbox_session": session.model_copy(update=sent),
        }
    )


def _mark(request: ExecutionRequest) -> str:
    profile = profiles.sandbox_config().profiles.get(request.profile)
    need = profile and profiles.native(profile).needs_our_worker(request.operation, request.payload)
    if request.operation != "destroy" and profiles.sandbox_config().audit_log:
        need = need or "a deployment with audit_log"
    need = need or next(iter(_newer_arguments(request).values()), None)
    if request.operation == "destroy" and not request.sandbox_session.sandbox_id:
        need = "destroying a sandbox whose id is not known yet"
    return f" [ak-sandbox: {need} needs a worker that has ak-sandbox; upgrade this worker]" if need else ""


def _provider_keys(request: ExecutionRequest) -> list[str]:
    """The keys that a worker must not ignore."""
    config = profiles.sandbox_config()
    if (profile := config.profiles.get(request.profile)) is None or request.operation == "destroy":
        return []
    keys = profiles.native(profile).required_keys + (["audit_log"] if config.audit_log else [])
    return keys + list(_newer_arguments(request))


def _newer_arguments(request: ExecutionRequest) -> dict[str, str]:
    """The arguments that a worker of an earlier release would pass over, and so do something else, with what each is for."""
    newer = {
        IS_FOLDER: "a folder",
        parts.KEY: "a file that is too large for one message",
        JOB: "a job",
        EDIT: "an edit",
    }
    newer |= {"path": "an install with a path"} if request.operation == "install_packages" else {}
    return {name: purpose for name, purpose in newer.items() if name in request.payload}


def refusal(request: ExecutionRequest, unknown: list[str]) -> str | None:
    """Why this worker must not serve `request`, whose policy had the `unknown` fields, if it must not."""
    if request.operation == "destroy":
        return None
    if unknown:
        return f"this worker cannot enforce {', '.join(unknown[:8])}; upgrade its ak-sandbox to the agent's version"
    needed = cast(Policy, request.policy).provider_keys
    if needed and (lacking := sorted(set(needed) - set(_provider_keys(request)))):
        return f"this worker's config does not set {', '.join(map(_native.printable, lacking[:8]))}; give it the agent's config and version"
    return None


def incoming(text: str) -> tuple[ExecutionRequest, list[str]]:
    """The request, less what was meant for a stock worker, and the fields of its policy that this release does not know."""
    body = json.loads(text)
    unknown = _take_unknown_permissions(body)
    request = BrokerWireCodec.decode_request(json.dumps(body))
    if cast(Policy, request.policy).install_project:
        request.operation = INSTALL_PROJECT
    if watched := request.payload.pop(_WATCHED, None):
        request.sandbox_session.sandbox_session_id, request.sandbox_session.sandbox_id = watched
    request.profile = _REFUSAL.sub("", request.profile)
    request.sandbox_session.profile = _REFUSAL.sub("", request.sandbox_session.profile)
    return request, unknown


def restore(completion: Completion) -> Completion:
    """Give `completion` the names that the agent knows."""
    session: SandboxSession = completion.sandbox_session
    key, session.profile = session.sandbox_session_id, _REFUSAL.sub("", session.profile)
    name = session.sandbox_session_id = _native.session_name(key)
    if result := completion.result:
        result.sandbox_session_id = name
        # A stock worker's notice has the key.
        result.notice = result.notice and result.notice.replace(key, name)
    return completion


def capability_error(completion: Completion) -> SandboxCapabilityError:
    """The error of a completion whose `error_type` is this class."""
    if completion.error_args:
        return SandboxCapabilityError(*completion.error_args)
    # Stock workers send the error's two arguments in no other form.
    message = completion.error or ""
    subject, separator, capability = message.partition(" does not support capability: ")
    if separator:
        return SandboxCapabilityError(subject, capability)
    return SandboxCapabilityError(message.removeprefix("unsupported capability: "))


def _take_unknown_permissions(message: dict[str, Any]) -> list[str]:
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
