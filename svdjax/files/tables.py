"""`TableFile`: the columns of a file or a directory, found by name and read as a type."""

import contextlib
import fnmatch
import functools
import re
from collections.abc import Collection, Generator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from svdjax.files import formats
from svdjax.files.delimited import HEADER_HINT
from svdjax.files.sources import TABLE_SUFFIXES, get_suffix, validate_suffix
from svdjax.inputs import images, parsing, tables
from svdjax.inputs.parsing import Column
from svdjax.inputs.strings import format_values

INDEX = "index"
"""The name given to a data frame's unnamed index."""
_UNNAMED = re.compile(r"|Unnamed: 0(\.\d+)*|__index_level_\d+__")
_NESTED_NAMES = ("{}.responses", "{}.value", "{}.choices", "responses.{}", "fields.{}", "data.{}")
"""Where annotation tools put a question or a field of some name."""


class TableFile:
    """A table with a row for each of the file's. Empty lines of a CSV are no rows.

    Args:
        path: A file or a directory.
        text_names: Columns that will be read as text, in lower case. None stands for all.

    Attributes:
        names: Of the columns. A nested field is called outer.inner.
        index_names: The columns that hold a data frame's index.
        defaults: The column of "features" or of "labels", if the format says which.
    """

    def __init__(self, path: Path, text_names: Collection[str] | None = None) -> None:
        if not path.is_dir():
            validate_suffix(path, TABLE_SUFFIXES)
        self.path, self._text_names = path, text_names
        self._is_delimited = get_suffix(path).startswith((".csv", ".tsv"))
        self._is_delimited |= (path / "metadata.csv").is_file()
        self._hint = f" {HEADER_HINT}" if self._is_delimited or path.suffix == ".xlsx" else ""
        table = formats.read_table(path, lambda n: text_names is None or n.casefold() in text_names)
        metadata = table.schema.metadata or {}
        self.defaults = {
            k.decode(): v.decode() for k, v in metadata.items() if k in (b"features", b"labels")
        }
        stored = (table.schema.pandas_metadata or {}).get("index_columns", [])

        pairs = zip(table.column_names, table.columns, strict=True)
        table = table.select(
            [k for k, (n, c) in enumerate(pairs) if n or not _find_missing(c).all()]
        )
        if "" in table.column_names[1:]:
            raise ValueError(
                f"Column {table.column_names.index('', 1) + 1} of {path} has no name.{self._hint}"
            )
        if not table.num_columns or not table.num_rows:
            raise ValueError(f"{path} has no rows.{self._hint}")
        self._original, self.row_count = table, table.num_rows
        table = _flatten_structs(table)
        self.names = names = table.column_names
        unnamed = [index for index, name in enumerate(names) if _UNNAMED.fullmatch(name)]
        self.index_names = {INDEX, *(name for name in names if name in stored)}
        if unnamed and INDEX not in names:
            names[unnamed[0]] = INDEX
        self.index_names |= {names[index] for index in unnamed}
        tables.check_column_names(names, path)
        self._columns = dict(zip(names, table.columns, strict=True))
        self._metadata = {
            name: field.metadata for name, field in zip(names, table.schema, strict=True)
        }

    @functools.cached_property
    def _text_file(self) -> "TableFile":
        """With every column of a CSV as the text that it holds."""
        return TableFile(self.path) if self._is_delimited and self._text_names is not None else self

    @functools.cached_property
    def is_empty(self) -> np.ndarray:
        """[n], whether every cell of a row is missing."""
        is_empty = np.ones(self.row_count, bool)
        for column in self._columns.values():
            if not (is_empty := is_empty & _find_missing(column)).any():
                break
        return is_empty

    def get_original(self) -> pa.Table:
        """All columns, with their own names and cells."""
        return self._text_file._original

    def find(self, name: str) -> str | None:
        """The column of this name, in any letter case, or where an annotation tool nests it."""
        forms = name, *(form.format(name) for form in _NESTED_NAMES), name.removeprefix("data.")
        return next(filter(None, (tables.find_column(self.names, form) for form in forms)), None)

    def require(self, name: str) -> str:
        """`find` for a column that must exist."""
        if (result := self.find(name)) is None:
            raise ValueError(
                f"{self.path} has no column {name!r}. It has {format_values(self.names)}."
                + self._hint
            )
        return result

    def select(self, patterns: str) -> dict[str, bool]:
        """The columns for names and shell patterns between commas, and whether each was named."""
        selected, parts = dict[str, bool](), patterns.split(",")
        max_count = 1 + max(name.count(",") for name in self.names)  # A name may hold commas.
        while parts:
            counts = range(min(len(parts), max_count), 1, -1)
            count = next((k for k in counts if self.find(",".join(parts[:k]))), 1)
            part, parts = ",".join(parts[:count]), parts[count:]
            candidates = [] if self.find(part) else self.names
            matches = [
                n for n in candidates if fnmatch.fnmatchcase(n.casefold(), part.strip().casefold())
            ]
            selected |= {n: selected.get(n, False) for n in matches} or {self.require(part): True}
        return selected

    def get_type(self, name: str) -> pa.DataType:
        """Of a column, as it was parsed."""
        return self._columns[name].type

    def get_column(self, name: str) -> Column:
        """As the file holds it, which in a CSV is as text."""
        column = self._columns[name]
        return column if tables.is_string_type(column.type) else self._text_file._columns[name]

    def get_class_names(self, name: str) -> list[str] | None:
        """Those that a `ClassLabel` column declares."""
        is_declared = self._metadata[name] == tables.CLASS_LABEL
        return self._columns[name].chunk(0).dictionary.to_pylist() if is_declared else None

    def get_text(self, name: str) -> np.ndarray:
        """[n] strings, with "" for a missing value and its path for an image."""
        column = self.get_column(name)
        column = pc.struct_field(column, "path") if tables.is_image_type(column.type) else column
        with self.describe_errors():
            return np.asarray(parsing.parse_text(name, column))

    def get_names(self, name: str) -> Column:
        """[n] normalised strings, with "" for a missing value."""
        with self.describe_errors():
            return parsing.parse_names(name, self.get_column(name))

    def get_numbers(self, name: str) -> np.ndarray:
        """[n, 1] finite numbers, or [n, k] for a column of lists."""
        with self.describe_errors():
            return parsing.parse_vectors(name, self._columns[name])

    def get_typed(self, name: str, *, infer: bool = True) -> Column:
        """With its declared type; or if `infer`, the type that its text shows. Paths are resolved.

        JSON has no type for dates, so those are inferred in every format.
        """
        column = self._columns[name]
        if not tables.is_string_type(column.type):
            return column
        if images.are_images(column[:1000].to_pylist()):
            return self.get_paths(name)
        if not infer:
            return column
        with self.describe_errors():
            if self._is_delimited or self._metadata[name] == formats.UNTYPED:
                return parsing.infer_type(name, column)
            parsed = parsing.try_parse_timestamps(name, column)
        # JSON and Excel often hold numbers as strings, and codes have few values.
        is_varied = len(column.unique()) > parsing.MAX_NUMERIC_CATEGORIES
        is_loose = get_suffix(self.path).startswith((".json", ".xlsx"))
        if parsed is None and is_loose and is_varied and not parsing.has_leading_zeros(column):
            parsed = parsing.try_parse_numbers(column)
        return column if parsed is None else parsed

    def get_paths(self, name: str) -> Column:
        """[n] paths. They start at the table's directory, or here if more exist that way."""
        cells = self.get_names(name).to_pylist()
        parents = self.path if self.path.is_dir() else self.path.parent, Path()
        choices = [[c and str(parent / Path(c).expanduser()) for c in cells] for parent in parents]
        return pa.array(max(choices, key=lambda paths: sum(Path(p).is_file() for p in paths)))

    def get_table(self, names: Sequence[str]) -> pa.Table:
        """These columns, each by `get_typed`."""
        return pa.table(list(map(self.get_typed, names)), list(names))

    @contextlib.contextmanager
    def describe_errors(self) -> Generator[None]:
        """Adds the path to a ValueError."""
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{self.path}: {error}") from None


def _flatten_structs(table: pa.Table) -> pa.Table:
    for index in reversed(range(table.num_columns)):
        data_type = table.field(index).type
        if pa.types.is_struct(data_type) and not tables.is_image_type(data_type):
            children, table = (
                _flatten_structs(table.select([index]).flatten()),
                table.remove_column(index),
            )
            for offset, field in enumerate(children.schema):
                table = table.add_column(index + offset, field, children.column(offset))
    return table


def _find_missing(column: Column) -> np.ndarray:
    if tables.is_string_type(column.type):
        return np.asarray(pc.equal(pc.utf8_trim_whitespace(parsing.parse_text("", column)), ""))
    return np.asarray(column.is_null(nan_is_null=True))
