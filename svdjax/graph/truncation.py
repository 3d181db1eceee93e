"""Rank-r truncations of a graph and of its features, kept in factors."""

import numbers
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse as sp
from jax.experimental.sparse import BCSR
from scipy.sparse.linalg import svds

from svdjax.arrays import threads
from svdjax.arrays.checks import is_traced, validate_integer
from svdjax.graph import lanczos
from svdjax.graph.edges import Matrix, simple_graph, to_traced_simple_graph, validate_matrix
from svdjax.graph.eigensolver import LowRank, compute_top_eigenpairs
from svdjax.graph.operators import MAX_SUM, split_rows, to_device

MAX_PRODUCTS = 10_000


def low_rank(
    adjacency: Matrix,
    *,
    rank: int,
    tolerance: float | None = None,
    max_products: int = MAX_PRODUCTS,
) -> LowRank:
    """The best rank-r approximation of a graph, A_r = V diag(values) V^T.

    A is symmetric, so its singular values are the magnitudes of its eigenvalues; `values` keeps the
    signs. Memory is O(n r + edges). Where a tie straddles the cut, every choice of tied vectors
    is a best approximation, and one is returned. It can be traced, but not differentiated.

    Args:
        adjacency: A, shape [n, n], read as by `simple_graph`.
        rank: r, from 1 to n - 1. Static under `jax.jit`.
        tolerance: Stop when each ||A v - value v|| <= tolerance * max(|value|, |values[0]| / 5).
            The default is 1e-5, or 1e-10 with `jax_enable_x64`.
        max_products: Give up after this many products with A. `converged` is then False, and a
            call outside `jax.jit` warns.

    Returns:
        `values` [r], `vectors` [n, r], `residuals` [r] and `converged`. Under a trace, NaN or
        negative entries give NaN.

    Examples:
        >>> triangle = np.ones((3, 3))
        >>> [round(float(value), 3) for value in low_rank(triangle, rank=2).values]
        [2.0, -1.0]
    """
    if tolerance is None:
        tolerance = 1e-10 if jnp.result_type(float) == jnp.float64 else 1e-5
    if isinstance(tolerance, numbers.Real) and not tolerance > 0:
        raise ValueError(f"tolerance must be positive, got {tolerance}.")
    if is_traced(adjacency):
        graph = to_traced_simple_graph(adjacency)
        validate_integer(rank, "rank", 1, graph.shape[0] - 1)
        matrix = split_rows(graph, graph.shape[0]) if isinstance(graph, BCSR) else graph
        return compute_top_eigenpairs(matrix, rank, tolerance, max_products)
    return compute_sparse_eigenpairs(simple_graph(adjacency), rank, tolerance, max_products)


def compute_sparse_eigenpairs(
    symmetric: sp.csr_array, rank: int, tolerance: float, max_products: int = MAX_PRODUCTS
) -> LowRank:
    """`low_rank` for a symmetric matrix on the host, taken as it is."""
    validate_integer(rank, "rank", 1, symmetric.shape[0] - 1)
    if jax.default_backend() == "cpu" and not is_traced(tolerance, max_products):
        typed = symmetric.astype(jnp.result_type(float))
        with threads.limit_blas_to_one_thread():
            if outputs := lanczos.compute_verified_eigenpairs(typed, rank, tolerance, max_products):
                return jax.device_put(outputs)
    matrix: Any = to_device(symmetric)
    if (longest := int(np.diff(symmetric.indptr).max())) > MAX_SUM:
        matrix = split_rows(matrix, 1 << longest.bit_length())
    # After each small factorisation, idle BLAS threads spin on the cores that XLA needs next.
    with threads.limit_blas_to_one_thread():
        result = jax.block_until_ready(
            compute_top_eigenpairs(matrix, rank, tolerance, max_products)
        )
    if not is_traced(result.converged) and not result.converged:
        warnings.warn(
            f"The eigensolver stopped with a residual of {result.residuals.max():.1e}, at the "
            f"limit of rounding or at max_products={max_products}. Raise that or the tolerance.",
            RuntimeWarning,
            stacklevel=3,
        )
    return result


def low_rank_features(features: Matrix, *, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """The best rank-r approximation of the features, X_r = scores @ components.

    Args:
        features: X = U S V^T, shape [n, d], sparse or dense. It is factored on the host.
        rank: r, from 1 to min(n, d) - 1.

    Returns:
        scores = U_r S_r, shape [n, r], and components = V_r^T, shape [r, d], largest first.

    Examples:
        >>> scores, components = low_rank_features(np.diag([1.0, 3.0, 2.0]), rank=2)
        >>> np.abs(scores @ components).diagonal().round(3).tolist()
        [0.0, 3.0, 2.0]
    """
    matrix = validate_matrix(features, name="features")
    validate_integer(rank, "rank", 1, min(matrix.shape) - 1)
    if not abs(matrix).max():
        return np.zeros((matrix.shape[0], rank)), np.eye(rank, matrix.shape[1])
    start = np.random.default_rng(0).normal(size=min(matrix.shape))
    left, values, right = svds(matrix.astype(np.float64), rank, tol=1e-5, v0=start)
    order = np.argsort(-values)
    return (left * values)[:, order], right[order]
