"""Losses for wrong and ambiguous labels, in Optax's conventions. See docs/training.md.

Each takes logits [..., c] and returns one value for each example, shape [...], in float32 or wider.
Labels are class indices [...] or an array [..., c]. Below, p = softmax(logits) and y is the one-hot
label. An index out of range raises an error, or gives that example NaN under a trace.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from svdjax.arrays import checks
from svdjax.arrays.linalg import divide, matmul
from svdjax.arrays.types import ArrayLike
from svdjax.core.logits import (
    mask_invalid_labels,
    take_class,
    validate_logit_labels,
    validate_logits,
)
from svdjax.core.noise import validate_transition

__all__ = [
    "StatefulLoss",
    "build_early_learning_loss",
    "build_proden_loss",
    "candidate_weights",
    "cross_entropy",
    "early_learning_regularization",
    "forward_corrected_cross_entropy",
    "generalized_cross_entropy",
    "leveraged_weighted_cross_entropy",
    "partial_label_cross_entropy",
    "select_small_losses",
    "symmetric_cross_entropy",
]

MIN_DISAGREEMENT = 1e-4
"""The floor of 1 - t.p in `early_learning_regularization`, which bounds it from below."""

type Loss = Callable[[jax.Array, jax.Array], jax.Array]
"""Maps logits [m, c] and labels to a loss for each example, shape [m]."""


class StatefulLoss(NamedTuple):
    """A loss with a state for each example, which the caller stores, as a pair of pure functions.

    Attributes:
        init: Maps labels [n] or [n, c] and `num_classes` to the initial state, shape [n, ...].
        apply: Maps a batch's logits, labels and rows of the state to its losses and its new rows.
    """

    init: Callable[[jax.Array, int], jax.Array]
    apply: Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


def cross_entropy(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """Computes -sum_j y_j log p_j.

    Args:
        logits: [..., c]. A class of weight 0 may have the logit -inf.
        labels: Class indices [...], or one-hot or soft labels [..., c].

    Examples:
        >>> round(float(cross_entropy(jnp.zeros(4), 2)), 3)
        1.386
    """
    z = validate_logits(logits)
    y = validate_logit_labels(z, labels)
    if y.ndim < z.ndim:
        return -_compute_log_probability(z, y)
    return -jnp.sum(y * jnp.where(jnp.isneginf(z) & (y == 0), 0, jax.nn.log_softmax(z)), axis=-1)


def generalized_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, q: ArrayLike = 0.7
) -> jax.Array:
    """Computes (1 - (y.p)^q) / q (Zhang and Sabuncu, NeurIPS 2018).

    Args:
        logits: [..., c].
        labels: Class indices [...], or one-hot labels or candidate sets [..., c].
        q: From 0, which is the cross-entropy, to 1, which is half the absolute error.

    Examples:
        >>> round(float(generalized_cross_entropy(jnp.zeros(4), 2, q=0.5)), 3)
        1.0
    """
    z, power = validate_logits(logits), _validate_scalar(q, "q", 1)
    log_p = _compute_log_probability(z, validate_logit_labels(z, labels))
    return jnp.where(power == 0, -log_p, -divide(jnp.expm1(power * log_p), power))


def symmetric_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, alpha: ArrayLike = 0.1, beta: ArrayLike = 1.0
) -> jax.Array:
    """Computes -alpha y.log(p) - beta p.log(y), with log(0) = -4 (Wang et al., ICCV 2019).

    Args:
        logits: [..., c].
        labels: Class indices [...], or one-hot or soft labels [..., c], whose logarithm is
            clipped at -4.
        alpha: The weight of the cross-entropy.
        beta: The weight of the reverse cross-entropy.

    Examples:
        >>> round(float(symmetric_cross_entropy(jnp.zeros(4), 2, alpha=0.0)), 3)
        3.0
    """
    z, log_zero = validate_logits(logits), -4.0
    y = validate_logit_labels(z, labels)
    forward = cross_entropy(z, y)
    if y.ndim < z.ndim:
        reverse = log_zero * jnp.expm1(-forward)
    else:
        log_y = jnp.log(jnp.maximum(y.astype(z.dtype), float(np.exp(log_zero))))
        reverse = -jnp.sum(jax.nn.softmax(z) * log_y, axis=-1)
    return _validate_scalar(alpha, "alpha") * forward + _validate_scalar(beta, "beta") * reverse


def forward_corrected_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, transition: ArrayLike
) -> jax.Array:
    """Computes -log(p^T T y), the cross-entropy of the noisy label (Patrini et al., CVPR 2017).

    Args:
        logits: Of the true class, [..., c].
        labels: Class indices [...], or one-hot labels [..., c], which cost a product with T.
        transition: T [c, c], with P(label j | true class k) at [k, j], as in
            `fit_linear_head(...).transition`. A label that no class can produce has the loss 0.

    Examples:
        >>> transition = jnp.array([[0.5, 0.5], [0.0, 1.0]])
        >>> round(float(forward_corrected_cross_entropy(jnp.zeros(2), 0, transition)), 3)
        1.386
    """
    z = validate_logits(logits)
    y, class_count = validate_logit_labels(z, labels), z.shape[-1]
    matrix = checks.as_real_array(transition, "transition")
    if matrix.shape != (class_count, class_count):
        raise ValueError(
            f"transition must have shape {(class_count, class_count)}, got {matrix.shape}."
        )
    if not checks.is_traced(z, matrix):
        validate_transition(matrix)
    columns = jnp.asarray(matrix, z.dtype).T
    if y.ndim == z.ndim:
        return -_compute_log_probability(z, matmul(y.astype(z.dtype), columns))
    log_p = _compute_log_probability(z, jnp.take(columns, y, axis=0, mode="clip"))
    return mask_invalid_labels(-log_p, y, class_count)


def partial_label_cross_entropy(logits: ArrayLike, candidates: ArrayLike) -> jax.Array:
    """Computes -log sum_(j in S) p_j, the classifier-consistent loss (Feng et al., NeurIPS 2020).

    Its gradient is that of PRODEN with the weights of the current logits.

    Args:
        logits: [..., c].
        candidates: S as 0 and 1, [..., c], or class indices [...]. An empty set has the loss 0.

    Examples:
        >>> round(float(partial_label_cross_entropy(jnp.zeros(4), jnp.array([1, 0, 0, 1]))), 3)
        0.693
    """
    z = validate_logits(logits)
    return -_compute_log_probability(z, validate_logit_labels(z, candidates, "candidates"))


def leveraged_weighted_cross_entropy(
    logits: ArrayLike, candidates: ArrayLike, leverage: ArrayLike = 1.0
) -> jax.Array:
    """Computes the leveraged weighted loss in its cross-entropy form (Wen et al., ICML 2021).

    It is -sum_(j in S) w_j log p_j - leverage sum_(j not in S) w_j log(1 - p_j), where w is p
    normalised inside S and outside S. No gradient passes through w.

    Args:
        logits: [..., c].
        candidates: S as 0 and 1, [..., c], or class indices [...].
        leverage: The weight of the classes outside S.

    Examples:
        >>> round(float(leveraged_weighted_cross_entropy(jnp.zeros(2), jnp.array([1, 0]))), 3)
        1.386
    """
    z = validate_logits(logits)
    y = validate_logit_labels(z, candidates, "candidates")
    is_outside, p = ~_expand_candidates(z, y), jax.nn.softmax(z)
    weights = candidate_weights(z, is_outside)
    # 1 - p can round to 0 for one class at most, so there it is summed from the other classes.
    is_dominant = p > 0.9
    outside = -jnp.sum(weights * jnp.log(jnp.where(is_dominant, 1, 1 - p)), axis=-1)
    outside -= weights.sum(axis=-1, where=is_dominant) * _compute_log_probability(z, ~is_dominant)
    inside = cross_entropy(z, candidate_weights(z, y))
    return inside + _validate_scalar(leverage, "leverage") * outside


def candidate_weights(logits: ArrayLike, candidates: ArrayLike) -> jax.Array:
    """Computes the softmax restricted to the candidates: PRODEN's targets (Lv et al., ICML 2020).

    Zero logits give the uniform distribution on the candidates. The result has no gradient.

    Args:
        logits: [..., c].
        candidates: 0 and 1, [..., c], or class indices [...].

    Returns:
        [..., c]. A row sums to 1 however unlikely its candidates are, and to 0 if it has none.

    Examples:
        >>> candidate_weights(jnp.array([[900.0, 0, 0]]), jnp.array([[0, 1, 1]])).tolist()
        [[0.0, 0.5, 0.5]]
    """
    z = jax.lax.stop_gradient(validate_logits(logits))
    y = validate_logit_labels(z, candidates, "candidates")
    weights = jax.nn.softmax(z, where=_expand_candidates(z, y))
    return weights if y.ndim == z.ndim else mask_invalid_labels(weights, y[..., None], z.shape[-1])


def early_learning_regularization(logits: ArrayLike, targets: ArrayLike) -> jax.Array:
    """Computes log(1 - t.p), which holds p near earlier predictions (Liu et al., NeurIPS 2020).

    Args:
        logits: [..., c].
        targets: t [..., c]. No gradient passes through it.

    Returns:
        [...], at least log(1e-4).

    Examples:
        >>> round(float(early_learning_regularization(jnp.zeros(2), jnp.array([0.9, 0.1]))), 3)
        -0.693
    """
    z = validate_logits(logits)
    t = validate_logit_labels(z, targets, "targets")
    if t.shape != z.shape:
        raise ValueError(f"targets must have the shape of logits, {z.shape}, got {t.shape}.")
    disagreement = 1 - _compute_probability(z, jax.lax.stop_gradient(t))
    return jnp.log(jnp.maximum(disagreement, MIN_DISAGREEMENT))


def build_proden_loss() -> StatefulLoss:
    """Builds PRODEN (Lv et al., ICML 2020), whose state is a target [c] for each example.

    The loss is the cross-entropy against the stored target, which starts uniform on the candidates
    and is then replaced by `candidate_weights`.

    Examples:
        >>> proden, candidates = build_proden_loss(), jnp.array([[1, 1, 0]])
        >>> targets = proden.init(candidates, 3)
        >>> loss, targets = proden.apply(jnp.log(jnp.array([[3.0, 1, 4]])), candidates, targets)
        >>> targets.round(2).tolist()
        [[0.75, 0.25, 0.0]]
    """

    def init_targets(candidates: jax.Array, num_classes: int) -> jax.Array:
        return candidate_weights(_init_zeros(candidates, num_classes), candidates)

    def apply_loss(
        logits: jax.Array, candidates: jax.Array, targets: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        return cross_entropy(logits, targets), candidate_weights(logits, candidates)

    return StatefulLoss(init_targets, apply_loss)


def build_early_learning_loss(
    strength: ArrayLike = 3.0, momentum: ArrayLike = 0.7, *, loss: Loss = cross_entropy
) -> StatefulLoss:
    """Builds early-learning regularisation (Liu et al., NeurIPS 2020), with a target [c] as state.

    The target starts at 0 and each visit sets t = momentum t + (1 - momentum) p. The result is
    then loss(logits, labels) + strength log(1 - t.p).

    Args:
        strength: The weight of `early_learning_regularization`.
        momentum: Of the moving average of the predictions, from 0 to 1.
        loss: The loss to regularise.

    Examples:
        >>> elr, labels = build_early_learning_loss(momentum=0.5), jnp.array([1])
        >>> loss, targets = elr.apply(jnp.zeros((1, 2)), labels, elr.init(labels, 2))
        >>> targets.tolist()
        [[0.25, 0.25]]
    """
    weight = _validate_scalar(strength, "strength")
    decay = _validate_scalar(momentum, "momentum", 1)

    def apply_loss(
        logits: jax.Array, labels: jax.Array, targets: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        z = validate_logits(logits)
        if targets.shape != z.shape:
            raise ValueError(f"targets must have the shape {z.shape}, got {targets.shape}.")
        updated = decay * targets + (1 - decay) * jax.nn.softmax(jax.lax.stop_gradient(z))
        return loss(z, labels) + weight * early_learning_regularization(z, updated), updated

    return StatefulLoss(_init_zeros, apply_loss)


def select_small_losses(losses: ArrayLike, keep_fraction: ArrayLike) -> jax.Array:
    """Marks the smallest losses of a batch, for co-teaching (Han et al., NeurIPS 2018).

    Each of two networks trains on the examples that the other selects.

    Args:
        losses: [..., m]. Ties go to the earlier example, and NaN counts as largest.
        keep_fraction: From 0 to 1. It may be traced, so a schedule does not recompile.

    Returns:
        A boolean mask [..., m] with round(keep_fraction m) entries set, and at least one.

    Examples:
        >>> select_small_losses(jnp.array([0.3, 2.0, 0.1, 0.9]), 0.5).tolist()
        [True, False, True, False]
    """
    values = jnp.asarray(checks.as_real_array(losses, "losses"))
    if values.ndim == 0:
        raise ValueError("losses must have shape [..., m], one for each example, got a scalar.")
    fraction = _validate_scalar(keep_fraction, "keep_fraction", 1)
    ranks = jnp.argsort(jnp.argsort(jax.lax.stop_gradient(values), axis=-1), axis=-1)
    return ranks < jnp.maximum(jnp.round(fraction * values.shape[-1]), 1)


def _validate_scalar(value: ArrayLike, name: str, high: float = np.inf) -> jax.Array:
    """Returns a scalar in [0, high]. Under a trace, any other value becomes NaN."""
    checked = checks.validate_range(value, name, 0, high)
    scalar = jnp.asarray(value if isinstance(value, float) else checked)  # Keeps a weak type.
    return jnp.where((scalar >= 0) & (scalar <= high), scalar, jnp.nan)


def _init_zeros(labels: jax.Array, num_classes: int) -> jax.Array:
    return jnp.zeros((len(labels), num_classes), jnp.float32)


def _expand_candidates(logits: jax.Array, labels: jax.Array) -> jax.Array:
    if labels.ndim == logits.ndim:
        return labels != 0
    return jax.nn.one_hot(labels, logits.shape[-1], dtype=bool)


def _compute_probability(logits: jax.Array, weights: jax.Array) -> jax.Array:
    """Returns weights.p with one exponential for each entry. It may underflow."""
    unnormalized = jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True)))
    return jnp.sum(unnormalized * weights, axis=-1) / unnormalized.sum(axis=-1)


@jax.jit
def _compute_log_probability(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns log(y.p) for indices or non-negative weights y, and 0 where all weights are 0."""
    if labels.ndim < logits.ndim:
        return take_class(logits, labels) - jax.nn.logsumexp(logits, axis=-1)
    probability = _compute_probability(logits, labels)
    floor = float(np.sqrt(jnp.finfo(logits.dtype).tiny))  # The gradient divides by its square.
    # Log space is three times slower, so only a batch with an underflow pays for it.
    return jax.lax.cond(
        (probability < floor).any(),
        lambda: _compute_in_log_space(logits, labels),
        lambda: jnp.log(jnp.maximum(probability, floor)),
    )


@jax.checkpoint  # Otherwise the other branch would have to allocate these residuals too.
def _compute_in_log_space(logits: jax.Array, weights: jax.Array) -> jax.Array:
    is_empty = (weights == 0).all(axis=-1, keepdims=True)
    weights = jnp.where(is_empty, 1, weights).astype(logits.dtype)
    log_weights = jnp.log(jnp.where(weights == 0, 1, weights))
    inside = jax.nn.logsumexp(jnp.where(weights == 0, -jnp.inf, logits + log_weights), axis=-1)
    return jnp.where(is_empty[..., 0], 0, inside - jax.nn.logsumexp(logits, axis=-1))
