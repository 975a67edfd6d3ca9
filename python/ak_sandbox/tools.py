"""The tools that an agent gets from ak-sandbox. A model reads their docstrings."""

import mimetypes
import sys
from collections.abc import Mapping

from agentkernel.sandbox import SandboxResult, SandboxTask

from ak_sandbox import _native, replies
from ak_sandbox.deployment import profiles
from ak_sandbox.host.tool_calls import answer, file_reply, outcome_reply, transfer
from ak_sandbox.host.types import Manager
from ak_sandbox.manager_methods import edit_file, share_file


async def install_packages(
    packages: list[str],
    ecosystem: str = "python",
    sandbox_session_id: str | None = None,
    profile: str | None = None,
    path: str | None = None,
) -> str:
    """Install packages from the registry into the sandbox, and return the outcome as a JSON string.

    Args:
        packages: One spec an entry, with no spaces, such as "requests==2.32.3" or "lodash@4".
        ecosystem: Where the packages come from, such as "python" (the default), "node" or "conda".
        sandbox_session_id: The sandbox session to install into; omit for the default session.
        profile: The workload profile to run under; omit for the default profile.
        path: The folder of the project or environment to install into; omit for where your code runs.

    Returns:
        JSON with the installer's stdout, stderr and exit_code, and sandbox_session_id; or a task_id
        with status "pending" if the install goes on in the background; or an "error". A "notice" says
        which package a rule blocked, and "installed" may list what was installed.
    """
    options = {"ecosystem": ecosystem, "path": path, "profile": profile}
    return await _install("install_packages", packages, options, sandbox_session_id)


async def install_project(
    path: str = ".",
    ecosystem: str | None = None,
    groups: list[str] | None = None,
    sandbox_session_id: str | None = None,
    profile: str | None = None,
) -> str:
    """Install the dependencies of a project in the workspace, and return the outcome as a JSON string.

    Args:
        path: The project's folder, or one manifest, such as "requirements-dev.txt". The default is ".", the workspace.
        ecosystem: "python" or "node"; omit unless the folder has a project of each.
        groups: The extras or dependency groups to install beside the default ones. "main" leaves those out.
        sandbox_session_id: The sandbox session that has the project; omit for the default session.
        profile: The workload profile to run under; omit for the default profile.

    Returns:
        JSON as install_packages gives it. An "error" names the file and the line that was refused.
    """
    options = {"ecosystem": ecosystem, "groups": groups, "profile": profile}
    return await _install("install_project", path, options, sandbox_session_id)


async def _install(method: str, what: object, options: Mapping[str, object], session_id: str | None) -> str:
    async def install(manager: Manager) -> str:
        wait = profiles.sandbox_config().broker.wait_timeout
        return outcome_reply(
            await getattr(manager, method)(what, wait=wait, sandbox_session_id=session_id, **options)
        )

    return await answer(method, install, session_id)


async def read_sandbox_file(
    path: str, sandbox_session_id: str | None = None, profile: str | None = None, offset: int = 0
) -> str:
    """Read a text file from the sandbox workspace, a part at a time if it is long.

    Args:
        path: The file's path in the workspace.
        sandbox_session_id: The sandbox session that has it; omit for the default session.
        profile: The workload profile to run under; omit for the default profile.
        offset: The character to start at, 0 by default. A negative one counts from the end.

    Returns:
        JSON with path, content and sandbox_session_id, and if there is more, total_chars and the
        next_offset to go on from. A file that is not UTF-8 text has its type and size in place of content. Or an "error".
    """

    async def read(manager: Manager) -> str:
        start = max(-sys.maxsize, min(int(offset or 0), sys.maxsize))
        result = await transfer(manager, "download_file", {"path": path}, sandbox_session_id, profile)
        files = result.output_files if isinstance(result, SandboxResult) else []
        media_type = mimetypes.guess_type(path)[0] or "application/octet-stream"
        fields = _native.view_file(files[0].content if files else b"", media_type, start, replies.limit())
        return file_reply(path, fields, sandbox_session_id, profile)

    return await answer("read_sandbox_file", read, sandbox_session_id)


async def share_sandbox_file(
    path: str, sandbox_session_id: str | None = None, profile: str | None = None
) -> str:
    """Give the user a file from the sandbox workspace, as a download link.

    Args:
        path: The file's path in the workspace.
        sandbox_session_id: The sandbox session that has it; omit for the default session.
        profile: The workload profile to run under; omit for the default profile.

    Returns:
        JSON with the url to give the user exactly as it is, and the file's name, type and size. Or an "error".
    """

    async def share(manager: Manager) -> str:
        file = await share_file(manager, path, profile=profile, sandbox_session_id=sandbox_session_id)
        fields: dict[str, object] = {"url": file.url, "name": file.name, "type": file.type, "size": file.size}
        return file_reply(path, fields, sandbox_session_id, profile)

    return await answer("share_sandbox_file", share, sandbox_session_id)


async def write_sandbox_file(
    path: str, content: str, sandbox_session_id: str | None = None, profile: str | None = None
) -> str:
    """Write a text file. The model is shown the host's description of this tool."""

    async def write(manager: Manager) -> str:
        payload = {"path": path, "content": content.encode()}
        result = await transfer(manager, "upload_file", payload, sandbox_session_id, profile)
        return _changed(path, result, {"written": True}, sandbox_session_id, profile)

    return await answer("write_sandbox_file", write, sandbox_session_id)


async def edit_sandbox_file(
    path: str,
    old: str,
    new: str,
    replace_all: bool = False,
    sandbox_session_id: str | None = None,
    profile: str | None = None,
) -> str:
    """Replace exact text in a file of the sandbox workspace, and leave the rest of the file as it is.

    Args:
        path: The file's path in the workspace.
        old: The text to replace, exactly as the file has it, with its indentation. It must match in one place.
        new: The text to put there.
        replace_all: True to replace every match. The default is false.
        sandbox_session_id: The sandbox session that has it; omit for the default session.
        profile: The workload profile to run under; omit for the default profile.

    Returns:
        JSON with the number of replacements and their lines; or an "error", and then the file is unchanged.
    """

    async def edit(manager: Manager) -> str:
        result = await edit_file(
            manager,
            path,
            old,
            new,
            replace_all=replace_all,
            profile=profile,
            sandbox_session_id=sandbox_session_id,
        )
        return _changed(path, result, getattr(result, "provider_data", {}), sandbox_session_id, profile)

    return await answer("edit_sandbox_file", edit, sandbox_session_id)


def _changed(
    path: str,
    outcome: SandboxResult | SandboxTask,
    done: dict[str, object],
    session_id: str | None,
    profile: str | None,
) -> str:
    """The reply about a change of a file, which has the fields of `done` unless it is still waiting."""
    fields: dict[str, object] = (
        done if isinstance(outcome, SandboxResult) else {"task_id": outcome.task_id, "status": "pending"}
    )
    fields |= {"notice": outcome.notice} if outcome.notice else {}
    return file_reply(path, fields, session_id, profile, vars(outcome).get("changes"))
