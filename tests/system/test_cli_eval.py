"""`latent eval` and `latent report`, on small files in the data sets' formats and a model that always says the same."""

import csv
import fcntl
import io
import json
import math
import os
import resource
import signal

import parrot
import pytest
from harness import ROOT, call, json_lines, serve

REPLY = ["Answer: B\n", "\\boxed{18}\n", "#### 18"]
SHARED = ROOT.parent / "shared/evals"


def gpqa(count):
    out = io.StringIO()
    rows = csv.writer(out, lineterminator="\n")
    rows.writerow(
        ["Pre-Revision Question", "Question", "Correct Answer", *(f"Incorrect Answer {i}" for i in (1, 2, 3))]
    )
    rows.writerows(["old", f'Is it "{i}",\n\nor not?', "yes\n", "no", "1,5", "é"] for i in range(count))
    return out.getvalue()


FILES = {
    "gsm8k": json_lines({"question": f"What is {n}?", "answer": f"It is {n}.\n#### {n}"} for n in (18, 3, 18, 18)),
    "mgsm": 'Is "it" 18?\t18\nAnd then?\t1,800\n',
    "gpqa": gpqa(2),
    "aime": json_lines([{"question": "Angle?", "answer": "18^\\circ"}, {"Problem": "Sum?", "Answer": 204}]),
    "math500": json_lines({"problem": "Root?", "answer": a, "level": 2} for a in ("\\frac{36}{2}", "\\sqrt{18}")),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return parrot.write(tmp_path_factory.mktemp("parrot"), REPLY, reasoning=["#### 3\n"])


@pytest.fixture(scope="module")
def speaker(model):
    with serve(model) as running:
        yield running


@pytest.fixture
def run(speaker, tmp_path):
    """Runs a command in a folder that has each task's file as TASK.txt."""
    for task, text in FILES.items():
        (tmp_path / f"{task}.txt").write_text(text)

    def in_folder(words, daemon=speaker):
        return call("latent", *words.split(), "--socket", daemon.socket, cwd=tmp_path)

    return in_folder


def scores(done):
    assert done.stdout, done.stderr
    return json.loads(done.stdout)["scores"]


def values(done):
    return [[metric["value"] for metric in score["metrics"].values()] for score in scores(done)]


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()[1:]]


def test_each_task_is_scored(run):
    done = run("eval --json gsm8k gsm8k.txt mgsm mgsm.txt aime aime.txt aime.txt math500 math500.txt")
    assert values(done) == [[0.75, 0.75], [0.5], [0.5], [0.5]]
    assert [score["questions"] for score in scores(done)] == [4, 2, 4, 2]
    assert done.returncode == 0


def test_gpqa_shuffles_its_choices_for_each_repeat(run, tmp_path):
    done = run("eval --json gpqa gpqa.txt --repeats 12 --temperature 0.1 --resume kept")
    letters = [record["expected"] for record in records(tmp_path / "kept")]
    assert (len(letters), set(letters)) == (24, set("ABCD"))
    assert values(done) == [[pytest.approx(letters.count("B") / 24)]]


@pytest.mark.parametrize("task", FILES)
def test_crlf_a_byte_order_mark_and_blank_lines_ask_the_same(run, tmp_path, task):
    text = FILES[task].replace("\n", "\n \n\n", 1)
    (tmp_path / "saved").write_bytes(f"\ufeff\n{text}\n".replace("\n", "\r\n").encode())
    plain, saved = (scores(run(f"eval --json --resume kept {task} {name}"))[0] for name in (f"{task}.txt", "saved"))
    assert saved["resumed"] == saved["questions"] == plain["questions"]
    assert saved["metrics"] == plain["metrics"]


def resaved(task, delimiter, above=(), after=(), **dialect):
    """The task's table, with rows `above` it and cells `after` each row."""
    rows = csv.reader(io.StringIO(FILES[task]), delimiter="\t" if task == "mgsm" else ",")
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, **dialect).writerows([*above, *([*row, *after] for row in rows), ["", ""]])
    return task, out.getvalue()


SAVED = {
    "quoted": resaved("mgsm", "\t", quoting=csv.QUOTE_ALL),
    "CR and notes": resaved("mgsm", "\t", after=["checked 2024", ""], lineterminator="\r"),
    "a heading": resaved("mgsm", "\t", above=[["Question", "Answer"]]),
    "semicolons and a title": resaved("gpqa", ";", above=[["GPQA, 2024"], []], after=[""]),
    "tabs": resaved("gpqa", "\t"),
    "CR in cells": ("gpqa", FILES["gpqa"].replace("\n", "\r")),
    "JSON Lines with CR": ("gsm8k", FILES["gsm8k"].replace("\n", "\r")),
}


@pytest.mark.parametrize(("task", "text"), SAVED.values(), ids=SAVED)
def test_a_table_reads_as_spreadsheets_save_it(run, tmp_path, task, text):
    (tmp_path / "saved").write_text(text, newline="")
    read = []
    for name in (f"{task}.txt", "saved"):
        assert scores(run(f"eval --json --resume {name}.kept {task} {name}"))
        read.append(sorted((row["index"], row["key"], row["expected"]) for row in records(tmp_path / f"{name}.kept")))
    assert read[0] == read[1]


def test_reasoning_is_kept_but_never_marked(run, tmp_path):
    assert values(run("eval --json --think --resume kept gsm8k gsm8k.txt")) == [[0.75, 0.75]]
    assert {record["reasoning"].strip() for record in records(tmp_path / "kept")} == {"#### 3"}
    cut = run("eval --json --think --max-tokens 1 gsm8k gsm8k.txt")
    assert (values(cut), scores(cut)[0]["truncated"], scores(cut)[0]["unanswered"]) == ([[0, 0]], 4, 4)
    assert "4 replies were cut off" in cut.stderr


def test_a_threshold_decides_the_exit_status(run):
    assert run("eval gsm8k gsm8k.txt mgsm mgsm.txt --threshold 0.75,0.5").returncode == 0
    done = run("eval gsm8k gsm8k.txt mgsm mgsm.txt --threshold 0.75,0.51")
    assert (done.returncode, done.stdout.splitlines()[-1].split()[:3]) == (1, ["mgsm", "accuracy", "0.5000"])
    assert "mgsm: accuracy is 0.5000, which misses the threshold of 0.51" in done.stderr


def test_examples_and_a_prompt_of_ones_own(run, speaker, tmp_path):
    (tmp_path / "prompt").write_text("Q: {question}\n")
    first = json.loads(FILES["gsm8k"].split("\n")[0])
    turns = [("user", "Q: What is 18?"), ("assistant", first["answer"]), ("user", "Q: What is 3?")]
    (same,) = speaker.batch([{"messages": [{"role": role, "content": text} for role, text in turns]}])
    before = speaker.status()["prompt_tokens"]
    assert values(run("eval --json gsm8k gsm8k.txt --shots 1 --limit 1 --prompt prompt")) == [[0, 0]]
    assert speaker.status()["prompt_tokens"] - before == len(same["prompt_tokens"])
    (score,) = scores(run("eval --json gsm8k gsm8k.txt --examples gsm8k.txt --shots 2"))
    assert (score["questions"], score["shots"]) == (4, 2)


def test_resuming_asks_only_what_is_missing(run, speaker, tmp_path):
    kept = tmp_path / "kept"
    run("eval gsm8k gsm8k.txt --resume kept --limit 3")
    kept.write_bytes(b"\xef\xbb\xbf" + kept.read_bytes()[:-20].replace(b"\n", b"\r\n"))
    for asked in (2, 0):
        before = speaker.status()["requests"] + 1  # the request that shows the chat format
        done = run("eval --json gsm8k gsm8k.txt --resume kept")
        assert (values(done), speaker.status()["requests"] - before) == ([[0.75, 0.75]], asked)


def test_resuming_leaves_alone_a_file_that_does_not_fit(run, model, tmp_path):
    kept = tmp_path / "kept"
    run("eval gsm8k gsm8k.txt --resume kept --limit 1")
    (tmp_path / "newer").write_text(kept.read_text().replace('"version":1', '"version":2'))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with serve(model, "--synthetic-weights") as other:
        refusals = {"another synthetic_weights, false": run("eval gsm8k gsm8k.txt --resume kept", other)}
    refusals["another think, false"] = run("eval gsm8k gsm8k.txt --resume kept --think")
    refusals["has version 2"] = run("eval gsm8k gsm8k.txt --resume newer")
    refusals["was not written by --resume"] = run("eval gsm8k gsm8k.txt --resume gsm8k.txt")
    refusals["--output would overwrite ./kept"] = run("eval gsm8k gsm8k.txt --resume kept --output ./kept")
    refusals["--plot would overwrite aime.txt"] = run("report --plot aime.txt gsm8k gsm8k.txt aime aime.txt")
    with kept.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        refusals["another evaluation is using"] = run("eval gsm8k gsm8k.txt --resume kept")
    for cause, done in refusals.items():
        assert (done.returncode, cause in done.stderr) == (1, True), done.stderr
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}


def test_resuming_knows_the_weights_and_the_chat_format(run, tmp_path):
    def resume(*flags, more=""):
        with serve(tmp_path / "model", *flags) as daemon:
            return run(f"eval --json gsm8k gsm8k.txt --resume kept {more}", daemon)

    parrot.write(tmp_path / "model", REPLY)
    assert resume().returncode == 0
    parrot.write(tmp_path / "model", REPLY)
    assert scores(resume())[0]["resumed"] == 4
    assert "another chat_format" in resume("--chat-format", "v3").stderr
    parrot.write_weights(tmp_path / "model", {})
    assert "another model_fingerprint" in resume().stderr
    assert scores(resume(more="--resume-anyway"))[0]["resumed"] == 4
    assert scores(resume())[0]["resumed"] == 4


def test_large_weights_count_by_their_time_and_a_sample(tmp_path):
    def fingerprint(seconds, middle):
        with (shard := tmp_path / "unused.safetensors").open("wb") as file:
            file.truncate(80 << 20)
            os.pwrite(file.fileno(), middle, 40 << 20)
        os.utime(shard, (seconds, seconds))
        with serve(tmp_path) as daemon:
            return daemon.status()["model_fingerprint"]

    parrot.write(tmp_path, REPLY)
    first, again, newer, other = (fingerprint(*each) for each in [(1, b"a"), (1, b"a"), (2, b"a"), (1, b"b")])
    assert first == again and len({first, newer, other}) == 3


def test_a_reply_that_a_smaller_context_cut_is_asked_anew(run, model, tmp_path):
    (tmp_path / "prompt").write_text("{question}")
    line = "eval --json gsm8k gsm8k.txt --limit 1 --prompt prompt --resume kept"
    with serve(model, "--max-context", 16) as small:
        assert [(s["truncated"], s["resumed"]) for _ in range(2) for s in scores(run(line, small))] == [(1, 0), (1, 1)]
    assert values(run(line)) == [[1, 1]]


def test_a_journal_of_the_first_release_goes_on(run, tmp_path):
    run("eval gsm8k gsm8k.txt --resume kept --limit 2")
    heading, *answers = map(json.loads, (tmp_path / "kept").read_text().splitlines())
    released = "think max_tokens temperature top_p seed effort model model_type synthetic_weights device_name kv_dtype"
    released += " quantize activations mtp tuned_attention tp ep dp_attention"
    heading["settings"] = {key: heading["settings"][key] for key in released.split()} | {"version": "0.0.9"}
    answers = [{key: value for key, value in answer.items() if key != "max_context"} for answer in answers]
    (tmp_path / "kept").write_text(json_lines([heading, *answers]))
    assert "another temperature" in run("eval gsm8k gsm8k.txt --resume kept --temperature 1").stderr
    first, second = (run("eval --json gsm8k gsm8k.txt --resume kept") for _ in range(2))
    assert (scores(first)[0]["resumed"], "does not record its weights" in first.stderr) == (2, True)
    assert (scores(second)[0]["resumed"], second.stderr) == (4, "")


def test_a_full_disk_spares_the_report_and_leaves_whole_lines(run, speaker, tmp_path):
    def fill_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    (tmp_path / "report").write_text("earlier")
    for flag, name in [("--output", "report"), ("--resume", "kept")]:
        line = ["eval", "gsm8k", "gsm8k.txt", flag, name, "--socket", speaker.socket]
        assert f"cannot write {name}" in call("latent", *line, cwd=tmp_path, preexec_fn=fill_disk).stderr
    assert ((tmp_path / "report").read_text(), len(records(tmp_path / "kept"))) == ("earlier", 1)


def test_a_question_that_fails_spoils_the_verdict_but_not_the_others(run, tmp_path):
    (tmp_path / "long").write_text(FILES["gsm8k"] + json_lines([{"question": "x" * 20_000, "answer": "#### 18"}]))
    done = run("eval --json gsm8k long --threshold 0")
    assert (done.returncode, values(done), scores(done)[0]["failed"]) == (1, [[0.6, 0.6]], 1)
    assert "long, line 5" in done.stderr


@pytest.mark.parametrize(
    ("task", "content", "cause"),
    [
        ("gsm8k", b"\n\n", "bad has no questions"),
        ("gsm8k", b'\n{"question": "a"', "bad, line 2 is not JSON"),
        ("gsm8k", b'{"question": "a"}', "line 1: a question and its answer are needed"),
        ("gsm8k", b'{"question": "a", "answer": "4"}', "line 1: the answer does not have the form of gsm8k's"),
        ("mgsm", b"a\t1\nb 2\n", "line 2: a tab"),
        ("mgsm", b'a\t1\r"Hi," I said.\t2\r"Bye"\t3\r', "line 2: the question holds a tab, or its opening quote"),
        ("mgsm", b"1\tIs it 18?\t18\n", 'line 1: the answer "Is it 18?" is not a plain number'),
        ("mgsm", b"a\t2.125\n", 'the answer "2.125"'),
        ("mgsm", b"a\t1,5\n", 'the answer "1,5"'),
        ("mgsm", b"a\t7\t18\n", "two cells could be the answer"),
        ("gpqa", gpqa(1).replace(",no,", ",,").encode(), 'line 2: "Incorrect Answer 1" is empty'),
        ("gpqa", gpqa(1).replace("Pre-Revision ", "").encode(), 'more than one column "Question"'),
        ("gpqa", b"Question,Answer\n", 'no column "Correct Answer"'),
        ("gpqa", gpqa(1).encode() + b'a,"b\n', "line 6: a quote is never closed"),
        ("gpqa", gpqa(1).encode() + b"a,b\n", "line 6: the row has more or fewer cells"),
        ("aime", "{}".encode("utf-16"), "bad is not UTF-8 text"),
        ("perplexity", b"", "too short"),
    ],
)
def test_a_bad_file_is_explained(run, tmp_path, task, content, cause):
    (tmp_path / "bad").write_bytes(content)
    done = run(f"eval {task} bad")
    assert (done.returncode, cause in done.stderr) == (1, True), done.stderr


def test_perplexity_scores_each_token_once(run, daemon, tmp_path):
    text = "def first(items):\n\n    return items[0]\n" * 6
    (tmp_path / "text").write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    (whole,) = daemon.batch([{"prompt": text, "max_tokens": 0}])
    bos, *ids = whole["prompt_tokens"]
    windows = [[bos, *ids[at : at + 15]] for at in range(0, len(ids), 15)]
    replies = daemon.batch([{"tokens": window, "max_tokens": 0, "prompt_logprobs": True} for window in windows])
    expected = math.exp(-sum(sum(reply["prompt_logprobs"]) for reply in replies) / len(ids))
    for resumed in (0, len(windows)):
        done = run(f"eval --json perplexity text --window 16 --resume kept --threshold {expected * 1.1}", daemon)
        (score,) = scores(done)
        assert (done.returncode, score["tokens"], score["resumed"]) == (0, len(ids), resumed)
        estimate = score["metrics"]["perplexity"]
        assert estimate["low"] < estimate["value"] == pytest.approx(expected, rel=0.02)
    assert run(f"eval perplexity text --window 16 --threshold {expected * 0.9}", daemon).returncode == 1


def test_one_report_holds_speed_and_accuracy(run, tmp_path):
    speed = "--input-tokens 20 --output-tokens 4 --concurrency 1,2 --repeats 2 --plot plot.svg"
    done = run(f"report {speed} --output report.json --threshold 0.8 gsm8k gsm8k.txt")
    report = json.loads((tmp_path / "report.json").read_text())
    assert (done.returncode, report["passed"], report["version"]) == (1, False, 1)
    assert [result["completed"] for result in report["results"]] == [2, 4]
    assert report["scores"][0]["metrics"]["strict"]["value"] == 0.75
    assert report["daemon"]["synthetic_weights"] is False
    assert "tok/s/GPU" in done.stdout and "flexible" in done.stdout


@pytest.mark.skipif(not SHARED.exists(), reason="the data sets are not here")
def test_the_published_files_are_read_whole(run):
    mgsm = f"{SHARED}/mgsm/mgsm_en.tsv {SHARED}/mgsm/mgsm_zh.tsv"
    gsm8k, both = scores(run(f"eval --json --limit 1 gsm8k {SHARED}/gsm8k/test.jsonl mgsm {mgsm}"))
    assert (gsm8k["available"], both["available"]) == (1319, 500)
