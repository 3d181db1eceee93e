"""Each annotator's accuracy, their agreement, and how far their errors depend on the features."""

import dataclasses
from typing import Any

import numpy as np
import scipy.sparse

from svdjax.arrays.labels import expand_labels
from svdjax.estimator.operations import normalize
from svdjax.fit.annotations import Votes
from svdjax.fit.dawid_skene import VoteMatrix
from svdjax.fit.training_set import TrainingSet

MIN_TESTED_VOTES, MAX_TESTED_ANNOTATORS = 200, 32
"""Only the annotators with the most votes can be told to depend on the features."""
TESTED_ROWS, TESTED_DIRECTIONS = 4096, 128


@dataclasses.dataclass(frozen=True, eq=False)
class Annotators:
    """What was learnt about each annotator.

    Attributes:
        names: [a], as they were given, sorted.
        accuracy: [a], the estimated fraction of their votes that are correct; NaN without any.
        votes: [a], how many they cast.
        alpha: Krippendorff's alpha for nominal labels: 1 for full agreement and 0 for that of
            chance. NaN if no row has two votes.
    """

    names: np.ndarray
    accuracy: np.ndarray
    votes: np.ndarray
    alpha: float

    def to_list(self) -> list[dict[str, Any]]:
        """Returns those who voted as plain data, the least accurate first."""
        order = np.argsort(self.accuracy, kind="stable")[: np.count_nonzero(self.votes)]
        columns = (column[order].tolist() for column in (self.names, self.accuracy, self.votes))
        keys = "annotator", "accuracy", "votes"
        return [dict(zip(keys, row, strict=True)) for row in zip(*columns, strict=True)]

    def __str__(self) -> str:
        rows, mean = self.to_list(), np.nansum(self.accuracy * self.votes) / self.votes.sum()
        worst = ", ".join(f"{row['annotator']} ({row['accuracy']:.0%})" for row in rows[:3])
        alpha = "" if np.isnan(self.alpha) else f" Krippendorff's alpha is {self.alpha:.2f}."
        return (
            f"{len(rows):,} annotators agree with the consensus on {mean:.0%} of their votes; the "
            f"least often {worst}.{alpha}"
        )


def score_annotators(
    votes: Votes, names: np.ndarray, classes: np.ndarray, posterior: np.ndarray
) -> Annotators:
    """Scores each vote by the posterior [c, n] over the sorted `classes`."""
    hits = posterior[np.searchsorted(classes, votes.labels), votes.rows]
    correct, counts = (np.bincount(votes.annotators, w, len(names)) for w in (hits, None))
    accuracy = correct / np.where(counts > 0, counts, np.nan)
    return Annotators(names, accuracy, counts, compute_krippendorff_alpha(votes))


def compute_krippendorff_alpha(votes: Votes) -> float:
    """Returns 1 - observed / expected disagreement, over the rows with two or more votes."""
    counts = scipy.sparse.csr_array((np.ones(len(votes.rows)), (votes.rows, votes.labels)))
    counts = counts[counts.sum(axis=1) > 1]
    sizes, totals = counts.sum(axis=1), counts.sum(axis=0)
    observed = np.sum((sizes**2 - (counts * counts).sum(axis=1)) / (sizes - 1))
    expected = totals.sum() ** 2 - totals @ totals
    return float(1 - observed * (totals.sum() - 1) / expected) if expected else np.nan


def discount_feature_dependence(crowd: VoteMatrix, data: TrainingSet) -> VoteMatrix:
    """Lowers the weight of annotators whose errors are a function of the features.

    If a vote depends on the true class alone, a classifier of the other annotators' votes predicts
    it as well as one of its own. If both sides' own classifiers do better, the side for which that
    holds more is a model or a heuristic. The features would confirm such votes, and so make them
    seem accurate.
    """
    is_person = np.bincount(crowd.annotator, ~crowd.is_function, len(crowd.weights)) > 0
    rows = data.draw_sample(TESTED_ROWS, distinct=True)
    sample = crowd._replace(matrix=crowd.matrix[rows])
    counts = np.bincount(crowd.annotator, sample.matrix.sum(axis=0), len(is_person)) * is_person
    tested = np.argsort(-counts, kind="stable")[:MAX_TESTED_ANNOTATORS]
    if len(tested := tested[counts[tested] >= MIN_TESTED_VOTES]) == 0 or len(counts) < 2:
        return crowd
    space = data.dense_space
    x = np.asarray(data.blocks.take(rows)) @ np.asarray(space.basis)[:, :TESTED_DIRECTIONS]
    factors = np.ones(len(counts))
    for annotator in tested:
        is_own = np.arange(len(counts)) == annotator
        own = sample.count_votes(1.0 * is_own)
        others = normalize(sample.count_votes(crowd.weights * ~is_own), axis=1)
        if (is_shared := own.any(axis=1) & others.any(axis=1)).sum() < MIN_TESTED_VOTES:
            continue
        targets = np.hstack([own, others])[is_shared].astype(x.dtype)
        scores = np.split(predict_loo(x[is_shared], targets), 2, axis=1)
        labels = [part.argmax(axis=1) for part in np.split(targets, 2, axis=1)]
        errors = np.array([[_measure_error(s, y) for s in scores] for y in labels]) + 0.05
        own_ratio, other_ratio = errors.diagonal() / errors[:, ::-1].diagonal()
        # There is no conflict if the others' votes have nothing of their own to predict.
        conflict = np.clip((1 - other_ratio - is_shared.sum() ** -0.5) / 0.1, 0, 1)
        factors[annotator] = min(own_ratio / other_ratio, 1) ** (4 * conflict)
    return crowd._replace(weights=crowd.weights * factors)


def calibrate_confidence(
    crowd: VoteMatrix, posterior: np.ndarray, probabilities: np.ndarray
) -> np.ndarray:
    """Returns the consensus's probability [n], less the errors that annotators share.

    Independent errors ignore the features. As far as votes instead disagree where the features are
    uncertain, some rows are ambiguous, and their votes may all be wrong together. `posterior` and
    the out-of-sample `probabilities` are [c, n].
    """
    counts, rows = crowd.count_votes().T, np.arange(posterior.shape[1])
    best, sizes, squares = posterior.argmax(axis=0), counts.sum(axis=0), (counts**2).sum(axis=0)
    pair_counts = np.stack([squares - sizes, sizes**2 - squares]) / np.maximum(sizes - 1, 1)
    uncertainty = 1 - probabilities.max(axis=0)
    agreeing, disagreeing = (pair_counts @ uncertainty + 30 * uncertainty.mean() + 1e-6) / (
        pair_counts.sum(axis=1) + 30
    )
    shared_fraction = np.clip(disagreeing / agreeing - 1, 0, 1)
    support = (counts + probabilities)[best, rows] / (sizes + 1)
    return posterior[best, rows] * (1 - shared_fraction * (1 - support)).astype(posterior.dtype)


def predict_loo(x: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns the leave-one-out predictions of a ridge regression, less the targets' mean."""
    x, targets = x - x.mean(axis=0), targets - targets.mean(axis=0)
    penalty = x.shape[1] * (x.var(axis=0).mean() + 1e-6)
    solved = x @ np.linalg.inv(x.T @ x + penalty * np.eye(x.shape[1], dtype=x.dtype))
    leverages = np.vecdot(solved, x)[:, None]
    return (solved @ (x.T @ targets) - leverages * targets) / (1 - leverages)


def _measure_error(scores: np.ndarray, labels: np.ndarray) -> float:
    """The error rate of a linear discriminant on scores [m, c]."""
    members = expand_labels(labels, scores.shape[1], scores.dtype)
    sizes = members.sum(axis=1) + 1
    means = members @ scores / sizes[:, None]
    within = np.cov(scores - means[labels], rowvar=False)
    kernel = np.linalg.solve(within + (1e-2 * within.trace() + 1e-9) * np.eye(len(means)), means.T)
    logits = scores @ kernel - np.vecdot(means, kernel.T) / 2 + np.log(sizes)
    return float(np.mean(logits.argmax(axis=1) != labels))
