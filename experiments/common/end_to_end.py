"""Ways to train a whole network on noisy labels. None is told the noise."""

import dataclasses
import functools
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import svdjax
from svdjax import losses, training
from svdjax.training.recipe import RecipeLoss

WARMUP_EPOCHS = 5
"""Of the network whose features refine the soft labels."""
RAMP_EPOCHS = 10
"""Co-teaching raises the fraction that it drops over this many epochs, as in its paper."""


class Task(NamedTuple):
    """What a method is given. Labels are class indices [n] or boolean candidates [n, c]."""

    model: nn.Module
    inputs: np.ndarray
    labels: np.ndarray
    num_classes: int
    recipe: training.Recipe
    seed: int

    def train(self, loss: RecipeLoss) -> training.Trained:
        """Trains the model with `loss`, and tracks the dynamics unless the labels are soft."""
        recipe = dataclasses.replace(self.recipe, loss=loss)
        is_soft = self.labels.dtype.kind == "f"
        return training.train(
            self.model, self.inputs, self.labels, recipe, seed=self.seed, track_dynamics=not is_soft
        )


type Method = Callable[[Task], training.Trained | None]
"""Returns variables for `Task.model`, or None for labels that it does not suit."""


def build_method(loss: RecipeLoss, label_ranks: tuple[int, ...] = (1, 2)) -> Method:
    """Returns the method that trains with `loss` on labels with one of `label_ranks` axes."""
    return lambda task: task.train(loss) if task.labels.ndim in label_ranks else None


def _fit_soft_labels(task: Task) -> svdjax.LinearHeadFit:
    recipe = dataclasses.replace(task.recipe, epochs=WARMUP_EPOCHS)
    return training.fit_soft_labels(task.model, task.inputs, task.labels, recipe, seed=task.seed)


def train_on_soft_labels(task: Task) -> training.Trained:
    soft_labels = np.asarray(_fit_soft_labels(task).posterior)
    return task._replace(labels=soft_labels).train(losses.cross_entropy)


def train_with_forward_correction(task: Task) -> training.Trained | None:
    if task.labels.ndim == 2:
        return None
    transition = _fit_soft_labels(task).transition
    return task.train(
        functools.partial(losses.forward_corrected_cross_entropy, transition=transition)
    )


class _Pair(nn.Module):
    """Two copies of a model with their logits side by side, [m, 2 c]."""

    first: nn.Module
    second: nn.Module

    def __call__(self, inputs: jax.Array, train: bool) -> jax.Array:
        return jnp.hstack([self.first(inputs, train), self.second(inputs, train)])


def train_with_co_teaching(task: Task) -> training.Trained | None:
    """Han et al. (2018), with an estimated noise rate. The first network is the result."""
    if task.labels.ndim == 2:
        return None
    rate = float(np.mean(_fit_soft_labels(task).posterior.argmax(axis=1) != task.labels))

    def apply_loss(
        logits: jax.Array, labels: jax.Array, epochs: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        values = jnp.stack([losses.cross_entropy(z, labels) for z in jnp.split(logits, 2, axis=1)])
        keep_fraction = 1 - rate * jnp.minimum(epochs.max() / RAMP_EPOCHS, 1)
        is_selected = losses.select_small_losses(values, keep_fraction)[::-1]
        return values.mean(axis=1, where=is_selected).sum(), epochs + 1

    loss = losses.StatefulLoss(lambda labels, _: jnp.zeros(len(labels)), apply_loss)
    trained = task._replace(model=_Pair(task.model.clone(), task.model.clone())).train(loss)
    first = {name: collection["first"] for name, collection in trained.variables.items()}
    return training.Trained(first, None, trained.losses)


METHODS: dict[str, Method] = {
    "cross-entropy or PRODEN": build_method("proden"),
    "generalised cross-entropy": build_method(losses.generalized_cross_entropy),
    "symmetric cross-entropy": build_method(losses.symmetric_cross_entropy, (1,)),
    "partial-label cross-entropy": build_method(losses.partial_label_cross_entropy, (2,)),
    "leveraged weighted": build_method(losses.leveraged_weighted_cross_entropy),
    "early-learning regularisation": build_method(losses.build_early_learning_loss(), (1,)),
    "co-teaching": train_with_co_teaching,
    "forward correction": train_with_forward_correction,
    "soft labels": train_on_soft_labels,
}


def load_methods(path: Path) -> dict[str, Method]:
    """Runs a Python file and returns its dictionary `METHODS`."""
    methods = runpy.run_path(str(path)).get("METHODS")
    if not isinstance(methods, dict) or not all(map(callable, methods.values())):
        raise SystemExit(f"{path} must define METHODS, a dict from names to functions of a Task")
    return methods
