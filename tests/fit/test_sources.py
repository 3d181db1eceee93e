"""Votes, other models' probabilities, outliers and duplicates."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.special

import svdjax
from svdjax.fit import Settings
from tests.reference import blobs

RNG = np.random.default_rng(0)
(X, TRUTH), (X_TEST, Y_TEST) = (blobs(900, spread=2, seed=seed) for seed in (0, 1))
SKILLS = np.array([0.95, 0.8, 0.5, 0.3, 0.25])


def noisy(right):
    return np.where(RNG.random(900) < right, TRUTH, (TRUTH + RNG.integers(1, 4, 900)) % 4)


COLUMNS = np.stack([np.where(RNG.random(900) < 0.3, -1, noisy(skill)) for skill in SKILLS], axis=1)
GIVEN = noisy(0.7)


@pytest.fixture(autouse=True)
def same_draws_in_any_order():
    RNG.bit_generator.state = np.random.default_rng(1).bit_generator.state


def test_votes_are_weighed_by_each_annotators_accuracy():
    table = pd.DataFrame(COLUMNS, columns=list("abcde")).replace(-1, np.nan)
    fit = svdjax.fit_head(X, svdjax.Votes.from_columns(table), linear=True)
    majority = np.array([np.bincount(row + 1, minlength=5)[1:].argmax() for row in COLUMNS])
    assert np.mean(fit.consensus == TRUTH) > max(np.mean(majority == TRUTH) + 0.15, 0.9)
    assert fit.confidence.mean() == pytest.approx(np.mean(fit.consensus == TRUTH), abs=0.03)
    assert fit.annotators.names.tolist() == list("abcde")
    np.testing.assert_allclose(fit.annotators.accuracy, SKILLS, atol=0.05)
    assert fit.to_dict()["annotators"][-1]["annotator"] == "a"
    assert jax.jit(lambda head: head.predict(X))(fit).shape == (900,)

    order = RNG.permutation(COLUMNS.size)
    shuffled = svdjax.Votes(*(part[order] for part in svdjax.Votes.from_columns(COLUMNS)))
    streamed = svdjax.fit_head(svdjax.Batches([X[:500], X[500:]]), shuffled, linear=True)
    assert np.abs(streamed.confidence - fit.confidence).mean() < 0.01


@pytest.mark.parametrize("with_a_person", [False, True])
def test_rules_that_name_one_class_or_abstain(with_a_person):
    fires = [RNG.random(900) < np.where(k % 4 == TRUTH, 0.4, 0.04) for k in range(8)]
    columns = [np.where(fired, k % 4, -1) for k, fired in enumerate(fires)]
    columns += [COLUMNS[:, 1]] * with_a_person
    fit = svdjax.fit_head(X, svdjax.Votes.from_columns(np.transpose(columns)), linear=True)
    clean = svdjax.fit_head(X, TRUTH, linear=True)
    assert np.mean(fit.predict(X_TEST) == Y_TEST) > np.mean(clean.predict(X_TEST) == Y_TEST) - 0.03
    precision = [np.mean(TRUTH[fired] == k % 4) for k, fired in enumerate(fires)]
    np.testing.assert_allclose(fit.annotators.accuracy[:8], precision, atol=0.1)


@pytest.mark.parametrize("share, skill", [(0.5, 0.75), (0.1, 0.9)])
def test_binary_votes_are_not_taken_for_classes(share, skill):
    columns = (RNG.random((900, 1)) < share) ^ (RNG.random((900, 3)) > skill)
    with pytest.raises(ValueError, match=r"Votes\.from_columns"):
        svdjax.fit_head(X, columns)


def test_candidate_sets_with_many_empty_rows_are_not_taken_for_votes():
    sets = np.asarray(svdjax.partial_labels(jax.random.key(0), TRUTH, rate=0.4)) > 0
    assert len(svdjax.fit_head(X, sets & (np.arange(900) < 400)[:, None], linear=True).bias) == 4


def draw_probabilities(strength):
    """Another model's probabilities, far too sure of themselves."""
    return scipy.special.softmax(5 * (strength * np.eye(4)[TRUTH] + RNG.normal(size=(900, 4))), 1)


def test_probabilities_are_recalibrated_and_blended():
    first, second = draw_probabilities(2), draw_probabilities(2)
    fits = [
        svdjax.fit_head(None, GIVEN, probabilities=first),
        svdjax.fit_head(None, GIVEN, probabilities=[first, second]),
        svdjax.fit_head(X, GIVEN, probabilities=[first, second], linear=True),
    ]
    right = [np.mean(fit.consensus == TRUTH) for fit in fits]
    assert np.mean(first.argmax(axis=1) == TRUTH) < right[0] < right[1] < right[2]
    for fit, fraction in zip(fits, right, strict=True):
        assert fit.confidence.mean() == pytest.approx(fraction, abs=0.05)
    assert np.mean(fits[0].predict(draw_probabilities(2)) == TRUTH) > 0.75
    plain = svdjax.fit_head(X, GIVEN, linear=True)
    assert (
        np.mean(fits[2].predict(X_TEST) == Y_TEST) > np.mean(plain.predict(X_TEST) == Y_TEST) - 0.01
    )


def test_in_sample_probabilities_are_named_and_do_not_hide_the_noise():
    memorised, x = 0.02 + 0.92 * np.eye(4)[GIVEN], X + 6 * np.eye(4, 10)[TRUTH]
    with pytest.warns(UserWarning, match="in-sample.*left out"):
        fit = svdjax.fit_head(x, GIVEN, probabilities=memorised, linear=True)
    assert np.mean(fit.is_issue == (GIVEN != TRUTH)) > 0.9
    with pytest.warns(UserWarning, match="in-sample"):
        svdjax.fit_head(None, GIVEN, probabilities=memorised)


@pytest.mark.parametrize(
    "features, labels, probabilities, message",
    [
        (None, GIVEN, None, "probabilities must be given"),
        (X, GIVEN, np.log(draw_probabilities(1)), "take a softmax"),
        (X, GIVEN, draw_probabilities(1)[:5], r"shape \(900, 4\)"),
        (X, svdjax.Votes([900], [0], [1]), None, "row 900, but there are 900"),
        (X, svdjax.Votes([0, 1], [0], [1, 0]), None, "an entry for each vote"),
        (X, svdjax.Votes([0], [0], [-1]), None, "no vote"),
    ],
)
def test_bad_sources(features, labels, probabilities, message):
    with pytest.raises(ValueError, match=message):
        svdjax.fit_head(features, labels, probabilities=probabilities)


def test_outliers_are_found_and_left_out_and_duplicates_are_reported():
    x, y = blobs(900, d=30, c=10)
    outliers = np.float32(4 * RNG.normal(size=(30, 30)))
    rows = np.vstack([x, outliers, x[[7, 7]] + 1e-3]), np.r_[y, np.arange(30) % 10, y[[7, 7]]]
    fit = svdjax.fit_head(*rows, linear=True)
    assert fit.is_outlier[900:930].mean() > 0.8 and fit.is_outlier[:900].mean() < 0.01
    np.testing.assert_array_equal(fit.duplicate_of, [-1] * 930 + [7, 7])
    assert not np.isin(fit.to_review(100), np.flatnonzero(fit.is_outlier)).any()

    def measure_influence(head):
        """How far the outliers' own labels lead on it."""
        scores = head.logits(outliers)
        return (
            np.mean(scores[np.arange(30), np.arange(30) % 10] - scores.mean(axis=1)) / scores.std()
        )

    assert measure_influence(fit) < measure_influence(
        svdjax.fit_head(*rows, linear=True, settings=Settings(outlier_distance=np.inf))
    )


def test_independent_probabilities_overrule_systematic_errors():
    x, truth = blobs(900, seed=0)
    given = np.where((truth == 1) & (x[:, 0] > np.quantile(x[truth == 1, 0], 0.4)), 0, truth)
    opinion = scipy.special.softmax(3 * (3 * np.eye(4)[truth] + RNG.normal(size=(900, 4))), 1)
    before, after = (svdjax.fit_head(x, given, probabilities=p) for p in (None, opinion))
    x_test, y_test = blobs(2000, seed=1)
    accuracies = [np.mean(fit.predict(x_test) == y_test) for fit in (before, after)]
    assert accuracies[1] > accuracies[0] + 0.03
    assert np.mean(after.consensus == truth) > np.mean(before.consensus == truth) + 0.05
