"""The k-nearest-neighbour term of a head."""

from typing import NamedTuple

import numpy as np

from svdjax.arrays import backend, threads
from svdjax.arrays.backend import get_namespace
from svdjax.arrays.lazy import jax
from svdjax.arrays.types import Array
from svdjax.estimator.spaces import Space

MAX_DIRECTIONS = 256
"""The leading directions in which distances are measured."""
FLAT_DIRECTIONS = 16
"""Up to about this many directions distances are Euclidean, and beyond it they become angles."""
QUERY_BATCH_SIZE = 256
"""Queries that are compared at once, which keeps their similarities in a CPU's cache."""


def build_projection(space: Space) -> Array:
    """[d + 1, r] for `project_to_sphere`. It half whitens, so strong directions count most."""
    xp, variances = get_namespace(space), space.variances[:MAX_DIRECTIONS]
    roots = xp.sqrt(variances)
    basis = space.basis[:, : len(roots)] / xp.sqrt(roots * roots.sum() + 1e-12)[None, :]
    rank = xp.maximum((roots > 0).sum(), 1).astype(roots.dtype)
    last_row = xp.concatenate([-space.mean @ basis, xp.sqrt(FLAT_DIRECTIONS / rank)[None]])
    return xp.concatenate([xp.pad(basis, [(0, 0), (0, 1)]), last_row[None]])


def project_to_sphere(x: Array, projection: Array) -> Array:
    """[x, 1] @ projection, with each row scaled to length 1."""
    v = x @ projection[:-1] + projection[-1:]
    return v / get_namespace(v).sqrt((v * v).sum(axis=1, keepdims=True))


class Voters(NamedTuple):
    """N prototypes or training rows, of which a row's k nearest vote.

    The field names are part of the saved format.

    Attributes:
        projection: [d + 1, r].
        vectors: [N, r], on the unit sphere.
        values: [N, j], the largest entries of each one's soft label.
        classes: [N, j], their classes.
        given: [N], its given label.
        weights: [N].
        ridge: [k], the variance of one vote, against 1 for the trend among neighbours.
        mix: [4, c], the weight of each channel.
    """

    projection: Array
    vectors: Array
    values: Array
    classes: Array
    given: Array
    weights: Array
    ridge: Array
    mix: Array

    def compute_logits(self, x: Array) -> Array:
        """[m, c] for scaled features [m, d]."""

        def sum_channels(x: Array) -> Array:
            channels = self.compute_channels(project_to_sphere(x, self.projection))
            return (channels * self.mix[:, None, :]).sum(axis=0)

        if get_namespace(self, x) is not np:
            return jax.lax.map(
                lambda row: sum_channels(row[None])[0], x, batch_size=QUERY_BATCH_SIZE
            )
        pieces = np.array_split(x, -(-len(x) // QUERY_BATCH_SIZE))
        return np.concatenate(list(threads.map_in_parallel(sum_channels, pieces)))

    def compute_channels(self, queries: Array, is_absent: Array | None = None) -> Array:
        """[4, m, c] for queries [m, r]: votes of given and of soft labels, and two logarithms.

        Neighbours are weighted by distance, and by a local Gaussian process, which discounts one
        that stands behind another. A voter that `is_absent` [N] is no neighbour.
        """
        xp, (k,), class_count = get_namespace(self, queries), self.ridge.shape, self.mix.shape[1]
        indices, plain, kriging = self.weigh_neighbors(queries, is_absent)
        weights = xp.take(self.weights, indices)
        plain, kriging = plain * weights, kriging * xp.minimum(weights, 1)
        plain /= plain.sum(axis=1, keepdims=True) + 1e-12
        kriging += (1 - kriging.sum(axis=1, keepdims=True)) * plain

        def count_votes(shares: Array, classes: Array) -> Array:
            classes = xp.take(classes, indices, axis=0).astype(np.int32).reshape(len(shares), -1)
            return backend.scatter_add(shares.reshape(classes.shape), classes, class_count)

        values = xp.take(self.values, indices, axis=0)
        soft = [count_votes(item[:, :, None] * values, self.classes) for item in (plain, kriging)]
        logs = (xp.log(xp.maximum(votes, 0) + 1 / (class_count + k)) for votes in soft)
        return xp.stack([count_votes(kriging, self.given), soft[1], *logs])

    def weigh_neighbors(self, queries: Array, is_absent: Array | None = None) -> tuple[Array, ...]:
        """The neighbours' indices, their weights by distance and their kriging weights, [m, k]."""
        xp, similarities = get_namespace(self, queries), queries @ self.vectors.T
        if is_absent is not None:
            similarities -= np.float32(4) * is_absent[None, :]
        top, indices = backend.select_top_k(similarities, len(self.ridge))
        offsets = xp.take(self.vectors, indices, axis=0) - queries[:, None, :]
        products = offsets @ offsets.transpose(0, 2, 1)
        allowed, squares = top > -2, xp.diagonal(products, axis1=1, axis2=2)
        farthest = xp.where(allowed, squares, 0).max(axis=1, keepdims=True) + 1e-10
        products, squares = products / farthest[:, :, None], squares / farthest
        kernel = xp.exp(2 * products - squares[:, :, None] - squares[:, None, :])
        kernel = kernel * (allowed[:, :, None] & allowed[:, None, :]) + xp.diag(self.ridge)[None]
        kriging = xp.linalg.solve(kernel, (xp.exp(-squares) * allowed)[:, :, None])[:, :, 0]
        return indices, xp.where(allowed, 1.001 - squares, 0) ** 2, kriging
