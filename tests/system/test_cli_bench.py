"""`latent bench` by InferenceX's method."""

import json
import xml.etree.ElementTree as ET

import numpy as np
import pytest
from harness import call, serve

SVG = "{http://www.w3.org/2000/svg}"


def bench(daemon, *flags):
    lengths = ("--input-tokens", 100, "--output-tokens", 10)
    return call("latent", "bench", "--socket", daemon.socket, "--method", "inferencex", *lengths, *flags)


def test_lengths_are_numpys_and_a_second_run_finds_nothing_cached(daemon):
    before = daemon.status()["requests"]
    for _ in range(2):
        report = json.loads(bench(daemon, "--concurrency", 2, "--seed", 7, "--json").stdout)
    assert daemon.status()["requests"] - before == 2 * (4 + 20)
    (result,) = report["results"]
    random = np.random.RandomState(7)
    assert result["input_lens"] == random.randint(80, 101, size=20).tolist()
    assert result["output_lens"] == random.randint(8, 11, size=20).tolist()
    assert (result["completed"], result["cached_tokens"], result["conc"], result["isl"]) == (20, 0, 2, 100)
    assert (report["unofficial"], report["daemon"]["prefix_cache"]) == (True, True)


def test_figures_follow_their_definitions(daemon):
    (result,) = json.loads(bench(daemon, "--range-ratio", 1, "--repeats", 2, "--json").stdout)["results"]
    approx = pytest.approx
    assert result["tput_per_gpu"] == approx(220 / result["duration"]) == result["total_token_throughput"]
    assert result["output_tput_per_gpu"] == approx(20 / result["duration"]) == result["output_throughput"]
    assert result["mean_tpot_ms"] == approx((result["mean_e2el_ms"] - result["mean_ttft_ms"]) / 9)
    assert result["mean_itl_ms"] == approx(result["mean_tpot_ms"])
    assert result["median_intvty"] == approx(1000 / result["median_tpot_ms"]) == 1 / result["median_tpot"]
    assert 2 * result["mean_e2el"] < result["duration"]
    two = [result["mean_ttft_ms"] + sign * result["std_ttft_ms"] for sign in (-1, 1)]
    assert [result[f"p{p}_ttft_ms"] for p in (90, 99, 99.9)] == approx(np.percentile(two, [90, 99, 99.9]).tolist())


def test_a_sweep_gives_a_table_a_file_and_a_plot(checkpoint, tmp_path):
    model, plot, output = tmp_path / "a<&b", tmp_path / "plot.svg", tmp_path / "speed.json"
    model.symlink_to(checkpoint)
    plot.write_text("stale" * 10_000)
    with serve(model, "--synthetic-weights") as daemon:
        done = bench(daemon, "--concurrency", "1..6", "--repeats", 1, "--warmup", 0, "--plot", plot, "--output", output)
        nowhere = bench(daemon, "--plot", tmp_path / "no/plot.svg")
        assert daemon.status()["requests"] == 13
    assert (nowhere.returncode, "cannot write" in nowhere.stderr) == (1, True)
    assert [line.split()[0] for line in done.stdout.splitlines()[-4:]] == ["1", "2", "4", "6"]
    assert "synthetic" in done.stdout and "unofficial" in done.stdout
    assert [result["synthetic_weights"] for result in json.loads(output.read_text())["results"]] == [True] * 4
    picture = ET.parse(plot).getroot()
    title = picture.find(f"{SVG}text").text
    assert title.startswith("a<&b on ") and title.endswith("synthetic weights")
    points = [(float(dot.get("cx")), float(dot.get("cy"))) for dot in picture.iter(f"{SVG}circle")]
    assert len(points) == 4 and all(0 < x < 760 and 0 < y < 500 for x, y in points)


def test_failed_requests_fail_the_run(checkpoint):
    with serve(checkpoint, "--user-requests", 1) as daemon:
        done = bench(daemon, "--concurrency", 8, "--repeats", 1, "--warmup", 0, "--output-tokens", 200)
    assert done.returncode == 1
    assert "of 8 requests failed" in done.stderr
