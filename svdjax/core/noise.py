"""Generators of label noise. Each takes a key and the true class indices [n].

Under a trace, a bad label or rate gives NaN for a matrix and -1 for indices, which every function
here turns into NaN.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from svdjax.arrays import checks
from svdjax.arrays.labels import is_in_range, validate_labels
from svdjax.arrays.linalg import mask_invalid, matmul
from svdjax.arrays.types import Array, ArrayLike

SHARPNESS = 4.0
"""The deviation of `feature_noise`'s logits, at which one or two classes take most errors."""


def flip_entries(
    key: jax.Array, labels: ArrayLike, *, rate: ArrayLike, num_classes: int | None = None
) -> jax.Array:
    """The paper's noise: each entry of the one-hot matrix flips with probability `rate`.

    The true label can be lost. A row left empty gets one class at random.

    Returns:
        Y [n, c] of 0s and 1s, in float32.

    Examples:
        >>> flip_entries(jax.random.key(0), jnp.array([0, 2]), rate=1.0).tolist()
        [[0.0, 1.0, 1.0], [1.0, 1.0, 0.0]]
    """
    return _draw_sets(key, *_validate_arguments(labels, rate, num_classes), keep_true=False)


def partial_labels(
    key: jax.Array, labels: ArrayLike, *, rate: ArrayLike, num_classes: int | None = None
) -> jax.Array:
    """Candidate sets: each wrong class joins the true one with probability `rate`.

    Returns:
        Y [n, c] of 0s and 1s, in float32.

    Examples:
        >>> partial_labels(jax.random.key(0), jnp.array([0, 1]), rate=0.0).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    return _draw_sets(key, *_validate_arguments(labels, rate, num_classes), keep_true=True)


def symmetric_noise(
    key: jax.Array, labels: ArrayLike, *, rate: ArrayLike, num_classes: int | None = None
) -> jax.Array:
    """Moves each label, with probability `rate`, to one of the other classes. Returns [n].

    Examples:
        >>> symmetric_noise(jax.random.key(0), jnp.array([0, 1]), rate=1.0).tolist()
        [1, 0]
    """
    return _move_labels(key, *_validate_arguments(labels, rate, num_classes), anywhere=True)


def pair_noise(
    key: jax.Array, labels: ArrayLike, *, rate: ArrayLike, num_classes: int | None = None
) -> jax.Array:
    """Moves each label, with probability `rate`, to the next class. Returns [n].

    Examples:
        >>> pair_noise(jax.random.key(0), jnp.array([0, 1, 2]), rate=1.0).tolist()
        [1, 2, 0]
    """
    return _move_labels(key, *_validate_arguments(labels, rate, num_classes), anywhere=False)


def matrix_noise(key: jax.Array, labels: ArrayLike, *, transition: ArrayLike) -> jax.Array:
    """Draws new labels [n] from `transition` [c, c], whose row y is P(given label | true y).

    Examples:
        >>> matrix_noise(jax.random.key(0), [0, 1], transition=[[0, 1], [0, 1]]).tolist()
        [1, 1]
    """
    matrix = validate_transition(transition)
    return _draw_labels(key, _validate_arguments(labels, 0, len(matrix))[0], matrix)


def feature_noise(
    key: jax.Array,
    labels: ArrayLike,
    features: ArrayLike,
    *,
    rate: ArrayLike,
    num_classes: int | None = None,
) -> jax.Array:
    """Instance-dependent noise: rows with similar features [n, d] get similar errors. Returns [n].

    A row's probability of a wrong label rises evenly with its rank along one random direction, and
    has the mean `rate`. The wrong class is drawn from a random linear softmax of the features.

    Examples:
        >>> feature_noise(jax.random.key(0), [0, 1], jnp.eye(2), rate=1.0).tolist()
        [1, 0]
    """
    indices, rate, c = _validate_arguments(labels, rate, num_classes)
    x = checks.validate_matrix(features, "features", "[n, d]")
    if len(x) != len(indices):
        raise ValueError(f"features has {len(x)} rows but labels has {len(indices)}.")
    return _move_by_features(key, indices, x, rate, c)


def validate_transition(transition: ArrayLike) -> Array:
    """Checks that `transition` is a square matrix whose rows are distributions."""
    matrix = checks.validate_range(transition, "transition", 0, ndim=2)
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"transition must be [c, c], but has shape {matrix.shape}.")
    if not checks.is_traced(matrix) and not np.allclose(np.asarray(matrix).sum(1), 1, atol=1e-3):
        raise ValueError("Each row of transition must sum to 1; is it transposed?")
    return matrix


def _validate_arguments(
    labels: ArrayLike, rate: ArrayLike, num_classes: int | None
) -> tuple[Any, Any, int]:
    indices, num_classes = validate_labels(labels, num_classes=num_classes)
    if indices.ndim != 1:
        raise ValueError(f"labels must be true class indices [n], but has shape {indices.shape}.")
    return indices, checks.validate_range(rate, "rate", 0, 1), num_classes


def _is_valid(labels: jax.Array, rate: jax.Array, num_classes: int) -> jax.Array:
    return is_in_range(labels, num_classes) & ((rate >= 0) & (rate <= 1)).all()


@functools.partial(jax.jit, static_argnames=("c", "keep_true"))
def _draw_sets(
    key: jax.Array, labels: jax.Array, rate: jax.Array, c: int, keep_true: bool
) -> jax.Array:
    flip_key, refill_key = jax.random.split(key)
    truth = jax.nn.one_hot(labels, c, dtype=bool)
    flips = jax.random.uniform(flip_key, truth.shape) < rate
    sets = truth | flips if keep_true else truth ^ flips
    refill = jax.nn.one_hot(jax.random.randint(refill_key, labels.shape, 0, c), c, dtype=bool)
    sets = jnp.where(sets.any(axis=1, keepdims=True), sets, refill)
    return mask_invalid(sets.astype(jnp.float32), _is_valid(labels, rate, c))


@functools.partial(jax.jit, static_argnames=("c", "anywhere"))
def _move_labels(
    key: jax.Array, labels: jax.Array, rate: jax.Array, c: int, anywhere: bool
) -> jax.Array:
    move_key, step_key = jax.random.split(key)
    steps = jax.random.randint(step_key, labels.shape, 1, c, labels.dtype) if anywhere else 1
    moved = jnp.where(jax.random.uniform(move_key, labels.shape) < rate, labels + steps, labels)
    return jnp.where(_is_valid(labels, rate, c), moved % c, -1)


@jax.jit
def _draw_labels(key: jax.Array, labels: jax.Array, transition: jax.Array) -> jax.Array:
    sampled = jax.random.categorical(key, jnp.log(transition)[labels]).astype(labels.dtype)
    sums_to_one = (jnp.abs(transition.sum(axis=1) - 1) < 1e-3).all()
    return jnp.where(_is_valid(labels, transition, len(transition)) & sums_to_one, sampled, -1)


@functools.partial(jax.jit, static_argnames="c")
def _move_by_features(
    key: jax.Array, labels: jax.Array, x: jax.Array, rate: jax.Array, c: int
) -> jax.Array:
    keys = jax.random.split(key, 3)
    scores = matmul(
        x - x.mean(axis=0, keepdims=True), jax.random.normal(keys[0], (x.shape[1], c + 1))
    )
    scores /= scores.std(axis=0, keepdims=True) + 1e-30
    ranks = (scores[:, c].argsort().argsort() + 0.5) / len(x)
    probabilities = rate + (2 * ranks - 1) * jnp.minimum(rate, 1 - rate)
    logits = jnp.where(jax.nn.one_hot(labels, c, dtype=bool), -jnp.inf, SHARPNESS * scores[:, :c])
    wrong = jax.random.categorical(keys[1], logits).astype(labels.dtype)
    moved = jnp.where(jax.random.uniform(keys[2], labels.shape) < probabilities, wrong, labels)
    return jnp.where(_is_valid(labels, rate, c) & jnp.isfinite(scores).all(), moved, -1)
