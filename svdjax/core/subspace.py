"""Grassmann similarity and principal angles: how far two singular subspaces agree."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from svdjax.arrays import checks
from svdjax.arrays.linalg import mask_invalid, matmul, multiply_transposed, svd
from svdjax.arrays.types import ArrayLike

MAX_NONORTHOGONALITY = 0.02
"""Orthonormal columns that were stored in bfloat16 stay within this of the identity."""


def similarity_grid(v: ArrayLike, v_other: ArrayLike) -> jax.Array:
    """phi(i, j) = ||V[:, :i]^T V'[:, :j]||_F^2 / min(i, j) for all i and j, from one product.

    phi is the Grassmann similarity of the LIP paper, after Hamm and Lee (2008): the mean squared
    cosine of the principal angles.

    Args:
        v: Orthonormal columns [c, r]. `numpy.linalg.svd` returns right vectors as rows, so
            transpose those, or use `compare_weights`.
        v_other: Orthonormal columns [c, r'].

    Returns:
        [r, r'] in [0, 1], with phi(i, j) at [i - 1, j - 1]. Read it against `chance_similarity`.

    Examples:
        >>> similarity_grid(jnp.eye(2), jnp.eye(2)[:, ::-1]).tolist()
        [[0.0, 1.0], [1.0, 1.0]]
    """
    return _compute_grid(*_validate_bases(v, v_other))


def subspace_similarity(v: ArrayLike, v_other: ArrayLike, i: ArrayLike, j: ArrayLike) -> jax.Array:
    """One entry of `similarity_grid`: phi for the first i columns of `v` and j of `v_other`.

    `i` and `j` count from 1 and may be traced. A `vmap` over them shares one product.

    Examples:
        >>> float(subspace_similarity(jnp.eye(3), jnp.eye(3)[:, ::-1], 2, 2))
        0.5
    """
    a, b = _validate_bases(v, v_other)
    for name, size, basis in (("i", i, a), ("j", j, b)):
        if not jnp.issubdtype(
            checks.validate_range(size, name, 1, basis.shape[1]).dtype, np.integer
        ):
            raise ValueError(f"{name} must be an integer, but is {size}.")
    return _get_grid_entry(a, b, i, j)


def chance_similarity(i: ArrayLike, j: ArrayLike, *, dimension: int) -> jax.Array:
    """The mean of phi(i, j) for unrelated subspaces of R^dimension: max(i, j) / dimension.

    `i` and `j` broadcast against each other.

    Examples:
        >>> float(chance_similarity(1, 2, dimension=4))
        0.5
    """
    sizes = [checks.validate_range(s, "i and j", 1, dimension, ndim=np.ndim(s)) for s in (i, j)]
    a, b = jnp.broadcast_arrays(*sizes)
    larger = jnp.maximum(a, b)
    return mask_invalid(larger / dimension, (jnp.minimum(a, b) >= 1) & (larger <= dimension))


def principal_angles(v: ArrayLike, v_other: ArrayLike) -> jax.Array:
    """The angles between the spans of two sets of orthonormal columns, [c, k] and [c, k'].

    Returns:
        min(k, k') angles in radians, largest first. Small ones keep their accuracy.

    Examples:
        >>> round(float(principal_angles(jnp.eye(2)[:, :1], jnp.eye(2)[:, 1:])[0]), 4)
        1.5708
    """
    return _compute_angles(*sorted(_validate_bases(v, v_other), key=lambda basis: -basis.shape[1]))


class Comparison(NamedTuple):
    """Two matrices' singular values, and the similarity of their right singular subspaces."""

    spectrum: jax.Array  # [r], descending.
    other_spectrum: jax.Array  # [r'].
    grid: jax.Array  # [r, r'], phi(i, j) at [i - 1, j - 1].
    chance: jax.Array  # [r, r'], the mean of `grid` for unrelated matrices.


def compare_weights(weights: ArrayLike, other: ArrayLike) -> Comparison:
    """Compares two heads [d, c] and [d', c] in class space, where any two heads are comparable.

    To compare left vectors, which makes sense only for heads on one backbone, pass transposes.

    Examples:
        >>> w = jnp.diag(jnp.array([3.0, 1.0]))
        >>> compare_weights(w, 2 * w).grid.tolist()
        [[1.0, 1.0], [1.0, 1.0]]
    """
    a, b = checks.validate_matrix(weights, "weights"), checks.validate_matrix(other, "other")
    if a.shape[1] != b.shape[1]:
        raise ValueError(
            f"weights {a.shape} and other {b.shape} must have the same number of columns; is one "
            "of them transposed?"
        )
    return _compare(a, b)


@jax.jit
def compute_singular_values(matrix: jax.Array) -> jax.Array:
    """The spectrum alone, or NaNs for a matrix that is not finite."""
    is_valid = jnp.isfinite(matrix).all()
    return mask_invalid(jnp.linalg.svdvals(jnp.where(is_valid, matrix, 0)), is_valid)


def _validate_bases(v: ArrayLike, v_other: ArrayLike) -> tuple[jax.Array, jax.Array]:
    a, b = (checks.validate_matrix(*item, "[c, r]") for item in ((v, "v"), (v_other, "v_other")))
    if len(a) != len(b) or max(a.shape[1], b.shape[1]) > len(a):
        raise ValueError(
            f"v {a.shape} and v_other {b.shape} must hold orthonormal vectors of one length as "
            "columns; is one of them transposed?"
        )
    return _check_orthonormal(a, "v"), _check_orthonormal(b, "v_other")


def _check_orthonormal(basis: jax.Array, name: str) -> jax.Array:
    """Returns the basis. One that is not orthonormal raises, or becomes NaN under a trace."""
    deviation = _measure_nonorthogonality(jax.lax.stop_gradient(basis))
    if checks.is_traced(deviation):
        return mask_invalid(basis, deviation <= MAX_NONORTHOGONALITY)
    if deviation > MAX_NONORTHOGONALITY:
        raise ValueError(
            f"The columns of {name} must be orthonormal, but their products are off by up to "
            f"{float(deviation):.2g}. Pass singular vectors, or give the matrices to "
            "compare_weights."
        )
    return basis


@jax.jit
def _measure_nonorthogonality(basis: jax.Array) -> jax.Array:
    return abs(multiply_transposed(basis, basis) - jnp.eye(basis.shape[1], dtype=basis.dtype)).max()


@jax.jit
def _compute_grid(v: jax.Array, v_other: jax.Array) -> jax.Array:
    overlap = jnp.square(multiply_transposed(v, v_other))
    i, j = jnp.indices(overlap.shape, sparse=True)
    grid = overlap.cumsum(axis=0).cumsum(axis=1) / (1 + jnp.minimum(i, j)).astype(overlap.dtype)
    return mask_invalid(grid, jnp.isfinite(overlap).all())


@jax.jit
def _get_grid_entry(v: jax.Array, v_other: jax.Array, i: jax.Array, j: jax.Array) -> jax.Array:
    grid = _compute_grid(v, v_other)
    return mask_invalid(
        grid[i - 1, j - 1], (i >= 1) & (j >= 1) & (i <= len(grid)) & (j <= grid.shape[1])
    )


@jax.jit
def _compute_angles(larger: jax.Array, smaller: jax.Array) -> jax.Array:
    overlap = multiply_transposed(larger, smaller)
    sines = compute_singular_values(smaller - matmul(larger, overlap))
    return jnp.arctan2(sines, compute_singular_values(overlap)[::-1])


@jax.jit
def _compare(weights: jax.Array, other: jax.Array) -> Comparison:
    a, b = svd(weights), svd(other)
    grid = _compute_grid(a.right, b.right)
    i, j = jnp.indices(grid.shape, sparse=True)
    chance = chance_similarity(i + 1, j + 1, dimension=weights.shape[1])
    return Comparison(a.values, b.values, grid, chance.astype(grid.dtype))
