"""Writes checkpoints of gigabytes quickly: the tensors of random_weights.py, filled with repeated blocks."""

import json
import math
import os
import random
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from random_weights import Json, Maker, Tensor, V4Maker

BLOCK_BYTES = 1 << 24
ELEMENT_BYTES = {"BF16": 2, "F32": 4}


class _NoBytes(random.Random):
    def randbytes(self, n: int) -> bytes:
        return b""


class _Shapes(Maker):
    """Lists the tensors without their data."""

    def __init__(self, config: Json) -> None:
        super().__init__(config, 0)
        self.random = _NoBytes()

    def f32(self, name: str, shape: list[int], low: float = 0, high: float = 0) -> None:
        self.tensors[name] = Tensor("F32", shape, b"")


class _V4Shapes(_Shapes, V4Maker):
    def exact(self, name: str, shape: list[int], deviation: float) -> None:
        self.f32(name, shape)


def _finite_blocks() -> dict[str, memoryview]:
    noise = random.Random(0).randbytes(BLOCK_BYTES)
    blocks = {
        "F8_E4M3": noise.translate(bytes(byte & 0xBF for byte in range(256))),
        "F8_E8M0": noise.translate(bytes(120 + byte % 2 for byte in range(256))),
        "BF16": noise.translate(bytes(byte & 0x83 | 0x3C for byte in range(256))),
        "F32": struct.pack("<f", 0.01) * (BLOCK_BYTES // 4),
        "U8": noise,
        "I8": noise,
    }
    return {dtype: memoryview(block) for dtype, block in blocks.items()}


def _write_shard(path: Path, tensors: dict[str, Tensor], blocks: dict[str, memoryview]) -> int:
    header, end = {}, 0
    sizes = [math.prod(tensor.shape) * ELEMENT_BYTES.get(tensor.dtype, 1) for tensor in tensors.values()]
    for (name, tensor), size in zip(tensors.items(), sizes, strict=True):
        header[name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for tensor, size in zip(tensors.values(), sizes, strict=True):
            for done in range(0, size, BLOCK_BYTES):
                file.write(blocks[tensor.dtype][: size - done])
    return end


def write(folder: Path, config: Json, shards: int = 8) -> int:
    """Writes config.json and the shards, for a config without hash-routed layers. Returns the bytes of tensor data."""
    (folder / "config.json").write_text(json.dumps(config))
    tensors = list((_V4Shapes if "compress_ratios" in config else _Shapes)(config).model().items())
    blocks, each = _finite_blocks(), math.ceil(len(tensors) / shards)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = [
            pool.submit(_write_shard, folder / f"{first}.safetensors", dict(tensors[first : first + each]), blocks)
            for first in range(0, len(tensors), each)
        ]
        return sum(job.result() for job in jobs)
