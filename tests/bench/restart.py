#!/usr/bin/env python3
"""Times restarts and a cold load of latentd on a GPU, with tests/manager.py in systemd's place."""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import large_checkpoints
from manager import Manager, manage

BIN = Path(os.environ.get("LATENT_BUILD", "build")) / "bin"


def write_checkpoint(model: Path, layers: int, folder: Path) -> int:
    """The model's first layers, filled with a repeated block of finite values. Returns their bytes."""
    config = json.loads((model / "config.json").read_text())
    config |= {"num_hidden_layers": layers, "num_nextn_predict_layers": 0}
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_bytes((model / name).read_bytes())
    return large_checkpoints.write(folder, config, shards=16)


def output(*line: object, stdin: str = "") -> str:
    words = [str(word) for word in line]
    return subprocess.run(words, input=stdin, capture_output=True, text=True, check=True, timeout=60).stdout


def gpu_state() -> str:
    used = output("nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader").strip()
    processes = output("nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader").split()
    return f"{used} in use by {len(processes)} processes"


def first_token(manager: Manager, flags: list[str], after: signal.Signals | None) -> tuple[float, Any]:
    """Ends the running process, if there is one, and starts the next. Returns the seconds and the reply."""
    began = time.monotonic()
    if after:
        manager.end(after)
    manager.start([str(BIN / "latentd"), "--config", os.devnull, *flags])
    manager.wait_for("READY=1")
    request = {"tokens": list(range(1000, 2000)), "max_tokens": 1, "temperature": 0, "logprobs": True}
    reply = json.loads(output(BIN / "latent", "batch", "--socket", manager.socket, stdin=json.dumps(request)))
    return time.monotonic() - began, reply


def time_restarts(manager: Manager, flags: list[str], kills: int) -> None:
    def show(title: str, after: signal.Signals | None, *more: str) -> None:
        seconds, reply = first_token(manager, [*flags, *more], after)
        status = json.loads(output(BIN / "latent", "status", "--json", "--socket", manager.socket))
        origin = "kept" if "reusing the kept weights" in manager.log() else "made"
        print(
            f"{title}: {seconds:.2f} s; {status['weight_bytes'] / 1e9:.1f} GB of weights {origin};",
            f"pool {status['kv_bytes'] / 1e9:.1f} GB; {reply['usage']['cached_tokens']} tokens cached;",
            f"token {reply['tokens'][0]} at {reply['logprobs'][0]:.4f}",
        )

    flags = [*flags, "--crash-reuses", str(kills + 1)]
    show("first start", None)
    show("clean restart", signal.SIGTERM)
    times = [first_token(manager, flags, signal.SIGKILL)[0] for _ in range(kills - 1)]
    print(f"{len(times)} kills: median {statistics.median(times):.2f} s, worst {max(times):.2f} s")
    show("one more kill", signal.SIGKILL)
    show("restart with another option", signal.SIGTERM, "--activations", "bf16")


def time_load(manager: Manager, flags: list[str], size: int) -> None:
    """A start with kept weights does all that a cold one does but load them."""
    for _ in range(2):
        cold, _ = first_token(manager, flags, None)
        manager.end(signal.SIGKILL)
        warm, _ = first_token(manager, flags, None)
        manager.end(signal.SIGKILL)
        manager.empty()
        print(
            f"cold load of {size / 1e9:.1f} GB: first token after {cold:.2f} s ({size / 1e9 / cold:.1f} GB/s),",
            f"and after {warm:.2f} s with kept weights ({size / 1e9 / (cold - warm):.1f} GB/s for the load alone)",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with DeepSeek-V3's config.json and tokenizer files")
    parser.add_argument("--layers", type=int, default=8, help="of synthetic weights, for the restarts; 0 skips them")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--load-layers", type=int, default=5, help="of the checkpoint for the cold load; 0 skips it")
    parser.add_argument("--scratch", default="/dev/shm", help="where to write that checkpoint")
    args = parser.parse_args()
    print("before:", gpu_state())
    with tempfile.TemporaryDirectory() as folder, manage(Path(folder)) as manager:
        if args.layers:
            flags = ["--model", str(args.model), "--synthetic-weights", "--synthetic-layers", str(args.layers)]
            time_restarts(manager, ["--device", "cuda", *flags], args.kills)
            manager.end(signal.SIGKILL)
            manager.empty()
        if args.load_layers:
            with tempfile.TemporaryDirectory(dir=args.scratch) as checkpoint:
                size = write_checkpoint(args.model, args.load_layers, Path(checkpoint))
                time_load(manager, ["--device", "cuda", "--model", checkpoint], size)
    print("after:", gpu_state())


if __name__ == "__main__":
    main()
