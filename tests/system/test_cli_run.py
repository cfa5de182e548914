"""`latent run`: the private daemon's start, and that nothing of it is left behind."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import parrot
import pytest
from harness import BUILD, DEVICE, PATIENCE_SECONDS, call, wait_until
from mock_hub import REPO, Hub
from terminal import PROMPT, on_terminal

FLAGS = ("--device", DEVICE, "--kv-tokens", 1 << 17)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return parrot.write(tmp_path_factory.mktemp("model"), ["Hello, ", "world"])


@pytest.fixture
def env(tmp_path):
    """With a TMPDIR that is short enough for a socket, and must be empty afterwards."""
    with tempfile.TemporaryDirectory() as scratch:
        yield {**os.environ, "TMPDIR": scratch, "XDG_CACHE_HOME": str(tmp_path), "XDG_STATE_HOME": str(tmp_path)}
        assert os.listdir(scratch) == []


def living_processes():
    """Their parents, by their ids."""
    found = {}
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, parent = file.read_bytes().rsplit(b")", 1)[1].split()[:2]
            if state != b"Z":
                found[int(file.parent.name)] = int(parent)
    return found


def daemon_of(process):
    [child] = wait_until(lambda: [p for p, parent in living_processes().items() if parent == process.pid], "it starts")
    return child


def lone_latent(folder):
    """A copy of `latent` with no latentd beside it."""
    return shutil.copy(BUILD / "bin/latent", folder)


def test_answers_from_a_folder(model, env):
    done = call("latent", "run", *FLAGS, model, "hi", env=env)
    assert (done.returncode, done.stdout) == (0, "Hello, world\n"), done.stderr


def test_fetches_once_and_then_works_offline(model, env):
    with contextlib.closing(Hub({file.name: file.read_bytes() for file in model.iterdir()})) as hub:
        env |= hub.env()
        hub.served_instead["tokenizer.json"] = b"broken"
        assert call("latent", "run", *FLAGS, REPO, "hi", env=env).returncode == 1
        hub.served_instead.clear()
        assert call("latent", "run", *FLAGS, REPO, "hi", env=env).stdout == "Hello, world\n"
        hub.token = "from now on every request is refused"
        assert call("latent", "run", *FLAGS, REPO, stdin="hi", env=env).stdout == "Hello, world\n"


def test_uses_the_files_that_are_there_and_overwrites_no_edit(model, env, tmp_path):
    folder = tmp_path / "latent/models" / REPO
    with contextlib.closing(Hub({file.name: file.read_bytes() for file in model.iterdir()})) as hub:
        env |= hub.env()
        call("latent", "pull", REPO, env=env)
        (folder / "config.json").write_text(edited := (model / "config.json").read_text() + "\n")
        for lost in ([], ["tokenizer.json"]):
            hub.downloads.clear()
            for name in lost:
                (folder / name).unlink()
            assert call("latent", "run", *FLAGS, REPO, "hi", env=env).stdout == "Hello, world\n"
            assert ([name for name, _ in hub.downloads], (folder / "config.json").read_text()) == (lost, edited)


def test_runs_from_hugging_faces_cache_while_the_hub_is_down(model, env, tmp_path):
    with contextlib.closing(Hub({file.name: file.read_bytes() for file in model.iterdir()})) as hub:
        hub.fill_hf_cache(tmp_path / "hf")
        hub.trouble = lambda _: (503, {})
        env |= hub.env() | {"HF_HUB_CACHE": str(tmp_path / "hf")}
        assert call("latent", "run", *FLAGS, REPO, "hi", env=env).stdout == "Hello, world\n"


def test_shows_why_the_daemon_did_not_start(model, env, tmp_path):
    broken = Path(shutil.copytree(model, tmp_path / "broken"))
    (broken / "config.json").write_text('{"model_type": "abacus"}')
    for args, cause in [([broken], "abacus"), ([model, "--kv-dtype", "fp3"], "fp3"), ([tmp_path / "none"], "neither")]:
        done = call("latent", "run", *FLAGS, *args, "hi", env=env)
        assert done.returncode == 1
        assert cause in done.stderr


def test_looks_for_latentd_on_the_path(model, env, tmp_path):
    line = [lone_latent(tmp_path), "run", *map(str, FLAGS), model, "hi"]
    for path, said in [(BUILD / "bin", "Hello, world"), (tmp_path, "cannot run latentd")]:
        done = subprocess.run(
            line,
            input="",
            env={**env, "PATH": path},
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
            check=False,
        )
        assert said in done.stdout + done.stderr


def test_ctrl_c_does_not_reach_the_daemon(env, tmp_path):
    endless = parrot.write(tmp_path / "endless", ["again ", "and "], endless=True)
    with on_terminal("run", *FLAGS, endless, home=tmp_path, env=env) as terminal:
        terminal.expect(PROMPT)
        daemon = daemon_of(terminal.process)
        for _ in range(2):
            terminal.enter("/clear")
            terminal.type("go\r")
            terminal.expect("again and ")
            terminal.type("\x03")
            terminal.expect(PROMPT)
        terminal.type("\x04")
        assert terminal.wait() == 0
    assert daemon not in living_processes()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_the_daemon_ends_with_the_chat(model, env, tmp_path, number):
    with on_terminal("run", *FLAGS, model, home=tmp_path, env=env) as terminal:
        terminal.expect(PROMPT)
        daemon = daemon_of(terminal.process)
        terminal.process.send_signal(number)
        assert terminal.wait() == -number
    wait_until(lambda: daemon not in living_processes(), "the daemon has ended")


def test_a_signal_during_the_start_cleans_up(model, env, tmp_path):
    slow = tmp_path / "latentd"
    slow.write_text("#!/bin/sh\nexec sleep 600\n")
    slow.chmod(0o755)
    with subprocess.Popen([lone_latent(tmp_path), "run", model, "hi"], stdin=subprocess.DEVNULL, env=env) as process:
        daemon = daemon_of(process)
        process.terminate()
        assert process.wait(PATIENCE_SECONDS) == -signal.SIGTERM
    assert daemon not in living_processes()


def test_a_daemon_that_dies_is_reported(model, env, tmp_path):
    with on_terminal("run", *FLAGS, model, home=tmp_path, env=env) as terminal:
        terminal.expect(PROMPT)
        daemon = daemon_of(terminal.process)
        os.kill(daemon, signal.SIGKILL)
        wait_until(lambda: daemon not in living_processes(), "the daemon has ended")
        terminal.type("hi\r")
        assert terminal.wait() == 1
        assert "latentd was ended by a signal" in terminal.screen()


def test_shows_progress_while_the_model_loads(model, env, tmp_path):
    held = Path(shutil.copytree(model, tmp_path / "held"))
    os.mkfifo(held / "generation_config.json")  # the load waits here until the test lets it go on
    with on_terminal("run", *FLAGS, held, "hi", home=tmp_path, env=env) as terminal:
        terminal.expect(r"loading the model: \d+%")
        (held / "generation_config.json").write_text("{}")
        assert terminal.wait() == 0
        assert "Hello, world" in terminal.screen()
