import jax
import numpy as np
import pytest

import svdjax

KEY, TRUTH = jax.random.key(0), np.arange(40_000) % 4


def frequencies(given):
    matrix = np.eye(4)[given] if given.ndim == 1 else np.asarray(given)
    return np.stack([matrix[k == TRUTH].mean(axis=0) for k in range(4)])


@pytest.mark.parametrize(
    "generator, expected",
    [
        (svdjax.symmetric_noise, 0.1 + 0.6 * np.eye(4)),
        (svdjax.pair_noise, 0.7 * np.eye(4) + 0.3 * np.roll(np.eye(4), 1, axis=1)),
        (svdjax.partial_labels, 0.3 + 0.7 * np.eye(4)),
        (svdjax.flip_entries, 0.3 + 0.4 * np.eye(4) + 0.3 * 0.7**3 / 4),
    ],
)
def test_frequencies(generator, expected):
    given = generator(KEY, TRUTH, rate=0.3)
    np.testing.assert_allclose(frequencies(given), expected, atol=0.015)
    assert given.ndim == 1 or given.sum(axis=1).min() >= 1
    traced = jax.jit(lambda y, rate: generator(KEY, y, rate=rate, num_classes=4))
    np.testing.assert_array_equal(traced(TRUTH, 0.3), given)
    assert not (traced(TRUTH, 1.5) >= 0).any()


def test_matrix_noise():
    transition = np.random.default_rng(0).dirichlet(np.ones(4), size=4)
    given = svdjax.matrix_noise(KEY, TRUTH, transition=transition)
    np.testing.assert_allclose(frequencies(given), transition, atol=0.015)
    with pytest.raises(ValueError, match="transposed"):
        svdjax.matrix_noise(KEY, TRUTH, transition=transition.T)


def test_feature_noise_has_its_rate_and_follows_the_features():
    spot, truth = np.arange(20_000) % 2, np.zeros(20_000, int)
    x = spot[:, None] + 0.01 * np.random.default_rng(0).normal(size=(20_000, 3))
    given = np.asarray(svdjax.feature_noise(jax.random.key(0), truth, x, rate=0.3, num_classes=20))
    rates = sorted(np.mean(given[spot == k] != 0) for k in (0, 1))
    np.testing.assert_allclose(rates, [0.15, 0.45], atol=0.02)
    first, second = (np.bincount(given[spot == k], minlength=20)[1:] for k in (0, 1))
    assert np.minimum(first / first.sum(), second / second.sum()).sum() < 0.1
