"""Who the gateway admits, and that its callers can neither hurt nor observe each other."""

import contextlib
import json
import os
import re
import socket
from pathlib import Path

import openai
import parrot
import pytest
from gateway import KEYS, serve_http
from harness import call, serve, wait_until

ROUTE = "/v1/completions"
SHORT = {"model": "any", "prompt": "<think>", "max_tokens": 4}
ENDLESS = {**SHORT, "max_tokens": 200_000}
NOBODY = 65534

# The package warns of each use of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    model = parrot.write(tmp_path_factory.mktemp("endless"), ["on ", "and on "], endless=True)
    with serve(model, "--kv-tokens", 1 << 18, "--max-batch", 4, "--user-requests", 16) as running:
        yield running


@pytest.fixture(scope="module")
def keyless(talker):
    with serve_http(talker.socket) as running:
        yield running


@pytest.fixture(scope="module")
def keyed(talker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("credentials")
    lines = f"\ufeff# the team\r\n{KEYS[0]}  Ann's\r\n\r\n; retired\r\n// {KEYS[2]}\r\n  {KEYS[1]}"
    (folder / "api-keys").write_bytes(lines.encode())
    environment = {**os.environ, "CREDENTIALS_DIRECTORY": str(folder)}
    with serve_http(talker.socket, "--max-connections", 16, env=environment) as running:
        yield running


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def cached(gateway, text, key="none", **more):
    reply = gateway.client(key).completions.create(model="any", prompt=text * 200, max_tokens=1, extra_body=more)
    return reply.usage.prompt_tokens_details.cached_tokens


@contextlib.contextmanager
def as_nobody():
    if os.getuid() != 0:
        pytest.skip("only root can call as another user")
    os.seteuid(NOBODY)
    try:
        yield
    finally:
        os.seteuid(0)


def test_each_key_is_a_tenant_and_cannot_pose_as_another(keyed):
    hits = [
        cached(keyed, "a", KEYS[0], tenant="x"),
        cached(keyed, "a", KEYS[0]),
        cached(keyed, "a", KEYS[1], tenant="x"),
    ]
    assert hits == [0, 192, 0]
    for key in (KEYS[0][:-1], KEYS[2], "Ann's", "#", ";", "//"):
        with pytest.raises(openai.AuthenticationError, match="valid API key"):
            cached(keyed, "a", key)
    assert [keyed.ask(path).status for path in ("/health", "/metrics", "/v1/models")] == [200, 401, 401]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "No such file"),
        (b"# none yet\n", "holds no key"),
        (f"Production keys\n{KEYS[0]}\n".encode(), "line 1 is neither"),
        (f"{KEYS[0]}\n----------------------\n".encode(), "line 2 is neither"),
        (f"keys-of-2027-01-01\n{KEYS[0]}\n".encode(), "line 1 is neither"),
        (f"API_KEY={KEYS[0]}\n".encode(), "line 1 is neither"),
        (f"{KEYS[0]}\n".encode("utf-16"), "save the file as UTF-8"),
    ],
)
def test_a_line_that_is_no_key_stops_the_start_without_being_shown(tmp_path, contents, cause):
    if contents:
        (tmp_path / "keys").write_bytes(contents)
    done = call("latent", "http", "--listen", "127.0.0.1:0", "--api-keys", tmp_path / "keys")
    assert (done.returncode, cause in done.stderr, KEYS[0] in done.stderr) == (2, True, False)


def test_a_salt_divides_a_tenants_cache(keyless):
    hits = [cached(keyless, "b", cache_salt=salt) for salt in ("one", "two", None, "one", "one" + "x" * 1000)]
    assert hits == [0, 0, 0, 192, 0]


def test_without_keys_the_daemons_socket_decides_and_each_user_is_a_tenant(keyless, talker):
    def ask_as_nobody():
        with as_nobody():
            response = keyless.ask(ROUTE, {**SHORT, "prompt": "c" * 200})
        reply = json.loads(response.text)
        return reply["usage"]["prompt_tokens_details"]["cached_tokens"] if "usage" in reply else reply["error"]["code"]

    assert [cached(keyless, "c"), cached(keyless, "c")] == [0, 192]
    talker.socket.chmod(0o666)
    assert ask_as_nobody() == "permission_denied"  # by the socket's folder
    talker.socket.parent.chmod(0o755)
    talker.socket.chmod(0o660)
    assert ask_as_nobody() == "permission_denied"
    os.chown(talker.socket, -1, NOBODY)
    assert [ask_as_nobody(), ask_as_nobody()] == [0, 192]


def test_with_several_daemons_each_socket_decides_for_its_model(talker, tmp_path):
    talker.socket.parent.chmod(0o755)
    talker.socket.chmod(0o666)
    with (
        serve(parrot.write(tmp_path, ["no"])) as private,
        serve_http(None, "--models", f"private={private.socket},open={talker.socket}") as gateway,
    ):
        assert gateway.ask(ROUTE, {**SHORT, "model": "private"}).status == 200
        with as_nobody():
            assert [gateway.ask(ROUTE, {**SHORT, "model": name}).status for name in ("private", "open")] == [403, 200]
            models, metrics = gateway.ask("/v1/models").text, gateway.ask("/metrics").text
    assert ("private" in models, 'latentd_ready{daemon="private"}' in metrics, '"root"' in metrics) == (False,) * 3


def test_web_pages_are_kept_out_unless_allowed(keyless, talker):
    page = "https://chat.example"
    assert keyless.ask(ROUTE, SHORT, Origin=page).status == 403
    hosts = ["localhost:8000", "[::1]:80", "127.0.0.1", socket.gethostname(), "chat.example", "localhost.example"]
    assert [keyless.ask(ROUTE, SHORT, Host=host).status for host in hosts] == [200, 200, 200, 200, 403, 403]
    with serve_http(talker.socket, "--allow-origin", page, "--allow-host", "a.example,Chat.example") as open_one:
        check = open_one.ask(ROUTE, method="OPTIONS", Origin=page, Access_Control_Request_Headers="authorization")
        assert (check.status, check.getheader("Access-Control-Allow-Headers")) == (204, "authorization")
        assert open_one.ask(ROUTE, SHORT, Origin=page).getheader("Access-Control-Allow-Origin") == page
        assert open_one.ask(ROUTE, SHORT, Origin=page + ".net").status == 403
        assert [open_one.ask(ROUTE, SHORT, Host=host).status for host in hosts[-2:]] == [200, 403]


def test_a_key_with_its_share_of_requests_gets_only_itself_refused(keyed, talker):
    with contextlib.closing(keyed.connect()) as greedy:
        greedy.request("POST", ROUTE, json.dumps({**ENDLESS, "n": 8}), bearer(KEYS[0]))
        talker.wait_for_status(running=4, queued=4)
        assert [keyed.ask(ROUTE, SHORT, **bearer(key)).status for key in KEYS[:2]] == [429, 200]
    talker.wait_for_status(running=0, queued=0, kv_tokens_held=0)
    assert keyed.ask(ROUTE, {**SHORT, "n": 8}, **bearer(KEYS[0])).status == 200


def test_unfinished_bodies_and_silent_connections_keep_no_other_key_out(keyed):
    with contextlib.ExitStack() as stack:
        for _ in range(100):
            stack.enter_context(contextlib.closing(keyed.connect())).connect()

        def is_refused_after_more_bodies():
            """A body that arrives while the probe holds the last place is refused, so every try sends more."""
            for _ in range(16):
                connection = stack.enter_context(contextlib.closing(keyed.connect()))
                connection.request("POST", ROUTE, b"{", {"Content-Length": "1000", **bearer(KEYS[0])})
            return keyed.ask(ROUTE, SHORT, **bearer(KEYS[0])).status == 429

        wait_until(is_refused_after_more_bodies, "the first key has its share")
        assert keyed.ask(ROUTE, SHORT, **bearer(KEYS[1])).status == 200


def test_choices_share_one_prefill(keyless, talker):
    before = talker.status()
    reply = keyless.client().completions.create(model="any", prompt="d" * 640, n=6, max_tokens=2)
    after = talker.status()
    computed = sum(sign * (s["prompt_tokens"] - s["cached_tokens"]) for sign, s in [(1, after), (-1, before)])
    assert (len(reply.choices), reply.usage.completion_tokens) == (6, 12)
    assert computed <= reply.usage.prompt_tokens + 5 * 64  # each of the others computes its last page


def test_a_bodys_memory_is_bounded_as_parsed_and_given_back(keyless):
    def resident_mib():
        return int(re.findall(r"RssAnon:\s+(\d+)", Path(f"/proc/{keyless.process.pid}/status").read_text())[0]) >> 10

    refused = keyless.ask(ROUTE, {**SHORT, "metadata": [{}] * 1_000_000})
    assert (refused.status, "so many values" in refused.text) == (413, True)
    before = resident_mib()
    assert keyless.ask(ROUTE, {**SHORT, "metadata": [{}] * 300_000}).status == 200
    if b"libasan" not in Path(f"/proc/{keyless.process.pid}/maps").read_bytes():  # which keeps what is freed
        wait_until(lambda: resident_mib() < before + 16, "the memory is given back")
