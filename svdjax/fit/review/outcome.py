"""The label issues of all rows once some have been verified."""

import functools
from typing import Any

import numpy as np

from svdjax.arrays import backend, threads
from svdjax.arrays.labels import expand_labels
from svdjax.arrays.types import Array
from svdjax.estimator.result import Result
from svdjax.fit import label_issues
from svdjax.fit.label_issues import LabelDiagnostics
from svdjax.fit.program import Program
from svdjax.fit.review import cases, rate
from svdjax.fit.review.correction import fit_correction
from svdjax.fit.training_set import TrainingSet

SUSPECT_THRESHOLD = 2 / 3
"""A label of less quality is a suspect."""


def apply_review(
    program: Program, found: Result, before: LabelDiagnostics, verified: np.ndarray
) -> LabelDiagnostics:
    """Corrects every row's posterior, and pins the verified ones.

    Args:
        program: The rows.
        found: The fit without the verified rows, whose errors on them are therefore typical.
        before: Its diagnostics.
        verified: [n], each row's verified index in `TrainingSet.classes`, or -1.
    """
    data, is_verified, size = program.data, verified >= 0, cases.get_max_cases(program.data)
    rows = np.sort(np.random.default_rng(data.seed).permutation(np.flatnonzero(is_verified))[:size])
    p = data.blocks.join(found.probabilities)
    embeddings = data.blocks.join(data.blocks.scan(_embed, cases.build_metrics(data))[0])

    def describe(rows: np.ndarray) -> cases.Cases:
        own = tuple(item[:, rows] for item in embeddings)
        return cases.build_cases(program, found, rows, p[:, rows], own)

    with threads.limit_blas_to_one_thread():  # Thousands of small products gain nothing from more.
        correction = fit_correction(reviewed := describe(rows), verified[rows])
    chunks = np.array_split(np.arange(data.row_count), -(-data.row_count // size))
    logits = (correction.compute_logits(describe(chunk)) for chunk in chunks)
    posterior = np.hstack([backend.softmax(item, axis=1)[0].T for item in logits]).astype(
        data.dtype
    )
    is_given = expand_labels(data.labels, len(p), bool)
    unpinned = (posterior * is_given).sum(axis=0)
    unpinned[rows] = (
        backend.softmax(correction.out_of_fold, axis=1)[0] * (reviewed.labels > 0)
    ).sum(axis=1)
    pinned = expand_labels(verified, len(p), data.dtype) + np.float32(1e-20) * posterior
    posterior = np.where(is_verified, pinned, posterior)
    labels = data.labels, data.classes, data.rows.num_classes, data.given_weights
    after = label_issues.diagnose_posterior(*labels, posterior)

    issues, has_label = after.issues, data.given_weights > 0
    is_suspect = (issues.label_quality < SUSPECT_THRESHOLD) & (issues.label_quality > 0)
    columns = (
        before.issues.label_quality,
        unpinned,
        data.given_weights,
        is_verified,
        issues.is_issue,
    )
    arguments: Any = [item[has_label] for item in columns]
    median, low, high = rate.estimate_noise_rate(*arguments, seed=data.seed)
    noise = after.noise._replace(rate=median, interval=(low, high), verified=int(is_verified.sum()))
    issues = issues._replace(is_suspect=is_suspect)
    return after._replace(issues=issues, noise=noise, soft_labels=data.blocks.split(posterior))


def has_confirmations(data: TrainingSet, verified: np.ndarray) -> bool:
    """Returns whether the verified rows can be a sample, and not just a list of corrections."""
    rows = np.flatnonzero(verified >= 0)
    is_given = expand_labels(data.labels[..., rows], len(data.classes), bool)
    return bool(is_given[verified[rows], np.arange(len(rows))].any() or not is_given.any())


def apply_corrections(
    data: TrainingSet, before: LabelDiagnostics, verified: np.ndarray
) -> LabelDiagnostics:
    """Pins rows that were selected because they are wrong, which show nothing about the others."""
    is_verified, soft_labels = verified >= 0, data.blocks.join(before.soft_labels)
    known = expand_labels(verified, len(data.classes), data.dtype)
    labels = data.labels, data.classes, data.rows.num_classes, data.given_weights
    pinned = label_issues.diagnose_posterior(*labels, known + np.float32(1e-20) * soft_labels)
    select = functools.partial(np.where, is_verified)
    return LabelDiagnostics(
        backend.map_tree(select, pinned.issues, before.issues),
        before.noise,
        select(pinned.consensus, before.consensus),
        select(pinned.confidence, before.confidence),
        data.blocks.split(select(known, soft_labels)),
    )


def _embed(x: Array, metrics: tuple) -> tuple[tuple, None]:
    return cases.embed_rows(x, metrics), None
