"""Restarts and crashes, under a stand-in for systemd and its descriptor store."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess

import parrot
import pytest
from harness import DEVICE, PATIENCE_SECONDS, TOLERANCE, Daemon, call, command, greedy, json_lines, wait_until
from terminal import PROMPT, on_terminal

WEIGHTS = ["weights", "weights-description"]
POOL = ["kv-pool", "kv-pool-description"]
REQUEST = greedy([i * 7 % 200 for i in range(150)], 8)


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    return parrot.write(tmp_path_factory.mktemp("endless"), ["again ", "and "], endless=True)


def launch(manager, model, *flags, env=None):
    defaults = ("--config", os.devnull, "--device", DEVICE, "--kv-tokens", 16384, "--max-batch", 4)
    defaults += ("--kv-host-memory", 0)  # test_tiers.py has what host memory keeps
    manager.start(command("latentd", *defaults, "--model", model, *flags), env)


def start(manager, model, *flags, env=None):
    """Returns whether the weights were reused."""
    launch(manager, model, *flags, env=env)
    manager.wait_for("READY=1")
    reused = "reusing the kept weights" in manager.log()
    assert reused != any("Loading weights" in line for line in manager.heard)
    return reused


def ask(manager, request=REQUEST):
    return Daemon(None, manager.socket, manager.log_path).batch([request])[0]


def assert_same(reply, first):
    assert reply["logprobs"][0] == pytest.approx(first["logprobs"][0], abs=TOLERANCE)
    assert DEVICE != "cpu" or reply["tokens"] == first["tokens"]


def test_a_restart_keeps_the_weights_and_the_prefix_cache(manager, checkpoint):
    assert not start(manager, checkpoint)
    first = ask(manager)
    for _ in range(5):  # more than --crash-reuses
        assert manager.names() == WEIGHTS
        assert manager.end(signal.SIGTERM) == 0
        assert manager.names() == POOL + WEIGHTS
        assert start(manager, checkpoint)
        ask(manager, greedy([5] * 200, 2))
        again = ask(manager)
        assert again["usage"]["cached_tokens"] == 128
        assert_same(again, first)
    assert ask(manager, {**REQUEST, "tenant": "other"})["usage"]["cached_tokens"] == 0


def test_a_crash_keeps_the_weights_alone(manager, checkpoint):
    start(manager, checkpoint)
    first = ask(manager)
    manager.end(signal.SIGTERM)
    start(manager, checkpoint)
    manager.end(signal.SIGKILL)
    assert manager.names() == WEIGHTS
    assert start(manager, checkpoint)
    again = ask(manager)
    assert again["usage"]["cached_tokens"] == 0
    assert_same(again, first)


@pytest.mark.parametrize("reuses", [0, 2])
def test_weights_outlive_only_so_many_crashes(manager, checkpoint, reuses):
    reused = []
    for _ in range(2 * (reuses + 1)):
        reused.append(start(manager, checkpoint, "--crash-reuses", reuses))
        manager.end(signal.SIGKILL)
        assert manager.names() == WEIGHTS
    assert reused == 2 * ([False] + reuses * [True])


@pytest.mark.parametrize(
    ("flags", "keeps_weights"),
    [
        (("--quantize", "fp8"), False),
        (("--kernels", "portable"), False),
        (("--synthetic-weights",), False),
        (("--kv-dtype", "bf16"), True),
        (("--kv-tokens", 8192), True),
        (("--prefix-cache", "off"), True),
    ],
)
def test_a_changed_option_drops_what_it_shapes(manager, checkpoint, flags, keeps_weights):
    start(manager, checkpoint)
    ask(manager)
    manager.end(signal.SIGTERM)
    assert start(manager, checkpoint, *flags) == keeps_weights
    assert ask(manager)["usage"]["cached_tokens"] == 0
    assert manager.names() == WEIGHTS


@pytest.mark.parametrize("pattern", ["*.safetensors", "config.json"])
def test_a_file_rewritten_in_place_with_its_old_time_is_noticed(manager, checkpoint, tmp_path, pattern):
    model = shutil.copytree(checkpoint, tmp_path / "model")
    start(manager, model)
    ask(manager)
    manager.end(signal.SIGTERM)
    path = next(model.glob(pattern))
    before = path.stat()
    path.write_bytes(path.read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not start(manager, model)
    assert "dropping the kept weights: the checkpoint" in manager.log()
    assert ask(manager)["usage"]["cached_tokens"] == 0


@pytest.mark.parametrize("damage", ["version", "no description", "no memory", "other memory", "other names"])
def test_a_store_that_makes_no_sense_is_replaced(manager, checkpoint, damage):
    start(manager, checkpoint)
    first = ask(manager)
    manager.end(signal.SIGKILL)
    if damage == "version":
        os.pwrite(dict(manager.store)["weights-description"], b"latentd kept 9", 0)
    elif damage == "other names":
        manager.store[:] = [("later-" + name, fd) for name, fd in manager.store]
    else:
        manager.remove("weights-description" if damage == "no description" else "weights")
    if damage == "other memory":
        manager.store.append(("weights", os.memfd_create("empty")))
    assert not start(manager, checkpoint)
    assert manager.names() == WEIGHTS
    assert_same(ask(manager), first)


def test_nothing_is_sent_where_there_is_no_store(manager, checkpoint):
    start(manager, checkpoint, env={"FDSTORE": "0"})
    ask(manager)
    assert manager.end(signal.SIGTERM) == 0
    assert "FDSTORE=1" not in manager.heard


def test_the_watchdog_is_fed_when_idle_and_when_saturated(manager, endless):
    start(manager, endless, "--drain-timeout", 0, env={"WATCHDOG_USEC": "200000"})
    manager.wait_for("WATCHDOG=1", 5)
    with streaming(manager, 64):
        manager.wait_for("WATCHDOG=1", manager.heard.count("WATCHDOG=1") + 10)
        assert manager.end(signal.SIGTERM) == 0


@contextlib.contextmanager
def streaming(manager, count):
    """A client with so many long requests, once they have begun."""
    line = command("latent", "batch", "--socket", manager.socket, "--concurrency", count)
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            process.stdin.write(json_lines([{"prompt": "go", "ignore_eos": True}] * count))
            process.stdin.close()
            daemon = Daemon(None, manager.socket, manager.log_path)
            wait_until(lambda: daemon.status()["running"], "a request runs")
            yield process
        finally:
            process.kill()


def test_a_second_signal_cuts_the_drain_and_a_new_client_waits_for_the_next_process(manager, endless):
    start(manager, endless, "--drain-timeout", 1000, "--max-batch", 1)
    with streaming(manager, 200) as client:
        os.kill(manager.pid, signal.SIGTERM)
        manager.wait_for("STOPPING=1")
        line = command("latent", "chat", "--socket", manager.socket, "--max-tokens", 2, "hello")
        with subprocess.Popen(line, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True) as late:
            assert manager.end(signal.SIGTERM) == 0
            assert json.loads(client.stdout.readlines()[-1])["error"]["code"] in ("unavailable", "disconnected")
            assert start(manager, endless)
            assert late.communicate(timeout=PATIENCE_SECONDS)[0].startswith("again and")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_chat_carries_on_with_its_history(manager, tmp_path, number):
    model = parrot.write(tmp_path / "model", ["Hello, ", "world"])
    start(manager, model)
    with on_terminal("chat", "--socket", manager.socket, home=tmp_path) as terminal:
        terminal.expect(PROMPT)
        sizes = []
        for turn in range(3):
            if turn == 2:
                manager.end(number)
                launch(manager, model)
            shown = terminal.enter("one")
            assert "Hello, world" in shown
            sizes.append(int(re.search(r"prompt (\d+) tokens", shown)[1]))
        assert "reconnecting" in shown
        assert sizes[2] - sizes[1] == sizes[1] - sizes[0] > 0


def test_chat_answers_again_when_its_answer_is_cut(manager, endless, tmp_path):
    start(manager, endless, "--drain-timeout", 0)
    with on_terminal("chat", "--socket", manager.socket, home=tmp_path) as terminal:
        terminal.expect(PROMPT)
        terminal.type("go\r")
        terminal.expect("again and ")
        manager.end(signal.SIGTERM)
        launch(manager, parrot.write(tmp_path / "other", ["Hello, ", "world"]))
        terminal.expect("(?s)reconnecting.*Hello, world")
        terminal.expect(PROMPT)


def test_a_number_of_reuses_must_be_a_number(checkpoint):
    done = call("latentd", "--config", os.devnull, "--model", checkpoint, "--crash-reuses", "-1")
    assert done.returncode == 2
    assert "--crash-reuses: '-1' is not a whole number from 0" in done.stderr
