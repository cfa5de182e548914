"""`latent http` as a service: limits, clients that leave, a daemon that does, and its socket."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import parrot
import pytest
from gateway import serve_http
from harness import call, serve, wait_until

ENDLESS = {"model": "any", "prompt": "<think>", "max_tokens": 200_000}
SHORT = {**ENDLESS, "max_tokens": 4}
ROUTE = "/v1/completions"

# The package warns of each use of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return parrot.write(tmp_path_factory.mktemp("endless"), ["on ", "and on "], endless=True)


@pytest.fixture(scope="module")
def talker(model):
    with serve(model, "--kv-tokens", 1 << 18, "--max-batch", 2) as running:
        yield running


@pytest.fixture(scope="module")
def gateway(talker):
    with serve_http(talker.socket, "--max-body", 1) as running:
        yield running


def begin(gateway, **more):
    connection = gateway.connect()
    connection.request("POST", ROUTE, json.dumps({**ENDLESS, **more}))
    return connection


def test_a_body_over_the_limit_is_refused(gateway):
    fits = json.dumps(SHORT).encode().ljust(1 << 20)
    assert gateway.ask(ROUTE, fits).status == gateway.ask(ROUTE, iter([fits])).status == 200
    assert gateway.ask(ROUTE, fits + b" ").status == gateway.ask(ROUTE, iter([fits, b" "])).status == 413
    announced = gateway.ask(ROUTE, b"", Content_Length=str(1 << 40))
    assert (announced.status, json.loads(announced.text)["error"]["code"]) == (413, "too_large")


def test_a_client_that_leaves_is_cancelled_whether_queued_waiting_or_streaming(gateway, talker):
    waiting, streaming = begin(gateway), begin(gateway, stream=True)
    talker.wait_for_status(running=2)
    response = streaming.getresponse()
    assert response.readline().startswith(b"data: ")
    queued = begin(gateway, stream=True)
    talker.wait_for_status(queued=1)
    queued.close()
    talker.wait_for_status(queued=0, running=2)
    for each in (waiting, response, streaming):
        each.close()
    talker.wait_for_status(running=0, kv_tokens_held=0, clients=1)
    wait_until(lambda: "\nlatent_http_abandoned_requests_total 3\n" in gateway.ask("/metrics").text, "all are counted")


def test_a_stream_that_waits_gets_its_headers_and_comments(talker):
    with serve_http(talker.socket, "--keep-alive", 0.05) as gateway, contextlib.closing(begin(gateway, n=16)):
        talker.wait_for_status(running=2)
        with contextlib.closing(begin(gateway, stream=True)) as waiting, waiting.getresponse() as response:
            assert (response.status, response.readline()) == (200, b": keep-alive\n")


def test_a_client_that_does_not_read_holds_up_nobody(gateway, talker):
    with contextlib.closing(begin(gateway, stream=True, logprobs=20)), ThreadPoolExecutor(8) as pool:
        talker.wait_for_status(running=1)
        client = gateway.client()
        texts = pool.map(lambda _: client.completions.create(**SHORT).choices[0].text, range(32))
        assert set(texts) == {"Let me ponder.</think>on "}


def test_it_outlives_the_daemon_and_serves_the_next_ones_model(model, tmp_path):
    link = tmp_path / "socket"
    with serve_http(link) as gateway:
        client = gateway.client()
        with serve(model, "--kv-tokens", 1 << 18) as first:
            link.symlink_to(first.socket)
            assert "\nlatentd_ready 1\n" in gateway.ask("/metrics").text
            stream = client.completions.create(**ENDLESS, stream=True, logprobs=0)
            assert next(stream).choices[0].logprobs.tokens[0] == "Let me "
            first.stop()
            with pytest.raises(openai.APIError) as caught:
                list(stream)
            assert (caught.value.type, caught.value.code) == ("server_error", "unavailable")
        assert gateway.ask("/health").status == gateway.ask(ROUTE, SHORT).status == 503
        metrics = gateway.ask("/metrics").text
        assert "\nlatent_http_daemon_up 0\n" in metrics and '\nlatent_http_responses_total{code="503"} 2\n' in metrics

        with serve(parrot.write(tmp_path / "other", ["no"], ["Hm."])) as second:
            link.unlink()
            link.symlink_to(second.socket)
            assert client.completions.create(**SHORT, logprobs=0).choices[0].logprobs.tokens[0] == "Hm."


def test_a_daemon_that_was_told_to_sleep_is_not_healthy(gateway, talker):
    for order, status in ("sleep", 503), ("wake", 200):
        assert call("latent", order, "--socket", talker.socket).returncode == 0
        assert gateway.ask("/health").status == gateway.ask(ROUTE, SHORT).status == status


def test_the_daemons_limits_are_rate_limits(model):
    with serve(model, "--user-requests", 1, "--kv-tokens", 1 << 18) as daemon, serve_http(daemon.socket) as gateway:
        with contextlib.closing(begin(gateway)), pytest.raises(openai.RateLimitError):
            daemon.wait_for_status(running=1)
            gateway.client().completions.create(**SHORT)


def test_a_stop_lets_requests_finish_for_a_while(talker):
    with serve_http(talker.socket, "--drain-timeout", 100) as gateway:
        with contextlib.closing(gateway.connect()) as slow:
            body = json.dumps(SHORT).encode()
            slow.request("POST", ROUTE, body[:5], {"Content-Length": str(len(body))})
            wait_until(lambda: "\nlatent_http_requests_active 2\n" in gateway.ask("/metrics").text, "it has begun")
            gateway.process.terminate()
            slow.send(body[5:])
            assert json.load(slow.getresponse())["usage"]["completion_tokens"] == 4
        gateway.process.wait()
    with serve_http(talker.socket, "--drain-timeout", 0) as gateway:
        endless = begin(gateway)
        talker.wait_for_status(running=1)
    talker.wait_for_status(running=0)
    endless.close()


def test_a_unix_socket(talker, tmp_path):
    path = tmp_path / "http"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    with serve_http(talker.socket, "--listen", path), socket.socket(socket.AF_UNIX) as caller:
        second = call("latent", "http", "--listen", path)
        assert (second.returncode, "in use" in second.stderr) == (1, True)
        caller.connect(str(path))
        caller.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        assert caller.makefile().read().endswith('{"status":"ok"}')
    assert not path.exists()


def test_a_socket_from_systemd_outlasts_each_gateway(talker):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        wrapper = ["bash", "-c", f'LISTEN_PID=$$ LISTEN_FDS=1 exec "$@" 3<&{listener.fileno()}', "bash"]
        for _ in range(2):
            with serve_http(talker.socket, wrapper=wrapper, pass_fds=[listener.fileno()]) as gateway:
                assert gateway.address == f"http://127.0.0.1:{listener.getsockname()[1]}"
                assert gateway.ask(ROUTE, SHORT).status == 200
