"""Whole models, served by latentd, against Hugging Face transformers in float32."""

import json
import random
import sys
from pathlib import Path
from statistics import fmean

import pytest

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS), str(TESTS / "system")]

import smollm  # noqa: E402
from checkpoints import FAMILIES, FP8, NVFP4, SPARSE_FAMILIES, VOCAB_SIZE, Checkpoint, Tensor, read_tensors  # noqa: E402
from harness import DEVICE, EXACT_FLAGS, TOLERANCE, call, greedy, serve  # noqa: E402

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F8_E4M3": torch.float8_e4m3fn}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
SCALES = ("_scale_inv", "_scale", "_scale_2")


def values_of(tensor):
    return torch.frombuffer(bytearray(tensor.data), dtype=DTYPES[tensor.dtype]).reshape(tensor.shape).float()


def stored_as(dtype, values):
    data = values.to(DTYPES[dtype]).contiguous().view(torch.uint8).numpy().tobytes()
    return Tensor(dtype, list(values.shape), data)


def spread(scales, shape):
    return scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape[0], : shape[1]]


def widen_fp4(codes, scales, global_scale):
    nibbles = torch.frombuffer(bytearray(codes.data), dtype=torch.uint8).long()
    values = torch.cat([E2M1, -E2M1])[torch.stack([nibbles & 15, nibbles >> 4], 1)].reshape(codes.shape[0], -1)
    return values * (values_of(scales).repeat_interleave(16, 1) * values_of(global_scale))


def dequantised(tensors, name):
    if global_scale := tensors.get(f"{name}_scale_2"):
        return widen_fp4(tensors[name], tensors[f"{name}_scale"], global_scale)
    values = values_of(tensors[name])
    scales = tensors.get(f"{name}_scale_inv")
    return values * spread(values_of(scales), values.shape) if scales else values


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return model


def reference_for(checkpoint, folder):
    """transformers gets the same weights in float32, without an MTP layer."""
    config, tensors = dict(checkpoint.config), {}
    config.pop("quantization_config", None)
    for name in checkpoint.tensors:
        if not name.endswith(SCALES) and not name.startswith(f"model.layers.{config['num_hidden_layers']}."):
            tensors[name] = stored_as("F32", dequantised(checkpoint.tensors, name))
    return load(Checkpoint(config, tensors).save(folder))


def reference_logprobs(model, tokens):
    with torch.no_grad():
        rows = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    return rows.gather(1, torch.tensor(tokens[1:])[:, None])[:, 0].tolist()


def gaps(model, reply):
    """For the prompt, which was prefilled, and then for the reply, which was decoded."""
    want = reference_logprobs(model, reply["prompt_tokens"] + reply["tokens"])
    return [abs(a - b) for a, b in zip(reply["prompt_logprobs"] + reply["logprobs"], want, strict=True)]


def assert_agrees(found):
    """In BF16 a flipped expert moves single tokens far, so on a GPU only the mean is bounded."""
    assert (max(found) if DEVICE == "cpu" else fmean(found)) < TOLERANCE


def served(folder, lengths, *flags):
    draw = random.Random(5)
    requests = [greedy(draw.choices(range(VOCAB_SIZE), k=length), 12, prompt_logprobs=True) for length in lengths]
    with serve(folder, *EXACT_FLAGS, *flags) as daemon:
        return daemon.batch(requests), daemon.log()


def compare(checkpoint, tmp_path, *flags, reference=None):
    replies, log = served(checkpoint.save(tmp_path / "served", shards=2), [2, 60, 200], "--prefill-chunk", 77, *flags)
    model = reference_for(reference or checkpoint, tmp_path / "reference")
    assert_agrees([gap for reply in replies for gap in gaps(model, reply)])
    return log


def rope(kind, **keys):
    return {"rope_type": kind, "factor": 8.0, "original_max_position_embeddings": 64, **keys}


def nvfp4_except(*modules):
    return {**NVFP4, "exclude_modules": modules}


# Wide enough that each FFN matrix is uploaded in several chunks.
WIDE = {"hidden_size": 192, "intermediate_size": 22000, "num_hidden_layers": 1}

VARIANTS = {
    **{family: (family, {}) for family in FAMILIES},
    "v2 with groups and a query latent": (
        "deepseek_v2",
        {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2, "q_lora_rank": 32}
        | {"routed_scaling_factor": 4.0},
    ),
    "v3 with half-split pairs and no YaRN": ("deepseek_v3", {"rope_interleave": False, "rope_scaling": None}),
    "v3 with rope_parameters": (
        "deepseek_v3",
        {"rope_scaling": None, "rope_theta": None}
        | {"rope_parameters": rope("yarn", rope_theta=500.0, mscale=1.0, mscale_all_dim=0.5)},
    ),
    "v3 in FP8 with two shared experts and no query latent": (
        "deepseek_v3_fp8",
        {"n_shared_experts": 2, "q_lora_rank": None, "qk_nope_head_dim": 256},
    ),
    "v3 all in NVFP4, with three shared experts that straddle bands": (
        "deepseek_v3_nvfp4",
        {"n_shared_experts": 3, "moe_intermediate_size": 144, "quantization_config": nvfp4_except()},
    ),
    "v3 with NVFP4 routed experts and BF16 shared ones": (
        "deepseek_v3_nvfp4",
        {"n_shared_experts": 2, "quantization_config": nvfp4_except("*shared*", "*layers.0*")},
    ),
    "v3 with FP8 routed experts and NVFP4 shared ones": (
        "deepseek_v3_fp8",
        {"quantization_config": FP8 | nvfp4_except("*.experts.*", "*attn*", "*.mlp.down_proj")},
    ),
    "v2 with FP8 shared experts that straddle scale blocks": ("deepseek_v2", {"quantization_config": FP8}),
    "a wide qwen2 in NVFP4": ("qwen2", {**WIDE, "quantization_config": nvfp4_except()}),
    "llama 3": ("llama", {"rope_scaling": rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0)}),
    "llama with biases and linear scaling": (
        "llama",
        {"attention_bias": True, "rope_scaling": {"type": "linear", "factor": 2.0}},
    ),
    "llama with a large tied vocabulary": ("llama", {"vocab_size": 70001, "tie_word_embeddings": True}),
    "a wide llama in FP8": ("llama", {**WIDE, "quantization_config": FP8}),
    "qwen2 in FP8": ("qwen2", {"quantization_config": FP8}),
    "qwen3 with YaRN": ("qwen3", {"rope_scaling": rope("yarn", truncate=False)}),
}


def as_held(checkpoint):
    """Quantised matrices whose heads or shared experts cannot be cut apart are held in BF16."""
    c, tensors = checkpoint.config, dict(checkpoint.tensors)
    for name, tensor in checkpoint.tensors.items():
        fp4_heads = name.endswith("kv_b_proj.weight") and tensor.dtype == "U8"
        fp8_heads = name.endswith("kv_b_proj.weight") and (c["qk_nope_head_dim"] % 128 or c["v_head_dim"] % 128)
        fp8_shared = "shared_experts" in name and c["n_shared_experts"] > 1 and c["moe_intermediate_size"] % 128
        if fp4_heads or (f"{name}_scale_inv" in tensors and (fp8_heads or fp8_shared)):
            tensors[name] = stored_as("BF16", dequantised(tensors, name))
            for suffix in SCALES:
                tensors.pop(name + suffix, None)
    return Checkpoint(c, tensors)


@pytest.mark.parametrize("variant", VARIANTS)
def test_random_model(tmp_path, variant):
    family, changes = VARIANTS[variant]
    checkpoint = Checkpoint.make(family, **changes)
    if "rope_parameters" in changes:
        del checkpoint.config["rope_scaling"], checkpoint.config["rope_theta"]
    compare(checkpoint, tmp_path, reference=as_held(checkpoint))


def test_fp8_heads_that_straddle_scale_blocks_are_held_in_bf16(tmp_path):
    checkpoint = Checkpoint.make("deepseek_v3_fp8", qk_nope_head_dim=192, v_head_dim=64)
    compare(checkpoint, tmp_path, reference=as_held(checkpoint))


@pytest.mark.parametrize("family", SPARSE_FAMILIES)
def test_sparse_attention_on_both_sides_of_the_top_k(tmp_path, family):
    """With few indexer heads, several positions score exactly zero, and torch breaks such ties as it likes."""
    checkpoint = Checkpoint.make(family, index_topk=16, index_n_heads=24)
    folder = checkpoint.save(tmp_path / "served")
    model = reference_for(as_held(checkpoint), tmp_path / "reference")
    for chunk in (256, 7):
        replies, _ = served(folder, [5, 15, 16, 17, 33, 150], "--prefill-chunk", chunk)
        assert_agrees([gap for reply in replies for gap in gaps(model, reply)])


def through_fp8(values):
    rows, cols = values.shape
    blocks = torch.nn.functional.pad(values, (0, -cols % 128, 0, -rows % 128)).unfold(0, 128, 128).unfold(1, 128, 128)
    scales = spread(blocks.abs().amax((2, 3)).clamp(min=1e-4) / 448, values.shape)
    return (values / scales).to(torch.float8_e4m3fn).float() * scales


@pytest.mark.parametrize(
    ("family", "changes"),
    [("deepseek_v3_fp8", {"quantization_config": None, "n_shared_experts": 2}), ("qwen2", WIDE)],
)
def test_quantize_fp8_rounds_each_linear_layer_in_blocks(tmp_path, family, changes):
    checkpoint = Checkpoint.make(family, **changes)
    reference = Checkpoint(checkpoint.config, dict(checkpoint.tensors))
    for name, tensor in checkpoint.tensors.items():
        if name.endswith(("_proj.weight", "_mqa.weight")):
            reference.tensors[name] = stored_as("F32", through_fp8(values_of(tensor)))
    compare(checkpoint, tmp_path, "--quantize", "fp8", reference=reference)


def through_fp4(values):
    """ModelOpt's rounding. Of two codes that are equally near, the even one is listed first and so is taken."""
    global_scale = values.abs().max() / 2688
    groups = values.reshape(-1, 16)
    units = (groups.abs().amax(1, keepdim=True) / 6 / global_scale).to(torch.float8_e4m3fn).float() * global_scale
    sizes = torch.cat([E2M1[0::2], E2M1[1::2]])
    nearest = sizes[((groups / units).abs()[..., None] - sizes).abs().argmin(-1)]
    return (nearest * groups.sign() * units).reshape(values.shape)


@pytest.mark.parametrize("source", [None, FP8], ids=["bf16", "fp8"])
def test_quantize_nvfp4_rounds_experts_as_modelopt_does(tmp_path, source):
    checkpoint = Checkpoint.make("deepseek_v3_fp8", quantization_config=source, n_shared_experts=2)
    rounded = {}
    for name in (name for name in checkpoint.tensors if not name.endswith(SCALES)):
        values = dequantised(checkpoint.tensors, name)
        if "experts." in name:
            values = through_fp4(values)
        elif name.endswith(("_proj.weight", "_mqa.weight")) and "eh_proj" not in name and not source:
            values = through_fp8(values)
        rounded[name] = stored_as("F32", values)
    compare(checkpoint, tmp_path, "--quantize", "nvfp4", reference=Checkpoint(checkpoint.config, rounded))

    assert call("latent-model", "quantize", tmp_path / "served", tmp_path / "out", "--format", "nvfp4").returncode == 0
    written = read_tensors(tmp_path / "out")
    for name, tensor in rounded.items():
        assert torch.equal(dequantised(written, name), values_of(tensor)), name
    (shard,) = (tmp_path / "out").glob("*.safetensors")
    assert pytest.importorskip("safetensors.torch").load_file(shard).keys() == written.keys()


@pytest.mark.parametrize("dtype", ["F16", "F32"])
def test_other_float_types_are_rounded_to_bf16(tmp_path, dtype):
    checkpoint = Checkpoint.make("deepseek_v2")
    checkpoint.tensors = {name: stored_as(dtype, values_of(t) * 1.01) for name, t in checkpoint.tensors.items()}
    rounded = {n: stored_as("BF16", values_of(t)) if len(t.shape) == 2 else t for n, t in checkpoint.tensors.items()}
    log = compare(checkpoint, tmp_path, reference=Checkpoint(checkpoint.config, rounded))
    assert "rounded to BF16" in log


def test_a_stored_head_is_used_although_the_config_ties_it(tmp_path):
    untied = Checkpoint.make("qwen3")
    compare(Checkpoint({**untied.config, "tie_word_embeddings": True}, untied.tensors), tmp_path, reference=untied)


@pytest.mark.parametrize("mscale", [0.707, 1.0])
def test_yarn_on_both_sides_of_the_original_context(tmp_path, mscale):
    yarn = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
    checkpoint = Checkpoint.make(
        "deepseek_v2",
        rope_scaling={**yarn, "mscale": mscale, "mscale_all_dim": mscale},
        max_position_embeddings=163840,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
    )
    (reply,), _ = served(checkpoint.save(tmp_path / "served"), [4096])
    found = gaps(reference_for(checkpoint, tmp_path / "reference"), reply)
    assert_agrees([found[1], found[4095], found[4096]])
    assert_agrees(found)


@pytest.fixture(scope="module")
def real_model():
    return smollm.download()


def test_smollm2(real_model):
    messages = [{"role": "user", "content": "What is the capital of France? Answer, then describe the city."}]
    options = {"max_tokens": 32, "temperature": 0, "logprobs": True, "prompt_logprobs": True}
    prose = json.dumps(FAMILIES["llama"], indent=1) + "\nThe file above describes a very small language model."
    model = load(real_model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)

    def run(*flags):
        with serve(real_model, *flags) as daemon:
            chat, text = daemon.batch([{"messages": messages, **options}, {"prompt": prose, **options}])
        assert chat["prompt_tokens"] == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert "Paris" in chat["text"]
        found = gaps(model, chat) + gaps(model, text)
        print(f"{flags}: {len(found)} tokens, mean gap {fmean(found):.2g}, largest {max(found):.2g}")
        return found

    assert_agrees(run(*EXACT_FLAGS))
    assert fmean(run()) < 0.1
    assert fmean(run("--quantize", "fp8")) < 0.3
