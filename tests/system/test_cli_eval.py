"""`latent eval` and `latent report`, on small files in the data sets' formats and a model that always says the same."""

import csv
import fcntl
import io
import json
import math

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
        before = speaker.status()["requests"]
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
