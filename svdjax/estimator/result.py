"""From the last state of the EM loop to the heads and each row's out-of-sample probabilities."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from svdjax.arrays import backend
from svdjax.arrays.backend import get_namespace, softmax
from svdjax.arrays.labels import expand_labels
from svdjax.arrays.types import Array, PyTree
from svdjax.estimator import em, geometry, learners, stacking, transition
from svdjax.estimator.data import Batch, Dataset
from svdjax.estimator.em import State
from svdjax.estimator.operations import combine, iterate, reduce_max, select
from svdjax.estimator.settings import Settings
from svdjax.estimator.spaces import Space

FINAL_STEPS = 4
"""Newton steps for the stacks that the result has."""


class Stack(NamedTuple):
    """Logits = sum_e weights[e] channel_e + mixing @ the geometry's channel + offset."""

    weights: Array  # [e].
    mixing: Array  # [c, c].
    offset: Array  # [c].


class Result(NamedTuple):
    """What the estimator found.

    Attributes:
        state: The last one, whose noise model goes with `probabilities`.
        stack: The best that uses only the learners.
        linear_stack: The best that uses only the first learner.
        probabilities: For each batch, P(class | features) [c, m], out-of-sample.
        sample_probabilities: The same for the sample.
        sample_logits: The sample's logits before the geometry's correction.
        uncertainty: The expected error rate of `probabilities`.
        significance: By how many standard errors they predict the labels better than no features.
    """

    state: State
    stack: Stack
    linear_stack: Stack
    probabilities: PyTree
    sample_probabilities: Array
    sample_logits: Array
    uncertainty: Array
    significance: Array


@backend.jit_if_jax
def run_em(
    spaces: Sequence[Space],
    dataset: Dataset,
    class_prior: Array | None,
    *,
    settings: Settings,
    callback: Callable[[], object] | None = None,
    **structure: Any,
) -> Result:
    """`init_state`, `settings.iterations` updates and `compute_result`, as one compiled program."""

    def update(state: State) -> State:
        if callback:
            callback()
        return em.update_state(state, dataset, settings)

    state = iterate(update, em.init_state(spaces, dataset, **structure), settings.iterations)
    return compute_result(state, dataset, settings, class_prior)


def compute_result(
    state: State, dataset: Dataset, settings: Settings, class_prior: Array | None = None
) -> Result:
    """A last M-step, corrected by the features' geometry and by any known class prior [c]."""
    state, sample = em.fit_learners(state, dataset, settings), dataset.get_sample()
    channels = em.compute_sample_channels(state, dataset)
    states = fit_stacks(state, sample, channels, settings)
    xp, state = get_namespace(channels), states[-1]
    index, dtype = em.get_geometry_channel(state.learners), channels.dtype
    labels = expand_labels(sample.labels, channels.shape[1], dtype)
    uncorrected = combine(state.stacking_weights, channels)
    significance = _measure_significance(state.noise, softmax(uncorrected)[0], sample)
    # Clusters say nothing about classes that the labels do not tie to them.
    strength = settings.geometry * xp.clip(significance - 1, 0, 1)
    strength *= state.continuity

    def correct(state: State) -> Stack:
        logits = combine(state.stacking_weights, channels)
        posterior = compute_soft_labels(state.noise, softmax(logits)[0], sample.labels)
        scale, mixing, offset = geometry.estimate_correction(
            logits,
            channels[index],
            labels,
            posterior,
            sample.weights,
            strength,
            state.is_used[index],
        )
        stack = Stack(scale * state.stacking_weights, mixing, offset)
        if class_prior is None:
            return stack
        logits = apply_stack(stack, channels, index)
        shift = stacking.match_class_prior(logits, sample.weights, class_prior)
        return stack._replace(offset=offset + shift)

    linear = correct(states[0])
    stack = linear if states[1] is states[0] else correct(states[1])
    full_stack = stack if states[2] is states[1] else correct(states[2])

    def score(batch: Batch, channels: Array) -> tuple[Array, transition.AnchorCounts]:
        return _score_batch(full_stack, batch, channels, index=index)

    probabilities, anchors = em.scan_channels(score, state, dataset, channels)
    # The noise is fitted again, since the correction may have left it more to explain.
    noise = state.noise._replace(confusions=transition.estimate_confusions(anchors))
    logits = apply_stack(full_stack, channels, index)
    # From a noise weight of 0, a few impossible labels would keep every Newton step short.
    weights = 0.9 * noise.weights + np.array([0.06, 0, 0.04, 0], dtype)
    fixed = state._replace(
        stacking_weights=xp.asarray([1, 0], dtype),
        is_used=np.zeros(2, bool),
        noise=noise._replace(weights=weights),
    )
    channels = xp.stack([logits, 0 * logits])
    noise = em.fit_stack(fixed, sample, channels, settings, step_count=FINAL_STEPS)[0].noise
    state, p = state._replace(noise=noise), softmax(logits)[0]
    uncertainty = 1 - reduce_max(p) @ sample.weights / sample.weights.sum()
    return Result(state, stack, linear, probabilities, p, uncorrected, uncertainty, significance)


def fit_stacks(
    state: State, sample: Batch, channels: Array, settings: Settings, is_noise_free: bool = True
) -> tuple[State, State, State]:
    """The stacks of the linear learner, of all learners if that is better, and of all channels."""
    count = len(state.learners[0])

    def fit(start: State, **options: Any) -> tuple[State, Array]:
        options.setdefault("step_count", FINAL_STEPS)
        options.setdefault("is_noise_free", is_noise_free)
        return em.fit_stack(start, sample, channels, settings, **options)

    best, value = linear, _ = fit(em.restrict_channels(state, 1))
    if count > 1:
        start = em.restrict_channels(state, count)
        other, other_value = fit(
            start._replace(is_used=start.is_used & state.is_used), has_nonlinear=True
        )
        # The non-linear discriminants join last, and have no effect on the noise.
        before = fit(other, is_noise_free=False, step_count=0)[1]
        other, after = fit(other._replace(is_used=start.is_used), is_noise_free=False)
        is_better = other_value + after - before > value + compute_nonlinear_cost(sample.weights)
        fields = ((item.stacking_weights, item.noise) for item in (other, linear))
        weights, noise = select(is_better, *fields)
        if weights is not linear.stacking_weights:
            best = state._replace(stacking_weights=weights, noise=noise)
    if sample.log_probabilities is None:
        return linear, best, best
    return linear, best, fit(state, has_nonlinear=count > 1)[0]


def compute_nonlinear_cost(weights: Array) -> Array:
    """The nats that non-linear learners must gain on rows of these weights to join the head."""
    return 7 + 1e-3 * weights.sum()


def apply_stack(stack: Stack, channels: Array, index: int) -> Array:
    """The logits [c, m] for channels [e, c, m], of which `index` is the geometry's."""
    logits = combine(stack.weights, channels)
    logits += stack.mixing @ channels[index]
    return logits + stack.offset[:, None]


def export_stack(folds: tuple, stack: Stack) -> tuple[tuple[Array, ...], Array]:
    """The kernel [c, d] on each learner's features and the bias [c], averaged over the folds."""
    index, heads = em.get_geometry_channel(folds), []
    for own in folds:
        kernels, start = [], 0
        bias = stack.offset + stack.weights[-1] * em.compute_log_prior(own)
        for learner in own:
            channels = learners.stack_heads(learner)
            head = combine(stack.weights[start : start + len(channels)], channels)
            head = head if start else head + stack.mixing @ channels[index]
            kernel, own_bias = learner.space.export_head(head)
            kernels, bias, start = [*kernels, kernel], bias + own_bias, start + len(channels)
        heads.append((tuple(kernels), bias))
    return backend.map_tree(lambda *arrays: sum(arrays) / len(heads), *heads)


def compute_soft_labels(noise: transition.NoiseModel, probabilities: Array, labels: Array) -> Array:
    """P(class | features, labels) [c, m]."""
    matrix = transition.build_transition(noise)
    return transition.compute_posterior(probabilities, labels, matrix, noise.frequencies)


@backend.jit_if_jax
def _score_batch(stack: Stack, batch: Batch, channels: Array, index: int) -> tuple[Array, Any]:
    p = softmax(apply_stack(stack, channels, index))[0]
    return p, transition.count_anchors(p, batch.labels, batch.weights)


def _measure_significance(noise: transition.NoiseModel, p: Array, sample: Batch) -> Array:
    xp, fractions = get_namespace(p), sample.weights / sample.weights.sum()
    matrix = transition.build_transition(noise)
    likelihood = transition.compute_likelihood(sample.labels, matrix, noise.frequencies)
    gains = xp.log((p * likelihood).sum(axis=0) / ((p @ fractions) @ likelihood))
    mean, copies = gains @ fractions, xp.maximum(sample.own_weights, sample.weights)
    variance = (fractions * copies) @ (gains - mean) ** 2 / sample.weights.sum()
    return mean / xp.sqrt(variance + 0.1 / sample.weights.sum() ** 2)
