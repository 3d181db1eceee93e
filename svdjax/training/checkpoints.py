"""Orbax checkpoints in a directory that belongs to exactly one run."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import traverse_util
from jax.experimental import multihost_utils

from svdjax.arrays.types import PyTree
from svdjax.files.outputs import write_atomically
from svdjax.training.step import TrainState

_RECORD = "run.json"


def compute_digest(tree: PyTree) -> str:
    """A short name that changes with any shape, dtype or value in a tree of arrays."""
    total = hashlib.sha256()
    for leaf in map(np.ascontiguousarray, jax.tree.leaves(tree)):
        total.update(f"{leaf.dtype}{leaf.shape}".encode())
        total.update(leaf.view(np.uint8).data)
    return total.hexdigest()[:16]


def _create_manager(directory: Path, **options: Any) -> ocp.CheckpointManager:
    return ocp.CheckpointManager(
        directory / "epochs", options=ocp.CheckpointManagerOptions(**options)
    )


def open_run(directory: Path, run: dict[str, Any], variables: PyTree) -> ocp.CheckpointManager:
    """Starts or reopens the checkpoints of the run that `run` describes, and of no other."""
    leaves = traverse_util.flatten_dict(variables, sep="/")
    shapes = {name: [leaf.shape, str(leaf.dtype)] for name, leaf in leaves.items()}
    text = json.dumps({**run, "variables": shapes}, indent=1, default=float)
    if (directory / _RECORD).exists():
        saved = json.loads((directory / _RECORD).read_text(encoding="utf-8"))
        current = json.loads(text)
        if changed := [name for name in current | saved if saved.get(name) != current.get(name)]:
            raise ValueError(
                f"{directory} holds a run that differs in: {', '.join(changed)} (see its "
                f"{_RECORD}). Choose another directory, or delete that one to start again."
            )
    elif (directory / "epochs").exists():
        raise ValueError(
            f"{directory / 'epochs'} was not made by this trainer; choose another directory."
        )
    multihost_utils.sync_global_devices("every process has read the directory")
    if jax.process_index() == 0 and not (directory / _RECORD).exists():
        directory.mkdir(parents=True, exist_ok=True)
        with write_atomically(directory / _RECORD, [".json"], overwrite=True) as temporary:
            temporary.write_text(text, encoding="utf-8")
    return _create_manager(directory, max_to_keep=1, cleanup_tmp_directories=True)


def _split_items(state: TrainState, wrap: Any) -> ocp.args.Composite:
    """The variables are an item of their own, so that they can be read without the rest."""
    remainder = jax.tree.leaves(state._replace(variables=None))
    return ocp.args.Composite(variables=wrap(state.variables), rest=wrap(remainder))


def save(manager: ocp.CheckpointManager, epochs_done: int, state: TrainState) -> None:
    """Writes in the background. The previous checkpoint stays until this one is complete."""
    manager.save(epochs_done, args=_split_items(state, ocp.args.StandardSave))


def resume(manager: ocp.CheckpointManager, initial: TrainState) -> TrainState:
    """The latest saved state, sharded like `initial`, or `initial` itself if there is none."""
    if manager.latest_step() is None:
        return initial
    saved = manager.restore(
        manager.latest_step(), args=_split_items(initial, ocp.args.StandardRestore)
    )
    state = jax.tree.unflatten(jax.tree.structure(initial._replace(variables=None)), saved["rest"])
    return state._replace(variables=saved["variables"])


def load_checkpoint(directory: str | os.PathLike[str]) -> dict[str, Any]:
    """Reads the latest variables that `train` saved in `directory`, on whatever devices it ran."""
    directory = Path(directory).expanduser().resolve()
    missing = FileNotFoundError(
        f"{directory} holds no finished checkpoint of svdjax.training.train."
    )
    if not (directory / _RECORD).exists() or not (directory / "epochs").exists():
        raise missing
    shapes = json.loads((directory / _RECORD).read_text(encoding="utf-8"))["variables"]
    leaves = {name: np.empty(shape, dtype) for name, (shape, dtype) in shapes.items()}
    expected = ocp.args.StandardRestore(traverse_util.unflatten_dict(leaves, sep="/"))
    with _create_manager(directory, create=False) as manager:
        if manager.latest_step() is None:
            raise missing
        saved = manager.restore(manager.latest_step(), args=ocp.args.Composite(variables=expected))
    return saved["variables"]
