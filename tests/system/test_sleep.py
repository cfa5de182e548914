"""`latent sleep`, `latent wake` and --idle-sleep."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from harness import DEVICE, PATIENCE_SECONDS, Daemon, call, command, greedy, json_lines, serve
from ranks import ONE_THREAD, TEXT, devices, layout, make_model, rank_pids

REQUEST = greedy(TEXT[:265], 6)
FLAGS = ("--kv-tokens", 4096, "--max-batch", 2, "--kv-host-memory", 64, "--mtp", 1)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


def order(daemon, name):
    done = call("latent", name, "--socket", daemon.socket)
    assert (done.returncode, done.stderr) == (0, ""), daemon.log()
    assert daemon.status()["asleep"] == (name == "sleep")


def outcome(daemon):
    (reply,) = daemon.batch([REQUEST])
    return reply["usage"]["cached_tokens"], reply["tokens"], reply["logprobs"]


@pytest.mark.parametrize(
    ("family", "kind"), [("deepseek_v3", None), ("deepseek_v4", None), ("deepseek_v3", "tp"), ("deepseek_v3", "dp")]
)
def test_asleep_it_holds_no_device_memory_and_keeps_its_cache(manager, tmp_path, family, kind):
    ranks = (*devices(2), *layout(kind, 2)) if kind else ("--device", DEVICE)
    line = command("latentd", "--config", os.devnull, "--model", make_model(tmp_path, family), *FLAGS, *ranks)
    manager.start(line, ONE_THREAD)
    manager.wait_for("READY=1")
    daemon, stored = Daemon(None, manager.socket, manager.log_path), manager.names()
    outcome(daemon)
    hit = outcome(daemon)
    assert hit[0] == 256
    for _ in range(2):
        order(daemon, "sleep")
        assert manager.names() == ["kv-host"] and daemon.status()["device_bytes_used"] == 0
        for pid in (manager.pid, *rank_pids(manager.pid).values()):
            assert "latentd-memory" not in Path(f"/proc/{pid}/maps").read_text()
        (refused,) = daemon.try_batch([REQUEST])
        assert refused["error"]["code"] == "unavailable" and "latent wake" in refused["error"]["message"]
        order(daemon, "sleep")
        order(daemon, "wake")
        order(daemon, "wake")
        assert manager.names() == stored and outcome(daemon) == hit
    assert daemon.status()["kv_host"]["hit_tokens"] == 2 * 256

    assert manager.end(signal.SIGTERM) == 0
    manager.start(line, ONE_THREAD)
    manager.wait_for("READY=1")
    assert "reusing the kept weights" in manager.log() and "reusing the kept prefix cache" in manager.log()
    order(daemon, "sleep")
    assert manager.end(signal.SIGTERM) == 0
    assert manager.names() == ["kv-host"]


def test_a_request_ends_an_idle_sleep_but_not_an_ordered_one(model):
    with serve(model, *FLAGS, "--idle-sleep", 1) as daemon:
        first = outcome(daemon)
        daemon.wait_for_status(asleep=True)
        assert outcome(daemon)[:1] == (256,) and first[0] == 0
        daemon.wait_for_status(asleep=True)
        order(daemon, "sleep")
        assert "error" in daemon.try_batch([REQUEST])[0]
        assert "asleep" in call("latent", "status", "--socket", daemon.socket).stdout


def test_without_a_host_tier_it_wakes_with_an_empty_cache(model):
    with serve(model, *FLAGS, "--kv-host-memory", 0) as daemon:
        first = outcome(daemon)
        order(daemon, "sleep")
        order(daemon, "wake")
        assert outcome(daemon) == first


def test_requests_that_outlast_the_drain_fail_and_their_connection_stays(model):
    with serve(model, *FLAGS, "--kv-tokens", 16384) as daemon:
        line = command("latent", "batch", "--socket", daemon.socket, "--concurrency", 200)
        with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as client:
            client.stdin.write(json_lines([greedy(TEXT[:3], 400)] * 200))
            client.stdin.flush()
            daemon.wait_for(lambda status: status["running"] and status["requests"] == 200, "all have arrived")
            order(daemon, "sleep")
            order(daemon, "wake")
            *_, cut, last = client.communicate(json_lines([REQUEST]), PATIENCE_SECONDS)[0].splitlines()
        assert "latent wake" in json.loads(cut)["error"]["message"] and len(json.loads(last)["tokens"]) == 6


def test_it_does_not_wake_with_other_weights(manager, model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    manager.start(command("latentd", "--config", os.devnull, "--model", folder, "--device", DEVICE, *FLAGS))
    daemon = Daemon(None, manager.socket, manager.log_path)
    order(daemon, "sleep")
    make_model(folder, seed=1)
    done = call("latent", "wake", "--socket", manager.socket)
    assert done.returncode == 1 and "the model's files changed" in done.stderr
    assert manager.end(None) == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="it needs root, to be another user")
def test_other_users_may_not(model):
    with serve(model, *FLAGS) as daemon:
        daemon.socket.parent.chmod(0o755)
        daemon.socket.chmod(0o666)
        program = shutil.copy(command("latent")[0], daemon.socket.parent)
        for name in ("sleep", "wake"):
            done = subprocess.run(
                [program, name, "--socket", daemon.socket], user=65534, capture_output=True, text=True, check=False
            )
            assert done.returncode == 1 and "only root and latentd's own user" in done.stderr
        assert not daemon.status()["asleep"]
