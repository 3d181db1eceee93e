"""One jitted training step: pick the rows, augment, update the model and the loss's state."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from svdjax.arrays.types import PyTree
from svdjax.dynamics import DynamicsState, update_state
from svdjax.training.augment import crop_and_flip
from svdjax.training.networks import Network
from svdjax.training.objective import apply_loss
from svdjax.training.recipe import Recipe
from svdjax.training.sharding import DataSharding


class TrainState(NamedTuple):
    """All that a run has to remember."""

    variables: PyTree
    optimizer: PyTree
    weights: jax.Array | None  # The loss's state [n, ...], sharded by rows, if it has one.
    step: PyTree
    losses: PyTree  # [epochs], the mean loss of each.
    dynamics: DynamicsState | None = None  # Sharded by rows.


class Data(NamedTuple):
    """What a step reads, all of it on the devices."""

    inputs: jax.Array  # [n, ...], sharded by rows.
    labels: jax.Array  # Class indices [n] or a matrix [n, c], sharded by rows.
    # A copy of the weights at the start of the epoch, which visits each row once. If a step both
    # read and wrote `TrainState.weights`, XLA would copy all n rows of them every time.
    weights: jax.Array | None
    order: jax.Array  # [steps, batch], the rows of each step of this epoch.
    seed: jax.Array


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3)
def train_step(
    network: Network, recipe: Recipe, data_sharding: DataSharding, state: TrainState, data: Data
) -> TrainState:
    """Advances `state`, whose buffers it reuses, by one batch."""
    steps = len(data.order)
    rows = data.order[state.step % steps]
    # Each device contributes the rows that it holds, so only one batch ever travels.
    inputs, labels, weights = jax.lax.with_sharding_constraint(
        jax.tree.map(lambda array: array[rows], (data.inputs, data.labels, data.weights)),
        data_sharding.row_sharding,
    )
    keys = jax.random.split(jax.random.fold_in(jax.random.key(data.seed), state.step))
    if recipe.augment:
        inputs = crop_and_flip(keys[0], inputs)

    def compute_loss(params: PyTree) -> tuple[jax.Array, PyTree]:
        variables = {**state.variables, "params": params}
        logits, changed = network.train_forward(variables, inputs, keys[1])
        loss, new_weights = apply_loss(recipe, logits.astype(jnp.float32), labels, weights)
        return loss, (logits, changed, new_weights)

    params = state.variables["params"]
    (loss, outputs), gradient = jax.value_and_grad(compute_loss, has_aux=True)(params)
    logits, changed, new_weights = outputs
    updates, optimizer = recipe.optimizer(steps).update(gradient, state.optimizer, params)
    shared = TrainState(
        {**state.variables, **changed, "params": optax.apply_updates(params, updates)},
        optimizer,
        None,
        state.step + 1,
        state.losses.at[state.step // steps].add(loss / steps),
    )
    by_row: dict[str, PyTree] = {}
    if state.weights is not None:
        by_row["weights"] = state.weights.at[rows].set(new_weights, unique_indices=True)
    if state.dynamics is not None:
        by_row["dynamics"] = update_state(state.dynamics, rows, logits, labels)
    shared = jax.lax.with_sharding_constraint(shared, data_sharding.replicated)
    return shared._replace(**jax.lax.with_sharding_constraint(by_row, data_sharding.row_sharding))
