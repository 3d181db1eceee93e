"""Single linear models of a `TrainingSet`, for callers that select among them, as `repair` does.

Penalties are against a summed loss, on features whose mean variance is 1.
"""

from collections.abc import Sequence

import numpy as np

from svdjax.arrays import backend
from svdjax.arrays.types import Array
from svdjax.estimator import em
from svdjax.estimator.data import Dataset
from svdjax.estimator.settings import Settings
from svdjax.estimator.spaces import Space
from svdjax.fit.export import export_linear_head
from svdjax.fit.program import build_program
from svdjax.fit.training_set import TrainingSet

type HeadWeights = tuple[np.ndarray, np.ndarray]
"""A kernel [d, c] and a bias [c] on the features as given, in float64."""


def fit_ridge_heads(data: TrainingSet, penalties: np.ndarray) -> list[HeadWeights]:
    """Fits ridge regression with an intercept to the given labels, at each penalty."""
    state, space = _initialize(data, None)[0], data.space
    moments = [np.asarray(learner.moments) for (learner,) in state.learners]

    def solve(penalty: float) -> HeadWeights:
        variances = np.pad(space.variances + penalty / space.count, (0, 1), constant_values=1)
        return _export(data, [fold / (variances[None] * fold[:, -1].sum()) for fold in moments])

    return [solve(penalty) for penalty in penalties]


def fit_discriminant_head(data: TrainingSet) -> HeadWeights:
    """Fits regularised linear discriminant analysis to the given labels."""
    return _export_discriminant(data, _initialize(data, None)[0])


def distill_heads(
    data: TrainingSet, soft_labels: np.ndarray, min_penalty: float = 0
) -> dict[str, HeadWeights]:
    """Fits softmax heads along a regularisation path, and a discriminant, to soft labels [c, n]."""
    (rank, typical), (state, dataset) = _measure_spectrum(data), _initialize(data, soft_labels)
    # After memorisation the true classes lie along weak directions, which need a low penalty.
    min_penalty = max(min(rank / 30, typical / 5), 1.5 * min_penalty)
    heads = _fit_softmax_path(data, state, dataset, min_penalty)
    return heads | {"Gaussian": _export_discriminant(data, state)}


def distill_head(data: TrainingSet, soft_labels: np.ndarray) -> HeadWeights:
    """Fits one softmax head to soft labels [c, n], at about half the typical penalty."""
    min_penalty = _measure_spectrum(data)[1] / 3.5
    return [*_fit_softmax_path(data, *_initialize(data, soft_labels), min_penalty).values()][-1]


def compute_constant_direction(data: TrainingSet) -> np.ndarray:
    """Returns a = S^-1 m / (1 + m^T S^-1 m) [d], the least-squares solution of X a = 1."""
    mean, basis, variances = map(np.asarray, data.space[:3])
    basis, unit = basis / np.sqrt(variances + 1e-30), data.scaling.unit.astype(np.float64)
    coordinates = (data.centre / unit + mean) @ basis
    return basis @ coordinates / unit / (1 + coordinates @ coordinates)


def _measure_spectrum(data: TrainingSet) -> tuple[int, float]:
    """The rank, and the penalty that gives logits a prior variance of 1 at the median variance."""
    variances = np.asarray(data.space.variances)
    rank = max(int(np.count_nonzero(variances)), 1)
    return rank, rank * float(np.median(variances[:rank]))


def _initialize(data: TrainingSet, soft_labels: np.ndarray | None) -> tuple[em.State, Dataset]:
    program = build_program(data)
    program = program if soft_labels is None else program.replace_fields(labels=soft_labels)
    return _init_state(program.spaces, program.dataset, **program.structure), program.dataset


def _fit_softmax_path(
    data: TrainingSet, state: em.State, dataset: Dataset, min_penalty: float
) -> dict[str, HeadWeights]:
    """Each solution is the warm start of the next."""
    heads, penalties = {}, 3.0 * _measure_spectrum(data)[0] / 3.0 ** np.arange(8)
    for penalty in penalties[penalties > min_penalty]:
        state = _fit_softmax(state, dataset, np.asarray(penalty, data.dtype))
        folds = [learner.softmax.head for (learner,) in state.learners]
        heads[f"penalty {penalty:.3g}"] = _export(data, folds)
    return heads


def _export_discriminant(data: TrainingSet, state: em.State) -> HeadWeights:
    return _export(data, [learner.discriminant.head[-1] for (learner,) in state.learners])


def _export(data: TrainingSet, fold_heads: Sequence[Array]) -> HeadWeights:
    space = backend.map_tree(np.asarray, data.space)
    return export_linear_head(data, *space.export_head(np.mean(fold_heads, axis=0)))


@backend.jit_if_jax
def _init_state(
    spaces: tuple[Space, ...], dataset: Dataset, class_count: int, fold_count: int
) -> em.State:
    state = em.init_state(spaces, dataset, class_count=class_count, fold_count=fold_count)
    return state._replace(soft_labels=None)


@backend.jit_if_jax
def _fit_softmax(state: em.State, dataset: Dataset, penalty: Array) -> em.State:
    learners = tuple(
        (learner._replace(softmax=learner.softmax._replace(penalty=penalty)),)
        for (learner,) in state.learners
    )
    return em.fit_learners(state._replace(learners=learners), dataset, Settings(solver_steps=8))
