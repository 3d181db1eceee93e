"""The steps that prepare rows for the estimator, and the neighbours' vote."""

import jax
import numpy as np
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

from svdjax.arrays import backend
from svdjax.fit import duplicates
from svdjax.fit.neighbors import Voters

RNG = np.random.default_rng(0)


def test_folds_are_stratified_and_keep_groups_together():
    group, label = np.arange(1000) // 2, np.arange(1000) // 2 % 5
    fold = duplicates.assign_folds(group, label, RNG.normal(size=1000), 5)
    assert (fold[::2] == fold[1::2]).all()
    assert set(np.bincount(5 * fold + label)) == {40}


@pytest.mark.parametrize("convert", [np.asarray, jax.numpy.asarray])
def test_duplicates_are_found_and_near_rows_in_a_plane_are_not(convert):
    x = RNG.standard_normal((48, 3000), "f4")
    twice = np.hstack([x, x[:, :1000] + 0.02 * RNG.standard_normal((48, 1000), "f4")])
    group = duplicates.find_duplicates(convert(twice), np.arange(4000) % 2, distance=0.5)
    assert np.mean(group[:1000] == group[3000:]) > 0.99 and len(set(group[:3000])) == 3000
    plane = duplicates.draw_projection(2, 0) @ x[:2]
    assert len(set(duplicates.find_duplicates(plane, np.arange(3000) % 2, distance=0.5))) > 2980


@pytest.mark.parametrize("width", [5, 100, 3001])
def test_largest_agrees_with_a_sort(width):
    values = RNG.normal(size=(20, width)).astype("f4")
    for array in values, np.asfortranarray(values), jax.numpy.asarray(values):
        np.testing.assert_array_equal(backend.select_top_k(array, 5)[1], np.argsort(-values)[:, :5])


def test_kriging_weights_are_a_gaussian_process():
    vectors = RNG.normal(size=(200, 4))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    query, remainder, values = vectors[:1], vectors[1:], RNG.normal(size=199)
    voters = Voters(None, remainder, None, None, None, np.ones(199), np.full(10, 0.1), None)
    (indices,), _, (weights,) = voters.weigh_neighbors(query)
    distances = np.linalg.norm(remainder - query, axis=1)
    assert set(indices) == set(np.argsort(distances)[:10])
    kernel = RBF(distances[indices].max() / 2**0.5)
    process = GaussianProcessRegressor(kernel, alpha=0.1, optimizer=None)
    expected = process.fit(remainder[indices], values[indices]).predict(query)
    assert weights @ values[indices] == pytest.approx(expected[0], abs=1e-6)
