"""Turns `Recipe.loss` into the functions that a training step calls."""

import hashlib

import jax
import jax.numpy as jnp
import numpy as np

from svdjax import losses
from svdjax.arrays.types import ArrayLike
from svdjax.training.recipe import Recipe


def weighted_cross_entropy(logits: ArrayLike, weights: ArrayLike) -> jax.Array:
    """Computes the mean of `svdjax.losses.cross_entropy` over the examples.

    Args:
        logits: [n, c].
        weights: Soft labels [n, c], or class indices [n].

    Examples:
        >>> round(float(weighted_cross_entropy(jnp.zeros((2, 2)), jnp.eye(2))), 3)
        0.693
    """
    return losses.cross_entropy(logits, weights).mean()


def _compute_uniform_cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return losses.cross_entropy(logits, losses.candidate_weights(jnp.zeros_like(logits), labels))


def resolve_loss(recipe: Recipe, label_rank: int) -> losses.Loss | losses.StatefulLoss:
    """Returns the loss that `recipe` names for labels with `label_rank` axes."""
    if not isinstance(recipe.loss, str):
        return recipe.loss
    if label_rank == 1:
        return losses.cross_entropy
    return losses.build_proden_loss() if recipe.loss == "proden" else _compute_uniform_cross_entropy


def apply_loss(
    recipe: Recipe, logits: jax.Array, labels: jax.Array, state: jax.Array | None
) -> tuple[jax.Array, jax.Array | None]:
    """Returns a batch's mean loss, and its new rows of the loss's state if there is one."""
    loss = resolve_loss(recipe, labels.ndim)
    if isinstance(loss, losses.StatefulLoss):
        assert state is not None
        values, state = loss.apply(logits, labels, state)
    else:
        values = loss(logits, labels)
    if jnp.shape(values) not in ((), logits.shape[:1]):
        raise ValueError(
            f"loss must return shape {logits.shape[:1]} or a scalar, got {jnp.shape(values)}."
        )
    return jnp.mean(values), state


def init_loss_state(recipe: Recipe, labels: np.ndarray, num_classes: int) -> np.ndarray | None:
    """Returns the loss's initial state [n, ...], or None if it has none."""
    loss = resolve_loss(recipe, labels.ndim)
    if not isinstance(loss, losses.StatefulLoss):
        return None
    state = np.asarray(loss.init(jnp.asarray(labels), num_classes))
    if state.shape[:1] != labels.shape[:1]:
        raise ValueError(f"loss.init must return shape [{len(labels)}, ...], got {state.shape}.")
    return state


def describe_loss(recipe: Recipe, labels: np.ndarray, num_classes: int) -> str:
    """Returns a loss's name, or a digest of its lowered program, which includes its constants."""
    if isinstance(recipe.loss, str):
        return recipe.loss
    batch = np.zeros((recipe.batch_size, *labels.shape[1:]), labels.dtype)
    logits = np.zeros((recipe.batch_size, num_classes), np.float32)
    state = init_loss_state(recipe, batch, num_classes)
    program = jax.jit(lambda *arrays: apply_loss(recipe, *arrays)).lower(logits, batch, state)
    return hashlib.sha256(program.as_text().encode()).hexdigest()[:16]
