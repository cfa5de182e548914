"""A faulty checkpoint stops latentd and `latent-model inspect` alike, and the message names the fault."""

import json
import struct

import pytest
from checkpoints import Checkpoint, Tensor, safetensors
from harness import DEVICE, PATIENCE_SECONDS, ROOT, call, greedy, launch, serve

PUBLISHED = ROOT.parent / "shared" / "published"
UP = "model.layers.1.mlp.experts.5.up_proj.weight"
KV_A = "model.layers.0.self_attn.kv_a_proj_with_mqa.weight"
MTP = "model.layers.2."


def assert_refused(folder, *causes):
    inspected = call("latent-model", "inspect", folder)
    assert inspected.returncode == 1
    with launch("--model", folder, "--device", DEVICE) as daemon:
        assert daemon.process.wait(PATIENCE_SECONDS) == 1
        log = daemon.log()
    for cause in causes:
        assert cause in inspected.stderr
        assert cause in log


def answer(folder, *flags):
    with serve(folder, *flags) as daemon:
        (reply,) = daemon.batch([greedy([0, 20, 30, 40], 8)])
        return (reply["tokens"], reply["logprobs"]), daemon.log()


def zeros(dtype, *shape):
    size = {"F32": 4, "BF16": 2}.get(dtype, 1)
    for length in shape:
        size *= length
    return Tensor(dtype, list(shape), bytes(size))


@pytest.mark.parametrize(
    ("name", "replacement", "cause"),
    [
        (UP, None, "missing"),
        (UP + "_scale_inv", None, "missing"),
        ("lm_head.weight", None, "missing"),
        (MTP + "eh_proj.weight", None, "missing"),
        ("model.layers.1.mlp.experts.8.up_proj.weight", zeros("F8_E4M3", 128, 160), "unexpected"),
        ("model.layers.3.input_layernorm.weight", zeros("BF16", 160), "unexpected"),
        (UP, zeros("F8_E4M3", 160, 128), "shape [160, 128], but config.json implies [128, 160]"),
        (KV_A + "_scale_inv", zeros("F32", 2, 2), "shape [2, 2], but config.json implies [3, 2]"),
        ("model.norm.weight", zeros("BF16", 1, 160), "shape [1, 160]"),
        (MTP + "hnorm.weight", zeros("BF16", 16), "shape [16]"),
        (UP, zeros("BF16", 128, 160), "dtype BF16"),
        (UP, zeros("I8", 128, 160), "dtype I8"),
        ("model.layers.1.mlp.gate.weight", zeros("F8_E4M3", 8, 160), "dtype F8_E4M3"),
        (UP, Tensor("F8_E4M3", [128, 160], bytes(100)), "has 100 bytes"),
        (UP, Tensor("F8_E4M3", [2**62, 2**62], b""), "malformed"),
        (UP, Tensor("F8_E4M3", [-1], b""), "malformed"),
    ],
)
def test_a_faulty_tensor_is_named(tmp_path, name, replacement, cause):
    checkpoint = Checkpoint.make("deepseek_v3_fp8")
    if replacement:
        checkpoint.tensors[name] = replacement
    else:
        del checkpoint.tensors[name]
    assert_refused(checkpoint.save(tmp_path, shards=2), f"tensor {name} ", cause)


def test_a_truncated_shard_names_its_first_incomplete_tensor(tmp_path):
    checkpoint = Checkpoint.make("llama")
    file = checkpoint.save(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[: -len(checkpoint.tensors["lm_head.weight"].data) - 1])
    assert_refused(tmp_path, "tensor model.norm.weight is truncated", file.name)


def with_header(text, data=b""):
    return struct.pack("<Q", len(text)) + text + data


OVERLAPPING = {name: {"dtype": "F32", "shape": [2], "data_offsets": [at, at + 8]} for name, at in (("a", 0), ("b", 4))}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "truncated"),
        (b"version 1 of a pointer to a large file\n", "not a safetensors file"),
        (struct.pack("<Q", 5000) + b"{}", "truncated within its header"),
        (with_header(b'{"a": '), "malformed header"),
        (with_header(b"[]"), "malformed header"),
        (with_header(b'{"a": {"dtype": "F32", "shape": [1], "data_offsets": [4, 0]}}'), "tensor a has a malformed"),
        (with_header(json.dumps(OVERLAPPING).encode(), bytes(12)), "tensor b overlaps a"),
    ],
)
def test_a_bad_header_names_its_file(tmp_path, content, cause):
    (Checkpoint.make("llama").save(tmp_path) / "model.safetensors").write_bytes(content)
    assert_refused(tmp_path, "model.safetensors", cause)


def test_faults_of_the_shards_and_the_index(tmp_path):
    checkpoint = Checkpoint.make("llama")
    checkpoint.save(tmp_path, shards=2)
    second = tmp_path / "model-00002-of-00002.safetensors"
    second.write_bytes(safetensors(checkpoint.tensors))
    assert_refused(tmp_path, "is in both", second.name)
    second.unlink()
    assert_refused(tmp_path, second.name, "No such file")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"lm_head.weight": "sub/model.safetensors"}}))
    assert_refused(tmp_path, index.name, "lm_head.weight")
    index.write_text("{")
    assert_refused(tmp_path, index.name)


def test_unsupported_models_are_named(tmp_path):
    checkpoint = Checkpoint.make("llama")
    checkpoint.config["model_type"] = "mamba"
    assert_refused(checkpoint.save(tmp_path / "mamba"), '"mamba"')
    folder = Checkpoint.make("deepseek_v3").save(tmp_path / "awq")
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4_AWQ"}}')
    assert_refused(folder, "hf_quant_config.json", '"NVFP4_AWQ" is not supported')


def test_a_folder_without_weights_can_be_inspected_and_served_synthetically(tmp_path):
    folder = Checkpoint.make("deepseek_v3_fp8").save(tmp_path)
    stored = json.loads(call("latent-model", "inspect", folder, "--json").stdout)
    (folder / "model.safetensors").unlink()
    implied = json.loads(call("latent-model", "inspect", folder, "--json").stdout)
    assert stored["weights_checked"]
    assert implied == {**stored, "weights_checked": False}

    with launch("--model", folder, "--device", DEVICE) as daemon:
        assert daemon.process.wait(PATIENCE_SECONDS) == 1
        assert "has no weights" in daemon.log()
    first, log = answer(folder, "--synthetic-weights")
    assert "synthetic" in log
    assert answer(folder, "--synthetic-weights")[0] == first
    assert answer(folder, "--synthetic-weights", "--synthetic-layers", 1)[0] != first


def test_a_model_too_large_is_refused_with_the_figures(tmp_path):
    checkpoint = Checkpoint.make("deepseek_v3")
    checkpoint.config |= {"hidden_size": 65536, "moe_intermediate_size": 65536, "num_hidden_layers": 100}
    with launch("--model", checkpoint.save(tmp_path), "--device", DEVICE, "--synthetic-weights") as daemon:
        assert daemon.process.wait(PATIENCE_SECONDS) == 1
        assert "does not fit" in daemon.log()
        assert "weights 213" in daemon.log()


def test_shards_and_hub_cache_links_change_nothing(tmp_path):
    checkpoint = Checkpoint.make("deepseek_v2")
    want, _ = answer(checkpoint.save(tmp_path / "whole"))
    snapshot = tmp_path / "snapshots" / "0123abcd"
    snapshot.mkdir(parents=True)
    for number, file in enumerate(list(checkpoint.save(tmp_path / "blobs", shards=3).iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
        file.rename(file.with_name(str(number)))
    assert answer(snapshot)[0] == want
    (snapshot / "model.safetensors.index.json").unlink()
    assert answer(snapshot)[0] == want


def test_an_mtp_layer_in_any_form_is_reported_and_changes_nothing(tmp_path):
    checkpoint = Checkpoint.make("deepseek_v3_fp8")
    want, log = answer(checkpoint.save(tmp_path), "--mtp", 0)
    assert "MTP layer" in log
    assert "stays unloaded" in log

    checkpoint.tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if not name.startswith(MTP)}
    got, log = answer(checkpoint.save(tmp_path))
    assert got == want
    assert "the checkpoint has none" in log

    in_bf16 = Checkpoint.make("deepseek_v3_fp8", quantization_config=None).tensors
    checkpoint.tensors |= {name: tensor for name, tensor in in_bf16.items() if name.startswith(MTP)}
    del checkpoint.tensors[MTP + "shared_head.head.weight"]
    got, log = answer(checkpoint.save(tmp_path))
    assert got == want
    assert "drafts: auto" in log


def test_stored_rope_tables_are_reported(tmp_path):
    checkpoint = Checkpoint.make("llama")
    checkpoint.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = zeros("F32", 8)
    done = call("latent-model", "inspect", checkpoint.save(tmp_path))
    assert done.returncode == 0
    assert "1 rotary_emb.inv_freq tensors stay unloaded" in done.stderr
    assert "all checked" in done.stdout


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the published configs are not here")
@pytest.mark.parametrize(
    ("name", "tensors", "size", "kv_bytes", "verdict"),
    [
        ("deepseek-v2-lite", 5291, 31_412_968_448, 27 * 644, "fits with --quantize fp8"),
        ("deepseek-r1", 91991, 688_574_839_360, 61 * 644, "--tp 8 --ep 8 --dp-attention"),
    ],
)
def test_inspect_knows_the_published_checkpoints(name, tensors, size, kv_bytes, verdict):
    facts = json.loads(call("latent-model", "inspect", PUBLISHED / name, "--json").stdout)
    assert (facts["tensors"], facts["weight_bytes"], facts["kv_bytes_per_token"]) == (tensors, size, kv_bytes)
    assert facts["max_context"] == 163840
    assert verdict in call("latent-model", "inspect", PUBLISHED / name).stdout


def test_inspect_sizes_a_model_as_quantised(tmp_path):
    checkpoint = Checkpoint.make("deepseek_v3_fp8")
    checkpoint.tensors = {}
    checkpoint.config |= {"hidden_size": 7168, "moe_intermediate_size": 2048, "n_routed_experts": 256}
    checkpoint.config |= {"num_hidden_layers": 59, "num_attention_heads": 8}
    (checkpoint.save(tmp_path) / "model.safetensors").unlink()

    def on_eight_h100s(*flags):
        facts = json.loads(call("latent-model", "inspect", tmp_path, "--json", "--tp", 8, *flags).stdout)
        return facts["device_weight_bytes"], [each["flags"] for each in facts["layouts"] if "H100" in each["card"]]

    published, no_layouts = on_eight_h100s("--quantize", "off")
    rounded, layouts = on_eight_h100s("--quantize", "nvfp4")
    assert no_layouts == []
    assert layouts[0] == "--tp 8 --quantize nvfp4"
    assert 0.56 < rounded / published < 0.58
    assert on_eight_h100s() == (published, layouts)
    assert "--tp 8 --quantize nvfp4" in call("latent-model", "inspect", tmp_path, "--tp", 8).stdout
    assert call("latent-model", "inspect", tmp_path, "--quantize", "int4").returncode == 2


def test_scale_blocks_that_no_kernel_takes_are_named(tmp_path):
    checkpoint = Checkpoint.make("deepseek_v3_fp8")
    checkpoint.config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    for name, tensor in checkpoint.tensors.items():
        if name.endswith("_scale_inv"):
            rows, cols = checkpoint.tensors[name.removesuffix("_scale_inv")].shape
            tensor.shape = [-(-rows // 32), -(-cols // 32)]
            tensor.data = zeros("F32", *tensor.shape).data
    assert_refused(checkpoint.save(tmp_path), "weight_block_size [32, 32] is not supported")


def test_inspect_refuses_wrong_calls(checkpoint, tmp_path):
    assert call("latent-model", "inspect", checkpoint, "--tp", 1).returncode == 0
    for arguments in ([], [checkpoint, checkpoint], [checkpoint, "--jsonl"], [checkpoint, "--tp", "two"]):
        assert call("latent-model", "inspect", *arguments).returncode == 2
    sharded = call("latent-model", "inspect", checkpoint, "--tp", 4, "--ep", 2)
    assert sharded.returncode == 2
    assert "--ep must be 1 or equal --tp" in sharded.stderr
    absent = call("latent-model", "inspect", tmp_path / "absent")
    assert absent.returncode == 1
    assert "is neither a folder nor a repository" in absent.stderr


@pytest.mark.parametrize("line", [("latent-model", "inspect"), ("latent-model", "tokenize"), ("latent", "run")])
@pytest.mark.parametrize(
    ("given", "cause"), [("quants/q4.gguf", "is a file"), ("quants", "GGUF"), ("models--a--b", "in its snapshots/")]
)
def test_what_is_mistaken_for_a_model_folder_is_explained(tmp_path, line, given, cause):
    (tmp_path / "models--a--b/snapshots").mkdir(parents=True)
    (tmp_path / "quants").mkdir()
    (tmp_path / "quants/q4.gguf").touch()
    done = call(*line, tmp_path / given, stdin="hi")
    assert done.returncode == 1
    assert cause in done.stderr
