"""A fitted head as an .npz file of plain arrays, with a format version and its class names."""

import dataclasses
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from svdjax.files.arrays import ArrayFile, read_npz
from svdjax.files.outputs import write_atomically
from svdjax.files.sources import PathLike, validate_suffix
from svdjax.inputs.schema import Schema, VectorField

if TYPE_CHECKING:
    from svdjax.fit.head import Head

FORMAT_VERSION = 4
"""The newest. A head gets the oldest that holds it: 2 adds a lift, 3 an encoding, and 4 a task."""


class SavedHead(NamedTuple):
    """A head, the name of each of its classes, and of its input columns if they had names."""

    head: "Head"
    class_names: tuple[str, ...]
    feature_names: tuple[str, ...] | None


def write_head(
    path: PathLike,
    head: "Head",
    *,
    class_names: Sequence[object] | None = None,
    feature_names: Sequence[str] | None = None,
    overwrite: bool = False,
) -> None:
    """Saves a `Head`, such as `fit_head` returns. Unnamed classes are called "0", "1", ..."""
    names, encoding = head.classes if class_names is None else class_names, head.encoding
    version = 3 if encoding and not encoding.is_identity else 2 if head.lift else 1
    arrays: dict[str, Any] = {
        "format_version": np.int64(version),
        "kernel": np.asarray(head.kernel),
        "bias": np.asarray(head.bias),
        "class_names": np.array([str(name) for name in names]),
    }
    if head.task != "classification":
        arrays |= {"format_version": np.int64(4), "task": np.array(head.task)}
    if head.names:
        arrays["names"] = np.array(json.dumps(head.names, default=str))
    if encoding:
        arrays["encoding"], feature_names = np.array(encoding.to_json()), encoding.names
    if feature_names is not None:
        arrays["feature_names"] = np.array([str(name) for name in feature_names])
    if head.lift:
        from svdjax.files import lifts

        arrays |= lifts.to_arrays(head.lift)
    _check_arrays(arrays, "The head")
    with write_atomically(path, [".npz"], overwrite=overwrite) as temporary:
        np.savez(temporary, **arrays)


def read_head(path: PathLike) -> SavedHead:
    """Reads what `write_head` or `svdjax fit` saved."""
    from svdjax.files import lifts
    from svdjax.fit.head import Head
    from svdjax.fit.tasks.heads import HEAD_TYPES

    path = Path(path).expanduser()
    validate_suffix(path, (".npz",))
    if "format_version" not in ArrayFile(path).names:
        raise ValueError(f"{path} is not a head saved by svdjax: it has no format_version.")
    arrays = read_npz(path)
    if (version := arrays["format_version"].tolist()) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"{path} has format version {version}, but this svdjax reads up to "
            f"{FORMAT_VERSION}. Upgrade svdjax."
        )
    _check_arrays(arrays, str(path))
    features = tuple(arrays["feature_names"].tolist()) if "feature_names" in arrays else None
    head = Head(arrays["kernel"], arrays["bias"])
    if version == 2 or any(name.startswith("lift_") for name in arrays):
        head = lifts.from_arrays(head, arrays, version, str(path))
    try:
        if version == 4:
            head = HEAD_TYPES[arrays["task"].item()](head.kernel, head.bias)
        if "names" in arrays:
            head = dataclasses.replace(head, names=tuple(json.loads(arrays["names"].item())))
        if version == 3 or "encoding" in arrays:
            head = dataclasses.replace(head, encoding=Schema.from_json(arrays["encoding"].item()))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"The task, the names or the encoding in {path} are damaged ({error})."
        ) from None
    return SavedHead(head, tuple(arrays["class_names"].tolist()), features)


def load_head(path: PathLike, *, embed: PathLike | None = None) -> "Head":
    """A saved head, which predicts class names from the same raw inputs as its fit.

    Args:
        path: The .npz file from `svdjax fit` or `svdjax.files.write_head`.
        embed: The directory of the head's encoder, if that has moved.
    """
    head, class_names, feature_names = read_head(path)
    # `head.names` keeps the labels' types, unless other class names were saved.
    is_typed = tuple(map(str, head.names or ())) == class_names
    names, schema = head.names if is_typed else class_names, head.encoding
    # Labels that were integers come back as integers.
    if not is_typed and all(re.fullmatch(r"0|-?[1-9]\d*", name) for name in class_names):
        integers = tuple(map(int, class_names))
        names = None if integers == tuple(range(len(integers))) else integers
    if feature_names and not schema:
        schema = Schema(tuple(VectorField(name, None) for name in feature_names))
    if embed is not None:
        if not (schema and schema.embedded_fields):
            raise ValueError(f"{path} was fitted without embed, so it takes none.")
        schema = schema.relocate_model(str(embed))
    return dataclasses.replace(head, names=names, encoding=schema)


def _check_arrays(arrays: dict[str, Any], source: str) -> None:
    if missing := [n for n in ("kernel", "bias", "class_names") if n not in arrays]:
        raise ValueError(f"{source} lacks {', '.join(missing)}.")
    kernel, bias, names = arrays["kernel"], arrays["bias"], arrays["class_names"]
    if kernel.ndim != 2 or not kernel.shape[1:] == bias.shape == names.shape:
        raise ValueError(
            f"{source} must have a kernel [d, c], a bias [c] and c class names, but has "
            f"{kernel.shape}, {bias.shape} and {names.shape}."
        )
    if not (np.isfinite(kernel).all() and np.isfinite(bias).all()):
        raise ValueError(f"{source} holds NaN or inf.")
