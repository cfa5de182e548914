"""DeepSeek-V4, served by latentd, against transformers and against the mathematics."""

import random
import re
import struct
from statistics import fmean

import pytest
from test_transformers import E2M1, assert_agrees, served, through_fp4, through_fp8, torch, transformers, values_of

# isort: split
from checkpoints import V4_FAMILIES, VOCAB_SIZE, Checkpoint, Tensor, read_tensors
from harness import DEVICE, EXACT_FLAGS, TOLERANCE, call, greedy, serve
from v4_reference import DRAFTER_MISTAKES, MISTAKES, Reference

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")

LENGTHS = [2, 60, 270]

# From the published names to transformers', in this order.
RENAMED = {
    r"^embed\.": "embed_tokens.",
    r"^hc_head_": "hc_head.hc_",
    r"hc_(attn|ffn)_": r"\1_hc.",
    r"attn_norm": "input_layernorm",
    r"ffn_norm": "post_attention_layernorm",
    r"indexer\.compressor": "indexer",
    r"indexer": "compressor.indexer",
    r"weights_proj": "scorer.weights_proj",
    r"(compressor|indexer)\.norm": r"\1.kv_norm",
    r"\.w([qo]_[ab]|kv|gate)\.": r".\1_proj.",
    r"\.ape": ".position_bias",
    r"q_norm": "q_a_norm",
    r"attn_sink": "sinks",
    r"\.attn\.": ".self_attn.",
    r"\.ffn\.": ".mlp.",
    r"gate\.bias": "gate.e_score_correction_bias",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
    r"^": "model.",
    r"^model\.head\.": "lm_head.",
}


def raw(tensor, dtype, device):
    return torch.frombuffer(bytearray(tensor.data), dtype=dtype).reshape(tensor.shape).to(device)


def dequantised(tensors, name, device):
    tensor, module = tensors[name], name.removesuffix(".weight")
    if tensor.dtype == "I64":
        return raw(tensor, torch.int64, device)
    if tensor.dtype in ("I8", "U8"):
        pairs = raw(tensor, torch.uint8, device).int()
        values = torch.cat([E2M1, -E2M1]).to(device)[torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)]
    elif tensor.dtype == "F8_E4M3":
        values = raw(tensor, torch.float8_e4m3fn, device).float()
    else:
        return values_of(tensor).to(device)
    if tensor.dtype == "U8":
        scales = values_of(tensors[f"{name}_scale"]) * values_of(tensors[f"{name}_scale_2"])
        return values * scales.to(device).repeat_interleave(16, 1)
    stored = tensors[f"{module}.scale"]
    scales = 2 ** (raw(stored, torch.uint8, device) - 127.0) if stored.dtype == "F8_E8M0" else values_of(stored)
    side = 128 if scales.shape[1] == -(-values.shape[1] // 128) else 32
    rows, cols = (1, 32) if tensor.dtype == "I8" else (side, side)
    return (
        values
        * scales.to(device).repeat_interleave(rows, 0).repeat_interleave(cols, 1)[: len(values), : values.shape[1]]
    )


def weights_of(tensors, device="cpu"):
    scales = (".scale", ".weight_scale", ".weight_scale_2", ".input_scale")
    return {name: dequantised(tensors, name, device) for name in tensors if not name.endswith(scales)}


def transformers_model(config, weights):
    """It has no drafter, and each layer's routed experts in two tensors."""
    state = {}
    for name, values in weights.items():
        if not name.startswith("mtp."):
            renamed = name
            for pattern, replacement in RENAMED.items():
                renamed = re.sub(pattern, replacement, renamed)
            state[renamed] = values
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}.mlp.experts"
        gate, up, down = (
            torch.stack([state.pop(f"{prefix}.{e}.{part}_proj.weight") for e in range(config["n_routed_experts"])])
            for part in ("gate", "up", "down")
        )
        state |= {f"{prefix}.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.down_proj": down}
    plain = {key: value for key, value in config.items() if key not in ("quantization_config", "torch_dtype")}
    with weights["embed.weight"].device:
        model = transformers.AutoModelForCausalLM.from_config(
            transformers.DeepseekV4Config(**plain | {"rope_scaling": dict(plain["rope_scaling"])}),
            dtype=torch.float32,
            attn_implementation="eager",
        )
    model.load_state_dict(state, assign=True)
    return model.eval()


@torch.no_grad()
def transformers_logits(model, tokens, chunk_tokens=256):
    """In chunks, which bounds the memory that attention takes."""
    cache, logits = None, []
    for chunk in torch.tensor([tokens], device=model.device).split(chunk_tokens, 1):
        output = model(chunk, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        logits.append(output.logits[0].cpu())
    return torch.cat(logits)


def gaps(logits_of, replies):
    found = []
    for reply in replies:
        tokens = reply["prompt_tokens"] + reply["tokens"]
        want = logits_of(tokens)[:-1].log_softmax(-1).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0].tolist()
        found += [abs(a - b) for a, b in zip(reply["prompt_logprobs"] + reply["logprobs"], want, strict=True)]
    return found


def transformers_gaps(config, weights, replies):
    model = transformers_model(config, weights)
    return gaps(lambda tokens: transformers_logits(model, tokens), replies)


def reference_gaps(reference, replies):
    return gaps(lambda tokens: reference.logits(reference.streams(tokens)), replies)


VARIANTS = {
    **{family: (family, {}) for family in V4_FAMILIES},
    "Pro's first layers, with the real window and head": (
        "deepseek_v4_fp4",
        {"compress_ratios": [128, 128, 4, 0], "sliding_window": 128, "head_dim": 512, "num_hash_layers": 2},
    ),
    "groups of heads that straddle scale blocks": ("deepseek_v4_fp4", {"o_groups": 4, "o_lora_rank": 48}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_random_model(tmp_path, variant):
    family, changes = VARIANTS[variant]
    checkpoint = Checkpoint.make(family, **changes)
    replies, _ = served(checkpoint.save(tmp_path, shards=2), LENGTHS, "--prefill-chunk", 77)
    assert_agrees(transformers_gaps(checkpoint.config, weights_of(checkpoint.tensors), replies))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    checkpoint = Checkpoint.make("deepseek_v4")
    return checkpoint.config, weights_of(checkpoint.tensors), checkpoint.save(tmp_path_factory.mktemp("v4"))


def test_it_follows_the_mathematics_and_none_of_the_known_mistakes(small):
    config, weights, folder = small
    replies, _ = served(folder, LENGTHS[-1:])
    right = reference_gaps(Reference(config, weights), replies)
    assert_agrees(right)
    for mistake in MISTAKES if DEVICE == "cpu" else ():
        assert max(reference_gaps(Reference(config, weights, mistake), replies)) > 20 * TOLERANCE, mistake


def test_a_table_that_names_an_expert_twice_counts_it_twice(tmp_path):
    checkpoint = Checkpoint.make("deepseek_v4")
    table = random.Random(1).choices([0, 1, 5], k=3 * VOCAB_SIZE)
    checkpoint.tensors["layers.0.ffn.gate.tid2eid"] = Tensor(
        "I64", [VOCAB_SIZE, 3], struct.pack(f"<{len(table)}q", *table)
    )
    replies, _ = served(checkpoint.save(tmp_path), [60])
    assert_agrees(reference_gaps(Reference(checkpoint.config, weights_of(checkpoint.tensors)), replies))


@pytest.mark.parametrize("to", ["fp8", "nvfp4"])
def test_quantising_rounds_the_linear_layers_and_in_nvfp4_only_the_routed_experts(tmp_path, to):
    checkpoint = Checkpoint.make("deepseek_v4", o_lora_rank=128)
    weights = weights_of(checkpoint.tensors)
    for name, values in weights.items():
        if re.search(r"\.(w[qo]_[ab]|attn\.wkv|w[123]|[eh]_proj)\.weight", name):
            weights[name] = (through_fp4 if to == "nvfp4" and ".experts." in name else through_fp8)(values)
    replies, _ = served(checkpoint.save(tmp_path / "in"), [90], "--quantize", to)
    assert_agrees(reference_gaps(Reference(checkpoint.config, weights), replies))

    assert call("latent-model", "quantize", tmp_path / "in", tmp_path / "out", "--format", to).returncode == 0
    torch.testing.assert_close(weights_of(read_tensors(tmp_path / "out")), weights, rtol=0, atol=0)
    assert served(tmp_path / "out", [90])[0][0]["logprobs"] == replies[0]["logprobs"]


def draft_logits(reference, prompt, token, depth):
    """For a reply that repeats `token`: the model's logits for the reply's first tokens, and the drafter's."""
    streams = reference.streams(prompt + [token] * depth)
    drafted = reference.draft_logits([*prompt, token], streams, [token] * (depth - 1))
    return reference.logits(streams[len(prompt) - 1 : -1]), drafted


def find_contest(reference, prompt, depth):
    """A token, and a rival that it leads by far less in the last draft than in any choice before it."""
    for token in range(8, VOCAB_SIZE):
        rows = torch.cat(draft_logits(reference, prompt, token, depth))
        leads = rows[:, token, None] - rows
        margin, rival = (leads[:-1].amin(0) - leads[-1]).max(0)
        if margin > 2:
            return token, int(rival), float(leads[-1, rival])
    raise AssertionError("no token suits")


@pytest.mark.parametrize(("family", "depth"), [("deepseek_v4", 1), ("deepseek_v4_nvfp4", 2), ("deepseek_v4_fp4", 3)])
def test_the_drafters_logits_follow_the_mathematics(tmp_path, family, depth):
    """The daemon tells only how many drafts were right. So a reply gets two tokens to choose from, under a bias that
    leaves its last draft just short of the rival, or just past it, and every earlier choice far from it."""
    checkpoint = Checkpoint.make(family)
    weights, dice = weights_of(checkpoint.tensors), random.Random(2)
    nudge, outcomes, moved = TOLERANCE * (1 if DEVICE == "cpu" else 2), [], dict.fromkeys(DRAFTER_MISTAKES, 0)
    with serve(checkpoint.save(tmp_path), *EXACT_FLAGS, "--mtp", depth, "--prefill-chunk", 50) as daemon:
        for length in (2, 9, 30, 45, 127, 135):
            prompt = dice.choices(range(VOCAB_SIZE), k=length)
            token, rival, lead = find_contest(Reference(checkpoint.config, weights), prompt, depth)
            for draft, offset in ((token, -nudge), (rival, nudge)):
                (reply,) = daemon.batch([greedy(prompt, depth + 2, logit_bias={token: 50, rival: 50 + lead + offset})])
                assert reply["tokens"][:depth] == [token] * depth
                outcomes.append(reply["usage"]["accepted_tokens"] == depth - (reply["tokens"][depth] != draft))
            for mistake in DRAFTER_MISTAKES if depth == 1 else ():
                wrong = draft_logits(Reference(checkpoint.config, weights, mistake), prompt, token, depth)[1][-1]
                moved[mistake] = max(moved[mistake], abs(float(wrong[token] - wrong[rival]) - lead))
    assert outcomes.count(False) <= (0 if DEVICE == "cpu" else 2)
    assert depth > 1 or DEVICE != "cpu" or min(moved.values()) > 5 * nudge, moved


REAL = {
    "head_dim": 512,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "num_experts_per_tok": 6,
    "swiglu_limit": 10.0,
    "num_nextn_predict_layers": 0,
    "max_position_embeddings": 1048576,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536}
    | {"beta_fast": 32, "beta_slow": 1},
}
FLASH = {"hidden_size": 4096, "num_attention_heads": 64, "q_lora_rank": 1024, "o_groups": 8, "index_topk": 512}
PRO = {"hidden_size": 7168, "num_attention_heads": 128, "q_lora_rank": 1536, "o_groups": 16, "index_topk": 1024}
WIDTHS = {
    "flash": REAL | FLASH | {"moe_intermediate_size": 2048},
    "pro": REAL | PRO | {"moe_intermediate_size": 3072, "num_hidden_layers": 2, "compress_ratios": [128, 4]},
}


@pytest.mark.skipif(DEVICE != "cuda" or not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("widths", WIDTHS)
def test_real_widths_with_the_tuned_kernels(tmp_path, widths):
    """Few layers and eight experts. The long prompt goes past what the indexer keeps."""
    checkpoint = Checkpoint.make("deepseek_v4_fp4", **WIDTHS[widths])
    folder, dice = checkpoint.save(tmp_path), random.Random(5)
    lengths = [5, 140, 4 * checkpoint.config["index_topk"] + 700]
    requests = [greedy(dice.choices(range(VOCAB_SIZE), k=length), 40, prompt_logprobs=True) for length in lengths]
    model = transformers_model(checkpoint.config, weights_of(checkpoint.tensors, "cuda"))
    for flags, limit in [((), 0.15), (EXACT_FLAGS, 0.03), (("--graphs", "off", "--prefill-chunk", 1000), 0.15)]:
        with serve(folder, "--max-batch", 8, *flags) as daemon:
            found = gaps(lambda tokens: transformers_logits(model, tokens, 1024), daemon.batch(requests))
            is_tuned = "attention kernels: tuned" in daemon.log()
        parts = {"all": found, "sparse prefill": found[-600:-40], "sparse decode": found[-40:]}
        print(widths, flags, {part: round(fmean(values), 3) for part, values in parts.items()})
        assert all(fmean(values) < limit for values in parts.values())
        assert is_tuned or flags == EXACT_FLAGS or torch.cuda.get_device_capability() != (9, 0)
