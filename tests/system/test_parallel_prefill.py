"""Large steps under tensor parallelism, whose rows are divided among the ranks and cut into two micro-batches."""

import random
from statistics import fmean

import pytest
from checkpoints import DSPARK, DSPARK_V41, Checkpoint
from harness import DEVICE, EXACT_FLAGS, TOLERANCE, greedy, serve
from ranks import LETTERS, ONE_THREAD, devices, layout

# A chunk is cut in two, and a third of one is only divided. See model/layers/sublayers.c.
CHUNK, WINDOW = (150, 1) if DEVICE == "cpu" else (4400, 100)
TEXT = random.Random(3).choices(LETTERS, k=2 * CHUNK)
FLAGS = (*EXACT_FLAGS, "--max-batch", 8, "--prefill-chunk", CHUNK, "--kv-tokens", 16384, "--prefix-cache", "off")
NARROW = {str(token): 100 for token in LETTERS[:3]}

MTP = {"num_nextn_predict_layers": 1}
# With several layers between those that need all rows. Its DSpark takes early layers, so that no rows are dropped.
DEEP_V41 = {
    "num_hidden_layers": 9,
    "o_groups": 4,
    "compress_ratios": [0, 2, 2, 2, 2, 1, 1, 1, 1],
    "kv_source_layer_ids": [1, 5],
    "index_source_layer_ids": [1, 3, 5, 7],
    "candidate_source_layer_id": 5,
    "engram_layer_ids": [1, 4],
}
MODELS = {
    "v2": ("deepseek_v2", {}),
    "v3 fp8": ("deepseek_v3_fp8", {**MTP, "num_attention_heads": 8, "num_key_value_heads": 8, "qk_rope_head_dim": 64}),
    "v32": ("deepseek_v32", MTP),
    "v4": ("deepseek_v4", {"o_groups": 4}),
    "v4 dspark": ("deepseek_v4", {**DSPARK, "o_groups": 4}),
    "v41 dspark": ("deepseek_v41", {**DEEP_V41, **DSPARK_V41, "dspark_target_layer_ids": [2, 3, 8]}),
    "v41": ("deepseek_v41", DEEP_V41),
    "qwen3": ("qwen3", {}),
}


def run(daemon):
    """A prompt alone, and then several in one step beside streams that decode."""
    lengths = (5, 9, CHUNK // 2 + 3, CHUNK // 5, CHUNK // 4 + 1, CHUNK // 3, CHUNK // 3 + 2)
    several = [greedy(TEXT[i : i + n], 12, prompt_logprobs=True, logit_bias=NARROW) for i, n in enumerate(lengths)]
    alone = [
        greedy(TEXT[: CHUNK + CHUNK // 3], 12, prompt_logprobs=scores, logit_bias=NARROW) for scores in (True, False)
    ]
    return daemon.batch(alone, concurrency=1) + daemon.batch(several)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("kind", "ranks"), [("tp", 2), ("ep", 4)])
def test_every_token_scores_as_on_one_rank(tmp_path, name, kind, ranks):
    family, changes = MODELS[name]
    model = Checkpoint.make(family, max_position_embeddings=8192, **changes).save(tmp_path)
    drafts = ("--mtp", 2 if changes.keys() & {*MTP, *DSPARK} else 0)
    if kind == "ep" and family == "qwen3":
        kind = "tp"
    results = []
    for flags in ((*devices(ranks), *layout(kind, ranks)), devices(1)):
        with serve(model, *FLAGS, *drafts, *flags, env=ONE_THREAD) as daemon:
            results.append(run(daemon))
    for got, want in zip(*results, strict=True):
        gaps = [
            abs(a - b) for a, b in zip(got.get("prompt_logprobs", []), want.get("prompt_logprobs", []), strict=True)
        ]
        # On a GPU, V4.1's 4-bit entries alone make two layouts differ by about TOLERANCE in the mean.
        assert all(fmean(gaps[i : i + WINDOW]) < 2 * TOLERANCE for i in range(0, len(gaps) - WINDOW + 1, WINDOW))
        if DEVICE == "cpu":
            assert (got["tokens"], got["usage"]) == (want["tokens"], want["usage"])
            assert got["logprobs"] == pytest.approx(want["logprobs"], abs=TOLERANCE)
