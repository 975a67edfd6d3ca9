"""An ordinary Agent Kernel application. Only its config.yaml knows of the sandbox's permissions.

The model is scripted, so that the demo needs no API key.
"""

import asyncio
import json
import sys

from agentkernel import AgentService
from agentkernel.pydanticai import PydanticAIModule
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

# Each step: the tool, its arguments, and what its reply should hold.
STEPS = [
    ("install_packages", {"packages": ["humanize>=4"]}, '"name": "humanize"'),
    ("run_code", {"code": "import humanize; print(humanize.intword(1_200_000))"}, "1.2 million"),
    ("run_command", {"command": "pip install --retries 0 six >&2"}, "No matching distribution"),
    ("install_packages", {"packages": ["reqeusts"]}, "not permitted"),
    ("destroy_sandbox_session", {"sandbox_session_id": "default:default"}, "destroyed"),
]
if "--has-network" in sys.argv:
    del STEPS[2]
replies = []


def scripted_model(messages, info):
    for part in messages[-1].parts:
        if part.part_kind == "tool-return":
            replies.append(part.content)
            reply = json.loads(part.content)
            said = reply.get("error") or reply.get("stdout") or reply.get("stderr") or part.content
            print(f"   <- {said.strip().splitlines()[-1]}\n", flush=True)
    if len(replies) == len(STEPS):
        return ModelResponse(parts=[TextPart("Done.")])
    tool, arguments, _ = STEPS[len(replies)]
    print(f"agent: {tool}({json.dumps(arguments)})", flush=True)
    return ModelResponse(parts=[ToolCallPart(tool, arguments)])


async def main():
    PydanticAIModule([Agent(FunctionModel(scripted_model), name="analyst")])
    service = AgentService()
    service.select(name="analyst")
    print(await service.run("Write 1200000 in words."))
    if len(replies) < len(STEPS) or any(
        step[2] not in reply for step, reply in zip(STEPS, replies, strict=True)
    ):
        sys.exit("The demo did not go as expected.")


asyncio.run(main())
