"""The Python package in client/python, against a daemon whose replies are known."""

import asyncio
import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import parrot
import pytest
from harness import BUILD, PATIENCE_SECONDS, ROOT, call, launch, serve

LIBRARY = BUILD / "lib/liblatent-client.so.1"
os.environ["LATENT_LIBRARY"] = str(LIBRARY)
sys.path.insert(0, str(ROOT / "client/python"))

from latent_client import AsyncClient, Client, LatentError, Reply  # noqa: E402

CALL = ["Let me lööok.", '\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="clock">\n', '<｜DSML｜parameter name="zone" ']
CALL += ['string="true">U"TC', "</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>"]
TOOLS = [{"type": "function", "function": {"name": "clock", "parameters": {"type": "object"}}}]
LONG = {"ignore_eos": True, "temperature": 0, "max_tokens": 10_000}

SANITIZED = b"__asan_init" in LIBRARY.read_bytes()


@pytest.fixture(autouse=True)
def needs_the_sanitizers_runtime(request):
    if SANITIZED and "LD_PRELOAD" not in os.environ and request.node.name != "test_all_this_with_the_sanitizers":
        pytest.skip("a sanitized library loads only in the process that test_all_this_with_the_sanitizers starts")


@pytest.mark.skipif(not SANITIZED or "LD_PRELOAD" in os.environ, reason="only for a sanitized build")
def test_all_this_with_the_sanitizers():
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True)
    env = {**os.environ, "LD_PRELOAD": runtime.strip(), "ASAN_OPTIONS": "detect_leaks=0"}
    line = [sys.executable, "-m", "pytest", __file__, "-k", "not pip and not schema"]
    done = subprocess.run(line, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return parrot.write(tmp_path_factory.mktemp("caller"), CALL)


@pytest.fixture(scope="module")
def caller(model):
    with serve(model, "--chat-format", "v4") as running:
        yield running


@pytest.fixture
def client(caller):
    with Client(caller.socket) as opened:
        yield opened


def in_time(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE_SECONDS))


def test_a_reply_has_what_latent_batch_gives(daemon):
    request = {"prompt": "Zwölf\0🦜", "max_tokens": 6, "seed": 3, "temperature": 0.75, "logit_bias": {5: 2.5}}
    request |= {"logprobs": True, "top_logprobs": 2, "prompt_logprobs": True}
    (expected,) = daemon.batch([request])
    with Client(daemon.socket) as client:
        reply = client.generate(**request)
        assert client.tokenize(prompt=request["prompt"]) == expected.pop("prompt_tokens")
        assert client.status().keys() == daemon.status().keys()
    assert {key: getattr(reply, key) for key in expected.keys() - {"id"}} | {"id": None} == expected


def test_a_tool_loop_with_a_history_of_ones_own(client):
    events = list(client.stream("q", tools=TOOLS, thinking=True, temperature=0))
    reply = Reply.from_events(events)
    (made,) = reply.tool_calls
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Let me ponder.", CALL[0], "tool_calls")
    assert (made["function"]["name"], json.loads(made["function"]["arguments"])) == ("clock", {"zone": 'U"TC'})
    pieces = [event.tool_call["function"]["arguments"] for event in events if event.type == "tool_delta"]
    assert "".join(pieces) == made["function"]["arguments"]
    result = {"role": "tool", "tool_call_id": made["id"], "content": "noon"}
    again = client.generate(messages=({"role": "user", "content": "q"}, reply.message, result), tools=TOOLS)
    assert again.usage["prompt_tokens"] > reply.usage["prompt_tokens"]


def test_a_conversation_keeps_its_turns_and_is_the_chats_file(client, caller, tmp_path):
    chat = client.conversation("Be brief.")
    reply = chat.generate("q", tools=TOOLS, thinking=True, temperature=0)
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0]["id"], "content": "noon"}
    second = chat.generate(messages=[result], temperature=0)
    opening = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "q"}]
    assert chat.messages == [*opening, reply.message, result, second.message]
    assert second.finish_reason == "tool_calls"
    chat.truncate(-4)
    (path := tmp_path / "chat").write_bytes(chat.save())
    assert call("latent", "chat", "--socket", caller.socket, "--load", path, "--save", path, "q").returncode == 0
    assert client.conversation(saved=path.read_bytes()).messages[:2] == opening
    with pytest.raises(LatentError, match="not a saved conversation"):
        client.conversation(saved=b"Buy milk.")


def test_a_schema_is_enforced(daemon):
    schema = {"type": "object", "properties": {"n": {"enum": [1.5, 2.5]}}, "required": ["n"]}
    with Client(daemon.socket) as client:
        assert json.loads(client.generate("A number?", json_schema=schema, seed=1).text) in ({"n": 1.5}, {"n": 2.5})


@pytest.mark.parametrize(
    ("keys", "code", "cause"),
    [
        ({"prompt": "a", "max_token": 1}, "invalid_request", 'unknown key "max_token"'),
        ({"prompt": "a", "temperature": "hot"}, "invalid_request", "temperature must be a number"),
        ({"prompt": "a", "top_p": 7}, "invalid_request", "top_p"),
        ({"prompt": "a", "n": 2}, "unsupported", "n "),
        ({"prompt": "x" * 20_000}, "context_exceeded", "token"),
        ({}, "invalid_request", "needs tokens, prompt or messages"),
    ],
)
def test_a_bad_request_fails_alone_and_prints_nothing(client, capfd, keys, code, cause):
    with pytest.raises(LatentError, match=cause) as caught:
        client.generate(**keys)
    assert caught.value.code == code
    assert client.generate("cut \ud83d", max_tokens=1, temperature=0).text == CALL[0]
    assert capfd.readouterr() == ("", "")


def test_leaving_a_stream_cancels_it(client, caller):
    chat = client.conversation()
    for source in (client, chat):
        for _ in source.stream("q", **LONG):
            break
    assert [message["role"] for message in chat.messages] == ["user", "assistant"]
    assert chat.generate("again", max_tokens=1).finish_reason == "length"
    caller.wait_for_status(running=0)


def test_streams_may_be_interleaved_and_shared_by_threads(client):
    def count(tokens):
        request = LONG | {"max_tokens": tokens}
        reply = client.generate("q", **request) if tokens % 2 else Reply.from_events([*client.stream("q", **request)])
        return len(reply.tokens)

    first, second = (client.stream("q", **LONG | {"max_tokens": tokens}) for tokens in (30, 3))
    assert len(next(first).tokens) + sum(len(event.tokens) for event in [*second, *first]) == 33
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(count, range(1, 65))) == list(range(1, 65))


def test_ctrl_c_is_raised_and_the_client_goes_on(client, caller):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    caller.process.send_signal(signal.SIGSTOP)
    try:
        threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            client.generate("q", **LONG)
    finally:
        caller.process.send_signal(signal.SIGCONT)
        signal.signal(signal.SIGINT, usual)
    assert client.generate("q", max_tokens=2).finish_reason == "length"


def test_a_closed_or_inherited_client_says_so(client, tmp_path):
    with pytest.raises(LatentError) as caught:
        Client(tmp_path / "absent")
    assert caught.value.code == "no_daemon"
    chat, stream = client.conversation("Kept."), client.stream("q", **LONG)
    next(stream)
    if (child := os.fork()) == 0:
        try:
            stream.close()
            client.generate("q")
        finally:
            os._exit("after a fork" not in str(sys.exception()))
    assert os.waitpid(child, 0)[1] == 0
    client.close()
    for use in (lambda: list(stream), lambda: chat.generate("q"), client.conversation):
        with pytest.raises(LatentError, match="closed"):
            use()
    assert chat.messages == [{"role": "system", "content": "Kept."}]


def test_asyncio_runs_many_streams_and_cancels_with_the_task(caller):
    async def main():
        async with AsyncClient(caller.socket) as client:
            endless = asyncio.create_task(client.generate("q", **LONG))
            replies = await asyncio.gather(*(client.generate("q", **LONG | {"max_tokens": n}) for n in range(1, 65)))
            assert [len(reply.tokens) for reply in replies] == list(range(1, 65))
            endless.cancel()
            chat = client.conversation()
            async for _ in chat.stream("q", **LONG):
                break
            await asyncio.gather(*(chat.generate(text, temperature=0) for text in "ab"))
            assert [message["content"] for message in chat.messages[::2]] == ["q", "a", "b"]
            assert await client.tokenize(text="ab") == [97, 98]
            while (await client.status())["running"]:
                await asyncio.sleep(0.01)

    in_time(main())


@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_the_next_request_follows_a_restart(model, tmp_path_factory, kind):
    socket = tmp_path_factory.mktemp("s") / "socket"

    @contextlib.contextmanager
    def daemon_there():
        with launch("--model", model, "--device", "cpu", "--kv-tokens", 16384, "--socket", socket) as daemon:
            daemon.socket = socket
            daemon.wait_for_status(ready=True)
            yield daemon

    def finish(result):
        return in_time(result) if kind is AsyncClient else result

    with daemon_there() as daemon, contextlib.closing(kind(socket)) as client:
        chat = client.conversation()
        finish(chat.generate("one", temperature=0))
        daemon.process.send_signal(signal.SIGSTOP)
        threading.Timer(0.1, daemon.process.kill).start()
        for code in ("disconnected", "no_daemon"):
            with pytest.raises(LatentError) as caught:
                finish(chat.generate("lost"))
            assert caught.value.code == code
            daemon.process.wait()
        with daemon_there():
            finish(chat.generate("two", temperature=0))
    assert [message["content"] for message in chat.messages[::2]] == ["one", "two"]


def test_pip_installs_it_and_it_finds_the_library_beside_latent(caller, tmp_path):
    source = shutil.copytree(ROOT / "client/python", tmp_path / "source")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", source], check=True)
    assert (tmp_path / "site/latent_client/py.typed").exists()
    version = call("latent", "--version").stdout.split()[1]
    assert (tmp_path / f"site/latent_client-{version}.dist-info").exists()
    program = "import latent_client; print(latent_client.Client().generate('q', max_tokens=1, temperature=0).text)"
    env = {"PATH": BUILD / "bin", "PYTHONPATH": tmp_path / "site", "LATENT_SOCKET": caller.socket, "LANG": "C.UTF-8"}
    assert subprocess.check_output([sys.executable, "-c", program], env=env, encoding="utf-8") == CALL[0] + "\n"
