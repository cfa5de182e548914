"""Model folders that hold only a tokenizer, and `latent-model tokenize` run on them."""

import json
import lzma

import pytest
from harness import ROOT, call, json_lines

PUBLISHED = ROOT.parent / "shared" / "published"
BOS, EOS, USER, ASSISTANT = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"
MARKERS = [BOS, EOS, "<|im_start|>", "<|im_end|>", USER, ASSISTANT, "<think>", "</think>"]
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}

# Templates that write what the formats v3, v3.1 and chatml do, for plain chats.
V3_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}<｜User｜>{% elif m.role == 'assistant' %}"
    "<｜Assistant｜>{% endif %}{{ m.content }}{{ eos_token if m.role == 'assistant' }}{% endfor %}<｜Assistant｜>"
)
V31_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}<｜User｜>{% elif m.role == 'assistant' %}"
    "<｜Assistant｜></think>{% endif %}{{ m.content.split('</think>')[-1] }}{{ eos_token if m.role == 'assistant' }}"
    "{% endfor %}<｜Assistant｜>{{ '<think>' if thinking else '</think>' }}"
)
CHATML_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
ALPHABET = [chr(code) for code in [*PRINTABLE, *range(256, 256 + 68)]]


def splits(*patterns):
    steps = [{"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in patterns]
    return {"type": "Sequence", "pretokenizers": [*steps, {**BYTE_LEVEL, "use_regex": False}]}


def added(token_id, content, special):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": token_id, "content": content, "special": special, **flags}


def tokenizer(merges=(), **parts):
    """The contents of a tokenizer.json. As in DeepSeek's, the role and think markers are not flagged special."""
    vocabulary = {token: i for i, token in enumerate(dict.fromkeys([*ALPHABET, *map("".join, merges)]))}
    return {
        "added_tokens": [added(len(vocabulary) + i, marker, i < 4) for i, marker in enumerate(MARKERS)],
        "pre_tokenizer": BYTE_LEVEL,
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [list(pair) for pair in merges]},
        **parts,
    }


def write(folder, contents, **settings):
    (folder / "tokenizer.json").write_text(json.dumps(contents))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": BOS, "eos_token": EOS, **settings}))
    return folder


def published(name, folder):
    if not PUBLISHED.is_dir():
        pytest.skip("DeepSeek's published files are not at hand")
    (folder / "tokenizer.json").write_bytes(lzma.decompress((PUBLISHED / name / "tokenizer.json.xz").read_bytes()))
    return folder


def tokenize(folder, requests, *flags):
    done = call("latent-model", "tokenize", folder, *flags, stdin=json_lines(requests))
    replies = [json.loads(line) for line in done.stdout.split("\n") if line]
    assert len(replies) == len(requests), done.stderr
    assert done.returncode == any("error" in reply for reply in replies), done.stderr
    return replies


def chat(*turns, **more):
    """A request from (role, content) pairs."""
    return {"messages": [{"role": role, "content": content} for role, content in turns], **more}
