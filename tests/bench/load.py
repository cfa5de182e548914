#!/usr/bin/env python3
"""Times one tensor-parallel rank's load of safetensors files against reading those files whole.

The files hold one MoE layer with the published matrix shapes, fewer experts, and a vocabulary cut in proportion.
Build the loader first: make build/bench/loader
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import large_checkpoints
from checkpoints import FAMILIES, FP8, NVFP4, V4_FAMILIES

LOADER = Path(os.environ.get("LATENT_BUILD", "build")) / "bench" / "loader"
READERS, READ_BYTES = 8, 4 << 20  # as many threads as the loader has

_LAYER = {"num_hidden_layers": 1, "num_nextn_predict_layers": 0, "vocab_size": 1024, "moe_intermediate_size": 2048}
_V3 = FAMILIES["deepseek_v3"] | _LAYER | {"first_k_dense_replace": 0, "hidden_size": 7168, "num_attention_heads": 128}
_V3 |= {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_V4 = V4_FAMILIES["deepseek_v4_fp4"] | _LAYER | {"compress_ratios": [4], "num_hash_layers": 0, "hidden_size": 4096}
_V4 |= {"num_attention_heads": 64, "head_dim": 512, "q_lora_rank": 1024, "o_groups": 8, "o_lora_rank": 1024}
# Each is about 3 GB: V3 in three formats, and V4-Flash.
CONFIGS = {
    "fp8": _V3 | {"n_routed_experts": 64, "quantization_config": FP8},
    "nvfp4": _V3 | {"n_routed_experts": 112, "quantization_config": NVFP4},
    "bf16": _V3 | {"n_routed_experts": 32},
    "mxfp4": _V4 | {"n_routed_experts": 208},
}


def read_whole(files: list[Path]) -> float:
    """Seconds to read every byte into reused buffers, each thread taking the next run of a file."""
    own = threading.local()

    def read(descriptor: int, offset: int) -> None:
        if not hasattr(own, "buffer"):
            own.buffer = bytearray(READ_BYTES)
        os.preadv(descriptor, [own.buffer], offset)

    began = time.monotonic()
    descriptors = [os.open(file, os.O_RDONLY) for file in files]
    with ThreadPoolExecutor(READERS) as pool:
        jobs = [pool.submit(read, d, at) for d in descriptors for at in range(0, os.fstat(d).st_size, READ_BYTES)]
        for job in jobs:
            job.result()
    for descriptor in descriptors:
        os.close(descriptor)
    return time.monotonic() - began


def drop_from_page_cache(files: list[Path]) -> None:
    """It has no effect on a file system in memory."""
    for file in files:
        with file.open("rb") as opened:
            os.fsync(opened.fileno())
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compare(title: str, folder: Path, prepare: Callable[[list[Path]], object], runs: int, args: Any) -> None:
    files = sorted(folder.glob("*.safetensors"))
    whole, loads = [], []
    for _ in range(runs):
        prepare(files)
        whole.append(read_whole(files))
        prepare(files)
        line = [str(word) for word in (LOADER, folder, args.device, args.rank, args.ranks)]
        loads.append(json.loads(subprocess.run(line, stdout=subprocess.PIPE, check=True).stdout))
    reading, loading = statistics.median(whole), statistics.median(load["seconds"] for load in loads)
    print(
        f"{title}: read whole in {reading:.3f} s; rank {args.rank} of {args.ranks} loads",
        f"{loads[0]['device_bytes'] / 1e9:.2f} GB in {loading:.3f} s with {loads[0]['uploads']} uploads:",
        f"{loading / reading:.2f} times",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--formats", nargs="+", choices=CONFIGS, default=["fp8"])
    parser.add_argument("--rank", type=int, default=3)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--warm-runs", type=int, default=3, help="with the files in the page cache; gives the median")
    parser.add_argument("--cold-runs", type=int, default=1, help="with the files dropped from it")
    parser.add_argument("--scratch", help="where to write the files; by default, the temporary folder")
    args = parser.parse_args()
    for name in args.formats:
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            size = large_checkpoints.write(Path(scratch), CONFIGS[name])
            if args.warm_runs:
                compare(f"{name}, {size / 1e9:.2f} GB, warm", Path(scratch), len, args.warm_runs, args)
            if args.cold_runs:
                compare(f"{name}, {size / 1e9:.2f} GB, cold", Path(scratch), drop_from_page_cache, args.cold_runs, args)


if __name__ == "__main__":
    main()
