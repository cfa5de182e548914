"""Our ids against Hugging Face's `tokenizers`, and our prompts against the models' own Jinja templates."""

import itertools
import json
import random
import re
from pathlib import Path

import pytest
from text_folders import BOS, EOS, PUBLISHED, added, chat, published, splits, tokenize, tokenizer, write

tokenizers = pytest.importorskip("tokenizers")
jinja2 = pytest.importorskip("jinja2")
hub = pytest.importorskip("huggingface_hub")

FRAGMENTS = [
    *[
        "the",
        " quick",
        "Brown",
        "HTTPServer",
        "don't",
        "I'LL",
        "'s",
        "ſ",
        "_x",
        "#include",
        "...",
        "://",
        "-",
        "<",
        ">",
    ],
    *[
        " ",
        "  ",
        "\t",
        "\n",
        "\r\n",
        "\n\n",
        " \n ",
        "\0",
        "\x04",
        "\x1c",
        "\x85",
        "\xa0",
        "\u180e",
        "\u2028",
        "\u3000",
    ],
    *["1", "23", "4567", "½", "٣", "Ⅷ", "你好", "。", "ひらがな", "한국어", "Привет", "مرحبا", "हिन्दी", "ไทย", "Ǆǅ"],
    *["é", "e\u0301", "\u0323\u0301", "\u0301\u0323", "\u212b", "\u1112\u1161\u11ab", "\u0958", "\ufeff", "\u200d"],
    *["🦜", "👩‍💻", "\U0001fa77", "\U0001fae9", "\U00050000"],
]
CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LEAD, SIGNS = r"[^\r\n\p{L}\p{N}]?", r" ?[^\s\p{L}\p{N}]+"
QWEN = splits(rf"{CONTRACTIONS}|{LEAD}\p{{L}}+|\p{{N}}|{SIGNS}[\r\n]*|{SPACES}")
LLAMA = splits(rf"{CONTRACTIONS}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{SIGNS}[\r\n]*|{SPACES}")
CASED = splits(
    "[가-힣ㄱ-ㆎ]+|[一-龥぀-ゟ゠-ヿ]+",
    rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTIONS}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTIONS}?|\p{{N}}|{SIGNS}[\r\n/]*|{SPACES}",
)


def samples(markers=()):
    rng = random.Random(1)
    pool = [*FRAGMENTS, *markers]
    mixed = ["".join(rng.choices(pool, k=rng.randint(0, 24))) for _ in range(1500)]
    runs = [fragment * rng.randint(600, 1200) + rng.choice(pool) for fragment in FRAGMENTS]
    return [*mixed, *runs, "".join(rng.choices("etaoinshr", k=20_000)), "".join(rng.choices("=-*#", k=20_000))]


def assert_same_ids(folder, requests, texts):
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text, reply in zip(texts, tokenize(folder, requests), strict=True):
        ids = reference.encode(text, add_special_tokens=False).ids
        assert reply["tokens"] == ids, repr(text[:200])
        assert reply["text"] == reference.decode(ids, skip_special_tokens=False)


def assert_same_encoding(folder, texts):
    assert_same_ids(folder, [{"text": text} for text in texts], texts)


def conversations():
    """Orders of up to five roles, with contents that merge with the text around them. Those where the assistant does
    not answer a user are written otherwise on purpose: see test_agent_conversations.py."""
    rng = random.Random(2)
    for length in range(1, 6):
        for roles in itertools.product(["system", "user", "assistant"], repeat=length):
            if not re.fullmatch("(s*u[su]*a)*(s*u[su]*)?", "".join(role[0] for role in roles)):
                continue
            yield [(role, rng.choice(["", "\n", " "]) + "x" + "".join(rng.choices(FRAGMENTS, k=3))) for role in roles]


def assert_same_prompts(folder, source, end_of_turn, **options):
    template = jinja2.Environment(trim_blocks=True, lstrip_blocks=True).from_string(source)
    requests = [chat(*turns, **options) for turns in conversations()]
    texts = []
    for request in requests:
        continued = request["messages"][-1]["role"] == "assistant"
        text = template.render(**request, bos_token=BOS, eos_token=EOS, add_generation_prompt=not continued)
        texts.append(text.removesuffix(end_of_turn) if continued else text)
    assert_same_ids(folder, requests, texts)


@pytest.fixture(scope="module")
def smollm():
    try:
        names = ["tokenizer_config.json", "tokenizer.json"]
        paths = [hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name) for name in names]
    except OSError as error:
        pytest.skip(f"SmolLM2 cannot be downloaded: {error}")
    return Path(paths[0]).parent


def test_smollm_text(smollm):
    assert_same_encoding(smollm, samples(["<|im_start|>", "<|im_end", "<repo_name>"]))


def test_smollm_template(smollm):
    assert_same_prompts(
        smollm, json.loads((smollm / "tokenizer_config.json").read_text())["chat_template"], "<|im_end|>\n"
    )


@pytest.mark.parametrize(
    ("parts", "ignore_merges"),
    [
        ({"pre_tokenizer": QWEN, "normalizer": {"type": "NFC"}}, False),
        ({"pre_tokenizer": LLAMA}, True),
        ({"pre_tokenizer": CASED}, True),
    ],
    ids=["qwen", "llama3", "youtu"],
)
def test_other_pipelines_on_smollms_vocabulary(smollm, tmp_path, parts, ignore_merges):
    contents = {**json.loads((smollm / "tokenizer.json").read_text()), **parts}
    model = contents["model"]
    # Without its later merges, some whole words can be reached only through ignore_merges.
    model.update(ignore_merges=ignore_merges, merges=model["merges"][:2000])
    contents["added_tokens"].append(added(len(model["vocab"]), "PServer", False))
    assert_same_encoding(write(tmp_path, contents), samples(["<|im_end|>"]))


@pytest.mark.parametrize("seed", range(6))
def test_long_pieces_under_shuffled_merges(tmp_path, seed):
    """Ranks in any order make a merge depend on text far away, which tests the seams between windows."""
    rng = random.Random(seed)
    tokens, merges = ["a", "b"], []
    while len(merges) < 60:
        pair = tuple(rng.choices(tokens[: 4 + len(tokens) // 3], k=2))
        if "".join(pair) not in tokens:
            tokens.append("".join(pair))
            merges.append(pair)
    if seed % 2:
        rng.shuffle(merges)
    texts = ["".join(rng.choices(tokens, k=3000)) for _ in range(10)] + [token * 900 + "b" for token in tokens]
    assert_same_encoding(write(tmp_path, tokenizer(merges)), texts)


@pytest.mark.parametrize("name", ["deepseek-v2-lite", "deepseek-v3.1"])
def test_deepseek_text(tmp_path, name):
    assert_same_encoding(published(name, tmp_path), samples([BOS, "<｜User｜>", "<｜Us", "</think>"]))


@pytest.mark.parametrize(
    ("name", "options"), [("v3", {}), ("r1", {}), ("v3.1", {"thinking": False}), ("v3.1", {"thinking": True})]
)
def test_deepseek_templates(tmp_path, name, options):
    folder, source = published("deepseek-v3.1", tmp_path), PUBLISHED / f"deepseek-{name}"
    if name == "r1":
        template = (source / "chat_template.jinja").read_text()
    else:
        template = json.loads((source / "tokenizer_config.json").read_text())["chat_template"]
    (folder / "chat_template.jinja").write_text(template)
    assert_same_prompts(folder, template, EOS, **options)
