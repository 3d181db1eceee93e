"""The quick presets of the comparisons and benchmarks. No test here asserts a time."""

import functools
import json
import re
import threading
import tracemalloc
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest

import svdjax
from experiments import (
    ablations,
    build,
    compare,
    device,
    fresh,
    growth,
    raw,
    reading,
    repairs,
    scale,
    speed,
    sweep,
)
from experiments.common import harness, methods, networks, noises, problems, published
from svdjax import datasets
from svdjax.fit import Settings


def run_quick_preset(experiment, out):
    name = experiment.__name__.rpartition(".")[2]
    words = ["quick", "--out", str(out)]
    harness.main(name, experiment.PRESETS, experiment.run, experiment.render_results, words)
    return json.loads((out / f"{name}.json").read_text())["results"]


@pytest.mark.slow
@pytest.mark.usefixtures("xla_optimizations")
def test_fit_head_beats_the_peers_on_pair_flips(tmp_path):
    (row,) = run_quick_preset(compare, tmp_path)["rows"]["digits, pair40"]
    assert row["tuned LR"] != row["+ cleanlab"]
    assert row["fit_head"] > max(row[peer] for peer in compare.PEERS) + 5
    assert row["is_issue"]["f1"] > row["cleanlab"]["f1"]
    plain, forward = (
        row["methods"][m][0] for m in ("cross-entropy or PRODEN", "forward correction")
    )
    assert abs(plain - row["tuned LR"]) < 10 and forward > plain + 5


@pytest.mark.slow
def test_the_sweep_stays_within_sampling_error(tmp_path):
    rows = run_quick_preset(sweep, tmp_path)
    assert len(rows) == 3 and sweep.compute_gains(rows, "accuracy")[1].min() > -2


def test_an_ablated_setting_is_worse_than_the_default(tmp_path):
    default, changed = run_quick_preset(ablations, tmp_path)[0]["means"]
    assert default["log loss"] < changed["log loss"] - 0.02


def test_every_setting_has_an_ablation():
    changed = {name for _, change in ablations.ABLATIONS for name in change}
    assert changed == set(vars(Settings())) - {"on_device"}


def test_repair_improves_a_linear_head(tmp_path):
    row = run_quick_preset(repairs, tmp_path)["rows"]["linear, pair40"]
    assert row["after"][0] > row["before"] + 10


@pytest.mark.slow
@pytest.mark.usefixtures("xla_optimizations")
def test_every_source_is_accurate(tmp_path):
    result = [
        v
        for row in run_quick_preset(scale, tmp_path).values()
        for k, v in row.items()
        if "error" in k
    ]
    assert len(result) == 8
    assert max(result) < 1e-4


@pytest.mark.slow
def test_speed_times_each_interface(tmp_path):
    results = run_quick_preset(speed, tmp_path)
    rows = {row["call"]: row for row in results["rows"]}
    assert rows.keys() == {f"{f}, {k} arrays" for f in ("lip", "ridge") for k in ("JAX", "NumPy")}
    row = rows["ridge, JAX arrays"]
    assert row["floor"] * results["matmul rate"] == pytest.approx(300 * 16 * 16)
    speedup = row["peers"]["NumPy"] / row["warm"]
    assert f"| {speedup:.1f}x |" in speed.render_results(results | {"rows": [row]}, tmp_path)


@pytest.mark.slow
@pytest.mark.usefixtures("xla_optimizations")
def test_every_array_function_is_checked_on_the_device(tmp_path):
    checks = [device.Check(*row) for row in run_quick_preset(device, tmp_path)]
    assert all(check.error <= check.tolerance for check in checks)
    page = (Path(__file__).parents[1] / "docs/api.md").read_text("utf-8")
    table = page.partition("## Arrays")[2].partition("## Parameter")[0]
    documented = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\| (`.*?) \|", table, re.M)))
    assert set(documented) <= {name for check in checks for name in check.name.split(", ")}
    with pytest.raises(SystemExit, match="Past their tolerance: ridge"):
        device.render_results([checks[0]._replace(error=np.nan)], tmp_path)


def test_sparse_rows_are_compared_with_logistic_regression():
    actual, peer = (raw._fit_sparse((1500, 3000, 4), use_svdjax)[0] for use_svdjax in (True, False))
    assert actual > peer - 2 > 80


@pytest.mark.slow
@pytest.mark.usefixtures("xla_optimizations")
def test_the_baselines_for_candidate_sets_learn():
    problem = problems.load(None, "partial30")
    result = methods.measure_cached(problem.x, problem.given, 10, problem.accuracy)
    assert "forward correction" not in result and "leveraged weighted" in result
    assert min(alone for alone, _ in result.values()) > 80


def test_results_are_reused_only_for_the_same_code_and_inputs(tmp_path):
    module, calls = type(noises)("baseline"), []
    module.__file__ = str(tmp_path / "baseline.py")
    for source, inputs in ("a", 1), ("a", 1), ("b", 1), ("b", 2):
        Path(module.__file__).write_text(source)
        harness.load_or_compute(
            tmp_path, inputs, lambda key=(source, inputs): calls.append(key), [module]
        )
    assert calls == [("a", 1), ("b", 1), ("b", 2)]


def test_a_set_is_built_from_its_published_form_and_a_missing_one_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    directory = tmp_path / "downloads/fmenat/PyLearningCrowds/data/LabelMe"
    directory.mkdir(parents=True)
    for split in "train", "test":
        np.save(directory / f"LabelMe_VGG_avg_{split}.npy", np.eye(3))
        (directory / f"LabelMe_Z_{split}.txt").write_text("0\n1\n2\n")
    (directory / "answers.txt").write_text("0 4 4\n-1 -1 -1\n-1 2 -1\n")
    config = build.Config(tmp_path, offline=True, parts=("labelme.npz", "letter.csv.gz"))
    outcomes = build.run(config, tmp_path)
    assert outcomes["labelme.npz"] == "built" and "is missing" in outcomes["letter.csv.gz"]
    problem = problems.load(tmp_path / "labelme.npz", "real")
    assert (problem.given.tolist(), problem.truth.tolist()) == ([4, 2], [0, 2])
    votes = np.load(tmp_path / "labelme.npz")["votes"]
    assert votes.tolist() == [[0, 0, 0], [0, 1, 4], [0, 2, 4], [2, 1, 2]]

    other_directory = tmp_path / "site/owner/repository/HEAD/a"
    other_directory.mkdir(parents=True)
    (other_directory / "b.txt").write_text("x\n")
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        files = published.Downloads(tmp_path / "new", f"http://127.0.0.1:{server.server_port}")
        assert files.lines("owner/repository/a/b.txt") == ["x"]


@pytest.mark.slow
def test_a_built_network_matches_its_saved_activations(tmp_path):
    digits = datasets.load_digits()
    x, x_test = (np.repeat(a[:140], 3, axis=-1) for a in (digits.x_train, digits.x_test))
    images = datasets.Dataset(x, digits.y_train[:140], x_test, digits.y_test[:140], digits[4])
    result = networks.build("cnn-symmetric40", images, 1, tmp_path)
    flat = np.load(tmp_path / "networks/cnn-symmetric40.npz")
    params = {}
    for name, array in flat.items():
        params.setdefault(name.split("/")[0], {})[name.split("/")[1]] = array
    logits = networks.SmallResNet(10).apply({"params": params}, x_test)
    expected = result["last_test"] @ result["kernel"] + result["bias"]
    np.testing.assert_allclose(logits, expected, atol=1e-4)


@pytest.mark.parametrize("limit", growth.build_oversized_calls())
def test_input_past_a_limit_is_refused_before_much_is_allocated(limit):
    call, _ = growth.build_oversized_calls()[limit], svdjax.repair
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="limit"):
            call()
        assert tracemalloc.get_traced_memory()[1] < 60e6
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_fresh_processes_are_timed_beside_their_peers(tmp_path):
    result = run_quick_preset(fresh, tmp_path)
    assert {name: np.shape(times) for name, times in result.items()} == {
        "fit_head": (2, 3),
        "svdjax fit": (2, 1),
    }
    (actual, *_), (peer, *_) = result["fit_head"]
    assert f"({peer / actual:.2g}x)" in fresh.render_results(result, tmp_path)


@pytest.mark.slow
def test_reading_is_timed_beside_pyarrow(tmp_path):
    ((suffix, *cells, _, _),) = run_quick_preset(reading, tmp_path)
    reference, actual, ratio = map(float, re.findall(r"[\d.]+", " ".join(cells)))
    assert suffix == ".csv"
    assert abs(actual - ratio * reference) <= 0.005 * (1 + ratio) + 0.05 * (reference + 0.005)


def test_a_fit_keeps_a_few_hundred_bytes_for_each_row():
    small, large = growth.measure_growth("linear", 10_000)["bytes"]
    assert 0 < (large - small) / 90_000 < 700
