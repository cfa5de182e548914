"""DeepSeek-V4's prefix cache. The daemon has one slot, so whatever a request needs of it must come from a snapshot."""

import itertools
import random
import signal

import pytest
from checkpoints import DSPARK, write
from harness import DEVICE, EXACT_FLAGS, TOLERANCE, greedy, serve
from test_drafting import LETTERS, among
from test_restart import ask, assert_same, start

PAGE = 128
STRANGERS = (f"stranger {i}" for i in itertools.count())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write(tmp_path_factory.mktemp("v4"), "deepseek_v4", max_position_embeddings=4096)


@pytest.fixture(scope="module", params=[0, 3, 5], ids=["plain", "mtp", "dspark"])
def daemon(request, model, tmp_path_factory):
    if request.param == 5:
        model = write(tmp_path_factory.mktemp("dspark"), "deepseek_v4", max_position_embeddings=4096, **DSPARK)
    # Snapshots at intervals fall at the ends of steps, and a GPU's default step would take any of these prompts whole.
    with serve(model, *EXACT_FLAGS, "--mtp", request.param, "--max-batch", 1, "--prefill-chunk", 256) as running:
        yield running


def text(seed, length):
    return random.Random(seed).choices(LETTERS, k=length)


def cached_tokens(daemon, prompt):
    """Also holds the reply to that of a tenant with nothing cached, whose drafts must fare the same."""
    request = among(LETTERS[:3], prompt, 24)
    _, resumed, fresh = daemon.batch([greedy([7] * 40, 1), request, {**request, "tenant": next(STRANGERS)}], 1)
    assert fresh["usage"]["cached_tokens"] == 0
    assert resumed["logprobs"][0] == pytest.approx(fresh["logprobs"][0], abs=TOLERANCE if DEVICE == "cpu" else 1)
    if DEVICE == "cpu":
        assert resumed["tokens"] == fresh["tokens"]
        assert resumed["logprobs"] == pytest.approx(fresh["logprobs"], abs=TOLERANCE)
        assert {**resumed["usage"], "cached_tokens": 0} == fresh["usage"]
    return resumed["usage"]["cached_tokens"]


@pytest.mark.parametrize("length", [129, 136, 140, 256, 300])
def test_a_repeated_prompt_recomputes_at_most_a_page(daemon, length):
    daemon.batch([greedy(text(length, length), 1)])
    assert cached_tokens(daemon, text(length, length)) == (length - 1) // PAGE * PAGE


@pytest.mark.parametrize("length", [256, 257, 300])
def test_a_conversation_goes_on_from_the_replys_last_page(daemon, length):
    prompt = text(f"turn {length}", 100)
    (turn,) = daemon.batch([among(LETTERS[:3], prompt, length - 100, temperature=4, seed=1)])
    assert cached_tokens(daemon, prompt + turn["tokens"] + LETTERS[:2]) == (length - 1) // PAGE * PAGE


def test_a_prompt_that_diverges_resumes_from_the_last_snapshot_and_leaves_a_nearer_one(daemon):
    document = text("document", 1500)
    daemon.batch([greedy(document, 1)])
    assert cached_tokens(daemon, document[:1300] + text(1, 150)) == 1024
    assert cached_tokens(daemon, document[:1280] + text(2, 3)) == 1280


def test_without_a_prefix_cache_there_are_no_snapshots(model):
    sizes = {}
    for cache in ("on", "off"):
        with serve(model, "--prefix-cache", cache) as daemon:
            sizes[cache] = daemon.status()["kv_bytes"]
            _, again = daemon.batch([greedy(text(0, 200), 2)] * 2, 1)
        assert again["usage"]["cached_tokens"] == (PAGE if cache == "on" else 0)
    assert sizes["off"] < sizes["on"]


def test_a_restart_keeps_the_snapshots(manager, model):
    assert not start(manager, model)
    first = ask(manager)
    assert manager.end(signal.SIGTERM) == 0
    assert start(manager, model)
    ask(manager, greedy([5] * 200, 2))
    again = ask(manager)
    assert again["usage"]["cached_tokens"] == PAGE
    assert_same(again, first)
