"""The EM loop: fit the learners to soft labels, stack them, and compute new soft labels.

Every shape is fixed and nothing branches on a value, so it runs under `jit`, `vmap` and `grad`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from svdjax.arrays import backend
from svdjax.arrays.backend import get_namespace, softmax
from svdjax.arrays.labels import expand_labels
from svdjax.arrays.sums import sum_cross_products
from svdjax.arrays.types import Array, PyTree
from svdjax.estimator import geometry, stacking, transition
from svdjax.estimator import learners as base
from svdjax.estimator.data import Batch, Dataset, scan_batches
from svdjax.estimator.learners import Learner
from svdjax.estimator.operations import combine, normalize, reduce_max, select
from svdjax.estimator.settings import Settings
from svdjax.estimator.softmax import LogPartition, compute_log_partition, update_penalty
from svdjax.estimator.spaces import Space, weigh_leverages
from svdjax.estimator.transition import NoiseModel

INITIAL_NOISE = 0.4
"""The fraction of labels that are first taken to be drawn by their frequency."""
WARMUP_ITERATIONS = 2
"""The noise stays as it starts for this long, since learners that are fitted to it can hide it."""
NOISE_COST, SLIGHT_NOISE = 3.5, 0.02
"""Each factor of e in (the noise rate + the slight rate) costs this many nats, times
`Settings.noise_penalty`. Noise that the labels determine hardly feels that, and noise that could as
well be overlap does not pay it."""
MAX_GAP_MASS = 0.85
"""A relative boundary mass above this shows no gap."""
MIN_COST_FRACTION = 0.15
"""What is left of the cost of noise in a complete density gap, so that clean labels win a tie."""
FEEDBACK = 0.15
"""The part of a label's influence on others' soft labels that returns to its own logits."""
STACKING_STEPS = 3
MAX_STACKING_LOGITS = 2**18
"""Within the loop, the stack is fitted on no more of the sample than has this many logits."""


class State(NamedTuple):
    """All that one iteration passes to the next.

    Attributes:
        learners: For each fold, the learner of each space.
        stacking_weights: [e], of the learners' channels, of any other models and of the log prior.
        is_used: [e], the channels that may have a weight.
        noise: The transition model.
        soft_labels: For each batch, the posterior [c, m] of the true class.
        sample_soft_labels: The same for `Dataset.sample`, or None.
        information: The fraction of the classes' uncertainty that the labels removed in the E-step.
        continuity: `geometry.measure_continuity` of the first learner.
        baseline: The log-likelihood without noise of the learners of the given labels.
        iteration: The number of updates so far.
    """

    learners: tuple[tuple[Learner, ...], ...]
    stacking_weights: Array
    is_used: Array
    noise: NoiseModel
    soft_labels: PyTree
    sample_soft_labels: PyTree
    information: Array
    continuity: Array
    baseline: Array
    iteration: Array


def init_state(
    spaces: Sequence[Space],
    dataset: Dataset,
    *,
    class_count: int,
    fold_count: int = 1,
    ignore_learners: bool = False,
    initial_noise: float = INITIAL_NOISE,
) -> State:
    """Starts from the given labels, with a learner for each of `spaces` in each fold.

    With `ignore_learners`, only `Batch.log_probabilities` determine the soft labels.
    """
    sample, dtype, xp = dataset.get_sample(), spaces[0].variances.dtype, get_namespace(spaces)

    def summarize(batch: Batch) -> tuple[Array, tuple]:
        labels = expand_labels(batch.labels, class_count, dtype)
        return labels, sum_moments(batch, labels, fold_count=fold_count)

    soft_labels, totals = scan_batches(summarize, dataset.batches)
    learners = tuple(tuple(map(base.init_learner, spaces, moments)) for moments in totals)
    sizes = xp.stack([moments[0][:, -1] for moments in totals]).sum(axis=0)
    noise = NoiseModel(
        normalize(sizes + 1e-3 * sizes.mean()),
        xp.eye(class_count, dtype=dtype),
        xp.asarray([1 - initial_noise, 0, initial_noise, 0], dtype),
    )
    # A non-linear discriminant nearly interpolates soft labels, and so would uphold any of them.
    flags = [True] * learners[0][0].channel_count
    for learner in learners[0][1:]:
        flags += [False] * (learner.channel_count - 1) + [True]
    other_count = 0 if sample.log_probabilities is None else len(sample.log_probabilities)
    flags = [flag and not ignore_learners for flag in flags] + [True] * other_count
    is_used = xp.asarray([*flags, True])
    weights = xp.asarray([0.5 * flag / sum(flags) for flag in flags] + [0], dtype)
    sample_labels = expand_labels(sample.labels, class_count, dtype) if dataset.sample else None
    scalars = (xp.asarray(value, dtype) for value in (1, 1, 0, 0))
    return State(learners, weights, is_used, noise, soft_labels, sample_labels, *scalars)


def update_state(state: State, dataset: Dataset, settings: Settings) -> State:
    """One EM iteration."""
    state = fit_learners(state, dataset, settings)
    channels, sample = compute_sample_channels(state, dataset), dataset.get_sample()
    state = state._replace(continuity=_measure_continuity(state, dataset, channels))
    has_nonlinear = len(state.learners[0]) > 1
    rows = slice(None, None, -(-channels[0].size // MAX_STACKING_LOGITS))
    subset = Batch((), (), sample.labels[..., rows], sample.weights[rows])
    state = fit_stack(
        state, subset, channels[..., rows].copy(), settings, has_nonlinear=has_nonlinear
    )[0]
    parameters = state.stacking_weights, state.noise, transition.build_transition(state.noise)

    def run_e_step(batch: Batch, channels: Array) -> tuple[Array, tuple]:
        return _run_e_step(*parameters, batch, channels, fold_count=len(state.learners))

    soft_labels, (moments, anchors, variances) = scan_channels(run_e_step, state, dataset, channels)
    # The labels' Fisher information is the prior variance of the class less its posterior one.
    information = 1 - variances[1] / (variances[0] + 0.2 * variances[1] + 1e-12)
    information = get_namespace(channels).clip(information, 0.05, 1)
    return update_penalties(set_moments(state._replace(information=information), moments))._replace(
        noise=state.noise._replace(confusions=transition.estimate_confusions(anchors)),
        soft_labels=soft_labels,
        sample_soft_labels=dataset.sample and _compute_posterior(*parameters, sample, channels)[1],
        iteration=state.iteration + 1,
    )


def set_moments(state: State, moments: tuple) -> State:
    """With the totals of `sum_moments` as the learners' new targets."""

    def update(learner: Learner, own: Array) -> Learner:
        return learner._replace(moments=learner.space.project_moments(own))

    pairs = zip(state.learners, moments, strict=True)
    return state._replace(learners=tuple(tuple(map(update, *pair)) for pair in pairs))


def update_penalties(state: State) -> State:
    """Applies `softmax.update_penalty` to every softmax regression."""

    def update(learner: Learner) -> Learner:
        solver = update_penalty(learner.space, learner.softmax, state.information)
        return learner._replace(softmax=solver)

    return state._replace(learners=tuple(tuple(map(update, fold)) for fold in state.learners))


def fit_learners(state: State, dataset: Dataset, settings: Settings) -> State:
    """The M-step of the base learners."""

    def fit(fold: int, index: int, learner: Learner) -> Learner:
        def sum_log_partition(kernel: Array, bias: Array) -> LogPartition:
            def compute(batch: Batch) -> tuple[None, LogPartition]:
                weights = _get_fold_weights(batch, fold)
                return None, compute_log_partition(batch.features[index], weights, kernel, bias)

            return scan_batches(compute, dataset.batches)[1]

        return base.fit_learner(learner, sum_log_partition, settings.solver_steps)

    learners = tuple(
        tuple(fit(fold, index, learner) for index, learner in enumerate(own))
        for fold, own in enumerate(state.learners)
    )
    return state._replace(learners=learners)


def fit_stack(
    state: State,
    sample: Batch,
    channels: Array,
    settings: Settings,
    *,
    step_count: int = STACKING_STEPS,
    is_noise_free: bool = True,
    has_nonlinear: bool = False,
) -> tuple[State, Array]:
    """The M-step of the stacking and noise weights, and their log posterior.

    Certain logits with noisy labels, and uncertain ones with clean labels, explain much the same
    data, and Newton steps cross the ridge between them slowly. So both optima are found. They are
    compared from the second iteration after the warm-up, once the learners have gained from the
    noise model. `channels` [e, c, h] are the sample's.
    """
    xp, count, noise = get_namespace(channels), len(channels), state.noise
    slope = settings.noise_penalty * sample.weights.sum() ** 0.5
    problem = stacking.build_problem(channels, sample.labels, sample.weights, noise, slope / 2)

    def maximize(state: State, noise_weights: Array, is_free: Array | bool) -> tuple[Array, Array]:
        point = xp.concatenate([state.stacking_weights, noise_weights])
        mask = xp.concatenate([state.is_used, xp.full(len(noise_weights), is_free)])
        return stacking.fit_weights(problem, point, mask, step_count)

    is_free = is_noise_free & (state.iteration >= WARMUP_ITERATIONS)
    point, value = maximize(state, noise.weights, is_free)
    if is_noise_free:
        rate = transition.compute_noise_rates(noise) @ point[count:]
        unpenalized = value + slope / 2 * rate
        logits = combine(point[:count], channels)
        value = unpenalized - _compute_noise_cost(state, logits, sample.weights, rate, settings)
        start = state._replace(stacking_weights=point[:count] * (1 - rate))
        identity = xp.eye(len(noise.weights), dtype=channels.dtype)[0]
        clean = maximize(start, identity, False)
        is_clean = clean[1] >= value
        if has_nonlinear:
            # On corrected labels they can mimic a plateau, so must not win by saving its cost.
            linear = maximize(restrict_channels(start, 1), identity, False)
            is_clean &= (linear[1] >= value) | (clean[1] > unpenalized + NOISE_COST)
        # Learners that are fitted to corrected labels lose what the given ones showed.
        state = state._replace(baseline=xp.where(state.iteration == 0, clean[1], state.baseline))
        is_clean |= (state.baseline >= value) & (state.iteration < settings.iterations)
        point, value = select(
            is_clean & (state.iteration > WARMUP_ITERATIONS), clean, (point, value)
        )
    noise = noise._replace(weights=point[count:])
    return state._replace(stacking_weights=point[:count], noise=noise), value


def _compute_noise_cost(
    state: State, logits: Array, weights: Array, rate: Array, settings: Settings
) -> Array:
    """The nats that a stack with these logits [c, h] must gain to claim a noise `rate`."""
    xp, count, learner = get_namespace(logits), weights.sum(), state.learners[0][0]
    prior, strength = learner.discriminant.prior, settings.geometry * state.continuity
    balanced = logits - compute_log_prior(state.learners[0])[:, None]
    # Only confident rows tell noise from overlap, so noise costs more as the stack errs more.
    errors = len(logits) * (1 - reduce_max(softmax(balanced)[0]) @ weights / count)
    fixed = NOISE_COST * (1 + errors) * xp.log1p(rate / SLIGHT_NOISE) * count / learner.space.count
    # A density gap at the boundaries rules out overlap, and so lowers the cost.
    mass = geometry.measure_relative_mass(balanced, weights, strength) @ prior
    fraction = xp.clip((mass / MAX_GAP_MASS) ** 3, MIN_COST_FRACTION, 1)
    return settings.noise_penalty * (count**0.5 * rate + fixed) * fraction


def restrict_channels(state: State, learner_count: int) -> State:
    """Keeps the first learners and the log prior. The linear softmax gets the others' weight."""
    counts = [learner.channel_count for learner in state.learners[0]]
    position = np.arange(len(state.is_used))
    is_used = (position < sum(counts[:learner_count])) | (position == position[-1])
    weights = state.stacking_weights * is_used
    weights += (position == counts[0] - 1) * (state.stacking_weights - weights).sum()
    return state._replace(stacking_weights=weights, is_used=is_used)


def compute_sample_channels(state: State, dataset: Dataset) -> Array:
    """The out-of-sample logits [e, c, h] of the sample."""
    targets = state.sample_soft_labels if dataset.sample else state.soft_labels[0]
    return _compute_channels(*_export_heads(state), dataset.get_sample(), targets)


def scan_channels(function: Any, state: State, dataset: Dataset, sample_channels: Array) -> tuple:
    """`scan_batches` of `function(batch, channels)`, given `compute_sample_channels`."""
    if not dataset.sample:
        return scan_batches(lambda batch: function(batch, sample_channels), dataset.batches)
    heads = _export_heads(state)

    def apply(batch: Batch, targets: Array) -> tuple:
        return function(batch, _compute_channels(*heads, batch, targets))

    return scan_batches(apply, dataset.batches, state.soft_labels)


def compute_log_prior(learners: Sequence[Learner]) -> Array:
    """[c], the centred log of the soft labels' class sizes."""
    space, _, discriminant, _ = learners[0]
    logs = get_namespace(space).log(discriminant.prior + 1 / space.count)
    return logs - logs.mean()


def get_geometry_channel(folds: tuple) -> int:
    """The first learner's most regularised discriminant, or its softmax if it has none."""
    return max(len(folds[0][0].space.penalties) - 1, 0)


def _measure_continuity(state: State, dataset: Dataset, channels: Array) -> Array:
    """It is 0 for sparse features, and 1 if only other models' probabilities are used."""
    learner, index = state.learners[0][0], get_geometry_channel(state.learners)
    if learner.space.basis.ndim == 1:
        return 0 * state.continuity
    kernel = learner.space.export_head(base.stack_heads(learner)[index])[0]
    sample = dataset.get_sample()
    arguments = sample.features[0], dataset.discreteness, channels[index], sample.weights
    return get_namespace(channels).where(
        state.is_used[index], geometry.measure_continuity(kernel, *arguments), 1
    )


def _compute_posterior(
    weights: Array, noise: NoiseModel, matrix: Array, batch: Batch, channels: Array
) -> tuple[Array, Array]:
    """P(class | features) and P(class | features, labels), each [c, m], for T = `matrix`."""
    p = softmax(combine(weights, channels))[0]
    return p, transition.compute_posterior(p, batch.labels, matrix, noise.frequencies)


@backend.jit_if_jax
def _run_e_step(
    weights: Array, noise: NoiseModel, matrix: Array, batch: Batch, channels: Array, fold_count: int
) -> tuple[Array, tuple]:
    p, posterior = _compute_posterior(weights, noise, matrix, batch, channels)
    einsum = get_namespace(p).einsum
    variances = tuple((1 - einsum("cm,cm->m", q, q)) @ batch.weights for q in (p, posterior))
    anchors = transition.count_anchors(p, batch.labels, batch.weights)
    return posterior, (sum_moments(batch, posterior, fold_count=fold_count), anchors, variances)


@backend.jit_if_jax
def sum_moments(batch: Batch, soft_labels: Array, fold_count: int) -> tuple:
    """For each fold and learner, `sum_cross_products` of the weighted soft labels [c, m]."""
    folds = (soft_labels * _get_fold_weights(batch, fold)[None, :] for fold in range(fold_count))
    return tuple(tuple(sum_cross_products(x, values) for x in batch.features) for values in folds)


def _get_fold_weights(batch: Batch, fold: int) -> Array:
    return batch.weights if batch.folds is None else batch.weights * (batch.folds != fold)


def _export_heads(state: State) -> tuple[tuple, tuple, Array]:
    """The learners, their heads, and the factor on each row's influence on its own logits.

    A label also shapes other rows' soft labels, as far as those come from the learners.
    """
    heads = tuple(tuple(map(base.export_channels, fold)) for fold in state.learners)
    return state.learners, heads, 1 + FEEDBACK * (1 - state.information)


@backend.jit_if_jax
def _compute_channels(
    learners: tuple, heads: tuple, feedback: Array, batch: Batch, targets: Array
) -> Array:
    xp, stacked = get_namespace(targets, heads, batch), None
    for fold, (own, own_heads) in enumerate(zip(learners, heads, strict=True)):
        channels = []
        for learner, head, x, leverages in zip(own, own_heads, *batch[:2], strict=True):
            leverages = weigh_leverages(learner.space, leverages, batch.own_weights)
            channels += base.compute_channels(learner, head, x, leverages, targets, feedback)
        if batch.log_probabilities is not None:
            channels.append(batch.log_probabilities)
        log_prior = xp.broadcast_to(compute_log_prior(own)[None, :, None], (1, *targets.shape))
        joined = xp.concatenate([*channels, log_prior])
        stacked = (
            xp.where(xp.equal(batch.folds, fold)[None, None], joined, stacked) if fold else joined
        )
    return xp.asarray(stacked)
