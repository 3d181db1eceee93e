"""The likelihood and the true accuracy of a head, from validation labels that may be noisy.

The noise model is that of `fit_head`. Its confusions come from the training rows, and their mixture
weights from the validation rows alone, so clean labels are taken as clean. A `point` is the weights
of some heads' logits, that of the log class prior, and the 4 noise weights.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.special

from svdjax import estimator
from svdjax.estimator import NoiseModel, StackingProblem
from svdjax.fit.accuracy import Estimate
from svdjax.repairs.samples import Sample

MAX_FITTED_LOGITS = 2**17
"""A point is fitted on as many rows as have this many logits, or on 1,000."""
NOISE_LEVEL_COUNT = 8
"""The noise rates over which an accuracy is averaged, each by its posterior probability."""
MAX_NOISE = 0.999
CLEAN_ODDS = 0.15
"""The prior odds of no noise at all against all other rates together."""
MODEL_ERROR = 0.04
"""The relative error of a noise rate that no number of rows removes, as logits are not ideal."""
BOOTSTRAP_COUNT = 16
NEWTON_STEPS = 8
NOISE_STARTS = (0.97, 0.01, 0.01, 0.01), (0.5, 0.15, 0.15, 0.2)
"""Uncertain logits with clean labels, and certain ones with noisy labels, are often two optima."""


class AccuracyComparison(NamedTuple):
    """The true accuracy of two heads."""

    before: Estimate
    after: Estimate
    gain: Estimate
    balanced_gain: Estimate  # With equal weight for every class.


class ValidationSet(NamedTuple):
    """The validation rows, and their labels' likelihood under each kind of noise.

    Attributes:
        sample: The m rows.
        counted: The indices in `sample` of those that are no duplicates, in a random order.
        template: Their stacking problem, with the log class prior as its only channel.
        is_clean: Whether the labels are known to be correct.
    """

    sample: Sample
    counted: np.ndarray
    template: StackingProblem
    is_clean: bool


def build_validation_set(
    sample: Sample, is_counted: np.ndarray, noise: NoiseModel, sizes: np.ndarray, is_clean: bool
) -> ValidationSet:
    """Builds it from the training rows' transition model and class sizes [c]."""
    counted = np.random.default_rng(0).permutation(np.flatnonzero(is_counted))
    noise = NoiseModel(*(np.asarray(field, np.float32) for field in noise))
    labels, weights = sample.label_distributions[counted].T, np.ones(len(counted), np.float32)
    log_prior = np.log(sizes / sizes.mean(), dtype=np.float32)[None, :, None]
    channel = np.broadcast_to(log_prior, (1, *labels.shape))
    template = estimator.build_problem(channel, labels, weights, noise, 1.0)
    return ValidationSet(sample, counted, template, is_clean)


def calibrate_logits(validation: ValidationSet, logits: np.ndarray) -> tuple[float, np.ndarray]:
    """Returns the inverse temperature of logits [m, c], and each counted row's log-likelihood."""
    problem, (unit,) = _build_problem(validation, [logits])
    point = _fit_point(_subsample(problem), estimator.Settings.noise_penalty, validation.is_clean)
    return float(point[0] / unit), _compute_posteriors(problem, point)[1]


def compare_accuracy(
    validation: ValidationSet, logits: Sequence[np.ndarray], predicted: Sequence[np.ndarray]
) -> AccuracyComparison:
    """Estimates the accuracy of two heads' classes [m], under the best stack of their logits.

    The intervals combine the posterior over noise rates with a Bayesian bootstrap of the rows at
    the likeliest rate.
    """
    problem, rng = _build_problem(validation, logits)[0], np.random.default_rng(0)
    classes, subset = np.stack(predicted)[:, validation.counted], _subsample(problem)
    points, probabilities = _fit_noise_levels(problem, subset, validation.is_clean)
    mode, row_count = points[probabilities.argmax()], len(problem.weights)

    def resample() -> np.ndarray:
        weights = rng.standard_exponential(len(subset.weights), np.float32)
        reweighted = subset._replace(weights=weights)
        return _compute_accuracies(reweighted, _fit_stack(reweighted, mode, 3), classes)

    variance = np.var([resample() for _ in range(BOOTSTRAP_COUNT)], axis=0, ddof=1)
    values = np.array([_compute_accuracies(problem, point, classes) for point in points])
    bias = MODEL_ERROR * (problem.noise_penalties @ mode[-4:]) * np.abs(probabilities @ values)
    errors = np.sqrt(variance * len(subset.weights) / row_count + bias**2 + 1 / row_count**2)
    draws = rng.choice(values, 4000, p=probabilities)
    draws += errors * rng.standard_t(BOOTSTRAP_COUNT, (4000, 1))
    quantiles = np.quantile(draws, [0.5, 0.05, 0.95], axis=0).clip([0, 0, -1, -1], 1)
    return AccuracyComparison(*(Estimate(*item) for item in quantiles.T.tolist()))


def _fit_noise_levels(
    problem: StackingProblem, subset: StackingProblem, is_clean: bool
) -> tuple[list[np.ndarray], np.ndarray]:
    """The best points at increasing noise rates from 0, and the posterior probability of each."""
    start = _fit_point(subset, -estimator.Settings.noise_penalty, is_clean)
    mixture = start[-3:] * (problem.noise_penalties[1:] > 0.02) + [1e-3, 0, 0]

    def fit_path(rates: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        points = [start]
        for rate in rates:
            point = np.r_[points[-1][:-4], 1 - rate, rate * mixture / mixture.sum()]
            points.append(_fit_stack(subset, point.astype(np.float32), NEWTON_STEPS // 2))
        likelihoods = [_compute_posteriors(problem, p)[1].sum(dtype=float) for p in points[1:]]
        return points[1:], np.array(likelihoods)

    clean_points, clean_likelihood = fit_path(np.zeros(1))
    if is_clean:
        return clean_points, np.ones(1)
    low, high = 0.0, MAX_NOISE
    for _ in range(3):  # Refines the grid until several rates are plausible.
        build_step = (high - low) / NOISE_LEVEL_COUNT
        rates = low + build_step * (np.arange(NOISE_LEVEL_COUNT) + 0.5)
        points, likelihoods = fit_path(rates)
        plausible = rates[likelihoods > likelihoods.max() - 5]
        if len(plausible) >= NOISE_LEVEL_COUNT // 2:
            break
        low, high = max(plausible[0] - build_step, low), min(plausible[-1] + build_step, high)
    log_posterior = np.r_[clean_likelihood + np.log(CLEAN_ODDS), likelihoods + np.log(build_step)]
    return clean_points + points, scipy.special.softmax(log_posterior)


def _build_problem(
    validation: ValidationSet, logits: Sequence[np.ndarray]
) -> tuple[StackingProblem, np.ndarray]:
    """With standardised channels, and what each was divided by."""
    channels = np.stack([item[validation.counted].T for item in logits]).astype(np.float32)
    channels -= channels.mean(axis=1, keepdims=True)
    units = channels.std(axis=(1, 2)) + np.float32(1e-30)
    channels = np.concatenate([channels / units[:, None, None], validation.template.logits])
    return validation.template._replace(logits=channels), units


def _fit_point(problem: StackingProblem, noise_penalty: float, is_clean: bool) -> np.ndarray:
    """The best point, under a penalty as in `Settings.noise_penalty`."""
    count = len(problem.logits) - 1
    point = np.array([*[1 / count] * count, 0, 1, 0, 0, 0], np.float32)
    point = _fit_stack(problem, point, NEWTON_STEPS // 2)
    if is_clean:
        return point
    scale = np.float32(noise_penalty * np.sqrt(len(problem.weights)))
    problem = problem._replace(noise_penalties=scale * problem.noise_penalties)
    starts = (np.array([*point[:-4] / noise[0], *noise], np.float32) for noise in NOISE_STARTS)
    is_free = np.ones(len(point), bool)
    optima = (estimator.fit_weights(problem, start, is_free, NEWTON_STEPS) for start in starts)
    return np.asarray(max(optima, key=lambda optimum: float(optimum[1]))[0])


def _fit_stack(problem: StackingProblem, point: np.ndarray, step_count: int) -> np.ndarray:
    """With the noise weights fixed."""
    is_free = np.arange(len(point)) < len(problem.logits)
    return np.asarray(estimator.fit_weights(problem, point, is_free, step_count)[0])


def _compute_posteriors(problem: StackingProblem, point: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each row's posterior [c, h], and the log-likelihood [h] of its labels."""
    joint = scipy.special.softmax(np.tensordot(point[:-4], problem.logits, 1), axis=0)
    joint *= np.tensordot(point[-4:], problem.likelihoods, 1)
    return joint / joint.sum(axis=0), np.log(joint.sum(axis=0))


def _subsample(problem: StackingProblem) -> StackingProblem:
    count = max(MAX_FITTED_LOGITS // problem.logits.shape[1], 1000)
    logits, likelihoods, weights = (np.ascontiguousarray(a[..., :count]) for a in problem[:3])
    return StackingProblem(logits, likelihoods, weights, problem.noise_penalties)


def _compute_accuracies(
    problem: StackingProblem, point: np.ndarray, classes: np.ndarray
) -> np.ndarray:
    """The fields of an `AccuracyComparison` for two heads' classes [2, h]."""
    posterior, rows = _compute_posteriors(problem, point)[0], np.arange(len(problem.weights))
    classes, weights = classes[:, : len(rows)], problem.weights / problem.weights.sum()
    correct = posterior[classes, rows]
    # Inverse class sizes, with two pseudo-rows a class in the training rows' proportions.
    balance = 1 / (posterior @ weights + 2 * np.exp(problem.logits[-1, :, 0]) / len(rows))
    balance /= balance @ posterior @ weights
    (before, after), balanced = correct @ weights, (correct * balance[classes]) @ weights
    return np.array([before, after, after - before, balanced[1] - balanced[0]], np.float64)
