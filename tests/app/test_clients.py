"""Agent frameworks, unmodified, against a server on k3-nano. Each makes a tool call and gets a structured reply."""

import asyncio
from typing import Literal

import pytest
from pydantic import BaseModel
from serving import KEY, serving

pytestmark = pytest.mark.slow
QUESTION, MISSING = "What is the weather in Paris?", "needs the `clients` extra"
OPTIONS = {"temperature": 0, "max_tokens": 120}


class Forecast(BaseModel):
    sky: Literal["clear", "cloudy"]
    windy: bool


@pytest.fixture(scope="module")
def url():
    with serving("--backbone", "original") as server:
        yield server.url


@pytest.fixture
def tool():
    def get_weather(city: str) -> str:
        get_weather.cities.append(city)
        return "sunny, 21 C"

    get_weather.cities = []
    return get_weather


def test_the_openai_agents_sdk(url, tool):
    agents, openai = pytest.importorskip("agents", reason=MISSING), pytest.importorskip("openai")
    agents.set_tracing_disabled(True)

    def run(settings, **options):
        model = agents.OpenAIChatCompletionsModel("k3-nano", openai.AsyncOpenAI(base_url=url, api_key=KEY))
        agent = agents.Agent("weather", model=model, model_settings=agents.ModelSettings(**settings), **options)
        return asyncio.run(agents.Runner.run(agent, QUESTION)).final_output

    named = OPTIONS | {"tool_choice": "get_weather", "parallel_tool_calls": False}
    assert "sunny" in run(named, tools=[agents.function_tool(tool)]) and tool.cities == ["Paris"]
    assert isinstance(run(OPTIONS, output_type=Forecast), Forecast)


def test_pydantic_ai(url, tool):
    pydantic_ai = pytest.importorskip("pydantic_ai", reason=MISSING)
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def run(**options):
        model = OpenAIChatModel("k3-nano", provider=OpenAIProvider(base_url=url, api_key=KEY))
        return asyncio.run(pydantic_ai.Agent(model, model_settings=OPTIONS, **options).run(QUESTION)).output

    assert "sunny" in run(tools=[tool]) and tool.cities == ["Paris"]
    for output in (Forecast, pydantic_ai.NativeOutput(Forecast)):  # by a tool that must be called; by response_format
        assert isinstance(run(output_type=output), Forecast)


def test_langchain(url, tool):
    model = pytest.importorskip("langchain_openai", reason=MISSING).ChatOpenAI(
        model="k3-nano", base_url=url, api_key=KEY, **OPTIONS
    )
    [call] = model.bind_tools([tool], strict=True, parallel_tool_calls=False).invoke(QUESTION).tool_calls
    assert (call["name"], call["args"]) == ("get_weather", {"city": "Paris"})
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Forecast, method=method).invoke(QUESTION), Forecast)
