"""From a `TrainingSet` to a `HeadFit`: EM, the label issues, any review, and the head."""

import contextlib
import dataclasses
import functools
import warnings
from typing import Any

import numpy as np

from svdjax.arrays import backend, shards, threads
from svdjax.arrays.types import Array, Progress
from svdjax.errors import LeakageWarning
from svdjax.estimator import distillation, result
from svdjax.estimator.operations import normalize
from svdjax.estimator.result import Result
from svdjax.estimator.transition import NoiseModel
from svdjax.fit import (
    annotators,
    dawid_skene,
    export,
    label_issues,
    opinions,
    outliers,
    probabilities,
    voting,
)
from svdjax.fit.label_issues import LabelDiagnostics
from svdjax.fit.nonlinear import build_feature_maps, can_vote_gain
from svdjax.fit.program import Program, build_program
from svdjax.fit.result import HeadFit
from svdjax.fit.review import outcome
from svdjax.fit.training_set import TrainingSet

SET_SIZE_EXPONENT = 0.3
"""Rows of 20 candidates get two and a half times the iterations of single labels."""
MAX_ANNOTATOR_ROUNDS, ANNOTATOR_TOLERANCE = 3, 0.15
"""The annotators and the learners are fitted in turn, until the labels' mean L1 change is less."""
MIN_SIGNIFICANCE = 1.75
"""Standard errors by which the labels must be predictable before any row is flagged."""


@dataclasses.dataclass(frozen=True, eq=False)
class FitArtifacts:
    """A fit with its intermediate results. Classes are indices into `TrainingSet.classes`.

    Attributes:
        fit: As `fit_head` returns it.
        program: The rows as the estimator saw them.
        result: What the estimator found without any verified rows.
        diagnostics: What the labels show with them.
        observed_noise_rate: The rate that the labels show without them.
    """

    fit: HeadFit
    program: Program
    result: Result
    diagnostics: LabelDiagnostics
    observed_noise_rate: float

    @property
    def data(self) -> TrainingSet:
        """The training set."""
        return self.program.data

    @property
    def noise_model(self) -> NoiseModel:
        """The transition model, on the host."""
        return backend.map_tree(np.asarray, self.result.state.noise)

    @functools.cached_property
    def probabilities(self) -> np.ndarray:
        """[c, n], P(class | features), out-of-sample."""
        return self.data.blocks.join(self.result.probabilities)

    @functools.cached_property
    def soft_labels(self) -> np.ndarray:
        """[c, n], P(class | all that is known of the row)."""
        return self.data.blocks.join(self.diagnostics.soft_labels)


def fit_training_set(
    data: TrainingSet,
    *,
    class_prior: np.ndarray | None = None,
    linear: bool = False,
    lift: bool = False,
    store_training_rows: bool = False,
    progress: Progress | None = None,
) -> FitArtifacts:
    """`fit_head` on rows that are already prepared. The options are those of `fit_head`."""
    if class_prior is not None:
        class_prior = np.asarray(class_prior, data.dtype)[data.classes]
        if not class_prior.any():
            raise ValueError("class_prior is 0 for every class that occurs in the labels.")
        class_prior /= class_prior.sum()
    linear = linear or data.side.sparse is not None
    maps = [] if linear else build_feature_maps(data, lift=lift)
    program, stacked, supplied = _run_estimator(build_program(data, maps), class_prior, progress)
    outputs, change = stacked, None
    if data.side.has_features and (
        supplied is not None or data.side.description_scores is not None
    ):
        outputs, change = opinions.apply_opinions(program, stacked, supplied)
    has_signal = bool(outputs.significance > MIN_SIGNIFICANCE)
    before = after = label_issues.diagnose_labels(program, outputs, is_flagging=has_signal)

    verified = np.full(data.row_count, -1) if data.side.verified is None else data.side.verified
    verified = np.where(verified < 0, -1, np.searchsorted(data.classes, verified))
    is_verified = verified >= 0
    is_sample = bool(is_verified.any()) and outcome.has_confirmations(data, verified)
    if is_sample:
        after = outcome.apply_review(program, outputs, before, verified)
    elif is_verified.any():
        after = outcome.apply_corrections(data, before, verified)
    is_outlier = (
        outliers.find_outliers(data, before.issues.is_suspect, data.first_label) & ~is_verified
    )

    state, stacks = outputs.state, (outputs.linear_stack, outputs.stack)
    is_distilled = is_sample or data.side.soft_labels is not None
    if is_distilled:
        soft_labels = data.blocks.join(after.soft_labels)
        if data.side.soft_labels is not None:  # Each counts as far as its likeliest label holds.
            trust = after.issues.label_quality * ~is_verified
            given = normalize(data.side.soft_labels.T[data.classes].astype(data.dtype))
            soft_labels = soft_labels + trust * (given - soft_labels)
        state, *stacks = _distill(program, soft_labels, is_verified, is_outlier)
    elif (is_replaced := is_outlier | is_verified).any():
        targets = np.where(
            is_verified, *map(data.blocks.join, (after.soft_labels, outputs.probabilities))
        )
        arguments = program.dataset, data.blocks.split(targets), data.blocks.split(is_replaced)
        state = distillation.refit_without(state, *arguments, settings=data.settings)
    vote, is_nonlinear = None, not linear and (store_training_rows or can_vote_gain(data, maps))
    if is_nonlinear and not is_distilled:
        vote = voting.fit_vote(program, stacked, after, is_outlier, store_rows=store_training_rows)
    offset = None
    if change is not None and not (is_sample or data.side.sparse):
        offset = opinions.regress_on_features(data, change)
    head, experts = export.export_head(
        program, state, stacks, vote, offset, class_prior, may_clip=not linear
    )

    crowd, votes, names = None, data.side.votes, data.side.annotators
    if votes and names is not None:
        posterior = data.blocks.join(after.soft_labels)
        if not is_sample:
            matrix = dawid_skene.build_vote_matrix(votes, data.row_count, data.classes)
            p = data.blocks.join(outputs.probabilities)
            confidence = annotators.calibrate_confidence(matrix, posterior, p)
            after = after._replace(confidence=np.where(is_verified, after.confidence, confidence))
        crowd = annotators.score_annotators(votes, names, data.classes, posterior)
    fit = HeadFit(
        head.kernel,
        head.bias,
        head.lift,
        issues=after.issues,
        noise=after.noise,
        penalty=float(state.learners[0][0].softmax.penalty),
        has_signal=has_signal or bool(is_verified.any()),
        experts=experts,
        first_label=data.first_label,
        consensus_index=after.consensus,
        confidence=after.confidence,
        is_outlier=is_outlier,
        duplicate_of=data.duplicate_of,
        is_verified=is_verified,
        is_blank=np.zeros(data.row_count, bool),
        annotators=crowd,
    )
    return FitArtifacts(fit, program, outputs, after, before.noise.rate)


def _run_estimator(
    program: Program, class_prior: np.ndarray | None, progress: Progress | None
) -> tuple[Program, Result, np.ndarray | None]:
    """Runs EM, and again if annotators' tables or other models' probabilities are to be added.

    The last result is the logarithm [p, c, n] of those probabilities that were used.
    """
    data, side = program.data, program.data.side
    settings = data.settings
    crowd = side.votes and dawid_skene.build_vote_matrix(side.votes, data.row_count, data.classes)
    if crowd and crowd.is_function.any():  # Labelling functions are known to be noisy.
        settings = dataclasses.replace(settings, noise_penalty=settings.noise_penalty * 2 / 3)
    if data.labels.ndim == 2:  # EM converges more slowly as each row has more candidates.
        set_size = data.labels.sum(axis=0)[data.counted].mean()
        iterations = round(settings.iterations * float(set_size) ** SET_SIZE_EXPONENT)
        settings = dataclasses.replace(settings, iterations=iterations)
    options: dict[str, Any] = {"settings": settings, **program.structure}
    # Rows that share a pattern have one rate of outcomes, which a warm-up would take for noise.
    options |= {"initial_noise": 0.01} if data.is_discrete else {}
    options |= {} if data.blocks.is_stacked else {"callback": progress}

    def run(labels: np.ndarray | None = None, **extra: Any) -> Result:
        dataset = (program if labels is None else program.replace_fields(labels=labels)).dataset
        with threads.reserve_cores() if data.blocks.is_parallel else contextlib.nullcontext():
            return result.run_em(program.spaces, dataset, class_prior, **options, **extra)

    outputs = None
    if crowd:
        crowd = annotators.discount_feature_dependence(crowd, data)
        labels = dawid_skene.estimate_posterior(crowd, data.weights)
        for _ in range(MAX_ANNOTATOR_ROUNDS):
            p = data.blocks.join(run(labels=labels).probabilities).T
            previous, labels = labels, dawid_skene.estimate_posterior(crowd, data.weights, p)
            if abs(labels - previous).sum(axis=0).mean() < ANNOTATOR_TOLERANCE:
                break
        program = program.replace_fields(labels=labels)
    if side.has_features:
        outputs = run()
    rate = None
    if outputs and side.probabilities:
        rate = label_issues.diagnose_labels(program, outputs).noise.rate
    usable, logs = [], None
    for item in side.probabilities:
        if warning := probabilities.describe_leakage(data, item, rate):
            warnings.warn(warning, LeakageWarning, stacklevel=5)
        usable += [item] if not warning or rate is None else []
    if usable or outputs is None:
        logs = probabilities.compute_log_probabilities(data, usable)
        program = program.replace_fields(log_probabilities=logs)
        outputs = run(ignore_learners=not side.has_features)
    return program, outputs, logs


def _distill(
    program: Program, soft_labels: Array, is_verified: np.ndarray, is_outlier: np.ndarray
) -> tuple:
    data = program.data
    is_added = is_verified & (data.given_weights == 0)
    weights = np.where(is_added, data.weights[data.counted].mean(), data.weights * ~is_outlier)
    own_weights = np.where(is_added, weights, data.own_weights * ~is_outlier)
    program = program.replace_fields(labels=soft_labels, weights=weights, own_weights=own_weights)
    arguments = program.spaces, program.dataset
    outputs = distillation.distill(*arguments, settings=data.settings, **program.structure)
    return (outputs[0], *backend.map_tree(shards.to_host, outputs[1:]))
