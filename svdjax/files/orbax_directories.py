"""Orbax checkpoints: read whatever devices saved them, and copied with some arrays replaced."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from svdjax.inputs.strings import format_values

_TREE = "_METADATA"


def is_checkpoint(directory: Path) -> bool:
    """Whether the directory is a saved tree, or one step of a `CheckpointManager`."""
    return (directory / _TREE).is_file() or (directory / "_CHECKPOINT_METADATA").is_file()


def _find_tree_directory(directory: Path) -> Path:
    if (directory / _TREE).is_file():
        return directory
    result = [file.parent for depth in (1, 2, 3) for file in directory.glob("*/" * depth + _TREE)]
    if len(result) == 1 and is_checkpoint(directory):
        return result[0]
    inside = f" Name one of those inside it: {', '.join(map(str, sorted(result)[:8]))}."
    raise ValueError(f"{directory} is not one Orbax checkpoint.{inside if result else ''}")


def _list_array_names(directory: Path) -> list[str]:
    entries = json.loads((directory / _TREE).read_bytes())["tree_metadata"].values()
    return [
        ".".join(str(part["key"]) for part in entry["key_metadata"])
        for entry in entries
        if entry["value_metadata"]["value_type"] in ("jax.Array", "np.ndarray", "scalar")
    ]


def _open_array(directory: Path, name: str) -> Any:
    import tensorstore

    store: dict[str, Any] = {"driver": "file", "path": f"{directory / name}/"}
    if (directory / "manifest.ocdbt").exists():
        base = {"driver": "file", "path": f"{directory}/"}
        store = {"driver": "ocdbt", "base": base, "path": f"{name}/"}
    zarr3 = json.loads((directory / _TREE).read_bytes()).get("use_zarr3")
    spec = {"driver": "zarr3" if zarr3 else "zarr", "kvstore": store}
    return tensorstore.open({**spec, "store_data_equal_to_fill_value": True}, open=True).result()


def read(directory: Path) -> dict[str, Any]:
    """The leaves as NumPy arrays, under the dotted names that Orbax stores them by."""
    import jax
    import orbax.checkpoint as ocp

    source = _find_tree_directory(directory).resolve()
    try:
        with ocp.Checkpointer(handler := ocp.PyTreeCheckpointHandler()) as checkpointer:
            # Orbax reads in parallel, and after a failure the other reads print tracebacks.
            for name in _list_array_names(source):
                _open_array(source, name).read().result()
            on_host = jax.tree.map(
                lambda leaf: ocp.RestoreArgs(np.ndarray if hasattr(leaf, "dtype") else None),
                handler.metadata(source).tree,
            )
            tree = checkpointer.restore(source, restore_args=on_host)
    except Exception as error:  # Orbax wraps a failed read in a bare Exception.
        raise ValueError(f"Orbax cannot read {directory} ({str(error)[:300]}).") from error
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(keys, simple=True, separator="."): leaf for keys, leaf in leaves}


def write(source: Path, target: Path, changed: Mapping[str, np.ndarray]) -> None:
    """Copies the directory and rewrites the changed arrays in the copy.

    Saving the tree afresh would lose its shardings, its custom metadata and the types of its
    leaves, since it was read without the program and the devices that made it.
    """
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    for name, array in changed.items():
        try:
            _open_array(_find_tree_directory(target).resolve(), name).write(array).result()
        except ValueError as error:  # As tensorstore reports a full disk.
            raise OSError(str(error)) from error
    written = read(target)
    if lost := [name for name in changed if not np.array_equal(written[name], changed[name])]:
        raise ValueError(f"This version of Orbax does not read back the new {format_values(lost)}.")
