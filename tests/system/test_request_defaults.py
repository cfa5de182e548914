"""The defaults of latentd.conf apply to what a request leaves out, and to nothing else."""

import parrot
import pytest
from harness import call, serve

QUESTION = {"messages": [{"role": "user", "content": "q"}], "temperature": 0, "max_tokens": 1}


def test_sampling_and_length(daemon, checkpoint, tmp_path):
    defaults = {
        "temperature": 1.7,
        "top_p": 0.6,
        "top_k": 30,
        "min_p": 0.3,
        "repetition_penalty": 1.5,
        "max_tokens": 24,
    }
    config = tmp_path / "latentd.conf"
    config.write_text("".join(f"default-{key.replace('_', '-')} = {value}\n" for key, value in defaults.items()))
    request = {"prompt": "Once", "seed": 3, "ignore_eos": True}
    own = [{**request, key: 1} for key in defaults]
    with serve(checkpoint, "--config", config) as configured:
        got = configured.batch([request, *own], concurrency=1)
    wanted = daemon.batch([defaults | each for each in (request, *own)], concurrency=1)
    assert [reply["tokens"] for reply in got] == [reply["tokens"] for reply in wanted]
    assert len(got[0]["tokens"]) == 24


@pytest.mark.parametrize(("name", "thinks"), [("v4", True), ("v3", False)])
def test_thinking(tmp_path, name, thinks):
    flags = "--chat-format", name, "--default-thinking", "on", "--default-reasoning-effort", "max"
    keys = [{}, {"reasoning_effort": "low"}, {"thinking": False}, {"reasoning_effort": "none"}]
    with serve(parrot.write(tmp_path, ["Hi", " there"]), *flags) as running:
        prompts = [reply["prompt_tokens"] for reply in running.batch([QUESTION | each for each in keys])]
    opening = 256 + parrot.MARKERS.index(parrot.THINK)
    assert [prompt[-1] == opening for prompt in prompts] == [thinks, thinks, False, False]
    assert [len(prompt) > 100 for prompt in prompts] == [thinks, False, False, False]


@pytest.mark.parametrize("flag", ["top-p=1.5", "top-k=2.5", "temperature=nan", "max-tokens=0", "reasoning-effort=101"])
def test_a_bad_default_stops_the_start_by_name(checkpoint, flag):
    done = call("latentd", "--config", "/dev/null", "--model", checkpoint, f"--default-{flag}")
    assert done.returncode == 2 and f"--default-{flag.split('=')[0]}: " in done.stderr
