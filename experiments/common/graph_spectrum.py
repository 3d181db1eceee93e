"""What a targeted attack does to the spectrum, and what truncation and a refit make of it."""

from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.sparse as sp
from sklearn.isotonic import IsotonicRegression

from experiments.common.graph_data import Benchmark
from svdjax import graph
from svdjax.extras import require
from svdjax.graph.operators import build_feature_operator
from svdjax.graph.problem import validate_problem

TAUS = (0.01, 0.05, 0.1, 0.25)


def measure(benchmark: Benchmark) -> dict[str, Any]:
    """Compares the whole spectra of the clean graph and of the most attacked one."""
    clean, attacked = benchmark.clean.adjacency, benchmark.targeted[max(benchmark.targeted)]
    degrees = np.diff(clean.indptr)
    before, after = (graph.low_rank(a, rank=len(degrees) - 1) for a in (clean, attacked))
    values, vectors = np.asarray(after.values), np.asarray(after.vectors)

    def compute_mean_entry(edges: sp.csr_array) -> np.ndarray:
        """The mean of the attacked A_r over `edges`, for every r."""
        return np.cumsum(values * np.sum(vectors * (edges @ vectors), axis=0)) / edges.nnz

    added = (attacked > clean).astype(float)
    rows, partners = added[benchmark.targets].nonzero()
    targets_attacked = benchmark.targets[rows]
    limits = []
    for tau in TAUS:
        try:
            rank = graph.rank_by_degree_tail(clean, tau=tau)
        except ValueError:  # On a small graph, no rank meets the smallest tau.
            continue
        left = np.sum(
            vectors[targets_attacked, :rank] * values[:rank] * vectors[partners, :rank], axis=1
        )
        trend = IsotonicRegression().fit(degrees[targets_attacked], left)
        removed = degrees[targets_attacked][trend.predict(degrees[targets_attacked]) < 0.5]
        limits.append(
            {
                "tau": tau,
                "rank": rank,
                "predicted": graph.protected_degree(before.values[:rank]),
                "measured": removed.max(initial=0),
            }
        )
    return {
        "exponent": graph.power_law_exponent(degrees),
        "before": np.abs(before.values),
        "after": np.abs(values),
        "real": compute_mean_entry(attacked - added),
        "added": compute_mean_entry(added),
        "victim_degrees": [degrees[targets_attacked].min(), degrees[targets_attacked].max()],
        "limits": limits,
    }


def predict_with_refit(
    data: graph.LabelledGraph, key: jax.Array, *, rank: int, tail: int
) -> np.ndarray:
    """Keeps `rank` eigenvalues, refits those up to `tail` against the labels, and trains a GCN.

    With Z the class probabilities of the GCN on A_rank and Y the training labels, the new values s
    minimise ||(A_rank + sum_j s_j v_j v_j^T) Z - D Y|| over the training rows: LIP's least squares,
    with D Y, the votes of a neighbourhood that all agrees, as the target. The terms are not
    orthogonal on those rows, so they are solved for jointly. So few rows overfit, so each s_j is
    then clipped to the magnitude of the eigenvalue that it replaces.
    """
    problem = validate_problem(*data[:5])
    features = sp.eye_array(len(data.labels)).tocsr() if data.features is None else data.features
    inputs = build_feature_operator(features)
    full = graph.low_rank(data.adjacency, rank=tail)

    def fit(values: np.ndarray) -> np.ndarray:
        operator = graph.propagation(full._replace(values=jax.numpy.asarray(values)))
        return np.asarray(graph.train_gcn(key, operator, inputs, problem.train, problem.validation))

    vectors, values = np.asarray(full.vectors), np.array(full.values)
    values[rank:] = 0
    terms = np.einsum("nj,jc->ncj", vectors[data.train], vectors.T @ fit(values)).reshape(-1, tail)
    votes = (problem.graph.sum(axis=1)[:, None] * problem.train)[data.train].ravel()
    bounds = np.abs(np.asarray(full.values)[rank:])
    refit = np.linalg.lstsq(terms[:, rank:], votes - terms @ values)[0]
    values[rank:] = np.clip(refit, -bounds, bounds)
    return problem.classes[fit(values).argmax(axis=1)]


def draw(spectra: dict[str, dict[str, Any]], path: Path) -> None:
    """A column for each graph: how the singular values move, and which edges A_r keeps."""
    figure = require("matplotlib.figure", extra="plot").Figure(
        figsize=(3.4 * len(spectra) + 0.4, 5.2), layout="constrained"
    )
    axes = figure.subplots(2, len(spectra), squeeze=False, sharex="col", sharey="row")
    for (name, spectrum), (top, bottom) in zip(spectra.items(), axes.T, strict=True):
        before, after = np.array(spectrum["before"]), np.array(spectrum["after"])
        ranks, displayed = np.arange(1, len(before) + 1), before > 0.5
        top.semilogx(
            ranks[displayed], 100 * (after[displayed] / before[displayed] - 1), color="black"
        )
        top.set_title(name)
        bottom.plot(ranks, spectrum["real"], label="real edges")
        bottom.plot(ranks, spectrum["added"], label="the attack's edges", linestyle="--")
        bottom.set_xlabel("rank r")
    axes[0, 0].set_ylabel("growth of $s_r$ under attack (%)")
    axes[1, 0].set_ylabel("mean weight left in $A_r$")
    axes[1, 0].legend()
    figure.savefig(path, dpi=90)
