"""What a repair does to true accuracy and what it reports, against a known truth."""

import json

import numpy as np
import pytest
import scipy.special
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import svdjax
from experiments import repair_sweep

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
SMALL = {"classes": 5, "width": 64, "rows": 500, "imbalance": 1, "weighted": False, "model": 100.0}
SMALL |= {"noise": "symmetric", "rate": 0.4, "validation": 200, "clean validation": False}


def draw_two_classes(seed, share, gap):
    rng = np.random.default_rng(seed)
    truths = [(rng.random(n) < share).astype(int) for n in (3000, 1500, 20_000)]
    return [(rng.normal(size=(len(y), 8)) + gap * np.outer(y, np.eye(8)[0]), y) for y in truths]


def predict_before_and_after(train, held, x):
    model = LogisticRegression(class_weight="balanced").fit(*train)
    params = {"kernel": model.coef_.T, "bias": model.intercept_}
    both = params, svdjax.repair(params, *train, validation=held)[0]
    return [scipy.special.expit(x @ item["kernel"] + item["bias"])[:, 0] for item in both]


def test_a_weighted_model_keeps_its_recall_and_its_probabilities():
    train, validation, (x, truth) = draw_two_classes(0, 0.1, 1.5)
    before, after = predict_before_and_after(train, validation, x)
    assert np.mean(after[truth == 1] > 0.5) > np.mean(before[truth == 1] > 0.5) - 0.03
    assert log_loss(truth, after) < log_loss(truth, before) + 0.01


def test_validation_labels_with_the_same_bias_do_not_shift_the_head():
    *given, (x, truth) = draw_two_classes(1, 0.3, 2)
    train, validation = ((x, y * (np.arange(len(y)) % 5 > 1)) for x, y in given)
    before, after = (
        np.mean((p > 0.5) == truth) for p in predict_before_and_after(train, validation, x)
    )
    assert after > before - 0.005


def test_few_noisy_rows_show_a_gain_and_verified_ones_estimate_it():
    results = [repair_sweep.run_case(repair_sweep.draw_case(seed, **SMALL)) for seed in range(6)]
    assert all(row["after"]["accuracy"] > row["before"]["accuracy"] + 5 for row in results)
    assert all(row["after"]["log loss"] < row["before"]["log loss"] for row in results)
    z_scores = [
        (row[side]["accuracy"] / 100 - value) / ((high - low) / 2 / 1.645)
        for row in results
        for side, (value, low, high) in zip(("before", "after"), row["intervals"], strict=True)
    ]
    # The errors have the size that the intervals claim. Coverage is tested in test_accuracy.py.
    assert 0.5 < np.sqrt(np.mean(np.square(z_scores))) < 1.35


def test_noisy_validation_labels_alone_give_no_interval():
    case = repair_sweep.draw_case(0, **SMALL)
    validation = case.layers[1][0], case.given[1]
    report = svdjax.repair(case.params, case.layers[0], case.given[0], validation=validation)[1]
    assert report.accuracy_before[1:] == report.accuracy_after[1:] == (0, 1)
    assert report.accuracy_before.value > report.agreement_before and "% to" not in str(report)


def test_clean_validation_labels_are_counted():
    case = repair_sweep.draw_case(0, **SMALL)
    validation = case.layers[1][0], case.truth[1]
    arguments = case.params, case.layers[0], case.given[0]
    report = svdjax.repair(*arguments, validation=validation, clean_validation=True)[1]
    fraction, (value, low, high) = report.agreement_before, report.accuracy_before
    assert value == pytest.approx(fraction, abs=0.005)
    assert high - low == pytest.approx(
        2 * 1.645 * np.sqrt(fraction * (1 - fraction) / 200), rel=0.35
    )


def make_memorized_model(labels_of, rate):
    """A first layer, and a last one that tells the given label of each training row."""
    rng = np.random.default_rng(0)
    x, x_new = rng.uniform(-1, 1, size=(2, 1200, 4))
    truth, truth_new = labels_of(x), labels_of(x_new)
    given = np.where(rng.random(1200) < rate, (truth + rng.integers(1, 3, 1200)) % 3, truth)
    guessed = np.where(rng.random(1200) < rate, rng.integers(3, size=1200), truth_new)
    last, last_new = (
        np.hstack([a, np.eye(3)[y] + 0.1 * rng.normal(size=(1200, 3))])
        for a, y in ((x, given), (x_new, guessed))
    )
    model = LogisticRegression().fit(last, given)
    params = {"kernel": model.coef_.T, "bias": model.intercept_}

    def accuracy(head):
        return np.mean((last_new @ head["kernel"] + head["bias"]).argmax(axis=1) == truth_new)

    return params, [x, last], given, (last_new, truth_new), accuracy


def make_linear_labels(x):
    return x[:, :3].argmax(axis=1)


def make_nonlinear_labels(x):
    return np.where(
        (x[:, 0] > 0.6) | ((x[:, 1] > 0.6) & (x[:, 2] > -0.5)), 2, make_linear_labels(x)
    )


def test_without_validation_memorised_labels_are_undone_and_called_untested():
    params, layers, given, _, accuracy = make_memorized_model(make_linear_labels, 0.4)
    repaired, report = svdjax.repair(params, layers, given, validation=False)
    assert accuracy(params) < 0.8 and accuracy(repaired) > 0.9
    assert report.changed and not report.proved and "untested" in report.reason
    assert report.noise.rate == pytest.approx(0.4, abs=0.05)


@pytest.mark.parametrize("labels_of", [make_linear_labels, make_nonlinear_labels])
def test_without_validation_a_model_of_clean_labels_is_kept(labels_of):
    params, layers, given, _, _ = make_memorized_model(labels_of, 0)
    assert svdjax.repair(params, layers, given, validation=False)[0] is params


@pytest.mark.parametrize("has_validation", [True, False])
def test_noise_is_not_measured_on_memorised_labels(has_validation):
    params, layers, given, validation, _ = make_memorized_model(make_linear_labels, 0.4)
    report = svdjax.repair(params, layers[-1], given, validation=has_validation and validation)[1]
    assert np.isnan(report.noise.rate) and "cannot be measured" in str(report)
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["noise_rate"] is None
