"""DSpark's drafts and confidences against the mathematics. tests/drivers/drafts.c shows them."""

import itertools
import json
import random
import subprocess
from statistics import fmean

import pytest
from test_v4_mathematics import FLASH, REAL, torch, weights_of

# isort: split
from checkpoints import DSPARK, DSPARK_V41, VOCAB_SIZE, Checkpoint
from dspark_reference import DSpark, DSparkV41
from harness import BUILD, DEVICE, EXACT_FLAGS, PATIENCE_SECONDS, ROOT

TRAINED = ROOT.parent / "shared" / "checkpoints" / "rand-v4-dspark"
# On the two figures of `errors`. In BF16 a router's near tie now and then falls the other way.
LIMIT, LEAD_LIMIT = (2e-5, 4e-5) if DEVICE == "cpu" else (0.01, 0.06)


def run(folder, prompts, drafts, steps, kv_dtype=EXACT_FLAGS[1]):
    """For each prompt, its blocks: the tokens so far, the drafts, their survivals and how many were verified."""
    output = subprocess.run(
        [BUILD / "tests/drivers/drafts", folder, DEVICE, kv_dtype, str(drafts), str(steps)],
        input=json.dumps(prompts),
        stdout=subprocess.PIPE,
        text=True,
        timeout=PATIENCE_SECONDS,
        check=True,
    )
    lines, found = [json.loads(line) for line in output.stdout.splitlines()], []
    for index, prompt in enumerate(prompts):
        tokens, blocks = prompt["tokens"], []
        for made, verifying in itertools.pairwise(line for line in lines if line["sequence"] == index):
            tokens = tokens + made["tokens"]
            blocks.append(verifying | {"drafts": made["drafts"], "tokens": tokens, "gained": len(verifying["tokens"])})
        found.append(blocks)
    return found


def random_prompts(lengths):
    """At a high temperature the noise decides, so drafts are often accepted."""
    dice = random.Random(4)
    return [
        {"tokens": dice.choices(range(VOCAB_SIZE), k=length), "temperature": 6 * (i % 2)}
        for i, length in enumerate(lengths)
    ]


def errors(reference, prompts, found):
    """The mean error of the survival probabilities, and the mean lead of the best logit over a greedy draft's."""
    survival, lead = [], []
    for prompt, blocks in zip(prompts, found, strict=True):
        z = reference.context(blocks[-1]["tokens"])
        for block in blocks:
            tokens, drafts = block["tokens"], block["drafts"]
            logits, confidence = reference.draft(z[: len(tokens) - 1], [tokens[-1], *drafts[:-1]])
            survival += (confidence.cumprod(0) - torch.tensor(block["survival"])).abs().tolist()
            if prompt["temperature"] == 0:
                lead += (logits.amax(1) - logits[range(len(drafts)), drafts]).tolist()
    return fmean(survival), fmean(lead)


# V4.1's own layers are cut down to what the reference has. They all skip the rows that no window needs.
WINDOWS_ONLY = {"num_hidden_layers": 4, "compress_ratios": [0] * 4, "candidate_source_layer_id": None} | {
    f"{role}_layer_ids": [] for role in ("kv_source", "index_source", "engram")
}
V41 = DSPARK_V41 | WINDOWS_ONLY | {"dspark_target_layer_ids": [1, 2, 3]}
V41_FLASH = {"hidden_size": 5120, "q_lora_rank": 1280, "index_n_heads": 32, "index_topk": 16}
MODELS = {
    "deepseek_v4": (DSpark, DSPARK),
    "deepseek_v4_fp4": (DSpark, DSPARK),
    "deepseek_v41": (DSparkV41, V41),
    "deepseek_v41_fp4": (DSparkV41, V41),
}


@pytest.mark.parametrize("family", MODELS)
def test_drafts_and_confidences_follow_the_mathematics_after_rejections_at_every_depth(tmp_path, family):
    reference, changes = MODELS[family]
    checkpoint = Checkpoint.make(family, **changes)
    weights, prompts = weights_of(checkpoint.tensors), random_prompts([1, 2, 30, 120, 230, 400])
    found = run(checkpoint.save(tmp_path), prompts, 4, 9)
    assert len({block["gained"] for blocks in found for block in blocks}) >= (5 if DEVICE == "cpu" else 4)
    survival, lead = errors(reference(checkpoint.config, weights), prompts, found)
    assert survival < LIMIT and lead < LEAD_LIMIT
    for mistake in reference.mistakes if DEVICE == "cpu" and "fp4" not in family else ():
        assert max(errors(reference(checkpoint.config, weights, mistake), prompts[2:3], found[2:3])) > 10 * LIMIT, (
            mistake
        )


def test_a_step_verifies_the_likeliest_drafts_of_all_its_sequences(tmp_path):
    found = run(Checkpoint.make("deepseek_v4", **DSPARK).save(tmp_path), random_prompts([5, 9, 40, 3, 77]), 2, 12)
    for step in zip(*found, strict=True):
        verified = [chance for block in step for chance in block["survival"][: block["verified"]]]
        left = [chance for block in step for chance in block["survival"][block["verified"] :]]
        assert len(verified) == 2 * len(step)
        assert min(verified) > max(left) - 1e-4
        assert all(block["gained"] <= 1 + block["verified"] for block in step)
    assert len({block["verified"] for blocks in found for block in blocks}) >= 4


@pytest.mark.skipif(not TRAINED.is_dir(), reason="the trained checkpoint is not here")
def test_a_trained_drafter_has_the_drafts_and_confidences_of_deepseeks_code():
    cases = json.loads((TRAINED / "expected.json").read_text())["greedy"]
    found = run(TRAINED, [{"tokens": case["prompt_ids"], "temperature": 0} for case in cases], 3, 9)
    gaps = []
    for case, blocks in zip(cases, found, strict=True):
        for block in blocks:
            at = len(block["tokens"]) - len(case["prompt_ids"]) - 1
            is_same = block["drafts"] == case["dspark"]["drafts"][at]
            assert is_same or DEVICE != "cpu"
            want = torch.tensor(case["dspark"]["confidence"][at]).cumprod(0)
            gaps += (want - torch.tensor(block["survival"])).abs().tolist() if is_same else []
    assert len(gaps) > 150 and fmean(gaps) < LIMIT


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.parametrize(
    ("family", "widths"), [("deepseek_v4_fp4", {}), ("deepseek_v41_fp4", V41_FLASH)], ids=["v4", "v41"]
)
def test_real_widths_with_the_tuned_kernels(tmp_path, family, widths):
    """With 16 heads, as on one rank of four."""
    reference, changes = MODELS[family]
    rank = {"num_attention_heads": 16, "o_groups": 2, "moe_intermediate_size": 256, "dspark_markov_rank": 256}
    checkpoint = Checkpoint.make(family, **REAL | FLASH | widths | changes | rank)
    prompts = random_prompts([125, 3, 250])
    found = run(checkpoint.save(tmp_path), prompts, 3, 2, "fp8")
    survival, lead = errors(reference(checkpoint.config, weights_of(checkpoint.tensors)), prompts, found)
    print(survival, lead)
    assert survival < 0.02 and lead < 0.1
