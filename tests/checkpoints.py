"""Small seeded random checkpoints in the published layouts, made with the standard library alone.

    folder = checkpoints.write(tmp_path / "model", "deepseek_v3", max_position_embeddings=512)

To damage one first, take `Checkpoint.make(...)`, change its `config` or `tensors`, and `save` it.
The tokenizer has no merges: after the control tokens, id BYTE_BASE + b is the byte b.
"""

from __future__ import annotations

import json
import struct
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from random_weights import Json, Maker, Tensor, V4Maker, V41Maker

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
# Changes that give V4 DSpark in place of MTP.
DSPARK: Json = {
    "dspark_block_size": 5,
    "dspark_markov_rank": 32,
    "dspark_noise_token_id": 7,
    "dspark_target_layer_ids": [0, 1, 2],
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
# Its last four layers share a cache, and the last three can skip rows. Candidates exclude entries after 32 tokens.
# `save` moves most keys into text_config.
_V41: Json = {
    **{key: value for key, value in _V4.items() if key != "num_hash_layers"},
    "model_type": "deepseek_v41",
    "image_token_id": 6,
    "num_hidden_layers": 7,
    "num_nextn_predict_layers": 0,
    "rms_norm_eps": 1e-20,
    "q_lora_rank": 64,
    "compress_ratios": [0, 2, 2, 1, 1, 1, 1],
    "kv_source_layer_ids": [1, 3],
    "index_source_layer_ids": [1, 3, 5],
    "candidate_source_layer_id": 3,
    "candidate_topk_blocks": 4,
    "candidate_block_size": 8,
    "engram_layer_ids": [1, 2],
    "engram_num_embeddings": [660, 864],
    "engram_max_ngram_size": 4,
    "engram_vocab_size": 100,
    "engram_n_heads": 2,
    "engram_head_dim": 32,
    "engram_pad_token_id": 2,
    "engram_compressed_vocab_size": VOCAB_SIZE - 26 - 3,  # capitals join the small letters, and three blanks the space
}
DSPARK_V41: Json = DSPARK | {
    "dspark_target_layer_ids": [4, 5, 6],
    "dspark_n_routed_experts": 4,
    "dspark_num_experts_per_tok": 2,
}
V41_FAMILIES: dict[str, Json] = {
    "deepseek_v41": _V41,
    # As published. Two ranks get experts 96 and 64 wide.
    "deepseek_v41_fp4": {
        **_V41,
        "quantization_config": {**FP8, "weight_block_size": [32, 32], "scale_fmt": "ue8m0", "expert_dtype": "fp4"},
        "hidden_size": 160,
        "moe_intermediate_size": 160,
    },
}
ALL_FAMILIES = FAMILIES | SPARSE_FAMILIES | V4_FAMILIES | V41_FAMILIES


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
        """`family` is a key of one of the *FAMILIES above. `changes` replace keys of its config."""
        config = {**ALL_FAMILIES[family], **changes}
        maker = V41Maker if family in V41_FAMILIES else V4Maker if family in V4_FAMILIES else Maker
        return Checkpoint(config, maker(config, seed).model())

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
        if self.config.get("model_type") == "deepseek_v41":
            text = dict(self.config)
            outer = {key: text.pop(key, None) for key in ("model_type", "quantization_config", "image_token_id")}
            ids = {key: text.pop(key) for key in ("bos_token_id", "eos_token_id")}
            documents["config.json"] = outer | ids | {"text_config": text | {"model_type": "deepseek_v41_text"}}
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
    if len(sys.argv) != 3 or sys.argv[1] not in ALL_FAMILIES:
        sys.exit(f"usage: checkpoints.py {'|'.join(ALL_FAMILIES)} FOLDER")
    write(Path(sys.argv[2]), sys.argv[1])
