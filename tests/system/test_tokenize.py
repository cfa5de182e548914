"""`latent-model tokenize`: prompt formats, markers, BOS and refusals."""

import copy
import json

import pytest
from harness import call
from text_folders import (
    CHATML_TEMPLATE,
    V3_TEMPLATE,
    ASSISTANT,
    BOS,
    BYTE_LEVEL,
    EOS,
    MARKERS,
    USER,
    added,
    chat,
    splits,
    tokenize,
    tokenizer,
    write,
)

FORMATS = ["v2", "v3", "r1", "v3.1", "v3.2", "v4", "chatml"]
FIRST_MARKER = 256
CONVERSATION = [("system", "S"), ("user", "q"), ("assistant", "r</think>\na"), ("user", "p")]
CHATML_TURN = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture
def folder(tmp_path):
    return write(tmp_path, tokenizer())


def render(folder, request, *flags):
    return tokenize(folder, [request], *flags)[0]["text"]


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("v2", f"{BOS}S\n\nUser: q\n\nAssistant: r</think>\na{EOS}User: p\n\nAssistant:"),
        ("v3", f"{BOS}S{USER}q{ASSISTANT}r</think>\na{EOS}{USER}p{ASSISTANT}"),
        ("r1", f"{BOS}S{USER}q{ASSISTANT}\na{EOS}{USER}p{ASSISTANT}<think>\n"),
        ("v3.1", f"{BOS}S{USER}q{ASSISTANT}</think>\na{EOS}{USER}p{ASSISTANT}</think>"),
        ("v3.2", f"{BOS}S{USER}q{ASSISTANT}</think>r</think>\na{EOS}{USER}p{ASSISTANT}</think>"),
    ],
)
def test_deepseek_formats(folder, name, wanted):
    assert render(folder, chat(*CONVERSATION), "--chat-format", name) == wanted


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_typed_markers_stay_text(folder, name, role):
    typed = "".join(MARKERS)
    requests = [chat(("user", "q"), (role, content)) for content in ("a", typed)]
    plain, marked = tokenize(folder, requests, "--chat-format", name)
    assert [t for t in marked["tokens"] if t >= FIRST_MARKER] == [t for t in plain["tokens"] if t >= FIRST_MARKER]
    assert typed in marked["text"]


def test_a_marker_cannot_be_built_by_merges(tmp_path):
    contents = tokenizer([("<", "x"), ("<x", ">")], pre_tokenizer=splits())
    contents["added_tokens"].append(added(257, "<x>", True))
    contents["model"]["ignore_merges"] = True
    requests = [chat(("user", "<x>")), {"text": "<x>"}]
    typed, raw = tokenize(write(tmp_path, contents), requests, "--chat-format", "v3")
    assert 257 not in typed["tokens"] and "<x>" in typed["text"]
    assert raw["tokens"] == [257]


@pytest.mark.parametrize("add_bos_token", [True, False])
@pytest.mark.parametrize("name", FORMATS[:-1])
def test_a_continued_reply_has_one_bos_and_no_eos(tmp_path, name, add_bos_token):
    folder = write(tmp_path, tokenizer(), add_bos_token=add_bos_token)
    [reply] = tokenize(folder, [chat(("user", "Count to five"), ("assistant", "One, two,"))], "--chat-format", name)
    assert reply["tokens"][0] == FIRST_MARKER and reply["tokens"].count(FIRST_MARKER) == 1
    assert reply["text"].endswith("One, two,") and EOS not in reply["text"]


@pytest.mark.parametrize(
    ("name", "content", "ending"),
    [
        ("r1", "", "<think>\nhm"),
        ("r1", "So", "<think>\nhm\n</think>\n\nSo"),
        ("v3.1", "", "<think>hm"),
        ("v3.1", "So", "<think>hm</think>So"),
        ("v3.2", "", "<think>hm"),
        ("v3.2", "So", "<think>hm</think>So"),
    ],
)
def test_a_continued_reply_keeps_its_reasoning(folder, name, content, ending):
    request = chat(("user", "q"), ("assistant", content), thinking=True)
    request["messages"][1]["reasoning_content"] = "hm"
    assert render(folder, request, "--chat-format", name) == f"{BOS}{USER}q{ASSISTANT}{ending}"


def test_a_raw_prompt_gets_one_bos_if_the_model_wants_it(tmp_path):
    requests = [{"prompt": "a"}, {"prompt": BOS + "a"}, {"text": "a"}, {"prompt": ""}]
    adding = {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": BOS}}, {"Sequence": {"id": "A"}}]}

    def texts(contents, **settings):
        return [reply["text"] for reply in tokenize(write(tmp_path, contents, **settings), requests)]

    assert texts(tokenizer(), add_bos_token=True) == [BOS + "a", BOS + "a", "a", BOS]
    assert texts(tokenizer(post_processor=adding)) == [BOS + "a", BOS + "a", "a", BOS]
    assert texts(tokenizer(), add_bos_token=False) == ["a", BOS + "a", "a", ""]


def test_chatml_takes_its_default_system_prompt_from_the_template(tmp_path):
    default = r"{% if messages[0].role != 'system' %}{{ '<|im_start|>system\nI\'m B.<|im_end|>\n' }}{% endif %}"
    template = (
        r"{% if given %}{{ '<|im_start|>system\n' + given + '<|im_end|>' }}{% endif %}" + default + CHATML_TEMPLATE
    )
    folder = write(tmp_path, tokenizer(), chat_template=template)
    assert render(folder, chat(("user", "q"))) == "<|im_start|>system\nI'm B.<|im_end|>\n" + CHATML_TURN
    assert render(folder, chat(("system", "S"), ("user", "q"))) == "<|im_start|>system\nS<|im_end|>\n" + CHATML_TURN


def test_chatml_with_a_thinking_switch(tmp_path):
    switch = r"{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}"
    folder = write(tmp_path, tokenizer(), chat_template=CHATML_TEMPLATE + switch)
    assert render(folder, chat(("user", "q"))) == CHATML_TURN + "<think>\n\n</think>\n\n"
    assert render(folder, chat(("user", "q"), thinking=True)) == CHATML_TURN
    history = chat(("user", "q"), ("assistant", "<think>r</think>\n\na"), ("user", "q"), thinking=True)
    assert render(folder, history) == CHATML_TURN + "a<|im_end|>\n" + CHATML_TURN


def test_chatml_that_always_thinks(tmp_path):
    template = CHATML_TEMPLATE + r"{{ '<think>\n' }}"
    assert (
        render(write(tmp_path, tokenizer(), chat_template=template), chat(("user", "q"))) == CHATML_TURN + "<think>\n"
    )


def test_the_template_file_wins_over_the_configuration(tmp_path):
    folder = write(tmp_path, tokenizer(), chat_template=USER)
    (folder / "chat_template.jinja").write_text(CHATML_TEMPLATE)
    assert render(folder, chat(("user", "q"))) == CHATML_TURN


def test_without_a_format_only_messages_are_refused(folder):
    refused, served = tokenize(folder, [chat(("user", "q")), {"prompt": "q"}])
    assert "no chat template" in refused["error"]["message"]
    assert served["text"] == "q"


def test_bad_requests_fail_alone_and_by_name(folder):
    bad = {
        "tools[0] needs a function": chat(("user", "q"), tools=[{}]),
        "v3 has no place for the role latest_reminder": chat(("latest_reminder", "q")),
        'unknown role "robot"': chat(("robot", "q")),
        "content must be": chat(("user", 3)),
        "thinking cannot be turned on": chat(("user", "q"), thinking=True),
        "at least one message": chat(),
        "exactly one of": {"text": "a", "prompt": "b"},
        'unknown key "promt"': {"promt": "a"},
        "tokens[1]": {"tokens": [1, 10**6]},
    }
    parts = [{"type": "text", "text": "a\0"}, {"type": "text", "text": "b"}]
    good = chat(("user", parts), id=[7], tools=[], max_tokens=3)
    *refusals, served = tokenize(folder, [*bad.values(), good], "--chat-format", "v3")
    for cause, reply in zip(bad, refusals, strict=True):
        assert cause in reply["error"]["message"]
    assert (served["id"], served["text"]) == ([7], f"{BOS}{USER}a\0\n\nb{ASSISTANT}")


def test_a_line_that_is_not_json_fails_alone(folder):
    done = call("latent-model", "tokenize", folder, stdin='{"text\n\n{"text": "a"}')
    first, second = map(json.loads, done.stdout.splitlines())
    assert (done.returncode, first["error"]["code"], second["text"]) == (1, "invalid_request", "a")


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"model": {"type": "Unigram"}}, "Unigram"),
        ({"model": {"vocab": {"a": 0}, "merges": [], "byte_fallback": True}}, "byte_fallback"),
        ({"added_tokens": [added(300, "<m>", True), added(300, "<n>", True)]}, "<n> has the id 300"),
        ({"decoder": {"type": "Sequence", "decoders": [{"type": "Replace"}, {"type": "Fuse"}]}}, "Replace"),
        ({"model": {**tokenizer()["model"], "merges": ["a zz"]}}, "merge 0"),
        ({"normalizer": {"type": "Sequence", "normalizers": [{"type": "Lowercase"}]}}, "Lowercase"),
        ({"pre_tokenizer": {"type": "Metaspace"}}, "as transformers 5 wrongly saves it"),
        ({"pre_tokenizer": {**BYTE_LEVEL, "add_prefix_space": True}}, "add_prefix_space"),
        ({"pre_tokenizer": splits(r"[\p{L}&&[^a]]")}, "a class within a class"),
        ({"post_processor": {"type": "BertProcessing"}}, "BertProcessing"),
        ({"decoder": {"type": "WordPiece"}}, "WordPiece"),
        ({"added_tokens": [{**added(300, "<m>", True), "lstrip": True}]}, "lstrip"),
    ],
)
def test_an_unsupported_tokenizer_is_refused_by_name(tmp_path, parts, cause):
    done = call("latent-model", "tokenize", write(tmp_path, tokenizer(**parts)))
    assert done.returncode == 1 and "tokenizer.json" in done.stderr and cause in done.stderr


def test_a_tokenizer_as_other_tools_save_it(tmp_path):
    requests = [{"prompt": "a b<think>é"}, chat(("system", "S"), ("user", "a b"))]
    merges = [("Ġ", "b")]
    wanted = tokenize(write(tmp_path, tokenizer(merges), chat_template=V3_TEMPLATE), requests)
    contents = tokenizer(
        merges,
        pre_tokenizer={"type": "Sequence", "pretokenizers": [{"type": "Sequence", "pretokenizers": [BYTE_LEVEL]}]},
        decoder={"type": "Sequence", "decoders": [BYTE_LEVEL]},
        truncation={"max_length": 2},
        padding={"strategy": {"Fixed": 64}},
    )
    contents["model"] |= {"merges": ["Ġ b"], "byte_fallback": True, "unk_token": EOS, "end_of_word_suffix": ""}
    listed = {str(token.pop("id")): token for token in copy.deepcopy(contents["added_tokens"])}
    del contents["added_tokens"][3:]
    files = {
        "tokenizer.json": contents,
        "tokenizer_config.json": {"added_tokens_decoder": listed, "chat_template": V3_TEMPLATE},
        "special_tokens_map.json": {"bos_token": {"content": BOS}, "eos_token": EOS},
    }
    for name, document in files.items():
        (tmp_path / name).write_text(json.dumps(document))
    assert tokenize(tmp_path, requests) == wanted
    assert all("tokens" in reply for reply in wanted)


@pytest.mark.parametrize("unit", ["a", " ", "\u0301\u0316"])
def test_ten_megabytes_of_one_kind(tmp_path, unit):
    """Work that grows with the square of the input would take hours here."""
    merges = [(letter * 2**k,) * 2 for k in range(7) for letter in "aĠ"] + [("Ì", "ģ"), ("Ì", "ĸ")]
    merges += [(mark * 2**k,) * 2 for k in range(6) for mark in ("Ìģ", "Ìĸ")]
    pre_tokenizer = splits(r"\s+$", r"[\p{L}\p{M}]+|\s*[\r\n]+|\s+(?!\S)|\s+")
    folder = write(tmp_path, tokenizer(merges, pre_tokenizer=pre_tokenizer, normalizer={"type": "NFC"}))
    size = 10 * 2**20
    [reply] = tokenize(folder, [{"text": unit * (size // len(unit.encode())) + "1"}])
    assert len(reply["text"].encode()) == size + 1
    assert size // 128 < len(reply["tokens"]) < size // 128 + 10


def test_exit_statuses(folder):
    assert call("latent-model", "--version").stdout.startswith("latent-model ")
    assert "tokenize" in call("latent-model", "--help").stdout
    assert "--chat-format" in call("latent-model", "tokenize", "--help").stdout
    for wrong in [
        (),
        ("dance",),
        ("tokenize",),
        ("tokenize", folder, "--chat-format", "v9"),
        ("tokenize", folder, "-x"),
    ]:
        done = call("latent-model", *wrong)
        assert done.returncode == 2 and done.stderr and not done.stdout
    missing = call("latent-model", "tokenize", folder / "absent")
    assert missing.returncode == 1 and "absent/tokenizer.json" in missing.stderr


def test_lines_are_read_as_batch_reads_them(folder):
    lines = '\ufeff{"text": "a"}\r\n\ufeff\r\n{"text": "a", "text": "b"}'
    first, second = map(json.loads, call("latent-model", "tokenize", folder, stdin=lines).stdout.splitlines())
    assert first["text"] == "a"
    assert "duplicate object key" in second["error"]["message"]
