"""A REST application that knows nothing of ak-sandbox. Its model makes the tool calls on the prompt's first line.

It answers with all that it was shown, and with the tools' replies.
"""

import json

from agentkernel.api import RESTAPI
from agentkernel.auth import AuthValidator, ValidationResult
from agentkernel.pydanticai import PydanticAIModule
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel


def next_part(messages):
    parts = [part for message in messages for part in message.parts]
    last = max(place for place, part in enumerate(parts) if part.part_kind == "user-prompt")
    shown = parts[last].content if isinstance(parts[last].content, list) else [parts[last].content]
    shown = [item if isinstance(item, str) else item.media_type for item in shown]
    calls = json.loads(next(item for item in shown if item.startswith("[")).splitlines()[0])
    replies = [json.loads(part.content) for part in parts[last:] if part.part_kind == "tool-return"]
    if len(replies) < len(calls):
        return ToolCallPart(*calls[len(replies)])
    return TextPart(json.dumps({"shown": shown, "replies": replies}))


async def stream(messages, _):
    part = next_part(messages)
    yield (
        part.content
        if isinstance(part, TextPart)
        else {0: DeltaToolCall(part.tool_name, json.dumps(part.args))}
    )


class Login(AuthValidator):
    def validate(self, token, context=None):
        return ValidationResult(is_valid=token == "letmein")


if __name__ == "__main__":
    model = FunctionModel(
        lambda messages, _: ModelResponse(parts=[next_part(messages)]), stream_function=stream
    )
    PydanticAIModule([Agent(model, name="analyst")])
    RESTAPI.add_auth_handlers([Login()])
    RESTAPI.run()
