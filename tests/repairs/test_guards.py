import ml_dtypes
import numpy as np
import optax
import pytest
from sklearn.linear_model import LogisticRegression

import svdjax

RNG = np.random.default_rng(0)
MEANS, POOLER = 0.5 * RNG.normal(size=(6, 48)), RNG.normal(size=(48, 48)) / 7


def rows(n, rate=0.3):
    truth = RNG.permutation(n) % 6
    given = np.where(RNG.random(n) < rate, (truth + RNG.integers(1, 6, n)) % 6, truth)
    return np.float32(MEANS[truth] + RNG.normal(size=(n, 48))), given


def head(x, y):
    model = LogisticRegression(C=0.01).fit(x, y)
    return {"head": {"kernel": model.coef_.T, "bias": model.intercept_}}


(X, Y), VALIDATION = rows(600), rows(300)
PARAMS = head(X, Y)
KERNEL, BIAS = PARAMS["head"].values()


@pytest.fixture(autouse=True)
def same_draws_in_any_order():
    RNG.bit_generator.state = np.random.default_rng(1).bit_generator.state


def leaked(copies):
    return np.vstack([VALIDATION[0], copies]), np.r_[VALIDATION[1], Y[: len(copies)]]


@pytest.mark.parametrize(
    "params, train, held, cause",
    [
        (head(np.tanh(X @ POOLER), Y), (X, Y), VALIDATION, "head's own inputs"),
        (head(X + 2 * X @ POOLER, Y), (X, Y), VALIDATION, "probably not its inputs"),
        (
            PARAMS,
            (X, (Y + 1) % 6),
            (VALIDATION[0], (VALIDATION[1] + 1) % 6),
            "training labels if the classes",
        ),
        (PARAMS, (X, Y), (VALIDATION[0], VALIDATION[1] ^ 1), "validation labels if the classes"),
        (PARAMS, (X[Y < 3], Y[Y < 3]), VALIDATION, "3 of the head's 6 classes"),
        (PARAMS, (X, Y), leaked(X[:60]), "also training rows.*row 300"),
        (PARAMS, (X, Y), leaked(X[:60].astype(ml_dtypes.bfloat16).astype("f")), "also training"),
        (PARAMS, (X, Y), leaked(X[:60] + 0.1 * RNG.normal(size=(60, 48))), "also training rows"),
    ],
)
def test_what_would_prove_a_false_gain_is_refused_by_name(params, train, held, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        svdjax.repair(params, *train, validation=held)
    assert "trust" not in str(caught.value)


def test_a_few_leaked_rows_are_no_evidence():
    report = svdjax.repair(PARAMS, X, Y, validation=leaked(X[:5]))[1]
    assert (report.validation_rows, report.set_aside) == (300, 5)


def test_logits_show_features_that_are_only_nearly_right():
    logits = X @ KERNEL + BIAS
    assert svdjax.repair(PARAMS, X, Y, validation=VALIDATION, logits=logits)[1].head == "head"
    with pytest.raises(ValueError, match="not its inputs"):
        svdjax.repair(PARAMS, np.tanh(X), Y, validation=VALIDATION, logits=logits)


def test_a_head_that_was_never_trained_has_nothing_to_lose():
    blank = {"kernel": RNG.normal(size=(48, 6)), "bias": np.zeros(6)}
    params, _ = svdjax.repair(blank, X, Y, validation=VALIDATION)
    x, truth = rows(1000, rate=0)
    assert np.mean((x @ params["kernel"] + params["bias"]).argmax(axis=1) == truth) > 0.9
    # These look as random, but know the classes.
    with pytest.raises(ValueError, match="reordered"):
        svdjax.repair(blank | {"kernel": MEANS[::-1].T}, X, Y, validation=VALIDATION)


def test_embeddings_and_optimiser_state_are_not_the_head():
    state = {"params": PARAMS, "opt_state": optax.adam(0.1).init(PARAMS)}
    state["embeddings"] = {"weight": RNG.normal(size=(6, 48))}
    assert svdjax.repair(state, X, Y, validation=VALIDATION)[1].head == "params/head"


@pytest.mark.parametrize(
    "others, cause",
    [
        ({"fc.weight": KERNEL.T.astype(ml_dtypes.float8_e4m3fn)}, "quantised to float8"),
        ({"fc.weight_scale": np.ones(1)}, "modified by 'fc/weight_scale'"),
        ({"tokens.embedding": KERNEL.T.copy()}, "tied to 'tokens/embedding'"),
    ],
)
def test_weights_that_mean_something_else_are_not_rewritten(others, cause):
    with pytest.raises(ValueError, match=cause):
        svdjax.repair(
            {"fc.weight": KERNEL.T, "fc.bias": BIAS} | others, X, Y, validation=VALIDATION
        )
