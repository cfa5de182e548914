"""Whatever a random checkpoint samples under a schema or a forced tool choice, it is valid."""

import json
import re
import subprocess

import jsonschema
import openai
import parrot
import pytest
import ranks
from checkpoints import BYTE_BASE, DSPARK, EOS, Checkpoint
from gateway import serve_http
from harness import DEVICE, EXACT_FLAGS, TOLERANCE, command, greedy, json_lines, launch, logprobs_from_prefill, serve

END_THINK = 5
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
HELLO = [{"role": "user", "content": "Hello"}]
WORD = {"type": "string", "maxLength": 6}
PERSON = {
    "type": "object",
    "properties": {
        "name": WORD,
        "age": {"type": "integer", "minimum": -5, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "minItems": 1, "maxItems": 2},
        "zip": {"anyOf": [{"type": "string", "pattern": "^[0-9]{3}$"}, {"type": "null"}]},
        "happy": {"type": "boolean"},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "狗", 7]}},
}
TOOLS = {"greet": PERSON, "clock": {"type": "object", "properties": {}, "additionalProperties": False}}
DECLARED = [
    {"type": "function", "function": {"name": "greet", "parameters": PERSON}},
    {"type": "function", "function": {"name": "clock"}},
]
GREET = {"type": "function", "function": {"name": "greet"}}
# A random model would otherwise spend most of its tokens on layout.
TERSE = {str(BYTE_BASE + byte): -8 for byte in b" \n"}


def asking(seed=0, **more):
    return {"messages": HELLO, "seed": seed, "temperature": 1, "max_tokens": 1500, "logit_bias": TERSE, **more}


def assert_valid(reply, schema=PERSON):
    assert reply["finish_reason"] == "stop", reply["text"]
    jsonschema.validate(json.loads(reply["text"]), schema)


def names_of_valid_calls(reply):
    assert (reply["finish_reason"], reply["text"]) == ("tool_calls", "")
    calls = [call["function"] for call in reply["tool_calls"]]
    for call in calls:
        jsonschema.validate(json.loads(call["arguments"]), TOOLS[call["name"]])
    return [call["name"] for call in calls]


def shallow(folder, family="deepseek_v2"):
    """Tools make long prompts, at a token a byte."""
    return Checkpoint.make(family, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2).save(folder)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ranks.make_model(tmp_path_factory.mktemp("schemas"))


@pytest.fixture(scope="module")
def plain(model):
    with serve(model, *EXACT_FLAGS, "--mtp", 0, "--chat-format", "v3.1") as daemon:
        yield daemon


def test_any_sampled_reply_validates(plain):
    settings = [{}, {"temperature": 0}, {"temperature": 20}, {"top_k": 3}, {"top_p": 0.3}, {"ignore_eos": True}]
    requests = [asking(seed, json_schema=PERSON, **settings[seed % len(settings)]) for seed in range(24)]
    replies = plain.batch(requests)
    for reply in replies:
        assert_valid(reply)
    assert len({reply["text"] for reply in replies}) > 16


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "required": ["a"], "additionalProperties": {"const": 1}, "maxProperties": 1},
        {"type": "string", "format": "date"},
        {"type": "array", "minItems": 1, "maxItems": 1},
        {"type": "array", "items": {"$ref": "#"}, "maxItems": 1},
        {"type": "object", "properties": {"not": {"const": "if"}}, "required": ["not"]},
        {"type": "string", "format": "uri", "minLength": 1, "maxLength": 2},
        {"type": "string", "format": "date", "pattern": "^1999-01-0[1-9]$"},
        {"type": "string", "format": "date", "pattern": "^(?!1)[0-9-]+$"},
        {"type": "string", "pattern": r'^[a"(?=]\(?!(b|\\)\n?$'},
        {"$schema": DRAFT_7, "type": "array", "items": [{"const": 1}, {"type": "null"}], "minItems": 2},
        {"type": "integer", "minimum": 0.5, "exclusiveMaximum": 1.5},
    ],
)
def test_other_schemas_hold_too(plain, schema):
    closing = {**TERSE, **{str(BYTE_BASE + byte): 4 for byte in b'"]}'}}
    for reply in plain.batch([asking(seed, json_schema=schema, logit_bias=closing) for seed in range(3)]):
        assert_valid(reply, schema)


@pytest.mark.parametrize("broken", [b"\xc0\x80", b"\xe0\x80", b"\xed\xa0", b"\xf0\x80", b"\xf4\x90", b"\xf7\x80"])
def test_strings_are_whole_utf8(plain, broken):
    leaning = {str(BYTE_BASE + byte): 50 for byte in broken}
    (reply,) = plain.batch([asking(json_schema=WORD, logit_bias=leaning)])
    assert_valid(reply, WORD)
    assert "\ufffd" not in reply["text"]


def test_a_mask_outweighs_a_bias_and_leaves_the_logprobs_alone(plain):
    prompt = ranks.TEXT[:20]
    held, free = plain.batch(
        [
            greedy(prompt, 9, json_schema={"const": "ab"}, top_logprobs=3, logit_bias={str(EOS): 100}),
            greedy(prompt, 1, top_logprobs=3),
        ]
    )
    assert (held["text"], held["finish_reason"]) == ('"ab"', "stop")
    assert [top["token"] for top in held["top_logprobs"][0]] == [top["token"] for top in free["top_logprobs"][0]]
    (scored,) = plain.batch([greedy(prompt + held["tokens"], 0, prompt_logprobs=True)])
    assert held["logprobs"] == pytest.approx(scored["prompt_logprobs"][-len(held["tokens"]) :], abs=TOLERANCE)


def test_an_answer_that_is_cut_short_does_not_end_with_stop(plain):
    cuts = [{"max_tokens": 4}, {"stop": ["de"]}, {"stop_tokens": [BYTE_BASE + ord("d")]}, {"stop": ["x"]}]
    replies = plain.batch([asking(json_schema={"const": "abcdef"}, **cut) for cut in cuts])
    assert [(r["text"], r["finish_reason"]) for r in replies] == [('"abc', "length")] * 3 + [('"abcdef"', "stop")]


def test_a_regex_or_a_list_of_texts_in_each_spelling(plain):
    regex, texts = r"(ja|nein), \d{2}\n", ["yes", "yes, é", 'a "no"']
    spellings = [{"regex": regex}, {"guided_regex": regex}, {"structured_outputs": {"regex": regex}}]
    for reply in plain.batch([asking(seed, **spelling) for seed, spelling in enumerate(spellings)]):
        assert reply["finish_reason"] == "stop" and re.fullmatch(regex, reply["text"])
    spellings = [{"one_of": texts}, {"guided_choice": texts}, {"structured_outputs": {"choice": texts}}] * 8
    replies = plain.batch([asking(seed, temperature=20, **spelling) for seed, spelling in enumerate(spellings)])
    assert {reply["text"] for reply in replies} == set(texts)


def test_min_tokens_holds_back_every_kind_of_stop(model, plain):
    a, b = ranks.LETTERS[:2]
    requests = [
        asking(min_tokens=5, logit_bias={str(EOS): 100, str(a): 50}),
        asking(min_new_tokens=5, stop_tokens=[b], logit_bias={str(b): 100, str(a): 50}),
        asking(min_tokens=5, stop=["aa"], logit_bias={str(a): 100}),
        asking(min_tokens=5, regex="a+", logit_bias={str(EOS): 100}),
        asking(min_tokens=5, regex="a{1,3}", logit_bias={str(EOS): 100}),
        asking(min_tokens=0, logit_bias={str(EOS): 100}),
    ]
    wanted = [[a] * 5 + [EOS], [a] * 5 + [b], [a] * 6, [a] * 5 + [EOS], [a] * 3 + [EOS], [EOS]]
    with serve(model, *EXACT_FLAGS, "--mtp", 3, "--chat-format", "v3.1") as drafting:
        for daemon in plain, drafting:
            replies = daemon.batch(requests)
            assert [(reply["tokens"], reply["finish_reason"]) for reply in replies] == [(w, "stop") for w in wanted]


@pytest.mark.parametrize("chat_format", ["r1", "v3.1"])
def test_with_thinking_the_answer_is_the_value_and_the_reasoning_is_apart(tmp_path, chat_format):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    folder = parrot.write(tmp_path, ['{"n"', ": 4", "2}"])
    question = [{"role": "user", "content": "What is 6 times 7?"}]
    # R1's prompt ends with a newline, from which the bias leads the checkpoint into its speech.
    start = {str(256 + len(parrot.MARKERS)): 1}
    request = {"messages": question, "thinking": True, "json_schema": schema, "temperature": 0, "logit_bias": start}
    with serve(folder, "--chat-format", chat_format) as daemon:
        (reply,) = daemon.batch([{**request, "max_tokens": 30}])
    assert (reply["reasoning"], json.loads(reply["text"])) == ("Let me ponder.", {"n": 42})


def test_the_reasoning_cannot_end_the_reply(plain):
    eager = {**TERSE, str(EOS): 100, str(END_THINK): 3}
    replies = plain.batch([asking(seed, json_schema=PERSON, thinking=True, logit_bias=eager) for seed in range(4)])
    for reply in replies:
        assert_valid(reply)
    assert any(reply["reasoning"] for reply in replies)


def test_a_budget_closes_the_reasoning(model, plain):
    a = ranks.LETTERS[0]
    endless = {"logit_bias": {str(a): 100}, "max_tokens": 9}
    requests = [
        asking(thinking=True, thinking_budget=5, **endless),
        asking(thinking={"type": "enabled", "budget_tokens": 0}, **endless),
        asking(thinking=True, thinking_token_budget=5, regex="aa", **endless),
        asking(thinking=True, reasoning_budget=-1, **endless),
        asking(thinking=False, thinking_budget=2, **endless),
        asking(thinking=True, thinking_budget=5, logit_bias={str(EOS): 100}),
    ]
    cut = [a] * 5 + [END_THINK]
    wanted = [cut + [a] * 3, [END_THINK] + [a] * 8, [*cut, a, a, EOS], [a] * 9, [a] * 9, [EOS]]
    with serve(model, *EXACT_FLAGS, "--mtp", 3, "--chat-format", "v3.1") as drafting:
        for daemon in plain, drafting:
            assert [reply["tokens"] for reply in daemon.batch(requests)] == wanted


def test_free_text_beside_strict_tools_can_ignore_its_end(plain):
    strict = {"type": "function", "function": {"name": "clock", "strict": True}}
    (reply,) = plain.batch([asking(tools=[strict], ignore_eos=True, max_tokens=4, logit_bias={str(EOS): 100})])
    assert (reply["tokens"], reply["finish_reason"]) == ([EOS] * 4, "length")


@pytest.mark.parametrize("chat_format", ["v3", "r1", "v3.1", "v3.2", "v4", "chatml"])
def test_a_forced_call_satisfies_its_tool(tmp_path, chat_format):
    folder = shallow(tmp_path, "llama" if chat_format == "chatml" else "deepseek_v2")
    common = {"tools": DECLARED, "logit_bias": {**TERSE, str(END_THINK): 4, str(BYTE_BASE + ord("/")): 3}}
    thinks = {"thinking": True} if chat_format in ("v3.1", "v4") else {}
    with serve(folder, "--chat-format", chat_format, "--mtp", 0) as daemon:
        named = daemon.batch([asking(seed, tool_choice=GREET, **common, **thinks) for seed in range(2)], 1)
        required = daemon.batch([asking(seed, tool_choice="required", **common) for seed in range(3)])
        (one,) = daemon.batch([asking(tool_choice="required", parallel_tool_calls=False, **common)])
    assert [names_of_valid_calls(reply) for reply in named] == [["greet"], ["greet"]]
    assert all(names_of_valid_calls(reply) for reply in required)
    assert len(names_of_valid_calls(one)) == 1


def test_with_optional_tools_the_answer_is_a_value_or_calls(plain):
    def leaning_to(character):
        bias = {**TERSE, str(BYTE_BASE + ord(character)): 50}
        return asking(tools=DECLARED[1:], parallel_tool_calls=False, json_schema={"const": 1}, logit_bias=bias)

    value, calls = plain.batch([leaning_to("1"), leaning_to("<")])
    assert (value["text"], names_of_valid_calls(calls)) == ("1", ["clock"])


@pytest.mark.parametrize(
    "way", ["drafts", "preempted", "tp", "dp"], ids=["drafts", "preempted", "tensor-parallel", "data-parallel"]
)
def test_every_way_of_running_gives_the_tokens_of_a_plain_run(model, plain, way):
    assert_drafts_change_nothing(model, plain, way, 3)


def test_so_does_dspark(tmp_path):
    model = Checkpoint.make("deepseek_v4", **DSPARK).save(tmp_path)
    with serve(model, *EXACT_FLAGS, "--mtp", 0, "--chat-format", "v3.1") as plain:
        for way, drafts in (("drafts", 5), ("drafts", "auto"), ("dp", "auto")):
            assert_drafts_change_nothing(model, plain, way, drafts)


def assert_drafts_change_nothing(model, plain, way, drafts):
    flags = {"drafts": (), "preempted": ("--kv-tokens", 320)}.get(way) if way not in ranks.KINDS else ranks.spread(way)
    # At this temperature the noise that the drafter shares with the model decides, so drafts are often right.
    texts = {
        "type": "array",
        "items": {"type": "string", "minLength": 20, "maxLength": 30},
        "minItems": 2,
        "maxItems": 2,
    }
    eager = {**TERSE, str(END_THINK): 70}
    hot = {"temperature": 20, "max_tokens": 250}
    requests = [asking(seed, json_schema=texts, **hot) for seed in range(3)]
    requests += [asking(3, json_schema=texts, thinking=True, logit_bias=eager, **hot)]
    requests += [asking(4, temperature=20, max_tokens=60, ignore_eos=True)]
    with serve(model, *EXACT_FLAGS, "--mtp", drafts, "--chat-format", "v3.1", *flags, env=ranks.ONE_THREAD) as daemon:
        replies = daemon.batch(requests)
        assert (daemon.status()["preemptions"] > 0) == (way == "preempted")
    for reply in replies[:3]:
        assert_valid(reply, texts)
    assert sum(reply["usage"]["accepted_tokens"] for reply in replies[:4]) > 10
    same = [a["tokens"] == b["tokens"] for a, b in zip(replies, plain.batch(requests), strict=True)]
    assert sum(same) >= len(same) - (0 if DEVICE == "cpu" else 1)  # a GPU's rounding depends on the batch


LETTER_LISTS = {"type": "array", "items": {"enum": ["a", "b"]}, "minItems": 20}


def slowly(schema, copies=100):
    """The same values, but XGrammar follows each copy by itself, so that the mask after an item takes some 50 ms."""
    return {"anyOf": [schema] * copies}


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v4"])
def test_late_masks_change_no_reply(tmp_path, family):
    settings = {"temperature": 20, "max_tokens": 24, "frequency_penalty": 2, "logprobs": True}
    requests = [asking(1, json_schema=schema, **settings) for schema in (LETTER_LISTS, slowly(LETTER_LISTS))]
    with serve(ranks.make_model(tmp_path, family), *EXACT_FLAGS, "--mtp", 3, "--chat-format", "v3.1") as daemon:
        quick, late = daemon.batch(requests)
        scored = logprobs_from_prefill(daemon, late)
    assert late["tokens"] == quick["tokens"] or DEVICE != "cpu"  # a GPU's rounding depends on the batch
    assert re.fullmatch(r'\[(\s*"[ab]",)*\s*("[ab]?"?\s*)?', late["text"])
    assert late["logprobs"] == pytest.approx(scored, abs=TOLERANCE)


def test_slow_masks_hold_up_no_other_reply(model):
    """More slow replies than there are mask threads. They are still running when the others are done."""
    slow = json_lines([asking(seed, json_schema=slowly({**LETTER_LISTS, "minItems": 999})) for seed in range(9)])
    with serve(model, "--max-batch", 16, "--mtp", 0, "--chat-format", "v3.1", env=ranks.ONE_THREAD) as daemon:
        line = command("latent", "batch", "--socket", daemon.socket)
        with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as client:
            try:
                client.stdin.write(slow)
                client.stdin.close()
                # The count includes the start of the others' client, which a busy machine draws out.
                for _ in range(3):
                    before = daemon.wait_for(lambda status: status["running"] == 9, "all run")["generated_tokens"]
                    free, held = daemon.batch([greedy(ranks.TEXT[:9], 200), asking(regex="[a-z]{199}")])
                    made = daemon.status()["generated_tokens"] - before - len(free["tokens"]) - len(held["tokens"])
                    if made / 9 < 180:
                        break
            finally:
                client.kill()
        daemon.wait_for_status(running=0)
    # If steps waited for them, each would have got a token in each of the others' 200 steps.
    assert held["finish_reason"] == "stop" and made / 9 < 180


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def test_a_bad_schema_fails_alone_and_says_why(plain):
    def tool(parameters):
        return {"tools": [{"function": {"name": "f", "parameters": parameters, "strict": True}}]}

    chain = {f"d{i}": {"$ref": f"#/$defs/d{i + 1}"} for i in range(499)} | {"d499": {"const": 1}}
    schemas = [
        ({"type": "nonsense"}, "nonsense"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no value satisfies the schema"),
        ({"minimum": "1"}, "minimum must be a number"),
        ({"pattern": "(a"}, "json_schema: a pattern has a group that is not closed"),
        ({"pattern": "a" * 20_000}, "a pattern has more than 16384 bytes"),
        ({"pattern": "(?<!a)b"}, "a lookbehind in a pattern is not supported"),
        ("{", "it is not a JSON object"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"$ref": "#"}, "leads back to itself"),
        ({"$ref": "other.json"}, "does not start with #/"),
        ({"properties": {"a": {"uniqueItems": True}}}, "uniqueItems is not supported"),
        (nested(70), "nested more than 64 deep"),
        ({"description": "x" * 140_000}, "may have 131072 bytes"),
    ]
    cases = [({"json_schema": schema}, why) for schema, why in schemas] + [
        (tool({"type": "string"}), "tool f: no object satisfies its parameters"),
        (tool({"properties": {"a": {"contains": {}}}}), "tool f: contains is not supported"),
        ({"regex": "(?x)a"}, "regex: a special group, or a flag other than i and s, in a pattern is not supported"),
        ({"regex": "a", "one_of": ["a"]}, "only one of"),
        ({"thinking_budget": -2}, "thinking_budget is -2"),
        ({"min_tokens": 9, "max_tokens": 8}, "min_tokens is 9"),
        ({"json_schema": {}, "messages": [*HELLO, {"role": "assistant", "content": "{"}]}, "has begun"),
    ]
    at_the_limits = [
        {"$ref": "#/$defs/d0", "$defs": chain},
        nested(63),
        {"type": "string", "pattern": "(" * 255 + "a" + ")" * 255},
    ]
    replies = plain.try_batch(
        [asking(**more) for more, _ in cases] + [asking(json_schema=s, max_tokens=3) for s in at_the_limits]
    )
    for reply, (_, why) in zip(replies, cases, strict=False):
        assert why in json.dumps(reply.get("error")) and ".cc" not in json.dumps(reply), why
    assert [reply.get("error") for reply in replies[len(cases) :]] == [None] * len(at_the_limits)


def test_a_schema_in_the_spelling_of_other_servers(plain):
    schema = {"type": "integer", "minimum": 2**63 - 2, "maximum": 2**64 - 1}
    spellings = [{"json_schema": json.dumps(schema)}, {"response_format": {"type": "json_object", "schema": schema}}]
    with serve_http(plain.socket) as gateway:
        for spelling in spellings:
            reply = json.loads(gateway.ask("/v1/chat/completions", asking(**spelling)).text)
            jsonschema.validate(json.loads(reply["choices"][0]["message"]["content"]), schema)


def some_of(members, **counts):
    """It needs a rule for each member and each count."""
    return {"type": "object", "properties": {f"k{i}": {"type": "integer"} for i in range(members)}, **counts}


def test_a_costly_schema_fails_alone(plain):
    ambiguous = {"anyOf": [{"type": "array", "items": {"$ref": "#"}}] * 100}
    large, exploding, stuck, other = plain.try_batch(
        [
            asking(json_schema=some_of(600, maxProperties=300)),
            asking(regex="[ab]*a[ab]{30}"),
            asking(json_schema=ambiguous, logit_bias={str(BYTE_BASE + ord("[")): 100}),
            asking(json_schema=PERSON),
        ]
    )
    assert large["error"]["message"].startswith("json_schema: its grammar is too large")
    assert exploding["error"]["message"] == "regex: it takes too much time or memory to compile"
    assert "allows next takes too much time or memory" in stuck["error"]["message"]
    assert_valid(other)


def test_slow_schemas_hold_up_no_prompt_of_the_same_uid(model):
    slow = [asking(regex=f"[ab]*a[ab]{{{30 + i}}}") for i in range(12)]
    lines = json_lines([*slow, asking(tools=DECLARED, max_tokens=0)])
    with launch("--model", model, "--device", DEVICE, "--kv-tokens", 4096, "--chat-format", "v3.1") as daemon:
        daemon.wait_for_status(ready=True)
        line = command("latent", "batch", "--socket", daemon.socket)
        with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as client:
            try:
                client.stdin.write(lines)
                client.stdin.close()
                status = daemon.wait_for(lambda status: status["prompt_tokens"] > 500, "the last prompt is read")
            finally:
                client.kill()
    assert status["generated_tokens"] == 0 and status["queued"] >= len(slow) / 2


def test_no_schema_reaches_the_log(plain):
    good, bad = plain.try_batch([asking(regex=regex) for regex in ("secret", "secret^b")])
    assert good["text"] == "secret" and "error" in bad and "secret" not in plain.log()


def test_a_reply_that_cannot_go_on_fails_alone(tmp_path):
    """The tokenizer's only token for the character is beyond the model's logits."""
    folder = parrot.write(tmp_path, ["Fine."])
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary[parrot.byte_level(b"~")] = parrot.VOCABULARY
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with serve(folder) as daemon:
        stuck, other = daemon.try_batch([{"prompt": "x", "regex": regex} for regex in ("a~", "ab")])
    assert "no token can continue the reply" in stuck["error"]["message"] and other["text"] == "ab"


def test_openai_clients_get_both(plain):
    with serve_http(plain.socket) as gateway:
        create = gateway.client().chat.completions.create
        common = {"model": plain.status()["model"], "messages": HELLO, "seed": 1, "logit_bias": TERSE}
        shape = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}
        chunks = create(**common, response_format=shape, stream=True)
        jsonschema.validate(json.loads("".join(c.choices[0].delta.content or "" for c in chunks)), PERSON)
        closing = {**TERSE, **{str(BYTE_BASE + byte): 4 for byte in b'"]}'}}
        any_object = create(**{**common, "logit_bias": closing}, response_format={"type": "json_object"})
        assert isinstance(json.loads(any_object.choices[0].message.content), dict)
        (call,) = create(**common, tools=DECLARED, tool_choice=GREET).choices[0].message.tool_calls
        jsonschema.validate(json.loads(call.function.arguments), PERSON)
        with pytest.raises(openai.BadRequestError, match="contains is not supported"):
            create(**common, response_format={**shape, "json_schema": {"name": "n", "schema": {"contains": {}}}})
