"""Annotators who are useless, duplicated or a function of the features, and votes alone."""

import itertools

import numpy as np
import pytest

import svdjax
from svdjax import Votes


def draw_problem(seed, n=1500):
    rng = np.random.default_rng(seed)
    truth = rng.integers(3, size=n)

    def draw_votes(accuracy):
        return np.where(rng.random(n) < accuracy, truth, (truth + rng.integers(1, 3, n)) % 3)

    return 1.5 * np.eye(3, 8)[truth] + rng.normal(size=(n, 8)), truth, draw_votes


def fit_columns(x, *columns, **options):
    return svdjax.fit_head(x, Votes.from_columns(np.column_stack(columns)), linear=True, **options)


@pytest.mark.parametrize("kind", ["constant", "random", "duplicates", "model"])
def test_another_annotator_costs_at_most_a_point(kind):
    x, truth, draw_votes = draw_problem(0)
    columns = draw_votes(0.85), draw_votes(0.6)
    added = {
        "constant": [0 * truth],
        "random": [draw_votes(1 / 3)],
        "duplicates": [columns[1]] * 4,
        "model": [x[:, [0, 4, 5]].argmax(axis=1)],
    }[kind]
    before, after = fit_columns(x, *columns), fit_columns(x, *columns, *added)
    assert np.mean(after.consensus == truth) > np.mean(before.consensus == truth) - 0.01
    assert np.mean(after.predict(x) == truth) > np.mean(before.predict(x) == truth) - 0.01


def test_independent_labelling_functions_match_their_majority():
    x, truth, _ = draw_problem(1)
    rng = np.random.default_rng(0)
    fires = [rng.random(1500) < np.where(truth == k % 3, 0.6, 0.12) for k in range(12)]
    counts = np.sum(np.reshape(fires, (4, 3, -1)), axis=0)
    is_decided = np.sum(counts == counts.max(axis=0), axis=0) == 1
    fit = fit_columns(x, *(np.where(fired, k % 3, -1) for k, fired in enumerate(fires)))
    majority = np.mean((counts.argmax(axis=0) == truth)[is_decided])
    assert np.mean((fit.consensus == truth)[is_decided]) > majority - 0.005


def test_votes_alone_reach_the_accuracy_of_the_true_weights():
    _, truth, draw_votes = draw_problem(2)
    skills, names = np.array([0.9, 0.8, 0.6, 0.5, 0.4]), np.array(["a", "b", "c"], object)
    columns = np.column_stack([draw_votes(skill) for skill in skills])
    oracle = np.einsum("nac,a->nc", np.eye(3)[columns], np.log(2 * skills / (1 - skills)))
    fit = svdjax.fit_head(None, Votes.from_columns(names[columns]))
    accuracy = np.mean(fit.consensus == names[truth])
    assert accuracy > np.mean(oracle.argmax(axis=1) == truth) - 0.01
    assert fit.confidence.mean() == pytest.approx(accuracy, abs=0.02)
    np.testing.assert_allclose(fit.annotators.accuracy, skills, atol=0.04)
    assert len(fit.to_review(20)) == 20 and "Krippendorff" in str(fit)
    pinned = fit_columns(None, *columns.T, verified=np.where(np.arange(1500) < 99, truth, -1))
    np.testing.assert_array_equal(pinned.consensus[:99], truth[:99])


def test_krippendorffs_alpha_follows_its_definition():
    _, _, draw_votes = draw_problem(3, n=40)
    columns = np.column_stack([draw_votes(0.7) for _ in range(4)])
    columns[np.random.default_rng(0).random(columns.shape) < 0.4] = -1
    units = [row[row >= 0] for row in columns if np.sum(row >= 0) > 1]
    values = np.concatenate(units)
    within = (sum(a != b for a, b in itertools.permutations(u, 2)) / (len(u) - 1) for u in units)
    expected = np.mean([a != b for a, b in itertools.permutations(values, 2)])
    alpha = fit_columns(None, *columns.T).annotators.alpha
    assert alpha == pytest.approx(1 - sum(within) / len(values) / expected)


def test_confidence_allows_for_errors_that_annotators_share():
    x, truth, _ = draw_problem(4)
    rng = np.random.default_rng(0)
    perceived = x[:, :3] + 1.5 * np.eye(3)[truth] + rng.normal(size=(1500, 3))
    fit = fit_columns(x, *((perceived + rng.normal(size=(1500, 3))).argmax(1) for _ in range(3)))
    assert fit.confidence.mean() == pytest.approx(np.mean(fit.consensus == truth), abs=0.05)
