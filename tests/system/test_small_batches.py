"""On Hopper a few streams take the fused GEMVs and the small-batch attention. Prefill never does."""

import random
from statistics import median

import checkpoints
import pytest
from harness import DEVICE, gaps_from_prefill, greedy, logprobs_from_prefill, serve

pytestmark = pytest.mark.skipif(DEVICE == "cpu", reason="the kernels need a GPU")

PUBLISHED_HEADS = {
    "quantization_config": checkpoints.FP8,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "num_hidden_layers": 3,
    "max_position_embeddings": 32768,
}
LITE = {"hidden_size": 2048, "intermediate_size": 10944, "moe_intermediate_size": 1408, "num_experts_per_tok": 6}
SMALL = {"hidden_size": 384, "intermediate_size": 256, "moe_intermediate_size": 128, "n_routed_experts": 64}
SHAPES = {
    "V2-Lite's widths": ("deepseek_v2", LITE),
    "a query latent and groups": ("deepseek_v3", {**SMALL, "q_lora_rank": 256}),
    "no shared expert": ("deepseek_v2", {**SMALL, "hidden_size": 128, "n_shared_experts": 0, "rope_interleave": False}),
}

# One page, the step to a second, a few dozen, and more than there are multiprocessors.
PROMPT_LENGTHS = (1, 40, 2200, 18000)
FLAGS = ("--activations", "bf16", "--kv-tokens", 32768)


@pytest.mark.parametrize("streams", [1, 4])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_few_streams_are_as_accurate_as_prefill(tmp_path, shape, streams):
    family, sizes = SHAPES[shape]
    model = checkpoints.write(tmp_path / "model", family, **PUBLISHED_HEADS, **sizes)
    draw = random.Random(1)
    prompts = [draw.choices(range(checkpoints.VOCAB_SIZE), k=length) for length in PROMPT_LENGTHS]
    with serve(model, *FLAGS) as daemon:
        requests = [greedy(prompt, 128, temperature=1, seed=1) for prompt in prompts]
        replies = daemon.batch(requests, concurrency=streams)
        prefilled = [{**reply, "logprobs": logprobs_from_prefill(daemon, reply)} for reply in replies]
    # The FP8 cache is the largest error of both, and rounds differently in each. The median passes over the tokens at
    # which a near tie between experts fell the other way.
    with serve(model, *FLAGS, "--kv-dtype", "bf16") as daemon:
        for decoded, together in zip(replies, prefilled, strict=True):
            assert median(gaps_from_prefill(daemon, decoded)) < 1.6 * median(gaps_from_prefill(daemon, together))
