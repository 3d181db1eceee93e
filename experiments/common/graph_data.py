"""The attacked graphs of the Pro-GNN benchmark, and generated stand-ins of the same form."""

import json
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from svdjax import graph

GENERATED = "generated"


class Benchmark(NamedTuple):
    """A clean graph, the victims of its targeted attacks, and its attacked versions by strength."""

    clean: graph.LabelledGraph
    targets: np.ndarray
    targeted: dict[int, sp.csr_array]  # By edits for each target.
    untargeted: dict[int, sp.csr_array]  # By edits as a percentage of the edges.


def load(name: str, directory: Path | None, strengths: tuple[int, ...]) -> Benchmark:
    """Reads a benchmark; strength s means s edits for each target, or 5 s% of all edges."""
    if name == GENERATED:
        return _generate_benchmark(strengths)
    directory = _validate_directory(directory)

    def read(attack: str, stem: str) -> sp.csr_array:
        return graph.simple_graph(sp.load_npz(directory / attack / f"{name}_{stem}.npz"))

    with np.load(directory / "clean" / f"{name}.npz") as parts:
        adjacency, labels = graph.simple_graph(_read_csr(parts, "adj")), parts["labels"]
        features = _read_csr(parts, "attr") if "attr_data" in parts else None
    component = connected_components(adjacency)[1]
    retained = np.flatnonzero(component == np.bincount(component).argmax())
    split = json.loads((directory / "splits" / f"{name}_prognn_splits.json").read_text())
    targets_attacked = json.loads(
        (directory / "nettack" / f"{name}_nettacked_nodes.json").read_text()
    )
    clean = graph.LabelledGraph(
        adjacency[retained][:, retained],
        None if features is None else features[retained],
        labels[retained],
        *(np.array(split[f"idx_{part}"]) for part in ("train", "val", "test")),
    )
    return Benchmark(
        clean,
        np.array(targets_attacked["attacked_test_nodes"]),
        {s: read("nettack", f"nettack_adj_{s}.0") for s in strengths},
        {5 * s: read("metattack", f"meta_adj_{s / 20}") for s in strengths},
    )


def load_structure(name: str, directory: Path | None) -> sp.csr_array:
    """A graph's edges alone. For PubMed they are those of its Metattack at 25%."""
    if name == "pubmed":
        path = _validate_directory(directory) / "metattack" / "pubmed_meta_adj_0.25.npz"
        return graph.simple_graph(sp.load_npz(path))
    return load(name, directory, strengths=()).clean.adjacency


def _validate_directory(directory: Path | None) -> Path:
    if directory is None or not (directory / "metattack").is_dir():
        raise FileNotFoundError(
            f"No graphs at {directory}: pass --data DIR, laid out as in docs/graphs.md."
        )
    return directory


def _read_csr(parts: np.lib.npyio.NpzFile, prefix: str) -> sp.csr_array:
    arrays = tuple(parts[f"{prefix}_{part}"] for part in ("data", "indices", "indptr"))
    return sp.csr_array(arrays, shape=tuple(parts[f"{prefix}_shape"]))


def _generate_benchmark(strengths: tuple[int, ...]) -> Benchmark:
    key = jax.random.key(0)
    clean = graph.planted_graph(key, num_nodes=90, num_classes=2, topical=0.6, homophily=0.9)
    targets = clean.test[:15]

    def add_attack(victims: np.ndarray, edges: int) -> sp.csr_array:
        return graph.add_wrong_edges(
            key, clean.adjacency, clean.labels, victims=victims, edges=edges
        )

    per_step = clean.adjacency.nnz / 2 / 20 / len(clean.train)
    return Benchmark(
        clean,
        targets,
        {s: add_attack(targets, s) for s in strengths},
        {5 * s: add_attack(clean.train, round(s * per_step)) for s in strengths},
    )
