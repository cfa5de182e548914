"""The stages of a start, and what a first start on a real host meets: Fabric Manager, NCCL and the build's targets."""

import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from harness import BUILD, DEVICE, PATIENCE_SECONDS, ROOT, command, greedy, launch, serve, wait_until
from ranks import ONE_THREAD, TEXT, make_model, rank_pids, spread

STAND_INS = ROOT / "tests" / "stand_ins"
LOADING = ["reading the checkpoint's headers", "allocating memory", "loading the weights", "warming up"]
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="it needs a GPU: set LATENT_TEST_DEVICE=cuda")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


def run(*line):
    done = subprocess.run(list(map(str, line)), capture_output=True, text=True, timeout=PATIENCE_SECONDS, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def build_library(name, path):
    run("cc", "-D_GNU_SOURCE", "-shared", "-fPIC", STAND_INS / name, "-o", path)
    return str(path)


def start(manager, model, *flags):
    manager.start(command("latentd", "--config", os.devnull, "--model", model, *flags), ONE_THREAD)


def stages(log, prefix=""):
    return re.findall(rf"(?m)^latentd: {prefix}start: (.*) took \d+\.\d\d s$", log)


def test_every_rank_logs_each_stage_and_each_extends_the_timeout(manager, model):
    start(manager, model, *spread("tp"))
    manager.wait_for("READY=1")
    for prefix in ("", "rank 1: "):
        found = stages(manager.log(), prefix)
        assert found[:2] == ["finding the model", "opening the device"] and found[-1] == "all stages"
        assert [stage for stage in found if stage in LOADING] == LOADING
        connected = found.index("connecting the ranks" if DEVICE == "cpu" else "trying an all-reduce")
        assert connected < found.index("loading the weights")
    heard = "\n".join(manager.heard)
    for stage in stages(manager.log())[:-1]:
        assert re.search(rf"STATUS=Starting: {re.escape(stage)} for \d+ s.*\nEXTEND_TIMEOUT_USEC=600000000", heard)
    assert "Starting" not in heard.partition("READY=1")[2]


def test_the_weights_are_stored_before_the_warm_up(manager, model):
    start(manager, model, "--device", DEVICE, "--kv-tokens", 1024, "--max-batch", 1)
    manager.wait_for("READY=1")
    assert "FDNAME=weights-description" in "\n".join(manager.heard).partition("Starting: warming up")[0]
    assert "warming up" in stages(manager.log())


def test_a_stuck_start_names_its_stage_and_its_rank_meanwhile(manager, model, tmp_path):
    """A pipe in place of a file holds rank 0, and then a signal holds rank 1."""
    shutil.copy(model / "config.json", tmp_path)
    os.mkfifo(tmp_path / "generation_config.json")
    start(manager, tmp_path, "--synthetic-weights", *spread("tp"))

    def await_status(pattern):
        wait_until(lambda: any(re.fullmatch(f"STATUS=Starting: {pattern}", line) for line in manager.heard), pattern)

    await_status(r"reading the tokenizer for [1-9]\d* s; rank 1: waiting for the layout for [1-9]\d* s")
    rank = rank_pids(manager.pid)[1]
    os.kill(rank, signal.SIGSTOP)
    (tmp_path / "generation_config.json").write_text("{}")
    stuck = r"(connecting the ranks|starting NCCL \S+) for [1-9]\d* s; rank 1: waiting for the layout for \d+ s"
    await_status(stuck)
    extensions = manager.heard.count("EXTEND_TIMEOUT_USEC=600000000")
    wait_until(lambda: re.search(f"start: still {stuck}", manager.log()), "the log names the stage")
    assert manager.heard.count("EXTEND_TIMEOUT_USEC=600000000") == extensions
    os.kill(rank, signal.SIGCONT)
    manager.wait_for("READY=1")


def test_a_failed_start_names_its_stage(manager, model, tmp_path):
    shutil.copytree(model, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    start(manager, tmp_path / "model", "--device", DEVICE)
    assert manager.end(None) == 1
    assert "start: reading the checkpoint's headers was given up after" in manager.log()


@pytest.mark.parametrize("ending", ["ready", "needs a new process", "stopped"])
def test_a_start_waits_for_fabric_manager(model, tmp_path, ending):
    if "libcublas" not in run("readelf", "--dynamic", BUILD / "bin" / "latentd"):
        pytest.skip("this build has no CUDA")
    build_library("libcuda.c", tmp_path / "libcuda.so.1")
    path = f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    env = {"LD_LIBRARY_PATH": path, "FABRIC_READY": str(tmp_path / "ready")}
    env |= {"KEEPS_ANSWER": "1"} if ending == "needs a new process" else {}
    with launch("--model", model, "--kv-tokens", 1024, env=env) as daemon:
        wait_until(lambda: "error 802" in daemon.log(), "it says why it waits")
        assert not daemon.status()["ready"]
        if ending != "stopped":
            (tmp_path / "ready").touch()
        if ending == "needs a new process":
            assert daemon.process.wait(PATIENCE_SECONDS) == 1
            assert "Fabric Manager is ready now" in daemon.log()
            return
        if ending == "ready":
            daemon.wait_for_status(ready=True)  # on the CPU, since the stand-in has no GPU
            assert "waiting for NVIDIA's Fabric Manager" in stages(daemon.log())
        daemon.stop()


@needs_gpu
def test_nccl_starts_again_without_nvls(model, tmp_path, monkeypatch):
    monkeypatch.delenv("NCCL_NVLS_ENABLE", raising=False)
    request = greedy(TEXT[:70], 8)
    with serve(model, *spread("tp")) as daemon:
        expected = daemon.batch([request])[0]["tokens"]
        assert "without NVLS" not in daemon.log()
    with serve(model, *spread("tp"), env={"LD_PRELOAD": build_library("break_nccl.c", tmp_path / "b.so")}) as daemon:
        assert daemon.batch([request])[0]["tokens"] == expected
        assert "NCCL did not start on rank 1" in daemon.log()
        assert all("starting NCCL without NVLS" in stages(daemon.log(), prefix) for prefix in ("", "rank 1: "))


@needs_gpu
@pytest.mark.parametrize("target", ["compute_90a,code=sm_90a", "compute_90,code=sm_90", "compute_80,code=compute_80"])
def test_hopper_takes_its_kernels_only_if_the_build_has_them(tmp_path, target):
    """Only the file that asks is compiled for the target; the rest is the build under test."""
    nvcc = (BUILD / "settings" / "CUDA_COMMAND").read_text().split()[0]
    if (
        not shutil.which(nvcc)
        or run(*"nvidia-smi -i 0 --query-gpu=compute_cap --format=csv,noheader".split()) != "9.0\n"
    ):
        pytest.skip("it needs nvcc and a Hopper GPU")
    cublas = Path((BUILD / "settings" / "CUBLAS").read_text().strip())
    sources = (ROOT / "kernels/cuda/runtime/backend.cu", STAND_INS / "open_gpu.c")
    archives = (BUILD / f"obj/{name}.a" for name in ("kernels", "select", "base"))
    libraries = (*archives, f"-Xlinker={cublas},-rpath,{cublas.parent}")
    run(nvcc, f"-I{ROOT}", f"-gencode=arch={target}", *sources, *libraries, "-o", tmp_path / "open_gpu")
    shown = run(tmp_path / "open_gpu")
    if "90a" in target:
        assert shown == "default; tuned kernels; \n"
    else:
        assert shown.startswith("portable; portable kernels; this build has no sm_90a code")
