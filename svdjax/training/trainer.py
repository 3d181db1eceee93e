"""Trains a Flax module with any loss on every device present."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import flax.core
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from tqdm.auto import tqdm

from svdjax.arrays import checks
from svdjax.arrays.labels import validate_labels
from svdjax.arrays.types import PyTree
from svdjax.dynamics import DynamicsState, init_state
from svdjax.training import checkpoints, networks, objective
from svdjax.training.features import validate_inputs
from svdjax.training.recipe import Recipe
from svdjax.training.sharding import DataSharding, gather_from_processes
from svdjax.training.step import Data, TrainState, train_step


class Trained(NamedTuple):
    """The outcome of `train`, as NumPy arrays.

    Attributes:
        variables: The model's "params" and, if it has them, "batch_stats".
        weights: The loss's final state on this process's rows, or None if it has none. For PRODEN
            on candidate sets it has shape [n, c], and its argmax is the class it settled on.
        losses: The mean training loss of each epoch.
        dynamics: With `track_dynamics`, the state of `svdjax.dynamics` for this process's rows.
    """

    variables: dict[str, Any]
    weights: np.ndarray | None
    losses: np.ndarray
    dynamics: DynamicsState | None = None


def _validate_labels(labels: ArrayLike, n: int, c: int, recipe: Recipe) -> np.ndarray:
    """Returns class indices, boolean candidates or, for a custom loss, float32 soft labels."""
    given = np.asarray(validate_labels(np.asarray(labels), num_classes=c, rows=n)[0])
    if given.ndim == 1:
        return given
    if not isinstance(recipe.loss, str) and not np.isin(given, (0, 1)).all():
        return np.asarray(checks.validate_range(given, "labels", 0, ndim=2), np.float32)
    checks.check_candidates(given)
    return given != 0


def _describe_run(
    network: networks.Network, settings: dict[str, object], **arrays: PyTree
) -> dict[str, object]:
    """All that the result of a run depends on, the same in every process."""

    def compute_global_digest(tree: PyTree) -> str:
        own = np.frombuffer(checkpoints.compute_digest(tree).encode(), np.uint8)
        return checkpoints.compute_digest(gather_from_processes(own))

    # An option that is off is omitted, so that a run saved before the option existed still matches.
    optional = ("decay_all_parameters", "track_dynamics")
    return {
        "model": re.sub(r" at 0x\w+", "", network.describe_model()),
        **{name: value for name, value in settings.items() if name not in optional or value},
        "devices": jax.device_count(),
        **{name: compute_global_digest(tree) for name, tree in arrays.items()},
    }


def train(
    model: networks.Module,
    inputs: ArrayLike,
    labels: ArrayLike,
    recipe: Recipe | None = None,
    *,
    seed: int = 0,
    variables: Mapping[str, Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    save_every: int = 1,
    on_epoch: Callable[[int, dict[str, Any]], None] | None = None,
    track_dynamics: bool = False,
    progress: bool = True,
) -> Trained:
    """Trains `model` with the data held on the devices and each batch shared among them.

    Under `jax.distributed`, every process calls this with its own rows and otherwise the same
    arguments. The rows are shuffled and batch norm is taken across all of them, so the result is
    that of one device given all rows, up to rounding.

    Args:
        model: A Linen module whose `__call__(inputs, train)` returns logits [n, c], or an NNX
            module, which is left unchanged: see `merge_variables`.
        inputs: Shape [n, ...]. Images stay uint8.
        labels: Class indices [n], or candidate sets [n, c] with entries 0 or 1. A custom loss
            may also take soft labels [n, c].
        recipe: The loss, the optimiser and the number of epochs; by default `Recipe()`.
        seed: Of a Linen module's initial weights, the row order, dropout and augmentation.
        variables: Where to start, if not from random weights. They are left unchanged.
        checkpoint: A directory, shared by all processes. The same call resumes from it to the
            result of an uninterrupted run; a call with other data or settings is refused.
        save_every: Epochs between checkpoints. The last epoch is always saved.
        on_epoch: Called after each epoch with the number of epochs done and the variables.
        track_dynamics: Whether to update `svdjax.dynamics` in each step.
        progress: Whether to show a progress bar once the work has taken two seconds.

    Examples:
        >>> from svdjax.training import MLP
        >>> candidates = np.array([[1, 1, 0], [1, 0, 1], [0, 1, 0], [0, 0, 1]])
        >>> trained = train(MLP(3), np.eye(3)[[0, 0, 1, 2]], candidates)
        >>> trained.weights.argmax(axis=1).tolist()
        [0, 0, 1, 2]
    """
    recipe = recipe or Recipe()
    save_every = checks.validate_integer(save_every, "save_every", 1)
    seed = checks.validate_integer(seed, "seed", 0)
    rows = validate_inputs(inputs)
    if recipe.augment and rows.ndim != 4:
        raise ValueError(f"augment needs images [n, height, width, channels], got {rows.shape}.")
    network = networks.build_network(model)
    start = networks.init_variables(model, seed, rows[:1]) if variables is None else variables
    start = flax.core.unfreeze(dict(start))
    class_count = jax.eval_shape(network.compute_layers, start, rows[:1])["logits"].shape[-1]
    given = _validate_labels(labels, len(rows), class_count, recipe)
    if track_dynamics and given.dtype == np.float32:
        raise ValueError("track_dynamics needs class indices or candidate sets, not soft labels.")

    data_sharding = DataSharding.create(len(rows))
    row_indices = data_sharding.get_row_indices()
    batch = min(recipe.batch_size, len(row_indices))
    steps = len(row_indices) // batch
    on_devices = data_sharding.scatter(rows), data_sharding.scatter(given)
    optimizer, losses = recipe.optimizer(steps).init(start["params"]), np.zeros(recipe.epochs, "f4")
    state = data_sharding.replicate(TrainState(start, optimizer, None, np.int32(0), losses))
    weights = objective.init_loss_state(recipe, given, class_count)
    by_row = {
        "weights": weights,
        "dynamics": jax.device_get(init_state(len(rows), class_count)) if track_dynamics else None,
    }
    state = state._replace(**jax.tree.map(data_sharding.scatter, by_row))

    with contextlib.ExitStack() as stack:
        if checkpoint is not None:
            settings = vars(recipe) | {
                "loss": objective.describe_loss(recipe, given, class_count),
                "seed": seed,
                "track_dynamics": track_dynamics,
            }
            initial = variables if isinstance(network, networks.LinenNetwork) else start
            run = _describe_run(network, settings, inputs=rows, labels=given, start=initial)
            directory = Path(checkpoint).expanduser().resolve()
            manager = stack.enter_context(checkpoints.open_run(directory, run, start))
            state = checkpoints.resume(manager, state)
        epochs_done = int(state.step) // steps
        bar = tqdm(
            desc=recipe.loss if isinstance(recipe.loss, str) else "training",
            total=recipe.epochs * steps,
            initial=epochs_done * steps,
            unit="step",
            delay=2,
            disable=not progress or jax.process_index() > 0,
        )
        stack.enter_context(bar)
        for epoch in range(epochs_done + 1, recipe.epochs + 1):
            order = np.random.default_rng([seed, epoch]).permutation(row_indices)[: steps * batch]
            schedule = data_sharding.replicate((order.reshape(steps, batch), seed))
            data = Data(*on_devices, jax.tree.map(jnp.copy, state.weights), *schedule)
            # Not `lax.scan`: on a CPU a convolution's gradient is many times slower inside one.
            for _ in range(steps):
                state = train_step(network, recipe, data_sharding, state, data)
                bar.update()
            loss = np.array(state.losses)[epoch - 1]
            if not np.isfinite(loss):
                raise FloatingPointError(
                    f"The loss became {loss} in epoch {epoch}: lower the learning rate, now "
                    f"{recipe.learning_rate}, or scale the inputs."
                )
            bar.set_postfix(epoch=epoch, loss=loss, refresh=False)
            if checkpoint is not None and (epoch % save_every == 0 or epoch == recipe.epochs):
                checkpoints.save(manager, epoch, state)
            if on_epoch is not None:
                on_epoch(epoch, jax.tree.map(np.array, state.variables))

    weights, dynamics = jax.tree.map(
        data_sharding.gather_local_rows, (state.weights, state.dynamics)
    )
    final = jax.tree.map(np.array, state.variables)
    return Trained(final, weights, np.array(state.losses), dynamics)
