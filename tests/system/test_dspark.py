"""DSpark changes nothing but the speed. tests/reference/test_dspark_mathematics.py checks the drafts themselves."""

import pytest
import ranks
from checkpoints import DSPARK, DSPARK_V41, Checkpoint
from harness import DEVICE, EXACT_FLAGS, PATIENCE_SECONDS, call, launch, serve
from test_drafting import LETTERS, among, assert_same, total, varied_requests

CONTEXT = 384


@pytest.fixture(scope="module", params=["v4", "v41"])
def model(request, tmp_path_factory):
    changes = {"v4": DSPARK, "v41": DSPARK_V41}[request.param]
    checkpoint = Checkpoint.make(f"deepseek_{request.param}", **changes, num_attention_heads=4, o_groups=4)
    return checkpoint.save(tmp_path_factory.mktemp("dspark"))


@pytest.fixture(scope="module")
def plain(model):
    with serve(model, *EXACT_FLAGS, "--mtp", 0, env=ranks.ONE_THREAD) as daemon:
        assert "DSpark drafter stays unloaded" in daemon.log()
        yield daemon


@pytest.fixture(scope="module")
def wanted(plain):
    return plain.batch(varied_requests())


def start(model, drafts, *flags):
    return serve(model, *EXACT_FLAGS, "--mtp", drafts, "--max-context", CONTEXT, *flags, env=ranks.ONE_THREAD)


@pytest.mark.parametrize("drafts", [1, 5, "auto"])
def test_replies_equal_plain_ones_and_status_adds_them_up(model, wanted, drafts):
    """A chunk of 3 leaves steps smaller than the drafter's blocks."""
    with start(model, drafts, *(("--prefill-chunk", 3, "--max-batch", 4) if drafts == 1 else ())) as daemon:
        replies, status = daemon.batch(varied_requests()), daemon.status()
    assert_same(replies, wanted)
    drafted, accepted = total(replies, "drafted_tokens"), total(replies, "accepted_tokens")
    assert 0 < accepted < drafted
    assert (status["mtp"], status["drafted_tokens"], status["accepted_tokens"]) == (str(drafts), drafted, accepted)


def test_preemption_keeps_the_replies(model, plain):
    requests = [among(LETTERS[:3], ranks.TEXT[i : i + 110], 170, temperature=4, seed=i) for i in range(3)]
    with start(model, "auto", "--kv-tokens", 512, "--prefill-chunk", 23) as daemon:
        assert_same(daemon.batch(requests), plain.batch(requests))
        assert daemon.status()["preemptions"] > 0


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU rounds differently for each chunk")
def test_chunks_and_cached_prefixes_leave_the_drafts_as_they_are(model):
    """With one slot, the drafter's windows must come from a snapshot: of a prompt's end, and then of a reply's."""
    first = among(LETTERS[:3], ranks.TEXT[:260] * 2, 130, temperature=1.5, seed=1)
    flags = (*EXACT_FLAGS, "--mtp", 5, "--max-batch", 1)
    with serve(model, *flags, "--prefill-chunk", 512, env=ranks.ONE_THREAD) as daemon:
        (turn,) = daemon.batch([first])
        requests = [
            first | {"tokens": tokens, "max_tokens": 40}
            for tokens in (first["tokens"][:513], (first["tokens"] + turn["tokens"])[:641])
        ]
        resumed = daemon.batch(requests, 1)
    with serve(model, *flags, "--prefill-chunk", 29, "--prefix-cache", "off", env=ranks.ONE_THREAD) as daemon:
        fresh = daemon.batch(requests, 1)
    assert_same(resumed, fresh)
    assert [reply["usage"].pop("cached_tokens") for reply in resumed + fresh] == [512, 640, 0, 0]
    assert [reply["usage"] for reply in resumed] == [reply["usage"] for reply in fresh]


def test_accepted_drafts_never_pass_the_length_or_the_context(model):
    requests = [among(LETTERS[:1], LETTERS[:5], limit) for limit in range(1, 15)]
    requests += [among(LETTERS[:1], LETTERS[:1] * (CONTEXT - room), 100) for room in range(1, 15)]
    with start(model, "auto") as daemon:
        replies = daemon.batch(requests, 7)
    assert [len(reply["tokens"]) for reply in replies] == 2 * list(range(1, 15))
    assert total(replies, "accepted_tokens") == total(replies, "drafted_tokens") > 0


@pytest.mark.parametrize(("kind", "count", "drafts"), [("tp", 2, "auto"), ("ep", 4, 5), ("dp", 2, "auto")])
def test_every_layout_gives_the_plain_replies(model, plain, kind, count, drafts):
    requests = ranks.varied_requests()
    with serve(model, *ranks.spread(kind, count), "--mtp", drafts, env=ranks.ONE_THREAD) as daemon:
        replies = daemon.batch(requests)
        (again,) = daemon.batch(requests[1:2])  # alone, so that with --dp-attention the other ranks are idle
    ranks.assert_like_plain(plain, requests + requests[1:2], [*replies, again])
    assert again["usage"]["cached_tokens"] == 256
    assert total(replies, "accepted_tokens") > 0


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU rounds differently in each layout")
@pytest.mark.parametrize("kind", ranks.KINDS)
def test_every_layout_drafts_what_one_rank_does(model, kind):
    usages = []
    for flags in (ranks.SMALL, ranks.spread(kind)):
        with serve(model, *flags, "--mtp", 4, "--prefix-cache", "off", env=ranks.ONE_THREAD) as daemon:
            usages.append([reply["usage"] for reply in daemon.batch(varied_requests()[:4])])
    assert usages[0] == usages[1]


def test_inspect_names_it_and_check_finite_finds_nothing(model):
    assert "DSpark" in call("latent-model", "inspect", model).stdout
    with start(model, 5, "--check-finite") as daemon:
        daemon.batch(varied_requests()[:2])
        assert "not finite" not in daemon.log()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dspark_block_size": 6}, "dspark_block_size"),
        ({"dspark_target_layer_ids": [0, 1, 3]}, "dspark_target_layer_ids"),
        ({"dspark_target_layer_ids": []}, "dspark_target_layer_ids"),
        ({"dspark_noise_token_id": 10**6}, "dspark_noise_token_id"),
        ({"dspark_markov_rank": 64}, "markov_w1"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(tmp_path, changes, message):
    checkpoint = Checkpoint.make("deepseek_v4", **DSPARK)
    checkpoint.config |= changes
    with launch("--model", checkpoint.save(tmp_path), "--device", DEVICE) as refused:
        assert refused.process.wait(PATIENCE_SECONDS) != 0
        assert message in refused.log()
