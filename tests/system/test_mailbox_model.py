"""Spin searches every interleaving of the peer-memory protocol in tests/models/mailbox.pml."""

import shutil
import subprocess
from pathlib import Path

import pytest

MODEL = Path(__file__).resolve().parents[1] / "models" / "mailbox.pml"


def verify(folder, *definitions):
    if not shutil.which("spin"):
        pytest.skip("spin is not installed")
    shutil.copy(MODEL, folder)
    for command in (["spin", *definitions, "-a", MODEL.name], ["cc", "-O1", "-w", "-DSAFETY", "-o", "pan", "pan.c"]):
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return subprocess.run(["./pan"], cwd=folder, check=True, capture_output=True, text=True).stdout


def test_no_word_is_overwritten_unread_and_no_rank_waits_for_ever(tmp_path):
    report = verify(tmp_path)
    assert "errors: 0" in report
    assert "Search not completed" not in report
    assert "max search depth too small" not in report


@pytest.mark.parametrize("flaw", ["-DBUFFERS=1", "-DPRESENCE=0"])
def test_the_model_finds_a_flawed_protocol(tmp_path, flaw):
    assert "assertion violated" in verify(tmp_path, flaw)
