"""The agent's tools for files, in place of the host's."""

import logging
import mimetypes
from typing import cast

from agentkernel.sandbox import ExecutionManager, tools

from ak_sandbox.host.broker import reply_text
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
        next_offset to go on from. A binary file has its type and size in place of content. Or an "error".
    """
    try:
        if (manager := ExecutionManager.get()) is None:
            return tools._DISABLED
        start = int(offset or 0)
        content = await manager.download(path, profile=profile, sandbox_session_id=sandbox_session_id)
    except Exception as error:
        _log.warning("read_sandbox_file failed: %s", error)
        return tools._error_json(error, sandbox_session_id)
    fields = _describe(path, content) if b"\0" in content else _part(content.decode(errors="replace"), start)
    return _reply(path, fields, sandbox_session_id, profile)


def _describe(path: str, content: bytes) -> dict[str, object]:
    kind = mimetypes.guess_type(path)[0] or "application/octet-stream"
    notice = "this file is binary, or text in UTF-16, so it is not shown; open it from code"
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
        payload = {"path": path, "content": content.encode()}
        result = await manager._submit_op(
            "upload_file", payload, profile=profile, sandbox_session_id=sandbox_session_id
        )
    except Exception as error:
        _log.warning("write_sandbox_file failed: %s", error)
        return tools._error_json(error, sandbox_session_id)
    notices = [result.notice]
    for place in cast(list[str] | None, getattr(result, "files", None)) or ():
        path = place
        notices.append(
            "files go only in the workspace, so it is at this path below that, where commands start"
        )
    notice = "; ".join(filter(None, notices))
    return _reply(
        path, {"written": True} | ({"notice": notice} if notice else {}), sandbox_session_id, profile
    )


def _reply(path: str, fields: dict[str, object], sandbox_session_id: str | None, profile: str | None) -> str:
    session = tools._default_session_echo(sandbox_session_id, profile)
    return reply_text.dumps(
        {"path": reply_text.clip(path, _PATH_CHARS), **fields, "sandbox_session_id": session}
    )


def hook() -> None:
    """Replace both tools."""
    assign(tools, read_sandbox_file=read_sandbox_file)
    wrap(tools, "write_sandbox_file", _write_sandbox_file)
