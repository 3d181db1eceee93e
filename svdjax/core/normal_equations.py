"""The least-squares problem X W ~ Y in its two compact forms, and the SVD of X from either.

Both forms keep the mean row apart from the centred rows, which is what lets float32 cope with
features far from the origin. Everything is per row: the matrix in question is X / sqrt(n).
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from svdjax.arrays import checks
from svdjax.arrays.labels import expand_labels, is_in_range
from svdjax.arrays.linalg import (
    compute_gram,
    divide,
    mask_invalid,
    matmul,
    multiply_transposed,
    round_to_power_of_two,
    svd,
)
from svdjax.arrays.rows import Block, Rows
from svdjax.arrays.types import ArrayLike
from svdjax.core.moments import Features, Moments, compute_moments


class PrimalSystem(NamedTuple):
    """The problem as moments; see `Moments` for the fields."""

    total: jax.Array
    mean: jax.Array
    label_mean: jax.Array
    cross: jax.Array
    covariance: jax.Array
    scale: jax.Array

    def get_feature_scale(self) -> jax.Array:
        """About the largest centred feature."""
        return self.scale.max()

    def compute_centred_residual(self, weights: jax.Array, unit: jax.Array) -> jax.Array:
        """Xc^T (Yc - Xc weights) / n, with the features measured in `unit`."""
        ratio = (self.scale / unit)[:, None]
        return ratio * (self.cross - matmul(self.covariance, ratio * weights))

    def root(self) -> tuple[jax.Array, jax.Array]:
        """R and T such that R^T R and R^T T are the covariance and the cross-covariance."""
        spread = jnp.sqrt(jnp.maximum(jnp.diag(self.covariance), 0))
        inverse = divide(1, spread)[:, None]
        energy, basis = jnp.linalg.eigh(jnp.nan_to_num(self.covariance * inverse * inverse.T))
        is_real = energy > 8 * jnp.finfo(energy.dtype).eps * energy[-1]
        lengths = jnp.sqrt(jnp.where(is_real, energy, 0))[:, None]
        root = lengths * basis.T * (spread * self.scale)[None, :]
        return root, divide(multiply_transposed(basis, self.cross * inverse), lengths)

    def solve(self, damping: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Ridge at penalty n damping^2 by Cholesky and Sherman-Morrison, and whether it is safe."""
        unit = jnp.maximum(self.scale, damping)[:, None]
        ratio, mean = self.scale[:, None] / unit, self.mean[:, None] / unit
        matrix = self.covariance * ratio * ratio.T + jnp.diag(jnp.square(damping / unit[:, 0]))
        solved, safe = _solve_by_cholesky(matrix, jnp.hstack([mean, self.cross * ratio]))
        coordinates = multiply_transposed(mean, solved)
        excess = (coordinates[:, 1:] - self.label_mean[None, :]) / (1 + coordinates[0, 0])
        weights = (solved[:, 1:] - solved[:, :1] * excess) / unit
        return weights, safe & jnp.isfinite(coordinates).all()


class DualSystem(NamedTuple):
    """The problem for n < d, as n - 1 combinations of the centred rows that span them all."""

    total: jax.Array
    mean: jax.Array
    label_mean: jax.Array
    cross: jax.Array  # [n - 1, c], the same combinations of the labels.
    rows: jax.Array  # [n - 1, d].

    def get_feature_scale(self) -> jax.Array:
        """About the largest centred feature."""
        return jnp.abs(self.rows).max()

    def compute_centred_residual(self, weights: jax.Array, unit: jax.Array) -> jax.Array:
        """Xc^T (Yc - Xc weights) / n, with the features measured in `unit`."""
        return multiply_transposed(self.rows / unit, self.cross - matmul(self.rows / unit, weights))

    def root(self) -> tuple[jax.Array, jax.Array]:
        """R and T such that R^T R and R^T T are the covariance and the cross-covariance."""
        return self.rows, self.cross

    def solve(self, damping: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Ridge at penalty n damping^2 through the [n, n] dual, and whether it is safe."""
        rows = jnp.vstack([self.mean, self.rows])
        unit = round_to_power_of_two(jnp.maximum(jnp.abs(rows).max(axis=1), damping))[:, None]
        targets = jnp.vstack([self.label_mean, self.cross]) / unit
        matrix = compute_gram((rows / unit).T) + jnp.diag(jnp.square(damping / unit[:, 0]))
        solved, safe = _solve_by_cholesky(matrix, targets)
        return multiply_transposed(rows / unit, solved), safe


System = PrimalSystem | DualSystem


def _solve_by_cholesky(matrix: jax.Array, right: jax.Array) -> tuple[jax.Array, jax.Array]:
    factor = jax.lax.linalg.cholesky(matrix, symmetrize_input=False)
    # A pivot far below its diagonal entry means a column that the others almost reproduce.
    safe = jnp.square(jnp.diag(factor)) > 2e3 * jnp.finfo(matrix.dtype).eps * jnp.diag(matrix)
    return jax.scipy.linalg.cho_solve((factor, True), right), safe.all()


def as_system(
    features: Features,
    labels: ArrayLike | None,
    num_classes: int | None,
    sample_weights: ArrayLike | None = None,
) -> System:
    """The smaller form of the problem for arrays, `Batches` or `Moments`."""
    if isinstance(features, Moments):
        if labels is not None or num_classes not in (None, features.cross.shape[1]):
            raise ValueError("Moments include the labels; leave labels and num_classes out.")
        if sample_weights is not None:
            raise ValueError("Moments include the weights; pass sample_weights to moments instead.")
        m = features
    else:
        rows = Rows(features, labels, num_classes=num_classes, sample_weights=sample_weights)
        count = len(rows.arrays[0]) if rows.arrays else 0
        is_traced = checks.is_traced(sample_weights)
        if sample_weights is not None and not is_traced and not np.any(sample_weights):
            raise ValueError("sample_weights must not all be 0.")
        # The dual form takes the weights' square roots, which have no derivative at 0.
        if rows.in_memory and not is_traced and 1 < count < min(rows.width, checks.MAX_FEATURES):
            dual = _build_dual_system(
                rows.as_single_block(), rows.origin.astype(rows.dtype), rows.num_classes
            )
            rows.check_result(dual.mean)
            return dual
        m = compute_moments(rows)
    return PrimalSystem(m.count, m.mean, m.label_mean, m.cross, m.covariance, m.scale)


@functools.partial(jax.jit, static_argnums=2)
def _build_dual_system(block: Block, origin: jax.Array, num_classes: int) -> DualSystem:
    x = block.features.astype(origin.dtype)
    y = expand_labels(block.labels.T, num_classes, bool).T.astype(x.dtype)
    weights = block.weights.astype(x.dtype)[:, None]
    fractions = weights / weights.sum()
    roots = jnp.sqrt(fractions)

    def compute_mean(rows: jax.Array) -> jax.Array:
        reference = rows[weights.argmax()]  # A constant column's mean is then exact.
        return reference + (fractions * (rows - reference[None, :])).sum(axis=0)

    def combine_rows(rows: jax.Array) -> jax.Array:
        centred = roots * (rows - compute_mean(rows)[None, :])
        return centred[1:] - roots[1:] * centred[:1] / (1 + roots[:1])  # A Householder reflection.

    mean = mask_invalid(origin + compute_mean(x), is_in_range(block.labels, num_classes))
    return DualSystem(weights.sum(), mean, compute_mean(y), combine_rows(y), combine_rows(x))


def compute_residual(system: System, weights: jax.Array, unit: jax.Array) -> jax.Array:
    """X^T (Y - X weights) / n, with the features measured in `unit`."""
    mean = system.mean[:, None] / unit
    offset = system.label_mean[None, :] - multiply_transposed(mean, weights)
    return system.compute_centred_residual(weights, unit) + mean * offset


class Spectrum(NamedTuple):
    """The SVD of X / sqrt(n) = U diag(values) basis^T, with U^T Y / sqrt(n) in place of U."""

    values: jax.Array  # [r], descending; exactly 0 beyond the numerical rank.
    basis: jax.Array  # [d, r].
    targets: jax.Array  # [r, c].
    ones: jax.Array  # [r, 1], the `targets` of a label that every row has.


def compute_spectrum(system: System) -> Spectrum:
    """Decomposes X. No gradient flows through the result."""
    system = jax.lax.stop_gradient(system)
    root, targets = system.root()
    eps = jnp.finfo(root.dtype).eps
    # A huge mean row would drown the others in rounding. Past this length it only pins the first
    # singular vector, so it is shortened for the SVD and the first value is stretched back.
    max_length, length = eps**-0.3 * jnp.abs(root).max(), jnp.abs(system.mean).max()
    shrink = jnp.where((length > max_length) & (max_length > 0), max_length / length, 1)
    left, values, basis = svd(jnp.vstack([shrink * system.mean, root]))
    first = (jnp.arange(len(values)) == 0)[:, None]
    ones = left[:1].T * jnp.where(first, 1, shrink)
    centred = multiply_transposed(left[1:], targets) * jnp.where(first, shrink, 1)
    values = jnp.where(values > 16 * eps * values[0], values, 0 * values)
    projected = ones * system.label_mean[None, :] + centred
    return Spectrum(values.at[0].divide(shrink), basis, projected, ones)
