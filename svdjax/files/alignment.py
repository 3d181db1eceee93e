"""Aligning the rows of two files: by id if both have ids, and otherwise by position."""

from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from svdjax.files.delimited import HEADER_HINT
from svdjax.files.sources import Source
from svdjax.files.tables import INDEX
from svdjax.inputs.parsing import Column
from svdjax.inputs.strings import format_values


class RowKeys(NamedTuple):
    """What identifies the n rows of a source.

    Attributes:
        source: For errors.
        is_empty: [n], whether a row has no cell at all.
        ids: [n] strings.
        frame_index: [n] strings. It may have been reset, so it is checked and never joined on.
    """

    source: Source
    is_empty: np.ndarray
    ids: Column | None = None
    frame_index: Column | None = None

    @property
    def row_count(self) -> int:
        """n."""
        return len(self.is_empty)


def find_ids(ids: Column, known: Column) -> np.ndarray:
    """The index of the first occurrence of each of `ids` in `known`, or -1."""
    indices = pc.index_in(normalize_ids(ids), normalize_ids(known))
    return np.asarray(indices.fill_null(-1))


def normalize_ids(ids: Column) -> Column:
    """With 1 for 1.0, which a data frame writes in a column of integers with missing values."""
    return pc.replace_substring_regex(ids, r"^(-?\d+)\.0$", r"\1")


def align_rows(features: RowKeys, other: RowKeys) -> np.ndarray:
    """For each row of `features`, its index in `other`; or -1 for an empty row that has none."""
    if features.source.path == other.source.path and features.row_count == other.row_count:
        return np.arange(features.row_count)
    if features.ids is not None and other.ids is not None:
        return _join_on_ids(features, other)
    indices = np.arange(features.row_count)
    is_equal_without_empty = (~features.is_empty).sum() == (~other.is_empty).sum()
    if features.row_count == other.row_count:
        if is_equal_without_empty and (features.is_empty != other.is_empty).any():
            raise ValueError(
                f"{features.source} and {other.source} have empty rows at other indices, so the "
                "rows could match in two ways. Give both ids, or delete the rows that hold nothing."
            )
    else:
        if not is_equal_without_empty:
            raise ValueError(
                f"{features.source} has {features.row_count:,} rows, but {other.source} has "
                f"{other.row_count:,}. Without ids in both, they need the same rows in the same "
                f"order. {HEADER_HINT}"
            )
        indices[features.is_empty] = -1
        indices[~features.is_empty] = np.flatnonzero(~other.is_empty)
    actual, reference, rows = features.frame_index, other.frame_index, np.flatnonzero(indices >= 0)
    has_indices = actual is not None and reference is not None
    if has_indices and not np.array_equal(
        np.asarray(actual)[rows], np.asarray(reference)[indices[rows]]
    ):
        raise ValueError(
            f"{features.source} and {other.source} have different index columns. Pass --id {INDEX} "
            "to join on them, or save the files without them to match by position."
        )
    if other.ids is not None and _are_shuffled_row_numbers(other.ids.filter(~other.is_empty)):
        raise ValueError(
            f"The ids in {other.source} are row numbers out of order, and {features.source} has no "
            "ids to join on. Sort by id, or give the ids of the features' rows with --ids; that "
            f"is --ids {other.source.path} if both files are in the same order."
        )
    return indices


def _join_on_ids(features: RowKeys, other: RowKeys) -> np.ndarray:
    assert features.ids is not None and other.ids is not None
    if np.array_equal(features.ids, other.ids):
        return np.arange(features.row_count)
    for ids, keys in (features.ids, features), (other.ids, other):
        if (is_missing := np.asarray(pc.equal(ids, "")) & ~keys.is_empty).any():
            raise ValueError(f"{keys.source} has no id at row index {is_missing.argmax()}.")
        if (is_repeated := (find_ids(ids, ids) != np.arange(len(ids))) & ~keys.is_empty).any():
            repeated = format_values(ids.filter(is_repeated).unique().to_pylist(), 3)
            raise ValueError(f"{keys.source} has several rows with the same id: {repeated}.")
    indices = find_ids(features.ids, other.ids)
    if missing := features.ids.filter((indices < 0) & ~features.is_empty).to_pylist():
        raise ValueError(
            f"{other.source} has no row for {len(missing):,} ids of {features.source}: "
            f"{format_values(missing, 3)}. It has {format_values(other.ids.to_pylist(), 3)}."
        )
    return np.where(features.is_empty, -1, indices)


def _are_shuffled_row_numbers(ids: Column) -> bool:
    if not pc.all(pc.match_substring_regex(ids, r"^\d{1,11}$")).as_py():
        return False
    numbers = np.asarray(ids.cast("int64"))
    expected = np.arange(len(ids)) + min(numbers.min(), 1)
    return np.array_equal(np.sort(numbers), expected) and not np.array_equal(numbers, expected)
