"""From the estimator's stacks to a `Head` on the features as given, with every class."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from svdjax.arrays import backend, shards
from svdjax.arrays.backend import softmax
from svdjax.arrays.types import Array
from svdjax.estimator import em, result, stacking
from svdjax.estimator.scaling import scale_features
from svdjax.fit.feature_maps import Linear
from svdjax.fit.head import Head, Lift
from svdjax.fit.program import Program
from svdjax.fit.training_set import TrainingSet
from svdjax.fit.voting import Vote

ABSENT_BIAS = -1e4
"""The bias of a class that no row is labelled with."""
MAX_CLIPPING_EFFECT = 0.002
"""If clipping moves more of the linear head's probability than this, new rows are clipped too.
One extreme cell in thousands leaves the head linear, and heavy tails do not."""


def export_head(
    program: Program,
    state: em.State,
    stacks: Sequence[result.Stack],
    vote: Vote | None,
    offset: tuple[Array, Array] | None,
    class_prior: np.ndarray | None,
    *,
    may_clip: bool,
) -> tuple[Head, tuple[str, ...]]:
    """The head for a linear and a best stack, and the names of its non-linear learners.

    `offset` is a kernel [c, d] on the scaled features and a bias [c], to add to both.
    """
    data, exported = program.data, _export_stacks(state.learners, *stacks)
    ((kernel, *_), bias), (kernels, best_bias) = backend.map_tree(shards.to_host, exported)
    if offset:
        kernel, kernels = kernel + offset[0], (kernels[0] + offset[0], *kernels[1:])
        bias, best_bias = bias + offset[1], best_bias + offset[1]
    bias = _match_prior(data, [Linear(kernel.T)], bias, class_prior)
    head = Head(*backend.map_tree(data.head_dtype.type, export_linear_head(data, kernel, bias)))
    scale, pairs = vote.scale if vote else 1, zip(program.maps, kernels[1:], strict=True)
    named = {item.name: item.term._replace(kernel=scale * k.T) for item, k in pairs if k.any()}
    named |= vote.terms if vote else {}
    if named or (may_clip and _needs_clipping(data, kernel, bias)):
        terms = Linear(scale * kernels[0].T), *named.values()
        lift = _build_lift(data, terms, _match_prior(data, terms, scale * best_bias, class_prior))
        head = dataclasses.replace(head, lift=lift)
    return head, tuple(named)


def export_linear_head(
    data: TrainingSet, kernel: np.ndarray, bias: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The linear learner's kernel [c, d] and bias [c] on the features as given, in float64."""
    columns, kernel, bias = _get_columns(data), kernel.T.astype(np.float64), bias.astype(np.float64)
    if sparse := data.side.sparse:
        return sparse.expand_kernel(kernel[:, columns]), _expand_bias(data, bias)
    kernel = kernel / data.scaling.unit[:, None]
    return kernel[:, columns], _expand_bias(data, bias - data.centre @ kernel)


@backend.jit_if_jax
def _export_stacks(learners: tuple, *stacks: result.Stack) -> tuple:
    return tuple(result.export_stack(learners, stack) for stack in stacks)


def _match_prior(
    data: TrainingSet, terms: Sequence, bias: np.ndarray, class_prior: np.ndarray | None
) -> np.ndarray:
    """The bias under which the terms' mean probabilities on a sample are any `class_prior`."""
    if class_prior is None:
        return bias
    rows, sparse = data.draw_sample(data.sample_size), data.side.sparse
    x = sparse.matrix[rows] if sparse else np.asarray(data.blocks.take(rows))
    logits = sum(term.compute_logits(x) for term in terms) + bias
    return bias + stacking.match_class_prior(logits.T, data.weights[rows], class_prior)


def _build_lift(data: TrainingSet, terms: tuple, bias: np.ndarray) -> Lift:
    scaling = data.scaling._replace(centre=data.centre.astype(data.head_dtype))
    return Lift(scaling, terms, _expand_bias(data, bias), _get_columns(data).astype(np.float32))


def _needs_clipping(data: TrainingSet, kernel: np.ndarray, bias: np.ndarray) -> bool:
    scaling = data.scaling
    # Beyond a million units a cell decides its row's class already, and might overflow.
    unclipped = scale_features(data.column_sample, scaling._replace(limit=1e6 + 0 * scaling.limit))
    rows = unclipped[(abs(unclipped) > scaling.limit).any(axis=1)]
    both = rows, rows.clip(-scaling.limit, scaling.limit)
    first, second = (softmax(kernel @ x.T + bias[:, None])[0] for x in both)
    return bool(abs(first - second).sum() / 2 > MAX_CLIPPING_EFFECT * len(unclipped))


def _get_columns(data: TrainingSet) -> np.ndarray:
    """An absent class follows a present one at a distance, so that it can never come first."""
    classes = np.arange(data.rows.num_classes)
    return np.searchsorted(data.classes, classes).clip(max=len(data.classes) - 1)


def _expand_bias(data: TrainingSet, bias: np.ndarray) -> np.ndarray:
    is_present = np.isin(np.arange(data.rows.num_classes), data.classes)
    return bias[_get_columns(data)] + np.where(is_present, 0, ABSENT_BIAS).astype(bias.dtype)
