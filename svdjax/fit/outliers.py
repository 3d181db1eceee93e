"""Outliers: rows that lie far from the others."""

import numpy as np

from svdjax.arrays import backend
from svdjax.arrays.backend import get_namespace
from svdjax.arrays.types import Array
from svdjax.fit.training_set import TrainingSet

NEIGHBOR_COUNT = 10
REFERENCE_SIZE = 1024
PROBE_SIZE = 256
"""The rows from whose distances the quartiles are estimated."""


def find_outliers(data: TrainingSet, is_suspect: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Which rows [n] are much further from their neighbours in a sample than rows usually are.

    Distances are measured for the suspects [n], and for the tenth of the rows that are furthest
    from the centre. A class whose rows are mostly remote is rare, so those of its rows that are
    not suspects are no outliers. `labels` [n] has one for each row.
    """
    factor, rows = data.settings.outlier_distance, data.draw_sample(REFERENCE_SIZE, distinct=True)
    if data.is_discrete or not np.isfinite(factor) or len(rows) < 10 * NEIGHBOR_COUNT:
        return np.zeros(data.row_count, bool)
    reference = data.blocks.take(rows)
    probes, norms = backend.map_tree(np.asarray, _measure_reference(reference))
    # In few dimensions distances spread widely, and their logarithm has no long tail.
    low, high = np.quantile(np.log(probes + 1e-20), [0.25, 0.75])
    limit = np.exp(high + factor * max(high - low, 0.1))
    parameters, per_row = (reference, np.quantile(norms, 0.9)), (data.blocks.split(is_suspect),)
    distances = data.blocks.join(data.blocks.scan(_measure_rows, *parameters, per_row=per_row)[0])
    is_remote = (distances > limit) & (low > -20)
    is_rare = 2 * np.bincount(labels, is_remote) > np.bincount(labels)
    return is_remote & (is_suspect | ~is_rare[labels])


@backend.jit_if_jax
def _measure_reference(reference: Array) -> tuple[Array, Array]:
    return _measure_distances(reference[:PROBE_SIZE], reference), (reference**2).sum(axis=1)


def _measure_rows(x: Array, is_suspect: Array, reference: Array, max_norm: Array) -> tuple:
    """Each row's most extreme cell is set to 0, so that the tail of one column makes no outlier."""

    def measure(x: Array) -> Array:
        relative = abs(x) / (abs(reference).mean(axis=0, keepdims=True) + 1e-6)
        return _measure_distances(x * (relative < relative.max(axis=1, keepdims=True)), reference)

    is_candidate = is_suspect | (get_namespace(x).einsum("md,md->m", x, x) > max_norm)
    if not isinstance(x, np.ndarray):
        return measure(x) * is_candidate, None
    distances = np.zeros(len(x), x.dtype)
    distances[is_candidate] = measure(x[is_candidate])
    return distances, None


def _measure_distances(x: Array, reference: Array) -> Array:
    """The root mean square distance [m] to the nearest reference rows but one, which may be x."""
    xp, squares = get_namespace(x, reference), x @ (-2 * reference).T
    squares += (reference * reference).sum(axis=1)[None, :]
    # XLA's top_k would gather sharded rows, and its sort does not.
    nearest = xp.sort(squares, axis=1)[:, 1 : NEIGHBOR_COUNT + 1]
    return xp.sqrt(xp.maximum((x * x).sum(axis=1) + nearest.mean(axis=1), 0))
