"""Every family and format, divided among ranks in every layout, against the same checkpoint on one rank."""

import json
import os
import random
import re
import subprocess
from pathlib import Path
from statistics import fmean

import checkpoints
import large_checkpoints
import pytest
from harness import BUILD, DEVICE, EXACT_FLAGS, ROOT, TOLERANCE, call, greedy, serve
from ranks import ONE_THREAD, devices

PUBLISHED = ROOT.parent / "shared/published"
SMALL = ("--max-batch", 4, "--prefill-chunk", 48, "--kv-tokens", 4096)

_WIDE = {"num_attention_heads": 8, "num_key_value_heads": 8}
_FOUR_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4, "qk_rope_head_dim": 64}
_V4_WIDE = {"num_attention_heads": 8, "o_groups": 8}
MODELS = {
    "v2": ("deepseek_v2", _WIDE),
    # Each expert's only scale block is divided. On eight ranks, every second one's queries start inside a block.
    "v3 fp8": ("deepseek_v3_fp8", {**_WIDE, "qk_rope_head_dim": 64, "kv_lora_rank": 128}),
    # Experts three blocks wide, two of them shared.
    "v3 fp8 blocks": (
        "deepseek_v3_fp8",
        {"moe_intermediate_size": 384, "n_shared_experts": 2, **_FOUR_HEADS},
    ),
    "v3 nvfp4": ("deepseek_v3_nvfp4", _WIDE),
    "v32": ("deepseek_v32", {**_WIDE, "num_nextn_predict_layers": 1}),
    "v32 nvfp4": ("deepseek_v32_nvfp4", {}),
    "v4": ("deepseek_v4", _V4_WIDE),
    "v4 fp4": ("deepseek_v4_fp4", {"o_groups": 4}),
    "v4 nvfp4": ("deepseek_v4_nvfp4", {}),
    "llama": ("llama", {"attention_bias": True}),
    "qwen2": ("qwen2", {}),
}

_ids = random.Random(7)
PROMPTS = [[_ids.randrange(checkpoints.VOCAB_SIZE) for _ in range(length)] for length in (150, 3, 61, 20, 90)]
# Ranks with requests of their own end them at different steps, so some sit idle while others decode or prefill.
REQUESTS = [greedy(prompt, 3 + 2 * i, prompt_logprobs=i % 2 == 0) for i, prompt in enumerate(PROMPTS)]


def layout(ranks, kind):
    flags = ["--tp", ranks, *(["--ep", ranks] if "ep" in kind else []), *(["--dp-attention"] if "dp" in kind else [])]
    return [*flags, *devices(ranks)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {}

    def folder(name):
        if name not in made:
            family, changes = MODELS[name]
            made[name] = checkpoints.write(tmp_path_factory.mktemp("model"), family, shards=2, **changes)
        return made[name]

    return folder


@pytest.fixture(scope="module")
def answers(folders):
    known = {}

    def answer(name, *flags):
        if (name, *flags) not in known:
            with serve(folders(name), *EXACT_FLAGS, *SMALL, *flags, env=ONE_THREAD) as daemon:
                known[name, *flags] = daemon.batch(REQUESTS)
        return known[name, *flags]

    return answer


def mean_gap(got, want):
    """Over the prompts, and over the replies for as long as they agree."""
    gaps = []
    for a, b in zip(got, want, strict=True):
        gaps += [abs(x - y) for x, y in zip(a.get("prompt_logprobs", []), b.get("prompt_logprobs", []), strict=True)]
        same = len(os.path.commonprefix([a["tokens"], b["tokens"]]))
        gaps += [abs(x - y) for x, y in zip(a["logprobs"][: same + 1], b["logprobs"], strict=False)]
    return fmean(gaps)


@pytest.mark.parametrize(
    ("name", "ranks", "kind"),
    [
        *((name, 2, kind) for name in ("v2", "v3 fp8 blocks", "v32 nvfp4", "v4 nvfp4") for kind in ("tp", "ep dp")),
        *(("v3 fp8", 4, kind) for kind in ("tp", "ep", "ep dp")),
        *((name, 4, kind) for name in ("v3 nvfp4", "v4 fp4") for kind in ("ep", "dp")),
        ("v4 fp4", 4, "tp"),
        ("v32", 8, "tp"),
        ("v32", 8, "ep dp"),
        ("v4", 8, "tp"),
        ("v3 fp8 blocks", 2, "ep"),
        ("v3 fp8 blocks", 2, "dp"),
        ("v3 fp8 blocks", 5, "dp"),
        ("v2", 3, "ep dp"),
        ("llama", 2, "tp"),
        ("llama", 4, "tp"),
        ("qwen2", 2, "tp"),
    ],
)
def test_ranks_answer_as_one_does(answers, name, ranks, kind):
    got, want = answers(name, *layout(ranks, kind)), answers(name, "--mtp", 0)
    assert mean_gap(got, want) < TOLERANCE
    if DEVICE == "cpu":
        assert [reply["tokens"] for reply in got] == [reply["tokens"] for reply in want]


@pytest.mark.parametrize("name", ["v32", "v4"])
@pytest.mark.parametrize("kind", ["tp", "ep dp"])
def test_ranks_draft_what_one_does(folders, name, kind):
    """Drafts share the noise of the samples that check them, so at a high temperature even these models accept some."""
    requests = [{**request, "max_tokens": 24, "temperature": 3, "seed": 5} for request in REQUESTS[1:4]]
    runs = []
    for flags in ([], layout(2, kind)):
        with serve(folders(name), *EXACT_FLAGS, *SMALL, "--mtp", 3, *flags) as daemon:
            runs.append([(reply["tokens"], reply["usage"]["accepted_tokens"]) for reply in daemon.batch(requests)])
    assert all(sum(accepted for _, accepted in run) > 10 for run in runs)
    assert runs[0] == runs[1] or DEVICE != "cpu"


def test_heads_that_cross_scale_blocks_are_widened(answers):
    assert mean_gap(answers("v3 fp8", *layout(8, "tp")), answers("v3 fp8", "--mtp", 0)) < max(TOLERANCE, 0.02)


@pytest.mark.parametrize("kind", ["tp", "ep dp"])
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("v2", ("--quantize", "fp8")),
        ("v2", ("--quantize", "nvfp4")),
        ("v3 fp8", ("--activations", "fp8")),
        ("v3 nvfp4", ("--activations", "nvfp4")),
    ],
)
def test_rounding_costs_ranks_no_more_than_it_costs_one(answers, name, flags, kind):
    exact = answers(name, "--mtp", 0)
    alone = mean_gap(answers(name, *flags), exact)
    assert 0 < mean_gap(answers(name, *flags, *layout(2, kind)), exact) < 1.5 * alone


def io_count(pid, name):
    return int(re.search(rf"{name}: (\d+)", Path(f"/proc/{pid}/io").read_text())[1])


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's libraries read files too")
@pytest.mark.parametrize(("kind", "part"), [("tp", 0.55), ("ep", 0.4)])
def test_a_rank_reads_only_its_rows(tmp_path, kind, part):
    """Those are all the rows of a down projection that is divided by columns, and a quarter of everything else."""
    folder = checkpoints.write(tmp_path, "deepseek_v2", moe_intermediate_size=1024, intermediate_size=4096)
    with serve(folder, *layout(4, kind), "--synthetic-weights") as daemon:
        besides_weights = io_count(daemon.process.pid, "rchar")  # the fingerprint, the config and the runtime's files
    with serve(folder, *layout(4, kind)) as daemon:
        size = (folder / "model.safetensors").stat().st_size
        assert 0 < io_count(daemon.process.pid, "rchar") - besides_weights < part * size


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v3_fp8", "deepseek_v3_nvfp4", "deepseek_v4_fp4"])
def test_a_rank_reads_slabs_and_uploads_scales_together(tmp_path, family):
    """Each expert's down projection has 1,024 rows, of which a rank takes half the columns."""
    config = (checkpoints.FAMILIES | checkpoints.V4_FAMILIES)[family] | {"num_nextn_predict_layers": 0}
    config |= {"hidden_size": 1024, "moe_intermediate_size": 256, "num_hash_layers": 0}
    layers = config["num_hidden_layers"] - config.get("first_k_dense_replace", 0)

    def counts(experts):
        (folder := tmp_path / str(experts)).mkdir()
        large_checkpoints.write(folder, config | {"n_routed_experts": experts})
        before = io_count("self", "syscr")  # it includes the children that have ended
        done = subprocess.run([BUILD / "bench/loader", folder, DEVICE, "1", "2"], stdout=subprocess.PIPE, check=True)
        return io_count("self", "syscr") - before, json.loads(done.stdout)["uploads"]

    (few_reads, few_uploads), (reads, uploads) = counts(8), counts(24)
    matrices = 3 * layers * (24 - 8)
    assert matrices <= reads - few_reads <= 5 * matrices  # values, scales and NVFP4's two scalars
    assert uploads - few_uploads == matrices


def test_a_value_that_is_not_finite_is_found_among_ranks(tmp_path):
    damaged = checkpoints.Checkpoint.make("deepseek_v3")
    tensor = damaged.tensors["model.layers.1.mlp.shared_experts.up_proj.weight"]
    tensor.data = b"\xc0\x7f" + tensor.data[2:]
    damaged.save(tmp_path)
    with serve(tmp_path, "--check-finite", *layout(2, "ep dp")) as daemon:
        daemon.try_batch([greedy(PROMPTS[0], 2)])
        assert "layer 1, mlp.shared_experts.gate_proj and up_proj" in daemon.log()


@pytest.mark.parametrize(
    ("kind", "left_out"),
    [
        ("tp", {"all-reduce": 5, "all-gather": 2}),
        ("ep dp", {"all-gather": 1, "reduce-scatter": 1}),
    ],
)
def test_one_rank_counts_what_it_leaves_out(folders, kind, left_out):
    flags = ["--tp", 8, *(["--ep", 8, "--dp-attention"] if "dp" in kind else [])]
    with serve(folders("v2"), "--synthetic-weights", "--one-rank", *SMALL, *flags) as daemon:
        assert all(len(reply["tokens"]) >= 3 for reply in daemon.batch(REQUESTS))
        assert {name: int(count) for count, name in re.findall(r"(\d+) x ([a-z-]+),", daemon.log())} == left_out


@pytest.mark.parametrize(
    ("name", "flags", "reason"),
    [
        ("v2", "--tp 3", "--tp 3 does not divide the model's 8 attention heads; --dp-attention divides no heads"),
        ("v2", "--tp 16 --ep 16 --dp-attention", "--ep 16 is more than the model's 8 routed experts"),
        ("v4 nvfp4", "--tp 4", "--tp 4 does not divide the model's 2 groups of heads"),
        ("llama", "--tp 2 --ep 2", "--ep needs a model with experts"),
        ("llama", "--tp 2 --dp-attention", "--dp-attention needs a model with experts"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_the_reason(folders, tmp_path, name, flags, reason):
    daemon = ("latentd", "--config", os.devnull, "--socket", tmp_path / "socket", "--device", "cpu", "--model")
    for line in (daemon, ("latent-model", "inspect")):
        done = call(*line, folders(name), *flags.split())
        assert done.returncode == 1
        assert reason in done.stderr


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the published configs are not here")
def test_inspect_lists_the_layouts_that_fit():
    facts = json.loads(call("latent-model", "inspect", PUBLISHED / "deepseek-r1", "--json").stdout)
    fits = {entry["flags"]: entry for entry in facts["layouts"] if entry["card"] == "H200"}
    assert list(fits) == ["--tp 8", "--tp 8 --ep 8", "--tp 8 --ep 8 --dp-attention", "--tp 8 --dp-attention"]
    divided, apart = fits["--tp 8"], fits["--tp 8 --ep 8 --dp-attention"]
    assert 1 < 8 * divided["device_weight_bytes"] / facts["weight_bytes"] < 1.02
    assert divided["kv_tokens"] == divided["kv_tokens_per_gpu"]
    assert apart["kv_tokens"] == 8 * apart["kv_tokens_per_gpu"] > 5 * divided["kv_tokens"]

    words = call("latent-model", "inspect", PUBLISHED / "deepseek-r1", "--tp", 8, "--ep", 8).stdout
    assert re.search(
        r"H100 +--tp 8 --ep 8 --quantize nvfp4 .*\n +H200 +--tp 8 --ep 8 +80\.\d+ GiB +about \d+k tokens\n +B200", words
    )
