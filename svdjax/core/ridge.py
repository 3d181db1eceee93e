"""Ridge regression, at one penalty or along a path of them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from svdjax.arrays import checks, threads
from svdjax.arrays.linalg import (
    divide,
    mask_invalid,
    matmul,
    multiply_transposed,
    round_to_power_of_two,
)
from svdjax.arrays.types import Array, ArrayLike
from svdjax.core import normal_equations
from svdjax.core.moments import Features
from svdjax.core.normal_equations import Spectrum, System


def ridge(
    features: Features,
    labels: ArrayLike | None = None,
    *,
    penalty: ArrayLike,
    num_classes: int | None = None,
    sample_weights: ArrayLike | None = None,
) -> jax.Array:
    """Solves min ||X W - Y||^2 + penalty ||W||^2, so W = (X^T X + penalty I)^-1 X^T Y.

    There is no bias term, and the squared error is a sum over rows, not a mean. At penalty 0 the
    result is the least-squares solution of smallest norm.

    Args:
        features: X [n, d], in memory, memory-mapped or row-sharded; or `Batches` or `Moments`.
        labels: Class indices [n], or any real matrix Y [n, c].
        penalty: lambda >= 0. It is traced, so a new value does not recompile.
        num_classes: c, if it is not the largest index plus one. Traced indices need it.
        sample_weights: [n], at least 0, multiplying each row's squared error. A row of weight k
            counts as k copies. They may be traced, and differentiated even at 0.

    Returns:
        W [d, c].

    Examples:
        >>> round(float(ridge(jnp.eye(2), jnp.array([1, 0]), penalty=1.0)[0, 1]), 3)
        0.5
    """
    checked = validate_penalty(penalty, "penalty")
    system = normal_equations.as_system(features, labels, num_classes, sample_weights)
    work = len(system.cross) ** 3
    if not checks.is_traced(system, checked):
        # The SVD is seldom needed, and can take minutes to compile on an accelerator.
        weights, safe = threads.run_with_blas_limit(work, _solve_by_cholesky, system, checked)
        if safe:
            return weights
    return threads.run_with_blas_limit(work, _solve_ridge, system, checked)


def ridge_path(
    features: Features,
    labels: ArrayLike | None = None,
    *,
    penalties: ArrayLike | Sequence[float],
    num_classes: int | None = None,
    sample_weights: ArrayLike | None = None,
) -> jax.Array:
    """`ridge` at each of `penalties` [p] from one factorisation. Returns [p, d, c].

    Examples:
        >>> ridge_path(jnp.eye(3), jnp.array([0, 1, 1]), penalties=[0.1, 1.0, 10.0]).shape
        (3, 3, 2)
    """
    checked = validate_penalty(penalties, "penalties", ndim=1)
    return _solve_ridge_path(
        normal_equations.as_system(features, labels, num_classes, sample_weights), checked
    )


class Penalty(NamedTuple):
    """A penalty as its root, which float32 holds even for 1e40, and a zero with its gradient."""

    root: Array
    tangent: Array

    def damping(self, system: System) -> jax.Array:
        """sqrt(penalty / n), which is on the scale of the features."""
        root = jnp.asarray(self.root, system.mean.dtype)
        return jax.lax.stop_gradient(root / jnp.sqrt(system.total))

    def compute_scaled_value(self, system: System, unit: jax.Array) -> jax.Array:
        """penalty / (n unit^2), with its gradient."""
        extra = jax.lax.optimization_barrier(self.tangent.astype(unit.dtype) / unit) / unit
        unity = jax.lax.stop_gradient(system.total) / system.total  # Traced weights move n.
        return unity * jnp.square(self.damping(system) / unit) + extra / system.total


def validate_penalty(penalty: ArrayLike, name: str, ndim: int = 0) -> Penalty:
    """Checks that penalties are finite and not negative."""
    if checks.is_traced(penalty):
        traced = jnp.asarray(checks.validate_range(jnp.asarray(penalty), name, 0, ndim=ndim), float)
        fixed = jax.lax.stop_gradient(traced)
        return Penalty(jnp.sqrt(fixed), traced - fixed)
    root = np.sqrt(np.asarray(checks.validate_range(penalty, name, 0, ndim=ndim), np.float64))
    return Penalty(root, np.zeros_like(root))


@jax.jit
def _solve_by_cholesky(system: System, penalty: Penalty) -> tuple[jax.Array, jax.Array]:
    weights, safe = system.solve(damping := penalty.damping(system))
    return weights, safe & jnp.isfinite(system.mean).all() & jnp.isfinite(damping)


@jax.jit
def _solve_ridge(system: System, penalty: Penalty) -> jax.Array:
    damping = penalty.damping(system)
    fixed = jax.lax.stop_gradient(system)
    weights, safe = fixed.solve(damping)
    weights = jax.lax.cond(
        safe, lambda: weights, lambda: _shrink(normal_equations.compute_spectrum(fixed), damping)
    )
    return _with_gradient(
        weights, system, penalty, lambda: normal_equations.compute_spectrum(system)
    )


@jax.jit
def _solve_ridge_path(system: System, penalties: Penalty) -> jax.Array:
    spectrum = normal_equations.compute_spectrum(system)
    return jax.vmap(lambda penalty: solve_from_spectrum(spectrum, system, penalty))(penalties)


def solve_from_spectrum(spectrum: Spectrum, system: System, penalty: Penalty) -> jax.Array:
    """Ridge from a decomposition of `system` that is already at hand."""
    weights = _shrink(spectrum, penalty.damping(system))
    return _with_gradient(weights, system, penalty, lambda: spectrum)


def _shrink(spectrum: Spectrum, damping: jax.Array) -> jax.Array:
    length = jnp.hypot(spectrum.values, damping)
    gain = divide(jax.lax.optimization_barrier(divide(spectrum.values, length)), length)
    return matmul(spectrum.basis, gain[:, None] * spectrum.targets)


def _with_gradient(
    weights: jax.Array, system: System, penalty: Penalty, decompose: Callable[[], Spectrum]
) -> jax.Array:
    """Gives a solution the derivatives that the normal equations imply, which ties do not upset."""
    damping = penalty.damping(system)
    unit = round_to_power_of_two(jnp.maximum(system.get_feature_scale(), damping))
    scaled = penalty.compute_scaled_value(system, unit)

    def compute_residual(w: jax.Array) -> jax.Array:
        return scaled * w - normal_equations.compute_residual(system, w, unit)

    def apply_inverse(_: object, right: jax.Array) -> jax.Array:
        values, basis, *_ = decompose()
        coordinates = multiply_transposed(basis, right)
        result = matmul(basis, divide(coordinates, jnp.square(values / unit)[:, None] + scaled))
        if basis.shape[1] < basis.shape[0]:
            result += divide(right - matmul(basis, coordinates), scaled)
        return result

    solution = jax.lax.custom_root(
        compute_residual,
        weights * unit,
        lambda _, solved: solved,
        lambda apply, right: jax.lax.custom_linear_solve(
            apply, right, apply_inverse, symmetric=True
        ),
    )
    return mask_invalid(solution / unit, jnp.isfinite(system.mean).all() & jnp.isfinite(damping))
