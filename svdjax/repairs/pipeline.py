"""The repair procedure: validate, propose, evaluate, select, apply."""

from typing import NamedTuple, Protocol

import numpy as np

from svdjax import fit
from svdjax.arrays import threads
from svdjax.arrays.types import ArrayLike, Progress, PyTree
from svdjax.fit.accuracy import Estimate, estimate_proportion
from svdjax.repairs import candidates, preconditions, unvalidated
from svdjax.repairs.accuracy import ValidationSet
from svdjax.repairs.activations import Activations
from svdjax.repairs.evaluation import Candidate, FamilyResults, evaluate_baseline, evaluate_family
from svdjax.repairs.head_accessor import HeadAccessor
from svdjax.repairs.problem import LayerProbe, RepairOptions, RepairProblem, build_problem
from svdjax.repairs.report import AS_TRAINED, Outcome, RepairReport
from svdjax.repairs.samples import Sample
from svdjax.repairs.selection import select_candidate

MEMORIZATION_MARGIN = 0.25
"""A probe whose error rate is this fraction below the best head's on validation rows has
memorised."""
MAX_HIDDEN_NOISE = 0.1
MAX_NONLINEAR_ROWS = 8192
"""With more rows a linear teacher is accurate enough, and a non-linear one doubles the time."""
BIASED = (
    "But the verified rows show instance-dependent noise, and validation labels that share it "
    "cannot measure true accuracy. Verify some validation rows too."
)


class BackboneEdit(NamedTuple):
    """A network that was edited below its head, the best of `multiplicity`, and its activations."""

    name: str
    head: HeadAccessor
    train: Activations
    validation: Activations | None
    multiplicity: int = 1


class Network(Protocol):
    """A model that can be run, as `repair_model` has one."""

    def predict_classes(self, head: HeadAccessor) -> np.ndarray:
        """Runs the tree that holds `head` on the validation rows, or else on the first batch."""

    def propose_edit(self, teacher: LayerProbe, validation: Sample | None) -> BackboneEdit | None:
        """Edits the layers below the head, if that is possible."""


class RepairResult(NamedTuple):
    """The tree to return, the report, and the probe whose soft labels are best."""

    params: PyTree
    report: RepairReport
    teacher: LayerProbe


def run_repair(
    head: HeadAccessor,
    train: Activations,
    validation: Activations | None,
    options: RepairOptions,
    logits: ArrayLike | None = None,
    network: Network | None = None,
) -> RepairResult:
    """Repairs a head from its activations, and with a `network` the layers below it too."""
    are_inputs_known = logits is not None or network is not None
    truth = _validate_truth(options.validation_verified, validation, head.class_count)
    problem, rows = build_problem(head, train, validation, options, logits, are_inputs_known)
    if rows is None:
        return _repair_without_validation(problem, network, options.progress)

    kernel = head.weights[0]
    with threads.limit_blas_if_small(kernel.size * min(kernel.shape)):
        families = [family for propose in candidates.PROPOSERS for family in propose(problem)]
    baseline = evaluate_baseline(problem, rows)
    results = [evaluate_family(family, problem, rows, baseline) for family in families]
    students = (c for family in results for c in family.candidates if c.teacher)
    teacher = max(students, key=lambda c: (c.log_likelihood, c.agreement)).teacher
    assert teacher
    # The weights that rare classes keep would not fit an edited network.
    may_edit = teacher.artifacts.fit.has_signal and not problem.constraints.is_rare.any()
    if network and may_edit and (edit := network.propose_edit(teacher, rows.sample)):
        results.append(_evaluate_edit(edit, teacher, problem, rows, baseline))

    def verify(candidate: Candidate) -> Candidate:
        if network is None:
            return candidate
        predicted = network.predict_classes(candidate.head)[candidate.sample.indices]
        preconditions.check_predictions_match(candidate.compute_logits(), predicted)
        return candidate._replace(predicted=predicted)

    baseline = verify(baseline)
    has_signal = any(probe.artifacts.fit.has_signal for probe in problem.probes)
    selected, comparison, trials, reason = select_candidate(
        results, baseline, rows, verify, has_signal
    )

    agreement = max(baseline.agreement, *(c.agreement for r in results for c in r.candidates))
    probes = [teacher, *problem.probes[::-1]]
    clean = next((p for p in probes if not _has_memorized(p, problem, rows, agreement)), None)
    artifacts, is_changed = (clean or teacher).artifacts, selected is not baseline
    noise = artifacts.fit.noise
    hidden_noise = noise.interval[0] - artifacts.observed_noise_rate
    if noise.verified and hidden_noise > MAX_HIDDEN_NOISE and not rows.is_clean and truth is None:
        comparison, reason = None, f"{reason} {BIASED}"
    accuracies = [_bound_accuracy(c, rows, truth) for c in (baseline, selected)]
    if comparison and truth is None:  # Instance-dependent noise could put the truth anywhere.
        estimates = comparison.before, comparison.after if is_changed else comparison.before
        accuracies = [e if rows.is_clean else Estimate(e.value, 0.0, 1.0) for e in estimates]
    report = RepairReport(
        head=head.layer.path,
        outcome=Outcome.VALIDATED if is_changed else Outcome.KEPT,
        chosen=selected.family if is_changed else AS_TRAINED,
        reason=reason,
        issues=artifacts.fit.issues,
        noise=noise if clean else noise.as_unmeasured(),
        validation_rows=len(rows.counted),
        agreement_before=baseline.agreement,
        agreement_after=selected.agreement,
        trials=trials,
        accuracy_before=accuracies[0],
        accuracy_after=accuracies[1],
        set_aside=len(rows.sample) - len(rows.counted),
    )
    return RepairResult(selected.head.params, report, teacher)


def _validate_truth(
    verified: ArrayLike | None, validation: Activations | None, class_count: int
) -> np.ndarray | None:
    if (truth := fit.validate_verified(verified)) is not None:
        if validation is None:
            raise ValueError("validation_verified needs validation rows.")
        row_count = len(validation.get_rows(-1, class_count).read_labels()[1])
        fit.SideInformation(truth).check_shapes(row_count, class_count)
    return truth


def _bound_accuracy(
    candidate: Candidate, validation: ValidationSet, truth: np.ndarray | None
) -> Estimate | None:
    """The true accuracy on new rows, from the verified classes [n] of some validation rows."""
    if truth is None:
        return None
    counted, predicted = validation.counted, candidate.predicted
    truth, strata = truth[candidate.sample.indices], 1 * candidate.sample.is_correct(predicted)
    columns = (column[counted] for column in (strata, truth >= 0, predicted == truth))
    return estimate_proportion(*columns, for_new_rows=True)


def _evaluate_edit(
    edit: BackboneEdit,
    teacher: LayerProbe,
    problem: RepairProblem,
    validation: ValidationSet,
    baseline: Candidate,
) -> FamilyResults:
    assert edit.validation
    problem, artifacts = problem.replace_network(edit.head, edit.train), teacher.artifacts
    if problem.data.row_count <= MAX_NONLINEAR_ROWS:
        artifacts = fit.fit_training_set(artifacts.data)
    heads = fit.distill_heads(problem.data, artifacts.soft_labels)
    heads = {"head as trained": edit.head.weights} | heads
    validation = validation._replace(
        sample=edit.validation.draw_validation_sample(problem.data.rows)
    )
    family = candidates.build_family(edit.name, heads, teacher)
    return evaluate_family(family, problem, validation, baseline, edit.multiplicity)


def _has_memorized(
    probe: LayerProbe, problem: RepairProblem, validation: ValidationSet, agreement: float
) -> bool:
    """Whether it agrees with far more training labels than the best head's `agreement` allows."""
    sample = problem.sample
    own = sample.is_correct(sample.get_loo_logits(probe.artifacts).argmax(axis=1)).mean()
    variance = agreement * (1 - agreement) * (1 / len(sample) + 1 / len(validation.sample))
    return bool(own - agreement > max(MEMORIZATION_MARGIN * (1 - agreement), 3 * variance**0.5))


def _repair_without_validation(
    problem: RepairProblem, network: Network | None, progress: Progress | None
) -> RepairResult:
    evidence = unvalidated.detect_memorization(problem, progress)
    teacher, reason, probe = evidence.teacher, evidence.reason, evidence.teacher.artifacts.fit
    head, outcome, chosen = problem.head, Outcome.KEPT, AS_TRAINED
    if evidence.is_detected:
        outcome, chosen = Outcome.UNVALIDATED, f"relabelled from {teacher.name}"
        may_edit = not problem.constraints.is_rare.any()
        if network and may_edit and (edit := network.propose_edit(teacher, None)):
            edited = problem.replace_network(edit.head, edit.train)
            if unvalidated.is_edit_better(edited, problem, evidence, progress):
                problem, chosen = edited, edit.name
                reason += f" The network was edited too ({chosen}), which fits those better."
        head = unvalidated.refit_head(problem, teacher)
        reason += " The gain is untested: only rows that the model never saw can show it."
        if network:
            predicted, indices = network.predict_classes(head), problem.sample.indices
            logits = problem.sample.compute_logits(head.weights)[indices < len(predicted)]
            preconditions.check_predictions_match(logits, predicted[indices[: len(logits)]])
    noise = probe.noise if evidence.is_noise_measurable else probe.noise.as_unmeasured()
    report = RepairReport(head.layer.path, outcome, chosen, reason, probe.issues, noise)
    return RepairResult(head.params, report, teacher)
