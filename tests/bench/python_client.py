"""Usage: python_client.py BUILD [LARGE_TOKENS]

Times the Python package beside libclient, against the daemon that it finds: the first token of a small and of a large
cached request, and the throughput of 64 streams. BUILD/bench/baseline sends the same requests from C.
"""

import asyncio
import json
import random
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from latent_client import AsyncClient, Client, Request

STREAMS, STREAM_TOKENS, LATENCY_RUNS, THROUGHPUT_RUNS = 64, 256, 15, 5


def chat(client: Client, tokens: int, tools: int) -> Request:
    """A chat of random words, with about so many tokens in all."""
    draw = random.Random(tokens)
    words = "file test build error value list read write open the of and to in is return".split()
    fields = {name: {"type": "string", "description": " ".join(draw.choices(words, k=12))} for name in words[:4]}
    parameters = {"type": "object", "properties": fields}
    declared = [{"type": "function", "function": {"name": f"tool{i}", "parameters": parameters}} for i in range(tools)]

    def with_turns(turns: int) -> Request:
        texts = (" ".join(draw.choices(words, k=90)) for _ in range(2 * turns + 1))
        messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
        return Request(messages=messages, tools=declared, max_tokens=1, ignore_eos=True, temperature=0)

    least, more = (len(client.tokenize(**with_turns(turns))) for turns in (0, 10))
    return with_turns(max(10 * (tokens - least) // (more - least), 0))


def through_c(request: Request, streams: int) -> float:
    line = [f"{sys.argv[1]}/bench/baseline", str(streams)]
    return float(subprocess.run(line, input=json.dumps(request).encode(), stdout=subprocess.PIPE, check=True).stdout)


def through_threads(request: Request, streams: int) -> float:
    with Client() as client, ThreadPoolExecutor(streams) as pool:
        started = threading.Barrier(streams)
        list(pool.map(lambda _: started.wait(), range(streams)))
        start = time.perf_counter()
        list((pool.map if streams > 1 else map)(lambda _: list(client.stream(**request)), range(streams)))
        return time.perf_counter() - start


def through_asyncio(request: Request, streams: int) -> float:
    async def read(client: AsyncClient) -> int:
        return len([event async for event in client.stream(**request)])

    async def run() -> float:
        async with AsyncClient() as client:
            start = time.perf_counter()
            await asyncio.gather(*(read(client) for _ in range(streams)))
            return time.perf_counter() - start

    return asyncio.run(run())


WAYS: dict[str, Callable[[Request, int], float]] = {
    "libclient": through_c,
    "Client": through_threads,
    "AsyncClient": through_asyncio,
}


def median_seconds(request: Request, streams: int, runs: int) -> dict[str, float]:
    """The ways take turns, after a run that fills the cache."""
    through_c(request, streams)
    rounds = [[way(request, streams) for way in WAYS.values()] for _ in range(runs)]
    return dict(zip(WAYS, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def main() -> None:
    with Client() as client:
        small, large = chat(client, 100, 0), chat(client, int(sys.argv[2]) if sys.argv[2:] else 100_000, 50)
        for request in (small, large):
            times = [f"{way} {1000 * t:.2f} ms" for way, t in median_seconds(request, 1, LATENCY_RUNS).items()]
            print(f"first token after {len(client.tokenize(**request))} cached:", ", ".join(times), flush=True)
    seconds = median_seconds({**small, "max_tokens": STREAM_TOKENS, "temperature": 1}, STREAMS, THROUGHPUT_RUNS)
    rates = [f"{way} {STREAMS * STREAM_TOKENS / t:.0f}" for way, t in seconds.items()]
    print(f"tokens a second of {STREAMS} streams:", ", ".join(rates))


if __name__ == "__main__":
    main()
