"""A low-rank Gaussian for each class (probabilistic PCA), as a quadratic term of a head."""

from typing import NamedTuple

import numpy as np

from svdjax.arrays import backend
from svdjax.arrays.backend import get_namespace
from svdjax.arrays.types import Array
from svdjax.fit.neighbors import project_to_sphere

MAX_RANK, MAX_TOTAL_RANK = 64, 8192
"""Of one class and of all classes. Both bound the size of a saved head."""
ROWS_PER_DIRECTION = 4
"""A class has a mean, and each direction, only for this many rows, so that none is in the span."""


class Subspaces(NamedTuple):
    """Logit_k = -weight (|u - mean_k|^2 - |(u - mean_k) basis_k|^2), for the row u on a sphere.

    That is a multiple of the squared Mahalanobis distance under the class's covariance plus I / r.
    The field names are part of the saved format.
    """

    projection: Array  # [d + 1, r].
    means: Array  # [c, r].
    bases: Array  # [c, k, r], eigenvectors times sqrt(eigenvalue / (eigenvalue + 1 / r)).
    weight: Array

    def compute_logits(self, x: Array) -> Array:
        """[m, c] for scaled features [m, d]."""
        return self.weight * self.compute_scores(project_to_sphere(x, self.projection))

    def compute_scores(self, queries: Array) -> Array:
        """[m, c], the logits at a weight of 1 for unit vectors [m, r], up to a constant."""
        einsum, (class_count, rank, width) = get_namespace(self, queries).einsum, self.bases.shape
        coordinates = (queries @ self.bases.reshape(-1, width).T).reshape(-1, class_count, rank)
        coordinates -= einsum("ckr,cr->ck", self.bases, self.means)[None]
        linear = 2 * queries @ self.means.T - (self.means**2).sum(axis=1)[None, :]
        return linear + einsum("mck,mck->mc", coordinates, coordinates)


def group_rows(classes: np.ndarray, class_count: int) -> np.ndarray:
    """[c, m], the first rows of each class, padded with -1. m is up to twice the mean size."""
    sizes = np.bincount(classes, minlength=class_count)
    positions = np.arange(min(sizes.max(), 2 * len(classes) // class_count + 1))[None, :]
    indices = (sizes.cumsum() - sizes)[:, None] + positions
    rows = np.argsort(classes, kind="stable").take(indices, mode="clip")
    return np.where(positions < sizes[:, None], rows, -1).astype(np.int32)


@backend.jit_if_jax
def fit_subspaces(points: Array, weights: Array, members: Array, projection: Array) -> Subspaces:
    """From unit vectors [N, r], their weights [N], and the `group_rows` [c, m] of their classes.

    One step of subspace iteration from the leading coordinates finds each class's directions.
    """
    xp, (class_count, size), width = get_namespace(points), members.shape, points.shape[1]
    rank = max(min(MAX_RANK, MAX_TOTAL_RANK // class_count, size // ROWS_PER_DIRECTION, width), 1)
    weights = weights[members] * (members >= 0)
    ranks = (weights > 0).sum(axis=1, keepdims=True) // ROWS_PER_DIRECTION
    weights = weights * (ranks > 0) / (weights.sum(axis=1, keepdims=True) + 1e-12)
    offsets = points[members]
    means = weights[:, None, :] @ offsets
    offsets -= means
    offsets *= xp.sqrt(weights)[:, :, None]
    span = xp.linalg.qr(offsets.mT @ offsets[:, :, :rank])[0]
    reduced = offsets @ span
    values, vectors = xp.linalg.eigh(reduced.mT @ reduced)
    values = xp.maximum(values, 0) * (xp.arange(rank, 0, -1)[None, :] <= ranks)
    bases = (span @ vectors).mT * xp.sqrt(values / (values + 1 / width))[:, :, None]
    return Subspaces(projection, means[:, 0], bases, xp.ones((), points.dtype))
