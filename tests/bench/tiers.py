#!/usr/bin/env python3
"""Times the prefix cache's tiers, sleep and wake on a GPU, with synthetic weights of a model's shape."""

import argparse
import concurrent.futures
import contextlib
import json
import mmap
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from manager import Manager, manage
from restart import BIN, gpu_state, output

STREAMS = 16
READERS = 8


class Daemon:
    def __init__(self, manager: Manager, flags: list[str], tokens: int) -> None:
        self.manager = manager
        self.flags = flags
        self.history = json.dumps({"tokens": random.Random(0).choices(range(1000), k=tokens), "max_tokens": 1})

    def start(self, *more: str) -> float:
        began = time.monotonic()
        self.manager.start([str(BIN / "latentd"), "--config", os.devnull, *self.flags, *more])
        self.manager.wait_for("READY=1")
        return time.monotonic() - began

    def run(self, *line: object, stdin: str = "") -> tuple[float, str]:
        began = time.monotonic()
        text = output(BIN / "latent", *line, "--socket", self.manager.socket, stdin=stdin)
        return time.monotonic() - began, text

    def status(self) -> Any:
        return json.loads(self.run("status", "--json")[1])

    def await_saves(self) -> None:
        while any(tier["pending_writes"] for tier in map(self.status().get, ("kv_host", "kv_disk"))):
            time.sleep(0.05)

    def ask(self, title: str) -> float:
        """Times the whole of `latent batch` for the history's first token, with its start and its JSON."""
        seconds, reply = self.run("batch", stdin=self.history)
        print(f"{title}: {seconds:.3f} s; {json.loads(reply)['usage']['cached_tokens']} tokens cached")
        return seconds

    def evict(self) -> None:
        """A request takes the pages for its whole prompt at once, so it need not run to its end."""
        size = self.status()["kv_tokens_total"] - self.status()["kv_tokens_held"] - 64 * (STREAMS + 4)
        with self.sending([{"tokens": [1000] * size, "max_tokens": 1}], held=size):
            pass
        while self.status()["kv_tokens_held"] >= size:
            time.sleep(0.01)
        self.run("batch", stdin=json.dumps({"tokens": [0], "max_tokens": 1}))  # comes after its last step

    @contextlib.contextmanager
    def sending(self, requests: list[Any], held: int) -> Iterator[None]:
        line = [str(BIN / "latent"), "batch", "--socket", str(self.manager.socket)]
        with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as client:
            assert client.stdin
            client.stdin.write("".join(json.dumps(request) + "\n" for request in requests))
            client.stdin.flush()
            while self.status()["kv_tokens_held"] < held:
                time.sleep(0.01)
            yield
            client.kill()


def time_reading(path: Path, size: int) -> float:
    """Of so many bytes from the file's end, past the page cache, in pieces of 4 MiB."""
    piece, fd = 4 << 20, os.open(path, os.O_RDONLY | os.O_DIRECT)
    end = path.stat().st_size // piece

    def read(first: int) -> None:
        with mmap.mmap(-1, piece) as buffer:
            for index in range(end - size // piece + first, end, READERS):
                os.preadv(fd, [buffer], index * piece)

    began = time.monotonic()
    with concurrent.futures.ThreadPoolExecutor(READERS) as pool:
        list(pool.map(read, range(READERS)))
    os.close(fd)
    return time.monotonic() - began


def time_streams(daemon: Daemon) -> None:
    """A hit in the pool shows what the history's last tokens cost the streams; a load adds the copies."""

    def rate(is_loading: bool) -> float:
        line = ("bench", "--input-tokens", 64, "--output-tokens", 100, "--concurrency", STREAMS, "--json")
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            bench = pool.submit(daemon.run, *line, "--warmup", 0, "--repeats", 1)
            if is_loading:
                time.sleep(0.25)
                daemon.ask("  beside streams")
            return float(json.loads(bench.result()[1])["results"][0]["decode_tokens_per_s"])

    rates: dict[str, list[float]] = {"alone": [], "beside a hit in the pool": [], "beside a load": []}
    for _ in range(2):
        daemon.evict()
        rates["alone"].append(rate(False))
        rates["beside a load"].append(rate(True))
        rates["beside a hit in the pool"].append(rate(True))
    print(
        f"{STREAMS} streams:", "; ".join(f"{statistics.mean(rate):.0f} tokens/s {key}" for key, rate in rates.items())
    )


def time_tiers(daemon: Daemon, folder: Path) -> None:
    disk = ("--kv-disk", str(folder))
    print(f"cold start: {daemon.start(*disk):.2f} s; {gpu_state()}")
    daemon.ask("prefill")
    began = time.monotonic()
    daemon.await_saves()
    print(f"saved in both tiers after {time.monotonic() - began:.2f} s more")
    daemon.ask("hit in the pool")
    for _ in range(3):
        daemon.evict()
        daemon.ask("from host memory")
    time_streams(daemon)
    print(f"sleep: {daemon.run('sleep')[0]:.2f} s; {gpu_state()}")
    print(f"wake: {daemon.run('wake')[0]:.2f} s")
    daemon.ask("after the wake")

    began = time.monotonic()
    daemon.manager.end(signal.SIGKILL)
    daemon.start(*disk)
    daemon.ask("after a crash")
    print(f"from the kill to that token: {time.monotonic() - began:.2f} s")

    status = daemon.status()["kv_disk"]
    size = status["bytes"] * len(json.loads(daemon.history)["tokens"]) // status["tokens_total"]
    daemon.manager.end(signal.SIGKILL)
    daemon.start(*disk, "--kv-host-memory", "0")
    seconds, reading = daemon.ask("from disk"), time_reading(folder / "prefix-cache.0", size)
    print(f"  reading {size / 1e9:.2f} GB takes {reading:.3f} s: {seconds / reading:.2f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder with the model's config.json")
    parser.add_argument("--tokens", type=int, default=100_000, help="of the history")
    parser.add_argument("--scratch", default="/var/tmp", help="a folder on the disk to be timed")
    args, more = parser.parse_known_args()
    flags = ["--model", args.model, "--device", "cuda", "--synthetic-weights", "--mtp", "0", "--max-batch", "32"]
    flags += ["--kv-tokens", str(args.tokens * 5 // 4), *more]
    with tempfile.TemporaryDirectory(dir=args.scratch) as folder, manage(Path(folder)) as manager:
        time_tiers(Daemon(manager, flags, args.tokens), Path(folder) / "kv")


if __name__ == "__main__":
    main()
