import jax
import jax.numpy as jnp
import numpy as np
import pytest

import svdjax
from tests.reference import problem

W, X, Y = problem()
CALLS = {
    "ridge": lambda w, x, y: svdjax.ridge(x, y, penalty=1.0, num_classes=5),
    "ridge_path": lambda w, x, y: svdjax.ridge_path(x, y, penalties=[1.0], num_classes=5),
    "wide ridge": lambda w, x, y: svdjax.ridge(x[:6], y[:6], penalty=1.0, num_classes=5),
    "lip": lambda w, x, y: svdjax.lip(w, x, y, rank=2),
    "full lip": lambda w, x, y: svdjax.lip(w, x, y, rank=5),
    "lip_path": lambda w, x, y: svdjax.lip_path(w, x, y).heads(),
    "bounds": lambda w, x, y: (
        svdjax.perturbation_bounds(x, y, penalty=1.0, rate=0.1, num_classes=5).sharp
    ),
}


def corrupt_array(array, value):
    array = array.copy()
    array[(3,) * array.ndim] = value
    return array


@pytest.mark.parametrize("name", CALLS)
def test_bad_values_raise_when_concrete_and_give_nan_when_traced(name):
    traced = jax.jit(CALLS[name])
    for x, y, message in [
        (corrupt_array(X, np.nan), Y, "NaN or inf in features, first in row 3"),
        (jnp.asarray(corrupt_array(X, np.inf)), Y, "NaN or inf in features"),
        (X, corrupt_array(Y, -1), "label -1"),
        (X, corrupt_array(Y, 5), "label 5"),
    ]:
        with pytest.raises(ValueError, match=message):
            CALLS[name](W, x, y)
        assert np.isnan(traced(W, x, y)).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda w: svdjax.truncate(w, rank=2),
        lambda w: svdjax.truncate(w, rank=0),
        lambda w: svdjax.lip(w, X, Y, rank=2),
        lambda w: svdjax.compare_weights(w, W).grid,
        lambda w: svdjax.similarity_grid(w, W),
        lambda w: svdjax.sin_theta_bound(w, W, rank=2).bound,
    ],
)
def test_infinite_weights(call):
    with pytest.raises(ValueError, match="NaN or inf"):
        call(corrupt_array(W, np.inf))
    assert np.isnan(jax.jit(call)(corrupt_array(W, np.inf))).all()


def test_bad_traced_scalars_give_nan():
    assert np.isnan(jax.jit(lambda p: svdjax.ridge(X, Y, penalty=p))(-1.0)).all()
    entry = jax.jit(lambda i: svdjax.subspace_similarity(np.eye(3), np.eye(3), i, 1))
    assert np.isnan([entry(0), entry(4)]).all()


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: svdjax.lip(W.T, X, Y, rank=2), "transposed"),
        (lambda: svdjax.ridge(X.T, Y, penalty=1), "transposed"),
        (lambda: svdjax.ridge(X, np.eye(5)[Y].T, penalty=1), "transposed"),
        (lambda: svdjax.lip(W, X, Y[:, None], rank=2), "5 classes"),
        (lambda: svdjax.lip(W, X, Y, rank=6), "rank must be between 0 and 5"),
        (lambda: svdjax.truncate(W, rank=-1), "rank must be between"),
        (lambda: svdjax.truncate(W, rank=0.8), "integer"),
        (lambda: svdjax.ridge(X[:0], Y[:0], penalty=1), "no rows"),
        (lambda: svdjax.ridge(X, Y, penalty=-1), "penalty"),
        (lambda: svdjax.ridge(X, Y, penalty=np.nan), "penalty"),
        (lambda: svdjax.ridge(X, Y + 0.5, penalty=1), "fractions"),
        (lambda: svdjax.ridge(X, Y.astype(str), penalty=1), "real numbers"),
        (lambda: svdjax.ridge(X * 1e60, Y, penalty=1), "too large for float32"),
        (lambda: svdjax.ridge(X, Y * 10**9, penalty=1), "above the limit"),
        (lambda: svdjax.moments(np.broadcast_to(0.0, (60, 10**6)), Y), "above the limit"),
        (lambda: svdjax.similarity_grid(W.T, W.T), "transposed"),
        (lambda: svdjax.subspace_similarity(np.eye(3), np.eye(3), 0, 1), "between 1 and 3"),
        (lambda: jax.jit(lambda y: svdjax.ridge(X, y, penalty=1))(Y), "num_classes"),
        (lambda: jax.jit(lambda w: svdjax.lip(w.T, X, Y, rank=1))(W), "transposed"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
