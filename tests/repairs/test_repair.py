import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import svdjax
from svdjax.repairs import candidates, significance
from tests import reference
from tests.reference import blobs

(X, TRUTH), (X_VALIDATION, VALIDATION_TRUTH), (X_TEST, Y_TEST) = (
    blobs(1000, spread=0.7, seed=s) for s in range(3)
)
GIVEN, VALIDATION_GIVEN = (
    np.asarray(svdjax.pair_noise(jax.random.key(seed), y, rate=0.4))
    for seed, y in enumerate((TRUTH, VALIDATION_TRUTH))
)
VALIDATION = X_VALIDATION, VALIDATION_GIVEN


def trained(labels, x=X):
    model = LogisticRegression(max_iter=1000).fit(x, labels)
    return {"head": {"kernel": np.float32(model.coef_.T), "bias": np.float32(model.intercept_)}}


def accuracy(params, x=X_TEST, y=Y_TEST):
    scores = x @ np.float32(params["head"]["kernel"]) + np.float32(params["head"].get("bias", 0))
    return np.mean(scores.argmax(axis=1) == y)


POOR, GOOD = trained(GIVEN), trained(TRUTH)


def test_repairs_a_poor_head_and_reports_what_it_did():
    params, report = svdjax.repair(POOR, X, GIVEN, validation=VALIDATION)
    assert accuracy(POOR) < 0.85 < accuracy(GOOD) - 0.03 < accuracy(params)
    assert report.agreement_before == pytest.approx(accuracy(POOR, *VALIDATION))
    assert report.agreement_after == pytest.approx(accuracy(params, *VALIDATION))
    assert np.mean(report.issues.is_issue == (GIVEN != TRUTH)) > 0.95
    data = json.loads(json.dumps(report.to_dict()))
    assert data["changed"]
    assert f"* {data['chosen']}" in str(report)
    (paper,) = (trial for trial in report.trials if trial.name == candidates.PAPER_LIP)
    assert sum(line.strip().startswith(paper.name) for line in str(report).splitlines()) == 1
    for rank in range(3):
        kernel = reference.lip(POOR["head"]["kernel"], X, np.eye(4)[GIVEN], rank)
        literal = accuracy({"head": POOR["head"] | {"kernel": kernel}}, *VALIDATION)
        assert paper.scores[f"rank {rank}"] == pytest.approx(literal, abs=0.01)


def test_every_candidate_is_scored_as_it_would_be_stored(monkeypatch):
    observed = []
    spies = [lambda p, f=f: observed.extend(result := f(p)) or result for f in candidates.PROPOSERS]
    monkeypatch.setattr(candidates, "PROPOSERS", spies)
    x, validation = np.float64(X) + 50, (np.float64(X_VALIDATION) + 50, VALIDATION_GIVEN)
    kernel, bias = POOR["head"]["kernel"], POOR["head"]["bias"]
    params = {"head": {"kernel": kernel, "bias": bias - 50 * kernel.sum(axis=0)}}
    _, report = svdjax.repair(params, x, GIVEN, validation=validation)
    for family, trial in zip(observed, report.trials, strict=True):
        for member, score in enumerate(trial.scores.values()):
            head = dict(zip(("kernel", "bias"), family.get_weights(member), strict=True))
            assert score == pytest.approx(accuracy({"head": head}, *validation), abs=0.003)


def test_a_good_head_comes_back_untouched():
    params, report = svdjax.repair(GOOD, X, GIVEN, validation=VALIDATION)
    assert params is GOOD
    assert not report.changed


def test_relabels_from_the_layer_that_memorised_least():
    rng = np.random.default_rng(0)

    def last(x, memorised):
        return np.float32(
            np.hstack([x[:, :6], 3 * np.eye(4)[memorised] + rng.normal(size=(1000, 4))])
        )

    x = last(X, GIVEN)
    x_valid, x_test = (last(a, rng.integers(4, size=1000)) for a in (X_VALIDATION, X_TEST))
    params = trained(GIVEN, x)
    validation = [X_VALIDATION, x_valid], VALIDATION_GIVEN
    repaired, report = svdjax.repair(params, [X, x], GIVEN, validation=validation, deep_head=True)
    assert report.chosen == "relabelled from layer 0"
    assert accuracy(repaired, x_test) > accuracy(params, x_test) + 0.3
    assert np.mean(report.issues.is_issue == (GIVEN != TRUTH)) > 0.95
    deep = report.deep_head.predict(np.hstack([X_TEST, x_test]))
    assert np.mean(deep == Y_TEST) > accuracy(repaired, x_test)


def test_a_bfloat16_pytorch_head_without_a_bias():
    kernel = LogisticRegression(fit_intercept=False).fit(X + 2, GIVEN).coef_
    params = {"fc.weight": jnp.asarray(kernel, jnp.bfloat16)}
    repaired, report = svdjax.repair(
        params, X + 2, GIVEN, validation=(X_VALIDATION + 2, VALIDATION_GIVEN)
    )
    assert (repaired["fc.weight"].shape, repaired["fc.weight"].dtype) == ((4, 10), jnp.bfloat16)
    as_flax = {"head": {"kernel": repaired["fc.weight"].T}}
    assert accuracy(as_flax, X_TEST + 2) > 0.9
    assert report.agreement_after == pytest.approx(
        accuracy(as_flax, X_VALIDATION + 2, VALIDATION_GIVEN)
    )


def test_a_head_with_one_output():
    params = {"head": {"kernel": np.ones((10, 1), np.float32), "bias": np.zeros(1, np.float32)}}
    repaired, _ = svdjax.repair(
        params, X, TRUTH == 0, validation=(X_VALIDATION, VALIDATION_TRUTH == 0)
    )
    positive = X_TEST @ repaired["head"]["kernel"] + repaired["head"]["bias"] > 0
    assert np.mean(positive[:, 0] == (Y_TEST == 0)) > 0.95


def test_candidate_sets_and_batches():
    sets, validation = (
        np.asarray(svdjax.flip_entries(jax.random.key(0), y, rate=0.1))
        for y in (TRUTH, VALIDATION_TRUTH)
    )
    logits = X @ POOR["head"]["kernel"] + POOR["head"]["bias"]
    full, report = svdjax.repair(
        POOR, X, sets, validation=(X_VALIDATION, validation), logits=logits
    )
    assert accuracy(full) > 0.95
    batches = [([X[i : i + 300]] * 2, sets[i : i + 300]) for i in range(0, 1000, 300)]
    streamed, other = svdjax.repair(
        POOR,
        svdjax.Batches(batches),
        validation=svdjax.Batches([(X_VALIDATION, validation)]),
        logits=logits,
    )
    assert accuracy(streamed) == pytest.approx(accuracy(full), abs=0.01)
    assert other.agreement_before == report.agreement_before


RANDOM = np.random.default_rng(7).choice(4, size=1000, p=[0.7, 0.1, 0.1, 0.1])


@pytest.mark.parametrize(
    "labels, held, reason",
    [
        (GIVEN, (X_VALIDATION[:20], VALIDATION_TRUTH[:20]), "too few"),
        (RANDOM, (X_VALIDATION, RANDOM[::-1]), "training labels carry no detectable signal"),
        (GIVEN, (X_VALIDATION, RANDOM), "validation labels carry no detectable signal"),
    ],
)
def test_keeps_the_model_when_it_cannot_decide(labels, held, reason):
    params, report = svdjax.repair(POOR, X, labels, validation=held)
    assert params is POOR
    assert reason in report.reason


@pytest.mark.parametrize(
    "held, message",
    [
        (None, "never trained on.*fit_head"),
        ((X[:200], GIVEN[:200]), "also training rows"),
        ((X_VALIDATION[:, :5], VALIDATION_GIVEN), "validation rows: The features have 5 columns"),
        (
            (np.where(X_VALIDATION > 2, np.nan, X_VALIDATION), VALIDATION_GIVEN),
            "validation rows: Found NaN or inf",
        ),
        ((X_VALIDATION, VALIDATION_GIVEN + 1), "label 4"),
    ],
)
def test_bad_validation_rows(held, message):
    with pytest.raises(ValueError, match=message):
        svdjax.repair(POOR, X, GIVEN, validation=held)


def test_luck_among_many_equal_candidates_passes_no_more_often_than_stated():
    rng = np.random.default_rng(0)
    draws = (rng.normal(size=(200, 31)) for _ in range(200))
    passed = [
        significance.compute_p_values(fits[:, 1:] - fits[:, :1]).min() <= 0.05 for fits in draws
    ]
    assert np.mean(passed) <= 0.07


def test_likelihood_ratios_seldom_favour_rivals_of_the_true_model():
    rng, top_confusions = np.random.default_rng(0), np.linspace(0.3, 0.7, 20)
    heads = rng.binomial(200, 0.5, size=(2000, 1))
    gains = heads * np.log(2 * top_confusions[None]) + (200 - heads) * np.log(
        2 - 2 * top_confusions[None]
    )
    assert (
        0
        < np.mean([significance.compute_ratio_p_values(item).min() <= 0.05 for item in gains])
        <= 0.05
    )


def test_copies_of_a_candidate_cost_nothing():
    gains = np.r_[np.ones(11), -np.ones(3), np.zeros(86)][:, None]
    exact = sum(math.comb(14, k) for k in range(11, 15)) / 2**14
    np.testing.assert_allclose(significance.compute_p_values(gains.repeat(50, 1)), exact, atol=0.01)
