"""V4 as others publish it gives the answers of the same weights in DeepSeek's own spelling."""

import json
import math
import struct

from checkpoints import Checkpoint, Tensor
from harness import call, greedy, serve
from random_weights import V4Maker

PROMPT = [0, *(8 + i * 7 % 256 for i in range(150))]


def answer(checkpoint, folder):
    with serve(checkpoint.save(folder)) as daemon:
        chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 0, "prompt_logprobs": True}
        replies = daemon.batch([greedy(PROMPT, 4, prompt_logprobs=True), chat], concurrency=1)
        return [(reply["tokens"], reply["prompt_logprobs"]) for reply in replies]


def assert_config_alone_tells_the_size(folder):
    def size():
        return json.loads(call("latent-model", "inspect", folder, "--json").stdout)["device_weight_bytes"]

    stored = size()
    (folder / "model.safetensors").unlink()
    assert size() == stored


def test_base_stores_copies_of_the_embedding_and_the_head(tmp_path):
    base = Checkpoint.make("deepseek_v4_fp8")
    want = answer(base, tmp_path)
    base.tensors["mtp.0.emb.tok_emb.weight"] = base.tensors["embed.weight"]
    base.tensors["mtp.0.head.weight"] = base.tensors["head.weight"]
    assert answer(base, tmp_path) == want


def test_sglangs_repack_has_another_type_and_leaves_out_the_usual_values(tmp_path):
    usual = {"routed_scaling_factor": 1.5, "swiglu_limit": 10, "norm_topk_prob": True, "rope_theta": 10000}
    repack = Checkpoint.make("deepseek_v4_fp8", **usual)
    want = answer(repack, tmp_path)
    left_out = {*usual, "expert_dtype", "rms_norm_eps", "hidden_act", "tie_word_embeddings"}
    repack.config = {key: value for key, value in repack.config.items() if key not in left_out}
    repack.config["model_type"] = "deepseek_ref"
    assert answer(repack, tmp_path) == want
    assert_config_alone_tells_the_size(tmp_path)


def red_hat_config(config):
    fp8 = {"num_bits": 8, "type": "float", "strategy": "block", "block_structure": [128, 128], "group_size": None}
    fp4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "block_structure": None, "group_size": 16}
    groups = {
        "group_0": {"format": "float-quantized", "weights": fp8, "targets": ["re:.*attn.*(fused_wqa_wkv|wq_b|wo_.)$"]},
        "group_1": {"format": "nvfp4-pack-quantized", "weights": fp4, "targets": ["re:.*ffn.*(gate|up|down)_proj$"]},
    }
    part = {"partial_rotary_factor": config["qk_rope_head_dim"] / config["head_dim"]}
    yarn = {**config["rope_scaling"], **part, "rope_type": "yarn"}
    return {key: value for key, value in config.items() if key != "rope_scaling"} | {
        **part,
        **dict.fromkeys(("first_k_dense_replace", "kv_lora_rank", "n_group", "topk_group", "v_head_dim")),
        "compress_ratios": config["compress_ratios"][: config["num_hidden_layers"]],
        "num_nextn_predict_layers": 1,
        "qk_nope_head_dim": config["head_dim"] - config["qk_rope_head_dim"],
        "rope_interleave": True,
        "rope_parameters": {**yarn, "rope_theta": config["rope_theta"]},
        "compress_rope_parameters": {**yarn, "rope_theta": config["compress_rope_theta"]},
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "mixed-precision",
            "config_groups": groups,
            "ignore": [],
            "sparsity_config": {},
            "transform_config": {},
        },
    }


def test_red_hats_repack_is_compressed_tensors_in_two_formats(tmp_path):
    """Attention is in block FP8 and all experts are in NVFP4. Its MTP layer is announced, but not stored."""
    source = Checkpoint.make("deepseek_v4_nvfp4", num_nextn_predict_layers=0)
    shared = V4Maker(source.config, 1)
    for name in [name for name in source.tensors if ".shared_experts." in name and name.endswith(".weight")]:
        shared.nvfp4(name.removesuffix(".weight"), *source.tensors[name].shape)
        del source.tensors[name.replace(".weight", ".scale")]
    source.tensors |= shared.tensors

    renamed = {}
    scalars = {"weight_scale_2": "weight_global_scale", "input_scale": "input_global_scale"}
    for name, tensor in source.tensors.items():
        module, _, part = name.rpartition(".")
        if part in scalars:
            exact = 2.0 ** round(math.log2(struct.unpack("<f", tensor.data)[0]))
            tensor.data = struct.pack("<f", exact)
            renamed[f"{module}.{scalars[part]}"] = Tensor("F32", [1], struct.pack("<f", 1 / exact))
        elif part == "scale":
            as_bf16 = b"".join(struct.pack("<H", exponent << 7) for exponent in tensor.data)
            renamed[f"{module}.weight_scale"] = Tensor("BF16", tensor.shape, as_bf16)
        else:
            renamed[f"{module}.weight_packed" if tensor.dtype == "U8" else name] = tensor
    repack = Checkpoint(red_hat_config(source.config), renamed)
    assert answer(repack, tmp_path / "repack") == answer(source, tmp_path / "source")
    assert_config_alone_tells_the_size(tmp_path / "repack")
