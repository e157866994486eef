"""Tests of agent frameworks against `constrain serve`, with one tool and a real model."""

import functools

import openai
import pydantic
import pytest

import constrain
from support import loopback_server

QUESTION = "What is the weather in Oslo?"


class Report(pydantic.BaseModel):
    city: str
    degrees: int = pydantic.Field(description="The temperature in Celsius")


EXPECTED_REPORT = Report(city="Oslo", degrees=17)


@pytest.fixture(scope="module")
def base_url(granite):
    with pytest.MonkeyPatch.context() as patch, loopback_server.serve_model(granite) as client:
        # The frameworks run with their default settings, which send no seed.
        patch.setattr(constrain, "agenerate", functools.partial(constrain.agenerate, seed=0))
        patch.setenv("OPENAI_BASE_URL", str(client.base_url))
        patch.setenv("OPENAI_API_KEY", "none")
        patch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
        yield str(client.base_url)


@pytest.fixture
def weather_tool(base_url):
    def weather(city: str) -> str:
        """Get the weather in a city."""
        weather.requested_cities.append(city)
        return "Sunny, 17 degrees Celsius"

    weather.requested_cities = []
    return weather


async def test_agents_sdk_calls_tool_and_returns_typed_output(weather_tool):
    import agents

    agent = agents.Agent(
        "forecaster", tools=[agents.function_tool(weather_tool)], output_type=Report
    )
    result = await agents.Runner.run(agent, QUESTION)
    assert (result.final_output, weather_tool.requested_cities) == (EXPECTED_REPORT, ["Oslo"])


async def test_pydantic_ai_calls_tool_and_returns_typed_output(weather_tool):
    import pydantic_ai

    agent = pydantic_ai.Agent("openai:granite", tools=[weather_tool], output_type=Report)
    result = await agent.run(QUESTION)
    assert (result.output, set(weather_tool.requested_cities)) == (EXPECTED_REPORT, {"Oslo"})


def test_langchain_agent_calls_tool_and_returns_typed_output(weather_tool):
    from langchain.agents import create_agent

    agent = create_agent("openai:granite", tools=[weather_tool], response_format=Report)
    result = agent.invoke({"messages": [{"role": "user", "content": QUESTION}]})
    assert (result["structured_response"], weather_tool.requested_cities) == (
        EXPECTED_REPORT,
        ["Oslo"],
    )


def test_instructor_returns_response_model(base_url):
    import instructor

    messages = [{"role": "user", "content": "It is 17 degrees in Oslo."}]
    client = instructor.from_openai(openai.OpenAI())
    report = client.create(model="granite", messages=messages, response_model=Report)
    assert report.model_dump() == EXPECTED_REPORT.model_dump()
