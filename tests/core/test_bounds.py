import jax
import numpy as np
import pytest
import scipy.linalg

import svdjax
from tests import reference
from tests.reference import error, problem


def literal(x, y, penalty, p):
    g, s = np.eye(5)[y], np.linalg.svd(x, compute_uv=False)
    size, gains = np.sqrt(p * g.size), s / (s**2 + penalty)
    smallest = s[-1] ** 2 if len(x) >= x.shape[1] else 0
    drift = np.sum(reference.ridge(x, p * (1 - 2 * g), penalty) ** 2)
    rms = np.sqrt(drift + p * (1 - p) * 5 * np.sum(gains**2))
    return np.array([s[0] * size / (smallest + penalty), gains.max() * size, rms])


@pytest.mark.parametrize("n, d", [(60, 8), (8, 60)])
@pytest.mark.usefixtures("xla_optimizations")
def test_formulas(n, d, tolerance):
    _, x, y = problem(n, d)
    for data in [(x, y), (svdjax.moments(x, y),)]:
        result = svdjax.perturbation_bounds(*data, penalty=0.7, rate=0.1)
        np.testing.assert_allclose(result[:3], literal(x, y, 0.7, 0.1), rtol=tolerance)


@pytest.mark.parametrize("scale, offset", [(1e-20, 0), (1e20, 0), (1, 1e7)])
@pytest.mark.usefixtures("xla_optimizations")
def test_extreme_scales_and_offsets(scale, offset):
    _, x, y = problem()
    x = x * scale + offset
    result = svdjax.perturbation_bounds(x, y, penalty=1.0, rate=0.1)
    np.testing.assert_allclose(result[:3], literal(x, y, 1.0, 0.1), rtol=1e-3)


def test_bounds_hold_and_rms_is_the_root_mean_square():
    _, x, y = problem()
    g = np.eye(5)[y]
    noises = (np.random.default_rng(0).random((500, *g.shape)) < 0.1) * (1 - 2 * g)
    actual = np.array([np.linalg.norm(reference.ridge(x, m, 1.0)) for m in noises])
    result = jax.vmap(lambda m: svdjax.perturbation_bounds(x, y, penalty=1.0, noise=m))(noises)
    assert (actual <= result.sharp).all()
    assert (result.sharp <= result.paper).all()
    assert not result.paper_informative.any()
    expected = svdjax.perturbation_bounds(x, y, penalty=1.0, rate=0.1)
    assert np.sqrt(np.mean(actual**2)) == pytest.approx(float(expected.rms), rel=0.02)


def test_gradients(float64):
    _, x, y = problem()
    direction = problem(seed=1)[1]

    def total(t):
        return sum(
            svdjax.perturbation_bounds(x + t * direction, y, penalty=1 + t, rate=0.1 + t)[:3]
        )

    expected = reference.slope(lambda t: literal(x + t * direction, y, 1 + t, 0.1 + t).sum(), 0, 1)
    assert jax.jit(jax.grad(total))(0.0) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_sin_theta_bound_holds_or_says_that_it_says_nothing(seed):
    w, change = problem(seed=seed)[0], problem(seed=seed + 9)[0]
    for size in (0.01, 1.0):
        other = w + size * change
        (_, s, vt), (_, s2, vt2) = np.linalg.svd(w), np.linalg.svd(other)
        result = svdjax.sin_theta_bound(w, other, rank=2)
        angle = scipy.linalg.subspace_angles(vt[:2].T, vt2[:2].T)[0]
        assert error(result.actual, np.sin(angle)) < 1e-3
        assert error(result.bound, size * np.linalg.norm(change, 2) / (s2[1] - s[2])) < 1e-3
        assert result.actual <= result.bound
        assert result.informative == (size < 1)
    closed = svdjax.sin_theta_bound(w, 1e-3 * w, rank=2, perturbation=0.1)
    assert closed.gap < 0
    assert np.isposinf(closed.bound)
    assert not closed.informative


def test_the_papers_angle_bound_is_its_formula():
    x, labels = np.random.default_rng(0).normal(size=(50, 4)), np.arange(50) % 3
    s = np.linalg.svdvals(x)
    bound = jax.vmap(lambda g: svdjax.paper_angle_bound(x, labels, penalty=2, rate=0.1, gap=g))
    expected = s[0] * np.sqrt(50 * 3 * 0.1) / (0.5 * (s[-1] ** 2 + 2))
    np.testing.assert_allclose(bound(np.array([0.5, 0, -1])), [expected, np.inf, np.nan], rtol=1e-4)
