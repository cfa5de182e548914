"""Usage: http_routes.py BUILD [LARGE_TOKENS]

Times the gateway's routes beside libclient, with python_client.py's requests and the daemon that it finds. It starts
BUILD/bin/latent http itself. Each request has a new connection, and its body is encoded before the clock starts.
"""

import asyncio
import contextlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from latent_client import Client, Request
from python_client import LATENCY_RUNS, STREAM_TOKENS, STREAMS, THROUGHPUT_RUNS, chat, through_c

Json = dict[str, Any]


@contextlib.contextmanager
def gateway() -> Iterator[int]:
    """Gives its port."""
    line = [f"{sys.argv[1]}/bin/latent", "http", "--listen", "127.0.0.1:0"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(line, stderr=log) as process:
        try:
            while not (found := re.search(r":(\d+);", Path(log.name).read_text())):
                assert process.poll() is None, Path(log.name).read_text()
                time.sleep(0.01)
            yield int(found[1])
        finally:
            process.terminate()


async def post(port: int, route: str, body: bytes) -> bytes:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.writelines([f"POST {route} HTTP/1.0\r\nContent-Length: {len(body)}\r\n\r\n".encode(), body])
    head, _, reply = (await reader.read()).partition(b"\r\n\r\n")
    writer.close()
    if b" 200 " not in head or re.search(rb'event: error|data: {"error"', reply[-1000:]):
        sys.exit(f"{route}: {reply[-300:]!r}")
    return reply


def through_http(port: int, route: str, body: Json, streams: int) -> float:
    async def run(encoded: bytes) -> float:
        start = time.perf_counter()
        await asyncio.gather(*(post(port, route, encoded) for _ in range(streams)))
        return time.perf_counter() - start

    return asyncio.run(run(json.dumps(body).encode()))


def bodies(port: int, request: Json, ids: list[int]) -> dict[str, Json]:
    """The same prompt for each route. Those under /v1 that generate come first."""
    settings = {"stream": True, **{key: value for key, value in request.items() if key not in ("messages", "tools")}}
    functions = [tool["function"] for tool in request["tools"]]
    text = json.loads(asyncio.run(post(port, "/detokenize", json.dumps({"tokens": ids}).encode())))["prompt"]
    tools = [{"name": function["name"], "input_schema": function["parameters"]} for function in functions]
    messages = {**settings, "messages": request["messages"], "tools": tools}
    flat = [{"type": "function", **function} for function in functions]
    return {
        "/v1/chat/completions": {**request, **settings},
        "/v1/completions": {**settings, "prompt": text},
        "/v1/responses": {**settings, "input": request["messages"], "tools": flat},
        "/v1/messages": messages,
        "/v1/messages/count_tokens": messages,
        "/tokenize": request,
        "/detokenize": {"tokens": ids},
    }


def median_seconds(port: int, request: Request, ids: list[int], streams: int, runs: int) -> dict[str, float]:
    """The routes take turns, after a run that fills the caches."""
    routes = dict(list(bodies(port, dict(request), ids).items())[: 4 if streams > 1 else None])
    for route, body in routes.items():
        through_http(port, route, body | {"max_tokens": 1}, 1)
    through_c(request, streams)
    rounds = [
        [through_c(request, streams), *(through_http(port, *each, streams) for each in routes.items())]
        for _ in range(runs)
    ]
    return dict(zip(["libclient", *routes], map(statistics.median, zip(*rounds, strict=True)), strict=True))


def main() -> None:
    with Client() as client, gateway() as port:
        small, large = chat(client, 100, 0), chat(client, int(sys.argv[2]) if sys.argv[2:] else 100_000, 50)
        for request in (small, large):
            ids = list(client.tokenize(**request))
            print(f"milliseconds to the first token or the answer, after {len(ids)} cached tokens")
            for route, seconds in median_seconds(port, request, ids, 1, LATENCY_RUNS).items():
                print(f"  {route:28}{1000 * seconds:8.2f}", flush=True)
        streamed: Request = {**small, "max_tokens": STREAM_TOKENS, "temperature": 1}
        print(f"tokens a second of {STREAMS} streams")
        for route, seconds in median_seconds(
            port, streamed, list(client.tokenize(**small)), STREAMS, THROUGHPUT_RUNS
        ).items():
            print(f"  {route:28}{STREAMS * STREAM_TOKENS / seconds:8.0f}")


if __name__ == "__main__":
    main()
