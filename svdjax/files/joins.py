"""Choosing the rows of the features, and joining labels, votes and other columns to them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from svdjax.files import fingerprints
from svdjax.files.alignment import RowKeys, align_rows, find_ids, normalize_ids
from svdjax.files.reader import Features, Reader
from svdjax.files.sources import PathLike
from svdjax.inputs import parsing
from svdjax.inputs.labels import Labels
from svdjax.inputs.strings import format_values, match_names


class Join(NamedTuple):
    """n rows of the features' file.

    Attributes:
        keys: Of all rows of that file.
        rows: [n], ascending.
        label_rows: For each row of the labels' file, its index among the n rows, or -1.
    """

    keys: RowKeys
    rows: np.ndarray
    label_rows: np.ndarray

    def take(self, values: Any, keys: RowKeys) -> Any:
        """The n rows of an array or a table that has these `keys`."""
        return take_rows(values, align_rows(self.keys, keys)[self.rows])


def join_labels(
    reader: Reader, keys: RowKeys, labels: Labels, label_keys: RowKeys, where: Sequence[str]
) -> Join:
    """The rows that meet the conditions, less those that are empty and have no label."""
    indices = align_rows(keys, label_keys)
    if keys.ids is None and label_keys.ids is not None:
        keys = keys._replace(ids=label_keys.ids.take(indices.clip(0)))
    has_label = np.bincount(labels.rows, minlength=labels.row_count + 1)[indices] > 0
    is_selected = select_rows(reader, [label_keys.source.path, keys.source.path], where, keys)
    rows = np.flatnonzero(is_selected & (has_label | ~keys.is_empty))
    return Join(keys, rows, invert_indices(indices[rows], labels.row_count))


def join_votes(
    reader: Reader, features: Features, vote_keys: RowKeys, where: Sequence[str]
) -> Join:
    """For a table with a row for each vote. A condition on one of its columns selects votes."""
    keys, first = features.keys, _find_first_occurrences(features, vote_keys)
    targets = (
        first if keys.source.path == vote_keys.source.path else _find_voted_rows(keys, vote_keys)
    )
    paths = vote_keys.source.path, keys.source.path
    on_votes = [
        c for c in where if reader.find_column(paths, c.partition("=")[0])[0].path == paths[0]
    ]
    targets = np.where(select_rows(reader, paths, on_votes, vote_keys), targets, -1)
    is_selected = select_rows(reader, paths, [c for c in where if c not in on_votes], keys)
    is_selected &= (first == np.arange(keys.row_count)) & ~keys.is_empty
    rows = np.flatnonzero(is_selected)
    rows = np.intersect1d(rows, targets) if on_votes else rows
    return Join(keys, rows, invert_indices(rows, keys.row_count + 1)[targets])


def _find_first_occurrences(features: Features, vote_keys: RowKeys) -> np.ndarray:
    """For each row of the features, the first with its id; or in the votes' file, its content."""
    (values, keys), rows = features, np.arange(features.keys.row_count)
    first = rows if keys.ids is None else find_ids(keys.ids, keys.ids)
    by_content = keys.ids is None and keys.source.path == vote_keys.source.path
    if not by_content and (first == rows).all():
        return first
    digests = pa.array(fingerprints.hash_rows(values, rows))
    equal = np.asarray(pc.index_in(digests, digests))
    if keys.ids is not None and (differs := equal[first] != equal).any():
        raise ValueError(
            f"The rows of {keys.source} with the id {keys.ids[differs.argmax()].as_py()!r} differ "
            f"in their features. Name only the item's own columns, as '{keys.source.path}:a,b,c*'."
        )
    return equal if by_content else first


def _find_voted_rows(keys: RowKeys, vote_keys: RowKeys) -> np.ndarray:
    """The row of the features that each vote is for. As labels may, votes may have further ids."""
    if vote_keys.ids is None:
        raise ValueError(f"{vote_keys.source.path} needs a column of ids. Name it with --id.")
    numbers = parsing.parse_text("", pa.array(np.arange(keys.row_count)))
    targets = find_ids(vote_keys.ids, numbers if keys.ids is None else keys.ids)
    unknown = vote_keys.ids.filter((targets < 0) & ~vote_keys.is_empty).unique().to_pylist()
    if unknown and (keys.ids is None or (targets < 0).all()):
        advice = " Without ids the rows count from 0; give theirs with --ids." * (keys.ids is None)
        raise ValueError(
            f"{keys.source} has no rows {format_values(unknown, 3)} to vote on.{advice}"
        )
    return targets


def attach_ids(keys: RowKeys, ids: parsing.Column | None) -> RowKeys:
    """With the ids of the non-empty rows from another source."""
    if ids is None:
        return keys
    if len(ids) != (row_count := np.count_nonzero(~keys.is_empty)):
        raise ValueError(
            f"{keys.source} has {row_count:,} rows, but {len(ids):,} ids are given for them."
        )
    return keys._replace(
        ids=ids.take(pa.array((~keys.is_empty).cumsum() - 1, mask=keys.is_empty)).fill_null("")
    )


def select_rows(
    reader: Reader, sources: Sequence[PathLike], where: Sequence[str], keys: RowKeys
) -> np.ndarray:
    """[n], whether each row of `keys` meets every condition COLUMN=VALUE."""
    is_selected = np.ones(keys.row_count, bool)
    for name, _, value in (condition.partition("=") for condition in where):
        source, file, name = reader.find_column(sources, name)
        codes, values = parsing.factorize(normalize_ids(file.get_names(name)))
        indices = align_rows(keys, reader.read_keys(source, file, file.row_count))
        is_selected &= (codes[indices] == match_names([value.strip()], values)[0]) & (indices >= 0)
        if not is_selected.any():
            raise ValueError(
                f"No row is left with {name}={value!r}. It has {format_values(values)}."
            )
    return is_selected


def take_rows(values: Any, rows: np.ndarray) -> Any:
    """Those rows of an array or an Arrow table. If they are all of them, nothing is copied."""
    if np.array_equal(rows, np.arange(len(values))):
        return values
    return values.take(rows) if isinstance(values, pa.Table) else values[rows]


def invert_indices(indices: np.ndarray, size: int) -> np.ndarray:
    """[size], the position of each number among the distinct `indices`, or -1."""
    inverse, positions = np.full(size, -1), np.flatnonzero(indices >= 0)
    inverse[indices[positions]] = positions
    return inverse
