"""`fit_linear_head` and the public EM loop under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import svdjax
from svdjax import estimator
from tests.reference import blobs, compilations, error

fit = functools.partial(svdjax.fit_linear_head, num_classes=4)


def make_problem(seed, row_count=400, spread=0.7):
    x, truth = blobs(row_count, spread=spread, seed=seed)
    is_wrong = np.random.default_rng(seed).random(row_count) < 0.3
    return x, np.where(is_wrong, (truth + 1) % 4, truth).astype(np.int32), truth


def test_jit_and_vmap_agree_with_numpy_and_recover_the_noise():
    x, labels, truth = map(np.stack, zip(*map(make_problem, range(4)), strict=True))
    x[2, 5, 3], labels[3, 0] = np.nan, 4
    function = jax.jit(jax.vmap(fit))
    result = function(x, labels)
    for draw in 0, 1:
        with compilations() as observed:
            expected = fit(x[draw], labels[draw])
        assert not observed and isinstance(expected.kernel, np.ndarray)
        assert np.abs(result.posterior[draw] - expected.posterior).mean() < 0.005
        counted = [np.bincount(labels[draw, truth[draw] == k], minlength=4) / 100 for k in range(4)]
        np.testing.assert_allclose(result.transition[draw], counted, atol=0.05)
        predicted = (x[draw] @ result.kernel[draw] + result.bias[draw][None]).argmax(axis=1)
        assert np.mean(predicted == truth[draw]) > 0.97
    assert all(np.isnan(field[2:]).all() for field in result)


@pytest.mark.slow
def test_the_gradient_matches_finite_differences(float64):
    x, labels, _ = make_problem(0, 120, spread=1.5)
    direction, settings = np.random.default_rng(0).normal(size=x.shape), estimator.Settings(3, 2)

    def compute_quality(step):
        return fit(x + step * direction, labels, settings=settings).label_quality.mean()

    expected = (compute_quality(1e-5) - compute_quality(-1e-5)) / 2e-5
    assert jax.jit(jax.grad(compute_quality))(0.0) == pytest.approx(expected, rel=1e-3)


def test_the_public_update_runs_in_a_scan_and_agrees_with_a_loop():
    (x, labels, truth), settings = make_problem(0), estimator.Settings()

    def start(x, labels):
        weights = 1 + 0 * x[:, 0]
        space = estimator.fit_array_space(x, weights, np.float32(estimator.LINEAR_PENALTIES))
        leverages = estimator.compute_leverages(space, x)
        dataset = estimator.Dataset([estimator.Batch((x,), (leverages,), labels, weights, weights)])
        update = functools.partial(estimator.update_state, dataset=dataset, settings=settings)
        return estimator.init_state([space], dataset, class_count=4), update

    @jax.jit
    def run(x, labels):
        state, update = start(x, labels)
        return jax.lax.scan(lambda state, _: (update(state), None), state, length=5)[0]

    state, update = start(x, labels)
    for _ in range(5):
        state = update(state)
    assert np.abs(run(jnp.asarray(x), labels).soft_labels[0] - state.soft_labels[0]).mean() < 0.005
    assert np.mean(state.soft_labels[0].argmax(axis=0) == truth) > 0.97


def test_candidate_sets_weights_and_a_class_prior():
    x, labels, _ = make_problem(1, 600, spread=1.0)
    sets, weights = np.eye(4, dtype=bool)[labels], np.ones(600)
    sets[:50], sets[50:100], weights[100:200] = False, True, 0
    result, expected = fit(x, sets, sample_weights=7 * weights), fit(x[200:], labels[200:])
    assert error(result.posterior[200:], expected.posterior) < 0.02
    predicted = (x[:100] @ result.kernel + result.bias).argmax(axis=1)
    assert np.mean(result.posterior[:100].argmax(axis=1) == predicted) > 0.99
    assert (result.label_quality[:50] == 0).all() and (result.label_quality[50:100] > 0.999).all()
    x, prior = blobs(600, spread=3.0)[0], np.array([0.4, 0.3, 0.2, 0.1])
    result = fit(x, blobs(600)[1], class_prior=prior)
    np.testing.assert_allclose(
        jax.nn.softmax(x @ result.kernel + result.bias).mean(0), prior, atol=0.005
    )


@pytest.mark.parametrize(
    "change, message",
    [
        ({"features": np.full((400, 2), np.nan)}, "NaN or inf in features"),
        ({"labels": np.arange(400)}, "label 399"),
        ({"labels": np.full((400, 4), 0.25)}, "only 0 and 1"),
        ({"sample_weights": np.zeros(400)}, "not all be 0"),
        ({"class_prior": [0.5, 0.5]}, "class_prior"),
    ],
)
def test_bad_input(change, message):
    x, labels, _ = make_problem(0)
    with pytest.raises(ValueError, match=message):
        fit(**{"features": x, "labels": labels} | change)
