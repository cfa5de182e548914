"""Faults of FP8 KV caches that users of other engines reported: both showed only in some shapes of conversation."""

from statistics import fmean

import pytest
from harness import ROOT, gaps_from_prefill, greedy, serve

TRAINED = ROOT.parent / "shared" / "checkpoints" / "tiny-v3-fp8"
FP8_FLAGS = ("--kv-dtype", "fp8", "--activations", "bf16")
BF16_FLAGS = ("--kv-dtype", "bf16", "--activations", "bf16")

# The mean gap in log-probability that FP8 may cause. A wrong or missing scale gives more than 1.
BOUND = 0.15


@pytest.fixture(params=["random", "trained"])
def model(request, checkpoint):
    if request.param == "trained" and not TRAINED.is_dir():
        pytest.skip("the trained checkpoint is not here")
    return TRAINED if request.param == "trained" else checkpoint


def test_a_short_chat_stays_close_to_bf16(model):
    question = {"role": "user", "content": "Name a colour"}
    system = {"role": "system", "content": "You answer every question briefly, plainly and truthfully. " * 3}
    turn = [question, {"role": "assistant", "content": "Green is a colour."}]
    chats = [[question], [system, question], [system, *turn, question], [system, *turn, *turn, question]]
    options = {"max_tokens": 24, "temperature": 1, "seed": 1, "ignore_eos": True, "logprobs": True}
    with serve(model, *FP8_FLAGS) as daemon:
        replies = daemon.batch([{"messages": chat, **options} for chat in chats], concurrency=1)
    assert replies[-1]["usage"]["cached_tokens"] > 0
    with serve(model, *BF16_FLAGS) as daemon:
        for reply in replies:
            assert 0 < fmean(gaps_from_prefill(daemon, reply)) < BOUND


def test_decoding_writes_the_cache_that_prefill_does(checkpoint):
    with serve(checkpoint, *FP8_FLAGS) as daemon:
        (reply,) = daemon.batch([greedy([0], 512, temperature=1, seed=2)])
        gaps = gaps_from_prefill(daemon, reply)
    assert max(fmean(gaps[start : start + 128]) for start in range(0, 512, 128)) < BOUND / 2
