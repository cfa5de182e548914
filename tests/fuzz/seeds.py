"""Usage: seeds.py DIR. Writes each fuzz target's seeds to DIR/TARGET, and a tokenizer to DIR/model."""

import json
import re
import struct
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

TESTS = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(TESTS))

import checkpoints  # noqa: E402
from random_weights import Tensor  # noqa: E402

Json = dict[str, Any]

MARKERS = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"]
MARKERS += ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]
MERGES = ["a a", "aa aa", "t h", "th e", "Ġ the", "Ċ Ċ", "Ã ©", "ð Ł", "1 2", "Ġ Ġ"]
PATTERNS = [r"\p{N}{1,3}", r"\p{Han}+", r" ?\p{L}+|\s*[\r\n]+|\s+(?!\S)|\s+"]
TEXTS = ["the aaaaaaa 1234567\r\n\n  it's", "café e\u0301 你好 😀\0", "".join(MARKERS), "<think>\nhm</think>\n\nso"]
WIRE_CALL = """id: "1" name: "f" arguments: '{"a": [1.5]}' """


def tokenizer() -> Json:
    """Ids below 256 are the bytes themselves."""
    stand_ins = iter(range(256, 512))
    tokens = [chr(b if 33 <= b <= 126 or (b >= 161 and b != 173) else next(stand_ins)) for b in range(256)]
    tokens += [merge.replace(" ", "") for merge in MERGES]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    splits = [{"type": "Split", "pattern": {"Regex": p}, "behavior": "Isolated", "invert": False} for p in PATTERNS]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "added_tokens": [
            {"id": len(tokens) + i, "content": marker, "special": i < 2, **flags} for i, marker in enumerate(MARKERS)
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, level]},
        "decoder": level,
        "model": {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": MERGES},
    }


def tokenizer_folders() -> Iterator[Json]:
    settings = {"bos_token": MARKERS[0], "eos_token": {"content": MARKERS[1]}, "add_bos_token": True}
    defaults = {"eos_token_id": [267, 271], "temperature": 0.6, "top_p": 0.9, "top_k": 20, "do_sample": True}
    other: Json = tokenizer()
    other |= {"normalizer": {"type": "NFC"}, "pre_tokenizer": {"type": "ByteLevel", "use_regex": True}}
    other["model"]["merges"] = [merge.split() for merge in MERGES]
    other["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": MARKERS[0]}}, {"Sequence": {"id": "A"}}],
        "special_tokens": {MARKERS[0]: {"ids": [266]}},
    }
    for contents, template in (tokenizer(), "{% if thinking %}<｜User｜>{% endif %}"), (other, "<|im_start|>system"):
        yield {
            "tokenizer.json": contents,
            "tokenizer_config.json": settings | {"chat_template": template},
            "generation_config.json": defaults,
            "config.json": {"model_type": "deepseek_v3", "eos_token_id": 267},
        }


def header(tensors: dict[str, Tensor]) -> Any:
    file = checkpoints.safetensors(tensors)
    return json.loads(file[8 : 8 + struct.unpack_from("<Q", file)[0]])


def model_folders() -> Iterator[Json]:
    for family, config in checkpoints.FAMILIES.items():
        yield {"config.json": config}
        yield {"config.json": config, "model.safetensors": header(checkpoints.Checkpoint.make(family).tensors)}
    for config in (checkpoints.V4_FAMILIES["deepseek_v4_fp4"], *checkpoints.V41_FAMILIES.values()):
        yield {"config.json": config | {"model_type": config["model_type"].replace("v41", "v41_text")}}
    stretch = {"factor": 8, "original_max_position_embeddings": 64, "low_freq_factor": 1, "high_freq_factor": 4}
    for kind in "linear", "llama3", "yarn":
        yield {"config.json": checkpoints.FAMILIES["llama"] | {"rope_scaling": {"rope_type": kind, **stretch}}}
    nvfp4 = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head", "model.layers.0.*"]}
    yield {"config.json": checkpoints.FAMILIES["deepseek_v3"], "hf_quant_config.json": {"quantization": nvfp4}}


def checkpoint_folders() -> Iterator[Json | bytes]:
    first = {"a": Tensor("BF16", [2, 3], bytes(12)), "b": Tensor("F8_E4M3", [4], bytes(4))}
    second = {"c": Tensor("F32", [], bytes(4)), "d": Tensor("U8", [0, 2], b"")}
    index = {"weight_map": dict.fromkeys(first, "a.safetensors") | dict.fromkeys(second, "b.safetensors")}
    shards = {"a.safetensors": header(first), "b.safetensors": header(second)}
    yield from (checkpoints.safetensors(first), {"model.safetensors": header(first | second)}, shards)
    yield shards | {"model.safetensors.index.json": index}


def recorded(kind: str) -> list[bytes]:
    messages = json.loads((TESTS / "released" / "protocol-1.json").read_text())
    return [bytes.fromhex(message["bytes"]) for message in messages if message["type"] == kind]


def encoded(kind: str, text: str) -> bytes:
    line = ["protoc-c", f"--encode=lt.{kind}", "proto/latent.proto"]
    return subprocess.run(line, input=text.encode(), cwd=TESTS.parent, capture_output=True, check=True).stdout


def turns() -> Iterator[bytes]:
    """The id chooses the prompt format."""
    chat = f"""messages {{ role: "user" content: "q" }} tools: '{{"name": "f"}}' reasoning_effort: "max"
        messages {{ role: "assistant" content: "a" reasoning_content: "r" details {{ tool_calls {{ {WIRE_CALL} }}
                    sampled {{ ids: 1 thought: 0 vocabulary: 0 }} }} }}
        messages {{ role: "tool" content: "r" details {{ tool_call_id: "1" }} }} parallel_tool_calls: false"""
    for number in 0, 4, 6:
        turn = "turn { conversation: 1 kept: 0 }"
        yield encoded("Request", f"id: {number} generate {{ input {{ chat {{ {chat} }} }} {turn} }}")


def chats() -> Iterator[Json]:
    tools = [{"function": {"name": "f", "description": "d", "parameters": {"type": "object", "minimum": 0.5}}}]
    calls = [{"id": str(i), "function": {"name": "f", "arguments": {"a": "x", "b": [i]}}} for i in range(2)]
    messages: list[Json] = [{"role": "system", "content": "S"}, {"role": "user", "content": "q"}]
    messages += [{"role": "assistant", "reasoning_content": "r", "tool_calls": calls}]
    messages += [{"role": "tool", "tool_call_id": i, "content": [{"type": "text", "text": "r"}]} for i in "10"]
    yield {"messages": messages, "tools": tools, "tool_choice": {"function": {"name": "f"}}}
    messages += [{"role": "developer", "content": "d", "tools": tools}, {"role": "latest_reminder", "content": "t"}]
    messages += [{"role": "user", "content": "q", "task": "action"}, {"role": "assistant", "content": "a"}]
    yield {"messages": messages, "thinking": True, "reasoning_effort": "max"}


def http_bodies() -> Iterator[Json]:
    """The member `user` is what the model says."""
    text, schema = {"type": "text", "text": "x-anthropic-billing-header: a\nb"}, {"type": "object"}
    blocks = [{"type": "thinking", "signature": "plain:r"}, {"type": "tool_use", "id": "1", "name": "f", "input": {}}]
    result = {"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": [text]}
    messages: Json = {
        "system": [text],
        "messages": [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result, text]}],
        "tools": [{"name": "f", "input_schema": schema, "input_examples": [{}]}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": schema}},
    }
    custom = {"type": "custom", "name": "f", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}}
    items: list[Json] = [{"role": "user", "content": [text]}, {"type": "reasoning", "summary": [text]}]
    items += [{"type": "custom_tool_call", "namespace": "n", "name": "f", "input": "a", "call_id": "1"}]
    responses: Json = {
        "input": [*items, {"type": "function_call_output", "call_id": "1", "output": "r"}],
        "tools": [custom, {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [custom]},
        "text": {"format": {"type": "json_schema", "schema": schema}},
        "include": ["reasoning.encrypted_content"],
    }
    completion: Json = {"prompt": ["a", [1]], "n": 2, "echo": True, "options": {"num_predict": 3}, "stop": "a"}
    for body in messages, responses, completion, {"tokens": [1]}, *chats():
        for stream in False, True:
            yield body | {"stream": stream, "user": json.dumps({"input": 'é😀"\n'})}


def call_streams() -> Iterator[bytes]:
    v3 = "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>%s<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    parameter = '<｜DSML｜parameter name="a" string="%s">[1]</｜DSML｜parameter>\n'
    invoke = f'<｜DSML｜invoke name="run">\n{parameter % "true"}{parameter % "false"}</｜DSML｜invoke>\n'
    streams = [v3 % 'function<｜tool▁sep｜>run\n```json\n{"a": 1}\n```', v3 % 'run<｜tool▁sep｜>{"a": 1}']
    streams += [
        f"\n\n<｜DSML｜{block}>\n{invoke}</｜DSML｜{block}>{invoke}" for block in ("function_calls", "tool_calls")
    ]
    streams += ['<tool_call>\n{"name": "run", "arguments": {"a": "\\""}}\n</tool_call>']
    for number, stream in enumerate(streams):
        misspelt = stream.replace("</｜DSML｜parameter>", "</parameter>").replace('"a"', '"input"').replace("}", ",]")
        for text in (f"So `a` ```b``` {stream}", f"Hm{stream}</think>", misspelt):
            yield bytes([number, 0]) + text.encode()


def templates() -> Iterator[bytes]:
    yield b"{# a #}{% for m in messages[::-1] if m.role in ('user',) %}{{- m['content'] -}}{% break %}{% endfor %}"
    yield b"{% if not x is none and 3 % 2 < 2 %}{{ 'a\\u00e9'.split('a')[-1] | trim }}{% else %}b{% endif %}"
    yield b"{% set n = namespace(a=[1]) %}{% set n.a = n.a + range(3) | sort %}{{ dict(n, **{'b': 'x' * 2}) | tojson }}"
    yield b"{% macro f(a, b=1) %}{{ f(a - 1) if a else b }}{% endmacro %}{{ f(2) }}"


def grammars() -> Iterator[Json | bytes]:
    text = {"type": ["string", "null"], "pattern": r"^(?!x)[\w\u00e9-\u{1f600}]{1,3}\b|a$", "maxLength": 40}
    number = {"minimum": -0.5, "exclusiveMaximum": 12, "multipleOf": 0.25, "not": {"type": "integer"}}
    items = {"prefixItems": [{"$ref": "#/properties/a"}], "items": {"format": "date"}, "maxItems": 5}
    others = {"patternProperties": {"^x": {"enum": [1.5, "a", [1], {"a": None}]}}, "propertyNames": {"maxLength": 3}}
    yield {"properties": {"a": text, "b": number, "c": items}, "required": ["a"], "maxProperties": 4, **others}
    yield {"oneOf": [{"required": ["a"]}, {"if": {"const": {}}, "then": False}], "dependentRequired": {"a": ["b"]}}
    yield rb"(?<a>[^\d\x41-\u0050]|\cA.)+?\p{Lu}{2,}(?=b)\B"


def lark_grammars() -> Iterator[bytes]:
    yield rb"""?start: item+ -> all  // a comment
item.2: "(" [item ("," item)*] ")" | NAME ~ 1..3
    | /[a-c]+\/x/is | "\x41\n"i{,2}
NAME: ("a".."z" | DIGIT)+
%import common (DIGIT, WS)
%import common.NUMBER -> N
%ignore WS
"""
    yield b'start: "a" /.*$/ LF?\n%import common.LF'


def write(folder: Path, seeds: list[Any]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (folder / str(number)).write_bytes(seed if isinstance(seed, bytes) else json.dumps(seed).encode())


def main(out: Path) -> None:
    settings = re.sub(r"(?m)^#(?=\w)", "", (TESTS.parent / "systemd" / "latentd.conf").read_text())
    write(out / "ring", [bytes([0, 200, 5, 2, 5, 7, 2, 5, 1, 9, 4]), bytes([1, 30, 8, 128, 7, 4, 8, 3, 255, 5])])
    write(out / "request", [*recorded("Request"), *turns()])
    write(out / "event", [*recorded("Event"), encoded("Event", f"id: 1 tool_call {{ {WIRE_CALL} }}")])
    write(out / "chat", list(chats()))
    write(out / "jinja", list(templates()))
    write(out / "http_api", list(http_bodies()))
    write(out / "grammar", list(grammars()))
    write(out / "lark", list(lark_grammars()))
    write(out / "calls", list(call_streams()))
    write(out / "markdown", [b"\x18\x03# a\n- **b** `c` [d](e)\n\n```\nf\n```\n| g | h |\n|---|---|\n| *i* | j |\n"])
    gpqa = b'Question,Correct Answer,Incorrect Answer 1,Incorrect Answer 2,Incorrect Answer 3\n"a\n""b",1,2,3,4\n'
    write(out / "eval_data", [gpqa, b'"a"\t1,000\tnote\r', {"question": "a", "answer": 1}])
    write(out / "safetensors", list(checkpoint_folders()))
    write(out / "model_config", list(model_folders()))
    write(out / "daemon_config", [settings.encode(), "\ufeff model = 'a b' ; note\r\ndevice=cuda:1\r\n".encode()])
    write(out / "tier_file", [b"".join(bytes([key]) * 32 + bytes([3 - key]) * 32 for key in (1, 2, 3))])
    write(out / "tokenizer_files", list(tokenizer_folders()))
    write(out / "tokenizer_text", [bytes([i]) + text.encode() for i in range(5) for text in TEXTS])
    tokens = b"\xff\x11\nhm\xff\x12\n\n\xff\x08\x98\x80 aab \xff\x02 abab \xc3"
    write(out / "reply", [bytes([start, 2]) + b"\x04abab\x02\xc3\xa9" + tokens for start in range(3)])
    (out / "model").mkdir(exist_ok=True)
    for name, contents in next(tokenizer_folders()).items():
        (out / "model" / name).write_text(json.dumps(contents))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
