"""What an operator of the gateway has: several daemons, keys that reload, a journal, metrics and a dashboard."""

import contextlib
import hashlib
import json
import os
import re
import signal
import socket
import subprocess
import time

import parrot
import pytest
from gateway import KEYS, serve_http
from harness import PATIENCE_SECONDS, ROOT, call, serve, wait_until

ROUTE = "/v1/completions"
SHORT = {"prompt": "<think>", "max_tokens": 1}
ENDLESS = {**SHORT, "max_tokens": 200_000, "stream": True}


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    model = parrot.write(tmp_path_factory.mktemp("operating") / "talker", ["on ", "and on "], endless=True)
    with serve(model, "--kv-tokens", 1 << 18, "--max-batch", 1) as running:
        yield running


def label(note, key):
    return f"{note}-{hashlib.sha256(key.encode()).hexdigest()[:8]}"


def entries(gateway, count):
    def found():
        lines = re.findall(r"^latent: (caller=.*)\n", gateway.log(), re.MULTILINE)
        return len(lines) >= count and [dict(field.split("=") for field in line.split()) for line in lines]

    return wait_until(found, f"{count} requests are logged")


def samples(text):
    return {name: float(value) for name, value in re.findall(r"^(latent.*) (\S+)$", text, re.MULTILINE)}


def test_requests_are_routed_by_model(talker, tmp_path):
    with serve(parrot.write(tmp_path / "other", ["no"], ["Hm."])) as other:
        table = f"big={talker.socket},small={other.socket},alias={talker.socket},gone={tmp_path}/none"
        with (
            serve_http(None, "--models", table) as gateway,
            serve_http(None, "--models", f"a={talker.socket},*={other.socket}") as lenient,
        ):

            def ask(model, through=gateway):
                reply = json.loads(through.ask(ROUTE, {**SHORT, "model": model, "logprobs": 0}).text)
                return (
                    reply["error"]["code"]
                    if "error" in reply
                    else (reply["model"], *reply["choices"][0]["logprobs"]["tokens"])
                )

            assert [*map(ask, ("small", "alias", None))] == [("small", "Hm."), ("alias", "Let me "), ("big", "Let me ")]
            assert [ask("gone"), ask("other"), ask("any", lenient)] == [
                "no_daemon",
                "model_not_found",
                ("other", "Hm."),
            ]
            assert [model.id for model in gateway.client().models.list()] == ["big", "small", "alias"]
            assert [each.ask("/health").status for each in (gateway, lenient)] == [503, 200]
            metrics = samples(gateway.ask("/metrics").text)
            assert [metrics.get(f'latent_http_daemon_up{{daemon="{name}"}}') for name in ("big", "alias", "gone")] == [
                1,
                None,
                0,
            ]
            assert metrics['latentd_requests_total{daemon="small"}'] == 2


@pytest.mark.parametrize("flags", [("a",), ("a=",), ("a=x,",), ("a=x,a=y",), ("a=x", "--socket", "y")])
def test_a_wrong_table_of_models_is_a_wrong_call(flags):
    done = call("latent", "http", "--listen", "127.0.0.1:0", "--models", *flags)
    assert (done.returncode, "--models" in done.stderr) == (2, True)


def test_sighup_reloads_the_keys_unless_the_file_is_wrong(talker, tmp_path):
    path = tmp_path / "keys"
    path.write_text(KEYS[0])
    with serve_http(talker.socket, "--api-keys", path) as gateway:

        def statuses_with(contents, said):
            path.write_text(contents)
            gateway.process.send_signal(signal.SIGHUP)
            wait_until(lambda: said in gateway.log(), "it has read the file")
            return [gateway.ask(ROUTE, SHORT, x_api_key=key).status for key in KEYS]

        assert statuses_with(f"{KEYS[1]}\n{KEYS[2]}", "again; API keys: 2") == [401, 200, 200]
        assert statuses_with(f"{KEYS[0]}\nOld keys", "stay as they were") == [401, 200, 200]


def test_each_request_has_one_entry_with_its_figures_and_neither_text_nor_key(talker, tmp_path):
    (tmp_path / "keys").write_text(f"{KEYS[0]} the build farm\n{KEYS[1]} was {KEYS[2]}\n")
    with serve_http(talker.socket, "--api-keys", tmp_path / "keys") as gateway:
        asked = {"prompt": "secret " * 20 + "<think>", "max_tokens": 3, "add_special_tokens": False}
        requests = [
            (ROUTE, asked, KEYS[0]),
            (ROUTE, {**asked, "n": 2, "stream": True}, KEYS[0]),
            ("/v1/responses", {"input": [{"type": "secret"}]}, KEYS[1]),
            ("/v1/embeddings", {}, KEYS[1]),
            (f"/{KEYS[0]}", {}, KEYS[1]),
            (ROUTE, asked, KEYS[2]),
        ]
        for count, (route, body, key) in enumerate(requests, 1):
            gateway.ask(route, body, x_api_key=key)
            logged = entries(gateway, count)
        assert not any(word in gateway.log() for word in ("secret", *KEYS))
    times = [float(logged[0].pop(name)) for name in ("queue_ms", "first_token_ms", "total_ms")]
    assert times == sorted(times) and times[0] >= 0
    farm, second = label("the-build-farm", KEYS[0]), label("key", KEYS[1])
    assert logged[0] == {
        "caller": farm,
        "address": "127.0.0.1",
        "route": ROUTE,
        "model": "talker",
        "status": "200",
        "finish": "length",
    } | {"prompt_tokens": "141", "cached_tokens": "0", "generated_tokens": "3"}
    assert (logged[1]["cached_tokens"], logged[1]["generated_tokens"]) == ("128", "6")
    assert [[entry.get(name) for name in ("caller", "route", "status", "cause", "param")] for entry in logged[2:]] == [
        [second, "/v1/responses", "400", "unsupported", "input"],
        [second, "/v1/embeddings", "404", "not_found", None],
        [second, "unknown", "404", "not_found", None],
        ["-", ROUTE, "401", "invalid_api_key", None],
    ]


def test_a_wait_for_a_slot_is_queue_time_and_a_caller_that_leaves_is_logged(talker):
    with serve_http(talker.socket) as gateway, contextlib.closing(gateway.connect()) as waiting:
        with contextlib.closing(gateway.connect()) as running:
            running.request("POST", ROUTE, json.dumps(ENDLESS))
            with running.getresponse():
                waiting.request("POST", ROUTE, json.dumps(SHORT))
                wait_until(lambda: talker.status()["queued"] == 1, "the second waits")
                time.sleep(0.1)
        waiting.getresponse().read()
        logged = {entry["status"]: entry for entry in entries(gateway, 2)}
    assert 100 < float(logged["200"]["queue_ms"]) <= float(logged["200"]["first_token_ms"])
    assert (logged["499"]["cause"], logged["499"]["finish"]) == ("abandoned", "cancelled")
    assert int(logged["499"]["prompt_tokens"]) > 0 < int(logged["499"]["generated_tokens"])


def test_under_systemd_an_entry_has_fields(talker, tmp_path):
    """A socket of the test's stands in for the journal's, in a mount namespace of the gateway's own."""
    if os.getuid() != 0 or subprocess.run(["unshare", "--mount", "true"], capture_output=True, check=False).returncode:
        pytest.skip("it takes the right to make a mount namespace")
    script = f"""mount -t tmpfs none /run && mkdir -p /run/systemd/journal &&
        ln -s {tmp_path}/journal /run/systemd/journal/socket &&
        JOURNAL_STREAM=$(stat -Lc %d:%i /proc/$$/fd/2) exec "$@" """
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journal:
        journal.bind(str(tmp_path / "journal"))
        journal.settimeout(PATIENCE_SECONDS)
        with serve_http(talker.socket, wrapper=["unshare", "--mount", "sh", "-c", script, "sh"]) as gateway:
            gateway.ask(ROUTE, {**SHORT, "top_p": 7})
            fields = dict(line.split("=", 1) for line in journal.recv(4096).decode().splitlines())
    wanted = {"LATENT_CALLER": "root", "LATENT_STATUS": "400", "LATENT_PARAM": "top_p", "PRIORITY": "4"}
    assert wanted.items() <= fields.items() and fields["MESSAGE"].startswith("caller=root ")


def test_a_tenant_sees_its_own_metrics_and_an_operator_everyones(talker, tmp_path):
    (tmp_path / "keys").write_text(f"{KEYS[0]} ann\n{KEYS[1]} bob\n{KEYS[2]} scraper\n")
    ann, bob, scraper = map(label, ("ann", "bob", "scraper"), KEYS)
    with serve_http(talker.socket, "--api-keys", tmp_path / "keys", "--operators", scraper) as gateway:
        for key, more in (KEYS[0], {"n": 2}), (KEYS[0], {"stop": "me"}), (KEYS[1], {"top_p": 7}):
            gateway.ask(ROUTE, {**SHORT, **more}, x_api_key=key)
        entries(gateway, 3)
        own, everyones = (gateway.ask("/metrics", x_api_key=key).text for key in KEYS[1:])
    assert set(re.findall('tenant="(.*?)"', own)) == {bob}
    assert {
        f'latent_http_requests_total{{tenant="{ann}",route="{ROUTE}",code="200",cause=""}}': 2,
        f'latent_http_requests_total{{tenant="{bob}",route="{ROUTE}",code="400",cause="invalid_request"}}': 1,
        f'latent_http_finishes_total{{tenant="{ann}",reason="length"}}': 2,
        f'latent_http_finishes_total{{tenant="{ann}",reason="stop"}}': 1,
        f'latent_http_generated_tokens_total{{tenant="{ann}"}}': 3,
        f'latent_http_queue_seconds_bucket{{tenant="{ann}",le="+Inf"}}': 2,
    }.items() <= samples(everyones).items()


def test_evictions_are_counted_and_the_dashboard_asks_only_for_what_exists(tmp_path):
    with serve(parrot.write(tmp_path, ["no"]), "--kv-tokens", 512) as daemon, serve_http(daemon.socket) as gateway:
        for letter in "ab":
            gateway.ask(ROUTE, {**SHORT, "prompt": letter * 400})
        entries(gateway, 2)
        served = samples(gateway.ask("/metrics").text)
    assert served["latentd_evicted_tokens_total"] == 320  # the second takes 7 pages, and 2 of the 8 were not cached
    labels = {name.partition("{")[0]: {"instance", "daemon", *re.findall(r'(\w+)="', name)} for name in served}
    dashboard = json.loads((ROOT / "docs/grafana.json").read_text())
    queries = [
        f"{target['expr']} {target['legendFormat']}" for panel in dashboard["panels"] for target in panel["targets"]
    ]
    assert len(queries) > 10
    for query in [*queries, dashboard["templating"]["list"][1]["query"]]:
        grouped = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        used = {*grouped, *re.findall(r"(\w+)[=!]~?", query), *re.findall(r"\{\{(\w+)\}\}", query)}
        names = re.findall(r"\blatent\w+", query)
        assert names and all(used <= labels[name] for name in names), query
