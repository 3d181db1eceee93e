"""Labels as Python holds them, as class indices: names, missing values or lists of candidates."""

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from svdjax.inputs import forms
from svdjax.inputs.labels import ClassOrder, Labels, check_class_names
from svdjax.inputs.strings import fold_spelling, format_values


def parse_labels(values: Any) -> Labels | None:
    """None for an array of numbers with none missing, which holds indices or a matrix already."""
    if forms.is_dataset_column(values):
        if names := getattr(values.features, "names", None):
            labels = Labels.from_cells(values[:]).drop_names([-1]).reorder(range(len(names)))
            return labels._replace(names=tuple(names), order=ClassOrder.DECLARED)
        values = values[:]
    if hasattr(values, "to_pylist") and not hasattr(values, "column_names"):
        values = values.to_pylist()
    if not isinstance(values, list | tuple):
        if values is None or (hasattr(values, "sharding") and not _has_nan(values)):
            return None
        array = np.asarray(values)
        if array.ndim == 0 or array.dtype.kind not in "OUST":
            return Labels.from_cells(array.tolist()) if _has_nan(array) else None
        if array.ndim == 2 and array.shape[1] > 1 and not isinstance(values, np.ndarray):
            raise ValueError(
                "A table of labels must hold 0 and 1, with a column for each class. If its columns "
                "are annotators, pass svdjax.Votes.from_columns(labels)."
            )
        values = (array.astype(str) if array.dtype.kind == "S" else array).tolist()
    return None if _is_matrix(values) else Labels.from_cells(values)


def to_label_array(values: Any) -> Any:
    """For values on which `parse_labels` gives None. A column of lists becomes a matrix."""
    if values is None or hasattr(values, "sharding"):
        return values
    array = values if isinstance(values, np.ndarray) else np.asarray(values)
    return np.asarray(array.tolist()) if array.dtype == object else array


def is_numbered(labels: Labels) -> bool:
    """Whether every label is a number, and so an index. Anything else makes them all names."""
    return all(isinstance(name, numbers.Real) for name in labels.names)


def infer_classes(labels: Labels, verified: Labels | None, *, check: bool) -> tuple[Any, ...]:
    """The names, sorted unless their order is declared. A verified row may add a class."""
    names = list(labels.names)
    spellings = {fold_spelling(str(name)) for name in names}
    for name in set(verified.names if verified else ()) - set(names):
        if isinstance(name, numbers.Real) or fold_spelling(str(name)) in spellings:
            raise ValueError(
                f"verified has {name!r}, but the labels are {format_values(labels.names)}. Give "
                "each verified row's class as the labels spell it, and None for the rest."
            )
        names.append(name)
    if labels.order == ClassOrder.DECLARED:
        return tuple(names)
    names.sort(key=str)
    if check or len(names) < 2:
        check_class_names(list(map(str, names)), labels.row_count, labels.source)
    return tuple(names)


def order_by_class(values: Any, classes: Sequence[Any], parameter: str) -> Any:
    """A mapping from each class as a list in the order of `classes`. Anything else is unchanged."""
    if not hasattr(values, "keys"):  # A Series from value_counts() has keys too.
        return values
    mapping = dict(values)
    if differing := set(mapping) ^ set(classes):
        raise ValueError(
            f"{parameter} must have the same classes as the labels: {format_values(differing)}."
        )
    return [mapping[name] for name in classes]


def encode_labels(values: Any, classes: Any) -> np.ndarray:
    """Labels in any form as indices [n] or a matrix [n, c]. Numbers are indices already."""
    if (labels := parse_labels(values)) is None:
        return np.asarray(to_label_array(values))
    if is_numbered(labels):
        count = int(max(labels.names, default=0)) + 1 if classes is None else len(classes)
        return labels.reorder(range(count)).values
    if classes is None:
        raise ValueError("The labels are names, so pass class_names=fit.classes.")
    return labels.reorder(list(classes)).values


def _has_nan(array: Any) -> bool:
    return array.ndim == 1 and array.dtype.kind == "f" and bool((array != array).any())


def _is_matrix(cells: Sequence[Any]) -> bool:
    """Lists of one length are a matrix, unless they hold whole numbers above 1."""
    if not all(isinstance(cell, list | tuple | np.ndarray) for cell in cells):
        return False
    if len(lengths := set(map(len, cells))) > 1 or lengths == {1}:
        return False
    array = np.asarray(cells)
    return array.dtype.kind in "biuf" and not ((array > 1).any() and (array % 1 == 0).all())
