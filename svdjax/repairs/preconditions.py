"""What must hold before a head may change. Otherwise a significant gain could be a loss.

Each failure is a `ValueError` that names its cause.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import scipy.optimize

from svdjax.arrays import checks
from svdjax.arrays.types import ArrayLike
from svdjax.fit import FitArtifacts, TrainingSet
from svdjax.inputs.strings import format_values
from svdjax.repairs.class_constraints import match_class_fractions
from svdjax.repairs.samples import Sample

MAX_PERMUTED_CLASSES = 2048
MIN_RELATIVE_AGREEMENT = 0.8
"""On its training rows, a head has at least this fraction of a new probe's lead over chance."""
MAX_LEAKED_FRACTION = 0.05
"""A few validation rows that duplicate training rows are excluded. More imply undetected ones."""
LOGIT_TOLERANCE = 0.03
"""The relative error between two computations of the same logits, which allows for bfloat16."""


def check_class_coverage(data: TrainingSet, names: Sequence[object]) -> None:
    """Raises unless every class of the head is some training row's label."""
    if len(absent := np.setdiff1d(np.arange(len(names)), data.classes)):
        raise ValueError(
            f"No training row is labelled with {len(absent)} of the head's {len(names)} classes "
            f"({format_values(names[k] for k in absent.tolist())}), so a new head would "
            "never predict them. Give rows of every class."
        )


def check_class_order(
    sample: Sample, logits: np.ndarray, names: Sequence[object], split: str
) -> None:
    """Raises if logits [m, c] agree significantly better with the labels once permuted."""
    if sample.class_count > MAX_PERMUTED_CLASSES:
        return
    permutation, output_gains, row_gains = _match_outputs_to_labels(sample, logits)
    if _is_significant(row_gains):
        output = int(output_gains.argmax())
        raise ValueError(
            f"The model agrees with {100 * row_gains.mean():.1f} points more of the {split} labels "
            f"if the classes are reordered: its output {output} looks like "
            f"{names[permutation[output]]!r}, not {names[output]!r}. Check the order of the "
            "classes, that indices start at 0, and that the features are the head's own inputs."
        )


def is_trained_up_to_permutation(sample: Sample, logits: np.ndarray, probe: FitArtifacts) -> bool:
    """Returns whether logits [m, c] are about as accurate as a probe's, in any order of classes."""
    if sample.class_count > MAX_PERMUTED_CLASSES:
        return True
    permutation, _, row_gains = _match_outputs_to_labels(sample, logits)
    predicted = predict_with_matched_prior(sample, logits)
    if not (sample.is_above_chance(predicted) or _is_significant(row_gains)):
        return False
    predicted = permutation[predicted]
    by_probe = predict_with_matched_prior(sample, sample.get_loo_logits(probe))
    level = sample.compute_chance_level(predicted)
    required = level + MIN_RELATIVE_AGREEMENT * (sample.is_correct(by_probe).mean() - level)
    return bool(sample.is_correct(predicted).mean() > required)


def check_trained(
    sample: Sample, logits: np.ndarray, probe: FitArtifacts, *, are_inputs_known: bool
) -> None:
    """Raises if the head is far less accurate on its training rows than a probe is out of sample.

    With `are_inputs_known`, the model's own output has shown that the features are the head's
    inputs, so a head that is merely undertrained passes.
    """
    if not probe.fit.has_signal:
        return
    predicted = predict_with_matched_prior(sample, logits)
    by_probe = predict_with_matched_prior(sample, sample.get_loo_logits(probe))
    agreement, reference = (sample.is_correct(item).mean() for item in (predicted, by_probe))
    level = sample.compute_chance_level(predicted)
    standard_error = np.sqrt(reference * (1 - reference) * 2 / len(sample))
    is_worse = agreement + 2 * standard_error < level + MIN_RELATIVE_AGREEMENT * (reference - level)
    if not sample.is_above_chance(predicted) and (is_worse or sample.is_above_chance(by_probe)):
        raise ValueError(
            f"The model agrees with {agreement:.1%} of the training labels, no better than chance "
            f"({level:.1%}), though the features predict them. Check that the labels are those "
            "that it was trained on, with its order of classes"
            + ("." if are_inputs_known else ", and that the features are the head's own inputs.")
        )
    if is_worse and not are_inputs_known:
        raise ValueError(
            f"The head agrees with {agreement:.1%} of its training labels, where a linear probe "
            f"reaches {reference:.1%} out of sample. So the features are probably not "
            "its inputs: are they from another layer, or pooled or scaled otherwise? To check, "
            "pass the model's own logits for the training rows too."
        )


def check_model_logits(
    sample: Sample, head_logits: np.ndarray, logits: ArrayLike, row_count: int
) -> None:
    """Raises unless the head's logits for the sample match the model's `logits` for all rows."""
    array = checks.validate_matrix_shape(logits, "logits", "[n, c]")
    if (len(array), max(array.shape[1], 2)) != (expected := (row_count, sample.class_count)):
        raise ValueError(f"logits must have shape {expected}, but has {array.shape}.")
    if find_logit_scale(head_logits, np.asarray(array[sample.indices])) is None:
        raise ValueError(
            "The head does not turn these features into the model's logits. So the features are "
            "not its inputs, the layer is not the head, or the rows do not line up."
        )


def check_predictions_match(logits: np.ndarray, predicted: np.ndarray) -> None:
    """Raises unless the model's own classes [m] are the argmax of logits [m, c], up to rounding."""
    if not len(logits):
        return
    margins = logits.max(axis=1) - logits[np.arange(len(logits)), predicted]
    if (fraction := np.mean(margins > LOGIT_TOLERANCE * np.ptp(logits, axis=1).mean())) > 0.01:
        raise ValueError(
            f"On {fraction:.0%} of the rows the model's output is not its head's. Does it "
            "use the head's weights elsewhere too, change them as it runs, or run at random?"
        )


def check_validation_leakage(data: TrainingSet, validation: Sample) -> np.ndarray:
    """Returns which validation rows [m] duplicate neither a training row nor an earlier one.

    Raises if more of them duplicate training rows than training rows do among themselves.
    """
    groups = data.group_with(validation.features, validation.is_given.argmax(axis=1))
    train_groups, validation_groups = np.split(groups, [data.row_count])
    train_counts = np.bincount(train_groups, minlength=len(groups))
    is_leaked, rate = train_counts[validation_groups] > 0, np.mean(train_counts[train_groups] > 1)
    limit = rate + MAX_LEAKED_FRACTION + 3 * np.sqrt(rate * (1 - rate) / len(validation))
    if is_leaked.mean() > (limit if data.is_discrete else min(limit, 0.9)) and is_leaked.sum() > 3:
        raise ValueError(
            f"{is_leaked.mean():.0%} of the validation rows are also training rows, or near "
            f"duplicates of them; the first is row {validation.indices[is_leaked.argmax()]}. They "
            "must be rows that the network never trained on, because its features have memorised "
            "the wrong labels of the rest."
        )
    if data.is_discrete:  # New rows repeat these patterns too, each with a label of its own.
        return np.ones(len(validation), bool)
    first = np.unique(validation_groups, return_index=True)[1]
    return ~is_leaked & np.isin(np.arange(len(validation)), first)


def find_logit_scale(logits: np.ndarray, output: np.ndarray) -> float | None:
    """Returns the s > 0 for which `output` [m, c] is s * logits or its (log) softmax, or None."""
    eps = float(jnp.finfo(output.dtype).eps) if jnp.issubdtype(output.dtype, jnp.floating) else 0
    logits, output = np.asarray(logits, np.float64), np.asarray(output, np.float64)
    if not np.isfinite(logits).all() or np.isnan(output).any():
        return None
    forms = [(output, False), (output, True)]
    if output.shape[1] == 1:
        forms = [(np.hstack([0 * output, output]), False), (np.hstack([1 - output, output]), True)]
    for values, are_probabilities in forms:
        if are_probabilities and not ((values >= 0).all() and abs(values.sum(1) - 1).max() < 0.02):
            continue
        is_precise = values > 1e-3 if are_probabilities else np.isfinite(values)
        observed = np.log(np.maximum(values, 1e-3)) if are_probabilities else values
        top = np.arange(len(values)), values.argmax(axis=1)
        x, y = ((item - item[top][:, None])[is_precise] for item in (logits, observed))
        scale = x @ y / (x @ x) if x.any() else 1.0
        rounding = eps * (1 if are_probabilities else np.abs(observed[is_precise]).mean())
        max_residual = LOGIT_TOLERANCE * np.linalg.norm(y) + rounding * np.sqrt(len(y))
        margin = scale * (logits.max(axis=1) - logits[top]).max()
        max_margin = LOGIT_TOLERANCE * scale * np.ptp(logits, axis=1).max() + 4 * rounding
        if scale > 0 and margin <= max_margin and np.linalg.norm(y - scale * x) <= max_residual:
            return 1.0 if abs(scale - 1) < LOGIT_TOLERANCE else float(scale)
    return None


def predict_with_matched_prior(sample: Sample, logits: np.ndarray) -> np.ndarray:
    """Predicts each class [m] about as often as it is given, which removes any class weighting."""
    centered = logits - logits.mean(axis=0)
    scaled = centered * (10 / (centered.std(axis=1).mean() + 1e-30))
    offset = match_class_fractions(scaled, sample.label_distributions.mean(axis=0))
    return (scaled + offset).argmax(axis=1)


def _match_outputs_to_labels(sample: Sample, logits: np.ndarray) -> tuple[np.ndarray, ...]:
    """The best permutation [c] on half the rows, its gain by output [c], and on the other half."""
    predicted = predict_with_matched_prior(sample, logits)
    is_fitted = np.random.default_rng(0).random(len(sample)) < 0.5
    counts = 0.5 * np.eye(sample.class_count)
    np.add.at(counts, predicted[is_fitted], sample.is_given[is_fitted])
    outputs, permutation = scipy.optimize.linear_sum_assignment(counts, maximize=True)
    row_gains = 1 * sample.is_correct(permutation[predicted]) - sample.is_correct(predicted)
    return permutation, counts[outputs, permutation] - counts.diagonal(), row_gains[~is_fitted]


def _is_significant(gains: np.ndarray) -> bool:
    return bool(gains.sum() > 4 * np.sqrt(np.count_nonzero(gains)))
