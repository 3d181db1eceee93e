"""What a new head must preserve of the old one: its class weighting, and its rare classes."""

from typing import NamedTuple

import numpy as np
import scipy.optimize

from svdjax.arrays import backend
from svdjax.fit import HeadFit, HeadWeights
from svdjax.repairs.samples import Sample

MIN_LOGIT_BIAS = 0.25
"""A class whose log odds are raised by less than this was not weighted on purpose."""
MIN_TRUSTED_ROWS = 5
"""A class with fewer trusted rows, and under a tenth of the mean class's, cannot be refitted."""
ARGMAX_SCALE = 30.0
"""On logits with this standard deviation a softmax approximates argmax, and has a gradient."""


class ClassConstraints(NamedTuple):
    """Each field is [c].

    Attributes:
        class_sizes: The estimated number of rows of each true class, plus 1.
        predicted_fractions: How often the original head predicts each class.
        logit_bias: How far its logits lie above those that match the label frequencies. It is 0
            after training without class weights.
        is_upweighted: The classes that it raises, if that is significant for any of them.
        is_rare: The classes that the rows do not determine, which keep their weights.
    """

    class_sizes: np.ndarray
    predicted_fractions: np.ndarray
    logit_bias: np.ndarray
    is_upweighted: np.ndarray
    is_rare: np.ndarray


def infer_constraints(
    sample: Sample, weights: HeadWeights, fit: HeadFit, *, is_trained: bool
) -> ClassConstraints:
    """Reads the constraints from a head's logits and a probe's fit. An untrained head has none."""
    logits, c = sample.compute_logits(weights), sample.class_count
    p = backend.softmax(logits, axis=1)[0]
    # Within a candidate set, the label is taken to follow the head.
    targets = backend.softmax(np.where(sample.is_given, logits, -np.inf), axis=1)[0]
    counts, residuals = targets.sum(axis=0), p - targets
    logit_bias = -match_class_fractions(logits, counts / counts.sum())
    logit_bias -= counts @ logit_bias / counts.sum()
    is_significant = residuals.sum(axis=0) > 3 * np.linalg.norm(residuals, axis=0) + 1
    is_upweighted = logit_bias > MIN_LOGIT_BIAS
    is_upweighted &= is_trained and (is_significant & is_upweighted).any()

    trusted_counts = np.bincount(fit.suggested_label[fit.label_quality >= 0.5], minlength=c)
    is_rare = trusted_counts < min(MIN_TRUSTED_ROWS, trusted_counts.mean() / 10)
    if not fit.noise.verified:  # A class that mostly has another's label may be that class.
        is_rare |= fit.noise.transition.argmax(axis=1) != np.arange(c)
    return ClassConstraints(
        np.bincount(fit.suggested_label, minlength=c) + 1,
        np.bincount(logits.argmax(axis=1), minlength=c) / len(sample),
        logit_bias * is_upweighted.any(),
        is_upweighted,
        is_rare & (is_trained and np.sum(~is_rare) > 1),
    )


def restore_rare_classes(
    is_rare: np.ndarray, new: HeadWeights, old: HeadWeights, sample: Sample
) -> HeadWeights:
    """Returns the new head with the old one's weights for the rare classes, rescaled to match."""
    if not is_rare.any():
        return new
    deviations = [sample.compute_logits(w)[:, ~is_rare].std(axis=1).mean() for w in (new, old)]
    scale = deviations[0] / deviations[1] if min(deviations) > 0 else 1.0
    matrices = [w - w[:, ~is_rare].mean(axis=1, keepdims=True) for w in map(np.vstack, (new, old))]
    merged = np.where(is_rare, scale * matrices[1], matrices[0])
    return merged[:-1], merged[-1]


def compute_upweighting(
    constraints: ClassConstraints, weights: HeadWeights, sample: Sample
) -> np.ndarray:
    """Returns the least offset [c] that predicts each upweighted class as often as before."""
    if not constraints.is_upweighted.any():
        return np.zeros(sample.class_count)
    logits, fractions = sample.compute_logits(weights), constraints.predicted_fractions
    factor = ARGMAX_SCALE / ((logits - logits.mean(axis=0)).std(axis=1).mean() + 1e-6)
    return match_class_fractions(factor * logits, fractions, constraints.is_upweighted) / factor


def match_class_fractions(
    logits: np.ndarray, fractions: np.ndarray, may_rise: np.ndarray | None = None
) -> np.ndarray:
    """Returns the offset [c] under which the mean softmax of logits [m, c] equals `fractions`.

    With the mask `may_rise` [c], only those classes move, and `fractions` are lower bounds. It uses
    L-BFGS, since Sinkhorn scaling is slow on probabilities that are nearly one-hot.
    """
    logits, scale = np.asfortranarray(logits), 1 / np.sqrt(fractions + 1e-6)  # A preconditioner.

    def compute_loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        p, log_totals = backend.softmax(logits + (point * scale).astype(logits.dtype), axis=1)
        value = log_totals.mean(dtype=np.float64) - fractions @ (point * scale)
        return float(value), (p.mean(axis=0, dtype=np.float64) - fractions) * scale

    bounds = None if may_rise is None else [(0, None if is_free else 0) for is_free in may_rise]
    options = {"gtol": 5e-4, "maxfun": 30}
    solution = scipy.optimize.minimize(
        compute_loss, 0 * fractions, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return (solution.x * scale).astype(logits.dtype)
