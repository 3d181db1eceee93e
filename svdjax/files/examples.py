"""Features and labels from files, aligned row by row."""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from svdjax.files.alignment import align_rows
from svdjax.files.joins import attach_ids, join_labels, join_votes, take_rows
from svdjax.files.labels import read_labels, transpose_matlab_labels
from svdjax.files.reader import Reader
from svdjax.files.sources import PathLike, Source
from svdjax.files.tables import TableFile
from svdjax.inputs import leakage, parsing, tables
from svdjax.inputs.labels import Labels
from svdjax.inputs.strings import normalize_text

type Form = Literal["any", "numbers", "raw", "identifiers"]


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """n labelled rows, in the order of the features.

    Attributes:
        inputs: The features as they were read: an array [n, d], or an Arrow table.
        labels: The labels or the votes.
        row_numbers: [n], each row's index in the features' file.
        is_empty: For each row of that file, whether it has no cell.
        details: Columns [n] of text that describe the rows: "id" if there are ids, and `show`.
        earlier_layers: The features [n, d] of any other files.
        weights: [n], if a source was given.
        groups: [n], if a column was named.
        probabilities: [n, c] from each source of those, with its columns' names if it has any.
        label_file: The labels' table, unless it holds only a row for each vote.
        label_rows: For each row of that table, its index among the n rows, or -1.
        form: As in `read_examples`.
    """

    inputs: np.ndarray | pa.Table
    labels: Labels
    row_numbers: np.ndarray
    is_empty: np.ndarray
    details: dict[str, np.ndarray]
    earlier_layers: list[np.ndarray]
    weights: np.ndarray | None
    groups: np.ndarray | None
    probabilities: list[tuple[np.ndarray, tuple[str, ...] | None]]
    label_file: TableFile | None
    label_rows: np.ndarray
    form: Form

    @functools.cached_property
    def features(self) -> Any:
        """[n, d], memory-mapped from an .npy file; or a table with text or missing values."""
        if self.form == "raw" and isinstance(self.inputs, pa.Table):
            return np.column_stack(self.inputs.columns)
        is_mixed = isinstance(self.inputs, pa.Table) and not all(
            map(_is_numeric, self.inputs.columns)
        )
        return self.inputs if is_mixed and self.form == "any" else to_matrix(self.inputs)

    @property
    def layers(self) -> list[Any]:
        """The features of every file."""
        return [*self.earlier_layers, self.features]

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """The columns of the features, if they came from a table."""
        return _get_column_names(self.inputs)

    def get_label_column(self, name: str) -> np.ndarray:
        """[n] strings from a column of `label_file`."""
        assert self.label_file
        cells = np.full(len(self.row_numbers), "", object)
        lines = np.flatnonzero(self.label_rows >= 0)
        cells[self.label_rows[lines[::-1]]] = self.label_file.get_text(name)[lines[::-1]]
        return cells


def read_examples(
    features: PathLike | Sequence[PathLike],
    labels: PathLike,
    *,
    weights: PathLike | None = None,
    ids: PathLike | None = None,
    id_column: str | None = None,
    separator: str = "",
    show: Sequence[str] = (),
    columns: Sequence[str] | None = None,
    groups: str | None = None,
    where: Sequence[str] = (),
    form: Form = "any",
    votes: bool = False,
    annotator: str | None = None,
    probabilities: Sequence[PathLike] = (),
) -> Examples:
    """Reads features and labels, each from PATH or PATH:NAME, and joins them on ids if both have.

    Args:
        features: One source, or one for each layer with the head's inputs last.
        labels: Indices, names, candidate sets or votes.
        weights: A number for each row.
        ids: The ids of the features' rows, for a format that cannot hold them.
        id_column: The name of the ids in every table, if it is not "id".
        separator: What stands between the candidates in a cell, such as "|".
        show: Further columns of either table to return in `details`.
        columns: The columns to take from a table of the head's inputs, in this order.
        groups: A column of either table that names each row's group.
        where: Conditions COLUMN=VALUE that a row must meet to be kept.
        form: With "numbers", a table's text or missing values are an error. With "raw", `features`
            names columns of texts or paths, which come back as strings [n, k]. With "identifiers",
            its columns only identify the rows.
        votes: Whether the labels are votes, where that does not show.
        annotator: The column of annotators, in a table with a row for each vote.
        probabilities: Other models' probabilities for the same rows.
    """
    *earlier, last = [features] if isinstance(features, str | os.PathLike) else features
    reserved = [*(condition.partition("=")[0] for condition in where), *filter(None, [groups])]
    reader = Reader(id_column, [*reserved, *show, annotator, Source.parse(labels).name])
    given, label_keys, has_vote_rows = read_labels(reader, labels, separator, votes, annotator)
    weighted = None if weights is None else reader.read_weights(weights)
    row_ids = None if ids is None else reader.read_names(ids, "ids")
    reader.reserve(last, reserved)
    if form in ("raw", "identifiers"):
        result = (reader.read_inputs if form == "raw" else reader.read_identifiers)(last)
    else:
        result = reader.read_features(last, columns, given.names)
    keys = attach_ids(result.keys, row_ids)
    if isinstance(result.values, pa.Table):
        leakage.check_totals(result.values[: keys.row_count - keys.is_empty[::-1].argmin()])
    if id_column and keys.ids is None:
        raise ValueError(f"{keys.source} has no {id_column!r}; give its rows' ids with --ids.")
    given, label_keys = transpose_matlab_labels(given, label_keys, keys.row_count)
    if has_vote_rows:
        join = join_votes(reader, result._replace(keys=keys), label_keys, where)
    else:
        join = join_labels(reader, keys, given, label_keys, where)
        is_reordered = (np.diff(join.label_rows[join.label_rows >= 0]) < 0).any()
        if weighted and weighted.keys.ids is None and is_reordered:
            raise ValueError(f"{weighted.keys.source} needs ids too, as the labels were reordered.")
    # A separate table of votes says little about a row.
    has_label_table = not has_vote_rows or keys.source.path == label_keys.source.path
    label_file = reader.open(labels)[1] if has_label_table else None

    def read_column(name: str) -> tuple[str, np.ndarray]:
        source, file, name = reader.find_column([labels, last] if label_file else [last], name)
        return name, join.take(file.get_text(name), reader.read_keys(source, file, file.row_count))

    def read_matrix(source: PathLike, *, same_order: bool = False) -> tuple[np.ndarray, Any]:
        values, own = reader.read_features(source)
        if same_order and (np.diff(align_rows(keys, own)[join.rows]) < 0).any():
            raise ValueError(f"{own.source} and {keys.source} must have the same rows.")
        return to_matrix(join.take(values, own)), _get_column_names(values)

    inputs = take_rows(result.values, join.rows)
    given = given.move_rows(join.label_rows, len(join.rows))
    if form == "numbers":
        to_matrix(inputs)  # It names any cell that is no number.
    elif isinstance(inputs, pa.Table) and form == "any":
        leakage.check_table(inputs, given.values)
    details = {} if join.keys.ids is None else {"id": np.asarray(join.keys.ids)[join.rows]}
    return Examples(
        inputs=inputs,
        labels=given,
        row_numbers=join.rows,
        is_empty=keys.is_empty,
        details=details | dict(map(read_column, show)),
        earlier_layers=[read_matrix(source, same_order=True)[0] for source in earlier],
        weights=None if weighted is None else join.take(*weighted),
        groups=np.frompyfunc(normalize_text, 1, 1)(read_column(groups)[1]) if groups else None,
        probabilities=list(map(read_matrix, probabilities)),
        label_file=label_file if isinstance(label_file, TableFile) else None,
        label_rows=join.label_rows,
        form=form,
    )


def read_features(
    features: PathLike,
    *,
    ids: PathLike | None = None,
    id_column: str | None = None,
    columns: Sequence[str] | None = None,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Features [n, d] alone, and their ids if any. The options are those of `read_examples`."""
    reader = Reader(id_column)
    row_ids = None if ids is None else reader.read_names(ids, "ids")
    values, keys = reader.read_features(features, columns)
    keys, rows = attach_ids(keys, row_ids), np.flatnonzero(~keys.is_empty)
    return to_matrix(take_rows(values, rows)), None if keys.ids is None else np.asarray(keys.ids)[
        rows
    ]


def _is_numeric(column: parsing.Column) -> bool:
    if tables.is_categorical_type(column.type) or tables.is_image_type(column.type):
        return False
    if column.null_count or not pa.types.is_floating(column.type):
        return not column.null_count
    return not math.isnan(pc.sum(column).as_py())


def to_matrix(values: np.ndarray | pa.Table) -> np.ndarray:
    """[n, d] finite numbers, with a table's columns side by side."""
    if isinstance(values, np.ndarray):
        return values
    named = list(zip(values.column_names, values.columns, strict=True))
    heads = [parsing.parse_vectors(name, column[:1]) for name, column in named]
    ends = np.cumsum([head.shape[1] for head in heads])
    pa.default_memory_pool().release_unused()
    # Filling contiguous columns one at a time needs no second copy.
    matrix = np.empty((len(values), ends[-1]), np.result_type(*heads), order="F")
    for (name, column), head, end in zip(named, heads, ends, strict=True):
        matrix[:, end - head.shape[1] : end] = parsing.parse_vectors(name, column)
    return matrix


def _get_column_names(values: np.ndarray | pa.Table) -> tuple[str, ...] | None:
    return tuple(values.column_names) if isinstance(values, pa.Table) else None
