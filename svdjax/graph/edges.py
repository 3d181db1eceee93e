"""The one reading of an adjacency or feature matrix that every graph function shares."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax.experimental import sparse as jsparse

Matrix = Any  # A SciPy sparse matrix, a JAX BCOO or BCSR matrix, or a dense array.
HostMatrix = Any  # A SciPy CSR array or a NumPy array.


def validate_matrix(matrix: Matrix, *, name: str) -> HostMatrix:
    """Brings a finite real matrix to the host, as a CSR array if it came in sparse."""
    if isinstance(matrix, jsparse.BCOO | jsparse.BCSR):
        entries = _to_coordinates(matrix, name=name)
        data, indices = np.asarray(entries.data), np.asarray(entries.indices)
        stored = (indices < np.array([entries.shape])).all(axis=1)  # JAX pads out of bounds.
        matrix = sp.coo_array((data[stored], tuple(indices[stored].T)), shape=entries.shape)
    elif not sp.issparse(matrix):
        matrix = np.asarray(matrix)
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"{name} must be a non-empty matrix, got shape {matrix.shape}.")
    if not np.can_cast(matrix.dtype, np.float64):
        raise ValueError(f"{name} must hold real numbers, got dtype {matrix.dtype}.")
    matrix = matrix.astype(np.float64 if matrix.dtype == np.float64 else np.float32, copy=False)
    if sp.issparse(matrix):
        matrix = sp.csr_array(matrix)
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
    if not np.isfinite(matrix.data if sp.issparse(matrix) else matrix).all():
        raise ValueError(f"{name} contains NaN or infinite values.")
    return matrix


def validate_features(
    features: Matrix, *, name: str = "features", num_nodes: int | None
) -> HostMatrix:
    """Brings X [n, d] to the host, and checks that it has a row for every node."""
    features = validate_matrix(features, name=name)
    if num_nodes not in (None, features.shape[0]):
        raise ValueError(f"{name} has {features.shape[0]} rows for {num_nodes} nodes.")
    return features


def validate_adjacency(adjacency: Matrix, num_nodes: int | None = None) -> sp.csr_array:
    """Brings a square matrix of non-negative weights to the host."""
    matrix = sp.csr_array(validate_matrix(_as_matrix(adjacency, num_nodes), name="adjacency"))
    _check_square(matrix.shape)
    if (matrix.data < 0).any():
        raise ValueError("adjacency has negative entries; signed graphs are not supported.")
    return matrix


def _as_matrix(graph: Any, num_nodes: int | None) -> Matrix:
    """A networkx graph or an `edge_index` as a matrix, and anything else as it is."""
    if hasattr(graph, "nodes") and hasattr(graph, "adj"):
        import networkx

        numbered = set(graph) == set(range(len(graph)))
        return networkx.to_scipy_sparse_array(graph, range(len(graph)) if numbered else None)
    if hasattr(graph, "is_cuda"):
        graph = graph.cpu()
    if sp.issparse(graph) or isinstance(graph, jsparse.JAXSparse):
        return graph
    ends = np.asarray(graph)
    if ends.ndim != 2 or len(ends) != 2 or ends.dtype.kind not in "iu":
        return ends
    if ends.shape[1] == 2 and num_nodes in (None, 2):
        return ends
    n = num_nodes or int(ends.max(initial=0)) + 1
    if ends.min(initial=0) < 0 or ends.max(initial=0) >= n:
        raise ValueError(f"The edge_index names nodes outside the range 0 to {n - 1}.")
    return sp.coo_array((np.ones(ends.shape[1], np.float32), tuple(ends)), shape=(n, n))


def simple_graph(adjacency: Matrix, *, num_nodes: int | None = None) -> sp.csr_array:
    """Reads a matrix as an undirected, unweighted graph without self-loops.

    Nodes i != j are joined when A[i, j] or A[j, i] is positive. Direction, weight and repetition
    are dropped, and isolated nodes stay. Every function in `svdjax.graph` reads its input so.

    Args:
        adjacency: A, shape [n, n]: SciPy sparse, JAX BCOO or BCSR, or dense. Or an `edge_index`,
            which is integers [2, edges]. Or a networkx graph, whose nodes count in their own
            order unless they are the numbers 0 to n - 1.
        num_nodes: n for an `edge_index`, if its last nodes have no edge.

    Returns:
        A symmetric float32 CSR array of zeros and ones with an empty diagonal.

    Examples:
        >>> simple_graph([[5, 2], [0, 0]]).toarray().tolist()
        [[0.0, 1.0], [1.0, 0.0]]
    """
    matrix = validate_adjacency(adjacency, num_nodes)
    joined = matrix + matrix.T
    if joined.diagonal().any():
        joined = joined - sp.diags_array(joined.diagonal())
    return (joined > 0).astype(np.float32)


def to_traced_simple_graph(adjacency: Matrix) -> jsparse.BCSR | jax.Array:
    """`simple_graph` with static shapes. An entry that it would refuse becomes NaN."""
    _check_square(adjacency.shape)
    n = adjacency.shape[0]

    def as_edges(weights: jax.Array, given: jax.Array) -> jax.Array:
        return jnp.where(jnp.all(jnp.isfinite(given) & (given >= 0)), weights > 0, jnp.nan)

    if not isinstance(adjacency, jsparse.BCOO | jsparse.BCSR):
        return as_edges((adjacency + adjacency.T) * (1 - jnp.eye(n)), adjacency)
    entries = _to_coordinates(adjacency, name="adjacency").astype(float)
    both = (entries + entries.T).sum_duplicates(nse=2 * entries.nse, remove_zeros=False)
    rows, columns = both.indices.T
    data = as_edges(both.data * (rows != columns), entries.data)
    indptr = jnp.searchsorted(rows, jnp.arange(n + 1)).astype(rows.dtype)
    return jsparse.BCSR((data, jnp.minimum(columns, n - 1), indptr), shape=(n, n))


def _to_coordinates(matrix: jsparse.BCOO | jsparse.BCSR, *, name: str) -> jsparse.BCOO:
    if matrix.ndim != 2:
        raise ValueError(f"{name} must be a matrix, got shape {matrix.shape}.")
    entries = matrix.to_bcoo() if isinstance(matrix, jsparse.BCSR) else matrix
    return entries.update_layout(n_batch=0, n_dense=0)


def _check_square(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(f"adjacency must be square, [n, n], got shape {shape}.")
