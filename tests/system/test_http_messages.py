"""Anthropic's Messages, as the official `anthropic` package sees it and held against that package's schemas."""

import contextlib
import json
import re

import anthropic
import parrot
import pytest
from agent_scripts import CALLS, COMMAND, FUNCTIONS, QUESTION, REASONING, SYSTEM, TEXT, is_same_prompt, second_turn
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from gateway import KEYS, read_events, serve_http
from harness import serve
from pydantic import TypeAdapter

ROUTE = "/v1/messages"
TOOLS = [{"name": f["name"], "description": f.get("description"), "input_schema": f["parameters"]} for f in FUNCTIONS]
HELLO = {"model": "any", "max_tokens": 100, "messages": [{"role": "user", "content": QUESTION}]}
AGENT = {**HELLO, "system": SYSTEM, "tools": TOOLS, "thinking": {"type": "adaptive"}}
ORDER = "message_start( content_block_start( content_block_delta)* content_block_stop)* message_delta message_stop"


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    model = parrot.write(tmp_path_factory.mktemp("caller"), CALLS)
    with serve(model, "--chat-format", "v4") as daemon, serve_http(daemon.socket) as gateway:
        yield gateway


def checked_events(gateway, body):
    events = gateway.events(ROUTE, body)
    assert re.fullmatch(ORDER, " ".join(event["type"] for event in events))
    opened = -1
    for event in events:
        TypeAdapter(RawMessageStreamEvent).validate_python(event, strict=True)
        opened += event["type"] == "content_block_start"
        assert event.get("index", opened) == opened
    return events


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens


def test_budget_tokens_bounds_the_thinking(caller):
    asked = {**AGENT, "thinking": {"type": "enabled", "budget_tokens": 1}}
    thought, text, *_ = caller.anthropic().messages.create(**asked).content
    assert REASONING.startswith(thought.thinking) and len(thought.thinking) < len(REASONING) and text.text == TEXT


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_streamed_tool_loop_replays_what_the_model_wrote(caller, display):
    messages = caller.anthropic().messages
    asked = {**AGENT, "thinking": {"type": "enabled", "budget_tokens": 1024, "display": display}}
    salt = {"cache_salt": display}
    with messages.stream(**asked, extra_body=salt) as stream:
        first = stream.get_final_message()
    whole = messages.create(**asked, extra_body=salt)
    Message.model_validate(whole.to_dict(), strict=True)
    for reply in first, whole:
        thought, text, run, wait = reply.content
        assert (thought.thinking, text.text) == (REASONING * (display != "omitted"), TEXT)
        assert (run.name, run.input, wait.name, wait.input) == ("run", {"input": COMMAND}, "ide.wait", {})
        assert (reply.stop_reason, reply.usage.output_tokens) == ("tool_use", 9)

    results = [
        {"type": "tool_result", "tool_use_id": first.content[3].id, "content": [{"type": "text", "text": "two"}]},
        {"type": "tool_result", "tool_use_id": first.content[2].id, "content": "one"},
        {"type": "text", "text": "Go on."},
    ]
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    asked["messages"] = [*HELLO["messages"], *turns]
    second = messages.create(**asked, extra_body=salt)
    assert (
        first.usage.cache_read_input_tokens,
        second.usage.cache_read_input_tokens > first.usage.input_tokens - 64,
    ) == (0, True)
    chat = second_turn({"role": "user", "content": "Go on."}) | salt
    assert is_same_prompt(caller, chat, prompt_tokens(second.usage))
    del asked["max_tokens"]
    assert messages.count_tokens(**asked).input_tokens == prompt_tokens(second.usage)


def test_the_events_follow_the_schema_and_arguments_come_as_they_are_written(caller):
    events = checked_events(caller, AGENT)
    pieces = [event["delta"]["partial_json"] for event in events if "delta" in event and event.get("index") == 2]
    assert len(pieces) >= 3 and json.loads("".join(pieces)) == {"input": COMMAND}
    assert events[0]["message"]["usage"] | {"output_tokens": 9} == events[-2]["usage"]


def test_a_call_that_the_limit_cuts_is_not_in_a_whole_reply(caller):
    assert checked_events(caller, {**AGENT, "max_tokens": 6})[-2]["delta"]["stop_reason"] == "max_tokens"
    reply = caller.anthropic().messages.create(**{**AGENT, "max_tokens": 6})
    assert ([block.type for block in reply.content], reply.stop_reason) == (["thinking", "text"], "max_tokens")


def test_a_stop_sequence_is_named(caller):
    asked = {**HELLO, "stop_sequences": ["never", " look"]}
    reply = caller.anthropic().messages.create(**asked)
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("Let me", "stop_sequence", " look")
    assert checked_events(caller, asked)[-2]["delta"] == {"stop_reason": "stop_sequence", "stop_sequence": " look"}
    assert caller.anthropic().messages.create(**HELLO).stop_reason == "end_turn"


def test_a_coding_agents_header_line_spoils_no_prefix(caller):
    def usage(*system):
        blocks = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in system]
        edits = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
        beta = caller.anthropic().beta.messages
        return beta.create(**HELLO, system=blocks, context_management=edits, metadata={"user_id": "u"}).usage

    line, text = "x-anthropic-billing-header: cc_version=2.1; cch=", "You write code. " * 20
    first, *others = usage(line + "1a;", text), usage(line + "2b3c;", text), usage(f"{line}4;\n\n{text}"), usage(text)
    assert {(prompt_tokens(each), each.cache_read_input_tokens) for each in others} == {(first.input_tokens, 320)}


def test_tool_choice(caller):
    def names(**choice):
        reply = caller.anthropic().messages.create(**AGENT, tool_choice=choice)
        return [block.name for block in reply.content if block.type == "tool_use"]

    assert (names(type="auto", disable_parallel_tool_use=True), names(type="none")) == (["run"], [])
    empty = {"name": "go", "input_schema": {"type": "object", "additionalProperties": False}}
    forced = {**HELLO, "max_tokens": 400, "tools": [TOOLS[0], empty], "extra_body": {"temperature": 0}}
    choice = {"type": "tool", "name": "go", "disable_parallel_tool_use": True}
    assert caller.anthropic().messages.create(**forced, tool_choice=choice).content[-1].name == "go"


def test_an_output_format_reaches_the_daemon(daemon):
    config = {"format": {"type": "json_schema", "schema": {"enum": ["yes"]}}, "effort": "high"}
    with serve_http(daemon.socket) as gateway:
        reply = gateway.anthropic().messages.create(**HELLO, output_config=config, thinking={"type": "disabled"})
    assert json.loads(reply.content[0].text) == "yes"


def test_other_blocks_come_to_text(caller):
    document = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "D"}}
    call = {"type": "tool_use", "id": "a", "name": "run", "input": {}}
    failure = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": "No."}
    messages = [
        {"role": "user", "content": [document]},
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, call]},
        {"role": "user", "content": [failure]},
        {"role": "assistant", "content": "Begun"},
    ]
    same = [
        {"role": "user", "content": "T\n\nD\n\nQ"},
        {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "run", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "a", "content": "Error:\n\nNo."},
        messages[-1],
    ]
    counted = caller.anthropic().messages.count_tokens(model="any", messages=messages)
    assert counted.input_tokens == len(caller.prompt_tokens(messages=same))


def said(content, role="user"):
    return {"messages": [{"role": role, "content": content}]}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (said("a" * 20_000), r"prompt is too long: 200\d\d tokens > 16384 maximum"),
        (said([{"type": "image", "source": {}}]), r'messages\[0\]: content\[0\]: a block of type "image" is not supp'),
        (said([{"type": "tool_result", "content": [{"type": "image"}]}]), '"image" is not supported'),
        (said([{"type": "text"}]), "a text block its text"),
        (said([{"type": "tool_use", "name": "f"}], "assistant"), "an object as its input"),
        (said("a", "tool"), "role must be"),
        ({"messages": []}, "at least one message"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, r'tools\[0\] has the type "web_search_'),
        ({"tools": [{"input_schema": {}}]}, r"tools\[0\] needs a function with a name"),
        ({"tool_choice": "auto"}, "tool_choice must be"),
        ({"thinking": True}, "thinking must be"),
        ({"mcp_servers": [{}]}, "mcp_servers is not supported"),
        ({"n": 2}, "n must be 1"),
        ({"parallel_tool_calls": False}, "parallel_tool_calls is not supported"),
        ({"temperature": -1}, "temperature"),
    ],
)
def test_a_bad_request_has_anthropics_shape(caller, body, cause):
    response = caller.ask(ROUTE, {**HELLO, **body, "stream": True})
    error = ErrorResponse.model_validate_json(response.text, strict=True).error
    assert (response.status, error.type) == (400, "invalid_request_error") and re.search(cause, error.message)


def test_a_key_comes_in_either_header_and_a_stream_ends_with_its_error(tmp_path):
    (tmp_path / "keys").write_text(KEYS[0])
    model = parrot.write(tmp_path, ["on ", "and on "], endless=True)
    with (
        serve(model, "--chat-format", "v3", "--kv-tokens", 1 << 18) as daemon,
        serve_http(daemon.socket, "--api-keys", tmp_path / "keys") as gateway,
        contextlib.closing(gateway.connect()) as connection,
    ):
        with pytest.raises(anthropic.AuthenticationError) as caught:
            gateway.anthropic(KEYS[1]).messages.create(**HELLO)
        assert caught.value.body["error"]["type"] == "authentication_error"
        assert gateway.anthropic(KEYS[0]).messages.create(**HELLO, thinking={"type": "adaptive"}).content
        assert gateway.ask(ROUTE, HELLO, Authorization=f"Bearer {KEYS[0]}", x_api_key="other").status == 200

        endless = {**HELLO, "max_tokens": 200_000, "stream": True, "ignore_eos": True}
        connection.request("POST", ROUTE, json.dumps(endless), {"x-api-key": KEYS[0]})
        response = connection.getresponse()
        daemon.stop()
        last = read_events(response.read().decode())[-1]
        assert ErrorResponse.model_validate(last).error.type == "overloaded_error"
