"""Safetensors files: memory-mapped, and copied byte for byte with some tensors replaced.

The library checks the file, but its NumPy interface lacks the 8-bit types, and saving through it
would load every tensor and reorder the header.
"""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

_DTYPES: dict[str, Any] = {
    "BOOL": bool,
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
}


def _read_layout(path: Path) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and each tensor's entry in the header."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    return 8 + size, header


def read(path: Path) -> dict[str, np.ndarray]:
    """The tensors by name, read-only. One of a type that NumPy lacks comes as its bytes."""
    import ml_dtypes  # noqa: F401  It teaches NumPy the narrow floats, and is slow to load.

    try:
        with safetensors.safe_open(path, framework="numpy"):
            pass
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or not a safetensors file ({error}).") from error
    start, header = _read_layout(path)
    data, tensors = np.asarray(np.memmap(path, np.uint8, "r"))[start:], {}
    for name, entry in header.items():
        raw, dtype = data[slice(*entry["data_offsets"])], _DTYPES.get(entry["dtype"])
        tensors[name] = raw if dtype is None else raw.view(dtype).reshape(entry["shape"])
    return tensors


def write(source: Path, target: Path, changed: Mapping[str, np.ndarray]) -> None:
    """Copies the file and overwrites the changed tensors in the copy."""
    start, header = _read_layout(source)
    shutil.copyfile(source, target)
    with target.open("r+b") as file:
        for name, array in changed.items():
            file.seek(start + header[name]["data_offsets"][0])
            file.write(array.tobytes())
