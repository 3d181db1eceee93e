"""SciPy's Lanczos solver, which on a CPU is done with a small graph before JAX has compiled."""

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh

from svdjax.graph.eigensolver import LowRank, compute_residual_tolerances

MAX_ENTRIES = 2**22
"""Beyond this n r, compiling is a small part of the block solver's time."""
MAX_RESTARTS = 50
"""A spectrum that needs more is flat at the cut, and is left to the block solver."""


def compute_verified_eigenpairs(
    symmetric: sp.csr_array, rank: int, tolerance: float, max_products: int
) -> LowRank | None:
    """The pairs of largest magnitude as NumPy arrays, or None if they could not be confirmed.

    One Lanczos run may miss copies of a repeated eigenvalue, so a second one, from another start,
    looks for anything larger in what the first left over.
    """
    n = symmetric.shape[0]
    if n * rank > MAX_ENTRIES or n <= 4 * rank or not symmetric.nnz:
        return None
    options = {"tol": tolerance, "maxiter": min(max_products, MAX_RESTARTS)}
    starts = np.random.default_rng(0).standard_normal((2, n), symmetric.dtype)
    try:
        values, vectors = eigsh(symmetric, rank, v0=starts[0], **options)
        top = np.argsort(-np.abs(values), kind="stable")
        values, vectors = values[top], vectors[:, top]
        remainder = LinearOperator(
            (n, n), lambda x: symmetric @ x - vectors @ (values * (x @ vectors)), dtype=values.dtype
        )
        (missed,) = eigsh(remainder, 1, v0=starts[1], return_eigenvectors=False, **options)
    except ArpackError:
        return None
    allowed = compute_residual_tolerances(values, tolerance)
    residuals = np.linalg.norm(symmetric @ vectors - vectors * values, axis=0)
    orthogonality_error = np.abs(vectors.T @ vectors - np.eye(rank)).max()
    complete = abs(missed) <= abs(values[-1]) + allowed[-1]
    if complete and orthogonality_error <= tolerance and (residuals <= allowed).all():
        return LowRank._make((values, vectors, residuals, np.True_))
    return None
