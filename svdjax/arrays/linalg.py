"""Linear algebra that gives the same answers on every device and at every scale."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

matmul = functools.partial(jnp.matmul, precision="highest")


def multiply_transposed(a: jax.Array, b: jax.Array) -> jax.Array:
    """a^T b for [n, i] and [n, j]. XLA transposes the left operand, so the narrow one goes left."""
    return matmul(a.T, b) if a.shape[1] <= b.shape[1] else matmul(b.T, a).T


def compute_gram(x: jax.Array) -> jax.Array:
    """x^T x, computing each off-diagonal panel once."""
    if x.shape[1] < 512:
        return multiply_transposed(x, x)
    panels = jnp.array_split(x, 4 if x.shape[1] >= 1024 else 2, axis=1)
    order = range(len(panels))
    upper = {
        (i, j): multiply_transposed(panels[i], panels[j]) for i in order for j in order if i <= j
    }
    return jnp.block([[upper[i, j] if i <= j else upper[j, i].T for j in order] for i in order])


def divide(a: ArrayLike, b: jax.Array, where: jax.Array | None = None) -> jax.Array:
    """a / b where b is not 0 (or `where` holds), else 0, with finite gradients."""
    where = b != 0 if where is None else where
    return jnp.where(where, a / jnp.where(where, b, 1), 0)


def mask_invalid(result: jax.Array, is_finite: ArrayLike) -> jax.Array:
    """`result`, or NaN everywhere (gradients too) unless `is_finite`."""
    # The product alone is not enough: XLA rewrites it as a selection if `result` is a 0/1 mask.
    return jnp.where(is_finite, result, jnp.nan) * jnp.where(is_finite, 1, jnp.nan).astype(
        result.dtype
    )


def round_to_power_of_two(size: jax.Array) -> jax.Array:
    """A power of two near `size`, so that dividing by it is exact and squares stay in range."""
    limits = jnp.finfo(size.dtype)
    size = jnp.clip(jax.lax.stop_gradient(size), 4 * limits.tiny, limits.max / 8)
    integer = jnp.dtype(f"int{limits.bits}")
    exponent = jax.lax.bitcast_convert_type(size, integer) >> limits.nmant << limits.nmant
    return jax.lax.bitcast_convert_type(exponent, size.dtype)


def norm(x: jax.Array) -> jax.Array:
    """The Frobenius norm, free of overflow, with gradient 0 at 0."""
    unit = round_to_power_of_two(jnp.abs(x).max(initial=0))
    square = jnp.square(x / unit).sum()
    return unit * jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def add_with_error(total: jax.Array, term: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The rounded sum and its rounding error (Knuth's two-sum)."""
    result = total + term
    rounded_term = jax.lax.optimization_barrier(result - total)
    return result, (total - (result - rounded_term)) + (term - rounded_term)


class SVD(NamedTuple):
    """A thin SVD, left @ diag(values) @ right.T. Singular vectors are columns on both sides."""

    left: jax.Array
    values: jax.Array
    right: jax.Array


def svd(matrix: jax.Array, *, subspace: int = 0) -> SVD:
    """The thin SVD, or NaNs for a matrix that is not finite (LAPACK can hang on inf).

    Gradients stay finite at tied values, by leaving out the rotation between tied vectors. They
    also leave out rotations among the first `subspace` vectors, so a function of only the span of
    those has an exact gradient whatever ties lie inside it.
    """
    is_finite = jnp.isfinite(matrix).all()
    matrix = jnp.where(is_finite, matrix, 0)
    unit = round_to_power_of_two(jnp.abs(matrix).max())
    left, values, right = _compute_svd(matrix / unit, subspace)
    return SVD(
        mask_invalid(left, is_finite),
        mask_invalid(values * unit, is_finite),
        mask_invalid(right, is_finite),
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _compute_svd(matrix: jax.Array, subspace: int) -> SVD:
    if matrix.shape[0] < matrix.shape[1]:  # LAPACK is faster on tall matrices.
        right, values, left = jnp.linalg.svd(matrix.T, full_matrices=False)
        return SVD(left.T, values, right)
    left, values, right = jnp.linalg.svd(matrix, full_matrices=False)
    return SVD(left, values, right.T)


@_compute_svd.defjvp
def _compute_svd_jvp(
    subspace: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[SVD, SVD]:
    u, s, v = result = _compute_svd(primals[0], subspace)
    left_tangent, right_tangent = matmul(tangents[0], v), multiply_transposed(tangents[0], u)
    p = multiply_transposed(u, left_tangent)
    floor = 8 * jnp.finfo(s.dtype).eps * s[0]
    is_leading = jnp.arange(len(s)) < subspace
    differences, sums = s[None, :] - s[:, None], s[None, :] + s[:, None]
    is_distinct = (jnp.abs(differences) > floor) & ~(is_leading[:, None] & is_leading[None, :])
    symmetric = divide((p + p.T) / 2, differences, is_distinct)
    antisymmetric = divide((p - p.T) / 2, sums, sums > floor)
    inverse = divide(1, s, s > floor)[None, :]
    du = matmul(u, symmetric + antisymmetric) + (left_tangent - matmul(u, p)) * inverse
    dv = matmul(v, symmetric - antisymmetric) + (right_tangent - matmul(v, p.T)) * inverse
    return result, SVD(du, jnp.diag(p), dv)
