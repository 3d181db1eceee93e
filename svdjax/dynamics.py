"""Statistics of each example's predictions over training, which expose wrong labels.

The state is a pytree of fixed shapes, updated inside the train step. See docs/training.md.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from svdjax.arrays import checks
from svdjax.arrays.types import ArrayLike
from svdjax.core.logits import take_class, validate_logit_labels, validate_logits

__all__ = [
    "DynamicsState",
    "compute_area_under_margin",
    "compute_mean_confidence",
    "compute_mean_probabilities",
    "count_forgetting_events",
    "init_state",
    "update_state",
]


class DynamicsState(NamedTuple):
    """Sums over the visits to each of n examples.

    Attributes:
        visit_counts: [n].
        margin_sums: [n], of the label's logit less the largest other logit.
        confidence_sums: [n], of the label's probability.
        forgetting_counts: [n], of the changes from a positive margin to any other.
        is_correct: [n], whether the last margin was positive.
        probability_sums: [n, c], or [n, 0] if they are not tracked.
    """

    visit_counts: jax.Array
    margin_sums: jax.Array
    confidence_sums: jax.Array
    forgetting_counts: jax.Array
    is_correct: jax.Array
    probability_sums: jax.Array


def init_state(
    num_examples: int, num_classes: int, *, track_probabilities: bool = True
) -> DynamicsState:
    """Returns the state before any visit.

    Args:
        num_examples: n.
        num_classes: c.
        track_probabilities: Whether to store the 4 n c bytes for `compute_mean_probabilities`. The
            other statistics take 17 n bytes.

    Examples:
        >>> init_state(5, 3).probability_sums.shape
        (5, 3)
    """
    n = checks.validate_integer(num_examples, "num_examples", 1)
    c = checks.validate_integer(num_classes, "num_classes", 2)
    vectors = (jnp.zeros(n, dtype) for dtype in ("int32", "float32", "float32", "int32", "bool"))
    return DynamicsState._make((*vectors, jnp.zeros((n, c * track_probabilities), jnp.float32)))


def update_state(
    state: DynamicsState, indices: ArrayLike, logits: ArrayLike, labels: ArrayLike
) -> DynamicsState:
    """Records one batch. No gradient passes through it.

    Under a trace, a label out of range makes that example's means NaN, and an index of n or more
    makes those of all examples in the batch NaN.

    Args:
        state: From `init_state` or the previous step.
        indices: Each example's row in the data set, shape [...]. A negative index marks padding and
            is ignored. Repeats in one batch all enter the means, and count as correct if all are.
        logits: [..., c].
        labels: Class indices [...], or one-hot labels or candidate sets [..., c]. A set's margin is
            that of its largest logit, and its probability the sum over its classes. A set with no
            class or every class has no margin, so that visit is ignored.

    Examples:
        >>> logits = jnp.array([[2.0, 0.0], [2.0, 0.0]])
        >>> state = update_state(init_state(3, 2), jnp.array([2, 0]), logits, jnp.array([0, 1]))
        >>> compute_area_under_margin(state).tolist()
        [-2.0, nan, 2.0]
    """
    z = validate_logits(logits)
    y, rows = validate_logit_labels(z, labels), checks.as_real_array(indices, "indices")
    n, c = state.probability_sums.shape
    if rows.shape != z.shape[:-1] or rows.dtype.kind not in "iu":
        raise ValueError(
            f"indices must be integers of shape {z.shape[:-1]}, got {rows.dtype} of {rows.shape}."
        )
    if c not in (0, z.shape[-1]):
        raise ValueError(f"logits has shape {z.shape}, but state has num_classes = {c}.")
    if rows.size and not checks.is_traced(z, rows) and (last := int(rows.max())) >= n:
        raise ValueError(f"Found {last} in indices, but state has num_examples = {n}.")
    return _update_state(state, rows, jax.lax.stop_gradient(z), y)


@jax.jit
def _update_state(
    state: DynamicsState, indices: jax.Array, logits: jax.Array, labels: jax.Array
) -> DynamicsState:
    n, c = len(state.visit_counts), logits.shape[-1]
    rows, p = indices.astype(jnp.int32), jax.nn.softmax(logits)
    is_overflow, is_ignored = (rows >= n).any(), rows < 0
    if labels.ndim < logits.ndim:
        is_given = jax.nn.one_hot(labels, c, dtype=bool)
        given, confidence = take_class(logits, labels), take_class(p, labels)
    else:
        is_given = labels != 0
        given = logits.max(axis=-1, where=is_given, initial=-jnp.inf)
        confidence = p.sum(axis=-1, where=is_given)
        is_ignored |= is_given.all(axis=-1) | ~is_given.any(axis=-1)
    margin = given - logits.max(axis=-1, where=~is_given, initial=-jnp.inf)
    rows = jnp.where(is_ignored, n, rows)  # A scatter drops an index that is out of range.

    def add_rows(sums: jax.Array, values: jax.Array) -> jax.Array:
        return sums.at[rows].add(jnp.where(is_overflow, jnp.nan, values).astype(sums.dtype))

    # Repeats of an index write equal or smaller values, so their order has no effect.
    is_forgotten = state.is_correct[rows] & ~(margin > 0)
    return DynamicsState(
        state.visit_counts.at[rows].add(1),
        add_rows(state.margin_sums, margin),
        add_rows(state.confidence_sums, confidence),
        state.forgetting_counts.at[rows].max(state.forgetting_counts[rows] + is_forgotten),
        state.is_correct.at[rows].set(True).at[rows].min(margin > 0),
        add_rows(state.probability_sums, p[..., : state.probability_sums.shape[1]]),
    )


def compute_area_under_margin(state: DynamicsState) -> jax.Array:
    """Computes the mean of z_y - max_(j != y) z_j over the visits (Pleiss et al., NeurIPS 2020).

    Returns:
        [n]. The lowest values mark the likeliest wrong labels. NaN for an example with no visit.

    Examples:
        >>> state = init_state(1, 2)
        >>> for logits in ([3.0, 0.0], [0.0, 1.0]):
        ...     state = update_state(state, 0, logits, 0)
        >>> compute_area_under_margin(state).tolist()
        [1.0]
    """
    return jnp.divide(state.margin_sums, state.visit_counts)


def compute_mean_confidence(state: DynamicsState) -> jax.Array:
    """Computes the label's mean probability over the visits (Swayamdipta et al., EMNLP 2020).

    Returns:
        [n], NaN for an example with no visit.

    Examples:
        >>> compute_mean_confidence(update_state(init_state(1, 2), 0, [1.0, 1.0], 0)).tolist()
        [0.5]
    """
    return jnp.divide(state.confidence_sums, state.visit_counts)


def count_forgetting_events(state: DynamicsState) -> jax.Array:
    """Counts the visits at which a correct prediction became wrong (Toneva et al., ICLR 2019).

    Returns:
        [n], in float32. As in the paper, an example that was never predicted correctly has the
        count infinity. NaN for an example with no visit.

    Examples:
        >>> state = init_state(2, 2)
        >>> for logits in ([[1.0, 0.0], [0.0, 1.0]], [[0.0, 1.0], [0.0, 1.0]]):
        ...     state = update_state(state, [0, 1], logits, [0, 0])
        >>> count_forgetting_events(state).tolist()
        [1.0, inf]
    """
    was_learned = state.is_correct | (state.forgetting_counts > 0)
    counts = jnp.where(was_learned, state.forgetting_counts.astype(jnp.float32), jnp.inf)
    return jnp.where(jnp.isnan(compute_area_under_margin(state)), jnp.nan, counts)


def compute_mean_probabilities(state: DynamicsState) -> jax.Array:
    """Computes the mean softmax over the visits, for `fit_head(..., probabilities=)`.

    These predictions are in-sample: from its second visit on, the model has trained on the
    example's label. Take them from the first epochs, before it memorises wrong labels.

    Returns:
        [n, c], uniform for an example with no visit.

    Examples:
        >>> compute_mean_probabilities(update_state(init_state(2, 2), 0, [200.0, 0], 0)).tolist()
        [[1.0, 0.0], [0.5, 0.5]]
    """
    class_count, counts = state.probability_sums.shape[-1], state.visit_counts[..., None]
    if class_count == 0:
        raise ValueError("state has no probabilities; pass track_probabilities=True to init_state.")
    return jnp.where(counts > 0, state.probability_sums / jnp.maximum(counts, 1), 1 / class_count)
