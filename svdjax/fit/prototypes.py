"""Spherical k-means whose centres each average several rows, so that none of them is a row."""

import numpy as np

from svdjax.arrays import backend
from svdjax.arrays.backend import get_namespace
from svdjax.arrays.types import Array

ROWS_PER_PROTOTYPE = 4
MIN_PROTOTYPE_ROWS = 3
"""No prototype that is used is the mean of fewer distinct rows."""


def cluster_rows(points: Array, labels: Array, count: int) -> Array:
    """Clusters each of b blocks of m unit vectors [b, m, r] into `count` groups.

    A row joins a cluster of its own label [b, m] if there is one. Rows with the label -1 are
    padding. The seeds are evenly spaced, so rows that are sorted by label give each its share.

    Returns:
        The membership [b, count, m], of 0 and 1. A cluster is empty, or has at least
        `MIN_PROTOTYPE_ROWS` members.
    """
    xp, dtype = get_namespace(points, labels), points.dtype
    seeds = ((np.arange(count) + 0.5) * (points.shape[1] / count)).astype(int)
    preferences = (labels[:, :, None] == labels[:, None, seeds]) * np.asarray(2, dtype)
    centres, sizes = points[:, seeds], (labels[:, seeds] >= 0).astype(dtype)
    # In the last step, the rows of clusters that are too small join others.
    for min_rows in (1, 1, MIN_PROTOTYPE_ROWS):
        similarities = points @ centres.transpose(0, 2, 1)
        similarities += preferences
        similarities -= np.asarray(8, dtype) * (sizes[:, None, :] < min_rows)
        nearest = xp.where(labels < 0, -1, similarities.argmax(axis=2))
        members = (np.arange(count)[None, :, None] == nearest[:, None, :]).astype(dtype)
        centres, sizes = normalize_vectors(members @ points), members.sum(axis=2)
    return members * (sizes >= MIN_PROTOTYPE_ROWS)[:, :, None]


@backend.jit_if_jax
def find_centres(points: Array, count: int) -> Array:
    """[count, r], the mean of the rows nearest each k-means centre of shuffled points [m, r]."""
    xp, centres = get_namespace(points), points[:count]
    for _ in range(2):
        nearest = (points @ centres.T).argmax(axis=1)
        members = (xp.arange(count)[:, None] == nearest[None, :]).astype(points.dtype)
        centres = normalize_vectors(members @ points + 1e-3 * centres)
    indices = backend.select_top_k(centres @ points.T, ROWS_PER_PROTOTYPE)[1]
    return normalize_vectors(points[indices].sum(axis=1))


def normalize_vectors(vectors: Array) -> Array:
    """Scaled to length 1 along the last axis; zeros stay zeros."""
    squares = (vectors * vectors).sum(axis=-1, keepdims=True)
    return vectors / get_namespace(vectors).sqrt(squares + 1e-12)
