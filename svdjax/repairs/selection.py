"""Selecting the best candidate whose gain is statistically significant, or else the baseline."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from svdjax.repairs import significance
from svdjax.repairs.accuracy import AccuracyComparison, ValidationSet, compare_accuracy
from svdjax.repairs.evaluation import Candidate, FamilyResults, compute_agreement_gains
from svdjax.repairs.report import Trial

SIGNIFICANCE_LEVEL = 0.05
"""The family-wise error rate: the probability of selecting any candidate if none is better."""
NOISE_AWARE_FRACTION = 0.9
"""Of that level. These candidates are the likeliest to help."""
MIN_VALIDATION_ROWS = 30
MAX_COMPARED_CANDIDATES = 3


class Selection(NamedTuple):
    """The selected candidate, its accuracy beside the baseline's, and the reason."""

    candidate: Candidate
    comparison: AccuracyComparison | None
    trials: tuple[Trial, ...]
    reason: str


def select_candidate(
    results: Sequence[FamilyResults],
    baseline: Candidate,
    validation: ValidationSet,
    verify: Callable[[Candidate], Candidate],
    has_training_signal: bool,
) -> Selection:
    """Selects the likeliest candidate that is significantly better and also more accurate.

    `verify` returns a candidate with the predictions of the model that holds it.
    """
    candidates = [candidate for family in results for candidate in family.candidates]
    pairs = zip(candidates, _compute_p_values(candidates, baseline, validation), strict=True)
    ranked = sorted(pairs, key=lambda c: (c[1] > SIGNIFICANCE_LEVEL, -c[0].log_likelihood, c[1]))
    (best, best_p), count = ranked[0], sum(len(family.agreements) for family in results)

    def compare(candidate: Candidate) -> AccuracyComparison:
        logits = baseline.compute_logits(), candidate.compute_logits()
        return compare_accuracy(validation, logits, (baseline.predicted, candidate.predicted))

    def keep_baseline(reason: str, comparison: AccuracyComparison | None = None) -> Selection:
        trials = _list_trials(results, ranked)
        return Selection(baseline, comparison, trials, f"Kept the model as it is: {reason}")

    if (row_count := len(validation.counted)) < MIN_VALIDATION_ROWS:
        return keep_baseline(
            f"{row_count} validation rows are too few; the minimum is {MIN_VALIDATION_ROWS}."
        )
    has_signal = any(baseline.sample.is_above_chance(c.predicted) for c in [baseline, *candidates])
    has_signal = has_signal or min(p for _, p in ranked) <= SIGNIFICANCE_LEVEL / 10
    if not (has_training_signal and has_signal):
        split = "validation" if has_training_signal else "training"
        return keep_baseline(f"the {split} labels carry no detectable signal. Do the rows line up?")

    for candidate, p in ranked[:MAX_COMPARED_CANDIDATES]:
        if p > SIGNIFICANCE_LEVEL:
            break
        comparison = compare(candidate)
        if _is_more_accurate(comparison) and comparison.balanced_gain.value >= 0:
            selected = verify(candidate)
            if not np.array_equal(selected.predicted, candidate.predicted):
                comparison = compare(selected)
            reason = (
                f"Chose {selected.family} ({selected.setting}): it explains the validation labels "
                f"significantly better (p = {p:.2g}, corrected for {count} candidates), "
                f"and gains about {_format_gain(comparison)} of estimated accuracy."
            )
            trials = _list_trials(results, [(selected, p), *ranked])
            return Selection(selected, comparison, trials, reason)
    comparison = compare(best)
    reason = f"none of the {count} candidates explains the validation labels better."
    if best_p <= SIGNIFICANCE_LEVEL:
        reason = f"{best.family} explains the validation labels better, but " + (
            "at the cost of the rarer classes."
            if _is_more_accurate(comparison)
            else f"its gain of {_format_gain(comparison)} is within the sampling error."
        )
    elif best.log_likelihood > baseline.log_likelihood:
        reason = (
            f"the gain of the best of {count} candidates, {best.family}, is not significant "
            f"(p = {best_p:.2f}). More validation rows could show one."
        )
    return keep_baseline(reason, comparison)


def _compute_p_values(
    candidates: Sequence[Candidate], baseline: Candidate, validation: ValidationSet
) -> list[float]:
    """For each candidate, the least of the p-values of its likelihood and of its agreement."""
    p_values, reference = np.ones(len(candidates)), np.asarray(baseline.log_likelihoods)
    for is_noise_aware, fraction in (True, NOISE_AWARE_FRACTION), (False, 1 - NOISE_AWARE_FRACTION):
        group = {
            index: candidate
            for index, candidate in enumerate(candidates)
            if bool(candidate.teacher) == is_noise_aware and candidate.log_likelihoods is not None
        }
        if not group:
            continue
        row_gains = [
            (
                c.log_likelihoods - reference,
                compute_agreement_gains(validation, c.predicted, baseline),
            )
            for c in group.values()
        ]
        total_gains = np.array([c.log_likelihood - baseline.log_likelihood for c in group.values()])
        smallest = np.minimum(
            significance.compute_p_values(np.concatenate(row_gains).T).reshape(-1, 2).min(axis=1),
            significance.compute_ratio_p_values(total_gains),
        )
        p_values[list(group)] = smallest * [c.multiplicity for c in group.values()] / fraction
    return p_values.clip(0, 1).tolist()


def _list_trials(
    results: Sequence[FamilyResults], ranked: Sequence[tuple[Candidate, float]]
) -> tuple[Trial, ...]:
    best = {candidate.family: (candidate, p) for candidate, p in reversed(ranked)}
    rows = ((*best[family.candidates[0].family], family.agreements) for family in results)
    return tuple(Trial(c.family, c.setting, c.agreement, p, scores) for c, p, scores in rows)


def _is_more_accurate(comparison: AccuracyComparison) -> bool:
    """Whether the gain's interval reaches less far below 0 than its estimate lies above."""
    return comparison.gain.value > max(-comparison.gain.low, 0)


def _format_gain(comparison: AccuracyComparison) -> str:
    return f"{100 * comparison.gain.value:.1f} points"
