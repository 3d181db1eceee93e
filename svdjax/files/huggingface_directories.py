"""Reading a `save_pretrained` directory, sharded or not, and copying it with changes."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from svdjax.files import safetensors_files
from svdjax.files.sources import validate_suffix
from svdjax.inputs.strings import format_values

CONFIG, WHOLE, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pth?|ckpt|h5|msgpack|onnx|onnx_data|ot|gguf|tflite)(\.index.*\.json)?"
)


def is_model(directory: Path) -> bool:
    """Whether the directory has a configuration beside weights."""
    if not any((directory / name).is_file() for name in (CONFIG, f"adapter_{CONFIG}")):
        return False
    return any(_WEIGHTS.fullmatch(file.name) for file in directory.iterdir())


def read_json(path: Path) -> dict[str, Any]:
    """One of the directory's settings."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: it is no JSON object ({error}).") from error


def _list_shards(directory: Path) -> list[str]:
    if (directory / f"adapter_{CONFIG}").exists():
        raise ValueError(
            f"{directory} holds an adapter. Save model.merge_and_unload() in its place."
        )
    if (directory / WHOLE).exists():
        return [WHOLE]
    if not (directory / INDEX).exists():
        raise ValueError(
            f"{directory} has no {WHOLE}. Weights in a pickle can run code when read, so they are "
            "refused. If you trust them, load the model yourself and call save_pretrained."
        )
    indices = read_json(directory / INDEX).get("weight_map")
    names = sorted(set(map(str, indices.values()))) if isinstance(indices, dict) else []
    if not names or any(name != Path(name).name for name in names):
        raise ValueError(f"{directory / INDEX} is damaged: it must name files that lie beside it.")
    return names


def read(directory: Path) -> dict[str, np.ndarray]:
    """The tensors of all shards by name, memory-mapped."""
    tensors: dict[str, np.ndarray] = {}
    for name in _list_shards(directory):
        validate_suffix(directory / name, (".safetensors",))
        tensors |= safetensors_files.read(directory / name)
    return tensors


def _list_copied_files(directory: Path) -> list[str]:
    """The files of a copy. Other forms of the weights would be stale, and might get loaded."""
    shards = _list_shards(directory)
    others = (f.name for f in directory.iterdir() if f.is_file() and not _WEIGHTS.fullmatch(f.name))
    return [*shards, *[INDEX] * (shards != [WHOLE]), *others]


def write(source: Path, target: Path, changed: Mapping[str, np.ndarray]) -> None:
    """Copies the model's files, and overwrites the changed tensors in the copy."""
    target.mkdir()
    for name in _list_copied_files(source):
        if name.endswith(".safetensors"):
            own = changed.keys() & safetensors_files.read(source / name).keys()
            safetensors_files.write(source / name, target / name, {k: changed[k] for k in own})
        else:
            shutil.copyfile(source / name, target / name)


def check_replaceable(target: Path, source: Path) -> None:
    """Raises if `target` is a model's directory that holds more than a copy of `source` would."""
    if is_model(target):
        retained = _list_copied_files(source) if is_model(source) else []
        if lost := sorted({file.name for file in target.iterdir()} - set(retained)):
            raise FileExistsError(f"{target} holds {format_values(lost, 3)}, which would be lost.")
