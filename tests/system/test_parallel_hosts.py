"""Several hosts, played by daemons that meet over loopback."""

import contextlib
import os
import re
import select
import shutil
import signal
import socket
import struct
import tempfile
import time
from pathlib import Path

import pytest
from harness import DEVICE, PATIENCE_SECONDS, Daemon, call, command, greedy, launch, serve, wait_until
from manager import manage
from ranks import (
    ONE_THREAD,
    SMALL,
    TEXT,
    assert_like_plain,
    await_gone,
    devices,
    layout,
    listening_addresses,
    make_model,
    rank_pids,
    varied_requests,
)

SECRET = "correct horse battery staple"
PER_HOST = 2 if DEVICE == "cpu" else 1


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("model"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def write_secret(path, text):
    path.write_text(text)
    path.chmod(0o600)
    return path


class Cluster:
    def __init__(self, model, folder, daemons):
        self.model, self.daemons = model, daemons
        self.port = free_port()
        self.secret = write_secret(folder / "secret", SECRET + "\n")
        self.layout = layout("tp", 2 * PER_HOST)

    def flags(self, index):
        hosts = ("--hosts", 2, "--host-index", index, "--coordinator", f"127.0.0.1:{self.port}")
        return ("--model", self.model, *SMALL, "--mtp", 1, *devices(PER_HOST, index * PER_HOST), *self.layout, *hosts)

    def start(self, index, *flags):
        daemon = launch(*self.flags(index), "--secret-file", self.secret, *flags, env=ONE_THREAD)
        return self.daemons.enter_context(daemon)

    def start_both(self):
        first, second = self.start(0), self.start(1)
        first.wait_for_status(ready=True)
        return first, second


@pytest.fixture
def cluster(model, tmp_path):
    with contextlib.ExitStack() as daemons:
        yield Cluster(model, tmp_path, daemons)


def await_line(daemon, words):
    wait_until(lambda: words in daemon.log() or daemon.process.poll() is not None, f"the log says '{words}'")
    assert words in daemon.log()


def refusal(daemon):
    """The whole log, since a thread or a rank that is still loading may add a line after the reason."""
    assert daemon.process.wait(PATIENCE_SECONDS) == 1
    return daemon.log()


@pytest.mark.parametrize("kind", ["tp", "dp", None])
def test_two_hosts_serve_as_one(cluster, model, tmp_path, kind):
    cluster.layout = layout(kind, 2 * PER_HOST) if kind else ()
    # The second host comes first, has the model elsewhere, and takes the secret from systemd.
    credentials = {"CREDENTIALS_DIRECTORY": str(tmp_path), **ONE_THREAD}
    copy = shutil.copytree(model, tmp_path / "copy")
    second = cluster.daemons.enter_context(launch(*cluster.flags(1), "--model", copy, env=credentials))
    await_line(second, "waiting for the coordinator")
    first = cluster.start(0)
    assert first.wait_for_status(ready=True)["hosts"] == 2
    assert kind or "no layout was given; chose --tp 2" in first.log()
    replies = first.batch(varied_requests())
    others = [*rank_pids(first.process.pid).values(), *rank_pids(second.process.pid).values()]
    assert f"0100007F:{cluster.port:04X}" not in listening_addresses([first.process.pid])
    first.stop()
    assert second.process.wait(PATIENCE_SECONDS) == 0
    await_gone(others)
    with serve(model, *SMALL, *devices(1), "--mtp", 0, env=ONE_THREAD) as plain:
        assert_like_plain(plain, varied_requests(), replies)


@pytest.mark.parametrize("kind", ["tp", "dp"])
def test_each_host_keeps_its_part_of_the_prefix_cache_through_a_sleep(cluster, tmp_path, kind):
    cluster.layout = layout(kind, 2 * PER_HOST)
    first, _ = (cluster.start(i, "--kv-disk", tmp_path / "kv", "--kv-disk-size", 16 + i) for i in (0, 1))
    first.wait_for_status(ready=True)
    requests = [greedy(TEXT[start : start + 70], 4) for start in range(2 * PER_HOST)]
    first.batch(requests, 1)
    hits = first.batch(requests, 1)
    for name in ("sleep", "wake"):
        assert call("latent", name, "--socket", first.socket).returncode == 0
    assert first.batch(requests, 1) == hits
    assert first.status()["kv_disk"]["hit_tokens"] == 64 * len(requests)
    assert sorted(path.name for path in (tmp_path / "kv").iterdir()) == ["prefix-cache.0", "prefix-cache.1"]


def test_a_host_that_differs_is_refused_with_the_reason_and_harms_nothing(cluster, tmp_path):
    first = cluster.start(0)
    await_line(first, "waiting at")
    assert f"0100007F:{cluster.port:04X}" in listening_addresses([first.process.pid])
    reasons = {
        "secret is not the coordinator's": ("--secret-file", write_secret(tmp_path / "other", SECRET.upper())),
        "--max-batch is 4 on the coordinator, but 5 on the joining host": ("--max-batch", 5),
        "--quantize is off on the coordinator, but fp8 on": ("--quantize", "fp8"),
        "the hash of the model's weights is": ("--model", make_model(tmp_path / "retrained", seed=1)),
        "the hash of the model's config is": ("--model", make_model(tmp_path / "v2", "deepseek_v2")),
    }
    for reason, flags in reasons.items():
        assert reason in refusal(cluster.start(1, *flags))
        await_line(first, reason)
    with socket.create_connection(("127.0.0.1", cluster.port)) as stranger:
        stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
        await_line(first, "did not answer as this version of latentd does")
    assert not first.status()["ready"]
    cluster.start(1)
    first.wait_for_status(ready=True)


def test_a_short_or_missing_secret_stops_the_start(cluster, tmp_path):
    assert "16 to 4096 bytes" in refusal(cluster.start(0, "--secret-file", write_secret(tmp_path / "short", "abc")))
    assert "cannot open the secret" in refusal(cluster.start(1, "--secret-file", tmp_path / "absent"))


def challenge(version):
    return struct.pack("=II16sI32x", 0, 52, b"latentd ranks", version)


def test_a_coordinator_of_another_version_is_named(cluster):
    with socket.create_server(("127.0.0.1", cluster.port)) as server:
        server.settimeout(PATIENCE_SECONDS)
        second = cluster.start(1)
        with server.accept()[0] as connection:
            connection.sendall(challenge(999))
            assert "the coordinator speaks version 999" in refusal(second)


def test_the_secret_is_not_sent_and_a_recorded_application_is_worthless(cluster):
    first = cluster.start(0)
    await_line(first, "waiting at")
    with socket.create_server(("127.0.0.1", 0)) as relay, socket.create_connection(("127.0.0.1", cluster.port)) as up:
        relay.settimeout(PATIENCE_SECONDS)
        question = up.recv(len(challenge(0)), socket.MSG_WAITALL)
        up.close()
        second = cluster.start(1, "--coordinator", f"127.0.0.1:{relay.getsockname()[1]}")
        with relay.accept()[0] as down:
            down.sendall(question)
            head = down.recv(8, socket.MSG_WAITALL)
            application = head + down.recv(struct.unpack("=II", head)[1], socket.MSG_WAITALL)
            # Nor does a verdict convince that lacks the proof.
            down.sendall(struct.pack("=II580x", 2, 580))
            assert "secret is not the coordinator's" in refusal(second)
    assert b"--tp=" in application
    assert SECRET.encode() not in application
    with socket.create_connection(("127.0.0.1", cluster.port)) as again:
        select.select([again], [], [], PATIENCE_SECONDS)
        again.sendall(application)
        await_line(first, "its secret is not the coordinator's")


def test_a_stop_while_waiting_is_orderly(cluster):
    for index, words in enumerate(["waiting at", "waiting for the coordinator"]):
        daemon = cluster.start(index)
        await_line(daemon, words)
        others = rank_pids(daemon.process.pid).values()
        daemon.stop()
        await_gone(others)


@pytest.mark.parametrize("killed", [0, 1])
def test_when_a_host_dies_the_other_ends(cluster, killed):
    daemons = cluster.start_both()
    others = [pid for daemon in daemons for pid in rank_pids(daemon.process.pid).values()]
    daemons[killed].process.kill()
    assert ("on host 1, has gone" if killed else "the coordinator's log has the cause") in refusal(daemons[1 - killed])
    await_gone(others)


def test_a_failure_to_load_on_another_host_reaches_the_coordinators_log(cluster, model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    second = cluster.start(1, "--model", copy)
    await_line(second, "waiting for the coordinator")
    next(copy.glob("*.safetensors")).write_bytes(b"spoilt")
    assert re.search(r"(?m)^latentd: rank \d: .*safetensors", refusal(cluster.start(0)))
    refusal(second)


@pytest.mark.skipif(DEVICE != "cpu", reason="it needs four ranks")
def test_a_slow_load_on_one_rank_is_no_timeout(cluster):
    first = cluster.start(0, "--step-timeout", 1)
    slow = wait_until(lambda: rank_pids(first.process.pid), "rank 1 is there")[1]
    await_line(first, "waiting at")
    os.kill(slow, signal.SIGSTOP)
    await_line(cluster.start(1), "joined")
    time.sleep(2.2)
    status = first.status()
    assert (status["ready"], status["load_progress"] < 1) == (False, True)
    os.kill(slow, signal.SIGCONT)
    first.wait_for_status(ready=True, load_progress=1)


def test_each_host_keeps_its_ranks_memory_across_a_restart(cluster):
    with contextlib.ExitStack() as stack:
        folders = [Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="latent-"))) for _ in range(2)]
        first, second = managers = [stack.enter_context(manage(folder)) for folder in folders]
        for cached in (0, 128):
            for index, manager in enumerate(managers):
                flags = ("--config", os.devnull, *cluster.flags(index), "--secret-file", cluster.secret)
                manager.start(command("latentd", *flags), ONE_THREAD)
            second.wait_for("READY=1")
            first.wait_for("READY=1")
            (reply,) = Daemon(None, first.socket, first.log_path).batch([greedy(TEXT[:140], 2)])
            assert reply["usage"]["cached_tokens"] == cached
            assert second.log().count("reusing the kept weights") == (PER_HOST if cached else 0)
            assert (first.end(signal.SIGTERM), second.end(None)) == (0, 0)
