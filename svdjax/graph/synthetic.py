"""Generated graphs and a simple attack, for trying the defences without a data set."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import scipy.sparse as sp
from jax.typing import ArrayLike
from sklearn.preprocessing import normalize

from svdjax.graph.edges import Matrix, simple_graph
from svdjax.graph.filters import compute_edge_weight, edge_trust


class LabelledGraph(NamedTuple):
    """A graph [n, n], its features [n, d] if any, its labels [n], and three sets of nodes."""

    adjacency: sp.csr_array
    features: sp.csr_array | None
    labels: np.ndarray
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def planted_graph(
    key: jax.Array,
    *,
    num_nodes: int = 2000,
    num_classes: int = 4,
    mean_degree: float = 6.0,
    homophily: float = 0.8,
    topical: float = 0.3,
) -> LabelledGraph:
    """Draws a block model with power-law degrees and bag-of-words features, split 10 / 10 / 80.

    Args:
        key: The source of randomness.
        num_nodes: n.
        num_classes: c. Each class owns 50 words, so the features have shape [n, 50 c].
        mean_degree: Before repeated edges are merged. The degrees' exponent is about 3.
        homophily: The probability that an edge is drawn within a class rather than among all nodes.
        topical: The probability that each of a node's 15 words is drawn from its class's own.

    Examples:
        >>> data = planted_graph(jax.random.key(0), num_nodes=100)
        >>> data.adjacency.shape, data.features.shape, len(data.train)
        ((100, 100), (100, 200), 10)
    """
    n, c = num_nodes, num_classes
    if not 2 <= c <= n / 10:
        raise ValueError(f"Need 2 or more classes and 10 nodes for each, got {c} and {n} in all.")
    rng = _create_generator(key)
    labels = np.arange(n) * c // n
    # Each node has an interval as long as its expected degree, and each class's are adjacent.
    cumulative_degrees = np.cumsum(1 + rng.pareto(2.0, n))
    borders = np.append(
        0, cumulative_degrees[np.searchsorted(labels, np.arange(c), side="right") - 1]
    )
    count = round(mean_degree * n / 2)
    rows = np.searchsorted(cumulative_degrees, rng.uniform(0, cumulative_degrees[-1], count))
    within = rng.uniform(borders[labels[rows]], borders[labels[rows] + 1])
    indices = np.where(
        rng.random(count) < homophily, within, rng.uniform(0, cumulative_degrees[-1], count)
    )
    adjacency = simple_graph(
        _build_binary_matrix(rows, np.searchsorted(cumulative_degrees, indices), (n, n))
    )

    owners = np.repeat(np.arange(n), 15)
    topics = np.where(rng.random(15 * n) < topical, labels[owners], rng.integers(c, size=15 * n))
    features = _build_binary_matrix(
        owners, 50 * topics + rng.integers(50, size=15 * n), (n, 50 * c)
    ).sign()
    splits = np.split(rng.permutation(n), [n // 10, n // 5])
    return LabelledGraph(adjacency, features, labels, *splits)


def add_wrong_edges(
    key: jax.Array,
    adjacency: Matrix,
    labels: ArrayLike,
    *,
    victims: ArrayLike,
    edges: int,
    embedding: np.ndarray | None = None,
) -> sp.csr_array:
    """Joins each target node to `edges` new neighbours from one wrong class. It reads every label.

    Args:
        key: The source of randomness.
        adjacency: A, shape [n, n], read as by `simple_graph`.
        labels: The true classes, shape [n].
        victims: Node indices.
        edges: New edges for each target node.
        embedding: E, shape [n, k]. If given, the attacker knows the filter built on it, and picks
            partners that look enough like the target to be trusted, yet are typical of their own
            class and of low degree, so that they have a large effect. Otherwise the partners are
            random.

    Returns:
        The attacked graph, shape [n, n].

    Examples:
        >>> key, empty = jax.random.key(0), np.zeros((3, 3))
        >>> add_wrong_edges(key, empty, [0, 0, 1], victims=[0], edges=1).toarray()[0].tolist()
        [0.0, 0.0, 1.0]
    """
    rng, graph, classes = _create_generator(key), simple_graph(adjacency), np.asarray(labels)
    if classes.shape != graph.shape[:1] or len(np.unique(classes)) < 2:
        raise ValueError(f"labels must have shape {graph.shape[:1]} and two or more classes.")
    classes = np.unique(classes, return_inverse=True)[1]
    members = [np.flatnonzero(classes == label) for label in range(classes.max() + 1)]
    informed = None if embedding is None else _score_informed_attack(graph, classes, embedding)
    added = sp.lil_array(graph.shape, dtype=np.float32)
    for target in np.asarray(victims):
        attack_scores = rng.random(len(classes)) if informed is None else informed(target)
        attack_scores[graph[[target]].indices] = -np.inf
        choices = [
            nodes[np.argsort(-attack_scores[nodes])[:edges]]
            for label, nodes in enumerate(members)
            if label != classes[target]
        ]
        added[target, max(choices, key=lambda nodes: attack_scores[nodes].sum())] = 1
    return simple_graph(graph + added)


def _score_informed_attack(
    graph: sp.csr_array, classes: np.ndarray, embedding: np.ndarray
) -> Callable[[int], np.ndarray]:
    """For a target node, each partner's expected edge weight times its effect on the class."""
    points = normalize(embedding)
    pooled = normalize(points + edge_trust(graph, points) @ points)
    affinity = pooled @ normalize(np.eye(classes.max() + 1)[classes].T @ pooled).T
    own = affinity[np.arange(len(classes)), classes]
    attraction = (own[:, None] - affinity) / np.sqrt(1 + graph.sum(axis=1))[:, None]
    rows, columns = graph.nonzero()
    typical = np.median(np.vecdot(points[rows], points[columns]))
    return lambda i: (
        compute_edge_weight(points @ points[i], typical=typical) * attraction[:, classes[i]]
    )


def _create_generator(key: jax.Array) -> np.random.Generator:
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def _build_binary_matrix(
    rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]
) -> sp.csr_array:
    return sp.csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape=shape)
