"""A file that is too large for a queue's message crosses in parts, by way of the response store that both sides share.

The store's own expiry removes the parts that nobody has taken. The store blocks, and each of a worker's messages has a thread to itself.
"""

import base64
import contextlib
import hashlib
from collections.abc import Awaitable, Callable
from typing import Any

from agentkernel.pipeline.response_store.base import ResponseStore
from agentkernel.sandbox import SandboxResult
from agentkernel.sandbox.broker.base import ExecutionCompletion, ExecutionRequest
from agentkernel.sandbox.errors import ExecutionBrokerError, SandboxError

from ak_sandbox.deployment import profiles
from ak_sandbox.errors import SandboxPolicyError
from ak_sandbox.fleet import completions

# In a payload or a result's `provider_data`, what stands for the content. The number is the version of the format.
KEY = "parts_1"
# In a download's payload, it says that its sender can take parts.
_TAKES_PARTS = "takes_parts_1"
# As base64, with its record, a part is within DynamoDB's limit of 400 KB.
_PART_BYTES = 256 * 1024
# What is left of a message for all but the file.
_OTHER_BYTES = 8192


def _is_large(content: object) -> bool:
    """Whether it might not fit a message as base64, beside the rest."""
    limit = profiles.sandbox_config().broker.inline_payload_max_bytes
    return isinstance(content, bytes) and len(content) * 4 // 3 > limit - min(_OTHER_BYTES, limit // 2)


def _name(task_id: str, number: int) -> str:
    return f"{KEY}:{task_id}:{number}"


def _put(store: ResponseStore, task_id: str, content: bytes) -> dict[str, object]:
    for number, start in enumerate(range(0, len(content), _PART_BYTES)):
        body = {"data": base64.b64encode(content[start : start + _PART_BYTES]).decode()}
        store.add_message(
            {"request_id": _name(task_id, number), "session_id": task_id, "status_code": 200, "body": body}
        )
    return {"size": len(content), "sha256": hashlib.sha256(content).hexdigest()}


def _numbers(about: dict[str, Any]) -> range:
    return range(-(-about["size"] // _PART_BYTES))


def _get(store: ResponseStore, task_id: str, about: dict[str, Any]) -> bytes:
    content = bytearray()
    for number in _numbers(about):
        if (body := store.get_message(_name(task_id, number))) is None:
            break
        content += base64.b64decode(body["data"])
    if hashlib.sha256(content).hexdigest() != about["sha256"]:
        raise ExecutionBrokerError(
            "part of the file is no longer in the response store; try again, or raise sandbox.broker.response_ttl"
        )
    return bytes(content)


def _remove(store: ResponseStore, task_id: str, about: dict[str, Any]) -> None:
    with contextlib.suppress(Exception):
        for number in _numbers(about):
            store.delete_message(_name(task_id, number))


def _require_size(request: ExecutionRequest, size: int) -> None:
    limit = profiles.max_file_bytes(profiles.named(profiles.sandbox_config(), request.profile))
    if size > limit:
        raise SandboxPolicyError(
            f"the file is over the limit of {limit} bytes; split it, or raise max_file_bytes"
        )


def outgoing(store: ResponseStore, request: ExecutionRequest) -> ExecutionRequest:
    """The request for a transfer, as it is sent."""
    payload = dict(request.payload)
    if request.operation == "download_file":
        payload[_TAKES_PARTS] = True
    elif _is_large(payload.get("content")):
        _require_size(request, len(payload["content"]))
        payload |= {"content": b"", KEY: _put(store, request.task_id, payload["content"])}
    return request.model_copy(update={"payload": payload})


async def around(
    store: ResponseStore,
    request: ExecutionRequest,
    process: Callable[[ExecutionRequest], Awaitable[ExecutionCompletion]],
) -> ExecutionCompletion:
    """Have a worker `process` a request, with an upload's content from its parts and a download's put into parts."""
    try:
        if about := request.payload.get(KEY):
            _require_size(request, about["size"])
            request.payload["content"] = _get(store, request.task_id, about)
    except SandboxError as error:
        return completions.failure(request, str(error), type(error))
    completion = await process(request)
    result = completion.result
    if result and result.output_files and request.payload.get(_TAKES_PARTS):
        file = result.output_files[0]
        if _is_large(file.content):
            result.provider_data[KEY], file.content = _put(store, request.task_id, file.content), b""
    return completion


def release(store: ResponseStore, request: ExecutionRequest) -> None:
    """Remove the parts of an upload that has been answered."""
    if about := request.payload.get(KEY):
        _remove(store, request.task_id, about)


def fill_result(store: ResponseStore, task_id: str, result: SandboxResult) -> None:
    """Give a download's result its content."""
    if about := result.provider_data.pop(KEY, None):
        result.output_files[0].content = _get(store, task_id, about)
        _remove(store, task_id, about)
