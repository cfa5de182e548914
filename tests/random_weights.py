"""The tensors of a model's config, under their published names and with seeded random values."""

from __future__ import annotations

import math
import random
import struct
from dataclasses import dataclass
from fnmatch import fnmatchcase
from statistics import NormalDist
from typing import Any

Json = dict[str, Any]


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


class Maker:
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


class V4Maker(Maker):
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
        side = quantization.get("weight_block_size", [128])[0]
        routed, blocks = ".experts." in name, [-(-rows // side), -(-cols // side)]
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

    def block(self, prefix: str, ratio: int, hashed: bool, experts: int = 0) -> None:
        c = self.config
        hidden, experts, picks = c["hidden_size"], experts or c["n_routed_experts"], c["num_experts_per_tok"]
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

    def dspark(self, markov_embedding: str, markov_head: str) -> None:
        c = self.config
        hidden, rank = c["hidden_size"], c["dspark_markov_rank"]
        for index in range(3):
            self.block(f"mtp.{index}", 0, False, c.get("dspark_n_routed_experts", 0))
        self.linear("mtp.0.main_proj", hidden, len(c["dspark_target_layer_ids"]) * hidden)
        self.norm("mtp.0.main_norm", hidden)
        self.norm("mtp.2.norm", hidden)
        self.bf16(f"mtp.2.markov_head.{markov_embedding}.weight", [c["vocab_size"], rank], 1)
        self.bf16(f"mtp.2.markov_head.{markov_head}.weight", [c["vocab_size"], rank], rank**-0.5)
        self.bf16("mtp.2.confidence_head.proj.weight", [1, hidden + rank], 0.3 * hidden**-0.5)

    def model(self) -> dict[str, Tensor]:
        c = self.config
        hidden = c["hidden_size"]
        self.bf16("embed.weight", [c["vocab_size"], hidden], 1)
        for index in range(c["num_hidden_layers"]):
            self.block(f"layers.{index}", c["compress_ratios"][index], index < c["num_hash_layers"])
        self.hyper("hc_head", 4, 1)
        self.norm("norm", hidden)
        self.bf16("head.weight", [c["vocab_size"], hidden], 2 * hidden**-0.5)
        if "dspark_block_size" in c:
            self.dspark("markov_w1", "markov_w2")
            self.hyper("mtp.2.hc_head", 4, 1)
            return self.tensors
        for index in range(c["num_nextn_predict_layers"]):
            self.block(f"mtp.{index}", 0, False)
            self.hyper(f"mtp.{index}.hc_head", 4, 1)
            for name in ("enorm", "hnorm", "norm"):
                self.norm(f"mtp.{index}.{name}", hidden)
            for name in ("e_proj", "h_proj"):
                self.linear(f"mtp.{index}.{name}", hidden, hidden)
        return self.tensors


class V41Maker(V4Maker):
    def compressors(self, prefix: str, layer: int) -> None:
        c = self.config
        hidden, dim, index_dim = c["hidden_size"], c["head_dim"], c["index_head_dim"]
        if layer in c["kv_source_layer_ids"]:
            for name in ("wkv", "wgate")[: c["compress_ratios"][layer]]:
                self.bf16(f"{prefix}.compressor.{name}.weight", [dim, hidden], hidden**-0.5)
            self.norm(f"{prefix}.compressor.norm", dim)
            self.bf16(f"{prefix}.indexer.wk.weight", [index_dim, dim], dim**-0.5)
            self.norm(f"{prefix}.indexer.k_norm", index_dim)
        if layer in c["index_source_layer_ids"]:
            self.linear(f"{prefix}.indexer.wq_b", c["index_n_heads"] * index_dim, c["q_lora_rank"])
            self.bf16(f"{prefix}.indexer.weights_proj.weight", [c["index_n_heads"], hidden], hidden**-0.5)

    def engram(self, prefix: str, rows: int) -> None:
        c = self.config
        hidden, dim = c["hidden_size"], c["engram_head_dim"]
        if c.get("quantization_config"):
            data = self.random.randbytes(rows * dim).translate(_FP8_QUANTILES)
            self.tensors[f"{prefix}.embed.weight"] = Tensor("F8_E4M3", [rows, dim], data)
            self.e8m0(f"{prefix}.embed.scale", [rows, dim // 32], 1 / _FP8_DEVIATION)
        else:
            self.bf16(f"{prefix}.embed.weight", [rows, dim], 1)
        self.linear(f"{prefix}.wkv", 5 * hidden, (c["engram_max_ngram_size"] - 1) * c["engram_n_heads"] * dim)
        for name in ("q_weight", "k_weight"):
            self.bf16(f"{prefix}.{name}", [4, hidden], 0.1, mean=1)

    def model(self) -> dict[str, Tensor]:
        c = self.config
        hidden = c["hidden_size"]
        self.bf16("embed.weight", [c["vocab_size"], hidden], 1)
        for index in range(c["num_hidden_layers"]):
            self.block(f"layers.{index}", 0, False)
            self.compressors(f"layers.{index}.attn", index)
            self.f32(f"layers.{index}.ffn.gate.bias_vl", [c["n_routed_experts"]], -1, 1)
        for index, rows in zip(c["engram_layer_ids"], c["engram_num_embeddings"], strict=False):
            self.engram(f"layers.{index}.engram", rows)
        self.norm("norm", hidden)
        self.bf16("head.weight", [c["vocab_size"], hidden], 2 * hidden**-0.5)
        for name in ("vision.norm.weight", "aligner.w1.bias", "image_start"):
            self.bf16(name, [hidden], 1)
        if "dspark_block_size" in c:
            self.dspark("embed", "head")
        return self.tensors
