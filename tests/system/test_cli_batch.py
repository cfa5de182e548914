"""`latent batch`: its input, its output, and how it treats slow neighbours in a pipeline."""

import contextlib
import json
import os
import subprocess
import threading

import parrot
import pytest
from harness import PATIENCE_SECONDS, call, command, greedy, json_lines, serve, wait_until

GOOD = greedy([5, 6, 7], 2)
USER = {"role": "user", "content": "hi"}


def run_batch(daemon, data, *flags):
    line = command("latent", "batch", "--socket", daemon.socket, *flags)
    done = subprocess.run(line, input=data, capture_output=True, timeout=PATIENCE_SECONDS, check=False)
    return done.returncode, [json.loads(reply) for reply in done.stdout.splitlines()]


@contextlib.contextmanager
def piped_batch(daemon, *flags):
    line = command("latent", "batch", "--socket", daemon.socket, *flags)
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as process:
        watchdog = threading.Timer(PATIENCE_SECONDS, process.kill)
        watchdog.start()
        try:
            yield process
        finally:
            watchdog.cancel()
            process.kill()


def send(process, requests):
    process.stdin.write(json_lines(requests))
    process.stdin.flush()


def test_replies_come_in_input_order_with_their_ids(daemon):
    ids = [0, "a\0é", [1, {"b": None}], -2.5, 2**63 - 1, None]
    replies = daemon.batch([greedy([5, 6 + i], 30 - 5 * i, id=name) for i, name in enumerate(ids)])
    assert [(reply["id"], len(reply["tokens"])) for reply in replies] == [(n, 30 - 5 * i) for i, n in enumerate(ids)]


def test_reply_keys(daemon):
    full, scored, plain = daemon.batch(
        [
            {**GOOD, "top_logprobs": 3, "prompt_logprobs": True},
            {"tokens": [5], "max_tokens": 0, "prompt_logprobs": True, "logprobs": True},
            {"tokens": [5], "max_tokens": 1},
        ]
    )
    assert (full["prompt_tokens"], full["finish_reason"], full["tool_calls"]) == ([5, 6, 7], "length", [])
    assert len(full["prompt_logprobs"]) == len(full["prompt_argmax"]) == 2
    assert [len(top) for top in full["top_logprobs"]] == [3, 3]
    assert [top[0]["token"] for top in full["top_logprobs"]] == full["tokens"]
    assert [top[0]["logprob"] for top in full["top_logprobs"]] == pytest.approx(full["logprobs"])
    assert (full["usage"]["prompt_tokens"], full["usage"]["completion_tokens"]) == (3, 2)
    assert [scored[key] for key in ("tokens", "logprobs", "prompt_logprobs", "prompt_argmax")] == [[]] * 4
    assert set(plain) == {"id", "text", "reasoning", "tool_calls", "finish_reason", "prompt_tokens", "tokens", "usage"}


def test_text_is_exact_in_both_directions(tmp_path):
    said = ["a\0b", '\x1b"\\\r\n\u2028', "🦜"]
    parts = [{"type": "text", "text": "x\0"}, {"type": "text", "text": "y"}]
    with serve(parrot.write(tmp_path, said)) as daemon:
        raw, thought, stopped = daemon.batch(
            [
                {"prompt": "x\0y", "max_tokens": 0},
                {"messages": [{"role": "user", "content": parts}], "thinking": True},
                {"messages": [USER], "stop": "\0b"},
            ]
        )
    assert raw["prompt_tokens"][-3:] == list(b"x\0y")
    assert [token for token in thought["prompt_tokens"] if token < 256] == list(b"x\0\n\ny")
    assert (thought["reasoning"], thought["text"]) == ("Let me ponder.", "".join(said))
    assert thought["finish_reason"] == stopped["finish_reason"] == "stop"
    assert stopped["text"] == "a"


def test_each_bad_request_is_refused_by_name(daemon):
    chat = {"tokens": None, "messages": [USER]}
    cases = [
        ({"max_token": 1}, 'unknown key "max_token"'),
        ({"é" * 999: 1}, "unknown key"),
        ({"tokens": None}, "needs tokens, prompt or messages"),
        ({"prompt": "x"}, "not both tokens and prompt"),
        ({"tokens": "5"}, "tokens must be a list"),
        ({"tokens": [5, 1.5]}, "tokens[1] must be an integer"),
        ({"tokens": [2**32 + 5]}, "tokens[0] is out of range"),
        ({"max_tokens": True}, "max_tokens must be an integer"),
        ({"max_tokens": 2**40}, "max_tokens is out of range"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"temperature": "0"}, "temperature must be a number"),
        ({"temperature": 1e300}, "temperature is out of range"),
        ({"top_p": 1.5}, "top_p"),
        ({"seed": 0.5}, "seed must be an integer"),
        ({"logprobs": 5}, "logprobs must be true or false"),
        ({"stop": ["a", 1]}, "stop must be a string or a list of strings"),
        ({"logit_bias": {"5x": 1}}, '"5x" is not a token id'),
        ({"logit_bias": {"5": "1"}}, "the bias of 5 must be a number"),
        ({"priority": "urgent"}, "priority must be"),
        ({"tenant": 1}, "tenant must be a string"),
        ({"thinking": True}, "thinking needs messages"),
        ({**chat, "messages": []}, "at least one message"),
        ({**chat, "messages": [USER, {"role": "user"}]}, "messages[1]: content must be"),
        ({**chat, "messages": [{**USER, "role": "user\0x"}]}, "role must be"),
        ({**chat, "messages": [{**USER, "role": "pirate"}]}, "pirate"),
        ({**chat, "messages": [{**USER, "content": [{"type": "image_url"}]}]}, "image input is not supported"),
        ({**chat, "messages": [{**USER, "contents": ""}]}, 'unknown key "contents"'),
        ({**chat, "messages": [{**USER, "tool_calls": [{}]}]}, "tool_calls[0] needs a function"),
        ({"tools": [{}]}, "tools needs messages"),
        ({"tool_choice": "required"}, "tool_choice needs messages"),
        ({"reasoning_effort": "high"}, "reasoning_effort needs messages"),
        ({**chat, "reasoning_effort": "huge"}, 'unknown reasoning_effort "huge"'),
        ({**chat, "tool_choice": "any"}, "tool_choice must be"),
        ({**chat, "tool_choice": "required"}, "tool_choice needs tools"),
        ({**chat, "tools": [{"function": {"name": "f"}}], "tool_choice": {"function": {"name": "g"}}}, "not among"),
        ({"response_format": {"type": "yaml"}}, "response_format must be"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"json_schema": {"contains": {}}}, "json_schema: contains is not supported"),
    ]
    requests = [{**GOOD, **change, "id": i} for i, (change, _) in enumerate(cases)]
    status, replies = run_batch(daemon, json_lines([*requests, GOOD]).encode())
    assert status == 1
    assert len(replies.pop()["tokens"]) == 2
    for i, (reply, (_, cause)) in enumerate(zip(replies, cases, strict=True)):
        assert (set(reply), reply["id"]) == ({"id", "error"}, i)
        assert cause in reply["error"]["message"]
        assert reply["error"]["code"] == ("unsupported" if "supported" in cause else "invalid_request")


def test_values_that_mean_off_are_accepted(daemon):
    off = {"tools": [], "tool_choice": "none", "json_schema": None, "reasoning_effort": None, "thinking": False}
    assert len(daemon.batch([{**GOOD, **off, "stop": None, "max_tokens": 3.0}])[0]["tokens"]) == 3


def test_a_bad_line_fails_alone(daemon):
    lines = [b"{", b"[1]", b'{"prompt": "\xff"}', b'{"top_k": 1e999}', b"[" * 100_000, b"\0", b"x" * ((64 << 20) + 1)]
    status, replies = run_batch(daemon, b"\n".join([*lines, json.dumps(GOOD).encode()]))
    assert status == 1
    assert len(replies.pop()["tokens"]) == 2
    assert [reply["error"]["message"][:6] for reply in replies] == [f"line {i + 1}" for i in range(len(lines))]
    assert replies[-1]["error"]["code"] == "too_large"


def test_files_from_other_systems_read_the_same(daemon):
    line = json.dumps(GOOD)
    plain = run_batch(daemon, f"{line}\n{line}\n".encode(), "--concurrency", 1)
    assert (plain[0], len(plain[1])) == (0, 2)
    assert run_batch(daemon, f"\ufeff{line}\r\n\r\n  \r\n{line}".encode(), "--concurrency", 1) == plain
    assert run_batch(daemon, b"") == (0, [])


def test_answers_while_the_input_is_still_open(daemon):
    with piped_batch(daemon) as process:
        for i in range(3):
            process.stdin.write(json.dumps({**GOOD, "id": i})[bool(i) :] + "\n{")
            process.stdin.flush()
            assert json.loads(process.stdout.readline())["id"] == i


def test_a_slow_reader_loses_nothing(daemon):
    requests = [greedy([5 + i], 40, top_logprobs=20, id=i) for i in range(16)]
    with piped_batch(daemon) as process:
        send(process, requests)
        process.stdin.close()
        first = process.stdout.readline()
        daemon.wait_for_status(running=0, queued=0)
        replies = [json.loads(line) for line in [first, *process.stdout]]
        assert process.wait() == 0
    assert [(reply["id"], len(reply["top_logprobs"])) for reply in replies] == [(i, 40) for i in range(16)]


def test_stops_reading_while_its_output_is_not_read(daemon):
    lines, line, written = 32, json.dumps({"id": "x" * (1 << 20)}) + "\n", []

    def feed(stdin):
        for _ in range(lines):
            written.append(stdin.write(line))
        stdin.close()

    with piped_batch(daemon) as process:
        feeder = threading.Thread(target=feed, args=(process.stdin,))
        feeder.start()
        feeder.join(1)
        leads = [len(written) - read for read, _ in enumerate(process.stdout)]
    assert len(leads) == lines
    assert max(leads) <= 20


def test_concurrency_is_kept_and_a_lost_daemon_fails_every_request(tmp_path):
    model = parrot.write(tmp_path, ["again ", "and "], endless=True)
    with serve(model, "--kv-tokens", 1 << 17) as daemon, piped_batch(daemon, "--concurrency", 3) as process:
        send(process, [{"id": i, "messages": [USER]} for i in range(8)])
        process.stdin.close()
        wait_until(lambda: daemon.status()["running"] >= 3, "three requests run")
        assert [daemon.status()[key] for key in ("running", "queued")] == [3, 0]
        daemon.stop()
        replies = [json.loads(line) for line in process.stdout]
        assert process.wait() == 1
    assert [(reply["id"], "error" in reply) for reply in replies] == [(i, True) for i in range(8)]


def test_a_full_disk_is_reported(daemon):
    with open("/dev/full", "w") as full:
        line = command("latent", "batch", "--socket", daemon.socket)
        done = subprocess.run(line, input=json.dumps(GOOD), stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert done.returncode == 1
    assert "No space left" in done.stderr


@pytest.mark.parametrize(("closed", "status"), [(0, 0), (1, 1), (2, 1)])
def test_a_closed_standard_stream_is_not_mistaken_for_the_daemon(daemon, closed, status):
    lines = json.dumps(GOOD) + "\n{}\n"
    done = call("latent", "batch", "--socket", daemon.socket, stdin=lines, preexec_fn=lambda: os.close(closed))
    assert done.returncode == status
    assert len(done.stdout.splitlines()) == (2 if closed == 2 else 0)
    assert ("cannot write to standard output" in done.stderr) == (closed == 1)


def test_a_repeated_key_is_refused(daemon):
    done = call("latent", "batch", "--socket", daemon.socket, stdin='{"prompt": "a", "max_tokens": 1, "prompt": "b"}')
    assert "duplicate object key" in json.loads(done.stdout)["error"]["message"]
