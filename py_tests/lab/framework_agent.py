"""Runs one turn of an agent of the framework in argv[1], through the host, on the model at argv[2]."""

import asyncio
import sys

from agentkernel import AgentService

URL = sys.argv[2]


def openai():
    from agentkernel.openai import OpenAIModule
    from agents import Agent, OpenAIChatCompletionsModel
    from openai import AsyncOpenAI

    model = OpenAIChatCompletionsModel("gpt-4o", AsyncOpenAI(base_url=URL))
    return OpenAIModule([Agent(name="coder", instructions="Help.", model=model)])


def langgraph():
    from agentkernel.langgraph import LangGraphModule, LangGraphToolBuilder
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="gpt-4o", base_url=URL)
    return LangGraphModule([create_agent(model, LangGraphToolBuilder.bind([]), name="coder")])


def adk():
    from agentkernel.adk import GoogleADKModule
    from google.adk.agents import Agent
    from google.adk.models.lite_llm import LiteLlm

    return GoogleADKModule(
        [Agent(name="coder", description="Helps.", model=LiteLlm("openai/gpt-4o", api_base=URL))]
    )


def crewai():
    from agentkernel.crewai import CrewAIModule
    from crewai import LLM, Agent

    return CrewAIModule(
        [Agent(role="coder", goal="Help.", backstory="Helps.", llm=LLM(model="gpt-4o", base_url=URL))]
    )


def pydanticai():
    from agentkernel.pydanticai import PydanticAIModule
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return PydanticAIModule(
        [Agent(OpenAIChatModel("gpt-4o", provider=OpenAIProvider(base_url=URL)), name="coder")]
    )


def smolagents(kind="ToolCallingAgent"):
    import smolagents
    from agentkernel.smolagents import SmolagentsModule

    model = smolagents.OpenAIServerModel("gpt-4o", api_base=URL)
    return SmolagentsModule(
        [getattr(smolagents, kind)(tools=[], model=model, name="coder", description="Helps.")]
    )


def smolagents_code():
    return smolagents("CodeAgent")


async def main():
    service = AgentService()
    service.select(name="coder")
    print("answer:", await service.run("Go."))


if __name__ == "__main__":
    module = globals()[sys.argv[1]]()
    asyncio.run(main())
