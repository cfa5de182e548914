"""SmolLM2 on the GPU in the default configuration, over long prompts, against transformers in float32."""

import sys
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "system"))

import smollm  # noqa: E402
from harness import call, serve  # noqa: E402

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

# The lengths take the paged kernel, the prefill kernel, and decoding with and without splits of the context.
LENGTHS = (40, 700, 3000, 8000)
DECODED = 150

# transformers' own BF16 is this far from its float32, in the mean.
BF16_GAP = 0.030


@pytest.fixture(scope="module")
def folder():
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    return smollm.download()


@pytest.fixture(scope="module")
def daemon(folder):
    with serve(folder, "--device", "cuda") as daemon:
        yield daemon


def logprobs(model, tokens):
    ids = torch.tensor([tokens], device="cuda")
    with torch.no_grad():
        return model(ids).logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()


def mean_gap(got, want):
    return fmean(abs(a - b) for a, b in zip(got, want, strict=True))


def test_hopper_takes_the_tuned_attention(daemon):
    assert daemon.status()["tuned_attention"] == (torch.cuda.get_device_capability() == (9, 0))


def test_it_answers_in_a_chat(daemon):
    done = call("latent", "chat", "--socket", daemon.socket, "--temperature", 0, "What is the capital of France?")
    assert "Paris" in done.stdout, done.stderr


def test_prefill_and_decode_are_as_close_to_float32_as_bf16_is(folder, daemon):
    text = "\n".join(topics[name] for name in sorted(topics))  # Python's language reference
    ids = transformers.AutoTokenizer.from_pretrained(folder)(text[:100_000])["input_ids"]
    options = {"max_tokens": DECODED, "seed": 1, "temperature": 1, "ignore_eos": True, "logprobs": True}
    requests = [{"tokens": ids[length : 2 * length], "prompt_logprobs": True, **options} for length in LENGTHS]
    exact, bf16 = (
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).cuda()
        for dtype in (torch.float32, torch.bfloat16)
    )
    gaps = {}
    for concurrency in (1, len(LENGTHS)):
        for length, reply in zip(LENGTHS, daemon.batch(requests, concurrency), strict=True):
            tokens, ours = reply["prompt_tokens"] + reply["tokens"], reply["prompt_logprobs"] + reply["logprobs"]
            want, theirs = logprobs(exact, tokens), logprobs(bf16, tokens)
            for phase, part in (("prefill", slice(-DECODED)), ("decode", slice(-DECODED, None))):
                gaps[phase, length, concurrency] = mean_gap(ours[part], want[part]), mean_gap(theirs[part], want[part])
    for case, (ours, theirs) in gaps.items():
        print(f"{case}: ours {ours:.4f}, transformers' BF16 {theirs:.4f}")
    for phase in ("prefill", "decode"):
        assert fmean(ours for case, (ours, _) in gaps.items() if case[0] == phase) < BF16_GAP
    assert max(ours for ours, _ in gaps.values()) < 2 * BF16_GAP
