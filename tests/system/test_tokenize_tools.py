"""Prompt formats with tools: declarations, calls and results, and what V3.2 and V4 do with reasoning."""

import json

import pytest
from harness import ROOT
from text_folders import ASSISTANT, BOS, EOS, MARKERS, USER, added, chat, tokenize, tokenizer, write

VECTOR = ROOT.parent / "shared" / "published" / "deepseek-v3.2" / "encoding"
V4_VECTORS = VECTOR.parents[1] / "deepseek-v4-flash" / "encoding"
DSML = "｜DSML｜"
DSML_ID = 256 + len(MARKERS)
QUESTION = {"role": "user", "content": "q"}
RESULT = {"role": "tool", "tool_call_id": "1", "content": "r"}


@pytest.fixture
def folder(tmp_path):
    contents = tokenizer()
    contents["added_tokens"].append(added(DSML_ID, DSML, False))
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v32"}')
    return write(tmp_path, contents)


def calling(*arguments, **more):
    calls = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": each}} for each in arguments]
    return {"role": "assistant", "tool_calls": calls, **more}


def render(folder, *messages, **more):
    return tokenize(folder, [{"messages": messages, **more}])[0]["text"]


@pytest.mark.skipif(not VECTOR.is_dir(), reason="DeepSeek's test vector is not here")
def test_deepseeks_own_vector(folder):
    given = json.loads((VECTOR / "test_input.json").read_text(encoding="utf-8"))
    wanted = (VECTOR / "test_output.txt").read_text(encoding="utf-8").removesuffix("\n")
    messages, options = given["messages"], {"tools": given["tools"], "thinking": True}
    # A last message from the assistant is continued, so it is not closed.
    assert render(folder, *messages, **options) + EOS == wanted
    assert render(folder, *messages[:-1], **options) == wanted[: wanted.rindex("<think>")] + "<think>"


def test_reasoning_is_kept_only_since_the_last_question_and_only_when_thinking(folder):
    turn = [QUESTION, calling("{}", reasoning_content="hm"), RESULT]
    call = f'\n\n<{DSML}function_calls>\n<{DSML}invoke name="f">\n\n</{DSML}invoke>\n</{DSML}function_calls>{EOS}'
    results = "\n\n<function_results>\n<result>r</result>\n</function_results>\n\n"
    plain = f"{USER}q{ASSISTANT}</think>{call}{results}</think>"
    thoughtful = f"{USER}q{ASSISTANT}<think>hm</think>{call}{results}<think>"
    assert render(folder, *turn) == BOS + plain
    assert render(folder, *turn, thinking=True) == BOS + thoughtful
    answer = {"role": "assistant", "content": "a", "reasoning_content": "so"}
    assert render(folder, *turn, answer, *turn, thinking=True) == f"{BOS}{plain}a{EOS}{thoughtful}"


def test_json_is_written_as_python_writes_it(folder):
    reals = [0.1, 1.0, -0.0, 100.0, 1e-4, 1e-5, 1e15, 1e16, 1 / 3, -2.5e-300, 5e-324, 1.7976931348623157e308]
    value = {"z": reals, "a": [-7, True, False, None, {}, []], "1.50": 'é "0.10" \\u00AB \x1b\x7f\n\0/😀'}
    function = {"name": "f", "parameters": value}
    tools = [{"type": "function", "function": function}]
    text = render(folder, QUESTION, calling(json.dumps({"v": value}), {"s": 'a"\n'}), RESULT, RESULT, tools=tools)
    assert text.startswith(BOS + "\n\n## Tools\n")
    assert f"<functions>\n{json.dumps(function, ensure_ascii=False)}\n</functions>\n{USER}" in text
    assert f'name="v" string="false">{json.dumps(value, ensure_ascii=False)}</{DSML}parameter>' in text
    assert f'name="s" string="true">a"\n</{DSML}parameter>' in text
    assert "## Tools" not in render(folder, QUESTION, tools=tools, tool_choice="none")


@pytest.mark.parametrize("name", ["v3", "v3.1", "v3.2", "v4", "chatml"])
def test_markers_in_tools_calls_and_results_stay_text(folder, name):
    def markers(text):
        messages = [QUESTION, calling({text: text, "list": [text]}), {**RESULT, "content": text}]
        messages[1]["tool_calls"][0]["function"]["name"] = text
        tools = [{"function": {"name": text, "description": text, "parameters": {text: text}}}]
        (reply,) = tokenize(folder, [{"messages": messages, "tools": tools}], "--chat-format", name)
        return [token for token in reply["tokens"] if token >= 256]

    assert (DSML_ID in markers("a")) == (name in ("v3.2", "v4"))
    assert markers("".join(MARKERS) + DSML) == markers("a")


def test_faults_are_named(folder):
    bad = {
        "tools must be a list": chat(("user", "q"), tools={"a": 1}),
        "tools[0] needs a function": chat(("user", "q"), tools=[{"name": "f"}]),
        "tools needs messages": {"prompt": "q", "tools": [{}]},
        'missing for the call "1" of f': {"messages": [QUESTION, calling("{}")]},
        "each call needs one": {"messages": [QUESTION, calling("{}", "{}"), RESULT, QUESTION]},
        "allowed_tools[0] is not among": chat(
            ("user", "q"),
            tool_choice={"type": "allowed_tools", "allowed_tools": {"tools": [{"function": {"name": "f"}}]}},
        ),
        "in an assistant's message": {"messages": [calling("{}", role="user", content="q"), RESULT]},
    }
    for cause, reply in zip(bad, tokenize(folder, list(bad.values())), strict=True):
        assert cause in reply["error"]["message"]


@pytest.fixture
def v4(folder):
    (folder / "config.json").write_text('{"model_type": "deepseek_v4"}')
    return folder


@pytest.mark.skipif(not V4_VECTORS.is_dir(), reason="DeepSeek's test vectors are not here")
@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_v4s_own_vectors(v4, number):
    given = json.loads((V4_VECTORS / f"test_input_{number}.json").read_text(encoding="utf-8"))
    wanted = (V4_VECTORS / f"test_output_{number}.txt").read_text(encoding="utf-8").removesuffix("\n")
    request = given if isinstance(given, dict) else {"messages": given}
    assert tokenize(v4, [{**request, "thinking": number != 4}])[0]["text"] + EOS == wanted


def test_v4s_reasoning_effort_in_both_releases(v4):
    def openings(thinking):
        efforts = ["low", "high", "max"]
        replies = tokenize(v4, [chat(("user", "q"), thinking=thinking, reasoning_effort=each) for each in efforts])
        return [reply["text"].removeprefix(BOS).split(USER)[0] for reply in replies]

    low, high, most = openings(True)
    assert low == high == ""
    assert most.startswith("Reasoning Effort: Absolute maximum") and most.endswith("left unchecked.\n\n")
    (v4 / "config.json").write_text('{"model_type": "deepseek_v4", "dspark_block_size": 5}')
    low, high, beyond = openings(True)
    assert (low, high) == ("", most)
    assert beyond.startswith("Reasoning Effort: Beyond maximum") and beyond.endswith("undiscovered.\n\n")
    assert openings(False) == ["", "", ""]


def test_v4_sorts_results_and_joins_them_with_the_users_words(v4):
    caller = calling("{}", "{}")
    caller["tool_calls"][0]["id"] = "0"
    text = render(v4, QUESTION, caller, RESULT, {**RESULT, "tool_call_id": "0", "content": "s"}, QUESTION)
    assert text.endswith(
        f"{EOS}{USER}<tool_result>s</tool_result>\n\n<tool_result>r</tool_result>\n\nq{ASSISTANT}</think>"
    )


def test_v4s_roles_and_tasks(v4):
    developer, reminder = {"role": "developer", "content": "d"}, {"role": "latest_reminder", "content": "t"}
    answer = {"role": "assistant", "content": "a", "reasoning_content": "so"}
    assert render(v4, developer) == f"{BOS}{USER}d{ASSISTANT}</think>"
    assert render(v4, QUESTION, reminder) == f"{BOS}{USER}q{ASSISTANT}</think><｜latest_reminder｜>t"
    assert render(v4, {**QUESTION, "task": "query"}) == f"{BOS}{USER}q<｜query｜>"
    assert render(v4, QUESTION, {**answer, "task": "title"}) == f"{BOS}{USER}q{ASSISTANT}</think>a{EOS}<｜title｜>"
    tools = [{"function": {"name": "f"}}]
    assert "so" not in render(v4, QUESTION, answer, QUESTION, thinking=True)
    assert f"<think>so</think>a{EOS}" in render(v4, QUESTION, answer, QUESTION, thinking=True, tools=tools)


@pytest.mark.parametrize(
    ("name", "caller"), [("v3", {"content": None}), ("r1", {"content": "So."}), ("v3.1", {"content": "So."})]
)
def test_calls_and_results_are_as_the_published_template_writes_them(folder, name, caller):
    jinja2 = pytest.importorskip("jinja2")
    published = VECTOR.parents[1] / f"deepseek-{name}"
    if not published.is_dir():
        pytest.skip("DeepSeek's published files are not at hand")
    if name == "v3":
        source = json.loads((published / "tokenizer_config.json").read_text(encoding="utf-8"))["chat_template"]
    else:
        source = (published / "chat_template.jinja").read_text(encoding="utf-8")
    messages = [QUESTION, calling('{"a":1}', "{}", **caller), RESULT, RESULT, {"role": "assistant", "content": "a"}]
    for turns in messages[:-1], [*messages, QUESTION]:
        wanted = jinja2.Template(source).render(messages=turns, bos_token=BOS, add_generation_prompt=True)
        assert tokenize(folder, [{"messages": turns}], "--chat-format", name)[0]["text"] == wanted


def test_tools_follow_the_system_text_in_the_older_formats(folder):
    tools = [{"function": {"name": "f", "description": "d", "parameters": {"a": 1}}}]
    request = chat(("developer", "S"), ("user", "q"), tools=tools)
    for name, example in (
        ("v3", "function<｜tool▁sep｜>tool_call_name\n```json"),
        ("v3.1", "tool_call_name<｜tool▁sep｜>"),
    ):
        text = tokenize(folder, [request], "--chat-format", name)[0]["text"]
        assert text.startswith(f"{BOS}S\n\n## Tools\n") and example in text
        assert '\n### f\nDescription: d\n\nParameters: {"a": 1}\n' in text
    assert "v2 has no place for tools" in tokenize(folder, [request], "--chat-format", "v2")[0]["error"]["message"]


def test_chatml_writes_tools_as_qwen_does(folder):
    tool = {"type": "function", "function": {"name": "f"}}
    request = {"messages": [QUESTION, calling('{"a": 1}', "", content="So."), RESULT, RESULT], "tools": [tool]}
    system, rest = tokenize(folder, [request], "--chat-format", "chatml")[0]["text"].split("<|im_end|>\n", 1)
    assert system.startswith("<|im_start|>system\n# Tools\n") and f"<tools>\n{json.dumps(tool)}\n</tools>" in system
    calls = "".join(f'\n<tool_call>\n{{"name": "f", "arguments": {each}}}\n</tool_call>' for each in ('{"a": 1}', "{}"))
    turns = ["user\nq", f"assistant\nSo.{calls}", "user" + "\n<tool_response>\nr\n</tool_response>" * 2]
    assert rest == "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns) + "<|im_start|>assistant\n"
