"""A learner's features in the eigenbasis of their covariance, where every penalty is diagonal."""

from typing import Any, NamedTuple

import numpy as np

from svdjax.arrays import backend
from svdjax.arrays.backend import get_namespace
from svdjax.arrays.sums import sum_gram
from svdjax.arrays.types import Array
from svdjax.estimator.operations import decompose_symmetric

MIN_VARIANCE = 8 * float(np.finfo(np.float32).eps)
"""A direction with less than this fraction of the largest variance holds only rounding error."""


class Space(NamedTuple):
    """The coordinates z = (x - mean) @ basis, which are uncorrelated.

    A head in these coordinates is [..., c, r + 1], with the bias in its last column.

    Attributes:
        mean: [d].
        basis: [d, r]; or its diagonal [d] for sparse features, whose correlations are ignored.
        variances: [r], of z. Their mean is 1, apart from null directions, whose basis vector is 0.
        count: The total sample weight.
        penalties: [k], the ridge penalties of the discriminants, on the scale of `variances`.
    """

    mean: Array
    basis: Array
    variances: Array
    count: Array
    penalties: Array

    @property
    def rank(self) -> Array:
        """The number of directions that are not null, and at least 1."""
        return get_namespace(self.variances).maximum(self.variances.sum(), 1)

    def export_head(self, head: Array) -> tuple[Array, Array]:
        """A head [..., r + 1] as a kernel [..., d] and a bias [...] on the features x."""
        weights = head[..., :-1]
        kernel = weights * self.basis[None, :] if self.basis.ndim == 1 else weights @ self.basis.T
        return kernel, head[..., -1] - kernel @ self.mean

    def project_moments(self, moments: Array) -> Array:
        """Sums of values times [x, 1], shape [c, d + 1], as sums of values times [z, 1]."""
        centered = moments[:, :-1] - moments[:, -1:] * self.mean[None, :]
        rotated = centered * self.basis[None, :] if self.basis.ndim == 1 else centered @ self.basis
        return get_namespace(moments).concatenate([rotated, moments[:, -1:]], axis=1)


def compute_logits(features: Array, kernel: Array, bias: Array) -> Array:
    """kernel [j, d] @ features.T + bias, shape [j, m], for dense or sparse features [m, d]."""
    logits = kernel @ features.T
    logits += bias[:, None]
    return logits


@backend.jit_if_jax
def fit_space(gram: tuple[Array, Array, Array], penalties: Array) -> Space:
    """The space of the rows that `sum_gram` summed.

    Each row (a, b) of `penalties` [k, 2] gives the ridge penalty a (rank / count)^b.
    """
    count, total, products = gram
    mean = total / count
    values, vectors = decompose_symmetric(products / count - mean[:, None] * mean[None, :])
    return _build_space(mean, values, vectors, count, penalties)


@backend.jit_if_jax
def fit_array_space(features: Array, weights: Array, penalties: Array) -> Space:
    """`fit_space` of one array [m, d]. With fewer rows than columns it forms no [d, d] matrix."""
    if len(features) >= features.shape[1]:
        return fit_space(sum_gram(features, weights), penalties)
    xp, count = get_namespace(features, weights), weights.sum()
    mean = weights @ features / count
    rows = (features - mean[None, :]) * xp.sqrt(weights / count)[:, None]
    values, vectors = decompose_symmetric(rows @ rows.T)
    vectors = rows.T @ (vectors / xp.sqrt(xp.maximum(values, 1e-12))[None, :])
    return _build_space(mean, values, vectors, count, penalties)


def _build_space(
    mean: Array, values: Array, vectors: Array, count: Array, penalties: Array
) -> Space:
    xp = get_namespace(values)
    is_kept = (values > MIN_VARIANCE * xp.maximum(values[0], 1e-6)).astype(values.dtype)
    rank = xp.maximum(is_kept.sum(), 1)
    scale = (values * is_kept).sum() / rank + 1e-12
    basis = vectors * (is_kept / xp.sqrt(scale))[None, :]
    return Space(
        mean,
        basis,
        values * is_kept / scale,
        count,
        penalties[:, 0] * xp.minimum(rank / count, 1) ** penalties[:, 1],
    )


def fit_sparse_space(matrix: Any, weights: np.ndarray) -> Space:
    """The space of a SciPy sparse matrix's own columns, which has no discriminant."""
    count, squares = weights.sum(), matrix.power(2)
    mean, second = weights @ matrix / count, weights @ squares / count
    # Each column is taken to occur once more, so that a rare one has a variance too.
    variances = np.maximum(second - mean**2, 1e-6 * second) + squares.data.mean() / count
    basis = np.full_like(mean, variances.mean() ** -0.5)
    return Space(mean, basis, variances / variances.mean(), count, np.zeros(0, mean.dtype))


@backend.jit_if_jax
def compute_leverages(space: Space, features: Array) -> Array:
    """The leverage of a row of weight 1 at each ridge penalty, and then its relative norm.

    The result is [k + 1, m]. The relative norm counts the strong directions, on which softmax
    regression acts, and is 1 on average.
    """
    xp, variances = get_namespace(space, features), space.variances
    inverses = 1 / (variances[None, :] + space.penalties[:, None])
    strong = 1 / (variances + 1)
    metrics = xp.concatenate([inverses / space.count, strong[None] / (strong @ variances + 1e-6)])
    if space.basis.ndim == 1:
        metrics = metrics * space.basis[None, :] ** 2
        cross = (metrics * space.mean[None, :]) @ features.T
        return metrics @ (features * features).T - 2 * cross + (metrics @ space.mean**2)[:, None]
    z = features @ space.basis
    z -= (space.mean @ space.basis)[None, :]
    is_ridge = (xp.arange(len(metrics)) < len(inverses)).astype(z.dtype)
    return metrics @ (z * z).T + is_ridge[:, None] / space.count


def weigh_leverages(space: Space, leverages: Array, weights: Array) -> Array:
    """`compute_leverages` [k + 1, m] for groups of duplicates whose total weights are [m].

    A group of w exact duplicates has w times a row's leverage. Near duplicates have less, so it
    is limited to 1 - (1 - g) / w, which exact ones would not pass at the mean leverage g.
    """
    xp, variances = get_namespace(space, leverages), space.variances[None, :]
    mean = (variances / (variances + space.penalties[:, None])).sum(axis=1) / space.count
    limits = 1 - (1 - mean[:, None]) / xp.maximum(weights, 1)[None, :]
    weighted = leverages * weights[None, :]
    limited = xp.minimum(weighted[:-1], xp.maximum(limits, leverages[:-1]))
    return xp.concatenate([limited, weighted[-1:]])
