"""An ordinary Agent Kernel application. Only its config.yaml knows of the sandbox's permissions.

The model is scripted, so that it needs no API key. It takes the steps in the file that is its argument.
"""

import asyncio
import json
import sys
from pathlib import Path

import yaml
from agentkernel import AgentService
from agentkernel.pydanticai import PydanticAIModule
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

# Each step has a tool, its arguments, and what its reply should hold. One with `isolation` is taken only if that is so.
steps = yaml.safe_load(Path(sys.argv[1]).read_text())
is_isolated = "--no-isolation" not in sys.argv
steps = [step for step in steps if step.get("isolation", is_isolated) == is_isolated]
steps.append(
    {
        "tool": "destroy_sandbox_session",
        "with": {"sandbox_session_id": "default:default"},
        "expect": "destroyed",
    }
)
replies = []


def scripted_model(messages, info):
    for part in messages[-1].parts:
        if part.part_kind == "tool-return":
            replies.append(part.content)
            reply = json.loads(part.content)
            said = reply.get("error") or reply.get("stdout") or reply.get("stderr") or part.content
            lines = [
                said.strip().splitlines()[-1],
                *(f"{key}: {reply[key]}" for key in ("notice", "files") if key in reply),
            ]
            print(*(f"   <- {line}" for line in lines), "", sep="\n", flush=True)
    if len(replies) == len(steps):
        return ModelResponse(parts=[TextPart("Done.")])
    step = steps[len(replies)]
    print(f"agent: {step['tool']}({json.dumps(step['with'])})", flush=True)
    return ModelResponse(parts=[ToolCallPart(step["tool"], step["with"])])


async def main():
    PydanticAIModule([Agent(FunctionModel(scripted_model), name="example")])
    service = AgentService()
    service.select(name="example")
    print(await service.run("Go ahead."))
    if len(replies) < len(steps) or any(
        step["expect"] not in reply for step, reply in zip(steps, replies, strict=True)
    ):
        sys.exit("The example did not go as expected.")


asyncio.run(main())
