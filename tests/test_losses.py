"""Each loss against its paper's formula, written with NumPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special

from svdjax import losses, training
from tests import reference

RNG = np.random.default_rng(0)
LOGITS, LABELS = 3 * RNG.normal(size=(2, 3, 5)), RNG.integers(5, size=(2, 3))
ONE_HOT = np.eye(5)[LABELS]
SETS = (ONE_HOT > 0) | (RNG.random(LOGITS.shape) < 0.3)
TARGETS = RNG.dirichlet(np.ones(5), size=(2, 3))
TRANSITION = 0.6 * np.eye(5) + 0.4 * np.roll(np.eye(5), 1, axis=1)
P = scipy.special.softmax(LOGITS, axis=-1)


def normalize_rows(weights):
    return weights / weights.sum(axis=-1, keepdims=True)


def compute_leveraged_reference(p, y):
    inside, outside = normalize_rows(P * y), normalize_rows(P * (1 - y))  # Constants.
    return -(inside * np.log(p) + 2 * outside * np.log(1 - p)).sum(-1)


CASES = {
    "plain": (losses.cross_entropy, lambda p, y: -(y * np.log(p)).sum(-1)),
    "generalized": (
        losses.generalized_cross_entropy,
        lambda p, y: (1 - (p * y).sum(-1) ** 0.7) / 0.7,
    ),
    "symmetric": (
        losses.symmetric_cross_entropy,
        lambda p, y: -(0.1 * y * np.log(p) + p * np.where(y, 0, -4)).sum(-1),
    ),
    "forward": (
        functools.partial(losses.forward_corrected_cross_entropy, transition=TRANSITION),
        lambda p, y: -(y * np.log(p @ TRANSITION)).sum(-1),
    ),
    "partial": (losses.partial_label_cross_entropy, lambda p, y: -np.log((p * y).sum(-1))),
    "leveraged": (
        functools.partial(losses.leveraged_weighted_cross_entropy, leverage=2.0),
        compute_leveraged_reference,
    ),
}


def compute_value_and_gradient(loss, logits, labels):
    def evaluate_loss(z, y):
        values, pullback = jax.vjp(lambda z: loss(z, y), z)
        return values, pullback(jnp.ones_like(values))[0]

    return jax.device_get(jax.jit(evaluate_loss)(logits, labels))


def check_against_formula(loss, formula, labels, matrix):
    values, gradient = compute_value_and_gradient(loss, LOGITS, labels)
    np.testing.assert_allclose(values, formula(P, matrix), rtol=1e-10, strict=True)
    direction = np.random.default_rng(1).normal(size=LOGITS.shape)
    slope = reference.slope(
        lambda z: formula(scipy.special.softmax(z, axis=-1), matrix).sum(), LOGITS, direction
    )
    assert (gradient * direction).sum() == pytest.approx(slope, rel=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient_match_the_formula(name, float64):
    check_against_formula(*CASES[name], LABELS, ONE_HOT)
    matrix = SETS if name in ("generalized", "partial", "leveraged") else ONE_HOT
    check_against_formula(*CASES[name], matrix, matrix)


def test_early_learning_regularization_matches_the_formula(float64):
    def compute_reference(p, t):
        return np.log(1 - (p * t).sum(-1))

    check_against_formula(losses.early_learning_regularization, compute_reference, TARGETS, TARGETS)


@pytest.mark.parametrize("name", CASES)
def test_extreme_logits_are_finite_and_a_bad_index_is_nan(name):
    logits = np.float32([[1e30, -1e30, 0, 0, 0]] * 3 + [[0, 0, -np.inf, 0, 0]] + [[0] * 5] * 2)
    labels = np.array([0, 1, 3, 0, 5, -1])
    values, gradient = compute_value_and_gradient(jax.vmap(CASES[name][0]), logits, labels)
    assert np.isfinite(values[:4]).all() and np.isfinite(gradient[:4]).all()
    assert np.isnan(values[4:]).all()


def test_underflow_keeps_the_exact_value_and_gradient():
    logits = np.float32([[500, 0, 0], [500, 0, 0], [0, 0, 0]])
    candidates = np.array([[0, 1, 1], [0, 0, 0], [1, 0, 0]], bool)
    loss = losses.partial_label_cross_entropy
    values, gradient = compute_value_and_gradient(loss, logits, candidates)
    np.testing.assert_allclose(values, [500 - np.log(2), 0, np.log(3)], rtol=1e-6)
    np.testing.assert_allclose(gradient[:2], [[1, -0.5, -0.5], [0, 0, 0]], atol=1e-6)
    outputs = compute_value_and_gradient(
        losses.early_learning_regularization, logits[0], np.float32([1, 0, 0])
    )
    np.testing.assert_allclose(np.hstack(outputs), [np.log(1e-4), 0, 0, 0], atol=1e-6)


def test_q_is_traced_and_spans_cross_entropy_to_absolute_error():
    logits = jnp.asarray(LOGITS, jnp.bfloat16)
    sweep = jax.jit(jax.vmap(lambda q: losses.generalized_cross_entropy(logits, LABELS, q)))
    plain, absolute, invalid = sweep(np.float32([0, 1, 2]))
    expected = optax.softmax_cross_entropy_with_integer_labels(np.float32(logits), LABELS)
    np.testing.assert_allclose(plain, expected, atol=1e-5, strict=True)
    np.testing.assert_allclose(absolute, 1 - np.exp(-expected), atol=1e-5)
    assert np.isnan(invalid).all()
    assert training.weighted_cross_entropy(logits, LABELS) == pytest.approx(expected.mean())


def test_early_learning_updates_its_targets_before_the_loss(float64):
    loss = losses.build_early_learning_loss(2.0, 0.6)
    values, targets = jax.jit(loss.apply)(LOGITS, LABELS, TARGETS)
    expected = 0.6 * TARGETS + 0.4 * P
    np.testing.assert_allclose(targets, expected, rtol=1e-10)
    regularizer = np.log(1 - (P * expected).sum(-1))
    np.testing.assert_allclose(values, 2 * regularizer - np.log((P * ONE_HOT).sum(-1)), rtol=1e-10)


def test_small_losses_are_selected_for_each_row_and_fraction():
    values = np.array([[3, 1, np.nan, 1, 0], [0, 1, 2, 3, 4]])
    masks = jax.jit(jax.vmap(lambda f: losses.select_small_losses(values, f)))(
        np.array([0, 0.4, 0.8])
    )
    assert [np.flatnonzero(row).tolist() for row in masks[:, 0]] == [[4], [1, 4], [0, 1, 3, 4]]
    assert masks[1, 1].tolist() == [True, True, False, False, False]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: losses.cross_entropy(LOGITS, LABELS[..., None]), "labels must have shape"),
        (lambda: losses.cross_entropy(LOGITS, LABELS + 5), "the 5 classes"),
        (lambda: losses.cross_entropy(LOGITS, LABELS + 0.5), "whole class indices"),
        (lambda: losses.cross_entropy(1.0, 0), "logits must have shape"),
        (lambda: losses.partial_label_cross_entropy(LOGITS, -ONE_HOT), "candidates must be"),
        (lambda: losses.generalized_cross_entropy(LOGITS, LABELS, q=-1), "q must be"),
        (lambda: losses.forward_corrected_cross_entropy(LOGITS, LABELS, np.eye(4)), r"\(5, 5\)"),
        (lambda: losses.forward_corrected_cross_entropy(P, LABELS, np.tri(5)), "sum to 1"),
        (lambda: losses.early_learning_regularization(LOGITS, LABELS), "shape of logits"),
        (lambda: losses.select_small_losses(1.0, 0.5), "scalar"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
