"""Checkpoints in Orbax, safetensors, Hugging Face and .npz form, written back as they came."""

import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from svdjax.files import huggingface_directories, orbax_directories, safetensors_files
from svdjax.files.arrays import read_npz
from svdjax.files.outputs import check_disjoint, write_atomically
from svdjax.files.sources import PathLike, validate_suffix
from svdjax.inputs.strings import format_values


class Checkpoint(NamedTuple):
    """A checkpoint's arrays by name, as a flat tree that `repair` takes, and where it lies."""

    params: dict[str, Any]
    path: Path

    @property
    def suffixes(self) -> tuple[str, ...]:
        """What the name of a copy must end in; nothing for a directory."""
        return () if self.path.is_dir() else (self.path.suffix.lower(),)


def read_checkpoint(path: PathLike) -> Checkpoint:
    """Reads an Orbax or `save_pretrained` directory, a .safetensors file or an .npz file."""
    path = Path(path).expanduser()
    if path.is_dir():
        return Checkpoint(_get_directory_format(path).read(path), path)
    if validate_suffix(path, (".safetensors", ".npz")) == ".safetensors":
        return Checkpoint(safetensors_files.read(path), path)
    import ml_dtypes  # It is slow to load.

    # NumPy saves bfloat16 as two bytes of no type.
    arrays = read_npz(path).items()
    return Checkpoint(
        {name: a.view(ml_dtypes.bfloat16) if a.dtype == "V2" else a for name, a in arrays}, path
    )


def write_checkpoint(
    path: PathLike, params: Mapping[str, Any], *, like: Checkpoint, overwrite: bool = False
) -> None:
    """Writes a copy of `like` that holds `params`. All else in it stays as it is.

    Args:
        path: Where to write, in the same format.
        params: `like.params` with some arrays replaced by others of the same shape and dtype.
        like: The checkpoint that was read, which is never overwritten.
        overwrite: Whether to replace an existing checkpoint at `path`.
    """
    if differing := params.keys() ^ like.params.keys():
        raise ValueError(f"params and {like.path} differ in the names {format_values(differing)}.")
    changed = {name: np.asarray(a) for name, a in params.items() if a is not like.params[name]}
    for name, new in changed.items():
        old = np.asarray(like.params[name])
        if (new.shape, new.dtype) != (old.shape, old.dtype):
            raise ValueError(
                f"{name!r} must stay {old.dtype} {old.shape}, but is {new.dtype} {new.shape}."
            )
    check_disjoint([Path(path)], [like.path])
    if not like.suffixes:
        huggingface_directories.check_replaceable(Path(path).expanduser(), like.path)
    write = safetensors_files.write if like.suffixes else _get_directory_format(like.path).write
    with write_atomically(path, like.suffixes, overwrite=overwrite) as partial:
        (_write_npz if ".npz" in like.suffixes else write)(like.path, partial, changed)


def _get_directory_format(directory: Path) -> ModuleType:
    return (
        huggingface_directories
        if huggingface_directories.is_model(directory)
        else orbax_directories
    )


def _write_npz(source: Path, target: Path, changed: Mapping[str, np.ndarray]) -> None:
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        new.comment = old.comment
        for member in old.infolist():
            name = member.filename.removesuffix(".npy")
            with old.open(member) as before, new.open(member, "w", force_zip64=True) as after:
                if name in changed:
                    np.lib.format.write_array(after, changed[name], allow_pickle=False)
                else:
                    shutil.copyfileobj(before, after)
