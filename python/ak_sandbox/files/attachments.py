"""Puts the files and the images of a request in the sandbox, and tells the model where."""

import base64
import hashlib
import itertools
import logging
import os
from typing import cast

from agentkernel.core.base import Agent, Session
from agentkernel.core.hooks import PreHook
from agentkernel.core.model import (
    AgentRequest,
    AgentRequestAttachmentRef,
    AgentRequestFile,
    AgentRequestImage,
    AgentRequestText,
)
from agentkernel.core.multimodal.source import AttachmentSource, ExtractedAttachment
from agentkernel.core.multimodal.storage import AttachmentStorageManager
from agentkernel.core.runtime import Runtime
from agentkernel.core.tool import SystemToolFactory, ToolContext
from agentkernel.sandbox import ExecutionManager

from ak_sandbox import _native
from ak_sandbox.deployment import profiles
from ak_sandbox.errors import SandboxPolicyError

_log = logging.getLogger("ak.sandbox")

FOLDER = "uploads"
# In the conversation's cache: the hash of each name's file. The number is the version of that.
_NAMES_KEY = "ak_sandbox_uploads_1"
_CAUSE_CHARS = 300
_MAX_TRIES = 20


def _attachment(request: AgentRequest, session: Session) -> ExtractedAttachment | None:
    """The request's file, if it has the bytes. One that is a URL is left as it is, and never fetched."""
    if isinstance(request, AgentRequestAttachmentRef):
        stored = AttachmentStorageManager(session_id=session.id).get_attachment_data([request.attachment_id])
        found = (
            ExtractedAttachment(one.data, one.type, one.name, one.mime_type, True)
            for one in stored
            if not one.url
        )
        return next(found, None)
    if isinstance(request, AgentRequestFile) and not request.file_data:
        return ExtractedAttachment("", "file", request.name, "", True)
    extracted = (
        AttachmentSource.extract(request)
        if isinstance(request, AgentRequestFile | AgentRequestImage)
        else None
    )
    return extracted if extracted and extracted.is_base64 else None


async def _is_free_for(manager: ExecutionManager, path: str, content: bytes) -> bool:
    """Whether writing `content` to `path` would lose nothing. The agent may have made or changed that file."""
    try:
        return await manager.download(path) == content
    except FileNotFoundError:
        return True
    except (IsADirectoryError, SandboxPolicyError, ValueError):
        return False


async def _upload(attachment: ExtractedAttachment, session: Session) -> str:
    """Put it in the sandbox, under a name that no other file has. Return what the model is told."""
    content = base64.b64decode("".join(attachment.data.split()), validate=True)
    manager = cast(ExecutionManager, ExecutionManager.get())
    cache, digest = session.get_non_volatile_cache(), hashlib.sha256(content).hexdigest()
    taken: dict[str, str] = cache.get(_NAMES_KEY) or {}
    stem, extension = os.path.splitext(_native.safe_name(attachment.name))
    names = (
        f"{stem}-{number}{extension}" if number > 1 else stem + extension for number in itertools.count(1)
    )
    for name in itertools.islice((name for name in names if taken.get(name, digest) == digest), _MAX_TRIES):
        if await _is_free_for(manager, path := f"{FOLDER}/{name}", content):
            await manager.upload(path, content)
            cache.set(_NAMES_KEY, taken | {name: digest})
            return f"{path} ({len(content)} bytes)"
    raise FileExistsError(f"{FOLDER}/ is not a folder of the workspace, or has too many files of that name")


def _with_text(requests: list[AgentRequest], text: str) -> list[AgentRequest]:
    """Some frameworks take only one text, so it is added to the last."""
    for place, request in reversed(list(enumerate(requests))):
        if isinstance(request, AgentRequestText):
            return [
                *requests[:place],
                AgentRequestText(prompt=f"{request.prompt}\n\n{text}"),
                *requests[place + 1 :],
            ]
    return [*requests, AgentRequestText(prompt=text)]


class AttachmentsHook(PreHook):
    """Runs before every agent that has the sandbox's tools, whatever its framework."""

    async def on_run(
        self, session: Session, agent: Agent, requests: list[AgentRequest]
    ) -> list[AgentRequest]:
        """Give the requests with a path in the place of each file. An image stays too, so that the model sees it."""
        config = profiles.sandbox_config()
        if not (
            config.enabled and config.attachments and SystemToolFactory._agent_allowed(config, agent.name)
        ):
            return requests
        kept, lines = [], []
        # The upload is the agent's, to the guard, the audit log and the operator's resolver.
        context = ToolContext(Runtime.current(), agent, session, requests).set()
        try:
            for request in requests:
                attachment = _attachment(request, session)
                try:
                    lines += [await _upload(attachment, session)] if attachment else []
                except Exception as error:
                    name = _native.safe_name(attachment.name if attachment else "")
                    cause = _native.clip_reply(str(error), _CAUSE_CHARS)
                    _log.warning(
                        "Attachment %s could not be put in the sandbox: %s", name, _native.printable(cause)
                    )
                    lines.append(f"{name} could not be put there ({cause})")
                    attachment = None
                if attachment is None or attachment.att_type == "image":
                    kept.append(request)
        finally:
            context.reset()
        listed = "".join(f"\n- {line}" for line in lines)
        return (
            _with_text(kept, f"[Attached files, in the sandbox's workspace:]{listed}") if lines else requests
        )

    def name(self) -> str:
        """What the host calls it in its log."""
        return "SandboxAttachmentsHook"
