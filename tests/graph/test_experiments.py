import json
import os
from pathlib import Path

import numpy as np
import pytest

from experiments import graph as experiment
from experiments import graph_speed
from experiments.common import graph_data
from svdjax import graph

DIRECTORY = Path(os.environ.get("SVDJAX_DATA", "")) / "graphs"
needs_data = pytest.mark.skipif(
    "SVDJAX_DATA" not in os.environ or not DIRECTORY.is_dir(), reason="SVDJAX_DATA has no graphs/"
)


@pytest.mark.slow
def test_the_quick_experiment_shows_the_attack_and_the_defence(tmp_path):
    experiment.main(["quick", "--out", str(tmp_path)])
    result = json.loads((tmp_path / "graph.json").read_text())["results"]["generated"]
    accuracy, spectrum = result["accuracy"], result["spectrum"]
    assert accuracy["auto"]["targeted 5"][0] > accuracy["none"]["targeted 5"][0]
    assert accuracy["auto"]["global 25%"][0] > accuracy["none"]["global 25%"][0] + 20
    assert spectrum["added"][-1] == pytest.approx(1, abs=1e-3)  # At full rank every edge is back.
    assert (tmp_path / "graph-spectrum.png").stat().st_size > 10_000


def test_the_quick_benchmark_compares_like_with_like(tmp_path):
    graph_speed.main(["quick", "--out", str(tmp_path)])
    results = json.loads((tmp_path / "graph_speed.json").read_text())["results"]
    assert max(results["graphs"]["generated"]["errors"].values()) < 1e-4
    adjacency = graph_data.load_structure("generated", None)
    factored = graph.propagation(graph.low_rank(adjacency, rank=50))
    block = np.random.default_rng(0).normal(size=(adjacency.shape[0], 16)).astype(np.float32)
    dense = graph_speed.build_dense_operator(adjacency, 50)
    np.testing.assert_allclose(dense @ block, factored @ block, atol=1e-3)


def test_missing_data_is_explained(tmp_path):
    with pytest.raises(SystemExit, match="--data"):
        experiment.main(["full", "--out", str(tmp_path)])


@needs_data
@pytest.mark.parametrize(
    "name, ranks",
    [("cora", [7, 70, 182, 470]), ("citeseer", [8, 68, 154, 364]), ("polblogs", [9, 30, 95, 271])],
)
def test_the_ranks_of_the_real_graphs(name, ranks):
    adjacency = graph_data.load_structure(name, DIRECTORY)
    result = [graph.rank_by_degree_tail(adjacency, tau=tau) for tau in (0.01, 0.05, 0.1, 0.25)]
    assert result == ranks


@needs_data
def test_the_undefended_gcn_on_cora_is_the_published_one():
    data = graph_data.load("cora", DIRECTORY, strengths=()).clean
    assert graph.power_law_exponent(data.adjacency.sum(axis=1)) == pytest.approx(2.0968, abs=5e-5)
    result = experiment.score(data, "none", {"clean": data.test}, seeds=3)
    assert np.mean(result["accuracy"]["clean"]) == pytest.approx(83.5, abs=1.5)
