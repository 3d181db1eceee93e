"""Low-rank descriptions of the nodes, whose cosines say which nodes look alike."""

import numpy as np
import scipy.sparse as sp
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import normalize

from svdjax.arrays.checks import validate_integer
from svdjax.graph.edges import Matrix, simple_graph, validate_features
from svdjax.graph.truncation import compute_sparse_eigenpairs


def feature_embedding(
    features: Matrix, adjacency: Matrix | None = None, *, rank: int = 50
) -> np.ndarray:
    """The leading principal components of the features, with rows of unit length.

    Features that are mostly zeros, such as word counts, get TF-IDF weights first. Columns that
    fewer than two nodes have are left out, since they liken no node to another.

    Given a graph, E becomes E |C|^1/2 with C = E^T D^-1/2 A D^-1/2 E, which stresses the directions
    in which neighbours agree. C sums over all edges, so a few false ones hardly move it.

    Args:
        features: X, shape [n, d], sparse or dense.
        adjacency: A, shape [n, n], read as by `simple_graph`, or None.
        rank: The most components to keep.

    Returns:
        E, shape [n, at most rank]. A node without features has a row of zeros.

    Examples:
        >>> embedding = feature_embedding([[1.0, 2.0], [1.1, 2.0], [5.0, 1.0]])
        >>> (embedding @ embedding[0]).round().tolist()
        [1.0, 1.0, -1.0]
    """
    validate_integer(rank, "rank", 1)
    graph = None if adjacency is None else simple_graph(adjacency)
    matrix = validate_features(features, num_nodes=None if graph is None else graph.shape[0])
    matrix = matrix[:, np.flatnonzero((matrix != 0).sum(axis=0) > 1)]
    n, d = matrix.shape
    if d == 0 or not (matrix.max(axis=0) - matrix.min(axis=0)).max():
        return np.zeros((n, 1), np.float32)
    counts = (matrix != 0).sum(axis=1)
    mostly_zeros = counts.sum() < n * d / 2
    if mostly_zeros:
        matrix = TfidfTransformer().fit_transform(sp.csr_array(matrix))
    if sp.issparse(matrix) and (min(n, d) <= rank or not mostly_zeros):
        matrix = matrix.toarray()
    if not sp.issparse(matrix):
        matrix = matrix - matrix.mean(axis=0)  # PCA may centre only after squaring.
    scores = PCA(min(rank, n, d), random_state=0).fit_transform(matrix)
    points = normalize(scores * (counts > 0)[:, None]).astype(np.float32)
    if graph is None or graph.nnz == 0:
        return points
    agreement, directions = np.linalg.eigh(points.T @ (_normalize_adjacency(graph, 0) @ points))
    return normalize(points @ (directions * np.sqrt(np.abs(agreement))))


def spectral_embedding(adjacency: Matrix, *, rank: int) -> np.ndarray:
    """The graph's leading communities, with rows of unit length, for want of useful features.

    These are the top eigenvectors of D^-1/2 A D^-1/2, each times its eigenvalue. D holds the
    degrees plus their mean, which keeps small components from having the top eigenvalues.

    Args:
        adjacency: A, shape [n, n], read as by `simple_graph`.
        rank: The number of eigenvectors, from 1 to n - 1.

    Returns:
        E, shape [n, rank]. A node that no eigenvector reaches has a row of zeros.

    Examples:
        >>> embedding = spectral_embedding(np.kron(np.eye(2), np.ones((3, 3))), rank=2)
        >>> np.abs(embedding @ embedding[0]).round().tolist()
        [1.0, 1.0, 1.0, 0.0, 0.0, 0.0]
    """
    graph = simple_graph(adjacency)
    n = graph.shape[0]
    # The shift makes every eigenvalue positive, so the largest in magnitude are the top ones.
    shifted = _normalize_adjacency(graph, graph.nnz / n) + sp.eye_array(n)
    top = compute_sparse_eigenpairs(shifted, rank, tolerance=1e-4)
    scores = np.asarray(top.vectors) * (np.asarray(top.values) - 1)
    lengths = np.linalg.norm(scores, axis=1, keepdims=True)
    return normalize(scores * (lengths > 1e-3 * lengths.mean())).astype(np.float32)


def _normalize_adjacency(graph: sp.csr_array, extra_degree: float) -> sp.csr_array:
    degrees = np.maximum(graph.sum(axis=1) + extra_degree, 1)
    scale = sp.diags_array(degrees**-0.5)
    return sp.csr_array(scale @ graph @ scale)
