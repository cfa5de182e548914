"""OpenAI's Responses, as the official `openai` package sees it and held against that package's schemas."""

import contextlib
import json
import re

import openai
import parrot
import pytest
from agent_scripts import CALLS, COMMAND, FUNCTIONS, QUESTION, REASONING, SYSTEM, TEXT, is_same_prompt, second_turn
from gateway import read_events, serve_http
from harness import serve
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

ROUTE = "/v1/responses"
FUNCTION = {"type": "function", **FUNCTIONS[0], "strict": False}
CUSTOM = {"type": "custom", "name": "run", "description": "Runs it."}
WAIT = {"type": "function", **FUNCTIONS[1], "name": "wait"}
NAMESPACE = {"type": "namespace", "name": "ide", "description": "", "tools": [WAIT]}
HELLO = {"model": "any", "input": QUESTION}
AGENT = {**HELLO, "instructions": SYSTEM, "tools": [FUNCTION, NAMESPACE], "reasoning": {"effort": "medium"}}
PART = r" content_part.added( (?P<part>reasoning|output)_text.delta)+ (?P=part)_text.done content_part.done"
CALL = r"( (?P<call>function_call_arguments|custom_tool_call_input).delta)+ (?P=call).done"
ORDER = rf"created in_progress( output_item.added({PART}|{CALL}) output_item.done)* (completed|incomplete)"
EVENT = TypeAdapter(ResponseStreamEvent)


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    model = parrot.write(tmp_path_factory.mktemp("caller"), CALLS)
    with serve(model, "--chat-format", "v4") as daemon, serve_http(daemon.socket) as gateway:
        yield gateway


def text_of(item):
    return item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))


def checked_events(gateway, body):
    """Each item's deltas add up to it, and the items to the last event's output."""
    events = gateway.events(ROUTE, body)
    assert re.fullmatch(ORDER, " ".join(event["type"].removeprefix("response.") for event in events))
    output = events[-1]["response"]["output"]
    for number, event in enumerate(events):
        assert EVENT.validate_python(event, strict=True).sequence_number == number
        assert "item_id" not in event or event["item_id"] == output[event["output_index"]]["id"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == output
    for item in output:
        assert "".join(event.get("delta", "") for event in events if event.get("item_id") == item["id"]) == text_of(
            item
        )
    return events


@pytest.mark.parametrize("tool", [FUNCTION, CUSTOM], ids=["function", "custom"])
def test_a_streamed_tool_loop_replays_what_the_model_wrote(caller, tool):
    responses, is_custom = caller.client().responses, tool is CUSTOM
    asked, salt = {**AGENT, "tools": [tool, NAMESPACE]}, {"cache_salt": tool["type"]}
    with responses.stream(**asked, extra_body=salt) as stream:
        first = stream.get_final_response()
    whole = responses.create(**asked, extra_body=salt)
    Response.model_validate(whole.to_dict(), strict=True)
    for reply in whole, first:
        thought, _, run, wait = reply.output
        assert (reply.status, thought.content[0].text, reply.output_text) == ("completed", REASONING, TEXT)
        assert (run.input if is_custom else json.loads(run.arguments)["input"]) == COMMAND
        assert (wait.namespace, wait.name, wait.arguments) == ("ide", "wait", "{}")
        assert (reply.usage.output_tokens, reply.usage.output_tokens_details.reasoning_tokens) == (9, 2)

    results = [
        {"type": f"{run.type}_output", "call_id": run.call_id, "output": "one"},
        {"type": "function_call_output", "call_id": wait.call_id, "output": [{"type": "input_text", "text": "two"}]},
    ]
    asked["input"] = [{"role": "user", "content": QUESTION}, *first.output, *results]
    usage = responses.create(**asked, extra_body=salt).usage
    assert usage.input_tokens_details.cached_tokens > first.usage.input_tokens - 64
    assert is_same_prompt(caller, second_turn() | salt, usage.input_tokens)


@pytest.mark.parametrize("tool", [FUNCTION, CUSTOM], ids=["function", "custom"])
def test_the_events_follow_the_schema_and_arguments_come_as_they_are_written(caller, tool):
    asked = {**AGENT, "tools": [tool, NAMESPACE]}
    assert sum("delta" in event and event["output_index"] == 2 for event in checked_events(caller, asked)) >= 3
    cut = checked_events(caller, {**asked, "max_output_tokens": 6})[-1]["response"]
    assert (cut["incomplete_details"], cut["output"][-1]["status"]) == ({"reason": "max_output_tokens"}, "incomplete")
    whole = caller.client().responses.create(**asked, max_output_tokens=6)
    assert (whole.status, [item.type for item in whole.output]) == ("incomplete", ["reasoning", "message"])


def test_a_custom_tools_text_is_whole_wherever_its_escapes_are_cut(tmp_path):
    opening = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>run<｜tool▁sep｜>"
    script = [
        opening + '{ "in',
        'put" :"a\\',
        "n\\ud8",
        "3d\\",
        'ude00\\""}',
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ]
    with serve(parrot.write(tmp_path, script), "--chat-format", "v3.1") as daemon, serve_http(daemon.socket) as gateway:
        (call,) = checked_events(gateway, {**HELLO, "tools": [CUSTOM]})[-1]["response"]["output"]
    assert call["input"] == 'a\n😀"'


def test_a_request_as_a_coding_agent_sends_it(caller):
    """Such a client keeps only the opaque field of a reasoning item, and offers web search unasked."""
    lark = {"type": "grammar", "syntax": "lark", "definition": "start: /(?s).+/"}
    asked = {**AGENT, "tools": [CUSTOM | {"format": lark}, NAMESPACE, {"type": "web_search"}], "store": False}
    asked |= {"include": ["reasoning.encrypted_content"], "prompt_cache_key": "k", "parallel_tool_calls": False}
    thought, _, run = checked_events(caller, asked)[-1]["response"]["output"]

    def prompt_tokens(**reasoning):
        result = {"type": "custom_tool_call_output", "call_id": run["call_id"], "output": "ok"}
        opening = [
            {"type": "message", "role": role, "content": [{"type": "input_text", "text": "Hi"}]}
            for role in ("developer", "user")
        ]
        items = [*opening, {"type": "reasoning", "summary": [], **reasoning}, run, result]
        return caller.client().responses.create(**{**asked, "input": items}).usage.input_tokens

    foreign = prompt_tokens(encrypted_content="gAAAAB")
    assert prompt_tokens(encrypted_content=thought["encrypted_content"]) == foreign + len(REASONING)
    assert caller.log().count("key tools.web_search\n") == 1


def test_formats_and_forced_calls_reach_the_daemon(daemon):
    class Answer(BaseModel):
        sure: bool

    with serve_http(daemon.socket) as gateway:
        responses, asked = gateway.client().responses, {**HELLO, "temperature": 0, "max_output_tokens": 400}
        assert isinstance(responses.parse(**asked, text_format=Answer).output_parsed, Answer)
        assert responses.create(**asked, text={"format": {"type": "json_object"}}).output_text.lstrip()[0] == "{"
        digits = CUSTOM | {"format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]{3}|no"}}
        only = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "run"}]}
        for choice in only, only["tools"][0]:
            reply = responses.create(**asked, tools=[NAMESPACE, digits], tool_choice=choice, parallel_tool_calls=False)
            assert re.fullmatch("[0-9]{3}|no", reply.output[-1].input)

        def lark_call(definition):
            tool = CUSTOM | {"format": {"type": "grammar", "syntax": "lark", "definition": definition}}
            return responses.create(**asked, tools=[tool], tool_choice=only["tools"][0]).output[-1].input

        assert re.fullmatch(r"go \d\d\n", lark_call('start: "go " DIGIT~2 LF\n%import common (DIGIT, LF)'))
        with pytest.raises(openai.BadRequestError, match="tool run: line 2 of the Lark grammar: %declare is not"):
            lark_call("start: A\n%declare A")


def test_a_last_turn_of_the_assistant_is_continued_only_if_it_was_cut(caller):
    turns = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
    for status, continues in ("completed", False), ("incomplete", True):
        usage = caller.client().responses.create(model="any", input=[turns[0], turns[1] | {"status": status}]).usage
        assert usage.input_tokens == len(caller.prompt_tokens(messages=turns, continue_final_message=continues))


@pytest.mark.parametrize(
    ("body", "code", "param"),
    [
        ({"previous_response_id": "resp_1"}, "unsupported", "previous_response_id"),
        ({"conversation": "conv_1"}, "unsupported", "conversation"),
        ({"background": True}, "unsupported", "background"),
        ({"input": [{"id": "msg_1"}]}, "unsupported", "input"),
        ({"input": [{"type": "computer_call"}]}, "unsupported", "input"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "unsupported", "input"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "invalid_request", "input"),
        ({"input": []}, "invalid_request", "input"),
        ({"input": "a" * 20_000}, "context_length_exceeded", None),
        ({"tools": [{"type": "file_search"}]}, "unsupported", "tools"),
        ({"tool_choice": {"type": "web_search"}}, "invalid_request", "tool_choice"),
        ({"text": {"format": {"type": "json_schema"}}}, "invalid_request", "text"),
        ({"include": ["message.output_text.logprobs"]}, "unsupported", "include"),
        ({"top_logprobs": 2}, "unsupported", "top_logprobs"),
        ({"messages": [{"role": "user", "content": "a"}]}, "unsupported", "messages"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(caller, body, code, param):
    with pytest.raises(openai.BadRequestError) as caught:
        caller.client().post("/responses", body={**HELLO, **body, "stream": True}, cast_to=object)
    assert (caught.value.code, caught.value.param) == (code, param)


def test_a_stream_that_fails_says_so_in_both_ways(tmp_path):
    model = parrot.write(tmp_path, ["on ", "and on "], endless=True)
    with (
        serve(model, "--kv-tokens", 1 << 18) as daemon,
        serve_http(daemon.socket) as gateway,
        contextlib.closing(gateway.connect()) as connection,
    ):
        connection.request("POST", ROUTE, json.dumps({**HELLO, "stream": True}))
        response, stream = connection.getresponse(), gateway.client().responses.create(**HELLO, stream=True)
        daemon.stop()
        error, failed = map(EVENT.validate_python, read_events(response.read().decode())[-2:])
        assert (error.code, failed.response.status, failed.response.error.code) == (
            "unavailable",
            "failed",
            "server_error",
        )
        with pytest.raises(openai.APIError, match="stopping"):
            list(stream)
