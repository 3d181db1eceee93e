"""`Reader`: opening each source once, and choosing its columns."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from svdjax.files.alignment import RowKeys
from svdjax.files.arrays import ArrayFile
from svdjax.files.sources import ARRAY_SUFFIXES, TABLE_SUFFIXES, PathLike, Source, validate_suffix
from svdjax.files.tables import INDEX, TableFile
from svdjax.inputs import parsing, tables
from svdjax.inputs.parsing import Column
from svdjax.inputs.schema import CategoricalField, EmbeddedField, Field, Schema
from svdjax.inputs.strings import format_values

type File = TableFile | ArrayFile

DEFAULT_NAMES = {
    "ids": ("id", "ids", "hitid"),
    "features": ("features", "embeddings", "x", "data"),
    "inputs": ("text", "sentence", "image", "path", "file_name"),
    "labels": ("label", "labels", "y", "partial_target"),
    "weights": ("weight", "weights", "sample_weight", "sample_weights"),
    "classes": ("class", "classes", "class_names", "name"),
    "annotators": (
        *("annotator", "annotator_id", "worker", "worker_id", "workerid"),
        *("rater", "labeller", "labeler"),
    ),
}
"""For each role, the columns or arrays that are taken if none is named."""
_NOT_A_FEATURE = re.compile(
    r"(.*[_ .-])?(id|idx|index|label|labels|target|class|category|fold|truth)|(label|y)(_.*)?", re.I
)


class Features(NamedTuple):
    """An array [n, d] or an Arrow table, and the keys of its rows."""

    values: np.ndarray | pa.Table
    keys: RowKeys


class Reader:
    """A column that was read for another purpose is never a feature.

    Args:
        id_column: The name of the ids in every table, if it is not a default one.
        text_names: Other columns that will be read as text, which saves parsing a CSV twice.
    """

    def __init__(self, id_column: str | None = None, text_names: Iterable[str | None] = ()) -> None:
        defaults = (n for role in ("ids", "labels", "annotators") for n in DEFAULT_NAMES[role])
        names = (*defaults, *text_names, id_column, INDEX)
        self._text_names = {"", *(name.casefold() for name in names if name)}
        self._id_column, self._files = id_column, dict[Path, File]()
        self.used: set[tuple[Path, str]] = set()
        """The labels and the weights."""
        self.reserved: set[tuple[Path, str]] = set()
        """Columns that are features only if they are named."""

    def open(self, text: PathLike) -> tuple[Source, File]:
        """Parses PATH or PATH:NAME, and opens the path."""
        source = Source.parse(text)
        suffix = source.path.is_dir() or validate_suffix(
            source.path, ARRAY_SUFFIXES + TABLE_SUFFIXES
        )
        path = next((path for path in self._files if path.samefile(source.path)), source.path)
        if path not in self._files:
            is_array = suffix in ARRAY_SUFFIXES
            self._files[path] = ArrayFile(path) if is_array else TableFile(path, self._text_names)
        return source._replace(path=path), self._files[path]

    def select_name(self, source: Source, file: File, role: str) -> str:
        """The column or array that is named, or has a default name, or else is the only one."""
        if not isinstance(file, TableFile):
            names = (
                [source.name]
                if source.name
                else [n for n in file.names if n.casefold() in DEFAULT_NAMES[role]]
            )
        elif name := source.name or file.defaults.get("features" if role == "inputs" else role):
            names = list(file.select(name))
        else:
            names = list(dict.fromkeys(filter(None, map(file.find, DEFAULT_NAMES[role]))))
        excluded = {self.find_id_name(file), *getattr(file, "index_names", ())}
        excluded |= {name for path, name in self.reserved if path == source.path}
        if len(names := names or [n for n in file.names if n not in excluded]) != 1:
            kind = "column" if isinstance(file, TableFile) else "array"
            raise ValueError(
                f"Say which {kind} of {source.path} holds the {role}, as {source.path}:NAME. It "
                f"has {format_values(file.names, 20)}."
            )
        self.used.add((source.path, names[0]))
        return names[0]

    def find_id_name(self, file: File) -> str | None:
        """The column or array of ids."""
        if self._id_column and isinstance(file, TableFile):
            return file.require(self._id_column)
        candidates = (self._id_column.casefold(),) if self._id_column else DEFAULT_NAMES["ids"]
        return next((name for name in file.names if name.casefold() in candidates), None)

    def read_keys(self, source: Source, file: File, row_count: int) -> RowKeys:
        """Of a source with `row_count` rows."""
        name = self.find_id_name(file)
        ids = None if name is None else file.get_names(name)
        # An archive may hold several splits, and ids for only one of them.
        ids = ids if ids is not None and len(ids) == row_count else None
        if not isinstance(file, TableFile):
            return RowKeys(source, np.zeros(row_count, bool), ids)
        index = file.find(INDEX)
        return RowKeys(source, file.is_empty, ids, file.get_names(index) if index else None)

    def read_names(self, text: PathLike, role: str) -> Column:
        """[n] strings from one column or array, less a table's empty rows."""
        source, file = self.open(text)
        names = file.get_names(self.select_name(source, file, role))
        return names.filter(~file.is_empty) if isinstance(file, TableFile) else names

    def read_weights(self, text: PathLike) -> Features:
        """[n] numbers from one column or array. An empty row has NaN."""
        source, file = self.open(text)
        name = self.select_name(source, file, "weights")
        if isinstance(file, TableFile):
            values = parsing.parse_numbers(name, file.get_typed(name))
        elif (values := np.squeeze(file.get_numbers(name))).ndim != 1:
            raise ValueError(f"{source} must hold a number a row, but has shape {values.shape}.")
        return Features(np.array(values), self.read_keys(source, file, len(values)))

    def find_column(self, texts: Sequence[PathLike], name: str) -> tuple[Source, TableFile, str]:
        """The first of these sources that has a column `name`, and its own name for it."""
        opened = [(s, file) for s, file in map(self.open, texts) if isinstance(file, TableFile)]
        if not opened:
            raise ValueError(f"{texts[0]} is not a table with a column {name!r}.")
        source, file = next((pair for pair in opened if pair[1].find(name)), opened[0])
        return source, file, file.require(name)

    def reserve(self, text: PathLike, names: Iterable[str]) -> None:
        """Keeps these columns from being features, unless they are named."""
        source, file = self.open(text)
        if isinstance(file, TableFile):
            self.reserved |= {(source.path, name) for name in map(file.find, names) if name}

    def read_features(
        self,
        text: PathLike,
        columns: Sequence[str] | Schema | None = None,
        classes: Sequence[str] = (),
    ) -> Features:
        """An array, or a table's `columns`. Where none is named, no column may hold `classes`."""
        source, file = self.open(text)
        if not isinstance(file, TableFile):
            values = file.get_numbers(self.select_name(source, file, "features"))
            if values.ndim != 2 or values.dtype.kind not in "biuf" or not values.size:
                raise ValueError(
                    f"{source} must hold features as numbers of shape [n, d], but is "
                    f"{values.dtype} of shape {values.shape}."
                )
        elif isinstance(columns, Schema):
            names = columns.names
            if len(names) == 1 and (source.name or not file.find(names[0])):
                names = (self.select_name(source, file, "inputs"),)
            pairs = zip(map(file.require, names), columns.fields, strict=True)
            values = pa.table([_read_field(file, *pair) for pair in pairs], list(columns.names))
        elif columns:
            values = file.get_table(list(map(file.require, columns)))
        else:
            values = file.get_table(self._select_features(source, file))
            if not (source.name or "features" in file.defaults):
                self._check_unnamed_features(source, values, classes)
        return Features(values, self.read_keys(source, file, len(values)))

    def read_inputs(self, text: PathLike) -> Features:
        """A model's own inputs, such as texts or the paths of images, as a table of strings."""
        source, file = self.open(text)
        if not isinstance(file, TableFile):
            raise ValueError(f"{source} must be a table with a column of texts or of paths.")
        names = (
            self._select_features(source, file)
            if source.name
            else [self.select_name(source, file, "inputs")]
        )
        values = pa.table({name: file.get_text(name) for name in names})
        if not any(pc.any(pc.match_substring_regex(c, r"\S")).as_py() for c in values.columns):
            raise ValueError(f"Every cell of {source} is empty.")
        return Features(values, self.read_keys(source, file, len(values)))

    def read_identifiers(self, text: PathLike) -> Features:
        """Named columns as strings, to identify rows that have no features. They may be labels."""
        source, file = self.open(text)
        if not isinstance(file, TableFile):
            raise ValueError(f"Without features, {source} must be a table.")
        values = pa.table({name: file.get_text(name) for name in file.select(source.name or "*")})
        return Features(values, self.read_keys(source, file, len(values)))

    def _select_features(self, source: Source, file: TableFile) -> list[str]:
        patterns = source.name or file.defaults.get("features")
        selected = file.select(patterns) if patterns else dict.fromkeys(file.names, False)
        used = {name for path, name in self.used if path == source.path} - {self.find_id_name(file)}
        excluded = {self.find_id_name(file), *file.index_names, *used}
        excluded |= {name for path, name in self.reserved if path == source.path}
        if not (names := [n for n, is_named in selected.items() if is_named or n not in excluded]):
            raise ValueError(f"{source} has no column of features, only {format_values(selected)}.")
        if both := used.intersection(names):
            raise ValueError(
                f"In {source}, {format_values(both)} is also the labels or the weights."
            )
        return names

    def _check_unnamed_features(
        self, source: Source, table: pa.Table, classes: Sequence[str]
    ) -> None:
        """Raises at a column whose name or values suggest ids or other labels."""
        used_names = {name.casefold() for _, name in self.used if not name.isdecimal()}
        for name, column in zip(table.column_names, table.columns, strict=True):
            if tables.is_categorical_type(column.type):
                values = set(parsing.parse_names(name, column.unique()).to_pylist()) - {""}
                is_suspect = len(values) > 2 and values <= set(classes)
            elif (
                pa.types.is_temporal(column.type)
                or not tables.is_scalar_type(column.type)
                or (np.modf(sample := parsing.parse_numbers(name, column[:1000]))[0] ** 2 > 0).any()
            ):
                continue
            else:
                is_distinct = len(np.unique(sample)) >= max(20, np.isfinite(sample).sum())
                is_suspect = is_distinct and pc.count_distinct(column) == pc.count(column)
            if is_suspect or name.casefold() in used_names or _NOT_A_FEATURE.fullmatch(name):
                raise ValueError(
                    f"Column {name!r} of {source} looks like ids or labels, not a feature. Pass "
                    f"--id {name!r} if it identifies the rows, or name the features, as "
                    f"'{source}:a,b,c*', or as '{source}:*' for all columns."
                )


def _read_field(file: TableFile, name: str, field: Field) -> Column:
    """A column for `field` to parse. Nothing is inferred again."""
    if isinstance(field, EmbeddedField) and field.encoder.is_image:
        column = file.get_column(name)
        return column if tables.is_image_type(column.type) else file.get_paths(name)
    is_text = isinstance(field, CategoricalField | EmbeddedField)
    return file.get_column(name) if is_text else file.get_typed(name, infer=False)
