"""Time and memory of the sparse truncation, beside SciPy's eigsh and a dense reconstruction.

    python -m experiments.graph_speed full --data DIR    # Cora and PubMed; under a minute
    python -m experiments.graph_speed million               # a generated graph; two minutes
    python -m experiments.graph_speed quick

docs/graphs.md holds the numbers to expect. Peak memory is the whole process's.
"""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import eigsh, svds

from experiments.common import graph_data, harness, literal, timing
from svdjax import graph


@dataclasses.dataclass(frozen=True)
class Config:
    data: Path | None = None
    """The directory of experiments.graph."""
    graphs: tuple[str, ...] = ("cora", "pubmed")
    """Graphs to compare with SciPy and the dense method on."""
    num_nodes: int = 0
    """The size of a generated graph to truncate and classify, or 0 for none."""
    rank: int = 50
    epochs: int = 100
    budget: float = 1.0
    """Seconds for the warm calls of each kind."""


PRESETS = {
    "full": Config(),
    "million": Config(graphs=(), num_nodes=1_000_000),
    "quick": Config(graphs=(graph_data.GENERATED,), num_nodes=90, budget=0),
}


def build_dense_operator(adjacency: sp.csr_array, rank: int) -> np.ndarray:
    """The usual way to the normalised truncation, in float32 and in place: svds, then n x n."""
    left, values, right = svds(adjacency, rank)
    matrix = (left * values) @ right
    scale = (1 + np.maximum(matrix.sum(axis=1), 0)) ** -0.5
    matrix[np.diag_indices_from(matrix)] += 1
    matrix *= scale[:, None]
    matrix *= scale[None]
    return matrix


def compare(adjacency: sp.csr_array, rank: int, budget: float) -> dict[str, Any]:
    """Rows of (ours, the peer's), and our errors against float64."""

    time_call = functools.partial(timing.time_call, budget=budget)
    first, warm, top = time_call(lambda: graph.low_rank(adjacency, rank=rank))
    precise = adjacency.astype(np.float64)
    _, double, (values, vectors) = time_call(lambda: eigsh(precise, rank))
    single = time_call(lambda: eigsh(adjacency, rank, tol=1e-5)).warm
    _, build, factored = time_call(lambda: graph.propagation(graph.low_rank(adjacency, rank=rank)))
    _, dense_build, dense = time_call(lambda: build_dense_operator(adjacency, rank))
    block = np.random.default_rng(0).normal(size=(len(dense), 16)).astype(np.float32)
    on_device = jnp.asarray(block)
    _, step, product = time_call(lambda: factored @ on_device)
    dense_step = time_call(lambda: dense @ block).warm

    scale = (1 + np.maximum(vectors @ (values * vectors.sum(axis=0)), 0))[:, None] ** -0.5
    exact = scale * ((vectors * values) @ (vectors.T @ (scale * block)) + scale * block)
    return {
        "pairs": {
            "low_rank : eigsh in float64, ms": (1e3 * warm, 1e3 * double),
            "low_rank : eigsh in float32 at tol=1e-5, ms": (1e3 * warm, 1e3 * single),
            "low_rank's first call : the same, ms": (1e3 * first, 1e3 * single),
            "building P : dense, ms": (1e3 * build, 1e3 * dense_build),
            "size of P : dense, MB": (
                sum(part.nbytes for part in factored) / 1e6,
                dense.nbytes / 1e6,
            ),
            "P @ [n, 16] : dense, ms": (1e3 * step, 1e3 * dense_step),
        },
        "errors": {
            "eigenvalues": literal.measure_error(np.sort(top.values), np.sort(values)),
            "P @ [n, 16]": literal.measure_error(product, exact),
        },
    }


def scale_up(num_nodes: int, rank: int, epochs: int) -> dict[str, float]:
    """Truncates and classifies a generated graph."""
    data = graph.planted_graph(jax.random.key(0), num_nodes=num_nodes)
    with timing.Timer() as solve:
        residual = float(graph.low_rank(data.adjacency, rank=rank).residuals.max())
    peak = timing.get_peak_memory()
    options: dict[str, Any] = {"defense": "truncation", "rank": rank, "epochs": epochs}
    with timing.Timer() as classify:
        predictions = graph.classify_nodes(
            *data[:3], train=data.train, validation=data.validation, **options
        )
    return {
        "edges, millions": data.adjacency.nnz / 2e6,
        "low_rank, s": solve.seconds,
        "largest residual": residual,
        "peak after low_rank, GB": peak,
        "classify_nodes, s": classify.seconds,
        "test accuracy, %": 100 * np.mean((predictions == data.labels)[data.test]),
        "peak after classify_nodes, GB": timing.get_peak_memory(),
    }


def run(config: Config, out: Path) -> dict[str, Any]:
    return {
        "scale": scale_up(config.num_nodes, config.rank, config.epochs) if config.num_nodes else {},
        "graphs": {
            name: compare(graph_data.load_structure(name, config.data), config.rank, config.budget)
            for name in config.graphs
        },
    }


def render_results(results: dict[str, Any], out: Path) -> str:
    tables = []
    for name, result in results["graphs"].items():
        rows = [
            [what, f"{actual:.4g}", f"{peer:.4g}", f"{peer / actual:.3g}"]
            for what, (actual, peer) in result["pairs"].items()
        ]
        rows += [[f"error of {what}", f"{e:.1e}", "", ""] for what, e in result["errors"].items()]
        tables.append(harness.format_table([name, "svdjax", "peer", "peer / svdjax"], rows))
    if results["scale"]:
        rows = [[what, f"{value:.3g}"] for what, value in results["scale"].items()]
        tables.append(harness.format_table(["generated graph", "measured"], rows))
    return "\n".join(tables)


def main(arguments: list[str] | None = None) -> None:
    harness.main("graph_speed", PRESETS, run, render_results, arguments)


if __name__ == "__main__":
    main()
