"""What all of `latent`'s subcommands share, and `status` and `bench`."""

import json
import os
import re
import statistics

import pytest
from harness import call, serve

COMMANDS = ["chat", "run", "pull", "list", "batch", "status", "http", "bench", "eval", "report"]


@pytest.mark.parametrize("words", [[], *([name] for name in COMMANDS)])
def test_help_and_version(words):
    shown, version = (call("latent", *words, flag) for flag in ("--help", "--version"))
    assert (shown.returncode, version.returncode) == (0, 0)
    assert shown.stdout.startswith(" ".join(["Usage: latent", *words]))
    assert re.fullmatch(r"latent \d+\.\d+\.\d+\n", version.stdout)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "Usage"),
        ("dance", "'dance' is not a command"),
        ("http --listen 8000", "--listen takes ADDR:PORT"),
        ("http --api-keys /dev/null", "holds no key"),
        ("eval", "eval needs TASK FILE"),
        ("eval mmlu file", "'mmlu' is not a task"),
        ("eval gsm8k aime file", "gsm8k needs a file"),
        ("eval gsm8k file --threshold 91", "from 0 to 1"),
        ("report gsm8k a aime b --threshold 0.9", "one number for each task"),
        ("eval aime file --shots 2", "are for gsm8k"),
        ("bench --concurrency 8..4", "or 4..64"),
        ("bench --workload 2k", "8k1k, 1k1k or 1k8k"),
        ("bench --workload 8k1k --input-tokens 5", "goes with neither"),
        ("bench --method rounds --plot file", "need --method inferencex"),
        ("status --jsno", "--jsno is not an option"),
        ("status -xy", "-x is not an option"),
        ("status now", "'now' is one argument too many"),
        ("batch --concurrency", "--concurrency needs a value"),
        ("batch --concurrency 0", "from 1 to 4096, not '0'"),
        ("batch --concurrency 4x", "not '4x'"),
        ("chat --top-p nan", "from 0 to 1, not 'nan'"),
        ("bench --concurrency 1,,2", "such as 1,16,64"),
        ("run", "run needs MODEL"),
    ],
)
def test_a_wrong_call_exits_with_2(words, cause, tmp_path):
    done = call("latent", *words.split(), env={**os.environ, "LATENT_SOCKET": tmp_path / "none"})
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr


@pytest.mark.parametrize("name", ["chat", "batch", "status", "bench"])
def test_the_flag_wins_over_the_variable_and_a_missing_daemon_is_explained(daemon, name):
    missing = daemon.socket.with_name("none")
    done = call("latent", name, "--socket", missing, stdin="{}", env={**os.environ, "LATENT_SOCKET": daemon.socket})
    assert (done.returncode, done.stdout) == (1, "")
    assert f"nothing listens on {missing}" in done.stderr


def test_status(daemon):
    status = daemon.wait_for_status(ready=True, running=0, queued=0, kv_tokens_held=0, clients=1)
    assert status["kv_tokens_total"] >= status["max_context"] > 0
    shown = call("latent", "status", env={**os.environ, "LATENT_SOCKET": daemon.socket}).stdout
    for key in ("model", "device", "kv_dtype", "max_context", "kv_tokens_total"):
        assert str(status[key]) in shown


def bench(daemon, *flags):
    return call("latent", "bench", "--socket", daemon.socket, "--input-tokens", 130, "--output-tokens", 24, *flags)


def test_bench_reports_medians_and_never_hits_the_prefix_cache(daemon):
    for _ in range(2):
        report = json.loads(bench(daemon, "--concurrency", "1,3", "--warmup", 0, "--json").stdout)
        assert [result["cached_tokens"] for result in report["results"]] == [0, 0]
    assert (report["daemon"]["synthetic_weights"], report["daemon"]["prefix_cache"]) == (False, True)
    assert [(result["concurrency"], len(result["rounds"])) for result in report["results"]] == [(1, 3), (3, 3)]
    alone = report["results"][0]
    assert alone["ttft_ms"] == statistics.median(each["ttft_ms"] for each in alone["rounds"])
    assert alone["prefill_tokens_per_s"] == pytest.approx(130_000 / alone["ttft_ms"], rel=1e-3)
    assert alone["decode_tokens_per_s"] == pytest.approx(1000 / alone["tpot_ms"], rel=1e-3)


def test_bench_owns_up_to_synthetic_weights_and_to_streams_that_queued(checkpoint):
    with serve(checkpoint, "--synthetic-weights", "--max-batch", 1) as daemon:
        done = bench(daemon, "--concurrency", "1,3", "--repeats", 1)
        too_long = bench(daemon, "--input-tokens", 1_000_000)
    assert done.returncode == 0
    assert re.search("weights +synthetic", done.stdout)
    alone, queued = (line.split() for line in done.stdout.splitlines()[-2:])
    assert float(alone[4]) > 0
    assert (queued[0], queued[4]) == ("3", "-")
    assert "3 streams never all decoded at once" in done.stderr
    assert too_long.returncode == 1
    assert "do not fit the context" in too_long.stderr


def test_help_takes_a_command():
    assert call("latent", "help", "chat").stdout.startswith("Usage: latent chat ")
    assert call("latent", "help", "dance").returncode == 2
