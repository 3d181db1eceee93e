"""Stacking: the learners' weights and the amount of noise that make the given labels likeliest.

The learners' logits are out-of-sample. In-sample, the noise would come out as 0 and the most
flexible learner would get all of the weight.
"""

from typing import NamedTuple

import numpy as np

from svdjax.arrays import checks
from svdjax.arrays.backend import get_namespace, softmax
from svdjax.arrays.types import Array, ArrayLike
from svdjax.estimator import transition
from svdjax.estimator.operations import combine, iterate, reduce_max, select

STEP_SIZES = (0.2, 1.0, 2.5)
"""The line search tries these multiples of the Newton step side by side, and one step of
coordinate descent, which makes progress where the bounds spoil the others."""
MIN_GAIN = 0.01
"""In nats. A step that gains less is not taken, which ends the search."""
ACTIVE_SET_ROUNDS = 3
SMOOTHING_ROWS = 0.3
"""Pseudo-observations of a uniformly random class, which keep the probabilities from 0 and 1."""
WEIGHT_PRECISION = 0.05
"""Of a normal prior with mean 0 on each stacking weight, which keeps it finite."""


class StackingProblem(NamedTuple):
    """h rows on which the e stacking weights and s noise weights are fitted.

    Attributes:
        logits: [e, c, h], each learner's out-of-sample logits. The last is the log class prior,
            whose weight may be negative.
        likelihoods: [s, c, h], of the labels under each component of the transition matrix.
        weights: [h], the sample weights.
        noise_penalties: [s], in nats for a unit of each noise weight.
    """

    logits: Array
    likelihoods: Array
    weights: Array
    noise_penalties: Array


def build_problem(
    logits: Array,
    labels: Array,
    weights: Array,
    noise: transition.NoiseModel,
    penalty: Array | float,
) -> StackingProblem:
    """For channels [e, c, h], labels [h] or [c, h], and a penalty in nats for a noise rate of 1."""
    components = transition.build_components(noise)
    likelihoods = transition.compute_likelihood(labels, components, noise.frequencies)
    rates = transition.compute_noise_rates(noise)
    return StackingProblem(logits, likelihoods, weights, penalty * rates)


def fit_weights(
    problem: StackingProblem, point: Array, is_free: Array, step_count: int
) -> tuple[Array, Array]:
    """Maximises the penalised log-likelihood by projected Gauss-Newton steps.

    Args:
        problem: The rows.
        point: [e + s], the stacking weights and then the noise weights to start from.
        is_free: [e + s], which of them may change.
        step_count: The number of steps.

    Returns:
        The new point and its objective. The noise weights are at least 0 and sum to 1.
    """
    logits, likelihoods, weights, noise_penalties = problem
    xp, count, dtype = get_namespace(logits, point), len(logits), logits.dtype
    position = np.arange(len(point))
    is_noise = (position >= count).astype(dtype)
    lower = np.where(position == count - 1, -np.inf, 0).astype(dtype)
    precision = WEIGHT_PRECISION * (1 - is_noise)
    smoothing = SMOOTHING_ROWS * weights / weights.sum()
    slope = xp.concatenate([logits.mean(axis=1) @ smoothing, -noise_penalties])
    constraint = 10 * weights.sum() * np.outer(is_noise, is_noise)
    step_sizes = np.array(STEP_SIZES, dtype)[:, None]

    def evaluate(points: Array) -> tuple[Array, Array, Array, Array]:
        p, totals = softmax(combine(points[:, :count], logits))
        likelihood = combine(points[:, count:], likelihoods)
        evidence = xp.einsum("kch,kch->kh", p, likelihood)
        values = xp.log(evidence) @ weights - totals @ smoothing
        return values + points @ slope - points**2 @ precision / 2, p, likelihood, evidence

    def take_step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        point, value, p, likelihood, evidence = state
        ratios = p / evidence[None, :]
        expected = xp.einsum("ech,ch->eh", logits, p)
        by_noise = xp.einsum("sch,ch->sh", likelihoods, ratios)
        by_logits = xp.einsum("ech,ch->eh", logits, ratios * likelihood) - expected
        scores = xp.concatenate([by_logits, by_noise - 1])
        # This Lagrange multiplier, and `constraint`, keep the sum of the noise weights at 1.
        multiplier = 0 * noise_penalties - noise_penalties @ point[count:]
        gradient = scores @ weights + slope - precision * point
        gradient -= xp.concatenate([expected @ smoothing, multiplier])
        # The outer product of the scores approximates the Fisher information (BHHH).
        information = (scores * weights[None, :]) @ scores.T
        information += xp.diag(3e-4 * xp.diagonal(information) + precision + is_noise)
        step = _solve_bounded(information + constraint, gradient, lower - point, is_free)
        single = xp.maximum(gradient / xp.diagonal(information), lower - point) * is_free
        single *= position == (single * gradient).argmax()
        steps = xp.concatenate([step_sizes * step[None, :], single[None]])
        points = xp.maximum(point[None, :] + steps, lower[None, :])
        points = points / (1 + is_noise[None, :] * (points @ is_noise - 1 + 1e-6)[:, None])
        trials = points, *evaluate(points)
        best = trials[1].argmax()
        return select(
            trials[1][best] > value + MIN_GAIN, tuple(item[best] for item in trials), state
        )

    start = point, *(item[0] for item in evaluate(point[None]))
    point, value, *_ = iterate(take_step, start, step_count)
    return point, value


def _solve_bounded(hessian: Array, gradient: Array, lower: Array, is_free: Array) -> Array:
    """The Newton step with step >= `lower` [k] <= 0, by an active-set method of fixed length.

    Each round binds the variable that the step would take out of bounds soonest.
    """
    xp = get_namespace(hessian)
    is_bound, lower = ~is_free | ((lower >= 0) & (gradient < 0)), xp.maximum(lower, -1e6) * is_free
    identity, position = xp.eye(len(lower), dtype=hessian.dtype), xp.arange(len(lower))

    def solve(is_bound: Array) -> Array:
        system = xp.where(is_bound[:, None], identity, hessian)
        return xp.where(
            is_bound, lower, xp.linalg.solve(system, xp.where(is_bound, lower, gradient))
        )

    def bind(state: tuple[Array, Array]) -> tuple[Array, Array]:
        step, is_bound = state
        overshoot = xp.where(is_bound, 0, step / (lower - 1e-3))
        is_outside = (step < lower) & ((position == overshoot.argmax()) | (lower >= 0))
        if xp is np and not is_outside.any():
            return state
        return solve(is_bound | is_outside), is_bound | is_outside

    return iterate(bind, (solve(is_bound), is_bound), ACTIVE_SET_ROUNDS)[0]


def validate_class_prior(prior: ArrayLike | None, class_count: int) -> Array | None:
    """Class fractions [c] that sum to 1, from fractions, counts or "uniform"; or None."""
    if prior is None:
        return None
    if isinstance(prior, str) and prior == "uniform":
        prior = np.ones(class_count)
    sizes = checks.validate_range(prior, "class_prior", 0, ndim=1)
    if len(sizes) != class_count or not (checks.is_traced(sizes) or sizes.any()):
        raise ValueError(
            f"class_prior must have an entry for each of the {class_count} classes, not all 0, but "
            f"is {prior}."
        )
    return sizes / sizes.sum()


def match_class_prior(logits: Array, weights: Array, prior: Array, step_count: int = 100) -> Array:
    """The offset [c] under which the mean probabilities of logits [c, h] equal `prior`.

    It is found by Sinkhorn scaling. A class whose prior is 0 gets an offset of about -40.
    """
    xp, p = get_namespace(logits, prior), softmax(logits)[0]
    weights = weights / weights.sum()

    def rescale(factors: Array) -> Array:
        factors = prior / (p @ (weights / (factors @ p)))
        return factors / reduce_max(factors) + 1e-18

    return xp.log(iterate(rescale, 1 + 0 * p[:, 0], step_count))
