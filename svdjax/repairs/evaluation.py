"""Scoring candidate heads on the validation rows, each as it would be stored."""

from typing import NamedTuple

import numpy as np

from svdjax.repairs.accuracy import ValidationSet, calibrate_logits
from svdjax.repairs.candidates import Family
from svdjax.repairs.head_accessor import HeadAccessor
from svdjax.repairs.problem import LayerProbe, RepairProblem
from svdjax.repairs.samples import Sample

PRUNE_Z_THRESHOLD = 3.0
"""A candidate that agrees less than the model by this many standard errors is not calibrated."""


class Candidate(NamedTuple):
    """One head and its results.

    Attributes:
        head: The tree that holds it.
        sample: The validation rows, as that tree's network computes them.
        predicted: [m], its classes.
        log_likelihoods: Of each counted row; None if the candidate was pruned.
        family: The name of its `Family`.
        setting: Its setting there.
        teacher: As in `Family`.
        multiplicity: From how many heads it was selected on the same rows.
    """

    head: HeadAccessor
    sample: Sample
    predicted: np.ndarray
    log_likelihoods: np.ndarray | None
    family: str = ""
    setting: str = ""
    teacher: LayerProbe | None = None
    multiplicity: int = 1

    @property
    def agreement(self) -> float:
        """The fraction of rows whose labels include its prediction."""
        return float(self.sample.is_correct(self.predicted).mean())

    @property
    def log_likelihood(self) -> float:
        """Of all counted rows."""
        values = self.log_likelihoods
        return -np.inf if values is None else float(values.sum(dtype=np.float64))

    def compute_logits(self) -> np.ndarray:
        """Returns its logits [m, c]."""
        return self.sample.compute_logits(self.head.weights)


class FamilyResults(NamedTuple):
    """A family's calibrated candidates, and the agreement of every member by setting."""

    candidates: list[Candidate]
    agreements: dict[str, float]


def evaluate_baseline(problem: RepairProblem, validation: ValidationSet) -> Candidate:
    """Evaluates the head as it was trained. Its class weighting does not count against it."""
    logits = validation.sample.compute_logits(problem.head.weights)
    log_likelihoods = calibrate_logits(validation, logits - problem.constraints.logit_bias)[1]
    return Candidate(problem.head, validation.sample, logits.argmax(axis=1), log_likelihoods)


def evaluate_family(
    family: Family,
    problem: RepairProblem,
    validation: ValidationSet,
    baseline: Candidate,
    multiplicity: int = 1,
) -> FamilyResults:
    """Constrains, calibrates and scores each member of a family."""
    sample, has_prior = validation.sample, family.teacher is not None
    members, results = list(range(len(family.settings))), FamilyResults([], {})
    if family.predict_all:
        agreements = sample.is_correct(np.asarray(family.predict_all(sample.features))).mean(axis=1)
        results.agreements.update(zip(family.settings, agreements.tolist(), strict=True))
        members, multiplicity = [int(agreements.argmax())], multiplicity * len(members)
    for member in members:
        weights, factor, likelihoods = problem.constrain_head(family.get_weights(member)), 0.0, None
        logits = sample.compute_logits(problem.calibrate_head(weights, 1, has_prior))
        gains = compute_agreement_gains(validation, logits.argmax(axis=1), baseline)
        if gains.sum() >= -PRUNE_Z_THRESHOLD * np.sqrt(np.count_nonzero(gains)):
            factor, likelihoods = calibrate_logits(validation, sample.compute_logits(weights))
        head = problem.head.replace_weights(problem.calibrate_head(weights, factor or 1, has_prior))
        predicted = sample.compute_logits(head.weights).argmax(axis=1)
        # A constant prediction of the most common label can agree well.
        likelihoods = likelihoods if factor and sample.is_above_chance(predicted, 2) else None
        origin = family.name, family.settings[member], family.teacher, multiplicity
        results.candidates.append(Candidate(head, sample, predicted, likelihoods, *origin))
        results.agreements.setdefault(family.settings[member], results.candidates[-1].agreement)
    return results


def compute_agreement_gains(
    validation: ValidationSet, predicted: np.ndarray, baseline: Candidate
) -> np.ndarray:
    """Returns 1, 0 or -1 for each counted row, for classes [m] against the baseline's."""
    is_correct = validation.sample.is_correct
    return (1 * is_correct(predicted) - is_correct(baseline.predicted))[validation.counted]
