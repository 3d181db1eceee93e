"""Defences that weigh each edge by how alike its two ends are."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
from sklearn.neighbors import kneighbors_graph
from sklearn.preprocessing import normalize

from svdjax.arrays.checks import validate_integer
from svdjax.graph.edges import Matrix, simple_graph, validate_features, validate_matrix

EDGE_BLOCK = 1 << 14
SEARCH_GROUP = 1 << 14


def jaccard_prune(adjacency: Matrix, features: Matrix, *, threshold: float = 0.01) -> sp.csr_array:
    """Drops the edges whose ends share too few features (Wu et al., IJCAI 2019).

    Args:
        adjacency: A, shape [n, n], read as by `simple_graph`.
        features: X, shape [n, d]. Only the set F_i of each row's non-zero columns matters.
        threshold: An edge stays if |F_i and F_j| / |F_i or F_j| is at least this.

    Returns:
        The pruned graph, shape [n, n].

    Examples:
        >>> jaccard_prune(np.ones((3, 3)), [[1, 0], [1, 0], [0, 1]]).sum(axis=1).tolist()
        [1.0, 1.0, 0.0]
    """
    graph, features = _with_features(adjacency, features, "features")
    sets = sp.csr_array(features != 0)
    sizes = sets.sum(axis=1)

    def compute_jaccard(i: np.ndarray, j: np.ndarray, _: slice) -> np.ndarray:
        shared = (sets[i] * sets[j]).sum(axis=1)
        return shared / np.maximum(sizes[i] + sizes[j] - shared, 1)

    return _with_weights(graph, _map_edges(graph, compute_jaccard) >= threshold)


def edge_trust(adjacency: Matrix, embedding: Matrix) -> sp.csr_array:
    """Weighs each edge from 0, for ends with nothing in common, to 1, for a typical edge.

    A first weight w_ij comes from the cosine of E_i and E_j. One node's embedding is noisy, so the
    result comes from the cosine of z_i - w_ij E_j and z_j - w_ij E_i, with z = E + w E: each end
    pooled with its other neighbours, so that an edge is no evidence for itself. Both times the
    weight rises linearly from 0 at a quarter of the median edge's cosine to 1 at the median. An
    edge at a node with a zero embedding cannot be scored, and keeps weight 1.

    Args:
        adjacency: A, shape [n, n], read as by `simple_graph`.
        embedding: E, shape [n, k], from `feature_embedding` or `spectral_embedding`.

    Returns:
        Symmetric weights on the edges of A, shape [n, n].

    Examples:
        >>> trust = edge_trust(np.ones((3, 3)), [[1, 0], [1, 0], [-1, 0]])
        >>> trust.toarray()[0].tolist()
        [0.0, 1.0, 0.0]
    """
    graph, embedding = _with_features(adjacency, embedding, "embedding")
    points = _normalize_rows(embedding)
    has_embedding = np.vecdot(points, points) > 0
    is_scored = _map_edges(graph, lambda i, j, _: has_embedding[i] & has_embedding[j]) > 0
    if not is_scored.any():
        return graph

    def compute_weights(cosines: np.ndarray) -> np.ndarray:
        return np.where(
            is_scored, compute_edge_weight(cosines, typical=np.median(cosines[is_scored])), 1
        )

    first = compute_weights(_map_edges(graph, lambda i, j, _: np.vecdot(points[i], points[j])))
    pooled = points + _with_weights(graph, first) @ points

    def compute_pooled_cosine(i: np.ndarray, j: np.ndarray, edges: slice) -> np.ndarray:
        weight = first[edges, None]
        one, other = pooled[i] - weight * points[j], pooled[j] - weight * points[i]
        lengths = np.sqrt(np.vecdot(one, one) * np.vecdot(other, other))
        return np.vecdot(one, other) / np.maximum(lengths, 1e-12)

    return _with_weights(graph, compute_weights(_map_edges(graph, compute_pooled_cosine)))


def compute_edge_weight(cosines: np.ndarray, *, typical: float) -> np.ndarray:
    """Rises linearly from 0 at a quarter of the typical cosine to 1 at the typical one."""
    return np.clip((4 * cosines / max(float(typical), 0.05) - 1) / 3, 0, 1)


def neighbor_graph(embedding: Matrix, *, neighbors: int = 10) -> sp.csr_array:
    """Joins each node to those with the most similar embeddings, weighted by the cosine.

    The search runs in blocks and is exact up to 16,384 nodes. A larger graph is split at random
    into groups of at most that size and searched within them, so time stays linear in n.

    Args:
        embedding: E, shape [n, k]. Rows of zeros get no neighbours.
        neighbors: How many each node picks. An edge exists if either end picked it.

    Returns:
        Symmetric weights between 0 and 1, shape [n, n].

    Examples:
        >>> neighbor_graph([[1, 0], [0, 1], [2, 0], [0, 3]], neighbors=1).indices.tolist()
        [2, 3, 0, 1]
    """
    validate_integer(neighbors, "neighbors", 1)
    points = _normalize_rows(validate_matrix(embedding, name="embedding"))
    graph = sp.csr_array((len(points), len(points)), dtype=np.float32)
    nodes = np.random.default_rng(0).permutation(np.flatnonzero(points.any(axis=1)))
    if len(nodes) < 2:
        return graph
    groups = np.array_split(nodes, -(-len(nodes) // SEARCH_GROUP))
    result = [kneighbors_graph(points[group], min(neighbors, len(group) - 1)) for group in groups]
    picks = sp.block_diag(result, format="coo")
    graph = simple_graph(
        sp.coo_array((picks.data, (nodes[picks.row], nodes[picks.col])), shape=graph.shape)
    )
    cosines = _map_edges(graph, lambda i, j, _: np.vecdot(points[i], points[j]))
    return _with_weights(graph, np.clip(cosines, 0, 1))


def _with_features(adjacency: Matrix, features: Matrix, name: str) -> tuple[sp.csr_array, Matrix]:
    features = validate_matrix(features, name=name)
    graph = simple_graph(adjacency, num_nodes=features.shape[0])
    return graph, validate_features(features, name=name, num_nodes=graph.shape[0])


def _normalize_rows(embedding: Matrix) -> np.ndarray:
    dense = embedding.toarray() if sp.issparse(embedding) else embedding
    return normalize(dense).astype(np.float32)


def _map_edges(graph: sp.csr_array, score: Callable[..., np.ndarray]) -> np.ndarray:
    """`score(rows, columns, positions)` for every stored entry, a block at a time."""
    rows = graph.tocoo().row
    scores = np.zeros(graph.nnz, np.float32)
    for start in range(0, graph.nnz, EDGE_BLOCK):
        block = slice(start, start + EDGE_BLOCK)
        scores[block] = score(rows[block], graph.indices[block], block)
    return scores


def _with_weights(graph: sp.csr_array, weights: np.ndarray) -> sp.csr_array:
    weighted = graph.copy()
    weighted.data[:] = weights
    weighted.eliminate_zeros()
    return weighted
