"""The default model, for the few tests that need real weights."""

from pathlib import Path

import pytest

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download():
    """Its folder; the test is skipped without it."""
    hub = pytest.importorskip("huggingface_hub")
    files = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    try:
        return Path([hub.hf_hub_download(REAL_MODEL, file) for file in files][0]).parent
    except OSError as error:
        pytest.skip(f"{REAL_MODEL} cannot be downloaded: {error}")
