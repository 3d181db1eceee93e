"""Custom losses, NNX modules, dynamics and the refit of singular values."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import scipy.special
from flax import nnx

import svdjax
from svdjax import dynamics, losses, training
from svdjax.training import MLP, Recipe, train
from tests import reference

RNG = np.random.default_rng(0)
TRUTH = np.arange(32) % 4
X = np.float32(2 * np.eye(4, 6)[TRUTH] + RNG.normal(size=(32, 6)) / 2)
FULL_BATCH = {"epochs": 3, "schedule": "constant", "momentum": 0.0, "weight_decay": 0.1}


def test_a_stateful_loss_dynamics_and_decay_follow_gradient_descent_by_hand():
    recipe = Recipe(
        loss=losses.build_early_learning_loss(), decay_all_parameters=True, **FULL_BATCH
    )
    trained = train(MLP(4), X, TRUTH, recipe, track_dynamics=True)
    x, y = np.column_stack([X, np.ones(32)]), np.eye(4)[TRUTH]
    kernel, targets, confidence = np.zeros((7, 4)), 0, 0
    for _ in range(3):
        p = scipy.special.softmax(x @ kernel, axis=1)
        targets, confidence = 0.7 * targets + 0.3 * p, confidence + (p * y).sum(axis=1) / 3
        agreement = (p * targets).sum(axis=1, keepdims=True)
        gradient = p - y + 3 * p * (agreement - targets) / (1 - agreement)
        kernel -= 0.1 * (x.T @ gradient / 32 + 0.1 * kernel)
    head = trained.variables["params"]["head"]
    np.testing.assert_allclose(np.vstack([head["kernel"], head["bias"]]), kernel, atol=1e-6)
    np.testing.assert_allclose(trained.weights, targets, atol=1e-6)
    np.testing.assert_allclose(dynamics.compute_mean_confidence(trained.dynamics), confidence, 1e-5)


def test_an_optax_loss_takes_soft_labels():
    soft = RNG.dirichlet(np.ones(4), 32)
    trained = train(MLP(4), X, soft, Recipe(1, optax.softmax_cross_entropy, schedule="constant"))
    expected = 0.1 * X.T @ (soft - 0.25) / 32
    np.testing.assert_allclose(trained.variables["params"]["head"]["kernel"], expected, atol=1e-6)
    with pytest.raises(ValueError, match="loss must return shape"):
        train(MLP(4), X, TRUTH, Recipe(loss=lambda logits, _: logits))


class Network(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.body = nnx.Sequential(
            nnx.Linear(6, 16, rngs=rngs), nnx.BatchNorm(16, momentum=0.5, rngs=rngs), nnx.relu
        )
        self.dropout, self.head = nnx.Dropout(0.1, rngs=rngs), nnx.Linear(16, 4, rngs=rngs)

    def __call__(self, x):
        features = self.dropout(self.body(x))
        self.sow(nnx.Intermediate, "features", features)
        return self.head(features)


def raise_interrupt(epoch, _):
    if epoch == 10:
        raise KeyboardInterrupt


def build_recipe(transition):
    loss = functools.partial(losses.forward_corrected_cross_entropy, transition=transition)
    return Recipe(20, jax.jit(loss))


def test_an_nnx_module_with_a_custom_loss_trains_and_resumes(tmp_path):
    model, recipe = Network(0), build_recipe(np.eye(4))
    initial = np.array(model.head.kernel[...])
    run = functools.partial(train, inputs=X, labels=TRUTH, save_every=10, track_dynamics=True)
    expected = run(model, recipe=recipe)
    np.testing.assert_array_equal(model.head.kernel[...], initial)
    with pytest.raises(KeyboardInterrupt):
        run(model, recipe=recipe, checkpoint=tmp_path, on_epoch=raise_interrupt)
    resumed = run(Network(0), recipe=recipe, checkpoint=tmp_path)
    jax.tree.map(np.testing.assert_array_equal, resumed, expected)

    merged = training.merge_variables(model, training.load_checkpoint(tmp_path))
    layers = training.activations(model, resumed.variables, X)
    logits, _ = nnx.capture(merged, nnx.Intermediate)(X)
    np.testing.assert_allclose(layers["logits"], logits, atol=1e-5)
    np.testing.assert_allclose(layers["features"], merged.body(X), atol=1e-5)
    assert (layers["logits"].argmax(axis=1) == TRUTH).mean() > 0.95
    linear, norm, _ = merged.body.layers
    np.testing.assert_allclose(norm.mean[...], linear(X).mean(axis=0), atol=0.02)

    run(model, recipe=build_recipe(np.eye(4)), checkpoint=tmp_path, on_epoch=pytest.fail)
    for name, change in {
        "loss": {"recipe": build_recipe(np.eye(4)[::-1])},
        "start": {"model": Network(1)},
        "track_dynamics": {"track_dynamics": False},
    }.items():
        with pytest.raises(ValueError, match=f"differs in: {name}"):
            run(**{"model": model, "recipe": recipe} | change, checkpoint=tmp_path)


@pytest.mark.slow
def test_refitted_singular_values_minimize_the_loss():
    w, x, y = reference.problem()
    w, bias = w / 4, np.linspace(0, 1, 5)
    left, values, right = np.linalg.svd(w, full_matrices=False)

    def compute_loss(tail):
        logits = x @ (left * np.r_[values[:2], tail]) @ right + bias
        return -scipy.special.log_softmax(logits, axis=1)[np.arange(len(y)), y].mean()

    tail = scipy.optimize.minimize(compute_loss, np.zeros(3)).x
    refit = functools.partial(training.refit_singular_values, w, x, y, bias=bias)
    heads = jax.vmap(lambda rank: refit(rank=rank))(jnp.array([2, 5, 6]))
    assert reference.error(heads[0], (left * np.r_[values[:2], tail]) @ right) < 2e-3
    assert reference.error(heads[1], w) < 1e-5 and np.isnan(heads[2]).all()


@pytest.mark.slow
def test_refitting_under_the_squared_error_is_lip():
    w, x, y = reference.problem()

    def compute_loss(logits, targets):
        return optax.squared_error(logits, targets).sum(axis=1)

    refitted = training.refit_singular_values(w, x, np.eye(5)[y], rank=2, loss=compute_loss)
    assert reference.error(refitted, np.asarray(svdjax.lip(w, x, y, rank=2))) < 1e-3


@pytest.mark.slow
def test_the_manuals_loop_refreshes_the_estimator_under_jit():
    """The examples end in their own assertions."""
    page = (Path(__file__).parents[2] / "docs" / "training.md").read_text("utf-8")
    namespace = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), namespace)
    assert (namespace["fit"].posterior.argmax(axis=1) == namespace["truth"]).mean() > 0.98
