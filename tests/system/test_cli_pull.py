"""`latent pull`, `latent list` and `latent-model inspect OWNER/NAME` against a hub on loopback."""

import contextlib
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import time

import pytest
from harness import PATIENCE_SECONDS, ROOT, call, command, wait_until
from mock_hub import REPO, Hub
from terminal import on_terminal

SHARD = "model-00001-of-00002.safetensors"
NEEDED = {
    "config.json": b"{}",
    "generation_config.json": b"{ }",
    "tokenizer.json": b"[1]",
    "tokenizer_config.json": b"[2]",
    "chat_template.jinja": b"",
    "model.safetensors.index.json": b"[3]",
    SHARD: random.Random(1).randbytes(300_000),
    "model-00002-of-00002.safetensors": b"second",
}
NOT_NEEDED = ["README.md", "pytorch_model.bin", "modeling.py", "onnx/model.safetensors", "../../outside.safetensors"]


@pytest.fixture
def hub():
    with contextlib.closing(Hub(dict.fromkeys(NOT_NEEDED, b"x") | NEEDED)) as server:
        yield server


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "latent/models" / REPO


@pytest.fixture
def env(hub, tmp_path):
    return {**os.environ, **hub.env(), "XDG_CACHE_HOME": str(tmp_path)}


def pull(env, *args, **options):
    return call("latent", "pull", *(args or [REPO]), env=env, **options)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if not file.name.startswith(".")}


def starts(hub):
    return [start for name, start in hub.downloads if name == SHARD]


def test_fetches_only_what_is_needed_and_only_once(hub, env, folder, tmp_path):
    done = pull(env)
    assert (done.returncode, done.stdout) == (0, f"{folder}\n"), done.stderr
    assert contents(folder) == NEEDED
    assert {file.parent for file in tmp_path.rglob("*") if file.is_file()} == {folder}
    hub.downloads.clear()
    assert pull(env).stdout == f"{folder}\n"
    assert hub.downloads == []


@pytest.mark.parametrize("digests", [True, False])
def test_follows_a_new_commit(hub, env, folder, digests):
    hub.digests = digests
    assert pull(env).returncode == 0
    (folder / "notes.txt").write_bytes(b"mine")
    hub.files["tokenizer.json"] = b"[9]"
    del hub.files[SHARD]
    assert pull(env).returncode == 0
    assert contents(folder) == {name: hub.files[name] for name in NEEDED if name != SHARD} | {"notes.txt": b"mine"}


@pytest.mark.parametrize(("ranges", "expected"), [(True, [0, 100_000]), (False, [0, 100_000, 0])])
def test_goes_on_after_a_broken_connection(hub, env, folder, ranges, expected):
    hub.ranges = ranges
    hub.break_at[SHARD] = 100_000
    assert pull(env).returncode == 0
    assert starts(hub) == expected
    assert contents(folder) == NEEDED


def test_shows_progress_and_resumes_after_ctrl_c(hub, env, folder, tmp_path):
    hub.break_at[SHARD] = 150_000
    hub.may_break.clear()
    with on_terminal("pull", REPO, home=tmp_path, env=env) as terminal:
        terminal.expect(f"pulling {REPO}: 50%")
        wait_until(lambda: (folder / f"{SHARD}.part").stat().st_size == 150_000, "half has been written")
        terminal.type("\x03")
        assert terminal.wait() != 0
    assert not (folder / SHARD).exists()
    assert pull(env).returncode == 0
    assert starts(hub) == [0, 150_000]
    assert contents(folder) == NEEDED


@pytest.mark.parametrize("size", [1000, 300_000, 400_000])
def test_a_damaged_partial_file_is_fetched_anew(env, folder, size):
    folder.mkdir(parents=True)
    (folder / f"{SHARD}.part").write_bytes(b"?" * size)
    assert pull(env).returncode == 0
    assert contents(folder) == NEEDED


@pytest.mark.parametrize(
    ("name", "served", "cause"),
    [
        (SHARD, b"?" * 300_000, "checksum"),
        ("tokenizer.json", b"[0]", "checksum"),
        (SHARD, NEEDED[SHARD][:-1], "299999 bytes"),
        (SHARD, NEEDED[SHARD] + b"?", "longer"),
    ],
    ids=["sha256", "git blob", "short", "long"],
)
def test_wrong_bytes_never_get_the_final_name(hub, env, folder, name, served, cause):
    hub.served_instead[name] = served
    done = pull(env)
    assert (done.returncode, done.stdout) == (1, "")
    assert name in done.stderr
    assert cause in done.stderr
    assert not (folder / name).exists()
    hub.served_instead.clear()
    assert pull(env).returncode == 0
    assert contents(folder) == NEEDED


def test_the_token_goes_to_the_endpoint_alone(hub, env):
    hub.token = "made-up"
    refused = pull(env)
    assert refused.returncode == 1
    assert "HF_TOKEN" in refused.stderr
    assert pull({**env, "HF_TOKEN": "made-up", "HF_ENDPOINT": hub.url + "/"}).returncode == 0
    assert hub.tokens_at_storage == {None}


def test_refusals_name_their_cause(hub, env, tmp_path):
    assert "not found" in pull(env, "owner/other").stderr
    assert pull(env, "../model").returncode == 2
    assert list(tmp_path.iterdir()) == []
    hub.listed_sizes[SHARD] = 1 << 44
    assert "GB free" in pull(env).stderr
    hub.files = {"config.json": b"{}", "pytorch_model.bin": b"x"}
    assert "no weights in safetensors format" in pull(env).stderr
    assert hub.downloads == []


def test_the_system_copy_is_readable_by_other_users(env, tmp_path):
    done = pull(env, REPO, "--system", "--models-dir", tmp_path / "models", umask=0o077)
    assert done.stdout == f"{tmp_path}/models/{REPO}\n"
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o755, 0o644}


def test_two_pulls_take_turns(hub, env, folder):
    hub.break_at[SHARD] = 100_000
    hub.may_break.clear()
    line = command("latent", "pull", REPO)
    with subprocess.Popen(line, env=env) as first:
        wait_until(lambda: starts(hub), "the first pull is under way")
        with subprocess.Popen(line, env=env, stderr=subprocess.PIPE) as second:
            said = second.stderr.readline()
            hub.may_break.set()
            assert (first.wait(PATIENCE_SECONDS), second.wait(PATIENCE_SECONDS)) == (0, 0)
    assert b"waiting" in said
    assert starts(hub) == [0, 100_000]
    assert contents(folder) == NEEDED


def listed(env):
    done = call("latent", "list", "--json", "--models-dir", f"{env['XDG_CACHE_HOME']}/latent/models", env=env)
    return [(model["name"], model["revision"], model["state"]) for model in json.loads(done.stdout)]


def test_takes_a_revision(hub, env, folder):
    hub.branch = "refs/pr/7"
    assert "no such branch, tag or commit" in pull(env).stderr
    assert pull(env, REPO, "--revision", "../main").returncode == 2
    for revision in (hub.branch, hub.commit()):
        assert pull(env, REPO, "--revision", revision).returncode == 0
        assert (contents(folder), listed(env)) == (NEEDED, [(REPO, revision, "complete")])


def test_list_shows_each_state(hub, env, folder):
    assert "no model has been pulled" in call("latent", "list", "--models-dir", env["XDG_CACHE_HOME"]).stderr
    hub.served_instead[SHARD] = b"?"
    pull(env)
    assert listed(env) == [(REPO, "main", "incomplete")]
    hub.served_instead.clear()
    pull(env)
    row = call("latent", "list", env=env).stdout.splitlines()[1]
    assert row.split() == [REPO, "main", hub.commit()[:12], "0.0", "GB", "complete", str(folder)]
    (folder / "config.json").write_text("[]")
    assert listed(env) == [(REPO, "main", "modified")]
    (folder / SHARD).unlink()
    assert listed(env) == [(REPO, "main", "incomplete")]


@pytest.mark.parametrize(
    ("place", "headers"),
    [("/revision/", {"Retry-After": 1}), ("/tree/", {"RateLimit": '"pages";r=9;t=500, "api";r=0;t=1'})],
)
def test_waits_as_long_as_a_rate_limit_says(hub, env, place, headers):
    times = []

    def trouble(path):
        times.extend([time.monotonic()] if place in path else [])
        return (429, headers) if place in path and len(times) == 1 else None

    hub.trouble = trouble
    assert pull(env).returncode == 0
    assert times[1] - times[0] >= 1


def test_rides_out_an_outage_but_not_for_ever(hub, env, folder):
    hub.trouble = lambda _: (429, {"Retry-After": 5000})
    assert "asks for a wait of 5000 s" in pull(env).stderr
    hub.trouble = lambda path: (503, {}) if SHARD in path else None
    assert "gave up after 1 s" in pull(env, REPO, "--retry-for", 1).stderr
    refusals = [(500, {}), (502, {}), (503, {}), (504, {})]
    hub.trouble = lambda path: refusals.pop() if SHARD in path and refusals else None
    assert pull(env).returncode == 0
    assert contents(folder) == NEEDED


def test_takes_what_hugging_faces_cache_holds_if_it_is_right(hub, env, folder, tmp_path):
    snapshot = hub.fill_hf_cache(tmp_path / "hf")
    damaged = {"tokenizer.json": b"[7]", "model-00002-of-00002.safetensors": b"sekond"}
    for name, data in damaged.items():
        (snapshot / name).write_bytes(data)
    assert pull({**env, "HF_HUB_CACHE": str(tmp_path / "hf")}).returncode == 0
    assert (contents(folder), {name for name, _ in hub.downloads}) == (NEEDED, set(damaged))
    assert {name for name in NEEDED if (folder / name).samefile(snapshot / name)} == {SHARD}
    assert {name: (snapshot / name).read_bytes() for name in NEEDED} == NEEDED | damaged


def test_edits_are_never_lost(hub, env, folder):
    pull(env)
    edits = {"config.json": b"[]", "tokenizer.json": b"[mine]", SHARD: b"?" * 300_000}
    for name, data in edits.items():
        (folder / name).write_bytes(data)
    hub.files["tokenizer.json"] = b"[9]"
    assert "config.json differs from the hub's and stays" in pull(env).stderr
    kept = {"config.json": b"[]", "tokenizer.json.edited": b"[mine]", f"{SHARD}.edited": edits[SHARD]}
    assert contents(folder) == NEEDED | {"tokenizer.json": b"[9]"} | kept


@pytest.mark.parametrize("complete", [True, False])
def test_a_folder_of_the_first_release_is_checked_and_not_fetched_again(hub, env, folder, complete):
    folder.mkdir(parents=True)
    files = {}
    for name, data in NEEDED.items():
        (folder / name).write_bytes(data)
        files[name] = {"size": len(data), "digest": hub.entry(name).get("lfs", hub.entry(name))["oid"]}
    record = {"version": 1, "commit": hub.commit(), "complete": complete, "files": files}
    (folder / ".latent-pull.json").write_text(json.dumps(record))
    assert listed(env) == [(REPO, "main", "complete" if complete else "incomplete")]
    assert pull(env).returncode == 0
    assert (contents(folder), hub.downloads, listed(env)) == (NEEDED, [], [(REPO, "main", "complete")])


@pytest.fixture(scope="module")
def killer(tmp_path_factory):
    """The variables that load kill_at.c into a program."""
    library = tmp_path_factory.mktemp("killer") / "kill_at.so"
    source = ROOT / "tests/system/kill_at.c"
    subprocess.run(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", "-o", library, source], check=True)
    return {"LD_PRELOAD": library, "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0"}


@pytest.mark.parametrize("then", ["goes on", "goes back"])
def test_an_update_that_is_killed_anywhere_never_mixes_two_commits(hub, env, folder, killer, tmp_path, then):
    old = {"config.json": b"{}", SHARD: b"old one", "b.safetensors": b"old two", "dropped.safetensors": b"old"}
    new = {"config.json": b"[]", SHARD: b"new one", "b.safetensors": b"new two", "added.safetensors": b"new"}
    hub.files = old
    pull(env)
    shutil.copytree(folder, tmp_path / "before")
    outcomes = set()
    for step in itertools.count(1):
        hub.files = new
        if (status := pull({**env, **killer, "KILL_AT": str(step)}).returncode) == 0:
            break
        assert status == -signal.SIGKILL
        served = {name: data for name, data in contents(folder).items() if not name.endswith(".part")}
        outcomes.add(["old", "new"][[old, new].index(served)] if "config.json" in served else "nothing")
        assert "config.json" in served or listed(env)[0][2] == "incomplete"
        hub.files = new if then == "goes on" else old
        assert pull(env).returncode == 0
        assert contents(folder) == hub.files
        assert [file.name for file in folder.glob(".*")] == [".latent-pull.json"]
        shutil.rmtree(folder)
        shutil.copytree(tmp_path / "before", folder)
    assert outcomes == {"old", "nothing", "new"}


def test_inspect_answers_before_a_download(hub, env, checkpoint, tmp_path):
    hub.files = {file.name: file.read_bytes() for file in checkpoint.iterdir()}
    hub.branch = "v2"
    env["TMPDIR"] = str(tmp_path)
    assert "no such branch" in call("latent-model", "inspect", REPO, env=env).stderr
    remote = json.loads(call("latent-model", "inspect", REPO, "--json", "--revision", "v2", env=env).stdout)
    local = json.loads(call("latent-model", "inspect", checkpoint, "--json").stdout)
    assert remote == local | {"weights_checked": False}
    assert (hub.downloads, list(tmp_path.iterdir())) == ([("config.json", 0)], [])
