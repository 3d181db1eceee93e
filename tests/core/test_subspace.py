import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import svdjax
from tests.reference import error, problem

pytestmark = pytest.mark.usefixtures("xla_optimizations")


def basis(seed, c=6, r=4):
    return np.linalg.qr(np.random.default_rng(seed).normal(size=(c, r)))[0]


def loop(a, b):
    return [
        [np.sum((a[:, :i].T @ b[:, :j]) ** 2) / min(i, j) for j in range(1, b.shape[1] + 1)]
        for i in range(1, a.shape[1] + 1)
    ]


def test_grid_and_entries_match_a_loop(tolerance):
    a, b = basis(0), basis(1, r=3)
    assert error(svdjax.similarity_grid(a, b), loop(a, b)) < tolerance
    i, j = np.indices((4, 3)).reshape(2, -1) + 1
    mapped = jax.vmap(svdjax.subspace_similarity, (None, None, 0, 0))
    assert error(mapped(a, b, i, j).reshape(4, 3), loop(a, b)) < tolerance
    products = [
        line for line in str(jax.make_jaxpr(mapped)(a, b, i, j)).split("\n") if "dot_" in line
    ]
    # One product for the grid and one to check each basis, however many entries are mapped.
    shapes = sorted(line.partition("[")[2].partition("]")[0] for line in products)
    assert shapes == ["3,3", "3,4", "4,4"]


def test_compare_weights_uses_right_vectors(tolerance):
    w, other = problem()[0], problem(d=3, seed=1)[0]
    (_, s, vt), (_, s2, vt2) = (np.linalg.svd(m, full_matrices=False) for m in (w, other))
    result = svdjax.compare_weights(w, other)
    assert error(result.grid, loop(vt.T, vt2.T)) < tolerance
    assert max(error(result.spectrum, s), error(result.other_spectrum, s2)) < tolerance
    assert result.chance[0, 2] == pytest.approx(3 / 5)


def test_chance_level_is_the_mean_for_unrelated_subspaces():
    bases = np.stack([basis(seed) for seed in range(2000)])
    mean = jax.vmap(svdjax.similarity_grid)(bases[:1000], bases[1000:]).mean(axis=0)
    i, j = np.indices((4, 4)) + 1
    np.testing.assert_allclose(mean, svdjax.chance_similarity(i, j, dimension=6), atol=0.02)


def test_principal_angles_match_scipy_even_when_small(tolerance):
    a, b = basis(0, r=2), basis(1, r=3)
    assert error(svdjax.principal_angles(a, b), scipy.linalg.subspace_angles(a, b)) < tolerance
    turned = jnp.array([[np.cos(1e-5)], [np.sin(1e-5)]])
    assert svdjax.principal_angles(jnp.eye(2)[:, :1], turned)[0] == pytest.approx(1e-5, rel=1e-3)


@pytest.mark.parametrize("call", [svdjax.similarity_grid, svdjax.principal_angles])
def test_columns_that_are_not_orthonormal_are_refused(call):
    with pytest.raises(ValueError, match="v_other must be orthonormal"):
        call(np.eye(3), 1.1 * np.eye(3))


@pytest.mark.parametrize("function", [svdjax.similarity_grid, svdjax.principal_angles])
def test_columns_that_are_not_orthonormal_give_nan_under_jit(function):
    basis = np.eye(4, 2, dtype=np.float32)
    assert np.isnan(jax.jit(function)(basis, 2 * basis)).all()
    assert np.isfinite(jax.jit(function)(basis, basis)).all()
