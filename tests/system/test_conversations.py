"""Tool calls and conversations through the daemon, with a model whose replies are known."""

import collections
import contextlib
import json
import re
import subprocess

import parrot
import pytest
import raw_client as raw
from harness import BUILD, PATIENCE_SECONDS, ROOT, call, serve
from terminal import PROMPT, on_terminal
from test_libclient import at, compile_program, output
from text_folders import added, splits

# The tokenizer has no merges, so text that is encoded again never comes back as these tokens.
REASONING = ["about", " ~", "5 ms", *(f" step{i}" for i in range(90))]
CALL = [
    "Let me look.",
    "\n\n<｜DSML｜tool_",
    'calls>\n<｜DSML｜invoke name="clock">\n<｜DSML｜parameter name="cmd" string="true">make 2',
    ">&1</",
    "｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
]
TOOL = {"name": "clock", "parameters": {"type": "object"}}
QUESTION = {"role": "user", "content": "q"}
END_THINK = 256 + parrot.MARKERS.index(parrot.END_THINK)
PAGE_TOKENS = 64
V4 = ("--chat-format", "v4")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return parrot.write(tmp_path_factory.mktemp("caller"), CALL, REASONING)


@pytest.fixture(scope="module")
def caller(model):
    with serve(model, *V4) as running:
        yield running


@pytest.fixture(scope="module")
def talk_to(tmp_path_factory):
    """Gives a function that runs commands of conversation_driver.c and returns all values of the last one's keys."""
    source, folder = ROOT / "tests/system/conversation_driver.c", tmp_path_factory.mktemp("driver")
    program = compile_program(source, folder / "driver", ("cc", "-std=gnu17"))

    @contextlib.contextmanager
    def start(socket):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
        with subprocess.Popen(["timeout", str(PATIENCE_SECONDS), program], env=at(socket), **pipes) as process:

            def say(*commands):
                for command in commands:
                    print(command, file=process.stdin, flush=True)
                    answer = collections.defaultdict(list)
                    while (line := process.stdout.readline()) != "end\n":
                        key, value = line.removesuffix("\n").split(" ", 1)
                        answer[key].append(int(value) if value.isdigit() else value)
                return answer

            yield say
        assert process.returncode == 0

    return start


@pytest.fixture
def say(talk_to, caller):
    with talk_to(caller.socket) as function:
        yield function


def first_round(say):
    first = say("user q", f"declare {json.dumps(TOOL)}", "think", "generate")
    assert (first["finish"], first["length"]) == (["tool_calls"], [2])
    return first


def next_round(say, before, result="r"):
    after = say(f"tool {result}", f"answers {before['id'][0]}", "think", "generate")
    history = before["prompt"] + before["tokens"]
    assert after["prompt"][: len(history)] == history
    return after


def test_a_constraint_holds_for_its_own_turn_and_its_tokens_are_kept(say):
    tool = {"name": "clock", "parameters": {"properties": {"cmd": {"const": "ls"}}, "required": ["cmd"]}}
    forced = say("user q", f"declare {json.dumps(tool)}", "think", "force clock", "generate")
    assert (forced["finish"], len(forced["id"])) == (["tool_calls"], 1)
    assert len(forced["tokens"]) > len(REASONING) + 2 * len(CALL)
    free = next_round(say, forced)
    assert len(free["tokens"]) == len(REASONING) + len(CALL) + 2


def test_batch_returns_calls_that_can_be_sent_back(caller):
    request = {"messages": [QUESTION], "tools": [{"type": "function", "function": TOOL}], "temperature": 0}
    reply, declined, cut = caller.batch([request, {**request, "tool_choice": "none"}, {**request, "max_tokens": 4}])
    assert (reply["text"], reply["finish_reason"]) == (CALL[0], "tool_calls")
    (made,) = reply["tool_calls"]
    assert (made["type"], made["function"]) == ("function", {"name": "clock", "arguments": '{"cmd": "make 2>&1"}'})
    assert (declined["text"], declined["tool_calls"], declined["finish_reason"]) == ("".join(CALL), [], "stop")
    assert (cut["text"], cut["tool_calls"], cut["finish_reason"]) == (CALL[0], [], "length")

    answer = {"role": "assistant", "content": reply["text"], "tool_calls": [made]}
    result = {"role": "tool", "tool_call_id": made["id"], "content": "r"}
    (again,) = caller.batch([{**request, "messages": [QUESTION, answer, result], "parallel_tool_calls": False}])
    assert "".join(CALL).encode() in bytes(token for token in again["prompt_tokens"] if token < 256)
    assert again["tool_calls"][0]["id"] != made["id"]
    assert (again["finish_reason"], again["tokens"]) == ("tool_calls", reply["tokens"][:-1])


def test_arguments_stream_and_join_to_the_call(say):
    reply = first_round(say)
    assert reply["delta"] == [f"{reply['id'][0]} 0 clock {part}" for part in ('{"cmd": "make 2', ">&1", '"}')]


def test_a_turn_replayed_as_text_hits_the_prefix_cache(tmp_path):
    path = parrot.write(tmp_path, CALL, REASONING) / "tokenizer.json"
    contents = json.loads(path.read_text())
    # With this, a reply's text is tokenized as it was sampled, as with a real tokenizer.
    words = sorted([*CALL, *REASONING], key=len, reverse=True)
    contents["pre_tokenizer"] = splits("|".join(map(re.escape, words)))
    contents["model"]["ignore_merges"] = True
    path.write_text(json.dumps(contents))
    request = {"tools": [{"type": "function", "function": TOOL}], "temperature": 0, "thinking": True}
    with serve(tmp_path, *V4) as daemon:
        (first,) = daemon.batch([{**request, "messages": [QUESTION]}])
        turn = {"content": first["text"], "reasoning_content": first["reasoning"], "tool_calls": first["tool_calls"]}
        messages = [QUESTION, {"role": "assistant", **turn}, {"role": "tool", "content": "r"}]
        (second,) = daemon.batch([{**request, "messages": messages}])
    history = first["prompt_tokens"] + first["tokens"]
    assert second["prompt_tokens"][: len(history)] == history
    assert second["usage"]["cached_tokens"] >= (len(history) - 1) // PAGE_TOKENS * PAGE_TOKENS


def test_a_round_trip_prefills_only_the_result(say):
    before = first_round(say)
    for _ in range(2):
        after = next_round(say, before)
        computed = len(before["prompt"] + before["tokens"]) - 1
        assert after["cached"][0] >= computed // PAGE_TOKENS * PAGE_TOKENS > len(before["prompt"])
        before = after


@pytest.mark.parametrize("name", ["v4", "v3.2", "v3.1", "r1"])
def test_old_reasoning_goes_and_the_answer_stays_as_sampled(talk_to, model, name, tmp_path):
    if name == "r1":  # its prompt ends with a newline, whose id the parrot takes for that of its eleventh word
        model = parrot.write(tmp_path, CALL, REASONING[:8])
    with serve(model, "--chat-format", name) as daemon, talk_to(daemon.socket) as say:
        first = say("user q", "think", "generate")
        foreseen = say("user p", "think", "tokenize")
        second = say("user p", "think", "generate")
    answer = first["tokens"][first["tokens"].index(END_THINK) + 1 :]
    assert [token for token in second["prompt"] if token > END_THINK] == answer[:-1]
    assert second["prompt"] == foreseen["prompt"]


def with_special_words(folder, words, count):
    """A parrot of these words, of which the first `count` are special tokens. Its reasoning has two words."""
    path = parrot.write(folder, words) / "tokenizer.json"
    contents = json.loads(path.read_text())
    contents["added_tokens"] += [added(END_THINK + 3 + i, word, True) for i, word in enumerate(words[:count])]
    path.write_text(json.dumps(contents))
    return folder


def test_markup_that_the_tokenizer_flags_special_is_not_dropped(tmp_path):
    words = ["｜DSML｜", " opens a tag"]
    with serve(with_special_words(tmp_path, words, 1), "--chat-format", "v3.2") as daemon:
        assert daemon.batch([{"messages": [QUESTION], "temperature": 0}])[0]["text"] == "".join(words)


def test_a_round_trip_in_chatml(talk_to, tmp_path):
    # The prompt ends with a newline, whose id the parrot takes for that of the third word.
    words = ["<|im_start|>", "<|im_end|>", "unsaid", '<tool_call>\n{"name":"clock",', '"arguments":{}}</tool_call>']
    model = with_special_words(tmp_path, words, 2)
    with serve(model, "--chat-format", "chatml") as daemon, talk_to(daemon.socket) as say:
        first = say("user q", f"declare {json.dumps(TOOL)}", "generate")
        second = say("tool r", "generate")
    assert first["finish"] == second["finish"] == ["tool_calls"]
    history = first["prompt"] + first["tokens"][:-1]
    assert second["prompt"][: len(history)] == history


def test_a_failed_or_unanswered_turn_changes_nothing(say):
    first = first_round(say)
    assert say("tool " + "x" * 20_000, "think", "generate")["error"][0].startswith("context_exceeded")
    assert "unknown role" in say("tool r", "robot r", "generate")["error"][0]
    assert "cannot end with" in say("tool r", "assistant a", "generate")["error"][0]
    assert say("tool r", 'declare {"name": "other"}', "think", "limit 3", "generate")["length"] == [2]
    assert next_round(say, first)["length"] == [4]


def test_a_reply_cut_by_a_stop_string_is_kept_as_its_text(say):
    say("user q", "stop  me", "generate")
    prompt = say("user p", "generate")["prompt"]
    assert max(prompt) <= END_THINK
    assert bytes(token for token in prompt if token < 256) == b"qLetp"


def test_editing_the_history(say):
    first = say("user q", "generate")
    second = say("user p", "generate")
    assert say("truncate 3", "generate")["prompt"] == second["prompt"]
    assert say("truncate 1", "instruct A", "instruct B", "generate")["prompt"] == [256, ord("B"), *first["prompt"][1:]]
    assert say("instruct", "user p", "generate")["prompt"] == second["prompt"]


def test_cancelling_and_freeing(talk_to, tmp_path):
    model = parrot.write(tmp_path, ["again ", "and "], endless=True)
    with serve(model, "--kv-tokens", 1 << 17) as daemon, talk_to(daemon.socket) as say:
        first = say("user q", "cancel 3", "generate")
        assert (first["finish"], first["length"]) == (["cancelled"], [2])
        seen = first["prompt"] + first["tokens"]
        assert say("user p", "limit 1", "generate")["prompt"][: len(seen)] == seen
        assert "in flight" in say("user o", "submit", "user n", "submit")["error"][0]
        assert "in flight" in say("truncate 0")["error"][0]
        assert say("renew", "user q", "limit 1", "generate")["length"] == [2]
        daemon.wait_for_status(running=0, kv_tokens_held=0)


def test_a_conversation_outlives_its_daemon(talk_to, model, tmp_path):
    link = tmp_path / "socket"
    with contextlib.ExitStack() as stack:
        with serve(model, *V4) as daemon:
            link.symlink_to(daemon.socket)
            say = stack.enter_context(talk_to(link))
            first = first_round(say)
        link.unlink()
        with serve(model, *V4) as daemon:
            link.symlink_to(daemon.socket)
            next_round(say, next_round(say, first))
        link.unlink()
        # Another tokenizer gives the ids another meaning, so the text is used.
        with serve(parrot.write(tmp_path / "other", ["Hi there"]), *V4) as daemon:
            link.symlink_to(daemon.socket)
            prompt = say("user p", "think", "generate")["prompt"]
            assert max(prompt) <= END_THINK
            assert b"about ~5 ms" in bytes(token for token in prompt if token < 256)


def test_a_conversation_that_the_daemon_has_no_room_for_goes_on(talk_to, model):
    # In thinking mode V4 leaves out old reasoning, so it takes memory and no context.
    with serve(model, *V4, "--user-request-memory", 2) as daemon, talk_to(daemon.socket) as say:
        say("user q", "assistant a", "reasoning " + "x" * (1100 << 10))
        for turn in range(1, 4):
            daemon.wait_for_status(running=0)
            assert say("user q", "think", "generate")["length"] == [2 * turn + 2]


def test_a_turn_cannot_build_on_what_is_not_held(caller):
    # Request {id: 1, generate {input {chat {}} turn {conversation: 0, kept: 2}}}
    request = bytes.fromhex("09 0100000000000000 12 12 0a021a00 b201 0b 09 0000000000000000 1002")
    with raw.Client(caller) as client:
        client.send(request)
        _, kind, event = client.receive()
    assert kind == raw.ERROR and b"builds on 2 messages" in event


@pytest.mark.parametrize(
    "markers", ["<｜fim▁begin｜> <｜fim▁hole｜> <｜fim▁end｜>", "<|fim_prefix|> <|fim_suffix|> <|fim_middle|>"]
)
def test_a_suffix_is_tokenized_and_detokenized(talk_to, tmp_path, markers):
    begin, hole, end = words = markers.split()
    with serve(with_special_words(tmp_path, words, 3), *V4) as daemon, talk_to(daemon.socket) as say:
        answer = say(f"fill {end}é")
    assert answer["text"] == [f"{parrot.BOS}{begin}a{hole}{end}é{end}"] * 2
    assert answer["prompt"] == answer["tokens"]
    assert [token for token in answer["prompt"] if token > END_THINK] == [END_THINK + i for i in (3, 4, 5)]


def test_a_suffix_needs_its_tokens_and_detokenizing_checks_its_ids(say):
    assert say("fill b")["error"] == ["unsupported: suffix needs fill-in-the-middle tokens, and this model has none"]
    assert say("detokenize 195")["text"] == ["\ufffd"]
    assert "has the id -1" in say("detokenize -1")["error"][0]


def test_the_image_marker_is_refused_in_raw_text_and_is_text_in_a_message(caller):
    marker = "<｜deepseek_image｜>"
    raw_text, message = caller.try_batch(
        [{"prompt": marker}, {"messages": [{"role": "user", "content": marker}], "max_tokens": 1}]
    )
    assert "image input is not supported" in raw_text["error"]["message"]
    assert marker.encode() in bytes(token for token in message["prompt_tokens"] if token < 256)


def test_the_text_of_tokens(say):
    texts = [say(f"token {token}")["text"] for token in (ord("a"), END_THINK, END_THINK + 1, -1, 10**6)]
    assert texts == [["a"], [parrot.END_THINK], [REASONING[0]], [""], [""]]


def test_the_agent_example_answers_calls(caller):
    printed = output(BUILD / "examples" / "agent", env=at(caller.socket))
    assert len(re.findall(r'Let me look\.\[clock \{"cmd": "make 2>&1"\}: \w+ [\d-]+ [\d:]+\]', printed)) == 4


def prompt_size(shown):
    return int(re.search(r"prompt (\d+) tokens", shown)[1])


def test_a_saved_chat_goes_on_where_it_was(caller, tmp_path):
    path = tmp_path / "chat"
    with on_terminal("chat", "--system", "S", "--socket", caller.socket, home=tmp_path) as terminal:
        terminal.expect(PROMPT)
        terminal.enter("one")
        assert "Saved" in terminal.enter(f"/save {path}")
        size = prompt_size(terminal.enter("two"))
        assert "cannot read" in terminal.enter(f"/load {tmp_path}/absent")
        assert "cannot save" in terminal.enter(f"/save {tmp_path}")
        assert "Let me look." in terminal.enter(f"/load {path}")
        assert prompt_size(terminal.enter("two")) == size
    assert path.stat().st_mode & 0o077 == 0
    (link := tmp_path / "link").symlink_to(path.name)
    line = ["chat", "--socket", caller.socket, "--load", path, "--save", link, "two"]
    assert prompt_size(call("latent", *line).stderr) == size
    assert prompt_size(call("latent", *line).stderr) > size

    saved = path.read_bytes()
    assert saved.startswith(b"latent conversation 1\n")
    faults = {"not a saved": b"{}", "newer": saved.replace(b"1\n", b"2\n", 1), "cut short": saved[:-2]}
    faults["damaged"] = saved.replace(b"\n", b"\r\n")
    for cause, contents in faults.items():
        path.write_bytes(contents)
        done = call("latent", *line)
        assert (done.returncode, path.read_bytes()) == (1, contents) and cause in done.stderr
