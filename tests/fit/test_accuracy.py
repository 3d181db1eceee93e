"""`estimate_accuracy`, and the sampling that it and `to_review` share."""

import numpy as np
import pytest

import svdjax
from svdjax.fit.accuracy import estimate_proportion
from svdjax.fit.review.sampling import draw_systematic_sample


def draw_test_set(rng, accuracy, noise, shared, n=1500):
    """A model whose errors go into the labels too, for the `shared` fraction of them."""
    truth = rng.integers(4, size=n)
    predicted = np.where(rng.random(n) < accuracy, truth, (truth + rng.integers(1, 4, n)) % 4)
    labels = np.where(rng.random(n) < noise, (truth + rng.integers(1, 4, n)) % 4, truth)
    return predicted, np.where(rng.random(n) < shared, predicted, labels), truth


@pytest.mark.parametrize("case", [(0.8, 0.2, 0), (0.7, 0.1, 0.5), (0.97, 0.3, 0), (0.9, 0.02, 0.1)])
def test_the_interval_covers_and_is_narrower_than_counting(case):
    rng, covered, widths = np.random.default_rng(0), [], []
    for seed in range(150):
        predicted, labels, truth = draw_test_set(rng, *case)
        verified = np.full(len(truth), -1)
        rows = svdjax.select_evaluation_rows(predicted, labels, 100, seed=seed)
        verified[rows] = truth[rows]
        _, low, high = svdjax.estimate_accuracy(predicted, labels, verified=verified)
        covered.append(low <= np.mean(predicted == truth) <= high)
        widths.append(high - low)
    assert np.mean(covered) >= 0.87
    assert np.median(widths) < 2 * 1.645 * np.sqrt(case[0] * (1 - case[0]) / 100)


def test_the_interval_for_new_rows_covers_the_population():
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        predicted, labels, truth = draw_test_set(rng, 0.75, 0.3, 0.2, n=300)
        columns = 1 * (predicted == labels), np.arange(300) < 100, predicted == truth
        _, low, high = estimate_proportion(*columns, for_new_rows=True)
        covered.append(low <= 0.75 <= high)
    assert np.mean(covered) >= 0.87


def test_no_verified_row_gives_no_bound_and_all_give_the_exact_value():
    predicted, labels, truth = draw_test_set(np.random.default_rng(0), 0.8, 0.2, 0)
    assert svdjax.estimate_accuracy(predicted, labels) == (np.mean(predicted == labels), 0, 1)
    estimate = svdjax.estimate_accuracy(predicted, labels, verified=truth)
    assert estimate == pytest.approx([np.mean(predicted == truth)] * 3)


def test_names_and_probabilities_give_what_indices_do():
    predicted, labels, truth = draw_test_set(np.random.default_rng(0), 0.8, 0.2, 0)
    verified, names = np.where(np.arange(1500) < 80, truth, -1), np.array([*"abcd", None])
    expected = svdjax.estimate_accuracy(predicted, labels, verified=verified)
    for predictions in names[predicted], np.eye(4)[predicted]:
        assert (
            svdjax.estimate_accuracy(predictions, names[labels], verified=names[verified])
            == expected
        )


@pytest.mark.parametrize(
    "predictions, verified, message",
    [
        ([0, 1], None, "3 rows but predictions has 2"),
        (["a", "b", "a"], None, "class indices, or both names"),
        ([0, 1, 1], [True, False, False], "not be a mask"),
        (np.full((3, 2), 3.0), None, "take a softmax"),
    ],
)
def test_bad_input_is_named(predictions, verified, message):
    with pytest.raises(ValueError, match=message):
        svdjax.estimate_accuracy(predictions, [0, 1, 0], verified=verified)


def test_systematic_samples_have_the_capped_inclusion_probabilities():
    weights, groups = np.array([20.0, 1, 2, 3, 0, 1, 1, 2]), np.arange(8) % 2
    rng = np.random.default_rng(0)
    samples = [draw_systematic_sample(weights, [groups], 3, rng) for _ in range(2000)]
    assert all(len(set(sample)) == 3 for sample in samples)
    frequencies = np.bincount(np.ravel(samples)) / 2000
    np.testing.assert_allclose(frequencies, [1, 0.2, 0.4, 0.6, 0, 0.2, 0.2, 0.4], atol=0.03)
