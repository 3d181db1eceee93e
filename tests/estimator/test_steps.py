"""The estimator's steps, each against an independent answer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.special
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression, Ridge

from svdjax import estimator
from svdjax.estimator import em, geometry, learners, operations, spaces, transition
from tests.reference import blobs, error

X, Y = blobs(1000, spread=3.0)
X = np.float64(X)


def fit_learner(x, y, ridge_penalty, softmax_penalty=30.0):
    """The state after an M-step to convergence, and the dataset."""
    weights = np.ones(len(x))
    space = estimator.fit_array_space(x, weights, np.array([[ridge_penalty, 0]]))
    batch = estimator.Batch((x,), (estimator.compute_leverages(space, x),), y, weights, weights)
    dataset = estimator.Dataset([batch])
    state = estimator.init_state([space], dataset, class_count=y.max() + 1)
    ((learner,),) = state.learners
    learner = learner._replace(softmax=learner.softmax._replace(penalty=softmax_penalty))
    state = state._replace(learners=((learner,),))
    return em.fit_learners(state, dataset, estimator.Settings(solver_steps=40)), dataset


def compute_logits(state, x):
    kernel, bias = learners.export_channels(state.learners[0][0])
    return (kernel @ x.T + bias[:, None]).reshape(2, -1, len(x))


def compute_logistic_logits(is_kept=slice(None)):
    x = X / np.sqrt(X.var(axis=0).mean())
    return LogisticRegression(C=1 / 30, tol=1e-9).fit(x[is_kept], Y[is_kept]).decision_function(x)


@pytest.mark.parametrize("row_count", [6, 1000])
def test_a_space_decorrelates_weighted_rows(row_count):
    x, weights = X[:row_count], np.linspace(1, 3, row_count)
    space = estimator.fit_array_space(x, weights, np.zeros((0, 2)))
    covariance = np.cov((x @ space.basis).T, aweights=weights, bias=True)
    np.testing.assert_allclose(covariance, np.diag(space.variances), atol=1e-8)
    assert space.rank == pytest.approx(min(row_count - 1, 10))


def test_the_solver_finds_scikit_learns_optimum():
    logits = compute_logits(fit_learner(X, Y, 1.0)[0], X)[1].T, compute_logistic_logits()
    assert error(*(scipy.special.softmax(item, axis=1) for item in logits)) < 2e-3


def test_the_softmax_correction_tracks_really_leaving_a_row_out():
    state, dataset = fit_learner(X, Y, 1.0)
    change = compute_logits(state, X)[1] - em.compute_sample_channels(state, dataset)[1]
    full = compute_logistic_logits()
    expected = [full[i] - compute_logistic_logits(np.arange(1000) != i)[i] for i in range(12)]
    assert error(change.T[:12], np.array(expected)) < 0.4


def test_the_discriminants_correction_is_exact_for_its_ridge_regression():
    x, y = X[:40], Y[:40]
    state, dataset = fit_learner(x, y, 0.5)
    model, scaled = state.learners[0][0].discriminant, x / np.sqrt(x.var(axis=0).mean())
    for row, result in enumerate(em.compute_sample_channels(state, dataset)[0].T[:5]):
        is_kept = np.arange(40) != row
        ridge = Ridge(alpha=0.5 * 40).fit(scaled[is_kept], np.eye(4)[y[is_kept]])
        expected = model.mixing[0] @ (ridge.predict(scaled)[row] - model.prior)
        np.testing.assert_allclose(result, expected + model.head[0, :, -1], atol=1e-8)


@pytest.mark.parametrize("width", [5, 40])
def test_the_discriminant_inverts_the_covariance_within_classes(width):
    x, y = blobs(2000, width, 20)
    x = np.float64(x) - np.float64(x).mean(axis=0)
    kernel = learners.export_channels(fit_learner(x, y, 0.0)[0].learners[0][0])[0][:20]
    means = np.eye(20)[y].T @ x / 101  # Each class has one pseudo-row at the origin.
    expected = np.linalg.solve(x.T @ x / 2000 - 0.9 * means.T @ means * 101 / 2000, means.T)
    assert error(kernel.T, expected) < 1e-8


def test_the_unregularised_discriminant_is_close_to_scikit_learns():
    result = scipy.special.softmax(compute_logits(fit_learner(X, Y, 0.0)[0], X)[0].T, axis=1)
    assert error(result, LinearDiscriminantAnalysis().fit(X, Y).predict_proba(X)) < 0.04


def make_stacking_problem(row_count, rng):
    logits = 4 * rng.normal(size=(5, row_count))
    truth = (logits + rng.gumbel(size=logits.shape)).argmax(axis=0)
    labels = np.where(rng.random(row_count) < 0.3, rng.integers(5, size=row_count), truth)
    channels = np.stack([logits / 2, rng.normal(size=logits.shape), 0 * logits])
    noise = estimator.NoiseModel(np.full(5, 0.2), np.eye(5), None)
    return estimator.build_problem(channels, labels, np.ones(row_count), noise, 1.0)


def test_stacking_recovers_a_temperature_and_a_noise_rate():
    problem = make_stacking_problem(20_000, np.random.default_rng(0))
    start = [1, 1, 0, 0.7, 0.1, 0.1, 0.1]
    point = estimator.fit_weights(problem, np.array(start), np.ones(7, bool), 12)[0]
    np.testing.assert_allclose(point[:2], [2, 0], atol=0.1)
    assert point[4] + point[5] == pytest.approx(0.3, abs=0.015)
    assert point[3:].sum() == pytest.approx(1, abs=1e-5) and point[3:].min() >= 0


@pytest.mark.parametrize("seed", range(3))
def test_stacking_reaches_the_optimum_of_a_general_solver_on_collinear_channels(seed):
    rng = np.random.default_rng(seed)
    problem = make_stacking_problem(500, rng)
    copies = problem.logits[:1] * rng.uniform(0.1, 3, (5, 1, 1)) + 0.1 * rng.normal(
        size=(5, 5, 500)
    )
    problem = problem._replace(logits=np.concatenate([copies, problem.logits[-1:]]))
    noise, is_free = [0.7, 0.3, 0, 0], np.arange(10) < 5

    def compute_loss(weights):
        return -estimator.fit_weights(problem, np.r_[weights, 0, noise], is_free, 0)[1]

    expected = scipy.optimize.minimize(compute_loss, np.full(5, 0.1), bounds=[(0, None)] * 5).fun
    result = estimator.fit_weights(problem, np.r_[[0.1] * 5, 0, noise], is_free, 10)[1]
    assert -result < expected + 0.2


def test_a_planted_confusion_stands_out_and_uniform_noise_does_not():
    counts = np.random.default_rng(0).poisson(0.05, (300, 300)) + 60 * np.eye(300)
    counts[3, 7] += 30
    result = transition.estimate_confusions(transition.AnchorCounts(counts, counts.sum(axis=1)))
    assert np.argwhere((result > 1e-3) & ~np.eye(300, dtype=bool)).tolist() == [[3, 7]]
    assert result[3, 7] == pytest.approx(1 / 3, abs=0.02)


def test_the_posterior_of_a_candidate_set_follows_bayes_rule():
    rng = np.random.default_rng(0)
    matrix, (p, frequencies) = rng.dirichlet(np.ones(3), 3), rng.dirichlet(np.ones(3), 2)
    # One label follows the matrix, and the other candidate is drawn by its frequency.
    expected = p * (matrix[:, 0] * frequencies[2] + matrix[:, 2] * frequencies[0])
    result = estimator.compute_posterior(p[:, None], np.c_[[0.5, 0, 0.5]], matrix, frequencies)
    np.testing.assert_allclose(result[:, 0], expected / expected.sum(), atol=1e-3)


def test_boundary_mass_is_that_of_a_normal_distribution_and_vanishes_in_a_gap():
    scores, weights = np.random.default_rng(0).normal(size=50_000), np.ones(50_000)
    # For |z| of mean sqrt(2 / pi), the mean of the kernel is w / sqrt(1 + w^2).
    width, measure = 0.2 * np.sqrt(2 / np.pi), geometry.measure_boundary_mass
    expected = width / np.sqrt(1 + width**2)
    np.testing.assert_allclose(measure(np.stack([scores, -scores]), weights), expected, atol=0.005)
    apart = scores + np.resize([6, -6], 50_000)
    assert measure(np.stack([apart, -apart]), weights).max() < 0.002


def test_the_eigendecomposition_has_a_finite_gradient_at_tied_values():
    def sum_inverse(matrix):
        values, vectors = operations.decompose_symmetric(matrix)
        return ((vectors / values[None, :]) @ vectors.T).sum()

    assert np.isfinite(jax.grad(sum_inverse)(np.eye(3, dtype="f4"))).all()
    matrix = np.float32([[2, 1], [1, 5]])
    inverse_sums = np.linalg.inv(matrix).sum(axis=0)
    gradient = jax.grad(sum_inverse)(matrix)
    assert error((gradient + gradient.T) / 2, -np.outer(inverse_sums, inverse_sums)) < 1e-4


def test_classes_whose_anchors_have_the_same_labels_are_not_confused():
    counts = np.array(
        [[540, 460, 0, 0], [520, 480, 0, 0], [0, 0, 600, 400], [0, 0, 0, 1000]], float
    )
    result = transition.estimate_confusions(transition.AnchorCounts(counts, counts.sum(axis=1)))
    expected = np.eye(4)
    expected[2, 2:] = 0.6, 0.4
    np.testing.assert_allclose(result, expected, atol=0.01)


def test_the_derivative_of_a_maximum_is_that_of_its_entry():
    values = jnp.array([[1.0, 5.0], [3.0, 2.0]])
    gradient = jax.grad(lambda v: operations.reduce_max(v) @ jnp.array([2.0, 7.0]))(values)
    np.testing.assert_array_equal(gradient, [[0, 7], [2, 0]])


def test_a_groups_leverage_is_exact_for_duplicates_and_below_1_for_near_ones():
    x = np.random.default_rng(0).normal(size=(40, 30))
    x[1], x[3] = x[0], x[2] + 0.5 * np.random.default_rng(1).normal(size=30)
    space = estimator.fit_array_space(x, np.ones(40), np.array([[0.01, 0.0]]))
    single = estimator.compute_leverages(space, x)
    weighted = spaces.weigh_leverages(space, single, np.r_[2, 2, 2, 2, np.ones(36)])
    np.testing.assert_allclose(weighted[0, 4:], single[0, 4:])
    np.testing.assert_allclose(weighted[0, :2], 2 * single[0, :2], atol=0.05)
    assert 2 * single[0, 3] > 1 and (weighted[0, 2:4] < 0.9).all()
