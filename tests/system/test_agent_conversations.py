"""Conversations as agents send them give the prompt of the tidy conversation that they stand for."""

import random

import pytest
from text_folders import ASSISTANT, BOS, EOS, USER, tokenize, tokenizer, write

WITH_TOOLS = ["v3", "r1", "v3.1", "v3.2", "v4", "chatml"]
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(*ids, content=None, arguments="{}", **more):
    calls = [{"id": each, "type": "function", "function": {"name": "f", "arguments": arguments}} for each in ids]
    return say("assistant", content, tool_calls=calls, **more)


def result(call_id, content=None):
    return say("tool", content or f"result {call_id}", tool_call_id=call_id)


SYSTEM, QUESTION, ANSWER, NOTE = say("system", "S"), say("user", "q"), say("assistant", "a"), say("system", "N")


@pytest.fixture
def prompts(tmp_path):
    """Renders several conversations in one format. A refusal gives its message."""
    folder = write(tmp_path, tokenizer())

    def render(name, *conversations, **more):
        replies = tokenize(folder, [{"messages": each, **more} for each in conversations], "--chat-format", name)
        return [reply.get("text") or reply["error"]["message"] for reply in replies]

    return render


ALIKE = {
    "developer": ([say("developer", "S"), QUESTION], [SYSTEM, QUESTION]),
    "results out of order": (
        [QUESTION, calling("1", "2", "3"), result("3"), result("1"), result("2")],
        [QUESTION, calling("1", "2", "3"), result("1"), result("2"), result("3")],
    ),
    "a result with an unknown id": (
        [QUESTION, calling("1", "2"), result("x", "result 2"), result("1")],
        [QUESTION, calling("1", "2"), result("1"), result("2")],
    ),
    "words between results": (
        [QUESTION, calling("1", "2"), result("2"), QUESTION, result("1")],
        [QUESTION, calling("1", "2"), result("1"), result("2"), QUESTION],
    ),
    "a note before the result": (
        [QUESTION, calling("1"), NOTE, result("1")],
        [QUESTION, calling("1"), result("1"), NOTE],
    ),
    "a split turn": (
        [
            QUESTION,
            say("assistant", "", reasoning_content="hm"),
            ANSWER,
            calling("1"),
            calling("2"),
            result("1"),
            result("2"),
        ],
        [QUESTION, calling("1", "2", content="a", reasoning_content="hm"), result("1"), result("2")],
    ),
    "a split answer": ([QUESTION, ANSWER, ANSWER, QUESTION], [QUESTION, say("assistant", "a\n\na"), QUESTION]),
    "parts": (
        [
            say(
                "user",
                [{"type": "text", "text": "12"}, {"type": "text", "text": ""}, {"type": "input_text", "text": "30"}],
            )
        ],
        [say("user", "12\n\n30")],
    ),
    "a thinking part": (
        [QUESTION, calling("1", content=[{"type": "thinking", "thinking": "hm"}]), result("1")],
        [QUESTION, calling("1", reasoning_content="hm"), result("1")],
    ),
    "an SDK's own message": (
        [QUESTION, say("assistant", None, refusal="a", annotations=[], tool_calls=[], function_call=None), QUESTION],
        [QUESTION, ANSWER, QUESTION],
    ),
}


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_an_untidy_conversation_reads_as_the_tidy_one(prompts, name):
    texts = prompts(name, *(each for pair in ALIKE.values() for each in pair), tools=TOOLS, reasoning_effort="low")
    for kind, untidy, tidy in zip(ALIKE, texts[::2], texts[1::2], strict=True):
        assert untidy == tidy, kind
        assert tidy.startswith((BOS, "<|im_start|>")), kind


@pytest.mark.parametrize("name", ["v3.2", "v4"])
def test_a_late_system_message_joins_the_users_turn(prompts, name):
    assert prompts(name, [SYSTEM, NOTE, QUESTION, NOTE], [QUESTION, NOTE, ANSWER, NOTE], thinking=True) == [
        f"{BOS}S\n\nN{USER}q\n\nN{ASSISTANT}<think>",
        f"{BOS}{USER}q\n\nN{ASSISTANT}</think>a{EOS}{USER}N{ASSISTANT}<think>",
    ]
    loop = [QUESTION, calling("1", reasoning_content="hm"), result("1"), say("developer", "N")]
    [text] = prompts(name, loop, thinking=True, tools=TOOLS)
    assert "<think>hm</think>" in text and text.endswith(f"N{ASSISTANT}<think>")


@pytest.mark.parametrize(("name", "tag"), [("v3", ""), ("v3.1", "</think>"), ("v3.2", "</think>"), ("v4", "</think>")])
def test_every_turn_of_the_assistant_has_its_marker(prompts, name, tag):
    turn = ASSISTANT + tag
    assert prompts(name, [SYSTEM], [SYSTEM, ANSWER, QUESTION]) == [f"{BOS}S{turn}", f"{BOS}S{turn}a{EOS}{USER}q{turn}"]
    for keys in {"add_generation_prompt": True}, {"chat_template_kwargs": {"continue_final_message": False}}:
        assert prompts(name, [QUESTION, ANSWER], **keys) == [f"{BOS}{USER}q{turn}a{EOS}{turn}"]
    assert prompts(name, [QUESTION, ANSWER], continue_final_message=True) == [f"{BOS}{USER}q{turn}a"]


def test_an_ending_that_cannot_be_written_is_refused(prompts):
    assert "unless the last message" in prompts("v4", [QUESTION], continue_final_message=True)[0]
    assert "unless the last message" in prompts("v4", [QUESTION], add_generation_prompt=False)[0]
    assert "opposite" in prompts("v4", [QUESTION, ANSWER], add_generation_prompt=True, continue_final_message=True)[0]


@pytest.mark.parametrize(
    ("name", "endings"),
    [
        ("r1", ["<think>\nhm", "<think>\nhm\n</think>\n\nSo", "<think>\n\n</think>\n\n"]),
        *((name, ["<think>hm", "<think>hm</think>So", "</think>"]) for name in ("v3.1", "v3.2", "v4")),
    ],
)
def test_a_thought_begun_in_the_content_is_continued(prompts, name, endings):
    contents = ["<think>\nhm", "<think>hm</think>\n\nSo", "<think>\n\n</think>\n\n"]
    texts = prompts(name, *([QUESTION, say("assistant", each)] for each in contents))
    assert texts == [f"{BOS}{USER}q{ASSISTANT}{ending}" for ending in endings]


@pytest.mark.parametrize("name", ["v3.2", "v4"])
def test_a_thought_in_an_earlier_content_is_reasoning(prompts, name):
    typed, apart = (
        [QUESTION, calling("1", **parts), result("1")]
        for parts in ({"content": "<think>hm</think>\n\nSo"}, {"content": "So", "reasoning_content": "hm"})
    )
    assert len(set(prompts(name, typed, apart, tools=TOOLS, thinking=True))) == 1


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_broken_arguments_and_results_without_calls_reach_the_model(prompts, name):
    broken = ['{"path": "a.t', "[1, 2]", '"text"']
    texts = prompts(name, *([QUESTION, calling("1", arguments=each), result("1")] for each in broken))
    assert all(arguments in text for arguments, text in zip(broken, texts, strict=True))
    whole, trimmed = prompts(
        name, [QUESTION, calling("1"), result("1"), ANSWER, QUESTION], [result("1"), ANSWER, QUESTION]
    )
    assert whole.endswith(trimmed.removeprefix(BOS)) and "result 1" in trimmed


def test_an_effort_turns_thinking_on_where_the_model_can_think(prompts):
    assert prompts("v3", [QUESTION], reasoning_effort="high") == [f"{BOS}{USER}q{ASSISTANT}"]
    assert prompts("v3.1", [QUESTION], reasoning_effort="high")[0].endswith("<think>")
    assert prompts("v3.1", [QUESTION], reasoning_effort="none")[0].endswith("</think>")
    assert prompts("v3.1", [QUESTION], reasoning_effort="high", thinking=False)[0].endswith("</think>")
    assert prompts("v4", [QUESTION], chat_template_kwargs={"thinking_mode": "thinking"})[0].endswith("<think>")


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_no_text_is_dropped_from_any_order_of_roles(prompts, name):
    generator = random.Random(18)
    roles = ["system", "developer", "user", "assistant", "tool"]
    conversations = [
        [say(generator.choice(roles), f"<{i}>") for i in range(generator.randint(1, 7))] for _ in range(300)
    ]
    for messages, text in zip(conversations, prompts(name, *conversations, reasoning_effort="low"), strict=True):
        assert all(text.count(message["content"]) == 1 for message in messages), (messages, text)
        if name in ("v3.2", "v4") and messages[-1]["role"] != "assistant":
            assert text.endswith("<think>"), messages
