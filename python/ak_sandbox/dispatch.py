"""Calls the public method of a handle for an operation, and gives the engine's answer the form of the host's result."""

import asyncio
from collections.abc import Mapping
from typing import Any, cast

from agentkernel.sandbox import Sandbox, SandboxFile, SandboxResult, SandboxTask

from ak_sandbox import _native, legacy
from ak_sandbox.errors import SandboxCapabilityError, SandboxConfigError
from ak_sandbox.providers.base import NativeSandbox

# The key of a transfer's payload which says that an absolute path means itself, as it does to the model.
AS_GIVEN = "as_given"
# The key which says that its path is a folder's, and its content a tar archive.
IS_FOLDER = "is_folder"
# The key of an upload that changes a part of the file, with `old`, `new` and `replace_all`.
EDIT = "edit"
# The keys of a command that is a job, with its id, and of a look at that job, with the JSON of what it asks.
JOB, WATCH = "job", "watch"
_MAX_LISTED_LINES = 20


def _kind(payload: Mapping[str, Any], key: str) -> str:
    """The payload's `language` or `ecosystem`. As for the guard, a missing one means python."""
    return "python" if payload.get(key) is None else str(payload[key])


def knows_its_limit(sandbox: Sandbox, operation: str) -> bool:
    """Only a handle that was told the limit can stop its own work, so only that is given time to."""
    if operation == "install_packages":
        return legacy.takes_timeout(sandbox)
    if operation in ("upload_file", "download_file"):
        return getattr(type(sandbox), operation, None) is getattr(NativeSandbox, operation)
    return True


async def call(sandbox: Sandbox, operation: str, payload: Mapping[str, Any], timeout: float) -> SandboxResult:
    """Have `sandbox` do `operation`."""
    if payload.get(AS_GIVEN) and isinstance(sandbox, NativeSandbox):
        sandbox._native.require_as_given(payload["path"])
    match operation:
        case "execute_code":
            return await sandbox.execute_code(payload["code"], _kind(payload, "language"), timeout=timeout)
        case "execute_command" if JOB in payload:
            # A class that has its own way to run commands must not be gone round.
            if getattr(sandbox.execute_command, "__func__", None) is not NativeSandbox.execute_command:
                raise ValueError(
                    f"this sandbox ({type(sandbox).__name__}) has no background jobs; run the command without background"
                )
            return SandboxResult(**await cast(NativeSandbox, sandbox)._call(operation, timeout, **payload))
        case "execute_command":
            return await sandbox.execute_command(payload["command"], timeout=timeout)
        case "install_packages" if path := payload.get("path"):
            if not isinstance(sandbox, NativeSandbox):
                raise SandboxCapabilityError(type(sandbox).__name__, "install_packages:path")
            ecosystem = _kind(payload, "ecosystem")
            return await sandbox.install_packages(payload["packages"], ecosystem, timeout, path=path)
        case "install_packages":
            return await legacy.install(sandbox, payload["packages"], _kind(payload, "ecosystem"), timeout)
        case "install_project":
            if not isinstance(sandbox, NativeSandbox):
                raise SandboxCapabilityError(type(sandbox).__name__, operation)
            return await sandbox.install_project(
                payload["path"], payload.get("ecosystem"), payload.get("groups"), timeout
            )
        case "upload_file" | "download_file" if IS_FOLDER in payload:
            if not isinstance(sandbox, NativeSandbox):
                raise SandboxCapabilityError(type(sandbox).__name__, "folders")
            return result_of(await sandbox._call(operation, None, **payload), operation, payload)
        case "upload_file" if EDIT in payload:
            return await _edit(sandbox, payload["path"], **payload[EDIT])
        case "upload_file":
            await sandbox.upload_file(payload["path"], payload["content"])
            return SandboxResult()
        case "download_file":
            return result_of(await sandbox.download_file(payload["path"]), operation, payload)
    raise SandboxConfigError(f"unknown sandbox operation: {operation}")


async def _edit(sandbox: Sandbox, path: str, old: str, new: str, replace_all: bool) -> SandboxResult:
    """Both transfers are in one call's turn, so parallel edits of a file lose nothing."""
    content = await sandbox.download_file(path)
    edited, lines = await asyncio.to_thread(_native.edit_text, path, content, old, new, replace_all)
    await sandbox.upload_file(path, edited)
    return SandboxResult(provider_data={"replacements": len(lines), "lines": lines[:_MAX_LISTED_LINES]})


def result_of(reply: Any, operation: str, payload: Mapping[str, Any]) -> SandboxResult:
    """The result for `reply`: a handle's own, the fields of one, a file's bytes, or nothing."""
    if isinstance(reply, SandboxResult):
        result = reply
    elif operation == "download_file":
        result = SandboxResult(output_files=[SandboxFile(path=payload["path"], content=reply)])
    else:
        result = SandboxResult(**reply or {})
    if operation == "install_packages":
        names = _native.package_names(payload["packages"], _kind(payload, "ecosystem"))
        result = result.model_copy(update={"requested": names})
    return result


def add_notices(outcome: SandboxResult | SandboxTask, *notices: str) -> None:
    """Add `notices` to whatever `outcome` already says."""
    outcome.notice = "; ".join(filter(None, (outcome.notice, *notices))) or None
