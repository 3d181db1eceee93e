"""Fitting the learners to soft labels that do not come from their own E-step."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from svdjax.arrays import backend
from svdjax.arrays.backend import get_namespace
from svdjax.arrays.types import Array, PyTree
from svdjax.estimator import em, result
from svdjax.estimator.data import Batch, Dataset, scan_batches
from svdjax.estimator.operations import iterate
from svdjax.estimator.settings import Settings
from svdjax.estimator.spaces import Space

GOLDEN_RATIO = (5**0.5 - 1) / 2


@backend.jit_if_jax
def distill(
    spaces: Sequence[Space], dataset: Dataset, *, settings: Settings, **structure: Any
) -> tuple[em.State, result.Stack, result.Stack]:
    """Fits to the dataset's label distributions as they are, with no noise model.

    Returns:
        The state, and the `linear_stack` and `stack` of a `Result`.
    """

    def update(state: em.State) -> em.State:
        return em.fit_learners(em.update_penalties(state), dataset, settings)

    state = em.fit_learners(em.init_state(spaces, dataset, **structure), dataset, settings)
    state, sample = iterate(update, state, settings.iterations - 1), dataset.get_sample()
    channels, (count, size) = em.compute_sample_channels(state, dataset), sample.labels.shape
    # The likelihood of one label drawn from each distribution estimates the cross-entropy.
    quantiles = ((np.arange(size) + 0.5) * GOLDEN_RATIO % 1).astype(channels.dtype)
    sampled = (sample.labels.cumsum(axis=0)[:-1] < quantiles[None, :]).sum(axis=0)
    xp, sample = get_namespace(channels), sample._replace(labels=sampled)
    noise = state.noise._replace(weights=xp.asarray([1, 0, 0, 0], channels.dtype))
    states = result.fit_stacks(state._replace(noise=noise), sample, channels, settings, False)
    zeros = xp.zeros((count, count), channels.dtype)
    linear, best = (result.Stack(item.stacking_weights, zeros, zeros[0]) for item in states[:2])
    return state, linear, best


@backend.jit_if_jax
def refit_without(
    state: em.State,
    dataset: Dataset,
    probabilities: PyTree,
    is_removed: PyTree,
    *,
    settings: Settings,
) -> em.State:
    """Replaces the soft labels of some rows by `probabilities`, and refits the learners.

    `probabilities` [c, m] and `is_removed` [m] have an entry for each batch.
    """

    def replace(batch: Batch, soft: Array, p: Array, mask: Array) -> tuple[None, tuple]:
        labels = get_namespace(soft, p, mask).where(mask[None, :], p, soft)
        return None, em.sum_moments(batch, labels, fold_count=len(state.learners))

    _, moments = scan_batches(
        replace, dataset.batches, state.soft_labels, probabilities, is_removed
    )
    return em.fit_learners(em.set_moments(state, moments), dataset, settings)
