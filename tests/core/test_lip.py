import jax
import jax.numpy as jnp
import numpy as np
import pytest

import svdjax
from tests import reference
from tests.reference import error, problem


@pytest.mark.parametrize("d, c, rank", [(8, 5, 3), (3, 5, 1), (8, 1, 0), (8, 2, 2)])
@pytest.mark.usefixtures("xla_optimizations")
def test_lip_is_the_papers_formula(d, c, rank, tolerance):
    w, x, y = problem(d=d, c=c)
    expected = reference.lip(w, x, np.eye(c)[y], rank)
    for data in [(x, y), (jnp.asarray(x), np.eye(c, dtype=bool)[y]), (svdjax.moments(x, y),)]:
        assert error(svdjax.lip(w, *data, rank=rank), expected) < tolerance


def test_every_rank_from_one_pass(tolerance):
    w, x, y = problem()
    path = svdjax.lip_path(w, x, y)
    heads = np.stack([reference.lip(w, x, np.eye(5)[y], k) for k in range(6)])
    assert error(path.heads(), heads) < tolerance
    assert error(jax.vmap(path.head)(jnp.arange(6)), heads) < tolerance
    assert error(path.scores(x[:7]), x[:7] @ heads) < tolerance
    u, s, vt = np.linalg.svd(w, full_matrices=False)
    assert error(path.truncated().head(2), u[:, :2] * s[:2] @ vt[:2]) < tolerance
    assert error(svdjax.truncate(w, rank=2), u[:, :2] * s[:2] @ vt[:2]) < tolerance


@pytest.mark.parametrize("scale", [1e-20, 1e20])
@pytest.mark.usefixtures("xla_optimizations")
def test_extreme_scales(scale):
    w, x, y = problem()
    expected = reference.lip(w, x, np.eye(5)[y], 2) / scale
    w, x = np.float32(w / scale), np.float32(x * scale)
    assert error(svdjax.lip(w, x, y, rank=2), expected) < 1e-4
    assert error(jax.jit(lambda w, x: svdjax.lip(w, x, y, rank=2))(w, x), expected) < 1e-4
    assert error(svdjax.lip(w, svdjax.moments(x, y), rank=2), expected) < 1e-4


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.usefixtures("xla_optimizations")
def test_float64_features_with_a_large_offset(trained):
    w, x, y = problem()
    x += 1e7
    w = reference.ridge(x, np.eye(5)[y], 30.0)[:, :4] if trained else w[:, :4]
    targets = np.eye(5)[y][:, :4]
    assert error(svdjax.lip(w, x, targets, rank=1), reference.lip(w, x, targets, 1)) < 1e-3


@pytest.mark.usefixtures("xla_optimizations")
def test_a_direction_that_the_features_never_use_is_dropped():
    w, x, y = problem()
    u, _, vt = np.linalg.svd(w, full_matrices=False)
    x -= np.outer(x @ u[:, 4], u[:, 4])
    for data in [(x, y), (svdjax.moments(x, y),)]:
        assert abs(u[:, 4] @ svdjax.lip(w, *data, rank=3) @ vt[4]) < 1e-5
    assert not svdjax.lip(w, 0 * x, y, rank=0).any()


@pytest.mark.parametrize("d, c", [(8, 5), (5, 8)])
def test_gradients_are_exact_at_ties_that_do_not_matter(d, c, float64):
    w, x, y = problem(d=d, c=c)
    u, _, vt = np.linalg.svd(w, full_matrices=False)
    direction = problem(d=d, c=c, seed=1)[0]
    for values, f in [
        ([3, 3, 1, 1, 0], lambda w: jnp.sin(svdjax.truncate(w, rank=2)).sum()),
        ([3, 3, 2, 1, 0.5], lambda w: jnp.sin(svdjax.lip(w, x, y, rank=2)).sum()),
    ]:
        tied = u * values @ vt
        expected = reference.slope(f, tied, direction)
        assert (jax.grad(f)(tied) * direction).sum() == pytest.approx(expected, rel=1e-5)


def test_gradient_in_the_features_and_vmap(float64):
    w, x, y = problem()
    direction = problem(seed=1)[1]
    gradient = jax.grad(lambda x: svdjax.lip(w, x, y, rank=2).sum())(x)
    expected = reference.slope(lambda x: reference.lip(w, x, np.eye(5)[y], 2).sum(), x, direction)
    assert (gradient * direction).sum() == pytest.approx(expected, rel=1e-5)
    mapped = jax.vmap(lambda y: svdjax.lip(w, x, y, rank=2))(np.stack([y, y[::-1]]))
    assert error(mapped[1], reference.lip(w, x, np.eye(5)[y[::-1]], 2)) < 1e-6


def test_a_large_jax_array():
    w, x, y = problem(n=70_000, d=64, c=64)
    expected = reference.lip(w, x, np.eye(64)[y], 0)
    assert error(svdjax.lip(w, jnp.asarray(x), jnp.asarray(y), rank=0), expected) < 1e-4


def test_class_indices_are_never_expanded():
    w, x, y = problem(n=77, c=7)
    assert "[77,7]" not in str(jax.make_jaxpr(lambda *a: svdjax.lip(*a, rank=4))(w, x, y))
