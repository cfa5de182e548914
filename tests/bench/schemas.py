"""Usage: schemas.py [STREAMS...]

Times decoding with and without a schema, through `latent batch` and the daemon that it finds.
"""

import json
import statistics
import subprocess
import sys
import time

TOKENS, RUNS = 128, 3
RECORD = {
    "id": {"type": "integer", "minimum": 0, "maximum": 9999},
    "kind": {"enum": ["animal", "vegetable", "mineral"]},
    "done": {"type": "boolean"},
}


def many(items: dict[str, object]) -> dict[str, object]:
    """An array too long to be completed."""
    return {"json_schema": {"type": "array", "items": items, "minItems": 300}}


SHAPES: dict[str, dict[str, object]] = {
    "free": {"ignore_eos": True},
    "records": many({"type": "object", "properties": RECORD, "required": list(RECORD), "additionalProperties": False}),
    "strings": many({"type": "string"}),
    "bounded": many({"type": "string", "maxLength": 500}),
}


def seconds(shape: dict[str, object], streams: int, tokens: int) -> float:
    requests = [{"prompt": f"List {i}:", "seed": i, "max_tokens": tokens, **shape} for i in range(streams)]
    lines = "".join(json.dumps({**request, "temperature": 1, "top_p": 1}) + "\n" for request in requests)
    start = time.perf_counter()
    done = subprocess.run(
        ["latent", "batch", "--concurrency", str(streams)], input=lines.encode(), capture_output=True, check=True
    )
    elapsed = time.perf_counter() - start
    if any(len(json.loads(line)["tokens"]) != tokens for line in done.stdout.splitlines()):
        sys.exit("a reply ended early")
    return elapsed


def main() -> None:
    for streams in map(int, sys.argv[1:] or ["1", "64"]):
        for name, shape in SHAPES.items():
            first = seconds(shape, streams, 8)
            # The difference leaves out the start of the command and the prefill.
            steps = [seconds(shape, streams, TOKENS + 8) - seconds(shape, streams, 8) for _ in range(RUNS)]
            step_ms = 1000 * statistics.median(steps) / TOKENS
            print(f"{streams:3} streams, {name:8}{step_ms:6.2f} ms a token; first use {1000 * first:.0f} ms")


if __name__ == "__main__":
    main()
