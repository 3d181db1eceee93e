"""A logistic model of each tag's scores, with rates of missing and spurious tags."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

CALIBRATION_STEPS, MIXTURE_STEPS = 100, 20
GAP_SEPARATIONS = 3.5, 4.5
"""Two clusters of scores count as a density gap as their distance, in standard deviations, rises
from the first to the second."""
MAX_PRIOR_SLOPE = 10.0
BIN_COUNT = 64
"""The calibration is fitted to a histogram of each tag's scores."""
NOISE_PENALTY = 3.0
"""Times the square root of the rows, this many correct labels are added to each noise rate's
denominator. Class overlap is then not taken for noise."""
MIN_NOISE_RATE = 0.01
"""As a fraction of a tag's rows. It keeps the ranking when no noise shows."""


class Calibration(NamedTuple):
    """The true tag's logit is slope * score + intercept. Each field is [c, 1]."""

    slope: np.ndarray
    intercept: np.ndarray
    missing_rate: np.ndarray
    spurious_rate: np.ndarray


def compute_posterior(logits: np.ndarray, is_given: Any, model: Calibration) -> np.ndarray:
    """Returns P(tag is true | score, label), for the true tag's logits [c, n]."""
    missing, spurious = model.missing_rate, model.spurious_rate
    ratios = np.log((1 - missing) / spurious), np.log(missing / (1 - spurious))
    return expit(logits + np.where(is_given, *ratios))


def calibrate_scores(
    scores: np.ndarray, kinds: np.ndarray, weights: np.ndarray, continuity: np.ndarray
) -> Calibration:
    """Fits the model by EM, with one Newton step in each M-step.

    The likelihood cannot tell noise from overlap in two tight clusters. A density gap then
    replaces the penalty on noise by a prior on the slope.

    Args:
        scores: [c, n], out-of-sample.
        kinds: [c, n], the given label, plus 2 + 2 * the true one if the row is verified.
        weights: [n].
        continuity: [c, 1], from 0 to 1: how far a gap in the scores is evidence.
    """
    mean = (scores @ weights / weights.sum())[:, None]
    unit = np.sqrt((scores - mean) ** 2 @ weights / weights.sum())[:, None] + 1e-6
    counts, z = _build_histograms((scores - mean) / unit, kinds, weights)
    absent, present, _, spurious, missing, confirmed = counts
    sizes, total = counts.sum(axis=0), weights.sum()
    positives = (present + confirmed + missing).sum(axis=1, keepdims=True)
    frequency = (positives + 0.5) / (total + 1)
    gap, prior_slope, threshold = _measure_gap(sizes, present + confirmed + missing, z)
    gap = np.where(continuity > 0.5, gap, 0)
    penalty = NOISE_PENALTY * (1 - gap) * np.sqrt([total * frequency, total * (1 - frequency)])
    odds = frequency / (1 - frequency)
    floors = MIN_NOISE_RATE * np.minimum([1 / odds, odds], 1)
    prior_slope *= gap
    intercept = (1 - gap) * np.log(odds) - prior_slope * threshold
    model = Calibration(prior_slope + 1 - gap, intercept, *10 * floors)
    for _ in range(CALIBRATION_STEPS):
        logits = model.slope * z + model.intercept
        omitted = absent * compute_posterior(logits, False, model) + missing
        correct = present * compute_posterior(logits, True, model) + confirmed
        p, trues = expit(logits), omitted + correct
        errors = _sum_bins(np.stack([omitted, present + confirmed + spurious - correct]))
        rates = errors / (_sum_bins(np.stack([trues, sizes - trues])) + penalty + 1)
        gradient, curvature = trues - sizes * p, sizes * p * (1 - p)
        # Gaussian priors keep the slope and the intercept finite.
        first = _sum_bins(gradient * z) - (model.slope - prior_slope) / 25
        second = _sum_bins(gradient) - model.intercept / 400
        a, b, d = (_sum_bins(curvature * z**power) for power in (2, 1, 0))
        a, d = a + 1 / 25, d + 1 / 400
        step = np.stack([d * first - b * second, a * second - b * first]) / (a * d - b * b)
        step /= np.maximum(abs(step).max(axis=0), 1)
        slope = (model.slope + step[0]).clip(min=0)
        model = Calibration(slope, model.intercept + step[1], *rates.clip(floors, 0.49))
    slope = model.slope / unit
    model = model._replace(slope=slope, intercept=model.intercept - slope * mean)
    return Calibration(*(field.astype(scores.dtype) for field in model))


def _sum_bins(values: np.ndarray) -> np.ndarray:
    return values.sum(axis=-1, keepdims=True)


def _measure_gap(
    sizes: np.ndarray, positives: np.ndarray, z: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fits two Gaussians to each histogram. Returns the gap's weight, its slope and its centre."""
    members = np.stack([sizes - positives, positives])
    for step in range(MIXTURE_STEPS):
        totals = _sum_bins(members) + 1e-6
        means = _sum_bins(members * z) / totals
        variance = _sum_bins(members * (z - means) ** 2).sum(axis=0) / totals.sum(axis=0) + 1e-3
        slope, center = (means[1] - means[0]) / variance, means.mean(axis=0)
        p = expit(slope * (z - center) + np.log(totals[1] / totals[0]) * (step > 0))
        members = sizes * np.stack([1 - p, p])
    fractions = _sum_bins(positives * np.stack([1 - p, p])) / (_sum_bins(members) + 2)
    gap = np.interp(slope * np.sqrt(variance), GAP_SEPARATIONS, [0, 1])
    return (
        gap * (fractions[0] < 0.5) * (fractions[1] > 0.5),
        slope.clip(max=MAX_PRIOR_SLOPE),
        center,
    )


def _build_histograms(
    z: np.ndarray, kinds: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The weight [6, c, bins] of each kind of entry, and each bin's mean score [c, bins]."""
    # Bins widen in the tails, so that an extreme score does not empty the others.
    bins = ((np.arcsinh(z) / 7 + 0.5) * BIN_COUNT).clip(0, BIN_COUNT - 1).astype(np.uint16)
    counts, sums = np.empty((len(z), 6 * BIN_COUNT)), np.empty((len(z), BIN_COUNT))
    for tag, (own_bins, own_kinds) in enumerate(zip(bins, kinds, strict=True)):
        counts[tag] = np.bincount(
            own_kinds * np.uint16(BIN_COUNT) + own_bins, weights, 6 * BIN_COUNT
        )
        sums[tag] = np.bincount(own_bins, weights * z[tag], BIN_COUNT)
    counts = counts.reshape(len(z), 6, BIN_COUNT).swapaxes(0, 1)
    return counts, sums / (counts.sum(axis=0) + 1e-12)
