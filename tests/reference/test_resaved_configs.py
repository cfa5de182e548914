"""A config that transformers has loaded and saved again describes the same model."""

import json
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS), str(TESTS / "system")]

from checkpoints import FAMILIES, SPARSE_FAMILIES, V4_FAMILIES, write  # noqa: E402
from harness import call, greedy, serve  # noqa: E402

transformers = pytest.importorskip("transformers")

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024, "attn_factor": 0.878}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CASES = [(family, {}) for family in FAMILIES | SPARSE_FAMILIES | V4_FAMILIES]
CASES += [("qwen3", {"rope_scaling": YARN})]
CASES += [("llama", {"rope_scaling": {**LLAMA3, "original_max_position_embeddings": 64}})]


def behaviour(folder):
    prompt = [0, *(8 + i * 7 % 256 for i in range(150))]
    with serve(folder) as daemon:
        (reply,) = daemon.batch([greedy(prompt, 2, prompt_logprobs=True)])
    return reply["prompt_logprobs"], json.loads(call("latent-model", "inspect", folder, "--json").stdout)


@pytest.mark.parametrize(("family", "changes"), CASES)
def test_a_resaved_config_changes_nothing(tmp_path, family, changes):
    want = behaviour(write(tmp_path, family, **changes))
    transformers.AutoConfig.from_pretrained(tmp_path).save_pretrained(tmp_path)
    assert "rope_parameters" in json.loads((tmp_path / "config.json").read_text())
    assert behaviour(tmp_path) == want
