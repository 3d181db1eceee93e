"""A checked node-classification task, which holds no label beyond the training and validation."""

import dataclasses

import jax
import numpy as np
import scipy.sparse as sp
from jax.typing import ArrayLike

from svdjax.graph.edges import HostMatrix, Matrix, simple_graph, validate_features


@dataclasses.dataclass(frozen=True)
class NodeProblem:
    """`train` and `validation` are [n, c], one-hot at their own nodes and zero elsewhere."""

    graph: sp.csr_array
    features: HostMatrix | None
    classes: np.ndarray
    train: np.ndarray
    validation: np.ndarray

    def is_correct(self, probabilities: ArrayLike) -> np.ndarray:
        """Whether each validation node is classified rightly."""
        nodes, classes = np.nonzero(self.validation)
        return np.asarray(probabilities)[nodes].argmax(axis=1) == classes


def validate_problem(
    adjacency: Matrix,
    features: Matrix | None,
    labels: ArrayLike,
    train: ArrayLike,
    validation: ArrayLike,
) -> NodeProblem:
    """Checks the arguments of `classify_nodes`."""
    given = np.asarray(labels)
    graph = simple_graph(adjacency, num_nodes=len(given) if given.ndim else None)
    n = graph.shape[0]
    if given.shape != (n,):
        raise ValueError(
            f"labels must hold a class for each node, shape ({n},); got {given.shape}."
        )
    splits = _validate_nodes(train, "train", n), _validate_nodes(validation, "validation", n)
    if len(shared := np.intersect1d(*splits)):
        raise ValueError(
            f"train and validation overlap in {len(shared)} nodes, such as node {shared[0]}."
        )
    has_embedding = given[np.concatenate(splits)]
    if (
        has_embedding.dtype.kind not in "biuf"
        or not (np.isfinite(has_embedding) & (has_embedding >= 0)).all()
    ):
        raise ValueError("labels must be non-negative numbers, not NaN, at train and validation.")
    if (has_embedding != has_embedding.astype(int)).any():
        raise ValueError("labels must be whole class indices at train and validation.")
    classes = np.unique(has_embedding)

    def encode_targets(nodes: np.ndarray) -> np.ndarray:
        targets = np.zeros((n, len(classes)), jax.dtypes.canonicalize_dtype(float))
        targets[nodes, np.searchsorted(classes, given[nodes])] = 1
        return targets

    matrix = None if features is None else validate_features(features, num_nodes=n)
    return NodeProblem(graph, matrix, classes.astype(int), *map(encode_targets, splits))


def _validate_nodes(nodes: ArrayLike, name: str, n: int) -> np.ndarray:
    indices = np.asarray(nodes)
    if indices.dtype == bool and indices.shape == (n,):
        indices = np.flatnonzero(indices)
    if indices.size == 0:
        raise ValueError(f"{name} holds no nodes.")
    if indices.ndim != 1 or indices.dtype.kind not in "iu":
        raise ValueError(
            f"{name} must be node indices or a boolean mask of shape ({n},); "
            f"got {indices.dtype} of shape {indices.shape}."
        )
    if indices.min() < 0 or indices.max() >= n:
        raise ValueError(f"{name} has nodes outside the range 0 to {n - 1}.")
    return indices
