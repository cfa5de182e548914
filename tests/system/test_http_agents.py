"""Agent frameworks in their default settings run a streamed tool loop through the gateway."""

import asyncio
import contextlib
import json

import agents
import parrot
import pydantic_ai
import pytest
from gateway import serve_http
from harness import serve

# In V3.1's markup.
CALL = [
    '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{"city": "Os',
    'lo"}',
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
]
ANSWER = ["It is ", "cold."]


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    model = parrot.write(tmp_path_factory.mktemp("agent"), CALL, after_result=ANSWER)
    with serve(model, "--chat-format", "v3.1") as daemon, serve_http(daemon.socket) as running:
        yield running


@pytest.fixture
def weather(gateway, monkeypatch):
    """A tool that notes its calls. The frameworks find the gateway through their usual variables."""
    addresses = {"OPENAI_BASE_URL": f"{gateway.address}/v1", "ANTHROPIC_BASE_URL": gateway.address}
    for name, value in {**addresses, "OPENAI_API_KEY": "none", "ANTHROPIC_API_KEY": "none"}.items():
        monkeypatch.setenv(name, value)

    def weather(city: str) -> str:
        """Tells a city's weather."""
        weather.calls.append(city)
        return "-3 degrees"

    weather.calls = []
    return weather


def test_openai_agents(weather, monkeypatch):
    # Its one other default is to upload traces to OpenAI.
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    agents.set_trace_processors([])
    agent = agents.Agent(name="Forecaster", instructions="Be brief.", tools=[agents.function_tool(weather)])

    async def run():
        streamed = agents.Runner.run_streamed(agent, "How is Oslo?")
        assert "tool_output" in [getattr(event, "name", None) async for event in streamed.stream_events()]
        return [streamed.final_output, (await agents.Runner.run(agent, "How is Oslo?")).final_output]

    assert (asyncio.run(run()), weather.calls) == (["It is cold."] * 2, ["Oslo"] * 2)


@pytest.mark.parametrize(
    ("provider", "route"),
    [("openai", "/v1/responses"), ("openai-chat", "/v1/chat/completions"), ("anthropic", "/v1/messages")],
)
def test_pydantic_ai(gateway, weather, provider, route):
    async def run():
        async with pydantic_ai.Agent(f"{provider}:any", instructions="Be brief.", tools=[weather]) as agent:
            async with agent.run_stream("How is Oslo?") as streamed:
                first = await streamed.get_output()
            return [first, (await agent.run("And now?", message_history=streamed.all_messages())).output]

    earlier = len(gateway.log())
    assert (asyncio.run(run()), weather.calls) == (["It is cold."] * 2, ["Oslo"] * 2)
    assert f"route={route} " in gateway.log()[earlier:] and "unknown request key" not in gateway.log()[earlier:]


@contextlib.contextmanager
def saying(folder, *value):
    """A gateway before a model that calls `run` in V4's markup, with a value that is marked as no string."""
    opening = '\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="run">\n<｜DSML｜parameter name="a" string="false">'
    model = parrot.write(folder, [opening, *value, "</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>"])
    with serve(model, "--chat-format", "v4") as daemon, serve_http(daemon.socket) as running:
        yield running


MESSAGES = [{"role": "user", "content": "Go."}]
CHAT = {"model": "any", "messages": MESSAGES, "tools": [{"type": "function", "function": {"name": "run"}}]}


def fragments(gateway):
    """Of each call that streams, which is alike in all three APIs."""
    chunks = gateway.client().chat.completions.create(**CHAT, stream=True)
    chat = [(c.index, c.function.arguments) for chunk in chunks for c in chunk.choices[0].delta.tool_calls or []]
    events = gateway.events("/v1/responses", {"input": MESSAGES, "tools": [{"type": "function", "name": "run"}]})
    responses = [(e["output_index"], e["delta"]) for e in events if e["type"].endswith("arguments.delta")]
    tools = [{"name": "run", "input_schema": {"type": "object"}}]
    events = gateway.events("/v1/messages", {"messages": MESSAGES, "max_tokens": 99, "tools": tools})
    messages = [(e["index"], e["delta"]["partial_json"]) for e in events if e["type"] == "content_block_delta"]
    assert [each for each in chat if each[1]] == responses == [each for each in messages if each[1]]
    return [[text for index, text in responses if index == call] for call in range(responses[-1][0] + 1)]


def test_a_dsml_array_streams_as_it_is_written(tmp_path):
    with saying(tmp_path, '[{"b": "c', 'd"}, 1', "2]") as gateway:
        assert fragments(gateway) == [['{"a": [{"b": "c', 'd"}, 1', "2]", "}"]]


def test_a_value_that_proves_not_to_be_json_comes_as_a_string_in_the_next_call(tmp_path):
    with saying(tmp_path, '{"b": ', "True}") as gateway:
        unfinished, mended = ("".join(call) for call in fragments(gateway))
        (whole,) = gateway.client().chat.completions.create(**CHAT).choices[0].message.tool_calls
    assert unfinished == '{"a": {"b": True}'
    assert json.loads(mended) == json.loads(whole.function.arguments) == {"a": '{"b": True}'}
