"""Noise against overlap: what is flagged where the labels' likelihood cannot tell them apart."""

import tracemalloc

import numpy as np
import pytest

import svdjax
from svdjax.fit import Settings
from tests.reference import blobs


@pytest.mark.parametrize("class_count, rate", [(2, 0.25), (3, 0.4), (6, 0.45)])
def test_uniform_noise_on_few_separable_rows_is_found_in_every_draw(class_count, rate):
    for seed in range(8):
        rng, truth = np.random.default_rng(seed), np.arange(420) % class_count
        x = 4.5 * np.eye(class_count, 8)[truth] + rng.normal(size=(420, 8))
        is_wrong = rng.random(420) < rate
        labels = (truth + is_wrong * rng.integers(1, class_count, 420)) % class_count
        assert svdjax.fit_head(x, labels).is_issue[is_wrong].mean() > 0.8


@pytest.mark.parametrize("rates", [(0.15, 0.75), (0.05, 0.3, 0.85)])
def test_random_outcomes_of_a_category_are_not_noise(rates):
    for seed in range(6):
        rng = np.random.default_rng(seed)
        category = rng.integers(len(rates), size=900)
        x = np.column_stack([np.eye(len(rates))[category], rng.normal(size=(900, 3))])
        fit = svdjax.fit_head(x, rng.random(900) < np.take(rates, category))
        assert fit.is_issue.mean() < 0.01 and fit.noise.rate < 0.01


@pytest.mark.filterwarnings("ignore:The labels carry no signal")
def test_few_clean_rows_of_many_weak_classes_are_not_flagged():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(240, 25))
        logits = np.abs(x[:, :4] @ rng.normal(size=(4, 8)) + 1) @ rng.normal(size=(8, 16))
        labels = (logits - logits.mean(axis=0) + rng.gumbel(size=logits.shape)).argmax(axis=1)
        assert svdjax.fit_head(x, labels).is_issue.mean() < 0.05


def test_a_density_gap_moves_a_boundary_that_a_rule_drew_through_a_cluster():
    rng, truth = np.random.default_rng(0), np.arange(3000) % 3
    x = 5 * np.eye(3, 6)[truth] + rng.normal(size=(3000, 6))
    labels = np.where((truth == 2) & (x[:, 0] + rng.normal(size=3000) > 0.6), 0, truth)
    fits = (svdjax.fit_head(x, labels, settings=Settings(geometry=g)) for g in (0, 1))
    without, fit = (np.mean(item.predict(x) == truth) for item in fits)
    assert fit > max(without + 0.02, 0.98)


@pytest.mark.parametrize("spread", [0.5, 1.5, 3.0])
def test_geometry_is_harmless_on_clean_labels(spread):
    (x, y), (x_test, y_test) = (blobs(2000, 12, 5, spread, seed) for seed in (0, 1))
    fits = [svdjax.fit_head(x, y, settings=Settings(geometry=g)) for g in (0, 1)]
    without, fit = (np.mean(item.predict(x_test) == y_test) for item in fits)
    assert fit > without - 0.003 and fits[1].is_issue.mean() < 0.01


@pytest.mark.parametrize("has_one_label", [False, True])
def test_a_remote_cloud_is_outliers_whatever_its_labels(has_one_label):
    (x, y), rng = blobs(2000, 100, 20, spread=0.8), np.random.default_rng(0)
    cloud = rng.normal(size=100) + 1.3 * rng.normal(size=(60, 100))
    labels = np.zeros(60, int) if has_one_label else rng.integers(20, size=60)
    is_outlier = svdjax.fit_head(np.r_[x, cloud], np.r_[y, labels]).is_outlier
    assert is_outlier[2000:].mean() > 0.9 and is_outlier[:2000].mean() < 0.01


def test_a_remote_class_and_a_skewed_columns_tail_are_no_outliers():
    (x, y), rng = blobs(2000, 100, 20, spread=0.8), np.random.default_rng(0)
    cloud = 2 * rng.normal(size=100) + 1.3 * rng.normal(size=(60, 100))
    assert svdjax.fit_head(np.r_[x, cloud], np.r_[y, [20] * 60]).is_outlier.mean() < 0.005
    x = np.column_stack([rng.pareto(2, 3000), rng.normal(size=(3000, 3))])
    is_outlier = svdjax.fit_head(x, rng.logistic(size=3000) < x[:, 0] / 3 - 2).is_outlier
    assert is_outlier[x[:, 0] > 3].mean() < 0.03


def test_too_many_classes_with_a_missing_label_are_refused_before_allocating():
    x, labels = np.zeros((30_000, 1)), np.r_[np.nan, np.arange(29_999) % 17_000]
    tracemalloc.start()
    with pytest.raises(ValueError, match="limit"):
        svdjax.fit_head(x, labels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25


def test_a_gap_that_few_wide_rows_show_by_chance_moves_no_boundary():
    rates = np.exp(1.2 * np.random.default_rng(0).normal(size=(15, 600))) / np.arange(5, 605)
    losses = []
    for seed in range(4):
        rng, y = np.random.default_rng(seed), np.arange(3000) % 15
        x = rng.poisson(15 * rates[y] / rates[y].sum(axis=1, keepdims=True))
        fits = (svdjax.fit_head(x[:450], y[:450], settings=Settings(geometry=g)) for g in (0, 1))
        losses.append(np.subtract(*(np.mean(fit.predict(x[450:]) == y[450:]) for fit in fits)))
    assert np.mean(losses) < 0.003


def test_the_correct_labels_of_a_rare_class_are_not_flagged():
    for seed in range(8):
        rng = np.random.default_rng(seed)
        y = rng.random(3000) < 0.04
        x = rng.normal(size=(3000, 6)) + 0.9 * np.outer(y, np.eye(6)[0])
        assert svdjax.fit_head(x, y).is_issue[y].mean() < 0.1
