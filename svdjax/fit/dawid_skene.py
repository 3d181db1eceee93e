"""The annotator model (Dawid and Skene, 1979), with a correction for correlated annotators.

Annotator a gives a row of class k the label j with probability T_a[k, j]. Few votes cannot fill
that table, so it is shrunk toward one accuracy for a, with errors distributed as everyone's are. A
labelling function has one label, and its vote is evidence as far as it fires more on that class.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse

from svdjax.arrays import backend
from svdjax.arrays.labels import expand_labels
from svdjax.estimator.operations import normalize
from svdjax.fit.annotations import Votes

MAX_ENTRIES = 2**27
"""The most pairs of an annotator and a label that they use, times classes."""
PRIOR_VOTES = 10.0
"""How many votes an annotator's accuracy, and each row of their table, borrow from the others'."""
MAX_EM_STEPS, EM_TOLERANCE = 40, 1e-3
"""EM stops once the mean change in a row's posterior is below the tolerance."""
MIN_FUNCTION_VOTES = 10
"""So many votes for one label, and none for another, make an annotator a labelling function."""
MAX_ABSTENTION_RATIO = 1.5
"""The most evidence in an abstention. More would let one broad function define its class."""
SIMILARITY_EXPONENT = 20
"""Annotators who agree on 97% of their rows count as half a duplicate of each other."""


class VoteMatrix(NamedTuple):
    """The votes as a matrix over the p pairs of an annotator and a label that occur.

    Attributes:
        matrix: [n, p], sparse, 1 for each vote.
        annotator: [p], of each pair.
        label: [p].
        is_function: [p], whether the annotator is a labelling function.
        weights: [a], the exponent on each annotator's likelihood.
        class_count: c.
    """

    matrix: scipy.sparse.csr_array
    annotator: np.ndarray
    label: np.ndarray
    is_function: np.ndarray
    weights: np.ndarray
    class_count: int

    def count_votes(self, weights: np.ndarray | None = None) -> np.ndarray:
        """Returns [n, c], each row's votes for each class, times the annotators' `weights` [a]."""
        labels = expand_labels(self.label, self.class_count, np.float32).T
        return self.matrix @ (labels if weights is None else labels * weights[self.annotator, None])


def build_vote_matrix(votes: Votes, row_count: int, classes: np.ndarray) -> VoteMatrix:
    """Builds the matrix of validated votes for some of the sorted `classes`."""
    if votes.rows.max() >= row_count:
        raise ValueError(f"A vote is for row {votes.rows.max()}, but there are {row_count} rows.")
    c = len(classes)
    codes = votes.annotators * np.int64(c) + np.searchsorted(classes, votes.labels)
    pairs, columns = np.unique(codes, return_inverse=True)
    if len(pairs) * c > MAX_ENTRIES:
        raise ValueError(
            f"{len(pairs):,} pairs of an annotator and a label times {c:,} classes are above "
            f"the limit of {MAX_ENTRIES:,}. Give annotators with few votes one shared name."
        )
    annotator, label = np.divmod(pairs, c)
    has_one_label = np.bincount(annotator)[annotator] == 1
    is_function = has_one_label & (np.bincount(columns) >= MIN_FUNCTION_VOTES)
    matrix = _build_indicator(votes.rows, columns, (row_count, len(pairs)))
    weights = _discount_duplicates(votes, np.bincount(annotator, is_function) > 0)
    return VoteMatrix(matrix, annotator, label, is_function, weights, c)


def compute_log_likelihood(
    votes: VoteMatrix,
    weights: np.ndarray | float = 1,
    prior: np.ndarray | None = None,
    verified: np.ndarray | None = None,
) -> np.ndarray:
    """Runs EM, and returns log P(votes | class) [n, c] up to a constant for each row.

    Args:
        votes: The votes.
        weights: [n], the sample weights.
        prior: [n, c], P(class | features). By default the classes' frequencies.
        verified: [n], known classes, or -1.
    """
    weights = np.reshape(weights, (-1, 1)) * (np.diff(votes.matrix.indptr) > 0)[:, None]
    # A labelling function that fires on every row is no evidence, even for the first E-step.
    coverage = np.bincount(votes.annotator, votes.matrix.sum(axis=0) * votes.is_function)
    initial = votes.weights * (1.001 - coverage / max(np.count_nonzero(weights), coverage.max()))
    posterior, logs = normalize(votes.count_votes(initial), axis=1), np.zeros(0)
    for _ in range(MAX_EM_STEPS):
        if verified is not None:
            known = expand_labels(verified, votes.class_count, np.float32).T
            posterior = np.where(verified[:, None] < 0, posterior, known)
        weighted = posterior * np.asarray(weights, np.float32)
        sizes = weighted.sum(axis=0) + 1
        table = _estimate_table(votes, votes.matrix.T @ weighted, sizes)
        logs = votes.matrix @ (table * votes.weights[votes.annotator, None]).astype(np.float32)
        log_prior = np.log(sizes if prior is None else prior + np.float32(1e-6))
        previous, posterior = posterior, backend.softmax(logs + log_prior, axis=1)[0]
        if abs(posterior - previous).sum() < EM_TOLERANCE * len(posterior):
            break
    return logs


def estimate_posterior(
    votes: VoteMatrix, weights: np.ndarray, prior: np.ndarray | None = None
) -> np.ndarray:
    """Returns P(class | votes) [c, n], or 0 for a row without votes. `prior` informs the tables."""
    logs = compute_log_likelihood(votes, weights, prior)
    likelihood, has_votes = backend.softmax(logs, axis=1)[0].T, np.diff(votes.matrix.indptr) > 0
    frequencies = likelihood @ (weights * has_votes)
    return normalize(likelihood * frequencies[:, None] * has_votes).astype(weights.dtype)


def aggregate_votes(votes: Votes, row_count: int, class_count: int) -> np.ndarray:
    """Returns each row's majority label, with ties to the likelier; a matrix if a row has no vote.

    If every annotator is a labelling function, all of a row's labels are kept as candidates.
    """
    crowd = build_vote_matrix(votes, row_count, np.arange(class_count))
    return select_majority(crowd, compute_log_likelihood(crowd))


def select_majority(votes: VoteMatrix, log_likelihood: np.ndarray) -> np.ndarray:
    """Returns `aggregate_votes`, given `compute_log_likelihood`."""
    counts, class_count = votes.count_votes(), votes.class_count
    if np.bincount(votes.annotator).max() == 1:
        return counts > 0
    is_majority = counts == counts.max(axis=1, keepdims=True)
    best = np.where(is_majority, log_likelihood, -np.inf).argmax(axis=1)
    if (has_votes := counts.any(axis=1)).all():
        return best
    return expand_labels(best, class_count, bool).T & has_votes[:, None]


def _estimate_table(votes: VoteMatrix, counts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """log T [p, c], from each class's weight among each pair's rows [p, c] and all rows [c]."""
    c, annotator, label = votes.class_count, votes.annotator, votes.label
    is_diagonal = label[:, None] == np.arange(c)
    hits, totals = counts[is_diagonal], counts.sum(axis=1)
    correct, cast = np.bincount(annotator, hits), np.bincount(annotator, totals)
    mean = (correct.sum() + 1) / (cast.sum() + 2)
    accuracy = ((correct + PRIOR_VOTES * mean) / (cast + PRIOR_VOTES))[annotator]
    errors = (_sum_by_group(label, counts, c) + 1) * ~np.eye(c, dtype=bool)
    error_rates = (1 - accuracy[:, None]) * normalize(errors)[label]
    expected = np.where(is_diagonal, accuracy[:, None], error_rates)
    class_totals = _sum_by_group(annotator, counts, len(cast))[annotator]
    table = (counts + PRIOR_VOTES * expected) / (class_totals + PRIOR_VOTES)
    # A labelling function treats the other classes alike, or EM could empty one of them.
    ratio = accuracy / (1 - accuracy) * (sizes.sum() / sizes - 1)[label]
    if np.bincount(annotator).max() == 1:
        # A function's abstention is evidence too, so a vote counts by its odds ratio. Beside people
        # that would let a spammer's one label pass for a function.
        fractions = np.stack([sizes, sizes.sum() - sizes])[:, label] / sizes.sum()
        coverage = votes.matrix.sum(axis=0) / votes.matrix.shape[0]
        abstention_rates = (1 - coverage * np.stack([accuracy, 1 - accuracy]) / fractions).clip(
            min=0.1
        )
        ratio *= np.minimum(abstention_rates[1] / abstention_rates[0], MAX_ABSTENTION_RATIO)
    function_table = np.where(is_diagonal, np.maximum(ratio, 1)[:, None], 1)
    return np.log(np.where(votes.is_function[:, None], function_table, table))


def _discount_duplicates(votes: Votes, is_function: np.ndarray) -> np.ndarray:
    """Weights w [a] with S w = 1 for similarities S, so that k duplicates get 1 / k each."""
    shape = votes.rows.max() + 1, len(is_function)
    voted = _build_indicator(votes.rows, votes.annotators, shape)
    codes = votes.rows * np.int64(votes.labels.max() + 1) + votes.labels
    choices = np.unique(codes, return_inverse=True)[1]
    chosen = _build_indicator(choices, votes.annotators, (int(choices.max()) + 1, shape[1]))
    matches, overlaps = (chosen.T @ chosen).tocoo(), (voted.T @ voted).tocsr()
    (first, second), counts = matches.coords, np.maximum(overlaps.diagonal(), 1)
    shared = overlaps[first, second]
    # Two functions for one label agree wherever both fire, so their union counts instead.
    compared = np.where(is_function[first], counts[first] + counts[second] - shared, shared + 1)
    similarities = (matches.data / compared) ** SIMILARITY_EXPONENT * shared / counts[first]
    similarities = np.where(first == second, 1, similarities)
    matrix = scipy.sparse.csr_array((similarities, (first, second)), overlaps.shape)
    weights = np.ones(shape[1])
    for _ in range(5):
        weights /= np.maximum(matrix @ weights, 1e-9)
    return weights.clip(max=1)


def _build_indicator(
    rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]
) -> scipy.sparse.csr_array:
    return scipy.sparse.csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape)


def _sum_by_group(groups: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    return _build_indicator(groups, np.arange(len(groups)), (count, len(groups))) @ values
