"""The prefix cache in host memory and on disk."""

import json
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import time

import checkpoints
import pytest
from harness import DEVICE, EXACT_FLAGS, TOLERANCE, Daemon, call, command, greedy, json_lines, serve
from ranks import LETTERS, ONE_THREAD, devices, layout

POOL = 512
HIT = 256  # whole pages of every architecture
SMALL = ("--kv-tokens", POOL, "--max-batch", 2, "--prefill-chunk", 160)
HOST = ("--kv-host-memory", 64)
NO_HOST = ("--kv-host-memory", 0)


def prompt(seed, length=HIT + 9, **more):
    return greedy(random.Random(seed).choices(LETTERS, k=length), 6, **more)


def ask(daemon, request):
    return daemon.batch([request])[0]


def settle(daemon):
    def is_saved(status):
        return not status["kv_host"]["pending_writes"] and not status["kv_disk"]["pending_writes"]

    return daemon.wait_for(is_saved, "all is saved")


def evict(daemon, pools=1):
    """Other prompts take every page of the pool, or of each rank's."""
    settle(daemon)
    daemon.batch([prompt(os.urandom(8), POOL - 10, tenant="other") for _ in range(pools)])


def outcome(reply):
    return reply["usage"]["cached_tokens"], reply["tokens"], reply["logprobs"]


def hits(daemon):
    status = daemon.status()
    return status["kv_host"]["hit_tokens"], status["kv_disk"]["hit_tokens"]


def assert_right(reply, first):
    """A hit and a miss cut the prompt differently, which on a GPU can flip a near tie."""
    assert reply["logprobs"][0] == pytest.approx(first["logprobs"][0], abs=TOLERANCE)
    assert DEVICE != "cpu" or reply["tokens"] == first["tokens"]


def make(folder, family):
    """With a drafter if the family has one, and with heads that two ranks can divide."""
    drafts = family.startswith("deepseek") and "v2" not in family and "v41" not in family
    changes = {"num_nextn_predict_layers": 1} if drafts else {}
    if family == "dspark":
        return checkpoints.write(folder, "deepseek_v4", **checkpoints.DSPARK), ("--mtp", 2)
    return checkpoints.write(folder, family, **changes), ("--mtp", int(drafts))


# A format of weights changes nothing about the cache.
ONE_RANK = [(family, None) for family in (*checkpoints.ALL_FAMILIES, "dspark") if "fp" not in family]
TWO_RANKS = [
    ("deepseek_v3", "tp"),
    ("llama", "tp"),
    ("deepseek_v32", "dp"),
    ("deepseek_v4", "ep"),
    ("deepseek_v4", "dp"),
]


@pytest.mark.parametrize(("family", "kind"), ONE_RANK + TWO_RANKS)
def test_a_reply_from_each_tier_equals_one_from_the_pool(tmp_path, family, kind):
    model, drafts = make(tmp_path / "model", family)
    ranks = (*devices(2), *layout(kind, 2)) if kind else ()
    flags = (*SMALL, *HOST, "--kv-disk", tmp_path / "kv", "--kv-disk-size", 64, *drafts, *ranks)
    pools = 2 if kind == "dp" else 1
    requests = [prompt(seed) for seed in range(pools)]  # one for each rank's pool

    def outcomes(daemon):
        return [outcome(ask(daemon, request)) for request in requests]

    with serve(model, *flags, env=ONE_THREAD) as daemon:
        assert [cached for cached, _, _ in outcomes(daemon)] == pools * [0]
        from_pool = outcomes(daemon)
        assert [cached for cached, _, _ in from_pool] == pools * [HIT] and hits(daemon) == (0, 0)
        evict(daemon, pools)
        assert outcomes(daemon) == from_pool and hits(daemon) == (pools * HIT, 0)
    with serve(model, *flags, "--kv-tokens", 2 * POOL, env=ONE_THREAD) as daemon:
        assert outcomes(daemon) == from_pool and hits(daemon) == (0, pools * HIT)


@pytest.mark.parametrize(("family", "copies"), [("deepseek_v3", 1), ("llama", 2)])
def test_under_tensor_parallelism_a_latent_cache_is_kept_once(tmp_path, family, copies):
    model, _ = make(tmp_path, family)
    with serve(model, *SMALL, *HOST, *devices(2), "--tp", 2, env=ONE_THREAD) as daemon:
        status = daemon.status()
    rank_bytes = status["kv_bytes"] / 2 / status["kv_tokens_total"]
    assert status["kv_host"]["bytes"] / status["kv_host"]["tokens_total"] == pytest.approx(copies * rank_bytes, rel=0.3)


def test_host_memory_is_on_by_default_only_with_a_gpu(daemon):
    status = daemon.status()
    assert (status["kv_host"]["bytes"] > 0) == (DEVICE != "cpu") and status["kv_disk"]["bytes"] == 0


def test_tenants_find_nothing_of_each_other_and_keep_their_share(checkpoint, tmp_path):
    with serve(checkpoint, *SMALL, "--kv-host-memory", 1, "--kv-disk", tmp_path, "--kv-disk-size", 1) as daemon:
        ask(daemon, prompt(0, tenant="a"))
        size = daemon.status()["kv_host"]["tokens_total"]
        assert size >= 2 * HIT
        for _ in range(2 + size // HIT):
            evict(daemon)
        assert settle(daemon)["kv_host"]["tokens_held"] == size
        assert ask(daemon, prompt(0, tenant="a"))["usage"]["cached_tokens"] == HIT
        evict(daemon)
        for other in ({}, {"tenant": "b"}, {"tenant": "a", "cache_salt": "s"}):
            assert ask(daemon, prompt(0, **other))["usage"]["cached_tokens"] == 0
        metrics = call("latent", "status", "--prometheus", "--socket", daemon.socket).stdout
        assert f"latentd_kv_host_hit_tokens_total {HIT}\n" in metrics
        assert f"latentd_kv_disk_tokens {size}\n" in metrics
        assert re.search(rf"host KV +\d+ of {size} tokens", call("latent", "status", "--socket", daemon.socket).stdout)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 1 << 20


def test_a_preempted_request_resumes_from_host_memory(checkpoint):
    requests = [{**prompt(seed, 140), "max_tokens": 250} for seed in range(2)]
    with serve(checkpoint, *SMALL, *HOST, *EXACT_FLAGS) as daemon:
        together = daemon.batch(requests)
        assert daemon.status()["preemptions"] > 0 and hits(daemon)[0] > 0
        for reply, request in zip(together, requests, strict=True):
            assert_right(reply, ask(daemon, {**request, "tenant": "alone"}))


def test_conversations_of_four_times_the_pool_hit(checkpoint):
    with serve(checkpoint, *SMALL, *HOST) as daemon:
        lengths = ("--input-tokens", 127, "--output-tokens", 2, "--turns", 3)
        done = call("latent", "bench", "--socket", daemon.socket, "--method", "turns", *lengths, "--json")
    (result,) = json.loads(done.stdout)["results"]
    assert (result["conversations"], result["repeated_tokens"]) == (6, 6 * (129 + 258))
    assert result["cached_tokens"] == 6 * (128 + 256) and result["host_hit_tokens"] > result["cached_tokens"] / 2
    assert result["hit_rate"] == pytest.approx(128 / 129, abs=1e-3)


@pytest.mark.parametrize("ranks", [(), ("--tp", 2), ("--tp", 2, "--ep", 2, "--dp-attention")])
def test_a_crash_keeps_host_memory_until_it_may_be_the_cause(manager, checkpoint, ranks):
    flags = (*SMALL, *HOST, *(devices(2) if ranks else ("--device", DEVICE)), *ranks, "--mtp", 0, "--crash-reuses", 1)
    daemon = Daemon(None, manager.socket, manager.log_path)
    found = []
    for _ in range(3):
        manager.start(command("latentd", "--config", os.devnull, "--model", checkpoint, *flags), ONE_THREAD)
        manager.wait_for("READY=1")
        found.append([ask(daemon, prompt(seed)) for seed in (0, 1)])
        while daemon.status()["kv_host"]["pending_writes"]:
            time.sleep(0.02)
        manager.end(signal.SIGKILL)
        assert manager.names().count("kv-host") == 1
    assert [[reply["usage"]["cached_tokens"] for reply in run] for run in found] == [[0, 0], [HIT, HIT], [0, 0]]
    assert_right(found[1][1], found[0][1])


# ---- The disk ----


def on_disk(folder, *more):
    return (*SMALL, *EXACT_FLAGS, *NO_HOST, "--kv-disk", folder, "--kv-disk-size", 8, *more)


@pytest.fixture(scope="module")
def written(checkpoint, tmp_path_factory):
    """A folder that holds one prompt, and the reply to that."""
    folder = tmp_path_factory.mktemp("written") / "kv"
    with serve(checkpoint, *on_disk(folder)) as daemon:
        reply = ask(daemon, prompt(0))
    assert folder.stat().st_mode & 0o777 == 0o700
    assert [(path.name, path.stat().st_mode & 0o777) for path in folder.iterdir()] == [("prefix-cache.0", 0o600)]
    return folder, reply


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset(len(data))] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "none": (lambda path: None, HIT),
    "a bit of the header": (lambda path: flip(path, lambda size: 30), 0),
    "a later version": (lambda path: path.write_bytes(path.read_bytes().replace(b"cache 1", b"cache 2", 1)), 0),
    "a bit of the second key": (lambda path: flip(path, lambda size: 128 + 20), 64),
    "a bit of the second owner": (lambda path: flip(path, lambda size: 128 + 48), 64),
    "a bit of the last page": (lambda path: flip(path, lambda size: size - 4097), HIT - 64),
    "cut short": (lambda path: os.truncate(path, path.stat().st_size - 1), HIT - 64),
    "noise": (lambda path: path.write_bytes(random.Random(0).randbytes(100_000)), 0),
    "readable by others": (lambda path: path.chmod(0o644), 0),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_a_miss_and_is_mended(checkpoint, written, tmp_path, damage):
    folder = shutil.copytree(written[0], tmp_path / "kv")
    change, cached = DAMAGE[damage]
    change(folder / "prefix-cache.0")
    with serve(checkpoint, *on_disk(folder)) as daemon:
        reply = ask(daemon, prompt(0))
        assert reply["usage"]["cached_tokens"] == cached
        assert_right(reply, written[1])
        evict(daemon)
        assert ask(daemon, prompt(0))["usage"]["cached_tokens"] == HIT
    assert (folder / "prefix-cache.0").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("flags", [("--kv-dtype", "fp8"), ("--quantize", "fp8"), ("--synthetic-weights",)])
def test_another_setting_finds_nothing(checkpoint, written, tmp_path, flags):
    with serve(checkpoint, *on_disk(shutil.copytree(written[0], tmp_path / "kv"), *flags)) as daemon:
        assert ask(daemon, prompt(0))["usage"]["cached_tokens"] == 0
        assert "dropping the prefix cache on disk" in daemon.log()


def test_weights_that_changed_in_place_find_nothing(tmp_path):
    for seed in (0, 1):
        weights = next(checkpoints.write(tmp_path / "model", seed=seed).glob("*.safetensors"))
        os.utime(weights, (0, 0))
        with serve(tmp_path / "model", *on_disk(tmp_path / "kv")) as daemon:
            assert ask(daemon, prompt(0))["usage"]["cached_tokens"] == 0


def test_a_full_disk_keeps_what_fits(checkpoint, written, tmp_path):
    with serve(checkpoint, *on_disk(tmp_path)) as daemon:
        limit = (written[0] / "prefix-cache.0").stat().st_size - 1
        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (limit, limit))
        assert_right(ask(daemon, prompt(0)), written[1])
        assert settle(daemon)["kv_disk"]["tokens_held"] == HIT - 64
        assert "cannot write to --kv-disk" in daemon.log()
    with serve(checkpoint, *on_disk(tmp_path)) as daemon:
        reply = ask(daemon, prompt(0))
        assert reply["usage"]["cached_tokens"] == HIT - 64
        assert_right(reply, written[1])


@pytest.mark.parametrize("tier", ["kv_host", "kv_disk"])
def test_kills_while_it_writes_give_no_wrong_token(manager, checkpoint, tmp_path, tier):
    """The tier is too small for all prompts, so slots are being overwritten too."""
    host = (*SMALL, *EXACT_FLAGS, "--kv-host-memory", 1)
    flags = host if tier == "kv_host" else on_disk(tmp_path, "--kv-disk-size", 1)
    line = command("latentd", "--config", os.devnull, "--model", checkpoint, "--device", DEVICE, "--crash-reuses", 9)
    daemon = Daemon(None, manager.socket, manager.log_path)
    requests = [{**prompt(seed, 140), "max_tokens": 1} for seed in range(12)]
    dice, right, cached = random.Random(0), None, 0
    for _ in range(5):
        manager.start([*line, *map(str, flags)], ONE_THREAD)
        replies = daemon.batch(requests, concurrency=1)
        right = right or replies
        for reply, first in zip(replies, right, strict=True):
            assert_right(reply, first)
        cached += daemon.status()[tier]["hit_tokens"]
        client = command("latent", "batch", "--socket", daemon.socket, "--concurrency", 1)
        with subprocess.Popen(client, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer:
            writer.stdin.write(json_lines([prompt(dice.random(), 140) for _ in range(9)] + requests))
            writer.stdin.close()
            for _ in range(dice.randrange(11, 17)):
                writer.stdout.readline()
            time.sleep(dice.random() / 100)
            writer.kill()
            manager.end(signal.SIGKILL)
    assert cached > 0


def test_a_link_in_the_files_place_is_not_followed(checkpoint, tmp_path):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "prefix-cache.0").symlink_to(tmp_path / "notes")
    with serve(checkpoint, *on_disk(tmp_path)) as daemon:
        ask(daemon, prompt(0))
    assert (tmp_path / "notes").read_text() == "mine"


def test_a_folder_that_cannot_be_used_ends_the_start_before_the_load(checkpoint, tmp_path):
    def failure(folder, *more):
        flags = ("--config", os.devnull, "--socket", tmp_path / "socket", "--model", checkpoint, *more)
        done = call("latentd", *flags, "--kv-disk", folder)
        assert done.returncode != 0 and "loading" not in done.stderr
        return done.stderr

    assert "--kv-disk: cannot use" in failure(tmp_path / "no" / "parent")
    assert "--kv-disk needs --prefix-cache on" in failure(tmp_path, "--prefix-cache", "off")
    with serve(checkpoint, *on_disk(tmp_path)):
        assert "another latentd is using" in failure(tmp_path)
