import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.metrics import f1_score

import svdjax
from tests.reference import blobs

KEY = jax.random.key(0)
X, TRUTH = blobs(1000, spread=0.8)
X_TEST, Y_TEST = blobs(2000, spread=0.8, seed=1)
NOISY = np.asarray(svdjax.symmetric_noise(KEY, TRUTH, rate=0.4))


def accuracy(fit, x=X_TEST):
    return np.mean(fit.predict(x) == Y_TEST)


@pytest.fixture(scope="module")
def best():
    """The accuracy of the nearest true centre, which is the optimal rule for these classes."""
    centres = np.stack([X_TEST[k == Y_TEST].mean(axis=0) for k in range(4)])
    return np.mean(np.linalg.norm(X_TEST[:, None] - centres, axis=2).argmin(axis=1) == Y_TEST)


@pytest.fixture(scope="module")
def fit():
    return svdjax.fit_head(X, NOISY)


@pytest.mark.parametrize(
    "generator, rate",
    [
        (svdjax.symmetric_noise, 0.5),
        (svdjax.pair_noise, 0.4),
        (svdjax.flip_entries, 0.2),
        (svdjax.partial_labels, 0.5),
    ],
)
def test_recovers_the_classifier_and_the_noise(generator, rate, best):
    given = np.asarray(generator(KEY, TRUTH, rate=rate))
    matrix = np.eye(4)[given] if given.ndim == 1 else given
    wrong = matrix[np.arange(1000), TRUTH] == 0
    fit = svdjax.fit_head(X, given)
    assert accuracy(fit) > best - 0.02
    assert fit.noise.rate == pytest.approx(wrong.mean(), abs=0.03)
    counted = [matrix[k == TRUTH].mean(axis=0) for k in range(4)]
    np.testing.assert_allclose(fit.noise.transition, counted, atol=0.05)
    assert np.mean(fit.is_issue == wrong) > 0.97
    assert np.mean(fit.suggested_label == TRUTH) > 0.96


def test_clean_labels_are_left_alone(best):
    fit = svdjax.fit_head(X, TRUTH)
    assert accuracy(fit) > best - 0.01
    assert fit.is_issue.mean() < 0.005


def test_outputs_agree_with_each_other(fit):
    scores = X_TEST @ fit.kernel + fit.bias
    np.testing.assert_allclose(fit.predict_proba(X_TEST), jax.nn.softmax(scores), atol=1e-5)
    np.testing.assert_array_equal(jax.jit(fit.predict)(X_TEST), scores.argmax(axis=1))
    np.testing.assert_array_equal(fit.is_issue, fit.suggested_label != NOISY)
    assert (np.diff(fit.label_quality[fit.issues.ranked()]) >= 0).all()
    assert fit.to_dict()["suspects"] == len(fit.issues.ranked())
    assert (
        sorted(fit.issues.ranked()[: fit.is_issue.sum()]) == np.flatnonzero(fit.is_issue).tolist()
    )
    assert len(fit.issues.ranked(900)) == 900
    np.testing.assert_array_equal(fit.issues.ranked(7), np.argsort(fit.label_quality)[:7])
    assert (fit.alternative_label != NOISY).all()
    assert (fit.alternative_label == fit.suggested_label)[fit.is_issue].all()
    assert f"{fit.is_issue.sum()} of them strongly" in repr(fit)
    assert jax.jit(fit.predict)(np.full((1, 10), np.inf))[0] == -1


def test_is_deterministic_and_takes_one_hot_labels(fit):
    np.testing.assert_array_equal(svdjax.fit_head(X, NOISY).kernel, fit.kernel)
    one_hot = svdjax.fit_head(jnp.asarray(X), np.eye(4, dtype=np.uint8)[NOISY])
    # The two forms round differently, and the calibration stops anywhere on a flat optimum.
    assert np.abs(one_hot.label_quality - fit.label_quality).mean() < 0.01
    assert np.mean(one_hot.is_issue == fit.is_issue) > 0.99


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x * np.float32(1e20),
        lambda x: x * np.float32(1e-20),
        lambda x: x * np.logspace(-5, 5, 10),
        lambda x: np.float64(x) + 1e9,
    ],
)
def test_scale_and_offset_do_not_matter(change, fit):
    other = svdjax.fit_head(change(X), NOISY)
    assert np.mean(other.predict(change(X_TEST)) == fit.predict(X_TEST)) > 0.997


def test_dead_features_unlabelled_rows_and_absent_classes(best):
    x, x_test = (np.hstack([a, a[:, :2], 0 * a[:, :1], 1 + 0 * a[:, :1]]) for a in (X, X_TEST))
    given = np.eye(6, dtype=bool)[NOISY]
    given[:100] = False
    fit = svdjax.fit_head(x.astype(jnp.bfloat16), given)
    assert accuracy(fit, x_test) > best - 0.02
    assert fit.predict_proba(x_test)[:, 4:].max() < 0.01
    assert not fit.is_issue[:100].any()
    assert np.mean(fit.suggested_label[:100] == TRUTH[:100]) > 0.9


def test_rows_of_weight_zero_do_not_count(best):
    poisoned, weights = np.where(np.arange(1000) < 700, (TRUTH + 1) % 4, TRUTH), np.ones(1000)
    weights[:700] = 0
    fit = svdjax.fit_head(X, poisoned, sample_weights=1e6 * weights)
    assert accuracy(fit) > best - 0.02
    assert fit.is_issue[:700].mean() > 0.6


def test_a_known_prior_is_matched():
    x, y = blobs(1000, spread=3.0)
    prior = np.array([0.4, 0.3, 0.3, 0.0])
    fit = svdjax.fit_head(x, y, class_prior=10 * prior)
    np.testing.assert_allclose(fit.predict_proba(x).mean(axis=0), prior, atol=0.003)


def test_more_features_than_rows():
    (x, y), (x_test, y_test) = blobs(100, 300, 2, spread=3), blobs(500, 300, 2, spread=3, seed=1)
    given = np.where(np.arange(100) < 15, 1 - y, y)
    fit = svdjax.fit_head(x, given)
    assert np.mean(fit.predict(x_test) == y_test) > 0.97
    assert f1_score(given != y, fit.is_issue) > 0.85


def test_float64(float64, best):
    fit = svdjax.fit_head(np.float64(X), NOISY)
    assert fit.kernel.dtype == np.float64
    assert accuracy(fit) > best - 0.02


@pytest.mark.parametrize(
    "x, y",
    [(X, np.random.default_rng(5).integers(4, size=1000)), (0 * X, TRUTH), (X, 0 * TRUTH + 3)],
)
def test_says_so_when_the_labels_carry_no_signal(x, y):
    with pytest.warns(UserWarning, match="no signal"):
        fit = svdjax.fit_head(x, y)
    assert not fit.has_signal
    assert not fit.is_issue.any()
    assert np.isfinite(fit.predict_proba(X_TEST)).all()


@pytest.mark.filterwarnings("ignore:The labels carry no signal")
@pytest.mark.parametrize("n", [1, 2, 7])
def test_a_handful_of_rows(n):
    fit = svdjax.fit_head(X[:n], TRUTH[:n], num_classes=4)
    assert set(fit.predict(X_TEST)) <= set(TRUTH[:n])


@pytest.mark.parametrize(
    "x, y, options, message",
    [
        (np.where(X > 3, np.nan, X), TRUTH, {}, "NaN or inf"),
        (np.where(X > 3, np.inf, X), TRUTH, {}, "NaN or inf"),
        (X, TRUTH - 1, {}, "label -1"),
        (X, TRUTH[:, None], {}, r"not \[n, 1\]"),
        (X, np.eye(4)[TRUTH] / 2, {}, "only 0 and 1"),
        (X, np.zeros((1000, 4)), {}, "No row"),
        (X, TRUTH, {"sample_weights": -np.ones(1000)}, "sample_weights"),
        (X, TRUTH, {"class_prior": [0.5, 0.5]}, "class_prior"),
        (X, np.ones((1000, 4)), {}, "No row"),
        (X, TRUTH, {"groups": np.arange(999)}, "groups has 999"),
        (X, TRUTH, {"groups": np.zeros(1000)}, "every row in one group"),
        (X, TRUTH, {"groups": ["a", None] * 500}, "no entry for row 1"),
        (X, TRUTH, {"linear": True, "lift": True}, "rules out"),
        (X, TRUTH, {"num_classes": 20_000}, "limit"),
        (np.broadcast_to(np.float32(0), (10**5, 10**5)), np.arange(10**5) % 2, {}, "limit"),
    ],
)
def test_bad_input(x, y, options, message):
    with pytest.raises(ValueError, match=message):
        svdjax.fit_head(x, y, **options)


def test_a_feature_that_holds_only_rounding_error_is_ignored(fit):
    rng = np.random.default_rng(0)
    x, x_test = (
        np.hstack([a, s * rng.normal(size=(len(a), 1))]) for a, s in ((X, 1e-8), (X_TEST, 1e-4))
    )
    assert np.mean(svdjax.fit_head(x, NOISY).predict(x_test) == fit.predict(X_TEST)) > 0.99


@pytest.mark.parametrize("seed", range(3))
def test_a_few_systematic_errors_on_separate_classes_are_found(seed):
    x, truth = blobs(1000, spread=0.2, seed=seed)
    given = np.where(np.arange(1000) < 80, (truth + 1) % 4, truth)
    assert f1_score(given != truth, svdjax.fit_head(x, given).is_issue) > 0.95
