import flax.linen as nn
import jax
import numpy as np
import pytest
import scipy.special

from svdjax.training import MLP, Recipe, activations, crop_and_flip, train

RNG = np.random.default_rng(0)
TRUTH = RNG.integers(0, 4, 60)
X = 2 * np.eye(4, 6)[TRUTH] + RNG.normal(size=(60, 6)) / 2
SETS = np.eye(4, dtype=bool)[TRUTH] | (RNG.uniform(size=(60, 4)) < 0.4)
PLAIN = {"epochs": 4, "batch_size": 16, "schedule": "constant", "weight_decay": 0.01}


def train_reference(candidates, recipe, seed):
    """A linear model trained as Lv et al. describe it, with gradients by hand, in float64."""
    x = np.column_stack([X, np.ones(len(X))])
    weights = candidates / candidates.sum(axis=1, keepdims=True)
    kernel, velocity, losses = np.zeros((7, 4)), 0, np.zeros(recipe.epochs)
    for epoch in range(recipe.epochs):
        for rows in np.random.default_rng([seed, epoch + 1]).permutation(60)[:48].reshape(3, 16):
            p = scipy.special.softmax(x[rows] @ kernel, axis=1)
            losses[epoch] -= (weights[rows] * np.log(p)).sum() / 48
            gradient = x[rows].T @ (p - weights[rows]) / 16
            gradient[:-1] += recipe.weight_decay * kernel[:-1]
            velocity = recipe.momentum * velocity + gradient
            kernel = kernel - recipe.learning_rate * velocity
            if recipe.loss == "proden":
                p *= candidates[rows]
                weights[rows] = p / p.sum(axis=1, keepdims=True)
    return kernel, weights, losses


@pytest.mark.parametrize(
    "loss, labels", [("proden", SETS), ("cross_entropy", SETS.astype(float)), ("proden", TRUTH)]
)
def test_training_follows_the_published_algorithm(loss, labels):
    recipe = Recipe(loss=loss, **PLAIN)
    trained = train(MLP(4), X, labels, recipe, seed=3)
    candidates = np.eye(4)[labels] if labels.ndim == 1 else labels
    kernel, weights, losses = train_reference(candidates, recipe, seed=3)
    head = trained.variables["params"]["head"]
    np.testing.assert_allclose(np.vstack([head["kernel"], head["bias"]]), kernel, atol=1e-5)
    np.testing.assert_allclose(trained.losses, losses, rtol=1e-5)
    if labels is SETS:
        np.testing.assert_allclose(trained.weights, weights, atol=1e-5)
    else:
        assert trained.weights is None


def test_proden_finds_the_true_labels_and_ignores_a_row_with_none():
    sets = SETS.copy()
    sets[0] = False
    trained = train(MLP(4), X, sets)
    assert not trained.weights[0].any()
    assert np.mean(trained.weights[1:].argmax(axis=1) == TRUTH[1:]) > 0.95


def test_a_candidate_whose_weight_underflowed_can_come_back():
    start = {"params": {"head": {"kernel": np.float32([[200, 0, 0]]), "bias": np.zeros(3, "f4")}}}
    sets = np.array([[1, 1, 0]] + 9 * [[0, 1, 0]])
    recipe = Recipe(epochs=40, learning_rate=1.0, schedule="constant")
    trained = train(MLP(3), np.ones((10, 1)), sets, recipe, variables=start)
    assert trained.weights[0, 1] > 0.5
    assert start["params"]["head"]["kernel"][0, 0] == 200


class WithDropout(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(4)(nn.Dropout(0.2, deterministic=not train)(x))


def test_any_linen_module_trains_and_is_evaluated_in_ragged_batches():
    observed = []
    variables = train(
        WithDropout(), X, TRUTH, on_epoch=lambda *call: observed.append(call)
    ).variables
    logits = activations(WithDropout(), variables, X, batch_size=16)["logits"]
    dense = observed[-1][1]["params"]["Dense_0"]
    np.testing.assert_allclose(logits, X @ dense["kernel"] + dense["bias"], atol=1e-5)
    assert np.mean(logits.argmax(axis=1) == TRUTH) > 0.9
    assert [epoch for epoch, _ in observed] == list(range(1, 31))


def test_augmentation_makes_every_shift_and_mirror_image_and_nothing_else():
    image = RNG.integers(1, 256, (8, 16, 3), np.uint8)
    made = crop_and_flip(jax.random.key(0), np.repeat(image[None], 400, axis=0))
    padded = np.pad(image, ((1, 1), (2, 2), (0, 0)))
    crops = [padded[top : top + 8, left : left + 16] for top in range(3) for left in range(5)]
    expected = {view.tobytes() for crop in crops for view in (crop, crop[:, ::-1])}
    assert {image_item.tobytes() for image_item in np.asarray(made)} == expected


@pytest.mark.parametrize(
    "inputs, labels, options, message",
    [
        (X, TRUTH + 1, {}, "label 4"),
        (X, SETS.T, {}, "transposed"),
        (X, SETS / 2, {}, "only 0 and 1"),
        (X[:0], TRUTH[:0], {}, "n > 0"),
        (X * np.nan, TRUTH, {}, "NaN"),
        (X, TRUTH, {"augment": True}, "needs images"),
        (X, TRUTH, {"loss": "hinge"}, "loss must be"),
        (X, TRUTH, {"epochs": 0}, "epochs must be"),
    ],
)
def test_bad_input_is_named(inputs, labels, options, message):
    with pytest.raises(ValueError, match=message):
        train(MLP(4), inputs, labels, Recipe(**options))


def test_divergence_is_an_error():
    with pytest.raises(FloatingPointError, match="lower the learning rate"):
        train(MLP(4), X * 1e30, TRUTH, Recipe(**PLAIN))
