"""Softmax regression on soft labels, by a fixed number of preconditioned L-BFGS steps.

The objective is  sum_i w_i logsumexp(W z_i) - <W, moments> + penalty |W|^2 / 2.
Only its first term needs the rows, and it depends on neither the labels nor the penalty. So its
gradient and the L-BFGS history stay valid from one EM iteration to the next.
"""

from collections.abc import Callable
from typing import NamedTuple

from svdjax.arrays import backend
from svdjax.arrays.backend import get_namespace, softmax
from svdjax.arrays.sums import sum_cross_products
from svdjax.arrays.types import Array
from svdjax.estimator.operations import iterate, select
from svdjax.estimator.spaces import Space, compute_logits

HISTORY_SIZE = 5
BIAS_PENALTY = 0.1
"""Keeps the bias of a class without rows finite."""
MAX_PENALTY_CHANGE = 3.0
"""The factor per EM iteration, so that the penalty falls no faster than the labels improve."""


class LogPartition(NamedTuple):
    """sum_i w_i logsumexp(W z_i), with its gradient [c, r + 1] and sum_i w_i p (1 - p) [c]."""

    value: Array
    gradient: Array
    curvature: Array


class SoftmaxState(NamedTuple):
    """The solver's state.

    Attributes:
        head: W [c, r + 1].
        partition: The rows' term at `head`.
        penalty: The L2 penalty.
        steps: [HISTORY_SIZE, c (r + 1)], the latest steps, oldest first.
        changes: The same shape, the change that each made in the gradient of `partition`.
        step_size: 1, or less after a step that was rejected.
    """

    head: Array
    partition: LogPartition
    penalty: Array
    steps: Array
    changes: Array
    step_size: Array


@backend.jit_if_jax
def compute_log_partition(
    features: Array, weights: Array, kernel: Array, bias: Array
) -> LogPartition:
    """Over rows [m, d], with the gradient [c, d + 1] in the features' own coordinates."""
    p, totals = softmax(compute_logits(features, kernel, bias))
    weighted = p * weights[None, :]
    gradient = sum_cross_products(features, weighted)
    squares = get_namespace(p).einsum("cm,cm->c", weighted, p)
    return LogPartition(weights @ totals, gradient, gradient[:, -1] - squares)


def init_softmax(space: Space, moments: Array) -> SoftmaxState:
    """Starts at the head that predicts the class prior, whose gradient needs no pass."""
    xp, sizes = get_namespace(moments), moments[:, -1]
    bias = xp.log((sizes + 0.01) / (sizes + 0.01).mean())[:, None]
    (p, total), count = softmax(bias), sizes.sum()
    gradient = p * moments.sum(axis=0)[None, :]
    partition = LogPartition(count * total[0], gradient, count * (p * (1 - p))[:, 0])
    head = xp.concatenate([0 * moments[:, :-1], bias], axis=1)
    history = xp.zeros((HISTORY_SIZE, head.size), head.dtype)
    penalty = (space.variances > 0).sum().astype(head.dtype) + 1
    return SoftmaxState(head, partition, penalty, history, history, xp.ones((), head.dtype))


def compute_variances(space: Space, state: SoftmaxState) -> Array:
    """[c, r + 1], the inverse of a diagonal approximation to the Hessian."""
    xp = get_namespace(state.head)
    variances = xp.concatenate([space.variances, xp.ones(1, state.head.dtype)])
    hessian = abs(state.partition.curvature)[:, None] * variances[None, :]
    return 1 / (hessian + _expand_penalty(state)[None, :])


def update_penalty(space: Space, state: SoftmaxState, information: Array) -> SoftmaxState:
    """One step of MacKay's evidence maximisation: the effective parameters over |W|^2.

    `information` is the fraction of a clean label's Fisher information that a given label holds.
    """
    xp, class_count = get_namespace(state.head), len(state.head)
    hessian = information * abs(state.partition.curvature)[:, None] * space.variances[None, :]
    effective_count = (hessian / (hessian + state.penalty)).sum() * (1 - 1 / class_count)
    optimum = effective_count / ((state.head[:, :-1] ** 2).sum() + 1e-12)
    limits = state.penalty / MAX_PENALTY_CHANGE, state.penalty * MAX_PENALTY_CHANGE
    return state._replace(penalty=xp.clip(optimum, *limits))


def minimize(
    space: Space,
    state: SoftmaxState,
    moments: Array,
    evaluate: Callable[[Array], LogPartition],
    step_count: int,
) -> SoftmaxState:
    """Takes `step_count` steps, each with one call of `evaluate`. An uphill step is rejected."""
    xp, penalty = get_namespace(moments), _expand_penalty(state)[None, :]

    def take_step(state: SoftmaxState) -> SoftmaxState:
        gradient = state.partition.gradient - moments + penalty * state.head
        step = -state.step_size * _solve_newton(space, state, gradient)
        partition = evaluate(state.head + step)
        change = partition.gradient - state.partition.gradient
        rise = partition.value - state.partition.value
        rise += xp.vdot(step, penalty * (state.head + step / 2) - moments)
        # The objective is convex, so a slope that is still negative proves a fall below rounding.
        is_accepted = (rise < 0) | (xp.vdot(step, gradient + change + penalty * step) <= 0)
        accepted = state.head + step, partition, xp.ones_like(state.step_size)
        head, partition, step_size = select(
            is_accepted, accepted, (state.head, state.partition, 0.5 * state.step_size)
        )
        steps = xp.concatenate([state.steps[1:], step.reshape(1, -1)])
        changes = xp.concatenate([state.changes[1:], change.reshape(1, -1)])
        return SoftmaxState(head, partition, state.penalty, steps, changes, step_size)

    return iterate(take_step, state, step_count)


def compute_loo_logits(logits: Array, targets: Array, variances: Array, norms: Array) -> Array:
    """Logits [c, m] less one Newton step on each row's own loss (Rad and Maleki, 2020).

    Args:
        logits: [c, m], in-sample.
        targets: [c, m], the soft labels that were fitted.
        variances: [c], the posterior variance of each logit at a typical row.
        norms: [m], each row's weight times its relative norm.
    """
    residuals = softmax(logits)[0] - targets
    residuals *= variances[:, None]
    residuals *= norms[None, :]
    residuals += logits
    return residuals


def _expand_penalty(state: SoftmaxState) -> Array:
    xp, width = get_namespace(state.head), state.head.shape[1]
    return xp.where(xp.arange(width) < width - 1, state.penalty, BIAS_PENALTY)


def _solve_newton(space: Space, state: SoftmaxState, gradient: Array) -> Array:
    """The L-BFGS inverse Hessian times `gradient`, with each loop as one triangular system.

    The initial Hessian is diagonal once each class's features are centred on the mean of its
    uncertain rows.
    """
    xp, (_, sums, curvature) = get_namespace(gradient), state.partition
    sizes, variances = abs(sums[:, -1:]) + 1, compute_variances(space, state)
    means = sums[:, :-1] * (xp.sqrt(abs(curvature)[:, None] / sizes + 1e-12) / sizes)

    def precondition(vector: Array) -> Array:
        vector = vector.reshape(gradient.shape)
        kernel = (vector[:, :-1] - means * vector[:, -1:]) * variances[:, :-1]
        bias = vector[:, -1:] * variances[:, -1:] - (means * kernel).sum(axis=1, keepdims=True)
        return xp.concatenate([kernel, bias], axis=1).ravel()

    steps = state.steps
    penalized = steps.reshape(-1, *gradient.shape) * _expand_penalty(state)[None, None, :]
    changes = state.changes + penalized.reshape(steps.shape)
    products = steps @ changes.T
    # Pairs that are empty, or lost in rounding, get no weight.
    is_valid = xp.diagonal(products) > 1e-8 * sizes.sum()
    diagonal = xp.where(is_valid, xp.diagonal(products), 1)
    order = xp.arange(HISTORY_SIZE)
    is_used = is_valid[:, None] & is_valid[None, :] & (order[:, None] < order[None, :])
    inverse = xp.linalg.inv(products * is_used + xp.diag(diagonal)) * is_valid[:, None]
    first = inverse @ (steps @ gradient.ravel())
    scale = diagonal[-1] / xp.where(is_valid[-1], changes[-1] @ precondition(changes[-1]), 3)
    direction = scale * precondition(gradient.ravel() - first @ changes)
    second = (diagonal * first - changes @ direction) @ inverse
    return (direction + second @ steps).reshape(gradient.shape)
