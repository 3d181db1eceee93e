"""`repair`: a better head for a trained classifier, from its activations."""

import dataclasses
from collections.abc import Sequence
from typing import Literal

import numpy as np

from svdjax import fit
from svdjax.arrays import shards
from svdjax.arrays.batches import Batches
from svdjax.arrays.types import ArrayLike, Progress, PyTree
from svdjax.repairs import activations
from svdjax.repairs.activations import Activations, LayerFeatures
from svdjax.repairs.head_accessor import HeadAccessor
from svdjax.repairs.pipeline import RepairResult, run_repair
from svdjax.repairs.problem import RepairOptions, build_training_set
from svdjax.repairs.report import RepairReport
from svdjax.repairs.samples import draw_sample
from svdjax.trees.layers import find_head


@shards.disable_mesh()
def repair(
    params: PyTree,
    features: LayerFeatures,
    labels: ArrayLike | None = None,
    *,
    validation: tuple[LayerFeatures, ArrayLike] | Batches | Literal[False] | None = None,
    verified: ArrayLike | None = None,
    validation_verified: ArrayLike | None = None,
    head: str | None = None,
    logits: ArrayLike | None = None,
    clean_validation: bool = False,
    class_names: Sequence[object] | None = None,
    trust_classes: bool = False,
    deep_head: bool = False,
    progress: Progress | None = None,
) -> tuple[PyTree, RepairReport]:
    """Replaces a classifier's head if another is significantly better on validation rows.

    The candidates are the paper's LIP and plain truncation at every rank, ridge refits, and
    noise-aware refits. The best is applied only if its gain is significant at 5%, corrected for
    the number of candidates; otherwise `params` itself comes back. It is deterministic.

    It first checks that the head can be rewritten, that the features are its inputs, that the
    labels' classes are its classes and that the validation rows are unseen. A failure is a
    `ValueError` that names the cause.

    Args:
        params: PyTree tree with a dense head, named as `list_layers` describes. A head with one
            output is read as the logit of class 1 of 2.
        features: The head's inputs [n, d] on the training rows, or a list of layers' activations
            that ends with them. An earlier layer, the network's own input or a pretrained encoder
            has memorised fewer wrong labels, so include one if you can. Also `Batches` of either.
        labels: The training labels, as class indices [n] or candidate sets [n, c].
        validation: `(features, labels)` or `Batches` for rows that the network never trained on.
            The labels may be as noisy as the rest. Only the head's inputs are needed. With False,
            the head changes only on strong evidence of memorised labels, and the gain is untested.
        verified: [n], the true class of the training rows that someone checked, and else -1. They
            improve the corrected labels, as in `fit_head`. Validation rows still decide.
        validation_verified: The same for randomly chosen validation rows. They give the accuracies
            their intervals, and take no part in the decision.
        head: The head's path, if more than one layer could be it.
        logits: The model's own output [n, c] for the training rows. It confirms that the features
            are the head's inputs, which is otherwise judged from how well the head does on them.
        clean_validation: Whether the validation labels are known to be right. Otherwise their
            noise is estimated from themselves.
        class_names: c names, for the errors.
        trust_classes: Whether to fit the labels even if the head does not seem to be trained on
            them. The head's outputs then mean the labels' classes, whatever they meant before.
        deep_head: Whether to fit a head on all the layers side by side too, as `report.deep_head`.
            It is not a drop-in, and needs every layer for the validation rows.
        progress: Called with no arguments after each EM iteration.

    Returns:
        A tree with the same structure, shapes and dtypes, and the report.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> truth = np.arange(900) % 3
        >>> x = 0.3 * rng.normal(size=(3, 200))[truth] + rng.normal(size=(900, 200))
        >>> y = np.where(rng.random(900) < 0.5, rng.integers(3, size=900), truth)
        >>> overfitted = {"kernel": np.linalg.lstsq(x[:400], np.eye(3)[y[:400]])[0]}
        >>> params, report = repair(overfitted, x[:400], y[:400], validation=(x[400:], y[400:]))
        >>> report.changed, report.accuracy_after.value > report.accuracy_before.value + 0.2
        (True, True)
    """
    validation_layers = activations.split_validation_activations(validation)
    train = activations.split_activations(features, labels)
    layer_count = len(validation_layers.layers) if validation_layers else 0
    if deep_head and layer_count != len(train.layers):
        raise ValueError(
            f"deep_head needs all {len(train.layers)} layers for the validation rows too, but they "
            f"have {layer_count}."
        )
    layer = find_head(params, head, inputs=train.width, outputs=train.class_count)
    (accessor := HeadAccessor(params, layer)).check_editable()
    options = RepairOptions(
        clean_validation, class_names, trust_classes, progress, verified, validation_verified
    )
    result = run_repair(accessor, train, validation_layers, options, logits)
    if deep_head and validation_layers:
        return result.params, _add_deep_head(result, train, validation_layers)
    return result.params, result.report


def _add_deep_head(
    result: RepairResult, train: Activations, validation: Activations
) -> RepairReport:
    teacher = result.teacher.artifacts
    data = build_training_set(rows := train.concatenate_layers(len(teacher.fit.bias)))
    validation_rows = validation.concatenate_layers(rows.num_classes, like=rows)
    sample = draw_sample(validation_rows, activations.MAX_VALIDATION_LOGITS)
    heads = list(fit.distill_heads(data, teacher.soft_labels).values())
    agreements = [sample.is_correct(sample.compute_logits(w).argmax(axis=1)).mean() for w in heads]
    kernel, bias = (array.astype(data.head_dtype) for array in heads[np.argmax(agreements)])
    return dataclasses.replace(
        result.report, deep_head=fit.Head(kernel, bias), deep_head_agreement=float(max(agreements))
    )
