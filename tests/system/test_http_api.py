"""`latent http` as the official `openai` package sees it."""

import json

import openai
import parrot
import pytest
from gateway import serve_http
from harness import serve

WORDS = ['Say "', "\\é\u2028", "\x01\n", "done."]
CALLS = [
    "Let me look.",
    '\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="run">\n<｜DSML｜parameter name="cmd" string="true">make 2',
    '>&1</｜DSML｜parameter>\n</｜DSML｜invoke>\n<｜DSML｜invoke name="run">\n',
    "</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
]
HELLO = {"model": "any", "messages": [{"role": "user", "content": "Hello"}]}
TOOLS = [{"type": "function", "function": {"name": "run", "parameters": {"type": "object"}}}]

# The package warns of each use of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub") / "models--some--parrot/snapshots/1234"
    with serve(parrot.write(folder, WORDS)) as daemon, serve_http(daemon.socket) as gateway:
        yield gateway


@pytest.fixture(scope="module")
def client(daemon):
    """For the random model."""
    with serve_http(daemon.socket) as gateway:
        yield gateway.client()


def joined(chunks, key):
    return "".join(getattr(chunk.choices[0].delta, key, None) or "" for chunk in chunks if chunk.choices)


def test_a_chat_whole_and_streamed(speaker):
    chat = speaker.client().chat.completions
    whole = chat.create(**HELLO)
    (choice,) = whole.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", "".join(WORDS), "stop")
    assert (whole.model, whole.usage.completion_tokens) == ("some/parrot", 5)
    assert whole.usage.total_tokens == whole.usage.prompt_tokens + 5

    *chunks, last = chat.create(**HELLO, stream=True, stream_options={"include_usage": True})
    assert joined(chunks, "content") == choice.message.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (chunks[0].choices[0].delta.role, last.choices, last.usage) == ("assistant", [], whole.usage)
    assert len({chunk.id for chunk in [*chunks, last, whole]}) == 2
    for reply in (whole, *chunks, last):
        type(reply).model_validate(reply.to_dict())


def test_the_stream_on_the_wire(speaker):
    response = speaker.ask("/v1/chat/completions", {**HELLO, "stream": True})
    assert response.getheader("Content-Type").startswith("text/event-stream")
    *events, done = filter(None, response.text.splitlines())
    assert done == "data: [DONE]"
    assert all(len(json.loads(event.removeprefix("data: "))["choices"]) == 1 for event in events)


@pytest.mark.parametrize(
    "switch",
    [
        {"thinking": True},
        {"thinking": {"type": "enabled"}},
        {"chat_template_kwargs": {"thinking": True}},
        {"reasoning_effort": "high"},
        {"enable_thinking": True},
        {"think": True},
        {"reasoning": {"enabled": True}},
        {"reasoning": {"effort": "low"}},
    ],
)
def test_reasoning_is_apart_from_the_answer(speaker, switch):
    chat = speaker.client().chat.completions
    message = chat.create(**HELLO, extra_body=switch).choices[0].message
    chunks = list(chat.create(**HELLO, extra_body=switch, stream=True))
    assert message.reasoning_content == joined(chunks, "reasoning_content") == "Let me ponder."
    assert message.content == joined(chunks, "content") == "".join(WORDS)


def test_limits_and_stops(speaker):
    def ending(**more):
        reply = speaker.client().chat.completions.create(**HELLO, **more)
        return reply.choices[0].finish_reason, reply.usage.completion_tokens

    assert ending(max_completion_tokens=2) == ("length", 2)
    for limit in {"max_new_tokens": 2}, {"n_predict": 2}, {"options": {"num_predict": 2}, "max_tokens": 3}:
        assert ending(extra_body=limit) == ("length", 2)
    assert ending(extra_body={"n_predict": -1, "seed": -1, "typical_p": 1.0}) == ("stop", 5)
    assert ending(extra_body={"stop_sequences": ["é"]}) == ("stop", 2)
    assert ending(stop="é") == ("stop", 2)
    assert ending(extra_body={"stop_token_ids": [256 + len(parrot.MARKERS) + 2]}) == ("stop", 1)
    assert ending(max_tokens=9, extra_body={"ignore_eos": True}) == ("length", 9)


def test_tool_calls_whole_streamed_and_sent_back(tmp_path):
    with serve(parrot.write(tmp_path, CALLS), "--chat-format", "v4") as daemon, serve_http(daemon.socket) as gateway:
        chat = gateway.client().chat.completions
        first = chat.create(**HELLO, tools=TOOLS)
        with chat.stream(**HELLO, tools=TOOLS) as stream:
            streamed = stream.get_final_completion()
        for (choice,) in (first.choices, streamed.choices):
            calls = choice.message.tool_calls
            assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Let me look.")
            assert [json.loads(call.function.arguments) for call in calls] == [{"cmd": "make 2>&1"}, {}]
            assert len({call.id for call in calls}) == 2
        chunks = chat.create(**HELLO, tools=TOOLS, stream=True)
        pieces = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or [] if call.index == 0]
        assert [bool(piece.id and piece.function.name) for piece in pieces] == [True] + [False] * (len(pieces) - 1)
        assert [piece.function.arguments for piece in pieces if "make 2" in piece.function.arguments][0].endswith("2")
        message = streamed.choices[0].message
        results = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in message.tool_calls]
        second = chat.create(model="any", messages=[*HELLO["messages"], message, *results], tools=TOOLS)
        assert 0 < second.usage.prompt_tokens_details.cached_tokens < second.usage.prompt_tokens
        one = chat.create(**HELLO, tools=TOOLS, parallel_tool_calls=False)
        assert len(one.choices[0].message.tool_calls) == 1


def test_a_response_format_reaches_the_daemon(client):
    schema = {"enum": ["yes"]}
    for spelling in (
        {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}},
        {"response_format": {"type": "json_object", "schema": schema}},
        {"guided_json": schema},
        {"structured_outputs": {"json": json.dumps(schema)}},
        {"format": schema},
    ):
        reply = client.chat.completions.create(**HELLO, extra_body=spelling, max_tokens=30)
        assert json.loads(reply.choices[0].message.content) == "yes"


def test_an_unknown_key_is_logged_once_and_a_text_in_its_place_never(speaker):
    for _ in range(2):
        body = {"wit": 3, "my secret 4711": 1, "user": "ann", "chat_template_kwargs": {"tone": "dry"}}
        speaker.client().chat.completions.create(**HELLO, extra_body=body)
    assert [speaker.log().count(word) for word in ("key wit", "key tone", "4711", "key user")] == [1, 1, 0, 0]


@pytest.mark.parametrize(("size", "told"), [(20_000, "20000 tokens."), (1_000_000, "98304 tokens or more.")])
def test_an_overflow_has_openais_words_and_both_lengths(speaker, size, told):
    with pytest.raises(openai.BadRequestError) as caught:
        speaker.client().completions.create(model="any", prompt="a" * size, extra_body={"add_special_tokens": False})
    wording = f"This model's maximum context length is 16384 tokens. However, your messages resulted in {told}"
    assert caught.value.body["message"].startswith(wording)


def test_a_chats_logprobs_are_the_daemons(client, daemon):
    settings = {"max_tokens": 12, "temperature": 0, "logprobs": True, "top_logprobs": 3}
    (direct,) = daemon.batch([{"messages": HELLO["messages"], **settings}])
    (whole,) = client.chat.completions.create(**HELLO, **settings).choices
    chunks = client.chat.completions.create(**HELLO, **settings, stream=True)
    for entries in (whole.logprobs.content, [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]):
        assert [entry.logprob for entry in entries] == pytest.approx(direct["logprobs"], abs=0.05)
        assert all((len(entry.top_logprobs), entry.top_logprobs[0].token) == (3, entry.token) for entry in entries)
        assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == direct["text"]
    assert whole.message.content == direct["text"]


def test_completions_take_lists_of_prompts_and_several_choices(client, daemon):
    prompts = [[5, 6, 7], [8, 9]]
    settings = {"temperature": 1, "ignore_eos": True, "max_tokens": 16}
    direct = daemon.batch([{"tokens": prompt, "seed": seed, **settings} for prompt in prompts for seed in (3, 4)])
    asked = {"model": "any", "prompt": prompts, "n": 2, "seed": 3, "temperature": 1, "extra_body": {"ignore_eos": True}}
    whole = client.completions.create(**asked)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (5, 64)
    streamed = [""] * 4
    for chunk in client.completions.create(**asked, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert [choice.text for choice in whole.choices] == streamed == [reply["text"] for reply in direct]
    assert len(set(streamed)) == 4


def test_an_echo_scores_the_prompt_as_harnesses_expect(speaker):
    said = 256 + len(parrot.MARKERS) + 2
    prompt = [0xC3, 0xA9, said, said + 1, said]
    reply = speaker.client().completions.create(model="any", prompt=prompt, echo=True, logprobs=1, max_tokens=1)
    (choice,) = reply.choices
    scores = choice.logprobs
    assert scores.tokens == ["bytes:\\xc3", "bytes:\\xa9", *WORDS[:2], *WORDS[:2]]
    assert (choice.text, scores.text_offset) == ("é" + "".join(WORDS[:2] * 2), [0, 1, 1, 6, 9, 14])
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    was_likeliest = [
        mine == max(top.values()) for mine, top in zip(scores.token_logprobs[3:], scores.top_logprobs[3:], strict=True)
    ]
    assert was_likeliest == [True, False, True]


def test_echoed_top_logprobs_are_those_of_a_draw_at_each_position(client):
    def top(prompt, **more):
        reply = client.completions.create(model="any", prompt=prompt, logprobs=4, temperature=0, **more)
        return reply.choices[-1].logprobs.top_logprobs

    prompt = [5, 60, 70, 80, 90]
    for position, echoed in enumerate(top(prompt, echo=True, max_tokens=0, n=2)[1:], 1):
        (drawn,) = top(prompt[:position], max_tokens=1)
        assert {token: echoed[token] for token in drawn} == pytest.approx(drawn, abs=0.05)


def test_tokenize_and_detokenize_are_vllms(speaker):
    def post(route, **body):
        return json.loads(speaker.ask(route, body).text)

    raw = post("/tokenize", model="any", prompt="é<think>", add_special_tokens=False, return_token_strs=True)
    spelled = ["bytes:\\xc3", "bytes:\\xa9", "<think>"]
    assert raw == {"count": 3, "max_model_len": 16384, "tokens": [0xC3, 0xA9, 260], "token_strs": spelled}
    assert post("/detokenize", tokens=[0, *raw["tokens"]]) == {"prompt": "\0é<think>"}
    chat = post("/tokenize", **HELLO, tools=TOOLS)
    usage = speaker.client().chat.completions.create(**HELLO, tools=TOOLS).usage
    assert (chat["count"], chat["token_strs"]) == (usage.prompt_tokens, None)
    assert post("/tokenize", prompt="a" * 20_000, add_special_tokens=False)["count"] == 20_000
    for tokens in [384], [-1], "a", None:
        assert post("/detokenize", tokens=tokens)["error"]["type"] == "invalid_request_error"


def test_the_list_of_models_may_have_a_trailing_slash(speaker):
    assert speaker.ask("/v1/models/").text == speaker.ask("/v1/models").text


def test_defaults_that_are_spelled_out_change_nothing(speaker):
    body = {**HELLO, "priority": 0, "stop": "", "bad_words": [], "add_generation_prompt": True}
    response = speaker.ask("/v1/chat/completions", json.dumps(body).encode("utf-8-sig"))
    assert json.loads(response.text)["choices"][0]["message"]["content"] == "".join(WORDS)


def test_an_integer_beyond_64_bits_leaves_the_other_numbers_alone(speaker):
    def prompt_bytes(bound):
        parameters = {"description": f'" {10**20}', "minimum": -(2**63), "default": 2**63 - 1, "maximum": bound}
        tools = [{"type": "function", "function": {"name": "run", "parameters": parameters}}]
        return speaker.client().chat.completions.create(**HELLO, tools=tools, seed=1, n=2).usage.prompt_tokens

    assert prompt_bytes(2**64 - 1) - prompt_bytes(1) == len(json.dumps(2.0**64)) - 1


def test_a_completion_can_go_without_the_bos(client):
    def prompt_tokens(**more):
        return client.completions.create(model="any", prompt=["a", [9]], max_tokens=0, **more).usage.prompt_tokens

    assert (prompt_tokens(), prompt_tokens(extra_body={"add_special_tokens": False})) == (3, 2)


def test_an_echoed_text_has_no_bos(client):
    (choice,) = client.completions.create(model="any", prompt="a b", echo=True, logprobs=0, max_tokens=0).choices
    assert (choice.text, choice.logprobs.text_offset[:2], choice.finish_reason) == ("a b", [0, 0], "length")
    assert "".join(choice.logprobs.tokens[1:]) == "a b"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body", "code", "param"),
    [
        ("chat/completions", {"temperature": -1}, "invalid_request", "temperature"),
        ("chat/completions", {"max_tokens": "9"}, "invalid_request", "max_tokens"),
        ("chat/completions", {"messages": None}, "invalid_request", "messages"),
        ("chat/completions", {"messages": [{"role": "user", "content": 7}]}, "invalid_request", "messages"),
        ("chat/completions", {"n": 0}, "invalid_request", "n"),
        ("chat/completions", {"top_logprobs": 2}, "invalid_request", "logprobs"),
        ("chat/completions", {"logit_bias": {"384": 1}}, "invalid_request", "logit_bias"),
        ("chat/completions", {"guided_grammar": "a+"}, "unsupported", "guided_grammar"),
        ("chat/completions", {"bad_words": ["a"]}, "unsupported", "bad_words"),
        ("chat/completions", {"add_generation_prompt": False}, "invalid_request", "add_generation_prompt"),
        ("chat/completions", {"options": {"mirostat": 2}}, "unsupported", "mirostat"),
        ("chat/completions", {"typical_p": 0.9}, "unsupported", "typical_p"),
        ("chat/completions", {"repeat_penalty": 1.1, "repeat_last_n": 64}, "unsupported", "repeat_last_n"),
        ("chat/completions", {"reasoning": {"max_tokens": 9}}, "unsupported", "reasoning"),
        ("chat/completions", {"thinking": True, "think": False}, "invalid_request", "think"),
        ("chat/completions", {"seed": 2**63}, "invalid_request", "seed"),
        ("completions", {"prompt": []}, "invalid_request", "prompt"),
        ("completions", {"prompt": [[1], [-1]]}, "invalid_request", ...),
        ("completions", {"prompt": "a", "best_of": 2}, "invalid_request", "best_of"),
        ("completions", {"prompt": "a", "suffix": "b"}, "unsupported", "suffix"),
        ("completions", {"prompt": "a" * 20_000}, "context_length_exceeded", ...),
    ],
)
def test_a_bad_request_has_openais_shape(speaker, route, body, code, param, stream):
    stream = stream and body.get("prompt") != [[1], [-1]]  # its good prompt may have begun the stream
    with pytest.raises(openai.BadRequestError) as caught:
        given = {**(HELLO if route.startswith("chat") else {}), **body, "stream": stream}
        speaker.client().post(f"/{route}", body=given, cast_to=object)
    assert (caught.value.type, caught.value.code) == ("invalid_request_error", code)
    assert param in (caught.value.param, ...)


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/completions", b"", 400),
        ("/v1/completions", b"[]", 400),
        ("/v1/completions", b'{"prompt": "\xff"}', 400),
        ("/v1/completions", b"[" * 100_000, 400),
        ("/v1/completions", None, 405),
        ("/v1/embeddings%ff", b"{}", 404),
    ],
    ids=["empty", "list", "not UTF-8", "deep", "method", "route"],
)
def test_what_is_no_request_at_all_gets_json_too(speaker, path, body, status):
    response = speaker.ask(path, body)
    assert (response.status, set(json.loads(response.text)["error"])) == (status, {"message", "type", "code", "param"})


def test_models(speaker, daemon):
    (model,) = speaker.client().models.list()
    assert (model.id, model.max_model_len) == ("some/parrot", 16384)
    with serve_http(daemon.socket, "--model-name", "my/model") as gateway:
        client = gateway.client()
        assert client.models.retrieve("my/model").id == "my/model"
        assert client.completions.create(model="my/model", prompt="a", max_tokens=1).model == "my/model"
        with pytest.raises(openai.NotFoundError, match="the model here is"):
            client.completions.create(model="other", prompt="a")


def test_an_editor_gets_a_completion_in_the_middle(tmp_path):
    begin, hole, end = markers = ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"]
    parrot.write(tmp_path, ["a + b"], reasoning=markers)
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    for marker in markers:
        token = tokenizer["model"]["vocab"].pop(parrot.byte_level(marker.encode()))
        tokenizer["added_tokens"].append(tokenizer["added_tokens"][-1] | {"id": token, "content": marker})
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    with serve(tmp_path) as daemon, serve_http(daemon.socket) as gateway:
        reply = gateway.client().completions.create(model="any", prompt="return ", suffix="\n}")
        ids = gateway.prompt_tokens(prompt="return ", suffix="\n}")
        assert json.loads(gateway.ask("/detokenize", {"tokens": ids}).text)["prompt"].endswith(
            f"{begin}return {hole}\n}}{end}"
        )
    assert (reply.choices[0].text.removeprefix("</think>"), reply.usage.prompt_tokens) == ("a + b", len(ids))
