"""DeepSeek-V4.1: its checkpoints, Engram's tables, and the ways of running it, which must all give the same replies."""

import json
import lzma
import random
import shutil
import signal
import subprocess

import pytest
import test_restart
from checkpoints import BYTE_BASE, V41_FAMILIES, Checkpoint, Tensor, write
from harness import BUILD, DEVICE, EXACT_FLAGS, TOLERANCE, call, gaps_from_prefill, greedy, launch, serve
from ranks import spread
from test_checkpoint_faults import PUBLISHED, assert_refused
from test_drafting import LETTERS, among, assert_same, total
from test_v4 import inspect


@pytest.fixture(scope="module", params=V41_FAMILIES)
def model(request, tmp_path_factory):
    return write(tmp_path_factory.mktemp("v41"), request.param)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write(tmp_path_factory.mktemp("v41"), "deepseek_v41")


def prompt(length, seed=0):
    return random.Random(seed).choices(range(BYTE_BASE, BYTE_BASE + 256), k=length)


def requests():
    """The upper layers skip the start of a prompt of more than 142 tokens."""
    return [among(LETTERS[:3], prompt(length, length), 12) for length in (1, 2, 37, 127, 300, 431)]


@pytest.fixture(scope="module")
def wanted(model):
    with serve(model, *EXACT_FLAGS, "--prefix-cache", "off") as daemon:
        return daemon.batch(requests(), 1)


@pytest.mark.parametrize("flags", [("--prefill-chunk", 3), ("--prefill-chunk", 512, "--engram", "host")], ids=str)
def test_batched_chunked_and_cached_replies_equal_plain_ones(model, wanted, flags):
    with serve(model, *EXACT_FLAGS, *flags) as daemon:
        first, again = daemon.batch(requests()), daemon.batch(requests())
    assert_same(first, wanted)
    assert_same(again, wanted)
    assert total(again, "cached_tokens") >= 640


@pytest.mark.parametrize("kind", ["tp", "ep", "dp"])
def test_two_ranks_reply_as_one(model, wanted, kind):
    with serve(model, *spread(kind), *EXACT_FLAGS, "--prefill-chunk", 512, "--kv-tokens", 4096) as daemon:
        assert_same(daemon.batch(requests()), wanted)


@pytest.mark.parametrize(
    "flags",
    [("--prefill-chunk", 2048), ("--prefill-chunk", 100, "--prefix-cache", "off"), ("--prefill-chunk", 512)],
    ids=str,
)
def test_the_prefill_cut_is_exact(plain, flags):
    """A prompt that is scored is never cut. The second prompt resumes from a snapshot in the middle of the first."""
    first = prompt(1500)
    with serve(plain, *EXACT_FLAGS, *flags) as daemon:
        replies = [daemon.batch([greedy(tokens, 40)])[0] for tokens in (first, first[:1200] + prompt(9, 1))]
        assert 512 not in flags or replies[1]["usage"]["cached_tokens"] == 1024
        gaps = [gap for reply in replies for gap in gaps_from_prefill(daemon, reply)]
    assert (max(gaps) if DEVICE == "cpu" else sum(gaps) / len(gaps)) < (1e-5 if DEVICE == "cpu" else TOLERANCE)


def test_the_upper_layers_skip_the_start_of_a_long_prompt(tmp_path):
    """A NaN in the last layer's norm shows in the first row that gets there."""
    checkpoint = Checkpoint.make("deepseek_v41")
    norm = checkpoint.tensors["layers.6.attn_norm.weight"]
    norm.data = b"\xc0\x7f" + norm.data[2:]
    with serve(checkpoint.save(tmp_path), "--check-finite", "--prefill-chunk", 512, "--prefix-cache", "off") as daemon:
        daemon.try_batch([greedy(prompt(500), 1)])
        assert "layer 6, attn_norm: nan at row 451," in daemon.log().replace("-nan", "nan")


def test_vision_is_skipped_and_images_are_refused(plain):
    with serve(plain) as daemon:
        refused, answered = daemon.try_batch([greedy([0, 9, 6, 9], 1), greedy([0, 9], 1)])
        assert "3 vision tensors stay unloaded" in daemon.log()
    assert "images are not supported" in refused["error"]["message"] and len(answered["tokens"]) == 1


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"compress_ratios": [0, 2, 1, 1, 1, 1, 1]}, "gives layer 2 the ratio 1"),
        ({"compress_ratios": [0, 4, 4, 1, 1, 1, 1]}, "entry 1 of compress_ratios"),
        ({"kv_source_layer_ids": [3, 1]}, "entry 1 of kv_source_layer_ids"),
        ({"index_source_layer_ids": [3, 5]}, "must be in index_source_layer_ids"),
        ({"candidate_source_layer_id": 1}, "candidate_source_layer_id"),
        ({"candidate_block_size": 16}, "candidate_block_size"),
        ({"candidate_topk_blocks": 2}, "candidate_topk_blocks"),
        ({"engram_num_embeddings": [660, 865]}, "engram_num_embeddings must be 864"),
        ({"engram_max_ngram_size": 5}, "engram_max_ngram_size"),
    ],
    ids=str,
)
def test_a_config_that_is_not_implemented_is_refused_by_its_key(tmp_path, changes, words):
    done = call("latent-model", "inspect", Checkpoint(V41_FAMILIES["deepseek_v41"] | changes, {}).save(tmp_path))
    assert done.returncode == 1 and words in done.stderr, done.stderr


def test_a_misshapen_table_is_refused(tmp_path):
    checkpoint = Checkpoint.make("deepseek_v41_fp4")
    checkpoint.tensors["layers.2.engram.embed.scale"] = Tensor("F8_E8M0", [432, 2], bytes(864))
    assert_refused(checkpoint.save(tmp_path), "layers.2.engram.embed.scale", "[864, 1]")


@pytest.mark.parametrize("fault", ["scale", "tokenizer"])
def test_what_would_give_wrong_results_stops_the_load(tmp_path, fault):
    checkpoint = Checkpoint.make(
        "deepseek_v41_fp4", **({"engram_compressed_vocab_size": 99} if fault != "scale" else {})
    )
    scales = checkpoint.tensors["layers.0.attn.wq_b.scale"]
    scales.data = (b"\x90" if fault == "scale" else scales.data[:1]) + scales.data[1:]
    with launch("--model", checkpoint.save(tmp_path), "--device", DEVICE, "--kv-tokens", 1024) as daemon:
        assert daemon.process.wait() == 1
        assert ("wq_b.scale" if fault == "scale" else "make 235 classes") in daemon.log()


def test_tables_in_host_memory_outlive_a_restart(manager, plain, tmp_path):
    model, request = shutil.copytree(plain, tmp_path / "model"), greedy(prompt(50), 8)
    assert not test_restart.start(manager, model, "--engram", "host")
    first = test_restart.ask(manager, request)
    manager.end(signal.SIGKILL)
    assert manager.names() == ["tables", "tables-description", *test_restart.WEIGHTS]
    assert test_restart.start(manager, model, "--engram", "host")
    assert "reusing the kept Engram tables" in manager.log()
    for order, kept in (("sleep", 0), ("wake", 4)):
        assert call("latent", order, "--socket", manager.socket).returncode == 0 and len(manager.names()) == kept
    test_restart.assert_same(test_restart.ask(manager, request), first)

    manager.end(signal.SIGKILL)
    (model / "tokenizer.json").touch()
    assert not test_restart.start(manager, model, "--engram", "host")
    manager.end(signal.SIGKILL)
    assert not test_restart.start(manager, model)
    assert manager.names() == test_restart.WEIGHTS
    test_restart.assert_same(test_restart.ask(manager, request), first)


def test_the_published_model_takes_890_bytes_a_token_and_puts_its_tables_where_they_fit():
    folder = PUBLISHED / "deepseek-v4.1-flash"
    if not folder.exists():
        pytest.skip("the published configs are not here")
    assert (inspect(folder)["kv_bytes_per_token"], inspect(folder)["engram_bytes"] // 10**6) == (890, 202758)
    layouts = json.loads(call("latent-model", "inspect", folder, "--json", "--tp", 8, "--ep", 8).stdout)["layouts"]
    on_host = {entry["card"]: entry["host_table_bytes"] // 10**6 for entry in layouts}
    assert (on_host["H200"], on_host["B200"]) == (0, 0)
    layouts = json.loads(call("latent-model", "inspect", folder, "--json", "--tp", 2, "--ep", 2).stdout)["layouts"]
    assert [entry["host_table_bytes"] // 10**6 for entry in layouts] == [101379]


def test_engrams_hash_and_token_classes_are_the_published_ones(tmp_path):
    folder = PUBLISHED / "deepseek-v4.1-flash"
    if not folder.exists():
        pytest.skip("the published tokenizers are not here")
    shutil.copy(folder / "config.json", tmp_path)
    (tmp_path / "tokenizer.json").write_bytes(lzma.decompress((folder / "tokenizer.json.xz").read_bytes()))
    found = json.loads(
        subprocess.run([BUILD / "tests/drivers/engram", tmp_path], capture_output=True, check=True).stdout
    )
    assert found["hashes"] == [
        {
            "multipliers": [76632096046245, 4839876093313, 35959672319349, 73987337458391],
            "primes": [16000057, 16000463],
        },
        {
            "multipliers": [67716810739261, 51510806800915, 30921347202721, 82619226485591],
            "primes": [16000477, 16000889],
        },
    ]
    assert found["classes"] == list(memoryview((folder / "engram_token_map.i32").read_bytes()).cast("i"))
