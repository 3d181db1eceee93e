"""The label-noise model, for single labels, candidate sets and label distributions alike.

A row of class k gets label j with probability T[k, j]. Further candidates are drawn by their
frequency f, so a label distribution a has the likelihood ratio sum_j a_j T[k, j] / f[j].
T is a mixture of the identity and of three kinds of noise: uniform labels, labels drawn by their
frequency, and the confusions that anchor points show.
"""

from typing import NamedTuple

from svdjax.arrays.backend import get_namespace
from svdjax.arrays.labels import expand_labels, multiply_labels
from svdjax.arrays.types import Array
from svdjax.estimator.operations import combine, normalize

MIN_LIKELIHOOD = 1e-4
"""Bounds the influence of one row."""
MIN_CONFUSION = 0.1
"""A confusion fades out around this fraction of the correct label's rate. Less is overlap."""
MAX_RARITY = 6
"""A label that is this many times rarer than the mean is penalised as if it were no rarer."""


class NoiseModel(NamedTuple):
    """The parameters of T.

    Attributes:
        frequencies: f [c].
        confusions: [c, c], row-stochastic.
        weights: [4], the mixture weights of the identity, of uniform labels, of labels by
            frequency and of `confusions`.
    """

    frequencies: Array
    confusions: Array
    weights: Array


class AnchorCounts(NamedTuple):
    """The labels of rows whose class is nearly certain, which show noise and not overlap.

    Attributes:
        counts: [c, c], the weight of class k's anchors that have label j, at [k, j].
        squares: [c], the sum of their squared weights.
    """

    counts: Array
    squares: Array


def build_components(noise: NoiseModel) -> Array:
    """[4, c, c]: the identity, and the transition matrix of each kind of noise."""
    xp, ones = get_namespace(noise), 0 * noise.confusions + 1
    identity = xp.eye(len(ones), dtype=ones.dtype)
    return xp.stack([identity, ones / len(ones), ones * noise.frequencies[None], noise.confusions])


def build_transition(noise: NoiseModel) -> Array:
    """T [c, c]."""
    return combine(noise.weights, build_components(noise))


def compute_likelihood(labels: Array, transition: Array, frequencies: Array) -> Array:
    """P(labels | class) / P(labels), [..., c, m], for T [..., c, c] and labels [m] or [c, m]."""
    ratios = transition / frequencies.reshape(*[1] * (transition.ndim - 1), -1)
    return multiply_labels((1 - MIN_LIKELIHOOD) * ratios, labels) + MIN_LIKELIHOOD


def compute_posterior(
    probabilities: Array, labels: Array, transition: Array, frequencies: Array
) -> Array:
    """P(class | features, labels) [c, m], from P(class | features) [c, m] and T [c, c].

    Examples:
        >>> import numpy as np
        >>> matrix, uniform = np.array([[0.75, 0.25], [0.25, 0.75]]), np.full(2, 0.5)
        >>> compute_posterior(uniform[:, None], np.array([1]), matrix, uniform).round(3).tolist()
        [[0.25], [0.75]]
    """
    return normalize(probabilities * compute_likelihood(labels, transition, frequencies))


def compute_noise_rates(noise: NoiseModel) -> Array:
    """[4], the noise rate that the penalty charges for a unit of each mixture weight.

    Errors in a rare class move its boundary far more than their number suggests, so classes count
    by the square root of their size. A few uniform labels can be most of a rare label's rows.
    """
    xp, f = get_namespace(noise), noise.frequencies
    importance, class_count = normalize(xp.sqrt(f)), len(f)
    false_positive_rate = importance @ xp.minimum((1 - f) / (class_count * f), MAX_RARITY)
    uniform = xp.maximum(1 - 1 / class_count, false_positive_rate)
    confused = 1 - importance @ xp.diagonal(noise.confusions)
    return xp.stack([0 * uniform, uniform, 1 - importance @ f, confused])


def count_anchors(probabilities: Array, labels: Array, weights: Array) -> AnchorCounts:
    """Counts each row for class k with the weight p_k^4, so that the most confident rows dominate.

    The probabilities [c, m] must be out-of-sample. Rows with several candidates do not count.
    """
    xp = get_namespace(probabilities, labels)
    if labels.ndim == 2:
        weights = weights * (labels.max(axis=0) > 0.5)
    anchors = xp.maximum(probabilities, 0.01)  # The eighth power is then still a normal number.
    anchors *= anchors
    anchors *= anchors
    anchors *= weights[None, :]
    counts = anchors @ expand_labels(labels, len(anchors), anchors.dtype).T
    return AnchorCounts(counts, xp.einsum("cm,cm->c", anchors, anchors))


def estimate_confusions(anchors: AnchorCounts) -> Array:
    """The identity plus the confusions that stand out from uniform noise, [c, c].

    Each is weighted by the posterior probability that it is real, from its likelihood ratio
    against the rate that the others share and prior odds of 1 / c^2. None may exceed the diagonal.
    """
    xp, class_count = get_namespace(anchors), len(anchors.counts)
    totals = anchors.counts.sum(axis=1, keepdims=True) + 1e-12
    sizes = totals**2 / (anchors.squares[:, None] + 1e-20)
    rates, identity = anchors.counts / totals, xp.eye(class_count, dtype=totals.dtype)
    correct, is_real = xp.diagonal(rates)[:, None], 0 * rates
    for _ in range(2):
        background = sizes * (1 - identity) * (1 - is_real)
        floor = ((background * rates).sum() + 0.5) / (background.sum() + 1)
        high = xp.clip(rates, floor, 1 - 1e-6)
        divergence = high * xp.log(high / floor) + (1 - high) * xp.log((1 - high) / (1 - floor))
        log_odds = sizes * divergence - 2 * xp.log(xp.asarray(class_count, rates.dtype)) - 1
        is_real = (1 + xp.tanh(log_odds)) / 2 * (1 - identity)
    excess = is_real * xp.maximum(xp.minimum(rates, correct) - floor, 0)
    excess *= xp.clip(excess / (MIN_CONFUSION * correct + 1e-9) - 0.5, 0, 1)
    # Two classes whose anchors have the same labels overlap, so neither's label is an error.
    similarity = rates * rates.T / (correct * correct.T + 1e-9)
    excess *= xp.clip(2 - 2.5 * similarity, 0, 1)
    return normalize(excess + identity * xp.maximum(correct - floor, 1e-6), axis=1)
