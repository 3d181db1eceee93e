"""What the features' distribution shows about the classes, where the labels cannot.

Instance-dependent noise makes labels look like those of classes that overlap. But overlapping
classes have many rows near their boundaries. A density gap shows where a boundary belongs, and how
few of the errors can be overlap.
"""

from typing import NamedTuple

import numpy as np

from svdjax.arrays.backend import get_namespace, softmax
from svdjax.arrays.labels import expand_labels
from svdjax.arrays.types import Array
from svdjax.estimator.operations import iterate, normalize, reduce_max
from svdjax.estimator.stacking import match_class_prior

MIXTURE_STEPS = 6
PRIOR_ROWS = 20
"""The pseudo-counts in each row of the mixture's transition matrix, four fifths on its diagonal."""
NO_GAP_MASS = 0.16
"""`measure_boundary_mass` of scores with a normal distribution, which have no gap."""
MIN_GAP_DEPTH = 0.1
"""A mixture lowers the boundary mass by this fraction even where the classes overlap."""
GAP_BUDGET = 16.0
"""The accuracy that may be risked for each row that the mixture takes off a boundary in a gap."""
NOISE_BUDGET = 0.01
"""Times the squared noise rate, the accuracy that the stack may have lost to noisy labels."""
MAX_CONCENTRATION = 4.0
"""One class's reduction in boundary mass counts for about this many times the mean at most."""
DIVERGENCE_COST = 0.02
"""A nat of KL divergence counts as this loss of accuracy, so that probabilities are kept too."""
MIN_RECOVERED = 0.03
"""A misspecified learner lets the noise model move this fraction of clean rows to rarer classes."""
MIN_ROWS = 1500
"""With this many rows, that evidence counts half."""
MAX_EXTRAPOLATION = 8.0
"""For each row that the transition matrix moves to a common label, this many may be hidden."""
TEMPERATURE_FACTORS = np.geomspace(1, 32, 6)


class Correction(NamedTuple):
    """The new logits are scale * stack + mixing @ discriminant + offset."""

    scale: Array
    mixing: Array  # [c, c].
    offset: Array  # [c].


def fit_mixture(
    scores: Array, labels: Array, posterior: Array, weights: Array
) -> tuple[Array, ...]:
    """A Gaussian mixture with one covariance, tied to the labels by a full transition matrix.

    Args:
        scores: [c, h], out-of-sample.
        labels: [c, h], label distributions.
        posterior: [c, h], the soft labels to start from.
        weights: [h].

    Returns:
        The kernel [c, c] and bias [c] that map scores to the mixture's logits.
    """
    xp, count, class_count = get_namespace(scores), weights.sum(), len(scores)
    mean = scores @ weights / count
    scores = scores - mean[:, None]
    covariance = (scores * weights[None, :]) @ scores.T / count
    identity, frequencies = xp.eye(class_count, dtype=scores.dtype), normalize(labels @ weights)
    pseudo_counts = PRIOR_ROWS * (0.8 * identity + 0.2 * frequencies[None, :])
    shrinkage = 1 + (0.02 + class_count / count) * identity
    jitter = (1e-4 * xp.trace(covariance) / class_count + 1e-12) * identity

    def run_m_step(posterior: Array) -> tuple[Array, Array, Array]:
        weighted = posterior * weights[None, :]
        sizes = weighted.sum(axis=1) + 1e-3
        means = weighted @ scores.T / sizes[:, None]
        within = covariance - (means.T * (sizes / count)[None, :]) @ means
        kernel = xp.linalg.solve(within * shrinkage + jitter, means.T).T
        bias = xp.log(sizes / count) - (kernel * means).sum(axis=1) / 2
        return kernel, bias, normalize(weighted @ labels.T + pseudo_counts, axis=1)

    def update(posterior: Array) -> Array:
        kernel, bias, transition = run_m_step(posterior)
        joint = softmax(kernel @ scores + bias[:, None])[0] * (transition @ labels + 1e-6)
        return normalize(joint)

    posterior = iterate(update, 0.9 * posterior + 0.1 * frequencies[:, None], MIXTURE_STEPS)
    kernel, bias, _ = run_m_step(posterior)
    return kernel, bias - kernel @ mean


def measure_spread(logits: Array, weights: Array) -> Array:
    """The root mean square of logits [c, h], less the mean of each class and of each row."""
    logits = logits - (logits @ weights / weights.sum())[:, None]
    squares = ((logits - logits.mean(axis=0, keepdims=True)) ** 2).mean(axis=0)
    return get_namespace(logits).sqrt(squares @ weights / weights.sum() + 1e-12)


def assign_classes(logits: Array, weights: Array) -> Array:
    """The one-hot argmax of logits [c, h], smoothed so that it has a gradient."""
    return softmax(logits * (20 / measure_spread(logits, weights)))[0]


def measure_boundary_mass(logits: Array, weights: Array) -> Array:
    """[c], the fraction of each class within about a fifth of its mean margin of a boundary."""
    xp = get_namespace(logits)
    is_top = expand_labels(logits.argmax(axis=0), len(logits), bool)
    margins = reduce_max(logits) - reduce_max(xp.where(is_top, -1e30, logits))
    members = assign_classes(logits, weights)
    sizes = members @ weights
    typical = (members @ (weights * margins) / (sizes + 1e-6)) @ members + 1e-6
    near = xp.exp(xp.maximum(-0.5 * (margins / (0.2 * typical)) ** 2, -40))
    # A gap needs more than a handful of rows on each side.
    support = xp.minimum(sizes, weights.sum() - sizes)
    return (support * (members @ (weights * near)) / (sizes + 1e-6) + 5 * NO_GAP_MASS) / (
        support + 5
    )


def measure_relative_mass(logits: Array, weights: Array, strength: Array) -> Array:
    """[c], from 0 for a class in a gap to 1 for one in none, or if `strength` is 0."""
    xp = get_namespace(logits)
    mass = measure_boundary_mass(logits, weights)
    return xp.minimum(mass / NO_GAP_MASS + xp.maximum(1 - strength, 0), 1)


def measure_continuity(
    kernel: Array, features: Array, discreteness: Array | int, scores: Array, weights: Array
) -> Array:
    """1 for continuous features [h, d], and 0 if a few discrete columns make the scores' variance.

    Rows that share a category form a cluster whatever their outcomes are, so it shows no noise.
    The scores [c, h] are those of `kernel` [c, d].
    """
    xp, fractions = get_namespace(scores), normalize(weights)
    variances = xp.einsum("m,md,md->d", fractions, features, features) - (fractions @ features) ** 2
    discrete = xp.sqrt(((kernel.var(axis=0) * variances * discreteness) ** 2).sum() + 1e-30)
    return xp.maximum(1 - 4 * discrete / measure_spread(scores, weights) ** 2, 0) ** 2


def estimate_correction(
    logits: Array,
    scores: Array,
    labels: Array,
    posterior: Array,
    weights: Array,
    strength: Array,
    has_features: Array | bool = True,
) -> Correction:
    """Moves the stack toward the mixture, and sharpens it, as far as the evidence supports.

    Were the labels clean, a step of length t would cost about t^2 of the accuracy that the full
    step costs, which the stack's own probabilities predict. If they are not, it gains in proportion
    to t. Each step is the longest whose cost stays within a budget, which is 0 without evidence.

    Args:
        logits: [c, h], the stack's out-of-sample logits.
        scores: [c, h], those of a discriminant.
        labels: [c, h], label distributions.
        posterior: [c, h], the soft labels.
        weights: [h].
        strength: `Settings.geometry`, times the fraction of `scores` that continuous columns make.
        has_features: If not, `scores` mean nothing, and the logits are only sharpened.
    """
    xp, class_count, count = get_namespace(logits), len(logits), weights.sum()
    p, totals = softmax(logits)
    predicted, fractions = assign_classes(logits, weights), weights / count
    prior, frequencies = (item @ fractions + 1 / count for item in (posterior, labels))

    def measure_cost(other: Array) -> Array:
        errors = (p * (predicted - assign_classes(other, weights))).sum(axis=0)
        divergences = (p * (logits - other)).sum(axis=0) - totals + softmax(other)[1]
        return xp.maximum(
            xp.maximum(errors @ fractions, DIVERGENCE_COST * divergences @ fractions), 1e-6
        )

    def limit_step(budget: Array, cost: Array) -> Array:
        step = xp.sqrt(xp.clip(strength * budget / cost, 1e-12, 1))
        return has_features * xp.minimum(strength, 1) * step

    kernel, bias = fit_mixture(scores, labels, (posterior + predicted) / 2, weights)
    mixture = kernel @ scores + bias[:, None]
    factor = xp.sqrt(
        (logits.var(axis=0) @ fractions + 1e-12) / (mixture.var(axis=0) @ fractions + 1e-12)
    )
    mixture = factor * mixture
    # A common class has few rows near its boundary, gap or not, so the prior is taken out.
    both = logits - xp.log(prior)[:, None], mixture - factor * xp.log(prior)[:, None]
    mass, mixture_mass = (measure_boundary_mass(item, weights) for item in both)
    shift = _constrain_sizes(mixture, predicted @ fractions + 1 / count, weights)
    mixture += shift[:, None]
    cost = measure_cost(mixture)

    # One kind of evidence is a gap around a class that the mixture's boundaries lie in, and the
    # stack's do not. Few rows show one by chance, but those then cross the boundaries both ways.
    depth = xp.maximum(1 - MIN_GAP_DEPTH - mixture_mass / NO_GAP_MASS, 0)
    reduction = mass - mixture_mass
    reduction = xp.minimum(reduction, MAX_CONCENTRATION * reduction.mean() + 0.02) - cost / 3
    changes = assign_classes(mixture, weights) - predicted
    mcnemar = ((changes @ weights) ** 2 / (abs(changes) @ weights + 1)).mean()
    gap_budget = GAP_BUDGET * xp.maximum((depth**2 * reduction).mean(), 0)
    gap_budget *= xp.clip((mcnemar - 2) / 4, 0, 1)
    # The other is noise that is seen to move rows into common labels, since more of it is hidden.
    recovered = xp.maximum(xp.minimum(prior, 1 / class_count) - frequencies, 0).sum()
    excess = count * xp.maximum(recovered - MIN_RECOVERED, 0)
    budget = gap_budget + excess / (count + MIN_ROWS + PRIOR_ROWS * class_count**2)
    rate = 1 - (posterior * labels).sum(axis=0) @ fractions
    step = limit_step(budget + NOISE_BUDGET * rate**2, cost)
    # The mixture has c^2 parameters, which few rows do not determine.
    step = xp.minimum(step, 1 / (1 + (class_count**2 / count) ** 2))

    unexplained = xp.clip((1 - reduce_max(p) @ fractions) / (rate + 1e-3) - 1, 0, 1)
    drift = MAX_EXTRAPOLATION * unexplained * xp.log(prior / frequencies)
    drift = _clip_between(drift, 0, -xp.log(prior * class_count))
    drift *= limit_step(excess / (count + MIN_ROWS), measure_cost(logits + drift[:, None]))

    moved = logits + step * (mixture - logits) + drift[:, None]
    sharpening = _estimate_sharpening(moved, prior, weights, strength)
    offset = step * (factor * bias + shift) + drift
    return Correction(*(sharpening * item for item in (1 - step, step * factor * kernel, offset)))


def _constrain_sizes(logits: Array, before: Array, weights: Array) -> Array:
    """The offset [c] under which each predicted class has a size between `before` and the mean.

    Annotators and rules fall back on common classes, so only a move toward the mean is credible.
    """
    sharpness = 10 / measure_spread(logits, weights)
    sizes = (softmax(sharpness * logits)[0] @ weights + 1) / weights.sum()
    allowed = normalize(_clip_between(sizes, before, 1 / len(logits)))
    return match_class_prior(sharpness * logits, weights, allowed, 10) / sharpness


def _estimate_sharpening(logits: Array, prior: Array, weights: Array, strength: Array) -> Array:
    """The factor on the logits after which overlap explains all of their uncertainty.

    On separate clusters, an uncertain classifier with clean labels is as likely as a certain one
    with noisy labels. Normal classes of relative boundary mass m err on about 0.2 m^2 of their
    rows, and the limit rises to 1 as the gap closes.
    """
    xp, factors = get_namespace(logits), TEMPERATURE_FACTORS.astype(logits.dtype)
    mass = measure_relative_mass(logits - xp.log(prior)[:, None], weights, strength)
    limit = (0.1 * mass**2 + mass**6) @ prior
    certainty = reduce_max(softmax(factors[:, None, None] * logits[None])[0], axis=1)
    errors = 1 - certainty @ weights / weights.sum()
    excess = xp.log(xp.maximum(errors, 1e-6) / limit)
    crossed = xp.clip(excess[:-1] / (excess[:-1] - excess[1:] + 1e-6), 0, 1)
    return factors[1] ** crossed.sum()


def _clip_between(values: Array, first: Array | float, second: Array | float) -> Array:
    xp = get_namespace(values)
    return xp.clip(values, xp.minimum(first, second), xp.maximum(first, second))
