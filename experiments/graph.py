"""Accuracy of each graph defence under Nettack, Metattack and an attack that knows the filter.

    python -m experiments.graph full --data DIR    # Cora, Citeseer, PolBlogs; about 20 minutes
    python -m experiments.graph quick                 # a generated graph; seconds

docs/graphs.md says where to get the data, and holds the numbers to expect.
"""

import collections
import dataclasses
import functools
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.sparse as sp
from tqdm.auto import tqdm

from experiments.common import graph_data, graph_spectrum, harness
from svdjax import core, graph
from svdjax.graph import auto, classify
from svdjax.graph.problem import validate_problem
from svdjax.training.checkpoints import compute_digest

REFIT = "rank 10, refitted to 50"
SELF_TRAINED, VALIDATION = "none, self-trained", "none, half the validation labels"
METHODS: dict[str, dict[str, Any]] = {
    "none": {"defense": "none"},
    SELF_TRAINED: {},
    VALIDATION: {},
    "rank 10": {"defense": "truncation", "rank": 10},
    "rank 50": {"defense": "truncation", "rank": 50},
    "rank 50, features too": {"defense": "truncation", "rank": 50, "feature_rank": 50},
    REFIT: {"rank": 10, "tail": 50},
    "jaccard": {"defense": "jaccard"},
    "filter": {"defense": "filter"},
    "auto": {"defense": "auto"},
}
NEED_FEATURES = ("rank 50, features too", "jaccard")


@dataclasses.dataclass(frozen=True)
class Config:
    data: Path | None = None
    """The directory that holds clean/, splits/, nettack/ and metattack/."""
    graphs: tuple[str, ...] = ("cora", "citeseer", "polblogs")
    methods: tuple[str, ...] = tuple(METHODS)
    strengths: tuple[int, ...] = (1, 2, 3, 4, 5)
    """s stands for Nettack with s edits a target, and Metattack on 5 s% of the edges."""
    seeds: int = 10


QUICK = Config(
    graphs=(graph_data.GENERATED,),
    methods=("none", SELF_TRAINED, VALIDATION, REFIT, "auto"),
    strengths=(5,),
    seeds=1,
)


def build_scenarios(
    benchmark: graph_data.Benchmark,
) -> dict[str, tuple[Any, dict[str, np.ndarray]]]:
    """Each graph to train on, with the table columns it fills and the nodes that they score."""
    clean, targets = benchmark.clean, benchmark.targets
    cases = {"clean": (clean.adjacency, {"clean": clean.test, "targets, clean": targets})}

    def add(column: str, adjacency: sp.csr_array, nodes: np.ndarray) -> None:
        cases[column] = (adjacency, {column: nodes})

    for edits, adjacency in benchmark.targeted.items():
        add(f"targeted {edits}", adjacency, targets)
    for percent, adjacency in benchmark.untargeted.items():
        add(f"global {percent}%", adjacency, clean.test)

    # The informed attacker has every label, and the very similarity that the filter computes.
    if clean.features is None:
        points = graph.spectral_embedding(clean.adjacency, rank=2 * len(np.unique(clean.labels)))
    else:
        points = graph.feature_embedding(clean.features, clean.adjacency)
        add("no edges", sp.csr_array(clean.adjacency.shape), clean.test)
    informed = functools.partial(
        graph.add_wrong_edges,
        jax.random.key(0),
        clean.adjacency,
        clean.labels,
        embedding=points,
    )
    add("informed, targeted 5", informed(victims=targets, edges=5), targets)
    item = round(0.25 * clean.adjacency.nnz / 2 / len(clean.train))
    add("informed, global 25%", informed(victims=clean.train, edges=item), clean.test)
    return cases


def run_self_trained(data: graph.LabelledGraph, key: jax.Array) -> np.ndarray:
    """A plain GCN in the two rounds that "auto" trains in."""
    problem = validate_problem(*data[:5])
    rounds = auto.StageGraphs(problem.graph, problem.graph)
    result = auto.run_self_training(problem, classify.build_trainer(problem, key), rounds)
    return problem.classes[result.argmax(axis=1)]


def fit_validation_labels(data: graph.LabelledGraph, key: jax.Array) -> np.ndarray:
    """A plain GCN that learns from half the validation nodes, and stops by the other half."""
    nodes = data.validation[np.argsort(data.labels[data.validation], kind="stable")]
    halves: dict[str, Any] = {"train": nodes[::2], "validation": nodes[1::2]}
    return graph.classify_nodes(*data[:3], defense="none", key=key, **halves)


CONTROLS = {SELF_TRAINED: run_self_trained, VALIDATION: fit_validation_labels}


def score(
    data: graph.LabelledGraph, method: str, columns: dict[str, np.ndarray], seeds: int
) -> dict[str, Any]:
    """One method's accuracy in % for each column and seed, and the models that it chose."""
    labels = data.labels.astype(int)
    labels[data.test] = -1
    accuracy, chosen = collections.defaultdict(list), []
    for key in map(jax.random.key, range(seeds)):
        if method == REFIT:
            hidden = data._replace(labels=labels)
            predictions = graph_spectrum.predict_with_refit(hidden, key, **METHODS[method])
        elif method in CONTROLS:
            predictions = CONTROLS[method](data._replace(labels=labels), key)
        else:
            options: Any = {"train": data.train, "validation": data.validation, **METHODS[method]}
            fit = graph.fit_nodes(data.adjacency, data.features, labels, key=key, **options)
            predictions = fit.predictions
            chosen.append(fit.defense)
        for column, nodes in columns.items():
            accuracy[column].append(100 * np.mean(predictions[nodes] == data.labels[nodes]))
    return {"accuracy": accuracy, "chosen": collections.Counter(chosen)}


def _compute_digest(*arrays: Any) -> str:
    leaves = jax.tree.leaves(arrays)
    return compute_digest([(a.data, a.indices, a.indptr) if sp.issparse(a) else a for a in leaves])


def run(config: Config, out: Path) -> dict[str, Any]:
    results: dict[str, Any] = {}
    own_code = sys.modules[__name__], graph_spectrum
    for name in config.graphs:
        benchmark = graph_data.load(name, config.data, config.strengths)
        accuracy: dict[str, Any] = collections.defaultdict(dict)
        chosen: dict[str, Any] = {}
        for adjacency, columns in tqdm(build_scenarios(benchmark).values(), name, disable=None):
            data = benchmark.clean._replace(adjacency=adjacency)
            for method in config.methods:
                if data.features is None and method in NEED_FEATURES:
                    continue
                compute = functools.partial(score, data, method, columns, config.seeds)
                inputs = [method, config.seeds, list(columns), _compute_digest(data, columns)]
                result = harness.load_or_compute(out, inputs, compute, [graph, core, *own_code])
                accuracy[method] |= result["accuracy"]
                if method == "auto":
                    chosen |= dict.fromkeys(columns, result["chosen"])
        spectrum = graph_spectrum.measure(benchmark)
        results[name] = {"accuracy": accuracy, "chosen": chosen, "spectrum": spectrum}
    return results


def _mark(method: str, chosen: dict[str, int] | None) -> str:
    """A dagger where any seed learnt from the validation labels."""
    used = method == "auto" and any("validation" in name for name in chosen or ())
    return " †" * (used or method == VALIDATION)


def render_results(results: dict[str, Any], out: Path) -> str:
    spectra = {name: result["spectrum"] for name, result in results.items()}
    graph_spectrum.draw(spectra, out / "graph-spectrum.png")
    parts = []
    for name, result in results.items():
        accuracy, spectrum = result["accuracy"], result["spectrum"]
        rows = [
            [
                column,
                *(
                    harness.format_mean_and_std(scores[column])
                    + _mark(method, result["chosen"].get(column))
                    for method, scores in accuracy.items()
                ),
            ]
            for column in next(iter(accuracy.values()))
        ]
        limits = [
            [limit["tau"], limit["rank"], f"{limit['predicted']:.1f}", limit["measured"] or "none"]
            for limit in spectrum["limits"]
        ]
        parts += [
            f"## {name}\n",
            harness.format_table(["accuracy, %", *accuracy], rows),
            harness.format_table(
                ["graph", "auto chose"], list(map(list, result["chosen"].items()))
            ),
            f"a = {spectrum['exponent']:.4f}; victims' degrees: {spectrum['victim_degrees']}.\n",
            harness.format_table(["tau", "rank", "s_r^2 - 2", "measured limit"], limits),
        ]
    return "\n".join(parts)


def main(arguments: list[str] | None = None) -> None:
    harness.main("graph", {"full": Config(), "quick": QUICK}, run, render_results, arguments)


if __name__ == "__main__":
    main()
