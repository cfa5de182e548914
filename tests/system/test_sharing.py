"""Several users on one daemon: their shares, limits and privacy, and the figures that all of them may read."""

import contextlib
import itertools
import json
import os
import re
import subprocess
import tempfile

import checkpoints
import pytest
import raw_client as raw
from harness import PATIENCE_SECONDS, ROOT, call, command, greedy, json_lines, serve

ALICE, BOB, CAROL, TEAM = 61001, 61002, 61003, 61100
PROMPT = [checkpoints.BYTE_BASE + i % 200 for i in range(200)]


def as_user(uid, group=None, extra_groups=()):
    return {"user": uid, "group": group or uid, "extra_groups": list(extra_groups)}


@contextlib.contextmanager
def serve_everyone(checkpoint, *flags):
    if os.geteuid() != 0:
        pytest.skip("only root can run a client as another user")
    try:
        call("latent", "--version", **as_user(ALICE))
    except OSError:
        pytest.skip("other users cannot run what is in the build folder")
    with serve(checkpoint, *flags) as daemon:
        daemon.socket.parent.chmod(0o755)
        daemon.socket.chmod(0o666)
        yield daemon


def ask(daemon, request, who):
    done = call("latent", "batch", "--socket", daemon.socket, stdin=json_lines([request]), **who)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


def cached(daemon, who, **more):
    return ask(daemon, greedy(PROMPT, 1, **more), who)["usage"]["cached_tokens"]


def test_the_cache_is_private_to_each_user(checkpoint):
    with serve_everyone(checkpoint) as daemon:
        users = [{}, as_user(ALICE, TEAM), as_user(BOB, TEAM)]
        assert [cached(daemon, who) for who in users * 2] == [0] * 3 + [192] * 3


def test_only_the_named_group_shares_a_cache(checkpoint):
    with serve_everyone(checkpoint, "--shared-cache-group", TEAM) as daemon:
        assert cached(daemon, as_user(ALICE, TEAM)) == 0
        assert cached(daemon, as_user(BOB, extra_groups=[5, TEAM])) == 192
        assert cached(daemon, as_user(BOB, TEAM), tenant="own") == 0
        assert cached(daemon, as_user(CAROL, extra_groups=[5])) == 0
        assert cached(daemon, as_user(TEAM, CAROL)) == 0


def test_an_unknown_group_stops_the_start(checkpoint):
    done = call("latentd", "--config", os.devnull, "--model", checkpoint, "--shared-cache-group", "no-such-group")
    assert (done.returncode, "no group 'no-such-group'" in done.stderr) == (2, True)


def never_ending(request_id, prompt=b"Go on"):
    """Its events fill the ring, and then it stays paused for as long as nobody reads them."""
    return raw.generate(request_id, prompt, 4000, top_logprobs=20)


def next_error(client):
    while (event := client.receive())[1] != raw.ERROR:
        pass
    return event[0], event[2]


def test_a_user_at_the_limit_of_requests_is_refused_on_every_connection(checkpoint):
    with serve(checkpoint, "--user-requests", 8) as daemon:
        with raw.Client(daemon) as client:
            for request_id in range(8):
                client.send(never_ending(request_id))
            daemon.wait_for_status(requests=8)
            (reply,) = daemon.try_batch([greedy(PROMPT, 1)])
            assert reply["error"]["code"] == "overloaded"
            assert "user-requests" in reply["error"]["message"]
        daemon.wait_for_status(running=0, queued=0, refused_requests=1)
        daemon.batch([greedy(PROMPT[:5], 2)] * 100, concurrency=8)


def test_one_user_at_the_limit_leaves_the_others_served(checkpoint):
    with serve_everyone(checkpoint, "--user-requests", 8) as daemon, raw.Client(daemon) as client:
        for request_id in range(8):
            client.send(never_ending(request_id))
        daemon.wait_for_status(requests=8)
        assert len(ask(daemon, greedy(PROMPT, 3), as_user(ALICE))["tokens"]) == 3


def test_a_tenant_does_not_wait_for_the_workers_behind_another_tenants_queue(daemon):
    def request(request_id, tenant, schema):
        body = raw.field(1, raw.field(2, b"Go")) + raw.field(2, 1) + raw.field(20, tenant)
        return raw.framed(raw.request(request_id, raw.GENERATE, body + raw.field(21, json.dumps(schema).encode())))

    flood = [request(i, b"a", {"type": "string", "pattern": f"^([a-z]+ ){{1,{20 + i}}}$"}) for i in range(60)]
    with raw.Client(daemon) as client:
        client.write(b"".join([*flood, request(99, b"b", {"type": "null"})]))
        events = iter(client.receive, None)
        earlier = {event[0] for event in itertools.takewhile(lambda event: event[0] != 99, events)}
    assert len(earlier) < 40


def test_the_memory_of_requests_is_limited(checkpoint):
    with serve(checkpoint, "--user-request-memory", 1) as daemon:
        (reply,) = daemon.try_batch([{"prompt": "x" * (2 << 20)}])
        assert reply["error"]["code"] == "too_large"
        with raw.Client(daemon) as client:
            client.write(b"".join(raw.framed(never_ending(request_id)) for request_id in range(100)))
            first_refused, event = next_error(client)
            assert 30 < first_refused <= 64
            assert b"user-request-memory" in event
        daemon.wait_for_status(running=0, queued=0)
        daemon.batch([greedy(PROMPT[:5], 2)] * 200, concurrency=16)


def test_the_protocol_lets_no_message_nest_deeply():
    """The decoder recurses as far as the types allow."""
    text = re.sub(r"//.*", "", (ROOT / "proto" / "latent.proto").read_text())
    bodies = dict(re.findall(r"(?ms)^message (\w+) \{(\}|.*?^\})", text))

    def depth(name):
        return 1 + max((depth(kind) for kind in re.findall(r"(\w+) \w+ =", bodies[name]) if kind in bodies), default=0)

    assert max(map(depth, bodies)) == 7


def test_a_newcomer_does_not_wait_behind_another_users_queue(checkpoint):
    flood = [greedy(PROMPT[:5], 2000, tenant=str(i)) for i in range(1000)]
    with serve_everyone(checkpoint, "--max-batch", 4) as daemon, tempfile.TemporaryFile("w+") as lines:
        lines.write(json_lines(flood))
        lines.seek(0)
        line = command("latent", "batch", "--socket", daemon.socket, "--concurrency", len(flood))
        with subprocess.Popen(line, stdin=lines, stdout=subprocess.DEVNULL, **as_user(ALICE)) as flooder:
            try:
                daemon.wait_for_status(requests=len(flood))
                assert len(ask(daemon, greedy(PROMPT, 3), as_user(BOB))["tokens"]) == 3
                assert daemon.status()["queued"] > len(flood) / 2
            finally:
                flooder.kill()


def test_no_text_reaches_the_log_or_the_status(checkpoint):
    secret = "xyzzy"
    requests = [
        {"prompt": secret * 200, "max_tokens": 4, "tenant": secret, "stop": [secret]},
        {"messages": [{"role": "user", "content": secret}], "max_tokens": 4},
        {"messages": [{"role": secret, "content": secret}]},
        {"prompt": secret * 100000},
        {"prompt": secret, "temperature": -1, "tenant": secret},
    ]
    with serve(checkpoint) as daemon:
        assert ["error" in reply for reply in daemon.try_batch(requests)] == [False, False, True, True, True]
        with raw.Client(daemon) as client:
            client.send(never_ending(1, secret.encode()))
            client.receive()
            views = [
                call("latent", "status", "--socket", daemon.socket, *flags).stdout
                for flags in ((), ("--json",), ("--prometheus",))
            ]
            with raw.Client(daemon) as onlooker:
                onlooker.send(raw.request(1, raw.GET_STATUS))
                views.append(onlooker.receive()[2].decode("latin-1"))
            client.send(b"\xff" + secret.encode())
            client.await_hang_up()
        daemon.wait_for_status(clients=1)
        assert "malformed" in daemon.log()
        assert [bool(text) and secret not in text for text in [*views, daemon.log()]] == [True] * 5


def read_metrics(daemon):
    """Checks the text format, and returns the samples."""
    text = call("latent", "status", "--prometheus", "--socket", daemon.socket).stdout
    assert text.endswith("\n")
    samples, family = {}, None
    for line in text.splitlines():
        if typed := re.fullmatch(r"# TYPE (latentd_\w+) (gauge|counter|histogram)", line):
            family = typed[1]
            assert family.endswith("_total") == (typed[2] == "counter")
        elif not line.startswith("# HELP latentd_"):
            labels = r'(\{(\w+="([^"\\]|\\["\\n])*",?)+\})?'
            assert re.fullmatch(rf"{family}(_bucket|_sum|_count)?{labels} [\d.]+", line), line
            name, value = line.removeprefix("latentd_").rsplit(" ", 1)
            assert name not in samples
            samples[name] = float(value)
    return samples


def test_metrics_count_what_was_served(checkpoint, tmp_path):
    model = tmp_path / 'a "b\\c'
    model.symlink_to(checkpoint)
    with serve(model) as daemon:
        daemon.batch([greedy(PROMPT, 5)] * 3, concurrency=1)
        samples = read_metrics(daemon)
    wanted = {
        "ready": 1,
        "requests_total": 3,
        "requests_queued": 0,
        "prompt_tokens_total": 600,
        "cached_tokens_total": 384,
        "generated_tokens_total": 15,
        "kv_pool_tokens": 16384,
        "kv_held_tokens": 0,
    }
    assert {name: samples[name] for name in wanted} == wanted
    for histogram, count in ("time_to_first_token_seconds", 3), ("time_per_token_seconds", 12):
        buckets = [value for name, value in samples.items() if name.startswith(histogram + "_bucket")]
        assert buckets == sorted(buckets)
        assert samples[histogram + '_bucket{le="+Inf"}'] == samples[histogram + "_count"] == count
        assert samples[histogram + "_sum"] > 0


@contextlib.contextmanager
def watch(daemon, *flags):
    line = command("latent", "status", "--watch", "--interval", 0.05, "--socket", daemon.socket, *flags)
    with subprocess.Popen(["timeout", str(PATIENCE_SECONDS), *line], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout
        finally:
            process.terminate()


def test_watching_follows_the_load(daemon):
    with watch(daemon) as text, watch(daemon, "--json") as objects:
        assert any(line.startswith("now ") for line in text)
        before = json.loads(next(objects))["generated_tokens"]
        daemon.batch([greedy(PROMPT, 7)])
        assert any(json.loads(line)["generated_tokens"] >= before + 7 for line in objects)
        assert any("ms to the first token" in line for line in text)


def test_metrics_cannot_be_watched():
    assert call("latent", "status", "--prometheus", "--watch").returncode == 2
