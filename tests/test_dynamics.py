import itertools

import jax
import numpy as np
import pytest
import scipy.special

from svdjax import dynamics

RNG = np.random.default_rng(0)
LABELS = RNG.integers(4, size=9)
SETS = np.eye(4, dtype=bool)[LABELS] | np.eye(4, dtype=bool)[RNG.integers(4, size=9)]
BATCHES = np.array([RNG.permutation(8)[:6] for _ in range(7)])  # Row 8 is never visited.
LOGITS = RNG.normal(size=(7, 6, 4)).astype(np.float32)


@pytest.mark.parametrize("labels, sets", [(LABELS, np.eye(4, dtype=bool)[LABELS]), (SETS, SETS)])
def test_statistics_under_scan_match_a_loop_over_each_history(labels, sets):
    batches = BATCHES.reshape(7, 2, 3), LOGITS.reshape(7, 2, 3, 4), labels[BATCHES.reshape(7, 2, 3)]
    state, _ = jax.lax.scan(
        lambda s, batch: (dynamics.update_state(s, *batch), None),
        dynamics.init_state(9, 4),
        batches,
    )
    margins = np.asarray(dynamics.compute_area_under_margin(state))
    confidences = np.asarray(dynamics.compute_mean_confidence(state))
    forgetting = np.asarray(dynamics.count_forgetting_events(state))
    probabilities = np.asarray(dynamics.compute_mean_probabilities(state))
    for row in range(8):
        history = np.float64(LOGITS[np.equal(BATCHES, row)])
        margin = history[:, sets[row]].max(axis=1) - history[:, ~sets[row]].max(axis=1)
        p = scipy.special.softmax(history, axis=1).mean(axis=0)
        events = sum(a and not b for a, b in itertools.pairwise(margin > 0))
        assert margins[row] == pytest.approx(margin.mean(), abs=1e-6)
        assert confidences[row] == pytest.approx(p[sets[row]].sum(), abs=1e-6)
        assert forgetting[row] == (events if (margin > 0).any() else np.inf)
        np.testing.assert_allclose(probabilities[row], p, atol=1e-6)
    assert np.isnan([margins[8], confidences[8], forgetting[8]]).all()
    assert probabilities[8].tolist() == [0.25] * 4


def test_padding_is_ignored_and_repeats_count_as_one_event():
    state = dynamics.init_state(2, 2, track_probabilities=False)
    for margins in ([1, 3, 9], [-1, -2, 9], [1, -2, 9], [-6, -2, 9]):
        state = dynamics.update_state(state, [0, 0, -1], np.outer(margins, [1, 0]), [0, 0, 0])
    np.testing.assert_array_equal(dynamics.compute_area_under_margin(state), [-1, np.nan])
    assert dynamics.count_forgetting_events(state)[0] == 1
    with pytest.raises(ValueError, match="track_probabilities=True"):
        dynamics.compute_mean_probabilities(state)


def test_bad_values_under_a_trace_give_nan():
    update = jax.jit(lambda *batch: dynamics.update_state(dynamics.init_state(2, 2), *batch))
    for indices, labels, expected in (
        ([0, 1], [0, 2], [1, np.nan]),
        ([0, 2], [0, 1], [np.nan] * 2),
    ):
        state = update(np.array(indices), np.eye(2), np.array(labels))
        np.testing.assert_array_equal(dynamics.compute_area_under_margin(state), expected)


@pytest.mark.parametrize(
    "indices, logits, message",
    [
        ([0, 3], np.eye(2), "num_examples = 3"),
        ([0], np.eye(2), "indices must be"),
        ([0, 1], np.eye(2, 5), "num_classes = 2"),
    ],
)
def test_bad_input_is_named(indices, logits, message):
    with pytest.raises(ValueError, match=message):
        dynamics.update_state(dynamics.init_state(3, 2), indices, logits, [0, 1])
