"""A checkpoint that says what a test tells it to, whatever it is asked.

Its one layer adds nothing, so each token depends on the one before alone, and the output matrix is a table of what
follows what. Its tokenizer has one token a byte, so a prompt's length in tokens shows what went into it.
"""

import itertools
import json
import struct

from text_folders import V31_TEMPLATE

BOS, EOS, THINK, END_THINK = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<think>", "</think>"
MARKERS = [BOS, EOS, "<｜User｜>", "<｜Assistant｜>", THINK, END_THINK]
WIDTH, VOCABULARY = 128, 384


def byte_level(data):
    """The spelling of bytes in a byte-level vocabulary."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return "".join(chr(byte if byte in printable else 256 + others.index(byte)) for byte in data)


def write_tokenizer(folder, words):
    vocabulary = {byte_level([byte]): byte for byte in range(256)}
    vocabulary |= {byte_level(word.encode()): 256 + i for i, word in enumerate(words) if word not in MARKERS}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    tokenizer = {
        "added_tokens": [{"id": 256 + i, "content": m, "special": i < 2, **flags} for i, m in enumerate(MARKERS)],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {"bos_token": BOS, "eos_token": EOS, "chat_template": V31_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_weights(folder, follows):
    def matrix(rows, cells=(), value=1.0):
        data = bytearray(2 * rows * WIDTH)
        for row, column in cells:
            struct.pack_into("2s", data, 2 * (row * WIDTH + column), struct.pack("<f", value)[2:])
        return [rows, WIDTH], data

    ones = [WIDTH], matrix(1, [(0, column) for column in range(WIDTH)])[1]
    parts = [f"self_attn.{name}" for name in "qkvo"] + [f"mlp.{name}" for name in ("gate", "up", "down")]
    tensors = {
        "model.embed_tokens": matrix(VOCABULARY, [(token, token % WIDTH) for token in range(VOCABULARY)]),
        "lm_head": matrix(VOCABULARY, [(256 + after, before) for before, after in follows.items()], value=8.0),
        "model.norm": ones,
        "model.layers.0.input_layernorm": ones,
        "model.layers.0.post_attention_layernorm": ones,
        **{f"model.layers.0.{part}_proj": matrix(WIDTH) for part in parts},
    }
    header, body = {}, bytearray()
    for name, (shape, data) in tensors.items():
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [len(body), len(body) + len(data)]}
        body += data
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + body)


def write(folder, answer, reasoning=("Let me ", "ponder."), endless=False, after_result=()):
    """`answer` and `reasoning` are the tokens to say: all different, and two bytes or longer. It says `after_result`
    instead where a prompt ends with the byte ">", as V3.1's does after a tool's result."""
    words = [*MARKERS, *reasoning, *answer, *after_result]
    second = [ord(">"), *map(words.index, [*after_result, EOS])] if after_result else []
    speech = [words.index(word) for word in [THINK, *reasoning, END_THINK, *answer, answer[0] if endless else EOS]]
    config = {
        "model_type": "llama",
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1 << 18,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "hidden_act": "silu",
        "tie_word_embeddings": False,
        "bos_token_id": 256,
        "eos_token_id": 257,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, words)
    write_weights(folder, dict([*itertools.pairwise(speech), *itertools.pairwise(second)]))
    return folder
