"""Starts latentd on a private socket and talks to it through the `latent` command."""

import contextlib
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / os.environ.get("LATENT_BUILD", "build")
DEVICE = os.environ.get("LATENT_TEST_DEVICE", "cpu")

# Generous, because it only bounds a test that has already failed.
PATIENCE_SECONDS = 120

# The flags that round least on this device, and how far log-probabilities may then differ between two kinds of run.
EXACT_FLAGS = ("--kv-dtype", "f32") if DEVICE == "cpu" else ("--kv-dtype", "bf16", "--activations", "bf16")
TOLERANCE = 1e-3 if DEVICE == "cpu" else 0.15


def command(program, *args):
    return [str(BUILD / "bin" / program), *map(str, args)]


def call(program, *args, stdin="", **options):
    """Runs one of the project's programs to its end."""
    return subprocess.run(
        command(program, *args),
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=PATIENCE_SECONDS,
        check=False,
        **options,
    )


def wait_until(condition, what):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.02)
    return value


def json_lines(requests):
    return "".join(json.dumps(request) + "\n" for request in requests)


def greedy(tokens, max_tokens, **more):
    """A request for exactly `max_tokens` likeliest tokens."""
    return {"tokens": tokens, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True, "logprobs": True, **more}


def logprobs_from_prefill(daemon, reply):
    """Forces the reply's tokens through prefill."""
    request = {"tokens": reply["prompt_tokens"] + reply["tokens"], "max_tokens": 0, "prompt_logprobs": True}
    return daemon.batch([request])[0]["prompt_logprobs"][-len(reply["tokens"]) :]


def gaps_from_prefill(daemon, reply):
    return [abs(a - b) for a, b in zip(logprobs_from_prefill(daemon, reply), reply["logprobs"], strict=True)]


class Daemon:
    def __init__(self, process, socket, log_path):
        self.process = process
        self.socket = socket
        self.log_path = log_path

    def log(self):
        return self.log_path.read_text(errors="replace")

    def status(self):
        """What `latent status --json` says; empty if the daemon does not answer."""
        done = call("latent", "status", "--json", "--socket", self.socket)
        return json.loads(done.stdout) if done.stdout.strip() else {}

    def wait_for(self, condition, what):
        """Returns the first status that meets `condition`."""

        def reached():
            assert self.process.poll() is None, f"latentd ended: {self.log()}"
            status = self.status() if self.socket.exists() else {}
            return status if status and condition(status) else None

        return wait_until(reached, what)

    def wait_for_status(self, **wanted):
        return self.wait_for(lambda status: wanted.items() <= status.items(), f"the status has {wanted}")

    def try_batch(self, requests, concurrency=64):
        """One reply per request, errors included."""
        done = call(
            "latent", "batch", "--socket", self.socket, "--concurrency", concurrency, stdin=json_lines(requests)
        )
        replies = [json.loads(line) for line in done.stdout.split("\n") if line]
        assert len(replies) == len(requests), done.stderr + self.log()
        return replies

    def batch(self, requests, concurrency=64):
        """One reply per request; all must succeed."""
        replies = self.try_batch(requests, concurrency)
        assert [reply["error"] for reply in replies if "error" in reply] == []
        return replies

    def stop(self):
        self.process.terminate()
        assert self.process.wait(PATIENCE_SECONDS) == 0, self.log()


@contextlib.contextmanager
def launch(*flags, env=None, wrapper=()):
    """Starts latentd with these flags and a private socket, and does not wait for it. `wrapper(socket)` gives a command
    that runs it."""
    with tempfile.TemporaryDirectory(prefix="latent-") as scratch:
        socket, log_path = Path(scratch) / "socket", Path(scratch) / "log"
        # An empty configuration keeps the machine's own out of the tests; a later --config replaces it.
        line = command("latentd", "--config", os.devnull, "--socket", socket, *flags)
        with log_path.open("w") as log:
            process = subprocess.Popen(
                [*(wrapper(socket) if wrapper else ()), *line],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **(env or {})},
            )
        try:
            yield Daemon(process, socket, log_path)
        finally:
            process.kill()
            process.wait()


@contextlib.contextmanager
def serve(model, *flags, env=None):
    """A ready daemon, which must exit with 0 on SIGTERM afterwards. `flags` override the defaults given here."""
    with launch(
        "--model", model, "--device", DEVICE, "--kv-tokens", 16384, "--drain-timeout", 0, *flags, env=env
    ) as daemon:
        daemon.wait_for_status(ready=True)
        yield daemon
        daemon.stop()
