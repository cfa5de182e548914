"""Daemons with several ranks. On GPUs, LATENT_TEST_GPUS lists those to use; by default two ranks share GPU 0."""

import contextlib
import os
import random
import string
from pathlib import Path
from statistics import fmean

import pytest
from checkpoints import BYTE_BASE, EOS, Checkpoint
from harness import DEVICE, EXACT_FLAGS, TOLERANCE, greedy, wait_until

GPUS = os.environ.get("LATENT_TEST_GPUS", "0,0").split(",")
KINDS = ("tp", "ep", "dp")
LETTERS = [BYTE_BASE + byte for byte in string.ascii_letters.encode()]
TEXT = random.Random(7).choices(LETTERS, k=400)
# Each graph's warm-up runs collectives, and those take milliseconds between two ranks on one GPU.
SMALL = (*EXACT_FLAGS, "--max-batch", 4, "--prefill-chunk", 160, "--kv-tokens", 4096)
ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def make_model(folder, family="deepseek_v3", seed=0):
    """One that eight ranks can divide."""
    heads = {"o_groups": 8} if "v4" in family else {"num_key_value_heads": 8}
    drafter = {} if "v2" in family else {"num_nextn_predict_layers": 1}
    return Checkpoint.make(family, seed, num_attention_heads=8, **heads, **drafter).save(folder)


def devices(count, first=0):
    if DEVICE == "cpu":
        return ("--device", "cpu")
    if first + count > len(GPUS):
        pytest.skip(f"it needs {first + count} GPUs")
    return ("--device", "cuda:" + ",".join(GPUS[first : first + count]))


def layout(kind, ranks):
    return ("--tp", ranks, *(("--ep", ranks) if kind != "tp" else ()), *(("--dp-attention",) if kind == "dp" else ()))


def spread(kind, ranks=2):
    """The flags of a small daemon on one host."""
    return (*SMALL, *devices(ranks), *layout(kind, ranks))


def varied_requests():
    """Few tokens to choose from, so that a random drafter is often right. The end of the sequence is one of them."""
    narrow = {str(token): 100 for token in LETTERS[:3]}
    return [
        greedy(TEXT[:1], 12, logit_bias=narrow),
        greedy(TEXT[:300], 10, logit_bias=narrow, top_logprobs=3),
        greedy(TEXT[5:70], 14, logit_bias=narrow, frequency_penalty=1.5),
        greedy(TEXT[9:140], 0, prompt_logprobs=True),
        greedy(TEXT[20:27], 12, temperature=3, top_p=0.9, seed=1, repetition_penalty=1.2),
        greedy(TEXT[30:93], 9, temperature=2, seed=2, prompt_logprobs=True),
        greedy(TEXT[:3], 12, temperature=9, seed=3, logit_bias={**narrow, str(EOS): 98}, ignore_eos=False),
    ]


def assert_like_plain(plain, requests, replies):
    """A GPU rounds differently in each layout, which can flip a near tie, so there the plain run scores the replies."""
    if DEVICE == "cpu":
        for got, want in zip(replies, plain.batch(requests), strict=True):
            assert (got["tokens"], got["finish_reason"]) == (want["tokens"], want["finish_reason"])
            for key in ("logprobs", "prompt_logprobs"):
                assert got.get(key, []) == pytest.approx(want.get(key, []), abs=TOLERANCE)
        return
    scored = plain.batch([greedy(r["prompt_tokens"] + r["tokens"], 0, prompt_logprobs=True) for r in replies])
    gaps = []
    for got, want in zip(replies, scored, strict=True):
        found = got.get("prompt_logprobs", []) + got.get("logprobs", [])
        gaps += [abs(a - b) for a, b in zip(found, want["prompt_logprobs"][-len(found) :], strict=True)]
    assert fmean(gaps) < TOLERANCE


def stat_of(pid):
    """The fields of /proc/PID/stat from the state on; empty if there is no such process."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []


def rank_pids(parent):
    """Of the ranks that a daemon has started, by rank."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if stat_of(entry.name)[1:2] == [str(parent)]:
                name, rank, *_ = (entry / "cmdline").read_text().split("\0") + [""]
                if name == "latentd-rank":
                    found[int(rank)] = int(entry.name)
    return found


def await_gone(pids):
    wait_until(lambda: all(stat_of(pid)[:1] in ([], ["Z"]) for pid in pids), "the ranks have gone")


def listening_addresses(pids):
    """Those of the processes' TCP sockets, in the kernel's hexadecimal."""
    held = set()
    for link in (link for pid in pids for link in Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(OSError):
            held.add(os.readlink(link))
    tables = [path for path in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")) if path.exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in held]
