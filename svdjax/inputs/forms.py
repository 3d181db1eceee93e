"""Telling numeric features from raw inputs, without importing Arrow."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from svdjax.inputs import images


def match_columns(values: Any, reference: Any, name: str) -> Any:
    """Returns a data frame with its columns in the order of another. Anything else is unchanged."""
    if not (hasattr(values, "columns") and hasattr(reference, "columns")):
        return values
    if set(values.columns) != set(columns := list(reference.columns)):
        raise ValueError(f"{name} must have the columns {columns}, not {list(values.columns)}.")
    return values[columns]


def is_table(data: Any) -> bool:
    """Whether `data` has named columns: a data frame, a `datasets.Dataset`, a dict or records."""
    is_records = isinstance(data, list | tuple) and bool(data) and isinstance(data[0], Mapping)
    has_columns = hasattr(data, "columns") or hasattr(data, "column_names")
    return has_columns or is_records or isinstance(data, Mapping)


def is_dataset_column(data: Any) -> bool:
    """Whether `data` is a `datasets.Column`."""
    return hasattr(data, "column_name") and hasattr(data, "source")


def is_numeric(data: Any) -> bool:
    """Whether `data` is meant as a matrix of numbers, and not as a table, texts or images."""
    if hasattr(data, "toarray"):
        return True
    if is_table(data) or hasattr(data, "to_pylist"):
        return False
    if shape := getattr(data, "shape", ()):
        if len(shape) > 1:
            return len(shape) == 2 or data.dtype != np.uint8
        return np.asarray(data[:1]).dtype.kind not in "OUT"
    cells = data[:1000] if isinstance(data, list | tuple) or is_dataset_column(data) else [data]
    return not any(isinstance(cell, str) or images.is_image(cell) for cell in cells)
