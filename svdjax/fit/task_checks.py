"""Checks that labels given to `fit_head` are not the targets of another task."""

import warnings

import numpy as np

from svdjax.errors import MultilabelWarning, OptionError
from svdjax.fit.annotators import predict_loo
from svdjax.fit.training_set import TrainingSet

SAMPLE_ROWS, SAMPLE_DIRECTIONS = 2048, 128
MIN_NUMERIC_CLASSES = 15
"""Fewer ordered classes, such as grades, are classified well enough."""
_CONFIRM = "If they are {}, pass num_classes, or on the command line --classes."
MULTILABEL_MESSAGE = (
    "labels looks like several true tags a row. For those, use fit_multilabel or --task "
    "multilabel. " + _CONFIRM.format("candidates for one class")
)


def check_task(data: TrainingSet) -> None:
    """Raises if class indices follow a linear trend, and warns if set sizes are predictable."""
    is_matrix = data.labels.ndim == 2
    if not is_matrix and len(data.classes) < MIN_NUMERIC_CLASSES:
        return
    if is_matrix and np.mean(~data.labels.any(axis=0)) <= 0.01:  # Tags leave some rows empty.
        return
    rows = data.draw_sample(SAMPLE_ROWS, distinct=True)
    values = data.labels[:, rows].sum(axis=0) if is_matrix else data.labels[rows]
    if len(rows) < 100 or not np.ptp(values):
        return
    x = np.asarray(data.blocks.take(rows))
    if is_matrix:
        # A row has one class, so false candidates are as many wherever it lies. Tags add up.
        x = x @ np.asarray(data.dense_space.basis)[:, :SAMPLE_DIRECTIONS]
        predicted = predict_loo(x, values[:, None].astype(x.dtype))[:, 0]
        if np.var(values - predicted) < 0.5 * np.var(values):
            warnings.warn(MULTILABEL_MESSAGE, MultilabelWarning, stacklevel=4)
    elif _measure_trend(x - x.mean(axis=0), values) > 0.8:
        message = "labels looks like a numeric target, since it follows a linear trend in the "
        message += "features. For that, use {option}. " + _CONFIRM.format("classes")
        raise OptionError(message, "svdjax.fit_regression", "--task regression")


def _measure_trend(x: np.ndarray, labels: np.ndarray) -> float:
    """The fraction of the significant between-class variance that is linear in the class index."""
    order = np.argsort(labels)
    starts, sizes = np.unique(labels[order], return_index=True, return_counts=True)[1:]
    between = np.sum(np.add.reduceat(x[order], starts) ** 2 / sizes[:, None])
    noise = (np.sum(x**2) - between) / max(len(x) - len(sizes), 1)
    centered = labels - labels.mean()
    trend = np.sum((centered @ x) ** 2) / (centered @ centered) - noise
    return trend / max(between - noise * (len(sizes) - 1), 30 * noise, 1e-12)
