"""Soft labels from the estimator, refined on a network's features."""

import dataclasses

import jax
import numpy as np
from numpy.typing import ArrayLike

from svdjax import losses
from svdjax.arrays import checks
from svdjax.estimator.linear import LinearHeadFit, fit_linear_head
from svdjax.training import networks
from svdjax.training.features import activations, validate_inputs
from svdjax.training.recipe import Recipe
from svdjax.training.trainer import train


def fit_soft_labels(
    model: networks.Module,
    inputs: ArrayLike,
    labels: ArrayLike,
    recipe: Recipe | None = None,
    *,
    features: ArrayLike | None = None,
    seed: int = 0,
) -> LinearHeadFit:
    """Estimates the true classes and the transition matrix, given no noise rate.

    It runs `fit_linear_head` on `features`, trains `model` briefly on the posterior, and runs
    `fit_linear_head` again on the model's features. The model never trains on the given labels,
    because its features would then make wrong labels look right. It runs in one process.

    Args:
        model: A module as `train` takes it, which sows the input of its head as "features".
        inputs: Shape [n, ...].
        labels: Class indices [n], or candidate sets [n, c].
        recipe: Of the brief training; by default 5 epochs of `Recipe()`. Its loss is not used.
        features: [n, d] for the first fit, such as pretrained embeddings. By default the flattened
            inputs, which suits only data on which a linear model is a fair start.
        seed: Of the training.

    Returns:
        The second fit. Train on its `posterior` [n, c] with `Recipe(loss=losses.cross_entropy)`.

    Examples:
        >>> from svdjax.training import MLP
        >>> rng, truth = np.random.default_rng(0), np.arange(300) % 3
        >>> x = 5 * np.eye(3)[truth] + rng.normal(size=(300, 3))
        >>> labels = np.where(rng.random(300) < 0.3, (truth + 1) % 3, truth)
        >>> fit = fit_soft_labels(MLP(3, hidden=(8,)), x, labels)
        >>> bool((fit.posterior.argmax(axis=1) == truth).mean() > 0.98)
        True
    """
    rows, given = validate_inputs(inputs), np.asarray(labels)
    seed = checks.validate_integer(seed, "seed", 0)
    start = networks.init_variables(model, seed, rows[:1])
    layers = jax.eval_shape(networks.build_network(model).compute_layers, start, rows[:1])
    if "features" not in layers:
        raise ValueError(f'model must sow the input of its head as "features", got {list(layers)}.')
    class_count = layers["logits"].shape[-1]
    x = rows.reshape(len(rows), -1) if features is None else np.asarray(features)
    posterior = fit_linear_head(x, given, num_classes=class_count).posterior
    recipe = dataclasses.replace(recipe or Recipe(epochs=5), loss=losses.cross_entropy)
    variables = train(model, rows, posterior, recipe, seed=seed, variables=start).variables
    learned = activations(model, variables, rows)["features"]
    return fit_linear_head(learned, given, num_classes=class_count)
