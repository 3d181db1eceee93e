"""`fit_regression`: ridge regression by EM, under a heavy-tailed mixture of residuals."""

import dataclasses
import os
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from svdjax.arrays import lazy, shards
from svdjax.arrays.types import ArrayLike
from svdjax.fit.tasks import ridge
from svdjax.fit.tasks.heads import RegressionHead, TaskFit
from svdjax.inputs import forms

EM_STEPS, NOISE_STEPS = 8, 20
NORMAL_MAD_FACTOR = 1.4826
MAX_SQUARED_FEATURES = 256
"""Wider features are embeddings or counts, whose squares add only time."""
DEGREES_OF_FREEDOM = 14
"""Of correct targets' residuals. Fewer would hide errors, and more would flag nonlinear targets."""
MIN_OUTLIER_SCALE = 3.0
"""Of wrong targets' residuals, in standard deviations of correct ones."""
MAX_BINS, MIN_BIN_ROWS = 16, 100
"""The residuals' mean and scale vary over bins of the prediction, so that curvature and
heteroscedasticity are not taken for errors."""
SUSPECT_SCORE = 2.0
"""A row is suspect beyond this many of those standard deviations."""


@lazy.register_pytree
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class RegressionFit(RegressionHead, TaskFit):
    """What `fit_regression` returns; see `TaskFit`.

    Attributes:
        residual_scale: [c], the standard deviation of a correct target about its prediction.
    """

    residual_scale: np.ndarray
    __repr__ = TaskFit.__str__


class _NoiseFit(NamedTuple):
    """A correct target's mean and standard deviation, and P(correct). Each is [c, n]."""

    mean: np.ndarray
    scale: np.ndarray
    posterior: np.ndarray


@shards.disable_mesh()
def fit_regression(
    features: Any,
    targets: Any,
    *,
    verified: Any = None,
    sample_weights: ArrayLike | None = None,
    embed: bool | str | os.PathLike[str] = False,
) -> RegressionFit:
    """Fits a linear model to targets of which some are wrong, and finds those.

    A leave-one-out residual r follows a Student t if the target is correct, and else a wider one.
    Each M-step is the paper's ridge on prediction + P(correct) r, so one factorisation serves all
    steps, penalties and outputs.

    Args:
        features: As for `fit_head`, but no `Batches`.
        targets: [n] or [n, c]. A row with NaN is left out, and gets a suggestion.
        verified: Of the same shape: the true targets where someone checked, and else NaN.
        sample_weights: [n], at least 0.
        embed: As for `fit_head`.

    Examples:
        >>> x = np.random.default_rng(0).normal(size=(200, 3))
        >>> y = x @ [1, 2, 3] + 0.1 * np.sin(np.arange(200))
        >>> y[7] += 50
        >>> fit = fit_regression(x, y)
        >>> fit.is_issue.nonzero()[0].tolist(), fit.kernel[:, 0].round(1).tolist()
        ([7], [1.0, 2.0, 3.0])
    """
    given = _validate_targets(targets, "targets")
    verified = forms.match_columns(verified, targets, "verified")
    truth = (
        np.full_like(given, np.nan) if verified is None else _validate_targets(verified, "verified")
    )
    if truth.shape != given.shape:
        raise ValueError(f"verified has shape {truth.shape}, but targets has {given.shape}.")
    is_verified = ~np.isnan(truth).any(axis=1)
    known = np.where(is_verified[:, None], truth, given)
    if np.sum(~np.isnan(known).any(axis=1)) < 3:
        raise ValueError(f"targets needs three rows without NaN, and has n_samples = {len(known)}.")
    problem = ridge.build_problem(features, known, sample_weights, embed)
    rows, weights = problem.sample_rows, problem.data.weights

    center = np.median(known[rows], axis=0)
    deviations = np.ma.masked_equal(abs(known[rows] - center), 0)
    unit = NORMAL_MAD_FACTOR * np.ma.filled(np.ma.median(deviations, axis=0), 1)
    y = np.nan_to_num(((known - center) / unit).T).clip(-1e9, 1e9).astype(problem.data.dtype, "C")
    fit = ridge.solve_ridge(problem, y.clip(-4, 4))
    # The head is linear, but what squares of the features explain is no error either.
    is_narrow = problem.data.rows.width <= MAX_SQUARED_FEATURES
    squares, curvature = is_narrow and ridge.square_features(problem), 0
    for _ in range(EM_STEPS):
        model = _fit_noise(y, fit.predictions + curvature, rows, weights)
        corrected = model.mean + np.where(is_verified, 1, model.posterior) * (y - model.mean)
        fit = ridge.solve_ridge(problem, corrected)
        if squares:
            curvature = ridge.solve_ridge(squares, corrected - fit.predictions).predictions

    model = _fit_noise(y, fit.predictions + curvature, rows, weights)
    is_judged = (weights > 0) & ~is_verified
    quality, is_remote = model.posterior.T, abs(y - model.mean) > SUSPECT_SCORE * model.scale
    is_wrong = is_verified & ~np.isclose(given, truth, rtol=1e-6, atol=0).all(axis=1)
    is_replaced = ((quality < 0.5) & is_judged[:, None]) | np.isnan(known)
    row_quality = np.where(is_judged, quality.min(axis=1), ~is_wrong & ~np.isnan(known).any(axis=1))
    is_issue = (row_quality < 0.5) & ~np.isnan(given).any(axis=1)
    predictions = model.mean.T * unit + center
    columns = getattr(targets, "columns", None)
    return RegressionFit(
        *ridge.export_head(problem, fit, unit, center),
        names=None if columns is None else tuple(map(str, columns)),
        encoding=problem.encoding,
        label_quality=row_quality,
        is_issue=is_issue,
        is_suspect=is_issue | (is_judged & is_remote.any(axis=0)),
        is_verified=is_verified,
        given_label=given,
        alternative_label=predictions,
        suggested_label=np.where(is_replaced & ~problem.is_blank[:, None], predictions, known),
        residual_scale=np.sqrt(np.mean(model.scale**2, axis=1)) * unit,
    )


def _validate_targets(values: Any, name: str) -> np.ndarray:
    """[n, c] in float64."""
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} must hold numbers ({error}). For classes, call fit_head."
        ) from None
    if array.ndim not in (1, 2) or not array.size or np.isinf(array).any():
        raise ValueError(f"{name} must be [n] or [n, c] without inf, but has shape {array.shape}.")
    return array.reshape(len(array), -1)


def _compute_posterior(residuals: np.ndarray, scale: np.ndarray, rate: float) -> np.ndarray:
    """P(correct) of residuals in units of the targets' spread, for a standard deviation."""
    width = np.maximum(MIN_OUTLIER_SCALE * scale, 1)
    variance = DEGREES_OF_FREEDOM - 2
    normalizer = scipy.special.beta(0.5, DEGREES_OF_FREEDOM / 2) * variance**0.5
    decay = (DEGREES_OF_FREEDOM + 1) / 2 * np.log1p((residuals / scale) ** 2 / variance)
    correct = np.log((1 - rate) / scale / normalizer) - decay
    wrong = np.log(rate / width) - 1.5 * np.log(2 + (residuals / width) ** 2)
    return scipy.special.expit(correct - wrong)


def _fit_noise(
    targets: np.ndarray, predictions: np.ndarray, rows: np.ndarray, weights: np.ndarray
) -> _NoiseFit:
    """Fits each output's mixture on the sample `rows`, and applies it to all rows."""
    fits = [
        _fit_output(*pair, rows, weights[rows]) for pair in zip(targets, predictions, strict=True)
    ]
    return _NoiseFit(*(np.array(field, targets.dtype) for field in zip(*fits, strict=True)))


def _fit_output(
    y: np.ndarray, predictions: np.ndarray, rows: np.ndarray, weights: np.ndarray
) -> _NoiseFit:
    sampled, weights = predictions[rows], weights / weights.mean()
    bin_count = int(np.clip(len(rows) // MIN_BIN_ROWS, 1, MAX_BINS))
    bins = sampled.argsort().argsort() * bin_count // len(rows)
    residuals, centers = y[rows] - sampled, np.bincount(bins, sampled) / np.bincount(bins)
    # The scale must not collapse onto a value that many rows share, such as 0.
    floor = 1e-3 + (np.unique(y[rows], return_counts=True)[1].max() - 1) / len(rows)
    offsets, rate = np.zeros(bin_count), 0.1
    scales = offsets + max(NORMAL_MAD_FACTOR * np.median(abs(residuals)), floor)
    for _ in range(NOISE_STEPS):
        trust = weights * _compute_posterior(residuals - offsets[bins], scales[bins], rate)
        sizes = np.bincount(bins, trust) + 1e-6
        offsets = np.bincount(bins, trust * residuals) / sizes
        variances = np.bincount(bins, trust * (residuals - offsets[bins]) ** 2) / sizes
        # A bin's own estimate may only raise the scale, since a low one would flag correct rows.
        scales = np.sqrt(np.maximum(variances, max(sizes @ variances / sizes.sum(), floor**2)))
        rate = min((len(rows) - trust.sum() + 0.5) / (len(rows) + 1), 0.5)
    mean = predictions + np.interp(predictions, centers, offsets)
    scale = np.interp(predictions, centers, scales)
    return _NoiseFit(mean, scale, _compute_posterior(y - mean, scale, rate))
