"""The agent's tools for files, in place of the host's."""

import logging
import mimetypes
import sys

from agentkernel.sandbox import ExecutionManager, SandboxResult, tools

from ak_sandbox import _native, replies
from ak_sandbox.dispatch import AS_GIVEN
from ak_sandbox.host.broker.replies import to_model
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
        start = max(-sys.maxsize, min(int(offset or 0), sys.maxsize))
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
    media_type = mimetypes.guess_type(path)[0] or "application/octet-stream"
    fields = _native.view_file(files[0].content if files else b"", media_type, start, replies.limit())
    return _reply(path, fields, sandbox_session_id, profile)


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
    return _reply(path, fields, sandbox_session_id, profile, vars(result).get("changes"))


def _reply(
    path: str,
    fields: dict[str, object],
    sandbox_session_id: str | None,
    profile: str | None,
    carried: list[str] | None = None,
) -> str:
    session = tools._default_session_echo(sandbox_session_id, profile)
    return to_model(
        {"path": _native.clip_reply(path, _PATH_CHARS), **fields, "sandbox_session_id": session}, carried
    )


def hook() -> None:
    """Replace both tools."""
    assign(tools, read_sandbox_file=read_sandbox_file)
    wrap(tools, "write_sandbox_file", _write_sandbox_file)
