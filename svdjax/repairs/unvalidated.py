"""The decision without validation rows, which needs strong evidence of memorised labels."""

from typing import NamedTuple

import numpy as np

from svdjax import fit
from svdjax.arrays.rows import Rows
from svdjax.arrays.types import Progress
from svdjax.repairs.head_accessor import HeadAccessor
from svdjax.repairs.problem import (
    LayerProbe,
    RepairProblem,
    build_training_set,
    select_noisiest_probe,
)

CONFIDENT_ERROR_QUALITY = 0.1
MIN_CONFIDENT_ERRORS, MIN_ISSUES = 0.05, 0.1
"""The fractions of labels that must be below that quality, and flagged. Fewer could be hard."""
MIN_MEMORIZED = 1 / 3
"""The fraction of the flagged labels that a head which has memorised predicts."""


class Memorization(NamedTuple):
    """The evidence that a head has memorised wrong labels.

    Attributes:
        is_detected: Whether it suffices to change the head.
        teacher: The probe that shows the noise best.
        issue_fraction: The fraction of the labels that its linear fit flags.
        is_noise_measurable: Whether its noise rate can be reported.
        reason: The evidence, in words.
    """

    is_detected: bool
    teacher: LayerProbe
    issue_fraction: float
    is_noise_measurable: bool
    reason: str


def detect_memorization(problem: RepairProblem, progress: Progress | None) -> Memorization:
    """Tests whether some layer shows many wrong labels that the head predicts."""
    sample, teacher = problem.sample, select_noisiest_probe(problem.probes)
    is_flagged = teacher.artifacts.fit.is_issue[sample.indices]
    is_predicted = sample.is_correct(sample.compute_logits(problem.head.weights).argmax(axis=1))
    flagged = float(is_flagged.mean())

    def has_many_errors(probe: fit.FitArtifacts) -> bool:
        confident = np.mean(probe.fit.label_quality[sample.indices] < CONFIDENT_ERROR_QUALITY)
        confirmed = np.mean(probe.fit.is_issue[sample.indices] & is_flagged)
        return bool(confident >= MIN_CONFIDENT_ERRORS and confirmed >= MIN_ISSUES)

    def reject(cause: str, is_noise_measurable: bool) -> Memorization:
        reason = f"Kept the model as it is, without strong evidence of memorisation: {cause}."
        return Memorization(False, teacher, flagged, is_noise_measurable, reason)

    if not has_many_errors(teacher.artifacts):
        # A head that mispredicts many labels has not memorised them.
        is_measurable = is_predicted.mean() < 1 - MIN_ISSUES or flagged > MIN_CONFIDENT_ERRORS
        return reject("no layer shows many labels to be clearly wrong", bool(is_measurable))
    if (memorized := is_predicted[is_flagged].mean()) < MIN_MEMORIZED:
        return reject(f"it predicts only {memorized:.0%} of the flagged labels", True)
    nonlinear = fit.fit_training_set(teacher.artifacts.data, progress=progress)
    if not has_many_errors(nonlinear):
        return reject(f"non-linear boundaries explain the flagged labels at {teacher.name}", False)
    reason = (
        f"At {teacher.name}, {flagged:.0%} of the training labels are flagged, and the model "
        f"predicts {memorized:.0%} of those, so it has memorised them. The head was refitted to "
        "corrected labels."
    )
    return Memorization(True, LayerProbe(teacher.name, nonlinear), flagged, True, reason)


def is_edit_better(
    edited: RepairProblem,
    original: RepairProblem,
    evidence: Memorization,
    progress: Progress | None,
) -> bool:
    """Returns whether an edited network's features predict the corrected labels better, and well.

    A model that predicts its wrong labels errs on at least half as many new rows, so a network
    that errs on fewer is no loss.
    """

    def compute_error_rate(problem: RepairProblem) -> float:
        sample = problem.sample
        labels = evidence.teacher.artifacts.fit.suggested_label[sample.indices]
        data = build_training_set(Rows(sample.features, labels, num_classes=sample.class_count))
        probe = fit.fit_training_set(data, linear=True, progress=progress)
        return float(np.mean(data.classes[probe.probabilities.argmax(axis=0)] != labels))

    error_rate = compute_error_rate(edited)
    return error_rate < evidence.issue_fraction / 2 and error_rate < compute_error_rate(original)


def refit_head(problem: RepairProblem, teacher: LayerProbe) -> HeadAccessor:
    """Distils the teacher's soft labels into the head."""
    weights = problem.constrain_head(fit.distill_head(problem.data, teacher.artifacts.soft_labels))
    return problem.head.replace_weights(problem.calibrate_head(weights, 1, has_prior=True))
