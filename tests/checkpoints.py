"""Small seeded random checkpoints in the published layouts, made with the standard library alone.

    folder = checkpoints.write(tmp_path / "model", "deepseek_v3", max_position_embeddings=512)

To damage one first, take `Checkpoint.make(...)`, change its `config` or `tensors`, and `save` it.
The tokenizer has no merges: after the control tokens, id BYTE_BASE + b is the byte b.
"""

from __future__ import annotations

import json
import math
import random
import struct
import sys
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import NormalDist
from typing import Any

Json = dict[str, Any]

BOS, EOS = 0, 1
BYTE_BASE = 8
VOCAB_SIZE = BYTE_BASE + 256

_COMMON: Json = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 4096,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "torch_dtype": "bfloat16",
}
_DEEPSEEK: Json = {
    **_COMMON,
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
}
_YARN: Json = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 128, "beta_fast": 32, "beta_slow": 1}
_V3: Json = {
    **_DEEPSEEK,
    "model_type": "deepseek_v3",
    "q_lora_rank": 48,
    "n_shared_experts": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "n_group": 4,
    "topk_group": 2,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 0,
    "rope_scaling": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0},
}
FP8: Json = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# As in NVIDIA's releases, it is saved in hf_quant_config.json, and whatever it leaves out is in BF16.
NVFP4: Json = {
    "quant_algo": "NVFP4",
    "kv_cache_quant_algo": "FP8",
    "group_size": 16,
    "exclude_modules": ["lm_head", "*.q_?_proj", "*.kv_?_proj*", "*.indexer*", "model.layers.2*"],
}

FAMILIES: dict[str, Json] = {
    "deepseek_v2": {
        **_DEEPSEEK,
        "model_type": "deepseek_v2",
        "q_lora_rank": None,
        "n_shared_experts": 2,
        "topk_method": "greedy",
        "scoring_func": "softmax",
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": False,
        "routed_scaling_factor": 1.0,
        "rope_scaling": {**_YARN, "mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "deepseek_v3": _V3,
    # Its sizes leave partial scale blocks at the edges, and it has an MTP layer.
    "deepseek_v3_fp8": {
        **_V3,
        "quantization_config": FP8,
        "hidden_size": 160,
        "intermediate_size": 144,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "q_lora_rank": 144,
        "kv_lora_rank": 256,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "moe_intermediate_size": 128,
        "num_nextn_predict_layers": 1,
    },
    # Its MTP layer is in BF16.
    "deepseek_v3_nvfp4": {**_V3, "quantization_config": NVFP4, "intermediate_size": 144, "num_nextn_predict_layers": 1},
    "llama": {**_COMMON, "model_type": "llama", "num_key_value_heads": 2},
    "qwen2": {**_COMMON, "model_type": "qwen2", "num_key_value_heads": 1, "tie_word_embeddings": True},
    "qwen3": {**_COMMON, "model_type": "qwen3", "num_key_value_heads": 2, "head_dim": 32},
}
_INDEXER: Json = {"model_type": "deepseek_v32", "index_n_heads": 4, "index_head_dim": 32, "index_topk": 48}
SPARSE_FAMILIES: dict[str, Json] = {
    name.replace("v3", "v32"): {**config, **_INDEXER} for name, config in FAMILIES.items() if "v3" in name
}

# The clamp bites, the window slides after 32 tokens, and the indexer drops entries after 67.
_V4: Json = {
    **{key: value for key, value in _COMMON.items() if key != "intermediate_size"},
    "model_type": "deepseek_v4",
    "num_hidden_layers": 3,
    "num_nextn_predict_layers": 1,
    "compress_ratios": [0, 4, 128, 0],
    "num_key_value_heads": 1,
    "head_dim": 128,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 48,
    "o_groups": 2,
    "o_lora_rank": 32,
    "sliding_window": 32,
    "index_n_heads": 24,
    "index_head_dim": 128,
    "index_topk": 16,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "num_hash_layers": 1,
    "moe_intermediate_size": 32,
    "topk_method": "noaux_tc",
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 1.5,
    "compress_rope_theta": 160000.0,
    "rope_scaling": {**_YARN, "factor": 16},
}
_V4_FP4: Json = {
    **_V4,
    "quantization_config": {**FP8, "scale_fmt": "ue8m0"},
    "expert_dtype": "fp4",
    "hidden_size": 160,
    "q_lora_rank": 144,
    "o_lora_rank": 128,
    "moe_intermediate_size": 160,
}
V4_FAMILIES: dict[str, Json] = {
    "deepseek_v4": _V4,
    # As Flash and Pro are published, with partial scale blocks at the edges.
    "deepseek_v4_fp4": _V4_FP4,
    # As NVIDIA publishes them: only the main layers' routed experts are in NVFP4.
    "deepseek_v4_nvfp4": {
        **_V4_FP4,
        "quantization_config": _V4_FP4["quantization_config"]
        | {"quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4", "group_size": 16}
        | {"ignore": ["*.attn.*", "*.ffn.shared_experts.*", "head", "mtp.*"]},
    },
    # Like Base and the repacks: FP8 experts, scales in F32, and wo_a in BF16.
    "deepseek_v4_fp8": {
        **_V4_FP4,
        "quantization_config": {**FP8, "modules_to_not_convert": ["*.wo_a"]},
        "expert_dtype": "fp8",
    },
}
_ALL_FAMILIES = FAMILIES | SPARSE_FAMILIES | V4_FAMILIES


@dataclass
class Tensor:
    dtype: str
    shape: list[int]
    data: bytes


_QUANTILES = [NormalDist().inv_cdf((i + 0.5) / 256) for i in range(256)]
_E4M3 = [(code & 7) / 512 if code < 8 else (8 + (code & 7)) * 2.0 ** ((code >> 3) - 10) for code in range(127)]
_FP4_DEVIATION = 440
_E2M1_DEVIATION = 3
_FP8_DEVIATION = 100
_FP8_QUANTILES = bytes(
    min((abs(value - abs(q) * _FP8_DEVIATION), code) for code, value in enumerate(_E4M3))[1] | (128 if q < 0 else 0)
    for q in _QUANTILES
)


class _Maker:
    """Draws each weight from 256 quantiles of a normal distribution, which is quick without NumPy."""

    def __init__(self, config: Json, seed: int) -> None:
        self.config = config
        self.random = random.Random(seed)
        self.tensors: dict[str, Tensor] = {}

    def bf16(self, name: str, shape: list[int], deviation: float, mean: float = 0) -> None:
        draws = self.random.randbytes(math.prod(shape))
        table = struct.pack("<256f", *(mean + deviation * q for q in _QUANTILES))
        data = bytearray(2 * len(draws))
        data[0::2], data[1::2] = draws.translate(table[2::4]), draws.translate(table[3::4])
        self.tensors[name] = Tensor("BF16", shape, bytes(data))

    def f32(self, name: str, shape: list[int], low: float, high: float) -> None:
        values = [self.random.uniform(low, high) for _ in range(math.prod(shape))]
        self.tensors[name] = Tensor("F32", shape, struct.pack(f"<{len(values)}f", *values))

    def norm(self, name: str, size: int) -> None:
        if "index_topk" in self.config:
            self.f32(f"{name}.weight", [size], 0.8, 1.2)
        else:
            self.bf16(f"{name}.weight", [size], 0.1, mean=1)

    def nvfp4(self, name: str, rows: int, cols: int) -> None:
        """Group scales run from 64 to 240, and no two matrices share a global scale or an input scale."""
        self.tensors[f"{name}.weight"] = Tensor("U8", [rows, cols // 2], self.random.randbytes(rows * cols // 2))
        scales = self.random.randbytes(rows * cols // 16).translate(bytes(0x68 + b % 16 for b in range(256)))
        self.tensors[f"{name}.weight_scale"] = Tensor("F8_E4M3", [rows, cols // 16], scales)
        scale = cols**-0.5 / _FP4_DEVIATION
        self.f32(f"{name}.weight_scale_2", [], 0.5 * scale, 1.5 * scale)
        self.f32(f"{name}.input_scale", [], 0.005, 0.02)

    def linear(self, name: str, rows: int, cols: int, bias: bool = False) -> None:
        quantization = self.config.get("quantization_config") or {}
        excluded = any(fnmatchcase(name, pattern) for pattern in quantization.get("exclude_modules", []))
        if "quant_algo" in quantization and not excluded:
            self.nvfp4(name, rows, cols)
        elif "quant_method" in quantization:
            data = self.random.randbytes(rows * cols).translate(_FP8_QUANTILES)
            self.tensors[f"{name}.weight"] = Tensor("F8_E4M3", [rows, cols], data)
            scale = cols**-0.5 / _FP8_DEVIATION
            self.f32(f"{name}.weight_scale_inv", [-(-rows // 128), -(-cols // 128)], 0.5 * scale, 1.5 * scale)
        else:
            self.bf16(f"{name}.weight", [rows, cols], cols**-0.5)
        if bias:
            self.bf16(f"{name}.bias", [rows], 0.3)

    def latent_attention(self, prefix: str) -> None:
        c = self.config
        hidden, heads, latent = c["hidden_size"], c["num_attention_heads"], c["kv_lora_rank"]
        query_width = heads * (c["qk_nope_head_dim"] + c["qk_rope_head_dim"])
        if rank := c["q_lora_rank"]:
            self.linear(f"{prefix}.q_a_proj", rank, hidden)
            self.norm(f"{prefix}.q_a_layernorm", rank)
            self.linear(f"{prefix}.q_b_proj", query_width, rank)
        else:
            self.linear(f"{prefix}.q_proj", query_width, hidden)
        self.linear(f"{prefix}.kv_a_proj_with_mqa", latent + c["qk_rope_head_dim"], hidden)
        self.norm(f"{prefix}.kv_a_layernorm", latent)
        self.linear(f"{prefix}.kv_b_proj", heads * (c["qk_nope_head_dim"] + c["v_head_dim"]), latent)
        self.linear(f"{prefix}.o_proj", hidden, heads * c["v_head_dim"])
        if "index_topk" in c:
            self.indexer(f"{prefix}.indexer")

    def indexer(self, prefix: str) -> None:
        c = self.config
        hidden, heads, dim = c["hidden_size"], c["index_n_heads"], c["index_head_dim"]
        self.linear(f"{prefix}.wq_b", heads * dim, c["q_lora_rank"])
        self.linear(f"{prefix}.wk", dim, hidden)
        self.norm(f"{prefix}.k_norm", dim)
        self.f32(f"{prefix}.k_norm.bias", [dim], -0.2, 0.2)
        self.bf16(f"{prefix}.weights_proj.weight", [heads, hidden], hidden**-0.5)

    def grouped_attention(self, prefix: str) -> None:
        c = self.config
        hidden, heads, kv_heads = c["hidden_size"], c["num_attention_heads"], c["num_key_value_heads"]
        head_dim = c.get("head_dim", hidden // heads)
        bias = c.get("attention_bias", False)
        for name, count in (("q", heads), ("k", kv_heads), ("v", kv_heads)):
            self.linear(f"{prefix}.{name}_proj", count * head_dim, hidden, bias or c["model_type"] == "qwen2")
        self.linear(f"{prefix}.o_proj", hidden, heads * head_dim, bias)
        if c["model_type"] == "qwen3":
            self.norm(f"{prefix}.q_norm", head_dim)
            self.norm(f"{prefix}.k_norm", head_dim)

    def ffn(self, prefix: str, width: int) -> None:
        hidden = self.config["hidden_size"]
        self.linear(f"{prefix}.gate_proj", width, hidden)
        self.linear(f"{prefix}.up_proj", width, hidden)
        self.linear(f"{prefix}.down_proj", hidden, width)

    def layer(self, index: int) -> None:
        c, prefix = self.config, f"model.layers.{index}"
        self.norm(f"{prefix}.input_layernorm", c["hidden_size"])
        (self.latent_attention if "kv_lora_rank" in c else self.grouped_attention)(f"{prefix}.self_attn")
        self.norm(f"{prefix}.post_attention_layernorm", c["hidden_size"])
        experts = c.get("n_routed_experts")
        if not experts or index < c["first_k_dense_replace"]:
            self.ffn(f"{prefix}.mlp", c["intermediate_size"])
            return
        self.bf16(f"{prefix}.mlp.gate.weight", [experts, c["hidden_size"]], c["hidden_size"] ** -0.5)
        if c["topk_method"] == "noaux_tc":
            self.f32(f"{prefix}.mlp.gate.e_score_correction_bias", [experts], -0.2, 0.2)
        for expert in range(experts):
            self.ffn(f"{prefix}.mlp.experts.{expert}", c["moe_intermediate_size"])
        if c["n_shared_experts"]:
            self.ffn(f"{prefix}.mlp.shared_experts", c["n_shared_experts"] * c["moe_intermediate_size"])

    def model(self) -> dict[str, Tensor]:
        c = self.config
        hidden, layers, table = c["hidden_size"], c["num_hidden_layers"], [c["vocab_size"], c["hidden_size"]]
        self.bf16("model.embed_tokens.weight", table, 2 * hidden**-0.5 if c["tie_word_embeddings"] else 1)
        for index in range(layers):
            self.layer(index)
        self.norm("model.norm", hidden)
        if not c["tie_word_embeddings"]:
            self.bf16("lm_head.weight", table, 2 * hidden**-0.5)
        for index in range(layers, layers + c.get("num_nextn_predict_layers", 0)):
            self.layer(index)
            for name in ("enorm", "hnorm", "shared_head.norm"):
                self.norm(f"model.layers.{index}.{name}", hidden)
            self.bf16(f"model.layers.{index}.eh_proj.weight", [hidden, 2 * hidden], hidden**-0.5)
            for name in ("embed_tokens", "shared_head.head"):
                self.bf16(f"model.layers.{index}.{name}.weight", table, 1)
        return self.tensors


class _V4Maker(_Maker):
    def norm(self, name: str, size: int) -> None:
        self.bf16(f"{name}.weight", [size], 0.1, mean=1)

    def exact(self, name: str, shape: list[int], deviation: float) -> None:
        """F32, by way of BF16 for speed."""
        self.bf16(name, shape, deviation)
        high, data = self.tensors[name].data, bytearray(self.random.randbytes(4 * math.prod(shape)))
        data[2::4], data[3::4] = high[0::2], high[1::2]
        self.tensors[name] = Tensor("F32", shape, bytes(data))

    def e8m0(self, name: str, shape: list[int], scale: float) -> None:
        """The two powers of two around `scale`."""
        low = 127 + math.floor(math.log2(scale))
        data = self.random.randbytes(math.prod(shape)).translate(bytes(low + b % 2 for b in range(256)))
        self.tensors[name] = Tensor("F8_E8M0", shape, data)

    def linear(self, name: str, rows: int, cols: int, bias: bool = False) -> None:
        quantization = self.config.get("quantization_config") or {}
        routed, blocks = ".experts." in name, [-(-rows // 128), -(-cols // 128)]
        if not quantization or any(fnmatchcase(name, p) for p in quantization.get("modules_to_not_convert", [])):
            self.bf16(f"{name}.weight", [rows, cols], cols**-0.5)
        elif routed and "moe_quant_algo" in quantization and not name.startswith("mtp."):
            self.nvfp4(name, rows, cols)
        elif routed and self.config.get("expert_dtype", "fp4") == "fp4":
            self.tensors[f"{name}.weight"] = Tensor("I8", [rows, cols // 2], self.random.randbytes(rows * cols // 2))
            self.e8m0(f"{name}.scale", [rows, cols // 32], cols**-0.5 / _E2M1_DEVIATION)
        else:
            data = self.random.randbytes(rows * cols).translate(_FP8_QUANTILES)
            self.tensors[f"{name}.weight"] = Tensor("F8_E4M3", [rows, cols], data)
            scale = cols**-0.5 / _FP8_DEVIATION
            if "scale_fmt" in quantization:
                self.e8m0(f"{name}.scale", blocks, scale)
            else:
                self.f32(f"{name}.scale", blocks, 0.5 * scale, 1.5 * scale)

    def hyper(self, prefix: str, numbers: int, scales: int) -> None:
        width = 4 * self.config["hidden_size"]
        self.exact(f"{prefix}_fn", [numbers, width], width**-0.5)
        self.f32(f"{prefix}_base", [numbers], -1, 1)
        self.f32(f"{prefix}_scale", [scales], 0.5, 1.5)

    def compressor(self, prefix: str, ratio: int, width: int) -> None:
        hidden, channels = self.config["hidden_size"], width * (2 if ratio == 4 else 1)
        for name in ("wkv", "wgate"):
            self.bf16(f"{prefix}.{name}.weight", [channels, hidden], hidden**-0.5)
        self.exact(f"{prefix}.ape", [ratio, channels], 0.5)
        self.norm(f"{prefix}.norm", width)

    def attention(self, prefix: str, ratio: int) -> None:
        c = self.config
        hidden, heads, dim, rank = c["hidden_size"], c["num_attention_heads"], c["head_dim"], c["q_lora_rank"]
        self.linear(f"{prefix}.wq_a", rank, hidden)
        self.norm(f"{prefix}.q_norm", rank)
        self.linear(f"{prefix}.wq_b", heads * dim, rank)
        self.linear(f"{prefix}.wkv", dim, hidden)
        self.norm(f"{prefix}.kv_norm", dim)
        self.f32(f"{prefix}.attn_sink", [heads], -1, 2)
        self.linear(f"{prefix}.wo_a", c["o_groups"] * c["o_lora_rank"], heads * dim // c["o_groups"])
        self.linear(f"{prefix}.wo_b", hidden, c["o_groups"] * c["o_lora_rank"])
        if ratio:
            self.compressor(f"{prefix}.compressor", ratio, dim)
        if ratio == 4:
            self.compressor(f"{prefix}.indexer.compressor", ratio, c["index_head_dim"])
            self.linear(f"{prefix}.indexer.wq_b", c["index_n_heads"] * c["index_head_dim"], rank)
            self.bf16(f"{prefix}.indexer.weights_proj.weight", [c["index_n_heads"], hidden], hidden**-0.5)

    def ffn(self, prefix: str, width: int) -> None:
        hidden = self.config["hidden_size"]
        self.linear(f"{prefix}.w1", width, hidden)
        self.linear(f"{prefix}.w3", width, hidden)
        self.linear(f"{prefix}.w2", hidden, width)

    def block(self, prefix: str, ratio: int, hashed: bool) -> None:
        c = self.config
        hidden, experts, picks = c["hidden_size"], c["n_routed_experts"], c["num_experts_per_tok"]
        for sublayer in ("attn", "ffn"):
            self.hyper(f"{prefix}.hc_{sublayer}", 24, 3)
            self.norm(f"{prefix}.{sublayer}_norm", hidden)
        self.attention(f"{prefix}.attn", ratio)
        self.bf16(f"{prefix}.ffn.gate.weight", [experts, hidden], hidden**-0.5)
        if hashed:
            table = [e for _ in range(c["vocab_size"]) for e in self.random.sample(range(experts), picks)]
            data = struct.pack(f"<{len(table)}q", *table)
            self.tensors[f"{prefix}.ffn.gate.tid2eid"] = Tensor("I64", [c["vocab_size"], picks], data)
        else:
            self.f32(f"{prefix}.ffn.gate.bias", [experts], -0.2, 0.2)
        for expert in range(experts):
            self.ffn(f"{prefix}.ffn.experts.{expert}", c["moe_intermediate_size"])
        self.ffn(f"{prefix}.ffn.shared_experts", c["n_shared_experts"] * c["moe_intermediate_size"])

    def model(self) -> dict[str, Tensor]:
        c = self.config
        hidden = c["hidden_size"]
        self.bf16("embed.weight", [c["vocab_size"], hidden], 1)
        for index in range(c["num_hidden_layers"]):
            self.block(f"layers.{index}", c["compress_ratios"][index], index < c["num_hash_layers"])
        self.hyper("hc_head", 4, 1)
        self.norm("norm", hidden)
        self.bf16("head.weight", [c["vocab_size"], hidden], 2 * hidden**-0.5)
        for index in range(c["num_nextn_predict_layers"]):
            self.block(f"mtp.{index}", 0, False)
            self.hyper(f"mtp.{index}.hc_head", 4, 1)
            for name in ("enorm", "hnorm", "norm"):
                self.norm(f"mtp.{index}.{name}", hidden)
            for name in ("e_proj", "h_proj"):
                self.linear(f"mtp.{index}.{name}", hidden, hidden)
        return self.tensors


_DEEPSEEK_CONTROLS = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"]
_CHATML_CONTROLS = ["<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|pad|>"]
_OTHER_CONTROLS = ["<think>", "</think>", "<|spare_0|>", "<|spare_1|>"]
_DEEPSEEK_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'user' %}USER{% elif m.role == 'assistant' %}ASSISTANT{% endif %}{{ m.content }}"
    "{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT{% endif %}"
)
_CHATML_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def _byte_spellings() -> list[str]:
    """Byte-level BPE spells a printable byte as itself, and the others as U+0100 onwards."""
    stand_ins = iter(range(256, 512))
    return [chr(b if 33 <= b <= 126 or (b >= 161 and b != 173) else next(stand_ins)) for b in range(256)]


def _tokenizer_files(deepseek: bool) -> dict[str, Json]:
    """DeepSeek's families speak V3's prompt format, and the dense ones ChatML."""
    controls = (_DEEPSEEK_CONTROLS if deepseek else _CHATML_CONTROLS) + _OTHER_CONTROLS
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    deepseek_template = _DEEPSEEK_TEMPLATE.replace("USER", controls[2]).replace("ASSISTANT", controls[3])
    return {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [
                {"id": i, "content": text, **flags, "special": "think" not in text} for i, text in enumerate(controls)
            ],
            "normalizer": None,
            "pre_tokenizer": byte_level,
            "post_processor": None,
            "decoder": byte_level,
            "model": {
                "type": "BPE",
                "vocab": {text: i for i, text in enumerate(controls + _byte_spellings())},
                "merges": [],
            },
        },
        "tokenizer_config.json": {
            "add_bos_token": deepseek,
            "bos_token": controls[BOS],
            "eos_token": controls[EOS],
            "chat_template": deepseek_template if deepseek else _CHATML_TEMPLATE,
            "tokenizer_class": "PreTrainedTokenizerFast",
        },
        "generation_config.json": {"bos_token_id": BOS, "eos_token_id": EOS},
    }


def safetensors(tensors: dict[str, Tensor]) -> bytes:
    header: Json = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors.items():
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [end, end + len(tensor.data)]}
        end += len(tensor.data)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text + b"".join(tensor.data for tensor in tensors.values())


def read_tensors(folder: Path) -> dict[str, Tensor]:
    tensors = {}
    for file in folder.glob("*.safetensors"):
        content = file.read_bytes()
        start = 8 + struct.unpack_from("<Q", content)[0]
        for name, entry in json.loads(content[8:start]).items():
            if name != "__metadata__":
                begin, end = entry["data_offsets"]
                tensors[name] = Tensor(entry["dtype"], entry["shape"], content[start + begin : start + end])
    return tensors


@dataclass
class Checkpoint:
    config: Json
    tensors: dict[str, Tensor]

    @staticmethod
    def make(family: str, seed: int = 0, **changes: Any) -> Checkpoint:
        """`family` is a key of FAMILIES, SPARSE_FAMILIES or V4_FAMILIES. `changes` replace keys of its config."""
        config = {**_ALL_FAMILIES[family], **changes}
        return Checkpoint(config, (_V4Maker if family in V4_FAMILIES else _Maker)(config, seed).model())

    def save(self, folder: Path, shards: int = 1) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        documents = {"config.json": self.config, **_tokenizer_files("q_lora_rank" in self.config)}
        quantization = self.config.get("quantization_config") or {}
        if "moe_quant_algo" in quantization:
            layers = {
                f"layers.{i}.ffn.experts": {"quant_algo": "NVFP4"} for i in range(self.config["num_hidden_layers"])
            }
            listing = {"quantized_layers": layers, "exclude_modules": quantization["ignore"]}
            documents["hf_quant_config.json"] = {"quantization": {"quant_algo": "MIXED_PRECISION", **listing}}
        elif "quant_algo" in quantization:
            documents["config.json"] = dict(self.config)
            documents["hf_quant_config.json"] = {"quantization": documents["config.json"].pop("quantization_config")}
        if "index_topk" in self.config:
            del documents["tokenizer_config.json"]["chat_template"]
        names = list(self.tensors)
        weight_map: Json = {}
        for shard in range(shards):
            file = f"model-{shard + 1:05}-of-{shards:05}.safetensors" if shards > 1 else "model.safetensors"
            (folder / file).write_bytes(safetensors({name: self.tensors[name] for name in names[shard::shards]}))
            weight_map |= dict.fromkeys(names[shard::shards], file)
        if shards > 1:
            documents["model.safetensors.index.json"] = {"metadata": {}, "weight_map": weight_map}
        for name, document in documents.items():
            (folder / name).write_text(json.dumps(document, ensure_ascii=False), encoding="utf-8")
        return folder


def write(folder: Path, family: str = "deepseek_v3", seed: int = 0, shards: int = 1, **changes: Any) -> Path:
    return Checkpoint.make(family, seed, **changes).save(folder, shards)


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in _ALL_FAMILIES:
        sys.exit(f"usage: checkpoints.py {'|'.join(_ALL_FAMILIES)} FOLDER")
    write(Path(sys.argv[2]), sys.argv[1])
