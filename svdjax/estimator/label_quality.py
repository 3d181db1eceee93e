"""The label quality score and the flags of each row, from its out-of-sample probabilities."""

from typing import NamedTuple

from svdjax.arrays.backend import get_namespace
from svdjax.arrays.types import Array
from svdjax.estimator.operations import reduce_max
from svdjax.estimator.transition import NoiseModel, compute_noise_rates

INSTANCE_NOISE_ODDS = 0.05, 0.25
"""The least and the greatest prior odds of instance-dependent noise, for a label that ties with
another class. Greater odds would flag rows for no more than the features' weakness."""
CONFIDENT = 0.8
"""A label that the features give this probability is no suspect, however common it is."""


class RowScores(NamedTuple):
    """Each field is [m].

    Attributes:
        label_quality: The probability that the true class is among the row's labels.
        is_contested: Whether the features favour another class, relative to its frequency.
        best_label: The likeliest of the row's labels.
        alternative_label: The likeliest of the other classes.
        consensus: The likeliest class.
        confidence: Its probability.
    """

    label_quality: Array
    is_contested: Array
    best_label: Array
    alternative_label: Array
    consensus: Array
    confidence: Array


def estimate_instance_noise_odds(noise: NoiseModel, uncertainty: Array) -> Array:
    """They grow with the noise that the labels show, as far as `uncertainty` leaves room.

    They fall with the classes' imbalance, since a rare class's correct labels are unlikely too.
    """
    xp, (minimum, limit) = get_namespace(noise), INSTANCE_NOISE_ODDS
    rate = compute_noise_rates(noise) @ noise.weights
    odds = xp.clip(minimum + xp.minimum(4 * (rate - 0.02), uncertainty - rate), minimum, limit)
    return odds * xp.exp(xp.log(len(noise.frequencies) * noise.frequencies).mean())


def score_rows(
    probabilities: Array, posterior: Array, is_given: Array, frequencies: Array, odds: Array | int
) -> RowScores:
    """Scores each row's labels.

    Args:
        probabilities: [c, m], P(class | features), out-of-sample.
        posterior: [c, m], P(class | features, labels).
        is_given: [c, m], the row's labels.
        frequencies: [c], of the labels.
        odds: `estimate_instance_noise_odds`.
    """
    xp, given_posterior = get_namespace(probabilities, is_given), posterior * is_given
    support, correct = (probabilities * is_given).sum(axis=0), given_posterior.sum(axis=0)

    def compute_ratio(values: Array) -> Array:
        own = values * is_given
        return reduce_max(values - own) / (reduce_max(own) + 1e-30)

    error_odds = odds * xp.maximum(1 - support, 0) * xp.sqrt(compute_ratio(probabilities) + 1e-30)
    return RowScores(
        correct / (1 + correct * error_odds),
        (compute_ratio(probabilities / frequencies[:, None]) > 1) & (support < CONFIDENT),
        given_posterior.argmax(axis=0),
        xp.where(is_given, -1, posterior).argmax(axis=0),
        posterior.argmax(axis=0),
        reduce_max(posterior),
    )


def count_labels(posterior: Array, is_given: Array, weights: Array) -> tuple[Array, Array]:
    """The expected weight [c, c] of class k's rows with label j, and [c] of all its rows."""
    weighted = posterior * weights[None, :]
    return weighted @ is_given.T.astype(weighted.dtype), weighted.sum(axis=1)
