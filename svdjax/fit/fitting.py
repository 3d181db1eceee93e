"""`fit_head`: a classifier on frozen features, from labels whose noise is unknown."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse

from svdjax.arrays import checks, shards
from svdjax.arrays.batches import Batches, validate_weights
from svdjax.arrays.labels import validate_labels
from svdjax.arrays.rows import Rows
from svdjax.arrays.types import ArrayLike, Progress
from svdjax.errors import NoSignalWarning, OptionError
from svdjax.estimator.settings import Settings
from svdjax.estimator.stacking import validate_class_prior
from svdjax.fit import annotations, sparse
from svdjax.fit.annotations import SideInformation, Votes
from svdjax.fit.consensus import fit_consensus
from svdjax.fit.dawid_skene import aggregate_votes
from svdjax.fit.pipeline import fit_training_set
from svdjax.fit.result import NO_SIGNAL, HeadFit
from svdjax.fit.task_checks import check_task
from svdjax.fit.training_set import TrainingSet
from svdjax.inputs import forms
from svdjax.inputs.label_forms import order_by_class


@shards.disable_mesh()
def fit_head(
    features: Any,
    labels: Any = None,
    *,
    verified: ArrayLike | None = None,
    probabilities: Any = None,
    class_descriptions: Mapping[Any, str] | None = None,
    num_classes: int | None = None,
    class_prior: Any = None,
    sample_weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    linear: bool = False,
    lift: bool = False,
    store_training_rows: bool = False,
    embed: bool | str | os.PathLike[str] = False,
    settings: Settings | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> HeadFit:
    """Fits a classifier to noisy or ambiguous labels, and finds the rows whose labels are wrong.

    It runs EM over a stack of learners and a transition matrix, on leave-one-out logits;
    docs/mathematics.md has the model. It is deterministic, and until rows are verified it is
    unmoved by the scale or offset of any feature. The features must not come from a network trained
    on these labels: `repair` is for that.

    Args:
        features: X [n, d], in memory, memory-mapped or row-sharded; `Batches`; a SciPy sparse
            matrix; a data frame, a `datasets.Dataset`, a dict of columns or a list of records;
            or with `embed`, texts or images. With None, the probabilities
            are the features, side by side, and `predict` takes those too; without those, `Votes`
            are only aggregated.
        labels: Class indices or names [n], with None or NaN for no label; a list of candidates for
            each row; or Y [n, c] with 1 for each candidate. A row with no label or with every label
            gets a suggestion, and does not count in the fit. Or soft labels [n, c], whose rows sum
            to 1; the issues are then about each row's likeliest label. Or `Votes`; the batches then
            hold features alone. Names are sorted, as in `fit.classes`, and come back as names.
        verified: [n], the true class where someone checked, and else -1 or None. Leave `labels` as
            first given: how they erred on these rows corrects the others.
        probabilities: [n, c] from any model that did not train on the row, or a list of such. They
            count as independent evidence for the label issues and the head. `predict` does not need
            them.
        class_descriptions: A phrase for each class, which `embed`'s model turns into zero-shot
            evidence. If the features are embeddings already, `embed` names their model.
        num_classes: c, if it is not the largest index plus one. With names, it confirms that
            all are classes, even "NA" or "Cat" beside "cat". It also confirms that labels which
            look like tags or numeric targets are classes.
        class_prior: The true classes' fractions among these rows, if known: [c], a mapping from
            each class, or "uniform".
        sample_weights: [n], at least 0. Only their ratios matter.
        groups: [n], numbers or names. Rows of a group, such as one patient's, are held out together
            and are no evidence for each other. Exact and near duplicates are found without it.
        linear: Whether to use only the linear learners, so that `kernel` and `bias` are the
            whole model.
        lift: Whether to use the RBF learner, with all of `Settings.prototypes`, whatever it costs.
        store_training_rows: Whether the head may hold training rows, for a vote of nearest
            neighbours. Anyone who has the head can then recover those rows.
        embed: Whether to turn texts and images, alone or in a data frame, into features; or the
            model for that, as in `svdjax.embed`. The head remembers it.
        settings: The constants of the method, for experiments.
        seed: Of the samples and random projections.
        progress: Called with no arguments in each EM iteration, unless those are compiled as one.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> truth = np.arange(300) % 3
        >>> x = 5 * np.eye(3)[truth] + rng.normal(size=(300, 3))
        >>> given = np.where(np.arange(300) < 60, rng.integers(3, size=300), truth)
        >>> fit = fit_head(x, given)
        >>> bool((fit.is_issue == (given != truth)).mean() > 0.99)
        True
    """
    if checks.is_traced(features, labels):
        raise ValueError("fit_head cannot run under jit or vmap. Use svdjax.fit_linear_head there.")
    if linear and (lift or store_training_rows):
        raise ValueError(
            "linear=True rules out the non-linear learners of lift and store_training_rows."
        )
    settings, is_confirmed = settings or Settings(), num_classes is not None
    soft_labels = annotations.validate_soft_labels(labels)
    if soft_labels is not None:  # A row's label is its likeliest class, or none if all tie.
        labels = soft_labels == soft_labels.max(axis=1, keepdims=True)
        is_confirmed, num_classes = True, num_classes or labels.shape[1]
    labels, verified, classes, count = annotations.encode_labels(labels, verified, num_classes)
    num_classes = num_classes or count
    votes, names = annotations.validate_votes(labels) if isinstance(labels, Votes) else (None, None)
    models = annotations.validate_probabilities(probabilities, classes)
    side = SideInformation(
        annotations.validate_verified(verified), votes, names, models, features is not None
    )
    if features is None and votes and not (models or class_descriptions):
        count = num_classes or int(side.classes.max()) + 1
        class_prior = order_by_class(class_prior, classes or range(count), "class_prior")
        known: Any = validate_class_prior(class_prior, count)
        return dataclasses.replace(fit_consensus(side, count, sample_weights, known), names=classes)
    phrases = None
    if class_descriptions is not None:
        described = classes or range(num_classes or len(class_descriptions))
        phrases = order_by_class(class_descriptions, described, "class_descriptions")
        num_classes = len(described)
    features, encoding, blank, scores = _encode_features(features, labels, side, embed, phrases)
    side = side._replace(description_scores=scores, soft_labels=soft_labels)
    if blank.any():
        sample_weights = validate_weights(sample_weights, len(blank)) * ~blank
    if scipy.sparse.issparse(features):
        features, side, settings = _prepare_sparse(features, labels, side, settings, seed)
        if side.sparse and (lift or store_training_rows):
            raise ValueError(
                "lift=True and store_training_rows=True need dense features; a wide sparse matrix "
                "gets a linear head."
            )
    if features is None:
        if not side.probabilities:
            raise ValueError("features is None, so Votes or probabilities must be given.")
        # Confident predictions are near each other without being duplicates.
        features = np.hstack(side.probabilities)
        settings = dataclasses.replace(settings, duplicate_distance=0, outlier_distance=np.inf)
        linear = True
    if side.probabilities and num_classes is None:
        num_classes = side.probabilities[0].shape[1]
    rows = _build_rows(features, labels, side, num_classes, sample_weights)
    class_prior = order_by_class(class_prior, classes or range(rows.num_classes), "class_prior")
    options = {"linear": linear, "lift": lift, "store_training_rows": store_training_rows}
    prior: Any = validate_class_prior(class_prior, rows.num_classes)
    data = TrainingSet(rows, settings, groups=groups, side=side, seed=seed)
    if not (is_confirmed or classes or votes or side.probabilities):
        check_task(data)
    fit = fit_training_set(data, class_prior=prior, progress=progress, **options).fit
    fit = dataclasses.replace(fit, names=classes, encoding=encoding)
    if blank.any():
        fit = fit.with_blanks(blank)
    if not fit.has_signal:
        warnings.warn(NO_SIGNAL, NoSignalWarning, stacklevel=3)
    return fit


def _encode_features(
    features: Any,
    labels: Any,
    side: SideInformation,
    embed: bool | str | os.PathLike[str],
    phrases: list[str] | None,
) -> tuple[Any, Any, np.ndarray, np.ndarray | None]:
    """The features as numbers, any `Schema`, which rows are blank, and the phrases' scores."""
    is_numeric = features is None or isinstance(features, Batches) or forms.is_numeric(features)
    if is_numeric and not embed and phrases is None:
        return features, None, np.zeros(0, bool), None
    if is_numeric and phrases is None:
        raise ValueError("embed is for texts or images, but features holds neither.")
    # Arrays need not wait for Arrow.
    from svdjax.inputs import descriptions, encoders, leakage, schema, tables

    model = embed if isinstance(embed, bool) else os.fspath(embed)
    if is_numeric and phrases is not None:
        if isinstance(model, bool) or features is None or isinstance(features, Batches):
            message = "Class descriptions need texts or images, or embeddings and their {option}."
            raise OptionError(message, "model as embed", "model as --embed MODEL")
        vectors = descriptions.embed_descriptions(phrases, encoders.resolve_encoder(model, phrases))
        x = np.asarray(checks.validate_matrix_shape(features, "features", "[n, d]"))
        return features, None, np.zeros(0, bool), descriptions.score_descriptions(x, vectors)

    table = tables.to_table(features)
    if not side.votes and np.ndim(labels):  # These come before a long embedding.
        validate_labels(labels, num_classes=None, rows=len(table))
        leakage.check_table(table, np.asarray(labels))
    encoding, scores = schema.infer_schema(table, model), None
    if phrases is not None:
        scores = descriptions.score_table(table, encoding, phrases)
    features, blank = encoding.encode(table)
    return features, encoding, blank, scores


def _prepare_sparse(
    matrix: Any, labels: Any, side: SideInformation, settings: Settings, seed: int
) -> tuple[np.ndarray, SideInformation, Settings]:
    """Dense features for the rows, with the matrix itself beside them if they only sum it up."""
    matrix = sparse.validate_sparse(matrix, "features", "[n, d]")
    if matrix.shape[1] <= sparse.SUMMARY_WIDTH:
        return matrix.toarray(), side, settings
    given, size = side.votes.labels if side.votes else labels, matrix.shape[0]
    count = validate_labels(given, num_classes=None, rows=None if side.votes else size)[1]
    checks.check_class_count(max(count, 2))
    rows = sparse.SparseRows(matrix, count)
    # Rows of rare words lie close together in the summary, so its distances show no outliers.
    settings = dataclasses.replace(settings, outlier_distance=np.inf, on_device=False)
    return rows.summarize(seed), side._replace(sparse=rows), settings


def _build_rows(
    features: Any,
    labels: Any,
    side: SideInformation,
    num_classes: int | None,
    weights: ArrayLike | None,
) -> Rows:
    """With labels that stand for any votes, and with room for a class that only `side` names."""
    minimum, batched = side.classes.max(initial=0) + 1, isinstance(features, Batches)
    if side.votes:
        num_classes = num_classes or (batched and features.num_classes) or minimum
        if batched and isinstance(next(iter(features), None), tuple | list):
            raise ValueError("Beside Votes, each batch must be an array of features alone.")
        size = (
            sum(map(len, features)) if batched else len(checks.as_real_array(features, "features"))
        )
        side._replace(verified=None, probabilities=()).check_shapes(size, num_classes)
        labels = aggregate_votes(side.votes, size, num_classes)
        if batched:
            features, labels = features.with_labels(labels), None
    rows = Rows(features, labels, num_classes=num_classes, sample_weights=weights)
    declared = num_classes or (batched and features.num_classes) or rows.matrix
    matrix = rows.arrays and rows.matrix and rows.on_host and not num_classes
    if matrix and rows.arrays and annotations.look_like_votes(np.asarray(rows.arrays[1])):
        raise ValueError(
            "The columns of labels agree with each other, as annotators' votes for 0 or 1 do. If "
            "so, pass svdjax.Votes.from_columns(labels). If they are classes, pass num_classes."
        )
    if minimum > rows.num_classes and not declared:
        rows = Rows(features, labels, num_classes=minimum, sample_weights=weights)
    return rows
