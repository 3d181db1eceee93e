"""The true accuracy of predictions on noisy labels, from a few verified rows.

The rows are stratified by whether prediction and label agree, and by the model's confidence. Each
stratum's accuracy has a Jeffreys posterior, so the interval needs no model of the noise.
"""

import sys
from typing import Any, NamedTuple

import numpy as np

from svdjax.arrays import checks
from svdjax.arrays.types import ArrayLike
from svdjax.fit.annotations import validate_probabilities
from svdjax.fit.review.sampling import draw_systematic_sample
from svdjax.inputs.label_forms import infer_classes, is_numbered, parse_labels
from svdjax.inputs.labels import Labels

DRAW_COUNT = 20_000
CONFIDENCE_QUANTILE = 0.4
"""Among rows of equal agreement, those below this quantile of confidence are a stratum."""


class Estimate(NamedTuple):
    """A proportion with its 90% interval. That is from 0 to 1 if the data does not bound it."""

    value: float
    low: float
    high: float

    @property
    def is_bounded(self) -> bool:
        """Whether the interval excludes any value."""
        return (self.low, self.high) != (0, 1)

    def __str__(self) -> str:
        return f"{self.value:.1%}" + f" ({self.low:.1%} to {self.high:.1%})" * self.is_bounded


def estimate_accuracy(
    predictions: ArrayLike, labels: ArrayLike, *, verified: ArrayLike | None = None
) -> Estimate:
    """Estimates a model's true accuracy on n rows whose labels may be wrong in any way.

    The estimate is sum_s n_s a_s / n, for strata s with accuracies a_s among their verified rows.
    Those rows must be random, or chosen by `select_evaluation_rows`. Without any, the value is the
    agreement with the labels, and the interval is from 0 to 1.

    Args:
        predictions: Class indices or names [n]; or probabilities [n, c], for a narrower interval.
            Their columns are the class indices, or the sorted names.
        labels: The noisy labels [n], in the same form. None or NaN is no label.
        verified: [n], the true class where someone checked, and else -1 or None.

    Examples:
        >>> predictions, labels = np.zeros(1000, int), np.arange(1000) % 10 // 7
        >>> truth = labels * (np.arange(1000) % 20 < 10)  # Half of the disagreements are noise.
        >>> rows = select_evaluation_rows(predictions, labels, 100)
        >>> verified = np.where(np.isin(np.arange(1000), rows), truth, -1)
        >>> estimate = estimate_accuracy(predictions, labels, verified=verified)
        >>> estimate.low < 0.85 < estimate.high
        True
    """
    predicted, strata, truth = _stratify(predictions, labels, verified)
    if (truth < 0).all():
        return Estimate(float(np.mean(strata < 2)), 0.0, 1.0)
    return estimate_proportion(strata, truth >= 0, predicted == truth)


def select_evaluation_rows(
    predictions: ArrayLike,
    labels: ArrayLike,
    count: int,
    *,
    verified: ArrayLike | None = None,
    seed: int = 0,
) -> np.ndarray:
    """Draws the indices of `count` more rows to verify for `estimate_accuracy`, in a random order.

    It oversamples the strata whose accuracy is uncertain (Neyman allocation).

    Examples:
        >>> len(select_evaluation_rows([0, 1, 1, 0], [0, 1, 0, 0], 3, verified=[0, -1, -1, -1]))
        3
    """
    count = checks.validate_integer(count, "count", 0, sys.maxsize)
    predicted, strata, truth = _stratify(predictions, labels, verified)
    # Before any answer, the model and the labels are taken to be right equally often in a conflict.
    agreement = max(np.mean(strata < 2), 0.5)
    prior = np.where(np.arange(4) < 2, (1 + agreement) / 2 + 0.1 * (1 - agreement), 0.5)
    hits, totals = (np.bincount(strata, w & (truth >= 0), 4) for w in (predicted == truth, True))
    accuracy = ((hits + 20 * prior) / (totals + 20)).clip(0.03, 0.97)
    weights = np.sqrt(accuracy * (1 - accuracy))[strata] * (truth < 0)
    rng = np.random.default_rng([seed, int(totals.sum())])
    return draw_systematic_sample(weights, (strata, predicted, rng.random(len(strata))), count, rng)


def estimate_proportion(
    strata: np.ndarray, is_verified: np.ndarray, is_true: np.ndarray, *, for_new_rows: bool = False
) -> Estimate:
    """Estimates the mean of `is_true` [n], which is known where `is_verified`.

    With `for_new_rows` it is that of the population, of which the n rows are a random sample.
    """
    sizes, counts, hits = (
        np.bincount(strata, w) for w in (None, is_verified, is_verified & is_true)
    )
    rng, shape = np.random.default_rng(0), (DRAW_COUNT, len(sizes))
    # Together the strata get the prior weight that a single proportion would, or a little more.
    prior = 0.5 / max(np.count_nonzero(sizes) / 2, 1)
    rates = rng.beta(hits + prior, counts - hits + prior, shape)
    if for_new_rows:
        draws = np.vecdot(rng.dirichlet(sizes + 1e-9, DRAW_COUNT), rates)
    else:
        draws = (hits + rng.binomial((sizes - counts).astype(int), rates)).sum(axis=1) / len(strata)
    value = sizes @ np.where(counts > 0, hits / np.maximum(counts, 1), 0.5) / len(strata)
    low, high = np.quantile(draws, [0.05, 0.95])
    return Estimate(float(value), float(min(low, value)), float(max(high, value)))


def _stratify(
    predictions: ArrayLike, labels: ArrayLike, verified: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The predicted class, the stratum and the verified class or -1, each [n]."""
    confidence, given = None, _parse_classes(labels, "labels")
    if np.ndim(predictions) == 2:
        (p,) = validate_probabilities(np.asarray(predictions))
        classes = (
            range(p.shape[1]) if is_numbered(given) else infer_classes(given, None, check=False)
        )
        if len(classes) != p.shape[1]:
            raise ValueError(
                f"predictions has {p.shape[1]} columns for {len(classes)} class names."
            )
        confidence, predictions = p.max(axis=1), np.array(classes, object)[p.argmax(axis=1)]
    predicted = _parse_classes(predictions, "predictions")
    truth = _parse_classes([None] * given.row_count if verified is None else verified, "verified")
    for name, column in ("predictions", predicted), ("verified", truth):
        if column.row_count != given.row_count:
            raise ValueError(
                f"labels has {given.row_count} rows but {name} has {column.row_count}."
            )
        if column.names and given.names and is_numbered(column) != is_numbered(given):
            raise ValueError(f"{name} and labels must both hold class indices, or both names.")
    if not predicted.names:
        raise ValueError("predictions holds no class.")
    names = sorted({*given.names, *predicted.names, *truth.names}, key=str)
    indices = [column.reorder(names).to_indices() for column in (predicted, given, truth)]
    strata = 2 * ((indices[0] != indices[1]) | (indices[0] < 0))
    if confidence is not None:
        for stratum in np.unique(strata):
            own = confidence[strata == stratum]
            strata[strata == stratum] += own < np.quantile(own, CONFIDENCE_QUANTILE)
    return indices[0], strata, indices[2]


def _parse_classes(values: Any, name: str) -> Labels:
    if np.ndim(values) != 1 or (name == "verified" and np.asarray(values).dtype == bool):
        raise ValueError(f"{name} must hold one class for each row, and not be a mask or a matrix.")
    return (parse_labels(values) or Labels.from_cells(np.asarray(values).tolist())).drop_names([-1])
