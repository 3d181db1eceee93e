"""One trained network, with dropout and batch norm, as each framework's users would hold it."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from flax.training import train_state

import svdjax

RNG = np.random.default_rng(0)
TRUTH = np.arange(1200) % 3
X = np.float32(0.6 * RNG.normal(size=(3, 40))[TRUTH] + RNG.normal(size=(1200, 40)))
GIVEN = np.where(RNG.random(1200) < 0.5, RNG.integers(3, size=1200), TRUTH)
TRAIN, VALIDATION, TEST = slice(300), slice(300, 600), slice(600, None)
FIRST = np.float32(RNG.normal(size=(40, 150)) / 6)
MEAN = (X @ FIRST).mean(axis=0)
HIDDEN = np.maximum((X @ FIRST - MEAN) / np.sqrt(1 + 1e-5), 0)
SOLVED = np.linalg.lstsq(np.c_[HIDDEN, np.ones(1200)][TRAIN], np.eye(3)[GIVEN[TRAIN]])[0]
KERNEL, BIAS = np.float32(SOLVED[:-1]), np.float32(SOLVED[-1])
AS_TRAINED = (HIDDEN @ KERNEL + BIAS).argmax(axis=1)
OPTIONS = {"validation": (X[VALIDATION], GIVEN[VALIDATION]), "filter_kernels": False}


def check(report, before, after):
    """`before` and `after` are the logits that the user gets from each model for all rows."""
    before, after = (np.asarray(logits).argmax(axis=1) for logits in (before, after))
    np.testing.assert_array_equal(before, AS_TRAINED)
    assert report.agreement_before == pytest.approx(np.mean((before == GIVEN)[VALIDATION]))
    assert report.agreement_after == pytest.approx(np.mean((after == GIVEN)[VALIDATION]))
    assert np.mean((after == TRUTH)[TEST]) > np.mean((before == TRUTH)[TEST]) + 0.2


class Linen(nn.Module):
    finish: Any = None

    @nn.compact
    def __call__(self, x, train=True):
        x = nn.BatchNorm(not train, name="norm")(nn.Dense(150, False, name="first")(x))
        x = nn.remat(lambda _, x: nn.relu(x))(self, x)
        x = nn.Dropout(0.5, deterministic=not train)(x)
        logits = nn.Dense(3, name="head")(x)
        return self.finish(logits, x) if self.finish else logits


class State(train_state.TrainState):
    batch_stats: Any


VARIABLES = {
    "params": {
        "first": {"kernel": FIRST},
        "norm": {"scale": np.ones(150, "f"), "bias": np.zeros(150, "f")},
        "head": {"kernel": KERNEL, "bias": BIAS},
    },
    "batch_stats": {"norm": {"mean": MEAN, "var": np.ones(150, "f")}},
}


def test_a_train_state():
    state = State.create(apply_fn=Linen().apply, tx=optax.adam(0.1), **VARIABLES)
    batches = [{"image": X[i : i + 100], "label": GIVEN[i : i + 100]} for i in (0, 100, 200)]
    repaired, report = svdjax.repair_model(state, batches, **OPTIONS)
    assert type(repaired) is State and repaired.opt_state is state.opt_state
    trees = (VARIABLES | {"params": item.params} for item in (state, repaired))
    check(report, *(Linen().apply(tree, X, False) for tree in trees))


def test_the_head_is_found_by_the_output_and_not_by_its_place():
    module = Linen(lambda z, x: (nn.softmax(4 * z), nn.Dense(3, name="other")(x))[0])
    variables = VARIABLES | {"params": VARIABLES["params"] | {"other": {"kernel": -KERNEL}}}
    variables["params"]["other"]["bias"] = BIAS
    repaired, report = svdjax.repair_model(module, variables, (X[TRAIN], GIVEN[TRAIN]), **OPTIONS)
    assert report.head == "params/head"
    check(report, *(module.apply(tree, X, False) for tree in (variables, repaired)))


@pytest.mark.parametrize(
    "finish, cause",
    [
        (lambda z, _: z * np.array([[1, -1, 1]]), "not that of a dense layer"),
        (lambda z, _: z.argmax(axis=1), "a logit for each row and class"),
    ],
)
def test_an_output_that_is_not_the_heads_is_refused(finish, cause):
    with pytest.raises(ValueError, match=cause):
        svdjax.repair_model(Linen(finish), VARIABLES, (X[TRAIN], GIVEN[TRAIN]), **OPTIONS)


class NNX(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(40, 150, use_bias=False, rngs=rngs)
        self.norm, self.drop = nnx.BatchNorm(150, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(150, 3, rngs=rngs)
        self.first.kernel[...], self.norm.mean[...] = FIRST, MEAN
        self.head.kernel[...], self.head.bias[...] = KERNEL, BIAS

    def __call__(self, left, right):
        x = jax.numpy.hstack([left, right])
        return {"logits": self.head(self.drop(nnx.relu(self.norm(self.first(x)))))}


def test_nnx_with_two_inputs():
    model = NNX(nnx.Rngs(0))
    train, validation = (np.hsplit(X[rows], 2) for rows in (TRAIN, VALIDATION))
    options = OPTIONS | {"validation": (tuple(validation), GIVEN[VALIDATION])}
    repaired, report = svdjax.repair_model(model, (tuple(train), GIVEN[TRAIN]), **options)
    assert not (model.drop.deterministic or repaired.drop.deterministic)
    assert type(repaired.head) is nnx.Linear
    repaired.eval()
    model.eval()
    check(report, *(item(*np.hsplit(X, 2))["logits"] for item in (model, repaired)))
    repaired.first.kernel[...] = 0 * FIRST
    np.testing.assert_array_equal(model.first.kernel[...], FIRST)


@dataclasses.dataclass
class Output:
    embedding: Any
    scores: Any


class Torch(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = torch.nn.Linear(40, 150, False), torch.nn.Linear(150, 3)
        self.norm, self.drop = torch.nn.BatchNorm1d(150), torch.nn.Dropout(0.5)
        own = {"first.weight": FIRST.T, "norm.running_mean": MEAN}
        own |= {"head.weight": KERNEL.T, "head.bias": BIAS}
        self.load_state_dict({name: torch.tensor(a) for name, a in own.items()}, strict=False)

    def forward(self, x, shift):
        embedding = self.first(x + shift)
        return Output(embedding, self.head(self.drop(self.norm(embedding).relu())))


def loader(rows, **options):
    items = zip(torch.tensor(X[rows]), GIVEN[rows], strict=True)
    items = [{"x": x - 1, "shift": torch.ones(40), "labels": y} for x, y in items]
    return torch.utils.data.DataLoader(items, batch_size=64, **options)


def test_pytorch_from_a_loader_with_its_activations_on_disk():
    model, steps = Torch(), []
    repaired, report = svdjax.repair_model(
        model,
        loader(TRAIN),
        validation=loader(VALIDATION),
        memory=0,
        progress=lambda: steps.append(1),
    )
    assert model.drop.training and repaired.drop.training and not model.head._forward_hooks
    assert len(steps) > 10 and any("filtered" in trial.name for trial in report.trials)
    check(report, *(item.eval()(torch.tensor(X), 0).scores.detach() for item in (model, repaired)))


def test_a_lone_sigmoid_in_bfloat16():
    model = torch.nn.Sequential(torch.nn.Linear(150, 1), torch.nn.Sigmoid())
    model[0].load_state_dict(
        {"weight": torch.tensor(KERNEL.T[:1]), "bias": torch.tensor(BIAS[:1] - 0.5)}
    )
    train, validation = ((HIDDEN[rows], GIVEN[rows] == 0) for rows in (TRAIN, VALIDATION))
    repaired, report = svdjax.repair_model(model.bfloat16(), train, validation=validation)
    positive = (repaired(torch.tensor(HIDDEN).bfloat16())[:, 0] > 0.5).numpy()
    assert report.agreement_after == pytest.approx(np.mean(positive[VALIDATION] == validation[1]))
    assert np.mean((positive == (TRUTH == 0))[TEST]) > 0.9


def test_what_cannot_be_repaired_is_named():
    with pytest.raises(ValueError, match="turn its shuffling off"):
        svdjax.repair_model(Torch(), loader(TRAIN, shuffle=True), validation=loader(VALIDATION))
    with pytest.raises(ValueError, match=r"cannot be called.*shift"):
        svdjax.repair_model(Torch(), (X[TRAIN], GIVEN[TRAIN]), **OPTIONS)
    with pytest.raises(ValueError, match="not dict"):
        svdjax.repair_model(VARIABLES, (X[TRAIN], GIVEN[TRAIN]), **OPTIONS)
