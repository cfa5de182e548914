"""DeepSeek-V4's checkpoints, sound and faulty, and the ways of running one, which must all give the same replies."""

import json
import math
import shutil
import struct

import pytest
from checkpoints import V4_FAMILIES, Checkpoint, Tensor, write
from harness import DEVICE, EXACT_FLAGS, PATIENCE_SECONDS, call, greedy, launch, serve
from test_checkpoint_faults import PUBLISHED, answer, assert_refused, zeros
from test_drafting import LETTERS, among, assert_same, total, varied_requests

EXPERT = "layers.1.ffn.experts.5.w3"
TABLE = "layers.0.ffn.gate.tid2eid"


def inspect(folder):
    done = call("latent-model", "inspect", folder, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write(tmp_path_factory.mktemp("v4"), "deepseek_v4")


def requests():
    """The long ones cross two blocks of 128, in their replies or in a prompt."""
    growing = [among(LETTERS[:3], LETTERS[i:], 220, temperature=4, seed=i) for i in range(3)]
    return [*growing, *varied_requests(), among(LETTERS[:3], LETTERS * 5, 20)]


@pytest.fixture(scope="module")
def wanted(model):
    with serve(model, *EXACT_FLAGS, "--mtp", 0) as daemon:
        return daemon.batch([{**request, "tenant": str(i)} for i, request in enumerate(requests())], 1)


@pytest.mark.parametrize(
    "flags",
    [("--mtp", 0), ("--mtp", 1, "--prefill-chunk", 3), ("--mtp", 3, "--prefill-chunk", 131)],
    ids=str,
)
def test_batched_chunked_drafted_and_cached_replies_equal_plain_ones(model, wanted, flags):
    with serve(model, *EXACT_FLAGS, *flags) as daemon:
        first, again = daemon.batch(requests()), daemon.batch(requests())
    assert_same(first, wanted)
    assert_same(again, wanted)
    assert total(again, "cached_tokens") >= 256
    assert flags[1] == 0 or 0 < total(first, "accepted_tokens") < total(first, "drafted_tokens")


def test_preempted_replies_equal_plain_ones(model, wanted):
    with serve(model, *EXACT_FLAGS, "--mtp", 2, "--kv-tokens", 768) as daemon:
        assert_same(daemon.batch(requests()), wanted)
        assert daemon.status()["preemptions"] > 0


@pytest.mark.parametrize(
    ("name", "replacement", "cause"),
    [
        (f"{EXPERT}.scale", None, "missing"),
        ("layers.1.attn.indexer.compressor.ape", None, "missing"),
        ("hc_head_fn", None, "missing"),
        ("mtp.0.h_proj.weight", None, "missing"),
        ("layers.0.ffn.gate.bias", zeros("F32", 8), "unexpected"),
        ("layers.0.attn.compressor.ape", zeros("F32", 4, 256), "unexpected"),
        ("mtp.1.norm.weight", zeros("BF16", 160), "unexpected"),
        (f"{EXPERT}.weight", zeros("I8", 160, 160), "shape [160, 160], but config.json implies [160, 80]"),
        (f"{EXPERT}.weight", zeros("F8_E4M3", 160, 80), "shape [160, 80]"),
        (f"{EXPERT}.scale", zeros("F8_E8M0", 2, 2), "shape [2, 2], but config.json implies [160, 5]"),
        ("layers.1.attn.wo_a.weight", zeros("BF16", 256, 256), "dtype BF16"),
        (TABLE, zeros("F32", 264, 3), "must be I64"),
    ],
)
def test_a_faulty_tensor_is_named(tmp_path, name, replacement, cause):
    checkpoint = Checkpoint.make("deepseek_v4_fp4")
    checkpoint.tensors[name] = replacement
    if not replacement:
        del checkpoint.tensors[name]
    assert_refused(checkpoint.save(tmp_path), f"tensor {name} ", cause)


@pytest.mark.parametrize(
    ("name", "start", "cause"),
    [
        (TABLE, struct.pack("<q", 8), "names expert 8, but there are 8"),
        (TABLE, struct.pack("<q", 1 << 32), "names expert 4294967296"),
        (TABLE, struct.pack("<q", -1), "names expert -1"),
        (f"{EXPERT}.scale", b"\xff", "not a power of two"),
    ],
)
def test_values_that_kernels_trust_are_checked_while_loading(tmp_path, name, start, cause):
    checkpoint = Checkpoint.make("deepseek_v4_fp4")
    checkpoint.tensors[name].data = start + checkpoint.tensors[name].data[len(start) :]
    with launch("--model", checkpoint.save(tmp_path), "--device", DEVICE, "--kv-tokens", 256) as daemon:
        assert daemon.process.wait(PATIENCE_SECONDS) == 1
        assert name in daemon.log()
        assert cause in daemon.log()


def test_scales_may_be_floats(tmp_path):
    checkpoint = Checkpoint.make("deepseek_v4_fp4")
    as_bytes, _ = answer(checkpoint.save(tmp_path / "bytes"))
    for name, tensor in checkpoint.tensors.items():
        if tensor.dtype == "F8_E8M0":
            data = b"".join(struct.pack("<f", 2.0 ** (byte - 127)) for byte in tensor.data)
            checkpoint.tensors[name] = Tensor("F32", tensor.shape, data)
    assert answer(checkpoint.save(tmp_path / "floats"))[0] == as_bytes


def test_a_bf16_drafter_serves_beside_a_quantised_model(tmp_path):
    checkpoint = Checkpoint.make("deepseek_v4_fp4")
    plain = Checkpoint.make("deepseek_v4_fp4", quantization_config=None)
    checkpoint.tensors = {name: t for name, t in checkpoint.tensors.items() if not name.startswith("mtp.")}
    checkpoint.tensors |= {name: t for name, t in plain.tensors.items() if name.startswith("mtp.")}
    with serve(checkpoint.save(tmp_path), "--mtp", 2) as daemon:
        assert total(daemon.batch([among(LETTERS[:2], LETTERS[:5], 30)]), "accepted_tokens") > 0


def test_v41_is_refused_by_name(tmp_path):
    assert_refused(write(tmp_path, "deepseek_v4", model_type="deepseek_v5"), '"deepseek_v5" is not supported')


@pytest.mark.parametrize("family", V4_FAMILIES)
def test_the_config_alone_gives_the_tensors_and_synthetic_weights(tmp_path, family):
    stored = inspect(write(tmp_path, family))
    (tmp_path / "model.safetensors").unlink()
    assert inspect(tmp_path) == {**stored, "weights_checked": False}
    with serve(tmp_path, "--synthetic-weights", "--synthetic-layers", 2, "--mtp", 2, "--check-finite") as daemon:
        (reply,) = daemon.batch([greedy(LETTERS * 2, 6, prompt_logprobs=True)])
        assert "not finite" not in daemon.log()
    assert len(set(reply["prompt_logprobs"])) > 50


def test_inspect_predicts_the_pool_for_the_whole_context(tmp_path):
    folder = write(tmp_path, "deepseek_v4", max_position_embeddings=1 << 20)
    with serve(folder, "--kv-tokens", 1 << 20, "--max-batch", 256) as daemon:
        status = daemon.status()
    assert (status["kv_bytes"], status["max_context"]) == (inspect(folder)["full_context_kv_bytes"], 1 << 20)


def test_check_finite_names_v4s_tensors(tmp_path):
    checkpoint = Checkpoint.make("deepseek_v4")
    tensor = checkpoint.tensors["layers.2.attn.wo_a.weight"]
    tensor.data = b"\xc0\x7f" + tensor.data[2:]
    with serve(checkpoint.save(tmp_path), "--check-finite") as daemon:
        assert daemon.try_batch([greedy([0, 9, 10], 1)])[0]["error"]["code"] == "non_finite"
        assert daemon.log().count("not finite is in") == daemon.log().count("layer 2, attn.wo_a") == 1


def listed_tensors(listing, experts):
    for line in listing.read_text().splitlines()[2:]:
        name, dtype, shape, _, layers = line.split("\t")
        spans = [[int(end) for end in span.split("-")] for span in (layers or "0").split(",")]
        for layer in (layer for span in spans for layer in range(span[0], span[-1] + 1)):
            for expert in range(experts if "{E}" in name else 1):
                yield name.format(L=layer, E=expert), dtype, [int(length) for length in shape.split("x")]


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the published listings are not here")
@pytest.mark.parametrize("name", ["deepseek-v4-flash", "deepseek-v4-pro"])
def test_every_published_tensor_is_the_one_expected(tmp_path, name):
    """The checkpoint has the real header, and a hole for its data."""
    experts = json.loads((PUBLISHED / name / "config.json").read_text())["n_routed_experts"]
    header, end = {}, 0
    for tensor, dtype, shape in listed_tensors(PUBLISHED / name / "tensors.tsv", experts):
        size = math.prod(shape) * {"I64": 8, "F32": 4, "BF16": 2}.get(dtype, 1)
        header[tensor] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header).encode()
    shutil.copy(PUBLISHED / name / "config.json", tmp_path)
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)
    checked = inspect(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    assert checked == {**inspect(PUBLISHED / name), "weights_checked": True}
