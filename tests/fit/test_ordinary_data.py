"""Imbalance, overlap, tails, copies and rows that say nothing: data as people really have it."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, log_loss, roc_auc_score

import svdjax
from svdjax.fit import duplicates
from tests.reference import blobs


def draw_overlapping(seed, n, share, gap):
    rng = np.random.default_rng(seed)
    y = (rng.random(n) < share).astype(int)
    return rng.normal(size=(n, 6)) + gap * np.outer(y, np.eye(6)[0]), y


def move_labels(truth, rate, seed=0):
    rng, c = np.random.default_rng(seed), truth.max() + 1
    return np.where(
        rng.random(len(truth)) < rate, (truth + rng.integers(1, c, len(truth))) % c, truth
    )


@pytest.mark.parametrize("share, gap", [(0.25, 0.7), (0.04, 1.2)])
@pytest.mark.parametrize("seed", range(3))
def test_clean_overlapping_classes_get_the_plain_fit(seed, share, gap):
    x, y = draw_overlapping(seed, 3000, share, gap)
    x_test, y_test = draw_overlapping(9, 20_000, share, gap)
    fit, peer = svdjax.fit_head(x, y), LogisticRegression().fit(x, y)
    p = fit.predict_proba(x_test)
    assert log_loss(y_test, p) < log_loss(y_test, peer.predict_proba(x_test)) + 0.004
    assert p[:, 1].mean() == pytest.approx(y.mean(), abs=0.01)
    assert fit.is_issue[y == 1].mean() < 0.05 and fit.noise.rate < 0.01


@pytest.mark.parametrize("cell", [1e3, -1e30])
def test_extreme_cells_change_nothing(cell):
    (x, y), (x_test, _) = draw_overlapping(0, 2000, 0.5, 2), draw_overlapping(1, 5000, 0.5, 2)
    corrupted = x.copy()
    corrupted[[3, 70, 500], [0, 0, 4]] = cell
    clean, fit = svdjax.fit_head(x, y), svdjax.fit_head(corrupted, y)
    assert np.mean(fit.predict(x_test) == clean.predict(x_test)) > 0.985
    assert fit.is_issue.sum() < 15


@pytest.mark.parametrize("rows, width", [(160, 170), (1500, 20)])
def test_heavy_tails_do_not_make_the_head_overconfident(rows, width):
    x, y = blobs(rows + 3000, width, 10, spread=0.4 * width**0.5)
    x = np.exp(1.3 * x / x.std(axis=0))
    fit = svdjax.fit_head(x[:rows], y[:rows])
    peer = LogisticRegression(C=0.01, max_iter=1000).fit(x[:rows], y[:rows])
    actual, reference = (log_loss(y[rows:], model.predict_proba(x[rows:])) for model in (fit, peer))
    assert actual < min(reference, np.log(10))


def test_rare_words_are_not_blown_up():
    rng, y = np.random.default_rng(0), np.arange(2400) % 6
    rates = np.exp(0.9 * rng.normal(size=(6, 800))) / np.arange(5, 805)
    x = rng.poisson(rates[y] * 15 / rates.sum(axis=1)[y, None])
    peer = max(
        LogisticRegression(C=c).fit(x[:400], y[:400]).score(x[400:], y[400:]) for c in (0.1, 1, 10)
    )
    assert np.mean(svdjax.fit_head(x[:400], y[:400]).predict(x[400:]) == y[400:]) > peer - 0.015


def test_classes_that_differ_only_along_weak_directions():
    rng, y = np.random.default_rng(0), np.arange(4000) % 3
    x = 0.05 * (rng.normal(size=(4000, 30)) + 2 * np.eye(30)[y])
    x += rng.normal(size=(4000, 12)) @ rng.normal(size=(12, 30))
    peer = (
        LogisticRegression(C=1e3, max_iter=2000).fit(x[:1000], y[:1000]).score(x[1000:], y[1000:])
    )
    assert np.mean(svdjax.fit_head(x[:1000], y[:1000]).predict(x[1000:]) == y[1000:]) > peer - 0.01


@pytest.mark.parametrize("spread", [2.0, 3.5])
@pytest.mark.parametrize("seed", range(2))
def test_few_clean_rows_a_class_are_not_flagged(seed, spread):
    fit = svdjax.fit_head(*blobs(200, 64, 40, spread=spread, seed=seed))
    assert fit.has_signal and fit.is_issue.mean() < 0.03 and fit.noise.rate < 0.03


@pytest.mark.parametrize("copies, jitter", [(2, 0), (4, 0.5)])
def test_copies_do_not_vouch_for_each_other(copies, jitter):
    (x, truth), rng = blobs(300, 200, 10, spread=2.5), np.random.default_rng(1)
    given, rows = move_labels(truth, 0.2), rng.permutation(np.repeat(np.arange(300), copies))
    fit = svdjax.fit_head(x[rows] + jitter * rng.normal(size=x[rows].shape), given[rows])
    assert f1_score((given != truth)[rows], fit.is_issue) > 0.9


def test_groups_given_by_hand_do_not_vouch_for_each_other():
    """Each patient's rows share a wrong or right label, and differ too much to be copies."""
    (x, truth), rng = blobs(100, 400, 3, spread=2.5), np.random.default_rng(1)
    given, patient = move_labels(truth, 0.2), np.repeat(np.arange(100), 12)
    rows, wrong = x[patient] + 2.5 * rng.normal(size=(1200, 400)), (given != truth)[patient]
    grouped = svdjax.fit_head(rows, given[patient], groups=[f"p{k}" for k in patient])
    assert f1_score(wrong, grouped.is_suspect) > 0.85
    assert f1_score(wrong, svdjax.fit_head(rows, given[patient]).is_suspect) < 0.4


def test_a_table_of_few_patterns_is_not_taken_for_copies():
    rng, probabilities = np.random.default_rng(0), np.array([0.02, 0.1, 0.35, 0.9])
    pattern = rng.integers(4, size=2000)
    y = (rng.random(2000) < probabilities[pattern]).astype(int)
    fit = svdjax.fit_head(np.eye(4)[pattern], y)
    counted = [y[pattern == k].mean() for k in range(4)]
    np.testing.assert_allclose(fit.predict_proba(np.eye(4))[:, 1], counted, atol=0.02)


def test_errors_that_follow_the_features_are_suspect_but_not_counted():
    """A boundary that is drawn by eye gives labels like those of classes that overlap."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 5))
    truth, given = x[:, 0] > 0, x[:, 0] + 0.4 * rng.logistic(size=2000) > 0
    fit, wrong = svdjax.fit_head(x, given), given != truth
    assert fit.noise.interval[0] <= fit.noise.rate < wrong.mean() / 4
    assert fit.noise.interval[1] == 1
    assert f1_score(wrong, fit.is_suspect) > 0.9
    assert roc_auc_score(wrong, -fit.label_quality) > 0.98
    assert fit.label_quality[wrong].mean() < 0.95
    np.testing.assert_array_equal(fit.alternative_label, ~given)
    assert "rate is unknown" in repr(fit) and f"({fit.is_suspect.mean():.1%}) are suspect" in repr(
        fit
    )


@pytest.mark.parametrize("n", [2049, 4999, 5000, 8200])
def test_distinct_rows_are_no_copies_whatever_their_number(n):
    sketch = np.random.default_rng(0).standard_normal((duplicates.SKETCH_WIDTH, n), np.float32)
    assert duplicates.find_duplicates(sketch, np.arange(n) % 5, distance=0.5).max() == n - 1
