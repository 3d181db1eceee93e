"""Each row's label quality and flags, and the estimate of the noise that follows from them."""

import sys
from typing import Any, NamedTuple

import numpy as np

from svdjax.arrays import backend, checks, shards
from svdjax.arrays.labels import expand_labels
from svdjax.arrays.types import Array, PyTree
from svdjax.estimator import label_quality, result
from svdjax.estimator.data import scan_batches
from svdjax.estimator.label_quality import RowScores
from svdjax.estimator.transition import NoiseModel
from svdjax.fit.program import Program

ONE_SIDED_90 = 1.2816
UNMEASURED = (
    "The noise cannot be measured: no layer is known to be free of memorised labels, and those "
    "look right. Give an earlier layer, or the features of a network that never saw these labels."
)


class NoiseEstimate(NamedTuple):
    """What the labels look like, given the estimated true classes.

    Instance-dependent noise looks like classes that overlap. It is not counted here, so
    the real noise can be far greater.

    Attributes:
        rate: A lower bound on the fraction of labelled rows whose true class is not among their
            labels: the fraction that the labels themselves show. With verified rows, an estimate.
        transition: [c, c], the probability that a row of class k carries label j, at [k, j]. Its
            rows sum to 1 for single labels, and to the size of the set for candidate sets.
        set_size: The mean number of labels on a labelled row.
        interval: (low, high) for the fraction of wrong labels, at 90%. low allows for the sampling
            error of `rate`. high is 1 until rows are verified, since labels set no upper limit.
        verified: How many rows were verified.
    """

    rate: float
    transition: np.ndarray
    set_size: float
    interval: tuple[float, float]
    verified: int = 0

    def as_unmeasured(self) -> "NoiseEstimate":
        """The same with NaN for all that features which have memorised the labels cannot show."""
        return self._replace(rate=np.nan, transition=np.nan * self.transition, interval=(0.0, 1.0))


class LabelIssues(NamedTuple):
    """The scores and flags of each row, free of the influence of that row and its duplicates.

    Attributes:
        label_quality: [n], higher for labels that are likelier to be correct; 0 for a row with
            none. It is a ranking until about 30 rows are verified, and then a probability.
        is_issue: [n], whether the row has labels and their quality is below 0.5.
        suggested_label: [n], the likeliest class: another one if `is_issue`, else one of its own.
        is_suspect: [n], the issues and the other rows that are suspect.
        alternative_label: [n], the likeliest class that is not among the row's labels; -1 if it
            has every label.
    """

    label_quality: np.ndarray
    is_issue: np.ndarray
    suggested_label: np.ndarray
    is_suspect: np.ndarray
    alternative_label: np.ndarray

    def ranked(self, top: int | None = None) -> np.ndarray:
        """The positions of the suspects, the worst first; or of the `top` worst labelled rows."""
        if top is None:
            rows = np.flatnonzero(self.is_suspect)
        else:
            top = checks.validate_integer(top, "top", 0, sys.maxsize)
            rows = np.flatnonzero((self.label_quality > 0) & (self.alternative_label >= 0))
        return rows[np.lexsort((self.label_quality[rows], ~self.is_suspect[rows]))][:top]

    def summarize(self, noise: NoiseEstimate, rows: str = "rows") -> str:
        """The rows to review and the noise rate, in two lines."""
        suspects = int(self.is_suspect.sum())
        flags = (
            f"{suspects:,} {rows} ({suspects / len(self.is_suspect):.1%}) are suspect, "
            f"{self.is_issue.sum():,} of them strongly.\n"
        )
        rate = "The noise rate is unknown until some rows are verified"
        rate += f"; a lower bound is {noise.rate:.1%}." if noise.rate >= 0.005 else "."
        if noise.verified:
            low, high = noise.interval
            rate = (
                f"About {noise.rate:.1%} of {rows} lack their true label: {low:.1%} to {high:.1%} "
                f"at 90%, from {noise.verified:,} verified rows."
            )
        return flags * bool(suspects) + (UNMEASURED if np.isnan(noise.rate) else rate)

    def to_dict(self, noise: NoiseEstimate) -> dict[str, Any]:
        """The findings as plain data."""
        return {
            "noise_rate": None if np.isnan(noise.rate) else noise.rate,
            "noise_interval": list(noise.interval),
            "verified": noise.verified,
            "issues": int(self.is_issue.sum()),
            "suspects": int(self.is_suspect.sum()),
        }


class LabelDiagnostics(NamedTuple):
    """All that one pass finds out about the labels.

    Attributes:
        issues: Of each row.
        noise: Of all together.
        consensus: [n], each row's likeliest class.
        confidence: [n], its probability.
        soft_labels: For each block, the posterior [c, m] among `TrainingSet.classes`.
    """

    issues: LabelIssues
    noise: NoiseEstimate
    consensus: np.ndarray
    confidence: np.ndarray
    soft_labels: PyTree = None


def diagnose_labels(
    program: Program, found: result.Result, is_flagging: bool = True
) -> LabelDiagnostics:
    """Scores every row by its out-of-sample probabilities. Flags need `is_flagging`."""
    data, blocks = program.data, program.data.blocks
    per_row = (
        found.probabilities,
        *map(blocks.split, (program.labels, data.labels, data.given_weights)),
    )
    (scores, soft_labels), sums = _score_batches(per_row, found.state.noise, found.uncertainty)
    arguments = data.labels, data.classes, data.rows.num_classes, blocks.join(scores), sums
    diagnostics = _summarize(*arguments, is_flagging)._replace(soft_labels=soft_labels)
    rate, count = diagnostics.noise.rate, data.weights[program.sample_rows].sum()
    low = max(rate - ONE_SIDED_90 * float(np.sqrt(rate * (1 - rate) / count)), 0.0)
    return diagnostics._replace(noise=diagnostics.noise._replace(interval=(low, 1.0)))


def diagnose_posterior(
    labels: np.ndarray,
    classes: np.ndarray,
    class_count: int,
    weights: np.ndarray,
    posterior: np.ndarray,
) -> LabelDiagnostics:
    """The same for a posterior [c, n] that already allows for instance-dependent noise.

    `labels` [n] or [c, n] index `classes`, which are some of all `class_count`.
    """
    uniform = np.ones(len(posterior), posterior.dtype)
    scores, sums = _score_rows(posterior, posterior, labels, weights, uniform, 0)
    return _summarize(labels, classes, class_count, scores, sums)


@backend.jit_if_jax
def _score_batches(per_row: tuple, noise: NoiseModel, uncertainty: Array) -> tuple:
    odds = label_quality.estimate_instance_noise_odds(noise, uncertainty)

    def score(p: Array, labels: Array, given: Array, weights: Array) -> tuple:
        posterior = result.compute_soft_labels(noise, p, labels)
        scores, sums = _score_rows(p, posterior, given, weights, noise.frequencies, odds)
        return (scores, posterior), sums

    outputs, sums = scan_batches(score, *per_row)
    return tuple(zip(*outputs, strict=True)) if isinstance(outputs, list) else outputs, sums


def _score_rows(
    p: Array, posterior: Array, given: Array, weights: Array, frequencies: Array, odds: Array | int
) -> tuple[RowScores, tuple[Array, Array]]:
    is_given = expand_labels(given, len(p), bool)
    scores = label_quality.score_rows(p, posterior, is_given, frequencies, odds)
    return scores, label_quality.count_labels(posterior, is_given, weights)


def _summarize(
    labels: np.ndarray,
    classes: np.ndarray,
    class_count: int,
    scores: RowScores,
    sums: tuple,
    is_flagging: bool = True,
) -> LabelDiagnostics:
    classes = classes.astype(np.int32)
    has_label = np.ones(len(labels), bool) if labels.ndim == 1 else labels.any(axis=0)
    quality = np.asarray(scores.label_quality).clip(1e-30, 1) * has_label
    is_issue = has_label & (quality < 0.5) & is_flagging
    is_suspect = is_issue | (has_label & np.asarray(scores.is_contested) & is_flagging)
    alternative = classes[np.asarray(scores.alternative_label)]
    alternative = alternative if labels.ndim == 1 else np.where(labels.all(axis=0), -1, alternative)
    suggested = np.where(is_issue | ~has_label, alternative, classes[scores.best_label])
    issues = LabelIssues(quality, is_issue, suggested, is_suspect, alternative)

    counts, sizes = (shards.to_host(item).astype(np.float64) for item in sums)
    transition, occurs = np.eye(class_count), sizes > 1e-6
    transition[np.ix_(classes[occurs], classes)] = counts[occurs] / sizes[occurs, None]
    rate = float(np.clip(1 - np.trace(counts) / sizes.sum(), 0, 1))
    noise = NoiseEstimate(rate, transition, float(counts.sum() / sizes.sum()), (rate, 1.0))
    return LabelDiagnostics(issues, noise, classes[scores.consensus], np.asarray(scores.confidence))
