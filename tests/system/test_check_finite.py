"""--check-finite names where a NaN first appears."""

import dataclasses
import re

import checkpoints
import pytest
from harness import greedy, serve

NANS = {"BF16": b"\xc0\x7f", "F32": b"\0\0\xc0\x7f", "F8_E4M3": b"\x7f"}


def places(daemon):
    return re.findall(r"first value that is not finite is in (.*): -?nan at row", daemon.log())


@pytest.mark.parametrize(
    ("tensor", "place"),
    [
        ("model.layers.0.mlp.up_proj.weight", "layer 0, mlp.gate_proj and up_proj"),
        ("model.layers.1.self_attn.o_proj.weight", "layer 1, self_attn.o_proj"),
        ("model.layers.1.self_attn.kv_a_layernorm.weight", "layer 1, attention"),
        ("model.layers.1.mlp.shared_experts.down_proj.weight", "layer 1, mlp.experts"),
        ("model.norm.weight", "model.norm"),
    ],
)
def test_the_first_layer_and_tensor_are_named(tmp_path, tensor, place):
    model = checkpoints.Checkpoint.make("deepseek_v3")
    sound = model.tensors[tensor]
    nan = NANS[sound.dtype]
    model.tensors[tensor] = dataclasses.replace(sound, data=nan + sound.data[len(nan) :])
    with serve(model.save(tmp_path), "--check-finite") as daemon:
        (reply,) = daemon.try_batch([greedy([0, 9, 10], 1)])
        assert reply["error"]["code"] == "non_finite"
        assert places(daemon) == [place]


@pytest.mark.parametrize("family", checkpoints.V4_FAMILIES)
def test_a_shared_expert_is_blamed_in_its_own_layer_whatever_the_routed_ones_format(tmp_path, family):
    model = checkpoints.Checkpoint.make(family)
    tensor = model.tensors["layers.1.ffn.shared_experts.w2.weight"]
    tensor.data = NANS[tensor.dtype] + tensor.data[len(NANS[tensor.dtype]) :]
    with serve(model.save(tmp_path), "--check-finite") as daemon:
        daemon.try_batch([greedy([0, 9, 10], 1)])
        assert places(daemon) == ["layer 1, mlp.experts"]


def test_a_sound_model_gives_no_report_and_the_same_answers(checkpoint, daemon):
    requests = [greedy([0, *range(9, 9 + length)], 12) for length in (1, 70, 150)]
    with serve(checkpoint, "--check-finite") as checked:
        replies = checked.batch(requests)
        assert "not finite" not in checked.log()
    assert [reply["tokens"][0] for reply in replies] == [reply["tokens"][0] for reply in daemon.batch(requests)]
