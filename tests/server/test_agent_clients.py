"""Agent frameworks and Anthropic's client work on their default settings. A scripted model writes the calls."""

import json

import pytest
from pydantic import BaseModel

from tests.helpers.openai_client import client_of
from tests.helpers.other_clients import run_client
from tests.helpers.scripted import FORECAST, GREETING, THOUGHT, scripted_model
from tests.helpers.servers import KEY, serving
from tests.support import eventually

pytestmark = pytest.mark.slow

SHARED = '''
import asyncio, json
from pydantic import BaseModel

class Forecast(BaseModel):
    city: str
    degrees: int

asked = []

def weather(city: str) -> str:
    """Today's weather in a city."""
    asked.append(city)
    return "12 degrees"
'''


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agent")
    settings = {"TIFFIN_API_KEY": KEY, "TIFFIN_FRONT_WORKERS": "2", "TIFFIN_DATA_DIR": str(folder / "data")}
    with serving(scripted_model(folder / "model"), **settings) as server:
        yield server


@pytest.fixture
def client(server):
    return client_of(server).with_options(api_key=KEY)


def run(server, script):
    of_openai = {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": KEY}
    return run_client(SHARED + script, **of_openai, ANTHROPIC_BASE_URL=server.url, ANTHROPIC_API_KEY=KEY)


def test_the_openai_packages_responses(client):
    class Forecast(BaseModel):
        city: str
        degrees: int

    assert client.responses.create(model="gpt-5", input="Hi").output_text == GREETING
    with client.responses.stream(model="gpt-5", input="Hi") as stream:
        assert "".join(each.delta for each in stream if each.type == "response.output_text.delta") == GREETING
    tools = [{"type": "function", "name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}}]
    asked = client.responses.create(model="gpt-5", input="Oslo?", tools=tools)
    result = {"type": "function_call_output", "call_id": asked.output[-1].call_id, "output": "12"}
    for _ in range(8):  # Each has a new connection, which either front worker may accept.
        options = {"previous_response_id": asked.id, "extra_headers": {"Connection": "close"}}
        answer = client.responses.parse(model="gpt-5", input=[result], text_format=Forecast, **options)
        assert answer.output_parsed == Forecast(**FORECAST)


def test_responses_in_a_batch(client):
    line = {"custom_id": "a", "method": "POST", "url": "/v1/responses", "body": {"model": "gpt-5", "input": "Hi"}}
    file = client.files.create(file=("in.jsonl", json.dumps(line).encode()), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint="/v1/responses", completion_window="24h")
    output = eventually(lambda: client.batches.retrieve(batch.id).output_file_id)
    body = client.files.content(output).json()["response"]["body"]
    assert (body["output"][-1]["content"][0]["text"], body["store"]) == (GREETING, False)


def test_the_agents_sdk(server):
    script = """
from agents import Agent, Runner, function_tool

agent = Agent(name="Forecaster", instructions="Use tools.", tools=[function_tool(weather)], output_type=Forecast)

async def main():
    whole, streamed = await Runner.run(agent, "Oslo?"), Runner.run_streamed(agent, "Oslo?")
    async for _ in streamed.stream_events():
        pass
    print(json.dumps([asked, whole.final_output.model_dump(), streamed.final_output.model_dump()]))

asyncio.run(main())
"""
    assert run(server, script) == [["Oslo"] * 2, FORECAST, FORECAST]


@pytest.mark.parametrize("model", ["openai:local", "openai-chat:local", "anthropic:local"])
def test_pydantic_ai(server, model):
    script = f"""
from pydantic_ai import Agent

agent = Agent("{model}", instructions="Use tools.", tools=[weather], output_type=Forecast)

async def main():
    whole = await agent.run("Oslo?")
    async with agent.run_stream("Oslo?") as stream:
        streamed = await stream.get_output()
    thoughts = [part.content or part.provider_details["raw_content"][0]
                for message in whole.all_messages() for part in message.parts if part.part_kind == "thinking"]
    print(json.dumps([asked, thoughts, whole.output.model_dump(), streamed.model_dump()]))

asyncio.run(main())
"""
    assert run(server, script) == [["Oslo"] * 2, [THOUGHT], FORECAST, FORECAST]


def test_anthropics_client(server):
    script = """
import anthropic

client = anthropic.Anthropic()
given = {"model": "claude", "messages": [{"role": "user", "content": "Oslo?"}]}
with client.messages.stream(**given, max_tokens=100) as stream:
    text, counted = "".join(stream.text_stream), client.messages.count_tokens(**given).input_tokens
    assert stream.get_final_message().usage.input_tokens == counted
tool = anthropic.beta_tool(weather)
with client.messages.stream(**given, max_tokens=100, tools=[tool.to_dict()]) as stream:
    thought, call = stream.get_final_message().content
last = client.beta.messages.tool_runner(**given, max_tokens=100, tools=[tool]).until_done()
try:
    client.with_options(api_key="wrong").messages.create(**given, max_tokens=1)
except anthropic.AuthenticationError as error:
    refusal = error.body["error"]["type"]
print(json.dumps([text, thought.thinking, call.input, asked, json.loads(last.content[0].text), refusal]))
"""
    assert run(server, script) == [GREETING, THOUGHT, {"city": "Oslo"}, ["Oslo"], FORECAST, "authentication_error"]
