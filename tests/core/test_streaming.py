import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import svdjax
from svdjax.fit import Settings
from tests import reference
from tests.reference import blobs, error, problem

W, X, Y = problem(n=40_000)
X = np.float32(X * np.linspace(0.1, 9, len(X))[:, None])  # Later batches differ in scale and mean.


def batches(size, x=X, y=Y, **options):
    return svdjax.Batches(
        [(x[i : i + size], y[i : i + size]) for i in range(0, len(x), size)], **options
    )


def test_every_source_gives_the_same_closed_forms(tmp_path):
    np.save(tmp_path / "x.npy", X)
    parts = [svdjax.moments(x, y, num_classes=5) for x, y in batches(7000)]
    for data in [
        (X, Y),
        (jnp.asarray(X), Y),
        (np.load(tmp_path / "x.npy", mmap_mode="r"), Y),
        (batches(777),),
        (batches(30_000, y=np.eye(5)[Y]),),
        (functools.reduce(svdjax.merge_moments, parts),),
    ]:
        assert error(svdjax.ridge(*data, penalty=1), reference.ridge(X, np.eye(5)[Y], 1)) < 1e-4
        assert error(svdjax.lip(W, *data, rank=0), reference.lip(W, X, np.eye(5)[Y], 0)) < 1e-4


def test_accuracy_does_not_decay_over_many_merges():
    x, y = np.float32(X[: 200_000 // 5, :3] + 100).reshape(-1, 2, 3), Y.reshape(-1, 2)

    @jax.jit
    def total(x, y):
        parts = jax.vmap(lambda x, y: svdjax.moments(x, y, num_classes=5))(x, y)
        first, remainder = (jax.tree.map(lambda a, s=s: a[s], parts) for s in (0, slice(1, None)))
        return jax.lax.scan(lambda a, b: (svdjax.merge_moments(a, b), None), first, remainder)[0]

    result, flat = total(x, y), np.float64(x).reshape(-1, 3)
    assert error(result.mean, flat.mean(axis=0)) < 1e-7
    covariance = result.covariance * np.outer(result.scale, result.scale)
    assert error(covariance, np.cov(flat.T, bias=True)) < 5e-7


def test_a_source_may_refill_its_buffer():
    def refilled():
        x, y = np.empty((100, 8), np.float32), np.empty(100, np.int32)
        for i in range(0, 1000, 100):
            x[:], y[:] = X[i : i + 100], Y[i : i + 100]
            yield x, y

    expected = reference.ridge(X[:1000], np.eye(5)[Y[:1000]], 1)
    assert error(svdjax.ridge(svdjax.Batches(refilled), penalty=1), expected) < 1e-4


def test_one_pass_is_enough_for_the_closed_forms():
    expected = svdjax.lip(W, X, Y, rank=1)
    assert error(svdjax.lip(W, svdjax.Batches(iter(batches(999).source)), rank=1), expected) < 1e-5
    once = svdjax.Batches(iter(batches(999).source), num_classes=5)
    assert error(svdjax.ridge(once, penalty=1), svdjax.ridge(X, Y, penalty=1)) < 1e-5


@pytest.mark.slow
def test_fit_head_streams_sorted_rows_and_a_new_length_does_not_recompile(tmp_path):
    x, truth = blobs(40_000, spread=0.7)
    order = np.argsort(truth)
    x, y = x[order], np.asarray(svdjax.pair_noise(jax.random.key(0), truth[order], rate=0.3))
    fit = functools.partial(svdjax.fit_head, settings=Settings(prototypes=64))
    full, streamed = fit(x, y), fit(batches(3001, x, y))
    assert np.mean(full.predict(x) == truth[order]) > 0.95
    np.testing.assert_allclose(streamed.label_quality, full.label_quality, atol=1e-3)
    svdjax.ridge(batches(999), penalty=1), svdjax.lip(W, batches(999), rank=1)
    with reference.compilations() as observed:
        for n in (333, 8001):
            svdjax.ridge(batches(450, X[:n], Y[:n]), penalty=1)
            svdjax.lip(W, batches(450, X[:n], Y[:n]), rank=1)
            fit(batches(450, x[::-1][:: 40_000 // n], y[::-1][:: 40_000 // n]))
    assert not observed


def shuffled():
    rng = np.random.default_rng(0)
    return lambda: [(X[order], Y[order]) for order in rng.permutation(200).reshape(2, -1)]


def wrapping_one_iterator():
    shared = iter([(X[:100], Y[:100])])
    return lambda: (batch for batch in shared)


@pytest.mark.parametrize(
    "source, message",
    [
        ([], "empty"),
        (iter([(X, Y)]), "one-shot iterator"),
        (wrapping_one_iterator(), "ended before batch 0"),
        (shuffled(), "Batch 0 has other labels.*shuffling"),
        ([(X[:9], Y[:9]), (X[:9, :5], Y[:9])], "batch 1: Its width is 5"),
        ([(X[:9], Y[:9])] * 2 + [(X[:9] * np.nan, Y[:9])], "batch 2: Found NaN"),
        ([(X[:9], Y[:9]), (X[:9], -Y[:9])], "batch 1: Found the label -"),
        ([{"x": X}], "Batch 0 must be"),
    ],
)
def test_errors_name_the_batch_and_the_cause(source, message):
    with pytest.raises(ValueError, match=message):
        svdjax.fit_head(svdjax.Batches(source))


def test_a_bare_list_is_not_a_source():
    with pytest.raises(ValueError, match="Batches"):
        svdjax.ridge([(X, Y)], penalty=1)
