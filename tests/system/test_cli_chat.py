"""`latent chat` on a pseudo-terminal and in a pipeline, with a model whose answers are known."""

import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import parrot
import pytest
from harness import PATIENCE_SECONDS, call, command, serve, wait_until
from terminal import PROMPT, on_terminal

ANSWER = ["Hello, ", "wörld 🦜"]
UP, LEFT, CTRL_A, CTRL_C, CTRL_D, CTRL_Z = "\x1b[A", "\x1b[D", "\x01", "\x03", "\x04", "\x1a"


@pytest.fixture(scope="module")
def greeter(tmp_path_factory):
    with serve(parrot.write(tmp_path_factory.mktemp("greeter"), ANSWER)) as running:
        yield running


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    return parrot.write(tmp_path_factory.mktemp("endless"), ["again ", "and "], endless=True)


@pytest.fixture
def terminal(greeter, tmp_path):
    with on_terminal("chat", "--socket", greeter.socket, home=tmp_path) as opened:
        opened.expect(PROMPT)
        yield opened


def prompt_size(shown):
    return int(re.search(r"prompt (\d+) tokens", shown)[1])


def size_of(daemon, *turns, system=None):
    """The prompt's length for these alternating turns."""
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]
    return len(daemon.batch([{"messages": messages, "max_tokens": 1}])[0]["prompt_tokens"])


def remembered(home):
    """The messages in libedit's history file, which has a heading and writes awkward bytes as escapes."""
    lines = (home / "latent/history").read_bytes().replace(b"\\^[", b"\x1b").splitlines()[1:]
    return [line.decode("unicode_escape").encode("latin-1").decode() for line in lines]


def test_keeps_the_conversation_until_cleared(greeter, terminal):
    first = terminal.enter("one")
    assert "".join(ANSWER) in first
    assert re.search(r"\[3 tokens, [\d.]+ tok/s; first after \d+ ms", first)
    # The answer stays the tokens that were sampled, where its text would take one for each byte.
    assert prompt_size(terminal.enter("two")) == size_of(greeter, "one", "x" * len(ANSWER), "two")
    terminal.enter("/clear")
    assert prompt_size(terminal.enter("one")) == prompt_size(first)
    terminal.type(CTRL_D)
    assert terminal.wait() == 0
    assert terminal.is_as_found()


def test_slash_commands(greeter, terminal):
    assert "/system" in terminal.enter("/help")
    assert "/nonsense is not a command" in terminal.enter("/nonsense")
    terminal.enter("/system Be brief.")
    assert prompt_size(terminal.enter("/usr/bin is full")) == size_of(greeter, "/usr/bin is full", system="Be brief.")
    terminal.enter("/system")
    terminal.enter("/clear")
    assert prompt_size(terminal.enter("hi")) == size_of(greeter, "hi")
    terminal.type("/exit\r")
    assert terminal.wait() == 0


def exported(terminal, path):
    assert "Exported" in terminal.enter(f"/export {path}")
    return path.read_text()


def test_retry_and_undo(greeter, tmp_path):
    saved, notes = tmp_path / "chat", tmp_path / "chat.md"
    with on_terminal("chat", "--socket", greeter.socket, "--save", saved, "--seed", 1, home=tmp_path) as terminal:
        terminal.expect(PROMPT)
        assert all("there is no message" in terminal.enter(word) for word in ("/retry", "/undo"))
        terminal.enter("<one>")
        second = terminal.enter("<two>")
        assert prompt_size(terminal.enter("/retry")) == prompt_size(second)
        for line in ("/set temperature 100", "/set max_tokens 30"):
            terminal.enter(line)
        answers = {terminal.enter("/retry") and exported(terminal, notes) for _ in range(2)}
        assert (len(answers), saved_words(saved)[:2]) == (2, ["<one>", "<two>"])
        terminal.enter("/undo")
        assert saved_words(saved) == ["<one>"]
        assert exported(terminal, notes) == f"## User\n\n<one>\n\n## Assistant\n\n{''.join(ANSWER)}\n\n"


def test_a_retry_without_an_answer_loses_nothing(terminal, tmp_path):
    terminal.enter("one")
    before = exported(terminal, tmp_path / "chat.md")
    for line in ("/think on", "/set max-tokens 1", "/retry", "two"):  # these end within the reasoning
        terminal.enter(line)
    assert exported(terminal, tmp_path / "chat.md") == before
    terminal.enter("/set max-tokens default")
    terminal.enter("/retry")
    after = f"## User\n\ntwo\n\n## Assistant\n\n> Let me ponder.\n\n{''.join(ANSWER)}\n\n"
    assert exported(terminal, tmp_path / "chat.md") == before + after


def test_set_checks_and_lists_the_settings(terminal):
    assert "top-p takes a number from 0 to 1, not '7'" in terminal.enter("/set top-p 7")
    assert "save is not a setting" in terminal.enter("/set save x")
    terminal.enter("/set top_p=0.5")
    assert re.search(r"temperature +default.*top-p +0\.5", terminal.enter("/set"), re.S)


def test_a_file_goes_with_the_next_message(greeter, terminal, tmp_path):
    (tmp_path / "my notes").write_bytes(b"\xef\xbb\xbfa\r\n```\r\nb")
    (tmp_path / "picture").write_bytes(b"\x89PNG")
    for name, cause in [("picture", "not UTF-8"), ("absent", "No such file"), ("", "not a regular file")]:
        assert cause in terminal.enter(f"/file ~/{name}")
    for line in ("/file ~/my notes", "/file", "/file '~/my notes' "):
        terminal.enter(line)
    message = "~/my notes:\n````\na\n```\nb\n````\n\nSum up."
    assert prompt_size(terminal.enter("Sum up.")) == size_of(greeter, message)
    terminal.enter("/undo")
    assert prompt_size(terminal.enter("hi")) == size_of(greeter, "hi")


def test_an_export_replaces_only_itself(terminal, tmp_path):
    terminal.enter("hi")
    terminal.enter("/save ~/chat")
    exported(terminal, tmp_path / "edited")
    for name in ("edited", "notes"):
        (tmp_path / name).write_text("Buy milk.")
    before = {name: (tmp_path / name).read_bytes() for name in ("chat", "edited", "notes")}
    assert all("left as it is" in terminal.enter(f"/export ~/{name}") for name in before)
    assert {name: (tmp_path / name).read_bytes() for name in before} == before


def test_markdown_is_laid_out_on_a_terminal_alone(tmp_path):
    answer = ["Use **th", "is** " + "word " * 14, "wrapped."]
    with serve(parrot.write(tmp_path / "model", answer)) as daemon:

        def shown(*flags, **env):
            with on_terminal("chat", "--socket", daemon.socket, *flags, "hi", home=tmp_path, env=env) as terminal:
                assert terminal.wait() == 0
            return terminal.screen()

        assert shown().startswith("Use \x1b[1mthis\x1b[0m" + " word" * 14 + "\nwrapped.\n")
        assert shown(NO_COLOR="1").startswith("Use **this**" + " word" * 13 + "\nword wrapped.\n[")
        assert shown("--plain").startswith("".join(answer) + "\n")
        assert call("latent", "chat", "--socket", daemon.socket, "hi").stdout == "".join(answer) + "\n"


def test_reasoning_is_dimmed_and_the_answer_is_not(terminal):
    assert "ponder" not in terminal.enter("hi")
    terminal.enter("/think")
    shown = terminal.enter("hi")
    dimmed = r"\x1b\[2m(.*?)\x1b\[0m"
    assert "".join(re.findall(dimmed, shown)).startswith("Let me ponder.[")
    assert re.sub(dimmed, "", shown).startswith("\n\n" + "".join(ANSWER) + "\n")


def test_line_editing_and_history_across_runs(greeter, terminal, tmp_path):
    terminal.enter(f"你好x\x7f!{LEFT}é{CTRL_A}<")
    terminal.enter(f"{UP}>")
    terminal.enter("two\x1b\rlines")
    assert remembered(tmp_path) == ["<你好é!", "<你好é!>", "two\nlines"]
    assert (tmp_path / "latent/history").stat().st_mode & 0o077 == 0
    with on_terminal("chat", "--socket", greeter.socket, home=tmp_path) as later:
        later.expect(PROMPT)
        assert prompt_size(later.enter(UP + UP)) == size_of(greeter, "<你好é!>")


def test_history_can_be_left_off_the_disk(greeter, tmp_path):
    with on_terminal("chat", "--no-history", "--socket", greeter.socket, home=tmp_path) as terminal:
        terminal.expect(PROMPT)
        assert "Hello" in terminal.enter("private")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("line_end", ["\r", "\n", "\r\n"])
def test_a_paste_is_one_message(greeter, terminal, tmp_path, line_end):
    text = "def f():\n\treturn '~你'\n\n/exit\n" * 200
    shown = terminal.enter("Fix: \x1b[200~" + text.replace("\n", line_end) + "\x1b[201~please")
    assert prompt_size(shown) == size_of(greeter, f"Fix: {text}please")
    assert remembered(tmp_path) == [f"Fix: {text}please"]


def test_ctrl_c_at_the_prompt_discards_the_line(greeter, terminal):
    terminal.type("never mind")
    terminal.expect("mind")
    terminal.type(CTRL_C)
    terminal.expect(PROMPT)
    assert prompt_size(terminal.enter("hi")) == size_of(greeter, "hi")


def test_ctrl_c_stops_the_answer_and_not_the_program(endless, tmp_path):
    with (
        serve(endless, "--kv-tokens", 1 << 17) as daemon,
        on_terminal("chat", "--socket", daemon.socket, home=tmp_path) as terminal,
    ):
        for _ in range(2):
            terminal.expect(PROMPT)
            terminal.type("/clear\r")
            terminal.expect(PROMPT)
            terminal.type("go\r")
            terminal.expect("again and ")
            terminal.type(CTRL_C)
            terminal.expect(r"\[stopped; \d+ tokens")
            daemon.wait_for_status(running=0, kv_tokens_held=0)
        terminal.type("/exit\r")
        assert terminal.wait() == 0


def test_the_terminal_is_restored_on_suspension_and_on_death(terminal):
    terminal.type("abc")
    terminal.expect("abc")
    terminal.type(CTRL_Z)
    wait_until(lambda: os.waitpid(terminal.process.pid, os.WUNTRACED | os.WNOHANG)[0], "it has stopped")
    terminal.expect(r"\x1b\[\?2004l")
    assert terminal.is_as_found()
    terminal.process.send_signal(signal.SIGCONT)
    terminal.expect(PROMPT + "abc")
    assert not terminal.is_as_found()
    terminal.process.terminate()
    assert terminal.wait() == -signal.SIGTERM
    assert terminal.is_as_found()


def test_escapes_from_the_model_are_harmless(tmp_path):
    model = parrot.write(tmp_path / "model", ["\x1b]0;title\a", "\x9b2J\0\b\r", "end"], reasoning=["\x1b[31mred"])
    with serve(model) as daemon, on_terminal("chat", "--think", "--socket", daemon.socket, "hi", home=tmp_path) as seen:
        assert seen.wait() == 0
    shown = re.sub(r"\x1b\[[02]m", "", seen.screen())
    assert shown.startswith("␛[31mred\n\n␛]0;title␇\ufffd2J␀␈end\n")
    assert not re.search("[\0-\t\v-\x1f\x7f-\x9f]", shown)


def test_a_full_context_is_explained_and_survived(endless, tmp_path):
    with (
        serve(endless, "--max-context", 64) as daemon,
        on_terminal("chat", "--socket", daemon.socket, home=tmp_path) as terminal,
    ):
        terminal.expect(PROMPT)
        assert "does not fit the context" in terminal.enter("x" * 100)
        assert "the context of 64 tokens is full" in terminal.enter("go")
        assert re.search("the context is full .*/clear", terminal.enter("more"))
        terminal.enter("/clear")
        assert "again and" in terminal.enter("go")


def test_a_daemon_that_stays_away_is_reported_and_the_chat_waits(endless, tmp_path):
    with serve(endless) as daemon, on_terminal("chat", "--socket", daemon.socket, home=tmp_path) as terminal:
        terminal.expect(PROMPT)
        daemon.stop()
        shown = terminal.enter("hi")
        assert "latentd stopped" in shown
        assert "latentd is not running" in shown
        terminal.type("/exit\r")
        assert terminal.wait() == 0


@pytest.mark.parametrize(
    ("text", "piped", "message"), [(["hi"], "", "hi"), ([], "a\0b\n", "a\0b"), (["Sum up:"], "x\n", "Sum up:\n\nx")]
)
def test_one_answer_alone_on_standard_output(greeter, text, piped, message):
    done = call("latent", "chat", "--think", *text, stdin=piped, env={**os.environ, "LATENT_SOCKET": greeter.socket})
    assert (done.returncode, done.stdout) == (0, "".join(ANSWER) + "\n")
    assert done.stderr.startswith("Let me ponder.\n")
    plain = call("latent", "chat", "--socket", greeter.socket, *text, stdin=piped)
    assert prompt_size(plain.stderr) == size_of(greeter, message)


def test_text_waits_for_a_slow_pipe(greeter):
    line = command("latent", "chat", "--socket", greeter.socket, "hi")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(line, encoding="utf-8", **pipes) as process:
        assert "</dev/null" in process.stderr.readline()
        _, said = process.communicate("\ufefflate", PATIENCE_SECONDS)
    assert prompt_size(said) == size_of(greeter, "hi\n\nlate")


def add_turn(daemon, path, text):
    return call("latent", "chat", "--socket", daemon.socket, "--load", path, "--save", path, text)


def saved_words(path):
    return re.findall(r"<\w+>", path.read_bytes().decode(errors="replace"))


def test_calls_that_share_a_new_file_each_add_their_turn(greeter, tmp_path):
    words = [f"<{i}>" for i in range(8)]
    with ThreadPoolExecutor(len(words)) as pool:
        done = list(pool.map(lambda word: add_turn(greeter, tmp_path / "chat", word), words))
    assert [each.returncode for each in done] == [0] * len(words)
    assert sorted(saved_words(tmp_path / "chat")) == words
    assert len({prompt_size(each.stderr) for each in done}) == len(words)
    assert list(tmp_path.iterdir()) == [tmp_path / "chat"]


def test_a_conversation_never_saves_over_the_turns_of_another(greeter, tmp_path):
    path = tmp_path / "chat"
    with on_terminal("chat", "--socket", greeter.socket, "--save", path, home=tmp_path) as terminal:
        terminal.expect(PROMPT)
        terminal.enter("<one>")
        add_turn(greeter, path, "<two>")
        assert "goes on from there" in terminal.enter("<three>")
        terminal.enter("/clear")
        add_turn(greeter, path, "<four>")
        assert "not saved" in terminal.enter("<five>")
        assert "left as it is" in terminal.enter(f"/save {path}")
    assert saved_words(path) == ["<one>", "<two>", "<three>", "<four>"]


@pytest.mark.parametrize("content", [b"Buy milk.\n", b"latent conversation 2\n", b"latent conversation 1\n\x0a"])
def test_a_save_spares_what_is_no_chat_of_this_release(greeter, terminal, tmp_path, content):
    (path := tmp_path / "notes").write_bytes(content)
    done = call("latent", "chat", "--socket", greeter.socket, "--save", path, "hi")
    assert (done.returncode, done.stdout) == (1, "")
    assert "left as it is" in done.stderr
    assert "left as it is" in terminal.enter(f"/save {path}")
    assert path.read_bytes() == content


def test_a_missing_file_is_an_error_unless_it_is_also_saved_to(greeter, tmp_path):
    done = call("latent", "chat", "--socket", greeter.socket, "--load", tmp_path / "a", "--save", tmp_path / "b", "hi")
    assert done.returncode == 1
    assert list(tmp_path.iterdir()) == []


def test_two_chats_keep_each_others_history(greeter, terminal, tmp_path):
    with on_terminal("chat", "--socket", greeter.socket, home=tmp_path) as other:
        other.expect(PROMPT)
        for chat, text in ((terminal, "one"), (other, "two"), (terminal, "three")):
            chat.enter(text)
    assert remembered(tmp_path) == ["one", "two", "three"]


def test_nothing_to_answer_is_a_wrong_call(greeter):
    assert call("latent", "chat", "--socket", greeter.socket, stdin="\n").returncode == 2


def test_sampling_flags_mean_what_they_mean_in_batch(greeter):
    settings = {"temperature": 60, "top_k": 300, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.5, "seed": 7}
    settings["max_tokens"] = 40
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
    done = call("latent", "chat", "--socket", greeter.socket, *flags, "hi")
    text = greeter.batch([{"messages": [{"role": "user", "content": "hi"}], **settings}])[0]["text"]
    assert text != "".join(ANSWER)
    assert re.sub("[^!-~]", "", done.stdout) == re.sub("[^!-~]", "", text)


def test_a_full_disk_ends_the_answer(tmp_path):
    with serve(parrot.write(tmp_path, ANSWER, endless=True)) as endless, open("/dev/full", "w") as full:
        line = command("latent", "chat", "--socket", endless.socket, "hi")
        done = subprocess.run(
            line, input="", stdout=full, stderr=subprocess.PIPE, text=True, timeout=PATIENCE_SECONDS, check=False
        )
    assert (done.returncode, done.stderr) == (1, "latent: cannot write to standard output: No space left on device\n")


def test_think_is_refused_at_once_by_a_model_without_the_mode(tmp_path):
    with (
        serve(parrot.write(tmp_path / "model", ANSWER), "--chat-format", "v3") as plain,
        on_terminal("chat", "--socket", plain.socket, home=tmp_path) as terminal,
    ):
        terminal.expect(PROMPT)
        assert "has no such mode" in terminal.enter("/think")
        assert "tokens" in terminal.enter("hi")
