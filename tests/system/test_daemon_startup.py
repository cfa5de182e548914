"""Flags, the configuration file, and latentd as a systemd service."""

import contextlib
import os
import pty
import re
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from harness import BUILD, DEVICE, PATIENCE_SECONDS, ROOT, call, command, greedy, launch, serve, wait_until

UNITS = ROOT / "systemd"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def refusal(*flags):
    with launch(*flags, env=NO_GPU) as daemon:
        return daemon.process.wait(PATIENCE_SECONDS), daemon.log()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--colour", "unknown flag --colour"),
        ("stray", "unexpected argument 'stray'"),
        ("--max-batch", "--max-batch needs a value"),
        ("--max-batch 0", "--max-batch: '0'"),
        ("--kv-tokens 12k", "--kv-tokens: '12k'"),
        ("--kv-tokens 99999999999999999999", "--kv-tokens"),
        ("--graphs maybe", "--graphs: 'maybe' is not one of on|off"),
        ("--device cuda:x", "--device"),
        ("--chat-format prose", "--chat-format"),
        ("--device cuda --kv-dtype f32", "f32 works only with --device cpu"),
        ("--synthetic-layers 2", "needs --synthetic-weights"),
        ("--device cuda:0,", "--device"),
        ("--tp 65", "--tp can be at most 64"),
        ("--tp 4 --ep 2", "--ep 2 must be 1 or the same as --tp, which is 4"),
        ("--dp-attention", "--dp-attention needs --tp 2 or more"),
        ("--tp 4 --device cuda:0,1", "one GPU for each rank of this host: 4, not 2"),
        ("--tp 2 --one-rank", "--one-rank needs --synthetic-weights"),
        ("--tp 3 --hosts 2", "--tp 3 cannot be divided evenly among --hosts 2"),
        ("--hosts 2", "--hosts 2 needs --coordinator"),
        ("--host-index 1", "--host-index 1 must be less than --hosts"),
        ("--coordinator 127.0.0.1:7000", "--coordinator needs --hosts 2 or more"),
        ("--hosts 2 --coordinator 127.0.0.1", "'127.0.0.1' is not HOST:PORT"),
        ("--hosts 2 --coordinator 0.0.0.0:7000", "an address at which the other hosts reach host 0"),
        ("--hosts 2 --coordinator [::1]:7000", "needs --secret-file"),
        ("--config /nonexistent/latentd.conf", "/nonexistent/latentd.conf"),
    ],
)
def test_a_wrong_call_exits_with_2(checkpoint, flags, message):
    status, log = refusal("--model", checkpoint, *flags.split())
    assert status == 2
    assert message in log


def test_values_that_mean_off_are_accepted(checkpoint):
    with serve(checkpoint, "--mtp", 0, "--tp", 1, "--ep", 1, "--quantize", "off") as daemon:
        assert re.search("attention kernels: (tuned|portable)", daemon.log())
        assert "device memory used" in daemon.log()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("graphs = on\nmax_batch = 2\n", ":2: unknown key 'max_batch'"),
        ("version = 2\n", ":1: version is 2"),
        ("# note\n\nkv-dtype = fp4\n", ":3: kv-dtype: 'fp4'"),
        ("graphs\n", ":1: expected 'key = value'"),
        ("[gpu]\ngraphs = on\n", "[gpu]"),
        (f"model = /{'x' * 300}\n", ":1: the line is longer"),
    ],
)
def test_a_mistake_in_the_file_is_named_with_its_line(checkpoint, tmp_path, text, message):
    (tmp_path / "conf").write_text(text)
    status, log = refusal("--model", checkpoint, "--config", tmp_path / "conf")
    assert status == 2
    assert message in log


def test_the_file_gives_settings_and_flags_win(checkpoint, tmp_path):
    lines = [
        "\ufeffversion = 1",
        f'model = "{checkpoint}"',
        "  kv-tokens=1000",
        "\tmax-context = 100",
        "kv-dtype = bf16",
    ]
    (tmp_path / "conf").write_bytes("\r\n".join(lines).encode())
    with launch("--max-context", 200, "--config", tmp_path / "conf", "--device", DEVICE) as daemon:
        status = daemon.wait_for_status(ready=True)
    assert (status["kv_tokens_total"], status["max_context"], status["kv_dtype"]) == (1024, 200, "bf16")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff# a comment\r\n\r\nmodel = a b\r\n",
        "\ufeff  model=a b",
        "\ufeff\r\n \t model \t = \t a b \t \r\n \r\n",
        "model = 'a b' \r\n",
        'model = "a b"  ; a comment\n',
        'model = "a b"  # a comment\n',
        "model = a b # a comment\r\n",
    ],
)
def test_line_ends_marks_spaces_quotes_and_comments_are_harmless(tmp_path, text):
    (tmp_path / "conf").write_bytes(text.replace("a b", f"{tmp_path}/a b").encode())
    status, log = refusal("--config", tmp_path / "conf")
    assert status == 1
    assert re.search(f" {tmp_path}/a b[/:]", log.splitlines()[-1])


@pytest.mark.parametrize("name", ["a ; b", "a # b", " a ", "a#b"])
def test_quotes_keep_what_is_between_them(tmp_path, name):
    (tmp_path / "conf").write_text(f'model = "{tmp_path}/{name}"\n')
    assert re.search(f" {tmp_path}/{name}[/:]", refusal("--config", tmp_path / "conf")[1])


def test_the_shipped_file_is_valid_with_every_key_in_use(checkpoint, tmp_path):
    (tmp_path / "conf").write_text(re.sub(r"(?m)^#(?=\w)", "", (UNITS / "latentd.conf").read_text()))
    with serve(checkpoint, "--config", tmp_path / "conf") as daemon:
        assert daemon.status()["kv_dtype"] == "fp8"


def test_every_flag_is_documented():
    flags = set(re.findall(r"--[a-z-]+", call("latentd", "--help").stdout)) - {"--help", "--version"}
    assert len(flags) > 20
    assert flags <= set(re.findall(r"--[a-z-]+", (ROOT / "docs" / "configuration.md").read_text()))
    assert call("latentd", "--version").stdout.startswith("latentd ")


def test_a_missing_model_is_named(tmp_path):
    status, log = refusal()
    assert (status, "--model" in log) == (2, True)
    for folder in (tmp_path / "absent", tmp_path):
        status, log = refusal("--model", folder)
        assert (status, str(folder) in log.splitlines()[-1]) == (1, True)


def test_only_auto_falls_back_to_the_cpu(checkpoint):
    status, log = refusal("--model", checkpoint, "--device", "cuda")
    assert (status, "cannot use cuda:0" in log) == (1, True)
    with serve(checkpoint, "--device", "auto", env=NO_GPU) as daemon:
        assert daemon.status()["device"] == "cpu"
        assert "running on the CPU" in daemon.log()


def test_a_live_socket_is_kept_and_a_stale_one_replaced(checkpoint):
    with launch("--model", checkpoint, "--device", "cpu") as first:
        first.wait_for_status(ready=True)
        assert refusal("--model", checkpoint, "--socket", first.socket)[0] == 1
        assert first.status()["ready"]
        first.process.kill()
        first.process.wait()
        with launch("--model", checkpoint, "--device", "cpu", "--socket", first.socket):
            wait_until(lambda: first.status().get("ready"), "the second daemon answers")


@contextlib.contextmanager
def notifications():
    """A socket such as systemd gives a service, and the variable that names it."""
    with tempfile.TemporaryDirectory() as scratch, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(str(Path(scratch) / "notify"))
        listener.settimeout(PATIENCE_SECONDS)
        yield listener, {"NOTIFY_SOCKET": listener.getsockname()}


def read_until(listener, word):
    text = ""
    while word not in text:
        text += listener.recv(4096).decode() + "\n"
    return text


def test_systemd_hears_of_progress_readiness_and_stopping(checkpoint):
    with notifications() as (listener, env), launch("--model", checkpoint, "--device", DEVICE, env=env) as daemon:
        heard = read_until(listener, "READY=1")
        assert daemon.status()["ready"]
        assert re.search(
            r"STATUS=Loading weights: 100%.*\nEXTEND_TIMEOUT_USEC=\d+\n(.|\n)*READY=1\nSTATUS=Serving", heard
        )
        daemon.stop()
        read_until(listener, "STOPPING=1")


def test_a_terminal_shows_progress(checkpoint, tmp_path):
    ours, theirs = pty.openpty()
    line = command("latentd", "--config", os.devnull, "--model", checkpoint, "--device", "cpu", "--socket", "socket")
    with subprocess.Popen(line, stderr=theirs, cwd=tmp_path) as process, open(ours, "rb", buffering=0) as terminal:
        os.close(theirs)
        shown = b""
        while b"ready" not in shown:
            shown += terminal.read(4096)
        process.terminate()
    assert b"\r\x1b[KLoading weights: 100%" in shown


def test_status_and_sigterm_work_during_loading(checkpoint, tmp_path):
    """A pipe in place of one of the model's files holds the load for as long as the test likes."""
    shutil.copy(checkpoint / "config.json", tmp_path)
    os.mkfifo(tmp_path / "generation_config.json")
    flags = ("--model", tmp_path, "--synthetic-weights", "--device", DEVICE, "--kv-tokens", 64)
    with notifications() as (listener, env), launch(*flags, env=env) as daemon:
        daemon.wait_for_status(ready=False)
        daemon.process.terminate()
        assert "READY=1" not in read_until(listener, "STOPPING=1")
        (tmp_path / "generation_config.json").write_text("{}")
        assert daemon.process.wait(PATIENCE_SECONDS) == 0


@needs("systemd-socket-activate")
def test_socket_activation(checkpoint, tmp_path):
    def activator(path):
        return ["systemd-socket-activate", "--seqpacket", "--listen", path, "-E", "LD_LIBRARY_PATH"]

    with launch(
        "--model", checkpoint, "--device", DEVICE, "--socket", tmp_path / "unused", wrapper=activator
    ) as daemon:
        wait_until(lambda: "Listening on" in daemon.log(), "the socket is there")
        assert len(daemon.batch([greedy([0, 9], 5)])[0]["tokens"]) == 5
        assert not (tmp_path / "unused").exists()
        daemon.stop()
        assert daemon.socket.exists()


@needs("systemd-analyze")
def test_the_units_are_valid(tmp_path):
    for name in ("latentd.service", "latentd.socket"):
        (tmp_path / name).write_text((UNITS / name).read_text().replace("/usr/local/bin", str(BUILD / "bin")))
    line = ["systemd-analyze", "verify", "--recursive-errors=no", "--man=no", *sorted(tmp_path.iterdir())]
    done = subprocess.run(line, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "latentd" not in done.stderr


@needs("systemd-sysusers")
def test_the_sysusers_file_makes_the_user_and_group(tmp_path):
    (tmp_path / "etc").mkdir()
    line = ["systemd-sysusers", "--dry-run", f"--root={tmp_path}", UNITS / "latentd.sysusers"]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    assert re.search(r"group '?latent(.|\n)*user '?latent", done.stderr)
