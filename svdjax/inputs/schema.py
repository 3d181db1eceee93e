"""`Schema`: how each column of a table becomes features. It is inferred once, and then applied."""

import json
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from svdjax.errors import OptionError
from svdjax.inputs import embedding, images, parsing, tables
from svdjax.inputs.encoders import Encoder, resolve_encoder
from svdjax.inputs.parsing import Column
from svdjax.inputs.strings import fold_spelling, format_values, match_names

MAX_CATEGORIES = 256
"""The most frequent values of a column each get a feature. The others get none."""
TYPO_RATIO = 4
"""A value is no category of its own if another spelling of it is this many times as frequent."""
MIN_UNSEEN_ROWS = 10
"""A column does not fit if this many rows, and most rows, have categories that are new."""


class NumericField(NamedTuple):
    """Numbers, booleans or times. A missing value becomes `median`, and may set an indicator.

    `is_temporal` is None in a head that was saved without it.
    """

    name: str
    median: float
    has_indicator: bool
    is_temporal: bool | None = None

    def encode(self, column: Column) -> np.ndarray:
        """[n, 1], or [n, 2] with the indicator."""
        values = parsing.parse_numbers(self.name, column, self.is_temporal)
        is_missing = np.isnan(values)
        filled = np.where(is_missing, self.median, values)
        return np.column_stack([filled, is_missing]) if self.has_indicator else filled[:, None]


class CategoricalField(NamedTuple):
    """A one-hot encoding of `values`, among which None is a missing value."""

    name: str
    values: tuple[str | None, ...]

    def encode(self, column: Column) -> np.ndarray:
        """[n, len(values)]. A value matches in any letter case, and 1.0 matches 1."""
        codes, distinct = parsing.factorize(parsing.parse_names(self.name, column))
        indices = match_names(distinct, [value or "" for value in self.values])
        is_present = np.array(list(map(bool, distinct)))[codes]
        unseen = codes[is_present & (indices[codes] < 0)]
        is_complete = len(self.values) < MAX_CATEGORIES
        if is_complete and len(unseen) >= max(MIN_UNSEEN_ROWS, is_present.sum() // 2 + 1):
            raise ValueError(
                f"Column {self.name!r} has categories that the head never saw, such as "
                f"{format_values([distinct[unseen[0]]])}, in {len(unseen):,} of {len(codes):,} "
                f"rows. It knows {format_values(filter(None, self.values))}. Spell them so, or "
                "leave the cells empty to predict without them."
            )
        return indices[codes, None] == np.arange(len(self.values))[None, :]


class VectorField(NamedTuple):
    """A list or a tensor of `width` numbers in each cell; with None, of any number or a scalar."""

    name: str
    width: int | None

    def encode(self, column: Column) -> np.ndarray:
        """[n, width]."""
        values = parsing.parse_vectors(self.name, column)
        if self.width not in (None, values.shape[1]):
            raise ValueError(
                f"Column {self.name!r} has {values.shape[1]} numbers a row, not {self.width}."
            )
        return values


class EmbeddedField(NamedTuple):
    """Texts or images."""

    name: str
    encoder: Encoder


type Field = NumericField | CategoricalField | VectorField | EmbeddedField

_FIELD_TAGS = {
    NumericField: "numbers",
    CategoricalField: "categories",
    VectorField: "vectors",
    EmbeddedField: "embedded",
}
"""Their names in a saved head."""


class Schema(NamedTuple):
    """The fields that a head takes from a table, in the order of its features."""

    fields: tuple[Field, ...]

    @property
    def names(self) -> tuple[str, ...]:
        """Of the columns."""
        return tuple(field.name for field in self.fields)

    @property
    def is_identity(self) -> bool:
        """Whether the features are the columns side by side."""
        return all(
            isinstance(f, VectorField) or (isinstance(f, NumericField) and not f.has_indicator)
            for f in self.fields
        )

    @property
    def embedded_fields(self) -> tuple[EmbeddedField, ...]:
        """Those of texts or images."""
        return tuple(field for field in self.fields if isinstance(field, EmbeddedField))

    def relocate_model(self, model: str) -> "Schema":
        """With an encoder loaded from `model`, which must hold the same files."""
        moved = {f.name: f.encoder.relocate(model) for f in self.embedded_fields}
        if not any(moved.values()):
            raise ValueError(f"{model} is not the model that the head was fitted with.")
        replaced = {name: EmbeddedField(name, item) for name, item in moved.items() if item}
        return Schema(tuple(replaced.get(field.name, field) for field in self.fields))

    def encode(self, data: Any) -> tuple[np.ndarray, np.ndarray]:
        """Features [n, d] of anything that `to_table` takes, and which rows [n] are blank.

        Columns are matched by name. A blank row has only empty texts and unreadable images.
        """
        table = tables.to_table(data, self.names)
        result = [tables.find_column(table.column_names, name) for name in self.names]
        is_unnamed = tables.UNNAMED_COLUMN in (*self.names, *table.column_names)
        if is_unnamed and table.num_columns == len(self.fields) == 1:
            result = table.column_names
        if missing := [name for name, own in zip(self.names, result, strict=True) if own is None]:
            raise ValueError(
                f"The head needs the columns {format_values(missing)}, but the input has "
                f"{format_values(table.column_names)}."
            )
        blocks, is_blank = [], np.full(len(table), len(self.embedded_fields) == len(self.fields))
        for field, name in zip(self.fields, result, strict=True):
            if isinstance(field, EmbeddedField):
                items = _get_items(field.name, table[name])
                block, is_unreadable = embedding.embed_items(items, field.encoder)
                is_blank &= is_unreadable
            else:
                block = field.encode(table[name])
            blocks.append(block)
        dtype = np.result_type(np.float32, *{block.dtype for block in blocks})
        return np.concatenate(blocks, axis=1, dtype=dtype), is_blank

    def to_json(self) -> str:
        """For a saved head."""
        entries = ([_FIELD_TAGS[type(field)], *field] for field in self.fields)
        return json.dumps([entry[:4] if entry[4:] == [None] else entry for entry in entries])

    @staticmethod
    def from_json(text: str) -> "Schema":
        """The inverse of `to_json`."""
        constructors: dict[str, Any] = {tag: kind for kind, tag in _FIELD_TAGS.items()} | {
            "categories": lambda name, values: CategoricalField(name, tuple(values)),
            "embedded": lambda name, encoder: EmbeddedField(name, Encoder(*encoder)),
        }
        return Schema(tuple(constructors[tag](*values) for tag, *values in json.loads(text)))


def infer_schema(table: pa.Table, embed: bool | str = False) -> Schema:
    """From each column's type. `embed` allows texts and images, and may name their model."""
    is_only = table.num_columns == 1
    schema = Schema(tuple(_infer_field(n, table[n], embed, is_only) for n in table.column_names))
    if embed and not schema.embedded_fields:
        raise ValueError(
            f"None of the columns {format_values(schema.names)} holds free text or images to "
            "embed. To embed short names, give their column alone."
        )
    return schema


def _infer_field(name: str, column: Column, embed: bool | str, is_only: bool) -> Field:
    def infer_embedded_field() -> EmbeddedField:
        model = None if isinstance(embed, bool) else embed
        return EmbeddedField(name, resolve_encoder(model, _get_items(name, column)))

    if tables.is_image_type(column.type) or (name == tables.UNNAMED_COLUMN and is_only):
        if embed:
            return infer_embedded_field()
        if tables.is_image_type(column.type) or tables.is_string_type(column.type):
            message = "features must be numbers or a table. For texts or images, pass {option}."
            raise OptionError(message, "embed=True", "--embed")
    if tables.is_list_type(column.type):
        return VectorField(name, parsing.parse_vectors(name, column[:1]).shape[1])
    if not tables.is_categorical_type(column.type):
        return _infer_numeric_field(name, column)

    codes, values = parsing.factorize(parsing.parse_names(name, column))
    counts, sample = np.bincount(codes), [value for value in values[:1000] if value]
    is_prose = bool(sample) and np.mean([len(value.split()) for value in sample]) >= 4
    filled_count = counts.sum(where=list(map(bool, values)))
    limit = min(max(filled_count / 2, 2), 50) if is_prose else max(filled_count / 2, 20)
    is_ids = all(v.isascii() and " " not in v for v in sample) and not images.are_images(sample)
    if embed and (is_only or (len(values) > limit and not is_ids)):
        return infer_embedded_field()
    if len(values) > limit and not pa.types.is_dictionary(column.type):
        if any("." in v for v in sample) and parsing.try_parse_numbers(column) is not None:
            return _infer_numeric_field(name, column)
        advice = "To use it, pass {option}; otherwise leave it out."
        raise OptionError(
            f"Column {name!r} has {len(values):,} different values in {len(column):,} rows, such "
            f"as {format_values(sample[:1])}, so it holds no categories. "
            + ("If they are ids, leave it out." if is_ids and not is_only else advice),
            "embed=True",
            "--embed",
        )
    order = sorted(range(len(values)), key=lambda index: (-counts[index], values[index]))
    top_counts: dict[str, Any] = {}
    categories = [
        values[index] or None
        for index in order
        if top_counts.setdefault(fold_spelling(values[index]), counts[index])
        < TYPO_RATIO * counts[index]
    ]
    return CategoricalField(name, tuple(categories[:MAX_CATEGORIES]))


def _infer_numeric_field(name: str, column: Column) -> NumericField:
    values = parsing.parse_numbers(name, column)
    present = values[~np.isnan(values)]
    if not len(present):
        return NumericField(name, 0, True)
    is_temporal = pa.types.is_temporal(column.type)
    return NumericField(name, float(np.median(present)), len(present) < len(values), is_temporal)


def _get_items(name: str, column: Column) -> list[Any]:
    is_image = tables.is_image_type(column.type)
    return tables.to_list(column if is_image else parsing.parse_text(name, column))
