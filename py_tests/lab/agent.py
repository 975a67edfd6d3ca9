"""A pydantic-ai agent whose model makes the tool calls that it is given."""

import json

from agentkernel import AgentService
from agentkernel.pydanticai import PydanticAIModule
from pydantic_ai import Agent
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel


class ScriptedAgent:
    def __init__(self):
        self.replies, self.tools, self.prompt = [], {}, ""

    async def run(self, *calls):
        def model(messages, info):
            self.tools = {tool.name: tool for tool in info.function_tools}
            self.prompt = str(messages[0])
            self.replies += [
                json.loads(part.content) for part in messages[-1].parts if part.part_kind == "tool-return"
            ]
            if len(self.replies) == len(calls):
                return ModelResponse(parts=[TextPart("done")])
            return ModelResponse(parts=[ToolCallPart(*calls[len(self.replies)])])

        module = PydanticAIModule([Agent(FunctionModel(model), name="scripted")])
        try:
            service = AgentService()
            service.select(name="scripted")
            assert str(await service.run("go")) == "done"
        finally:
            module.unload()
        return self.replies
