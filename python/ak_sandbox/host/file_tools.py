"""The agent's tools for files, in place of the host's."""

import logging
import mimetypes

from agentkernel.sandbox import ExecutionManager, SandboxResult, tools

from ak_sandbox.host.broker import reply_text
from ak_sandbox.host.broker.replies import to_model
from ak_sandbox.host.broker.worker import AS_GIVEN
from ak_sandbox.host.config import profiles
from ak_sandbox.host.patching import assign, wrap

_log = logging.getLogger("ak.sandbox.tools")

_PATH_CHARS = 500


async def read_sandbox_file(
    path: str, sandbox_session_id: str | None = None, profile: str | None = None, offset: int = 0
) -> str:
    """Read a text file from the sandbox workspace, a part at a time if it is long.

    Args:
        path: The file's path in the workspace.
        sandbox_session_id: The sandbox session that has it; omit for the default session.
        profile: The workload profile to run under; omit for the default profile.
        offset: The character to start at. A negative one counts from the end.

    Returns:
        JSON with path, content and sandbox_session_id, and if there is more, total_chars and the
        next_offset to go on from. A file that is not UTF-8 text has its type and size in place of content. Or an "error".
    """
    try:
        if (manager := ExecutionManager.get()) is None:
            return tools._DISABLED
        start = int(offset or 0)
        result = await manager._submit_op(
            "download_file",
            {"path": path, AS_GIVEN: True},
            profile=profile,
            sandbox_session_id=sandbox_session_id,
        )
    except Exception as error:
        _log.warning("read_sandbox_file failed: %s", error)
        return tools._error_json(error, sandbox_session_id)
    files = result.output_files if isinstance(result, SandboxResult) else []
    return _reply(path, _show(path, files[0].content if files else b"", start), sandbox_session_id, profile)


def _show(path: str, content: bytes, offset: int) -> dict[str, object]:
    if b"\0" in content:
        notice = "this file is binary, or text in UTF-16, so it is not shown; open it from code"
    else:
        try:
            return _part(content.decode(), offset)
        except UnicodeDecodeError as error:
            notice = (
                f"this file is not UTF-8 text (byte {error.start} is not valid), so it is not shown; "
                "open it from code with its encoding, such as cp1252, or convert it with iconv"
            )
    kind = mimetypes.guess_type(path)[0] or "application/octet-stream"
    return {"binary": True, "type": kind, "size": len(content), "notice": notice}


def _part(text: str, offset: int) -> dict[str, object]:
    start = max(len(text) + offset, 0) if offset < 0 else offset
    limit = int(profiles.sandbox_config().tool_output_max_chars)
    part = reply_text.most(limit, lambda count: text[start : start + count])
    more = {"next_offset": start + len(part)} if start + len(part) < len(text) else {}
    return {"content": part, **({"total_chars": len(text)} if start or more else {}), **more}


async def _write_sandbox_file(
    _: object, path: str, content: str, sandbox_session_id: str | None = None, profile: str | None = None
) -> str:
    try:
        if (manager := ExecutionManager.get()) is None:
            return tools._DISABLED
        payload = {"path": path, "content": content.encode(), AS_GIVEN: True}
        result = await manager._submit_op(
            "upload_file", payload, profile=profile, sandbox_session_id=sandbox_session_id
        )
    except Exception as error:
        _log.warning("write_sandbox_file failed: %s", error)
        return tools._error_json(error, sandbox_session_id)
    if isinstance(result, SandboxResult):
        fields: dict[str, object] = {"written": True} | ({"notice": result.notice} if result.notice else {})
    else:
        fields = {"task_id": result.task_id, "status": "pending"}
    return _reply(path, fields, sandbox_session_id, profile)


def _reply(path: str, fields: dict[str, object], sandbox_session_id: str | None, profile: str | None) -> str:
    session = tools._default_session_echo(sandbox_session_id, profile)
    return to_model({"path": reply_text.clip(path, _PATH_CHARS), **fields, "sandbox_session_id": session})


def hook() -> None:
    """Replace both tools."""
    assign(tools, read_sandbox_file=read_sandbox_file)
    wrap(tools, "write_sandbox_file", _write_sandbox_file)
