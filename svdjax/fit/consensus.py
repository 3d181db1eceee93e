"""`fit_head` on votes alone: the annotator model, with no classifier."""

import numpy as np

from svdjax.arrays import backend, checks
from svdjax.arrays.batches import validate_weights
from svdjax.arrays.labels import expand_labels
from svdjax.arrays.types import ArrayLike
from svdjax.estimator.operations import normalize
from svdjax.estimator.stacking import match_class_prior
from svdjax.fit import dawid_skene, label_issues
from svdjax.fit.annotations import SideInformation
from svdjax.fit.annotators import score_annotators
from svdjax.fit.result import HeadFit


def fit_consensus(
    side: SideInformation,
    class_count: int,
    sample_weights: ArrayLike | None,
    prior: np.ndarray | None,
) -> HeadFit:
    """Aggregates the votes. The head takes no features, and its bias is the log class prior."""
    votes = side.votes
    names = side.annotators
    verified = side.verified
    classes = np.arange(class_count)
    assert votes and names is not None
    sized = [array for array in (verified, sample_weights) if array is not None]
    row_count = np.shape(sized[0])[0] if sized else int(votes.rows.max()) + 1
    checks.check_class_count(class_count)
    side.check_shapes(row_count, class_count)
    weights = np.asarray(validate_weights(sample_weights, row_count), np.float32)
    crowd = dawid_skene.build_vote_matrix(votes, row_count, classes)
    logs = dawid_skene.compute_log_likelihood(crowd, weights / weights.mean(), None, verified)
    counts = crowd.count_votes()
    voted_weights = weights * counts.any(axis=1)
    log_prior = np.log(voted_weights @ backend.softmax(logs, axis=1)[0] + 1)
    if prior is not None:
        log_prior = np.asarray(match_class_prior(logs.T, voted_weights, prior))
    posterior = backend.softmax((logs + log_prior).T.astype(np.float32))[0]
    is_verified = np.zeros(row_count, bool) if verified is None else verified >= 0
    if verified is not None:
        known = expand_labels(verified, class_count, np.float32)
        posterior = np.where(is_verified, known + np.float32(1e-20) * posterior, posterior)
    labels = dawid_skene.select_majority(crowd, logs).T
    diagnostics = label_issues.diagnose_posterior(
        labels, classes, class_count, voted_weights, posterior
    )
    return HeadFit(
        np.zeros((0, class_count), np.float32),
        np.log(normalize(posterior @ voted_weights + 1e-6)),
        issues=diagnostics.issues,
        noise=diagnostics.noise,
        penalty=0.0,
        has_signal=True,
        experts=(),
        first_label=counts.argmax(axis=1),
        consensus_index=diagnostics.consensus,
        confidence=diagnostics.confidence,
        is_outlier=np.zeros(row_count, bool),
        duplicate_of=np.full(row_count, -1),
        is_verified=is_verified,
        is_blank=np.zeros(row_count, bool),
        annotators=score_annotators(votes, names, classes, posterior),
    )
