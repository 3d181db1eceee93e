"""Verified rows, on instance-dependent noise, which cannot be seen without them."""

import jax
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import svdjax
from svdjax.fit import Settings
from svdjax.fit.review import rate
from tests.reference import blobs

(X, TRUTH), (X_TEST, Y_TEST) = (blobs(1200, seed=seed) for seed in (0, 1))
# A rule that takes class 1 for class 0, and class 3 for 2 on one side of a plane.
GIVEN = np.where((TRUTH == 1) & (X[:, 0] > np.quantile(X[TRUTH == 1, 0], 0.2)), 0, TRUTH)
GIVEN = np.where((TRUTH == 3) & (X[:, 1] > np.quantile(X[TRUTH == 3, 1], 0.3)), 2, GIVEN)
WRONG = GIVEN != TRUTH


def verified(rows):
    return np.where(np.isin(np.arange(1200), rows), TRUTH, -1)


def accuracy(fit):
    return np.mean(fit.predict(X_TEST) == Y_TEST)


@pytest.fixture(scope="module")
def before():
    return svdjax.fit_head(X, GIVEN, linear=True)


@pytest.fixture(scope="module")
def after():
    return svdjax.fit_head(X, GIVEN, verified=verified(range(80)), linear=True)


def test_a_few_rows_correct_the_rest(before, after):
    alone = LogisticRegression().fit(X[:80], TRUTH[:80]).score(X_TEST, Y_TEST)
    assert accuracy(before) < 0.8 and accuracy(after) > alone - 0.01
    assert np.mean(after.is_issue == WRONG) > 0.93
    low, high = after.noise.interval
    assert before.noise.interval[1] == 1 and low < WRONG.mean() < high
    assert high - low < 2 * 1.645 * np.sqrt(WRONG.var() / 80)
    assert "from 80 verified rows" in str(after)
    assert np.allclose(jax.jit(lambda head: head.logits(X))(after), after.logits(X), atol=1e-3)


def test_verified_rows_are_pinned(after):
    np.testing.assert_array_equal(after.is_issue[:80], WRONG[:80])
    np.testing.assert_array_equal(after.suggested_label[:80], TRUTH[:80])
    assert (after.confidence[:80] == 1).all() and after.is_verified.sum() == 80


def test_offered_rows_are_new_and_teach_what_the_suspects_cannot(before):
    rows = before.to_review(30)
    offered, suspects = (
        svdjax.fit_head(X, GIVEN, verified=verified(item), linear=True)
        for item in (rows, before.issues.ranked(30))
    )
    assert accuracy(offered) > max(accuracy(before) + 0.1, accuracy(suspects))
    assert suspects.noise.interval[0] < WRONG.mean() < suspects.noise.interval[1]
    assert sorted([*rows, *offered.to_review(5000)]) == list(range(1200))


def test_offered_rows_are_rich_in_suspects_and_cover_every_label(before):
    samples = np.array([before.to_review(40, seed=seed) for seed in range(50)])
    is_low = before.label_quality < np.quantile(before.label_quality, 0.2)
    assert is_low[samples].mean() == pytest.approx(np.log(3) / np.log(11), abs=0.03)
    assert all(set(GIVEN[rows]) == {0, 1, 2, 3} for rows in samples)


@pytest.mark.parametrize("chosen", ["random", "worst"])
def test_the_interval_covers_though_the_scores_are_miscalibrated(chosen):
    rng, covered = np.random.default_rng(0), []
    for _ in range(100):
        quality = rng.beta(3, 1, 1000)
        wrong = rng.random(1000) < 1 - quality ** rng.uniform(0.5, 3)
        checked = np.arange(1000) < 100 if chosen == "random" else quality < np.sort(quality)[100]
        _, low, high = rate.estimate_noise_rate(quality, quality, np.ones(1000), checked, wrong)
        covered.append(low <= wrong.mean() <= high)
    assert np.mean(covered) >= 0.87


def test_batches_and_a_device_give_the_same(after):
    batches = svdjax.Batches([(X[i : i + 500], GIVEN[i : i + 500]) for i in (0, 500, 1000)])
    options = {"verified": verified(range(80)), "linear": True}
    streamed = svdjax.fit_head(batches, settings=Settings(on_device=True), **options)
    assert np.abs(streamed.label_quality - after.label_quality).mean() < 0.01


def test_a_class_that_only_the_review_finds_and_rows_without_a_label():
    merged = np.minimum(TRUTH, 2)
    fit = svdjax.fit_head(X, merged, verified=verified(range(60)), linear=True)
    assert np.mean(fit.predict(X_TEST[Y_TEST == 3]) == 3) > 0.7
    sets = np.eye(4, dtype=bool)[TRUTH] & (np.arange(1200) >= 5)[:, None]
    fit = svdjax.fit_head(X, sets, verified=verified(range(5)), linear=True)
    assert accuracy(fit) > 0.88 and (fit.consensus[:5] == TRUTH[:5]).all()


@pytest.mark.parametrize("count", [1, 1200])
def test_one_row_or_all(count, before):
    fit = svdjax.fit_head(X, GIVEN, verified=verified(range(count)), linear=True)
    assert accuracy(fit) > accuracy(before) - 0.02
    assert fit.noise.interval[0] - 1e-6 <= WRONG.mean() <= fit.noise.interval[1] + 1e-6


def test_repair_learns_from_verified_rows():
    model = LogisticRegression().fit(X, GIVEN)
    params, held = {"kernel": model.coef_.T, "bias": model.intercept_}, blobs(200, seed=2)
    for validation in held, False:
        new, report = svdjax.repair(
            params, X, GIVEN, validation=validation, verified=verified(range(80))
        )
        assert accuracy(svdjax.Head(**new)) > model.score(X_TEST, Y_TEST) + 0.15
        assert report.noise.interval[0] < WRONG.mean() < report.noise.interval[1]


@pytest.mark.parametrize(
    "bad, message",
    [
        (TRUTH[:80], "1200 rows but verified has 80"),
        (WRONG, "not a mask"),
        (TRUTH - 2, "from -1, not -2"),
        (TRUTH + 1, "class 4 among the verified"),
    ],
)
def test_bad_verified(bad, message):
    with pytest.raises(ValueError, match=message):
        svdjax.fit_head(X, GIVEN, verified=bad, num_classes=4)
