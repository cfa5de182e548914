"""An agent's loop through the official client and the gateway, on the default model, which calls only if forced."""

import json
import sys
from pathlib import Path

import jsonschema

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "system"))

import smollm  # noqa: E402
from gateway import serve_http  # noqa: E402
from harness import serve  # noqa: E402


def with_members(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


PARAMETERS = {
    "weather": with_members(city={"type": "string", "maxLength": 30}),
    "clock": with_members(zone={"enum": ["CET", "UTC"]}),
}
RESULTS = {"weather": "It is 21 degrees.", "clock": "It is noon."}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": p}} for name, p in PARAMETERS.items()]
REPORT = with_members(degrees={"type": "integer"})


def test_an_agent_calls_tools_and_reports():
    messages = [{"role": "user", "content": "How many degrees is it in Paris?"}]
    arguments = []
    with serve(smollm.download()) as daemon, serve_http(daemon.socket) as gateway:
        client = gateway.client()
        common = {"model": client.models.list().data[0].id, "tools": TOOLS, "temperature": 0, "max_tokens": 80}
        for choice in [{"type": "function", "function": {"name": "weather"}}, "required"]:
            reply = client.chat.completions.create(
                **common, messages=messages, tool_choice=choice, parallel_tool_calls=False
            )
            assert reply.choices[0].finish_reason == "tool_calls" and not reply.choices[0].message.content
            (call,) = reply.choices[0].message.tool_calls
            arguments.append(json.loads(call.function.arguments))
            jsonschema.validate(arguments[-1], PARAMETERS[call.function.name])
            result = {"role": "tool", "tool_call_id": call.id, "content": RESULTS[call.function.name]}
            messages += [reply.choices[0].message, result]
        shape = {"type": "json_schema", "json_schema": {"name": "report", "schema": REPORT}}
        report = client.chat.completions.create(**common, messages=messages, tool_choice="none", response_format=shape)
    assert arguments[0] == {"city": "Paris"}
    assert json.loads(report.choices[0].message.content) == {"degrees": 21}
    assert reply.usage.prompt_tokens_details.cached_tokens > reply.usage.prompt_tokens / 2
