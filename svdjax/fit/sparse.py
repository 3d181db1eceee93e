"""A wide sparse matrix, and the few dense directions in which a review compares its rows."""

from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse

from svdjax.arrays import checks

SUMMARY_WIDTH = 128
"""The leading directions that are kept dense. A matrix that is no wider is its own summary."""
SAMPLE_ROWS = 20_000
"""Rows enough to find them."""
MAX_UNIT_RATIO = 4.0
"""Columns keep their sizes, such as IDF weights, within this factor of the median one."""
MAX_WEIGHTS = 2**26
"""The most columns in use times classes. The solver holds some dozens of such matrices."""


def validate_sparse(matrix: Any, name: str, shape: str) -> scipy.sparse.csr_array:
    """Finite, real and in rows. The user's arrays are shared, and never changed."""
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"{name} must be a matrix of shape {shape}, but has {matrix.shape}.")
    rows = scipy.sparse.csr_array(matrix)
    if not (finite := np.isfinite(np.asarray(checks.as_real_array(rows.data, name)))).all():
        row = np.searchsorted(rows.indptr, finite.argmin(), "right") - 1
        raise ValueError(f"Found NaN or inf in {name}, first in row {row}.")
    return rows


class SparseRows:
    """The columns that are in use, in like units.

    Attributes:
        matrix: [n, w], in float32.
    """

    def __init__(self, given: scipy.sparse.csr_array, num_classes: int) -> None:
        self._width, data = given.shape[1], given.data.astype(np.float64)
        sizes = np.bincount(given.indices, abs(data), self._width)
        self._used = np.flatnonzero(sizes)
        if not len(self._used):
            raise ValueError("features is a sparse matrix of zeros.")
        if len(self._used) * num_classes > MAX_WEIGHTS:
            raise ValueError(
                f"{len(self._used):,} columns in use times {num_classes:,} classes are above the "
                f"limit of {MAX_WEIGHTS:,}. Drop the rarest columns, such as with min_df."
            )
        typical = np.bincount(given.indices, data * data)[self._used] / sizes[self._used]
        middle = np.median(typical)
        self._unit = typical / (typical / middle).clip(1 / MAX_UNIT_RATIO, MAX_UNIT_RATIO)
        matrix = given[:, self._used]
        values = (matrix.data / self._unit[matrix.indices]).astype(np.float32)
        self.matrix = scipy.sparse.csr_array((values, matrix.indices, matrix.indptr), matrix.shape)
        self.matrix.sum_duplicates()

    def summarize(self, seed: int) -> np.ndarray:
        """The rows along the leading directions, [n, k]."""
        return self.matrix @ _find_leading_directions(self.matrix, seed)

    def expand_kernel(self, kernel: np.ndarray) -> np.ndarray:
        """A kernel [w, c] as one [d, c] for the features as given."""
        full = np.zeros((self._width, kernel.shape[1]), kernel.dtype)
        full[self._used] = kernel / self._unit[:, None]
        return full


def _find_leading_directions(matrix: scipy.sparse.csr_array, seed: int) -> np.ndarray:
    """Directions [w, k] that nearly span the leading right singular vectors of a sample."""
    rng, size = np.random.default_rng(seed), matrix.shape[0]
    sample = matrix[np.sort(rng.permutation(size)[:SAMPLE_ROWS])]
    width = max(min(SUMMARY_WIDTH, size // 4, matrix.shape[1]), 1)
    directions = rng.standard_normal((matrix.shape[1], width), np.float32)
    for _ in range(2):
        directions = sample.T @ scipy.linalg.qr(sample @ directions, mode="economic")[0]
    return directions
