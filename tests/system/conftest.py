"""Fixtures for tests of the built programs. LATENT_TEST_DEVICE=cuda runs them on a GPU."""

import sys
import tempfile
from pathlib import Path

import pytest
from harness import serve

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import checkpoints  # noqa: E402
from manager import manage  # noqa: E402


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a small random DeepSeek checkpoint with a tokenizer. Tests must not change it."""
    folder = tmp_path_factory.mktemp("checkpoint")
    checkpoints.write(folder)
    return folder


@pytest.fixture(scope="session")
def daemon(checkpoint):
    """One harness.Daemon with default flags, shared by all tests. For other flags, use harness.serve."""
    with serve(checkpoint) as running:
        yield running


@pytest.fixture
def manager():
    """A stand-in for systemd."""
    with tempfile.TemporaryDirectory(prefix="latent-") as folder, manage(Path(folder)) as opened:
        yield opened
