"""`fit_multilabel`: a linear discriminant for each tag, with rates of missing and spurious tags."""

import dataclasses
import os
from typing import Any

import numpy as np
import scipy.sparse
from scipy.special import expit

from svdjax.arrays import checks, lazy, shards
from svdjax.arrays.types import ArrayLike
from svdjax.estimator.scaling import measure_discreteness
from svdjax.fit.tasks import ridge
from svdjax.fit.tasks.calibration import calibrate_scores, compute_posterior
from svdjax.fit.tasks.heads import MultilabelHead, TaskFit
from svdjax.inputs import forms, label_forms
from svdjax.inputs.labels import COLLECTION_TYPES, Labels, check_class_names

EM_STEPS = 3


@lazy.register_pytree
@dataclasses.dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class MultilabelFit(MultilabelHead, TaskFit):
    """What `fit_multilabel` returns; see `TaskFit`.

    Attributes:
        tag_quality: [n, c], a ranking of the entries by how likely each is correct.
        missing_rate: [c], a lower bound on the fraction of a tag's true rows that lack it.
        spurious_rate: [c], a lower bound on the fraction of the other rows that have it.
    """

    tag_quality: np.ndarray
    missing_rate: np.ndarray
    spurious_rate: np.ndarray
    __repr__ = TaskFit.__str__


@shards.disable_mesh()
def fit_multilabel(
    features: Any,
    labels: Any,
    *,
    verified: Any = None,
    sample_weights: ArrayLike | None = None,
    embed: bool | str | os.PathLike[str] = False,
) -> MultilabelFit:
    """Fits a classifier to rows with any number of tags, and finds missing and spurious tags.

    EM alternates a ridge regression on each tag's posterior, with one factorisation for all, and a
    logistic model of its leave-one-out scores under two flip rates.

    Args:
        features: As for `fit_head`, but no `Batches`.
        labels: [n, c] of 0 and 1, as an array or a data frame; or a list of names for each row.
        verified: In the same form: the true tags where someone checked, and else NaN or None.
        sample_weights: [n], at least 0.
        embed: As for `fit_head`.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> tags = rng.random((300, 2)) < 0.4
        >>> x = 8 * tags + rng.normal(size=(300, 2))
        >>> tags[:30, 1] ^= True
        >>> fit_multilabel(x, tags).is_suspect.nonzero()[0].tolist() == list(range(30))
        True
    """
    given, truth, names = _encode_tags(labels, forms.match_columns(verified, labels, "verified"))
    is_verified = ~np.isnan(truth).any(axis=1)
    known = np.where(is_verified[:, None], truth, given)
    problem = ridge.build_problem(features, known, sample_weights, embed)
    weights, has_label = problem.data.weights, ~np.isnan(given).any(axis=1)
    is_given, is_true = (np.ascontiguousarray(tags.T == 1) for tags in (given, known))
    verified_offsets = np.uint8(is_verified) * (2 + 2 * np.uint8(is_true))
    kinds = np.where(has_label, is_given, is_true) + verified_offsets

    posterior = is_true.astype(weights.dtype)
    for _ in range(EM_STEPS):
        fit = ridge.solve_ridge(problem, posterior)
        model = calibrate_scores(fit.predictions, kinds, weights, _measure_continuity(problem, fit))
        logits = model.slope * fit.predictions + model.intercept
        posterior = np.where(is_verified, is_true, compute_posterior(logits, is_given, model))

    is_judged = (weights > 0) | is_verified
    quality = np.where(is_judged, np.where(is_given, posterior, 1 - posterior), 1).T
    is_issue = (quality.prod(axis=1) < 0.5) & has_label
    # The rates miss errors that follow the features, so the ranking heeds the classifier more.
    agreement = np.where(is_judged & ~is_verified, expit(np.where(is_given, logits, -logits)), 1)
    ranking = np.sqrt(quality * agreement.T)
    is_disputed = ((logits > 0) != is_given).any(axis=0) & is_judged & ~is_verified
    is_tagged = np.where(has_label | is_verified, is_given ^ (quality.T < 0.5), logits > 0)
    return MultilabelFit(
        *ridge.export_head(problem, fit, model.slope[:, 0], model.intercept[:, 0]),
        names=names,
        encoding=problem.encoding,
        label_quality=ranking.prod(axis=1) * has_label,
        is_issue=is_issue,
        is_suspect=is_issue | (is_disputed & has_label),
        is_verified=is_verified,
        given_label=given,
        alternative_label=logits.T > 0,
        suggested_label=is_tagged.T,
        tag_quality=ranking,
        missing_rate=model.missing_rate[:, 0],
        spurious_rate=model.spurious_rate[:, 0],
    )


def _encode_tags(labels: Any, verified: Any) -> tuple[np.ndarray, np.ndarray, Any]:
    """Both as [n, c] of 0, 1 and NaN, and the tags' names."""
    names = getattr(labels, "columns", None)
    labels = labels.toarray() if scipy.sparse.issparse(labels) else labels
    if names is None and (parsed := label_forms.parse_labels(labels)) is not None:
        if not any(map(_is_collection, labels := list(labels))):
            raise ValueError("labels has no list of tags. For one class a row, call fit_head.")
        cells = [] if verified is None else [tags for tags in verified if _is_collection(tags)]
        added = Labels.from_cells(cells)
        names = sorted(
            {*parsed.names, *added.names}, key=None if label_forms.is_numbered(parsed) else str
        )
        if len(names) > 1:
            check_class_names(list(map(str, names)), len(labels), "labels")
        labels = _expand_lists(labels, names)
        verified = None if verified is None else _expand_lists(list(verified), names)
    given = np.asarray(label_forms.to_label_array(labels), np.float32)
    truth = np.full_like(given, np.nan) if verified is None else np.asarray(verified, np.float32)
    if given.ndim != 2 or not given.size or truth.shape != given.shape:
        raise ValueError(
            f"labels and verified must be [n, c] or lists of tags, but have shapes {given.shape} "
            f"and {truth.shape}. For one class a row, call fit_head."
        )
    checks.check_class_count(max(given.shape[1], 2))
    if any(((tags != 0) & (tags != 1) & (tags == tags)).any() for tags in (given, truth)):
        raise ValueError("A matrix of tags must hold only 0 and 1. For soft labels, call fit_head.")
    return given, truth, None if names is None else tuple(names)


def _is_collection(cell: Any) -> bool:
    return isinstance(cell, COLLECTION_TYPES)


def _expand_lists(cells: list[Any], names: list[Any]) -> np.ndarray:
    """[n, c], with NaN for a missing cell. An empty list is a row without tags."""
    matrix = Labels.from_cells(cells).reorder(names).to_matrix()
    is_known = matrix.any(axis=1) | np.array(list(map(_is_collection, cells)))
    return np.where(is_known[:, None], matrix, np.float32(np.nan))


def _measure_continuity(problem: ridge.RidgeProblem, fit: ridge.RidgeFit) -> np.ndarray:
    """The fraction [c, 1] of each kernel on continuous columns. A category makes its own gap."""
    squares, discreteness = fit.kernel**2 + 1e-20, measure_discreteness(problem.data.value_counts)
    return np.asarray(1 - squares @ discreteness / squares.sum(axis=1))[:, None]
