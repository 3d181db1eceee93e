import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import svdjax
from tests import reference
from tests.reference import error, problem

SHAPES = [(60, 8), (8, 60)]


def both(x, labels, penalty):
    path = svdjax.ridge_path(x, labels, penalties=[penalty])
    return svdjax.ridge(x, labels, penalty=penalty), path[0]


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_ridge_and_lip(self):
        w, x, y = problem()
        ridge = self.variant(lambda x, y: svdjax.ridge(x, y, penalty=2.0, num_classes=5))
        lip = self.variant(lambda w, x, y: svdjax.lip(w, x, y, rank=2))
        assert error(ridge(x, y), reference.ridge(x, np.eye(5)[y], 2.0)) < 1e-5
        assert error(lip(w, x, y), reference.lip(w, x, np.eye(5)[y], 2)) < 1e-5


@pytest.mark.parametrize("n, d", SHAPES)
@pytest.mark.usefixtures("xla_optimizations")
def test_solves_the_normal_equations(n, d, tolerance):
    _, x, y = problem(n, d)
    penalties = np.array([0.0, 0.1, 10.0])
    expected = [reference.ridge(x, np.eye(5)[y], p) for p in penalties]
    assert error(svdjax.ridge_path(x, y, penalties=penalties), expected) < tolerance
    assert error(jax.vmap(lambda p: svdjax.ridge(x, y, penalty=p))(penalties), expected) < tolerance


@pytest.mark.parametrize("n, d", SHAPES)
@pytest.mark.parametrize("penalty", [0.0, 1e-4, 1.0])
@pytest.mark.usefixtures("xla_optimizations")
def test_dead_constant_and_duplicated_features(n, d, penalty):
    _, x, y = problem(n, d)
    x[:, 0], x[:, 1], x[:, 2], x[1] = 0, 3, x[:, 3], x[0]
    for weights in both(x.astype(np.float32), y, penalty):
        assert error(weights, reference.ridge(x, np.eye(5)[y], penalty)) < 1e-3


@pytest.mark.parametrize("n, d", SHAPES)
@pytest.mark.parametrize("scale", [1e-20, 1e20])
@pytest.mark.usefixtures("xla_optimizations")
def test_extreme_scales(n, d, scale):
    _, x, y = problem(n, d)
    x = (x * scale).astype(np.float32)
    for penalty in (1.0, scale**2):
        expected = reference.ridge(x, np.eye(5)[y], penalty)
        assert max(error(weights, expected) for weights in both(x, y, penalty)) < 1e-4
    traced = jax.jit(lambda x: svdjax.ridge(x, y, penalty=1.0))(x)
    assert error(traced, reference.ridge(x, np.eye(5)[y], 1.0)) < 1e-4


@pytest.mark.parametrize("n, d", SHAPES)
@pytest.mark.parametrize("offset", [1e3, 1e8])
@pytest.mark.usefixtures("xla_optimizations")
def test_float64_features_with_a_large_offset(n, d, offset):
    _, x, y = problem(n, d)
    expected = reference.ridge(x + offset, np.eye(5)[y], 1.0)
    assert max(error(weights, expected) for weights in both(x + offset, y, 1.0)) < 1e-3


@pytest.mark.usefixtures("xla_optimizations")
def test_columns_of_very_different_scales():
    _, x, y = problem()
    scales = np.logspace(-2, 4, 8)
    weights = svdjax.ridge(x * scales, y, penalty=1e-3) * scales[:, None]
    assert error(weights, reference.ridge(x * scales, np.eye(5)[y], 1e-3) * scales[:, None]) < 1e-4


@pytest.mark.parametrize("dtype", [bool, np.uint8, jnp.bfloat16, np.float64])
def test_label_dtypes_empty_rows_and_empty_classes(dtype):
    _, x, y = problem()
    matrix = np.eye(6)[y]
    matrix[3] = 0
    x = x.astype(jnp.bfloat16)
    assert (
        error(svdjax.ridge(x, matrix.astype(dtype), penalty=1), reference.ridge(x, matrix, 1))
        < 1e-5
    )
    indices = svdjax.ridge(x, (y % 2).astype(dtype), penalty=1, num_classes=6)
    assert error(indices, reference.ridge(x, np.eye(6)[y % 2], 1)) < 1e-5


@pytest.mark.parametrize(
    "x", [problem(20, 4)[1], problem(4, 9)[1], np.eye(6)[:, :4] * [1, 1, 1, 0]]
)
def test_gradients_match_differences(x, float64):
    rng = np.random.default_rng(1)
    y, direction = rng.normal(size=(len(x), 2)), rng.normal(size=x.shape)

    def loss(x, penalty):
        path = svdjax.ridge_path(x, y, penalties=jnp.array([penalty]))
        return jnp.sin(svdjax.ridge(x, y, penalty=penalty) + path[0]).sum()

    def expected(x, penalty):
        return np.sin(2 * reference.ridge(x, y, penalty)).sum()

    by_x, by_penalty = jax.jit(jax.grad(loss, (0, 1)))(x, 0.5)
    along = reference.slope(lambda x: expected(x, 0.5), x, direction)
    assert (by_x * direction).sum() == pytest.approx(along, rel=1e-5)
    assert by_penalty == pytest.approx(reference.slope(lambda p: expected(x, p), 0.5, 1), rel=1e-5)


def test_a_new_penalty_does_not_recompile():
    _, x, y = problem()
    svdjax.ridge(x, y, penalty=1.0)
    with reference.compilations() as observed:
        for penalty in (2, 0.5, np.float32(3)):
            svdjax.ridge(x, y, penalty=penalty)
    assert not observed


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x,
        lambda x: x + 1000,
        lambda x: x * np.logspace(-8, 8, 6),
        lambda x: x * [1e-25, 1, 1, 1, 1, 1e19],
        lambda x: x * [0, 1, 1, 1, 1, 1] + [0.3, 0, 0, 0, 0, 0],
        lambda x: x + 3000 * (np.arange(len(x)) > 17_000)[:, None],
    ],
)
def test_moments_on_the_host_and_under_jit_are_those_of_float64(change):
    _, x, y = reference.problem(40_000, 6, 3)
    x = np.float32(change(x))
    expected = np.cov(np.float64(x).T, np.eye(3)[y].T, bias=True)[:6]
    spread = np.sqrt(np.diag(expected)) + (x == x[0]).all(axis=0)
    for m in svdjax.moments(x, y), jax.jit(lambda x: svdjax.moments(x, y))(x):
        ratio = (np.float64(m.scale) / spread)[:, None]
        covariance = expected[:, :6] / np.outer(spread, spread)
        np.testing.assert_allclose(m.covariance * ratio * ratio.T, covariance, atol=1e-4)
        np.testing.assert_allclose(m.cross * ratio, expected[:, 6:] / spread[:, None], atol=2e-5)
        assert (abs(m.mean - np.float64(x).mean(axis=0)) < 1e-4 * spread).all()


@pytest.mark.parametrize("n, d", SHAPES)
def test_sample_weights_count_as_copies_of_rows(n, d):
    _, x, y = problem(n, d)
    counts = np.arange(n) % 4
    x[0] *= 1e6  # Its weight is 0.
    expected = reference.ridge(x.repeat(counts, 0), np.eye(5)[y.repeat(counts)], 2.0)

    def solve(weights):
        return svdjax.ridge(x, y, penalty=2.0, num_classes=5, sample_weights=weights)

    summary = svdjax.moments(x, y, num_classes=5, sample_weights=counts)
    assert summary.count == counts.sum()
    for result in solve(counts), svdjax.ridge(summary, penalty=2.0):
        assert error(result, expected) < 1e-4
    path = svdjax.ridge_path(x, y, penalties=[2.0], num_classes=5, sample_weights=counts)
    assert error(path[0], expected) < 1e-4


def test_traced_sample_weights_have_a_gradient_at_zero(float64):
    _, x, y = problem()
    weights, direction, targets = np.arange(len(x)) % 3.0, np.cos(np.arange(len(x))), np.eye(5)[y]

    def compute_reference(w):
        gram = x.T * w @ x + np.eye(x.shape[1])
        return np.sin(np.linalg.solve(gram, x.T * w @ targets)).sum()

    def compute_loss(w):
        return jnp.sin(svdjax.ridge(x, y, penalty=1.0, sample_weights=w)).sum()

    evaluate = jax.jit(jax.value_and_grad(compute_loss))
    value, gradient = evaluate(weights)
    assert value == pytest.approx(compute_reference(weights), rel=1e-9)
    expected = reference.slope(compute_reference, weights, direction)
    assert gradient @ direction == pytest.approx(expected, rel=1e-5)
    assert np.isnan(evaluate(weights - 0.5)[0]) and np.isnan(evaluate(0 * weights)[0])


@pytest.mark.parametrize(
    "weights, message", [([1, 1], "has 2"), ([1, -1, 1], "at least 0"), ([0, 0, 0], "all be 0")]
)
def test_bad_sample_weights_are_named(weights, message):
    with pytest.raises(ValueError, match=f"sample_weights.*{message}"):
        svdjax.ridge(np.eye(3), np.arange(3), penalty=1.0, sample_weights=weights)
