"""The non-linear learners, through every way of reading rows and of using a head."""

import jax
import jax.export
import numpy as np
import pytest
from sklearn.metrics import f1_score

import svdjax
from svdjax import files
from svdjax.arrays.rows import Rows
from svdjax.estimator import scale_features
from svdjax.fit import Settings, blocks, nonlinear, prototypes, subspaces, training_set
from svdjax.fit.neighbors import project_to_sphere
from tests.reference import blobs

X = np.random.default_rng(0).uniform(-1, 1, (3000, 3)).astype(np.float32)
RINGS = (np.hypot(X[:, 0], X[:, 1]) > 0.75).astype(int)
MIXING = np.float32(np.eye(140, 12) @ np.random.default_rng(0).normal(size=(12, 140)))
CHEQUER = ((X[:, 0] > 0) ^ (X[:, 1] > 0)).astype(int)


def accuracy(head, y, x=X):
    return np.mean(head.predict(x[1000:]) == y[1000:])


@pytest.fixture(scope="module", params=["ramps", "radial"])
def fit(request):
    """Class 1 of 3 is absent, and a tenth of the labels are wrong."""
    given = 2 * (RINGS[:1000] ^ (np.arange(1000) % 10 == 0))
    settings = Settings(prototypes=0) if request.param == "ramps" else Settings(knots=0)
    fit = svdjax.fit_head(X[:1000], given, settings=settings)
    assert fit.experts[0] == request.param
    return fit


@pytest.fixture(scope="module", params=[False, True])
def clusters(request):
    """Each class is several clusters, in features too wide for splines and RBF features."""
    x, cluster = blobs(4000, 140, 120, spread=0.4)
    labels = np.where(np.arange(2000) % 10 == 0, cluster[:2000] + 1, cluster[:2000]) % 3
    fit = svdjax.fit_head(x[:2000] @ MIXING, labels, store_training_rows=request.param)
    return fit, x @ MIXING, cluster % 3, request.param


def test_each_learner_follows_a_curve_and_finds_the_wrong_labels(fit):
    assert fit.experts[0] in repr(fit)
    assert accuracy(fit, 2 * RINGS) > 0.92
    assert f1_score(np.arange(1000) % 10 == 0, fit.is_suspect) > 0.7


def test_local_terms_separate_clusters_that_no_linear_head_can(clusters):
    fit, x, truth, _ = clusters
    assert fit.experts[-1] == "neighbours"
    assert np.mean(fit.predict(x[2000:]) == truth[2000:]) > 0.85
    assert np.mean(svdjax.Head(fit.kernel, fit.bias).predict(x[2000:]) == truth[2000:]) < 0.7
    np.testing.assert_allclose(jax.jit(fit.head.logits)(x[:50]), fit.logits(x[:50]), atol=0.02)


def test_a_head_holds_training_rows_only_on_request(clusters):
    fit, x, _, stores_rows = clusters
    voters = fit.lift.terms[-1]
    rows = project_to_sphere(scale_features(x[:2000], fit.lift.scaling), voters.projection)
    is_stored = (rows @ voters.vectors.T).max(axis=1) > 0.999
    assert is_stored.mean() > 0.95 if stores_rows else not is_stored.any()


def test_every_prototype_averages_several_rows():
    points = prototypes.normalize_vectors(np.random.default_rng(0).normal(size=(2, 300, 4)))
    labels = np.sort(np.random.default_rng(1).geometric(0.3, (2, 300)))
    members = prototypes.cluster_rows(points, labels, 100)
    sizes = members.sum(axis=2)
    assert members.sum(axis=1).max() == 1 and members.sum(axis=1).mean() > 0.95
    assert sizes[sizes > 0].min() >= prototypes.MIN_PROTOTYPE_ROWS


def test_subspace_logits_are_regularised_mahalanobis_distances():
    rng, classes = np.random.default_rng(0), np.arange(200) % 2
    points, queries, weights = rng.normal(size=(200, 5)), rng.normal(size=(7, 5)), rng.random(200)
    term = subspaces.fit_subspaces(points, weights, subspaces.group_rows(classes, 2), None)
    for k, logits in enumerate(term.compute_scores(queries).T):
        own, own_weights = points[classes == k], weights[classes == k]
        offsets = queries - np.average(own, axis=0, weights=own_weights)
        covariance = np.cov(own.T, aweights=own_weights, ddof=0) + np.eye(5) / 5
        distances = (offsets * np.linalg.solve(covariance, offsets.T).T).sum(axis=1) / 5
        np.testing.assert_allclose(logits, (queries**2).sum(axis=1) - distances, atol=1e-9)


def test_no_row_lies_in_its_class_subspace():
    classes = np.repeat(np.arange(4), [1, 3, 8, 40])
    points = prototypes.normalize_vectors(np.random.default_rng(0).normal(size=(52, 64)))
    term = subspaces.fit_subspaces(points, np.ones(52), subspaces.group_rows(classes, 4), None)
    for row, k in zip(points, classes, strict=True):
        span = np.vstack([term.means[k], term.bases[k]]).T
        assert np.linalg.norm(span @ np.linalg.lstsq(span, row)[0] - row) > 0.2


def test_splines_serve_a_small_table_of_skewed_columns():
    rng = np.random.default_rng(0)
    logs = 2 * rng.normal(size=(3000, 40))
    x, truth = np.exp(logs), (logs[:, :6].sum(axis=1) > -3).astype(int)
    fit = svdjax.fit_head(x[:800], truth[:800])
    assert "ramps" in fit.experts and accuracy(fit, truth, x) > 0.85


def test_the_head_is_a_pytree_of_floats_for_any_leading_axes(fit):
    expected = fit.logits(X[:12])
    np.testing.assert_allclose(jax.vmap(fit.head.logits)(X[:12]), expected, atol=2e-3)
    np.testing.assert_allclose(fit.logits(X[:12].reshape(3, 4, 3))[2], expected[8:], atol=2e-3)
    gradient = jax.grad(lambda head: head.logits(X[:12])[:, 0].sum())(fit.head)
    np.testing.assert_allclose(gradient.lift.bias, [12, 0, 0])
    assert all(len(leaf) != 1000 for leaf in jax.tree.leaves(fit.head) if leaf.ndim)


def test_a_fit_is_a_pytree(fit):
    expected = fit.predict_proba(X[1000:1300])
    jitted = jax.jit(lambda head, x: head.predict_proba(x))
    np.testing.assert_allclose(jitted(fit, X[1000:1300]), expected, atol=2e-3)
    np.testing.assert_allclose(jax.device_put(fit).predict_proba(X[1000:1300]), expected, atol=2e-3)
    assert jax.jit(fit.predict)(np.array([[np.inf, 0, 0]], "f4"))[0] == -1


def test_a_head_lowers_for_accelerators_at_the_highest_precision(fit):
    text = jax.export.export(jax.jit(fit.logits), platforms=["cuda", "tpu"])(X[:9]).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


def test_a_saved_head_predicts_the_same(fit, tmp_path):
    files.write_head(tmp_path / "head.npz", fit)
    head = files.read_head(tmp_path / "head.npz").head
    np.testing.assert_array_equal(head.logits(X), fit.logits(X))
    np.testing.assert_array_equal(head.kernel, fit.kernel)


def test_the_linear_head_finds_what_a_line_can_with_or_without_the_rest():
    y = RINGS + 2 * (X[:, 2] > 0)
    fit, linear = (svdjax.fit_head(X[:1000], y[:1000], linear=b) for b in (False, True))
    assert accuracy(fit, y) > 0.95 > 0.7 > accuracy(linear, y)
    assert linear.lift is None
    for head in svdjax.Head(fit.kernel, fit.bias), linear:  # A line can find the sign, at least.
        assert np.mean(head.predict(X[1000:]) // 2 == y[1000:] // 2) > 0.97
    assert max(fit.is_issue.mean(), linear.is_issue.mean(), linear.noise.rate) < 0.02


def test_columns_of_noise_do_not_hide_an_interaction():
    x = np.hstack([X, np.random.default_rng(1).standard_normal((3000, 30), "f4")])
    assert accuracy(svdjax.fit_head(x[:1000], CHEQUER[:1000]), CHEQUER, x) > 0.93


def test_no_learner_joins_where_a_linear_head_is_right():
    assert svdjax.fit_head(*blobs(1000, spread=2.0)).lift is None


def test_lift_uses_rbf_features_past_their_limit():
    x = np.repeat(X[:, :2], 70, axis=1)
    for lift in (False, True):
        assert ("radial" in svdjax.fit_head(x[:300], RINGS[:300], lift=lift).experts) == lift


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "on_device, is_streamed",
    [(False, True), (True, True), pytest.param(True, False, marks=pytest.mark.slow)],
)
def test_streamed_and_device_rows_fit_as_those_in_memory(on_device, is_streamed, monkeypatch):
    y, settings = CHEQUER ^ (np.arange(3000) % 10 == 0), {"prototypes": 100, "knots": 0}
    monkeypatch.setattr(training_set, "SAMPLE_SIZES", (1000, 1000))
    monkeypatch.setattr(blocks, "MAX_DEVICE_ELEMENTS", 1400)  # Seven blocks, the last padded.
    full = svdjax.fit_head(X, y, settings=Settings(**settings))
    batches = svdjax.Batches([(X[i : i + 700], y[i : i + 700]) for i in range(0, 3000, 700)])
    rows = (batches,) if is_streamed else (X, y)
    other = svdjax.fit_head(*rows, settings=Settings(**settings, on_device=on_device))
    assert accuracy(other, CHEQUER) > 0.93
    assert np.abs(other.label_quality - full.label_quality).mean() < 0.02


def test_the_pilot_regression_gives_rbf_features_only_to_curved_classes():
    def count_centres(x, y):
        maps = nonlinear.build_feature_maps(training_set.TrainingSet(Rows(x, y)))
        return sum(len(item.term.centres) for item in maps if item.name == "radial")

    assert count_centres(X, (X[:, 0] + X[:, 1] > np.random.default_rng(0).logistic(size=3000))) == 0
    assert 0 < count_centres(X, RINGS) <= len(X) // prototypes.ROWS_PER_PROTOTYPE


def test_no_rbf_centre_is_a_row():
    points = prototypes.normalize_vectors(np.random.default_rng(0).normal(size=(400, 8)))
    assert (prototypes.find_centres(points, 100) @ points.T).max() < 0.999


def test_a_pattern_that_no_score_test_shows_is_found_in_few_columns():
    for seed in range(6):
        x = np.random.default_rng(seed).uniform(-1, 1, (1600, 2))
        y = np.sin(5 * x).prod(axis=1) > 0
        assert np.mean(svdjax.fit_head(x[:800], y[:800]).predict(x[800:]) == y[800:]) > 0.85
