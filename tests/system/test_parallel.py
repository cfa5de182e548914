"""Several ranks give what one does, and are served like one."""

import contextlib
import functools
import os
import re
import signal
import time
from pathlib import Path

import pytest
import raw_client as raw
from checkpoints import EOS, VOCAB_SIZE, Checkpoint, Tensor
from harness import DEVICE, PATIENCE_SECONDS, call, greedy, launch, serve
from ranks import (
    GPUS,
    KINDS,
    ONE_THREAD,
    SMALL,
    TEXT,
    assert_like_plain,
    await_gone,
    devices,
    layout,
    listening_addresses,
    make_model,
    rank_pids,
    spread,
    stat_of,
    varied_requests,
)

FAMILIES = ("deepseek_v3", "deepseek_v2", "deepseek_v4", "deepseek_v32")
LOOPBACK = ("0100007F", "00000000000000000000000001000000")


@pytest.fixture(scope="module")
def plain_of(tmp_path_factory):
    """Gives a family's folder and a daemon with one rank that serves it."""
    with contextlib.ExitStack() as daemons:

        @functools.cache
        def start(family):
            model = make_model(tmp_path_factory.mktemp(family), family)
            return model, daemons.enter_context(serve(model, *SMALL, *devices(1), "--mtp", 0, env=ONE_THREAD))

        yield start


@pytest.fixture(scope="module")
def model(plain_of):
    return plain_of("deepseek_v3")[0]


def cached(replies):
    return [reply["usage"]["cached_tokens"] for reply in replies]


@pytest.mark.parametrize(
    ("family", "kind", "ranks"),
    [(family, KINDS[(i + j) % 3], ranks) for i, family in enumerate(FAMILIES) for j, ranks in enumerate((2, 8, 4))],
)
def test_a_layout_gives_a_plain_runs_replies_with_drafts_and_the_prefix_cache(plain_of, family, kind, ranks):
    flags = spread(kind, ranks)
    model, plain = plain_of(family)
    drafts = 0 if family == "deepseek_v2" else {2: 2, 4: "auto", 8: 1}[ranks]
    requests = varied_requests()
    with serve(model, *flags, "--mtp", drafts, env=ONE_THREAD) as daemon:
        replies = daemon.batch(requests)
        (again,) = daemon.batch(requests[1:2])  # alone, so that with --dp-attention the other ranks are idle
        others = rank_pids(daemon.process.pid)
    assert sorted(others) == list(range(1, ranks))
    assert all(not stat_of(pid) for pid in others.values())
    assert_like_plain(plain, requests + requests[1:2], [*replies, again])
    assert cached([again]) == [256]
    assert not drafts or sum(reply["usage"]["accepted_tokens"] for reply in replies) > 0


@pytest.mark.parametrize("drafts", [0, 2])
def test_ranks_sample_as_one_does_with_every_filter(plain_of, drafts):
    """Each request runs alone first, since top-k with top-p makes a whole step gather its logits."""
    model, plain = plain_of("deepseek_v3")
    filters = [{}, {"top_k": 5}, {"top_p": 0.3}, {"min_p": 0.5}, {"top_k": 5, "top_p": 0.5}, {"top_k": 9, "min_p": 0.2}]
    common = {"temperature": 2, "top_logprobs": 9, "presence_penalty": 1}
    requests = [greedy(TEXT[:9], 8, seed=i, **common, **some) for i, some in enumerate(filters)]
    with serve(model, *spread("tp", 4 if DEVICE == "cpu" else 2), "--mtp", drafts, env=ONE_THREAD) as daemon:
        replies = daemon.batch(requests, concurrency=1) + daemon.batch(requests)
    assert_like_plain(plain, 2 * requests, replies)


@pytest.mark.parametrize("kind", KINDS)
def test_the_status_and_the_log_give_the_layout(plain_of, kind):
    model, plain = plain_of("deepseek_v3")
    with serve(model, *spread(kind), "--mtp", 0, env=ONE_THREAD) as daemon:
        status, single = daemon.status(), plain.status()
        assert "layout: " + " ".join(map(str, layout(kind, 2))) in daemon.log()
        assert "tp 2, ep" in call("latent", "status", "--socket", daemon.socket).stdout
    pools = 2 if kind == "dp" else 1
    wanted = {"tp": 2, "ep": 1 if kind == "tp" else 2, "dp_attention": kind == "dp", "hosts": 1, "one_rank": False}
    wanted |= {"device": devices(2)[1], "gpus": 0 if DEVICE == "cpu" else len(set(GPUS[:2]))}
    wanted |= {"kv_tokens_total": 4096 * pools, "max_batch": 4 * pools, "kv_bytes": 2 * single["kv_bytes"]}
    assert {key: status[key] for key in wanted} == wanted
    assert single["weight_bytes"] <= status["weight_bytes"] < 2 * single["weight_bytes"]
    assert (single["tp"], single["ep"], single["dp_attention"]) == (1, 1, False)


@pytest.mark.skipif(DEVICE == "cpu", reason="it needs GPUs")
def test_naming_several_gpus_is_enough(plain_of):
    model, plain = plain_of("deepseek_v3")
    with serve(model, *SMALL, *devices(2), "--mtp", 0) as daemon:
        assert "no layout was given; chose --tp 2" in daemon.log()
        assert_like_plain(plain, varied_requests(), daemon.batch(varied_requests()))


@pytest.mark.skipif(DEVICE == "cpu", reason="it needs GPUs")
@pytest.mark.parametrize("mode", ["auto", "nccl"])
def test_the_log_gives_the_collectives_and_their_latencies(plain_of, capsys, mode):
    model, plain = plain_of("deepseek_v3")
    with serve(model, *spread("tp", len(GPUS)), "--collectives", mode, "--mtp", 1) as daemon:
        lines = re.findall("collectives: .*", daemon.log())
        symmetric = re.findall("symmetric memory: .*", daemon.log())
        assert_like_plain(plain, varied_requests(), daemon.batch(varied_requests()))
    with capsys.disabled():
        print("", *lines, *symmetric, sep="\n")
    assert re.search("registered with NCCL|since it needs NCCL 2.27|since NCCL does not offer it", symmetric[-1])
    timed = [line for line in lines if re.search(r"over peer memory up to \d+ KiB.* 14: [\d.]+/[\d.]+,", line)]
    if mode == "nccl":
        assert lines == ["collectives: NCCL for all tensors"]
    else:
        assert len(timed) == 3 or lines == [
            "collectives: NCCL for all tensors, since the GPUs cannot map each other's memory"
        ]


@pytest.mark.skipif(DEVICE == "cpu", reason="it needs GPUs")
def test_peer_memory_is_left_alone_where_nccl_is_told_to(model):
    with serve(model, *spread("tp"), "--mtp", 0, env={"NCCL_P2P_DISABLE": "1"}) as daemon:
        assert "collectives: NCCL for all tensors, since NCCL_P2P_DISABLE is set" in daemon.log()
        assert len(daemon.batch([greedy(TEXT[:9], 4)])[0]["tokens"]) == 4


@pytest.mark.parametrize("nudge", [0, 1])
def test_a_near_tie_between_two_ranks_tokens_cannot_split_them(tmp_path, nudge):
    """The end of the sequence is among rank 0's logits, and its twin, equal or one bit off, among rank 1's."""
    checkpoint, twin = Checkpoint.make("deepseek_v3"), VOCAB_SIZE - 1
    head = checkpoint.tensors["lm_head.weight"]
    width = len(head.data) // VOCAB_SIZE
    row = bytearray(head.data[EOS * width : (EOS + 1) * width])
    row[0] ^= nudge
    checkpoint.tensors["lm_head.weight"] = Tensor(head.dtype, head.shape, head.data[: twin * width] + row)
    tied = {"logit_bias": {str(EOS): 100, str(twin): 100}, "ignore_eos": False, "max_tokens": 6}
    requests = [{"tokens": TEXT[i : i + 4], "temperature": i % 2, "seed": i, **tied} for i in range(12)]
    with serve(checkpoint.save(tmp_path), *spread("tp"), env=ONE_THREAD) as daemon:
        replies = daemon.batch(requests)
    assert {token for reply in replies for token in reply["tokens"]} == {EOS, twin}
    for reply in replies:
        assert EOS not in reply["tokens"][:-1]
        assert (reply["finish_reason"] == "stop") == (reply["tokens"][-1] == EOS)


def test_a_layout_that_cannot_work_is_refused_with_the_reason(tmp_path):
    model = Checkpoint.make("deepseek_v3", num_attention_heads=3, num_key_value_heads=3).save(tmp_path)
    with launch("--model", model, *spread("tp")) as daemon:
        assert daemon.process.wait(PATIENCE_SECONDS) == 1
        own_lines = [line for line in daemon.log().splitlines() if "rank 1: " not in line]
        assert re.search("3 .*heads", own_lines[-1])


def test_one_ranks_share_runs_alone_and_says_so(model):
    with serve(model, *SMALL, *devices(1), *layout("dp", 8), "--one-rank", "--synthetic-weights") as daemon:
        assert rank_pids(daemon.process.pid) == {}
        assert len(daemon.batch([greedy(TEXT[:20], 5)])[0]["tokens"]) == 5
        assert {"one_rank": True, "tp": 8, "kv_tokens_total": 4096}.items() <= daemon.status().items()
        for words in (daemon.log(), call("latent", "status", "--socket", daemon.socket).stdout):
            assert "one rank of 8, collectives left out" in words


@pytest.mark.skipif(DEVICE == "cpu", reason="it needs a GPU")
@pytest.mark.parametrize("kind", KINDS)
def test_one_rank_can_simulate_its_collectives(model, kind):
    flags = ("--one-rank", "--synthetic-weights", "--collectives", "simulated", "--mtp", 1)
    with serve(model, *SMALL, *devices(1), *layout(kind, 8), *flags) as daemon:
        assert [len(reply["tokens"]) for reply in daemon.batch([greedy(TEXT[:n], 5) for n in (3, 300)])] == [5, 5]
        assert "one rank of 8, collectives simulated" in daemon.log()


def test_only_one_rank_on_a_gpu_may_simulate_them(model):
    result = call("latentd", "--config", os.devnull, "--model", model, "--tp", 2, "--collectives", "simulated")
    assert result.returncode == 2
    assert "--collectives simulated needs --one-rank and a GPU" in result.stderr


@pytest.fixture(scope="module")
def divided(model):
    """Two ranks with a pool of 1,024 tokens each."""
    with serve(model, *spread("dp"), "--kv-tokens", 1024, "--mtp", 1, env=ONE_THREAD) as daemon:
        yield daemon


def test_requests_go_to_the_rank_that_has_their_prefix(divided):
    prompts = [greedy([token, *TEXT[:130]], 1) for token in range(10, 15)]
    assert cached(divided.batch(prompts, concurrency=1)) == [0] * 5
    assert cached(divided.batch(prompts[::-1], concurrency=1) + divided.batch(prompts)) == [128] * 10


def test_each_pool_preempts_by_itself(plain_of, divided):
    requests = [greedy([token, *TEXT[:240]], 85, tenant="crowd") for token in range(20, 28)]
    before = divided.status()["preemptions"]
    assert_like_plain(plain_of("deepseek_v3")[1], requests, divided.batch(requests))
    assert divided.status()["preemptions"] > before
    divided.wait_for_status(running=0, queued=0, kv_tokens_held=0)


def test_pausing_and_cancelling_reach_every_pool(divided):
    with raw.Client(divided) as client:
        # Their events fill the ring, and then they stay paused for as long as nobody reads them.
        for request_id in range(12):
            client.send(raw.generate(request_id, b"Go on %d" % request_id, 1000, top_logprobs=20))
        divided.wait_for_status(running=8, queued=4)
        assert len(divided.batch([greedy(TEXT[:9], 4, tenant="other")] * 3)) == 3
        client.send(raw.request(0, raw.CANCEL))
        client.send(raw.request(1, raw.CANCEL))
        divided.wait_for(lambda status: status["running"] + status["queued"] == 10, "two have been cancelled")
    divided.wait_for_status(running=0, queued=0, kv_tokens_held=0)


def test_bad_requests_harm_no_rank(divided):
    good = greedy(TEXT[:9], 20)
    bad = [greedy([-1], 1), greedy([1], 1, stop_tokens=[10**6]), greedy([1], 1, logit_bias={"1000000": 1})]
    replies = divided.try_batch([good, *bad, greedy([1], 1, top_logprobs=10**9), greedy(TEXT * 3, 1), good])
    assert ["error" in reply for reply in replies] == [False] + 5 * [True] + [False]


def test_idle_ranks_sleep_and_keep_to_themselves(divided):
    divided.batch([greedy(TEXT[:9], 4)])
    pids = [divided.process.pid, *rank_pids(divided.process.pid).values()]

    def cpu_seconds():
        return sum(int(ticks) for pid in pids for ticks in stat_of(pid)[11:13]) / os.sysconf("SC_CLK_TCK")

    before = cpu_seconds()
    time.sleep(1)
    assert cpu_seconds() - before < 0.2
    addresses = listening_addresses(pids)
    assert [address for address in addresses if DEVICE == "cpu" or not address.startswith(LOOPBACK)] == []
    if DEVICE == "cpu":
        assert not any("/dev/shm" in Path(f"/proc/{pid}/maps").read_text() for pid in pids)


def test_a_signal_to_every_process_lets_requests_finish(model):
    """That is what Ctrl-C and systemd send."""
    with launch("--model", model, *spread("tp"), "--mtp", 0, "--drain-timeout", 100, env=ONE_THREAD) as daemon:
        daemon.wait_for_status(ready=True)
        others = list(rank_pids(daemon.process.pid).values())
        with raw.Client(daemon) as client:
            client.send(raw.generate(1, b"Go on", 100))
            client.receive()
            for pid in (daemon.process.pid, *others):
                os.kill(pid, signal.SIGTERM)
            while (kind := client.receive()[1]) not in (raw.FINISH, raw.ERROR):
                pass
        assert (kind, daemon.process.wait(PATIENCE_SECONDS)) == (raw.FINISH, 0)
        await_gone(others)
