"""Any input in memory as one Arrow table, with its declared types."""

import collections
import contextlib
import json
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pyarrow as pa

from svdjax.inputs import forms, images
from svdjax.inputs.strings import format_values, normalize_text, replace_surrogates

UNNAMED_COLUMN = "input"
"""The column of texts or images that came without a table."""
IMAGE_TYPE = pa.struct({"bytes": pa.large_binary(), "path": pa.string()})
"""As in Hugging Face datasets: an image's encoded content, or else its path."""
CLASS_LABEL = {b"svdjax": b"class_label"}
"""The metadata of a field whose dictionary lists all classes in their declared order."""
_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError)


def to_table(data: Any, columns: Collection[str] = ()) -> pa.Table:
    """Converts a data frame, a `datasets.Dataset`, a dict of columns or a list of records.

    Any other sequence becomes the column `UNNAMED_COLUMN`. If `data` has any of `columns`, its
    other columns may be left out.
    """
    if forms.is_dataset_column(data) and hasattr(data.source, "select_columns"):
        table = to_table(data.source.select_columns(data.column_name))
        return table.rename_columns([UNNAMED_COLUMN])
    if hasattr(data, "with_format"):
        if isinstance(data, Mapping):
            raise ValueError(f"The dataset has the splits {format_values(data)}. Pass one of them.")
        data = data.with_format("arrow")[:]
    if isinstance(data, pa.Table):
        check_column_names(data.column_names, "features")
        table = decode_class_labels(data)
    else:
        named = _split_columns(data)
        keys = {name.casefold() for name in columns}
        selected = [name for name in named if name.casefold() in keys] or named
        table = pa.table({name: _convert_column(name, named[name]) for name in selected})
    if not table.num_columns or not table.num_rows:
        raise ValueError(f"features has no {'rows' if table.num_columns else 'columns'}.")
    return table


def to_list(data: Any) -> list[Any]:
    """A sequence of texts or images as a list. An Arrow image becomes its bytes or its path."""
    if isinstance(data, str | bytes | os.PathLike) or forms.is_table(data):
        raise ValueError(f"Give a list or a column of texts or images, not a {type(data)}.")
    if not hasattr(data, "to_pylist"):
        return list(data)
    if is_image_type(data.type):
        return [cell and (cell["bytes"] or cell["path"]) for cell in data.to_pylist()]
    return data.to_pylist()


def transpose_records(records: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """The values of each key that any record has, with None where a record lacks it."""
    keys = dict.fromkeys(key for record in records for key in record)
    return {key: [record.get(key) for record in records] for key in keys}


def decode_class_labels(table: pa.Table) -> pa.Table:
    """Replaces the indices of each Hugging Face `ClassLabel` column by their names."""
    description = json.loads((table.schema.metadata or {}).get(b"huggingface", b"{}"))
    for name, feature in description.get("info", {}).get("features", {}).items():
        index = table.schema.get_field_index(name)
        names = feature.get("names") if isinstance(feature, dict) else None
        if names and index >= 0 and pa.types.is_integer(table[index].type):
            codes = table[index].fill_null(-1).to_numpy()
            column = pa.DictionaryArray.from_arrays(codes, pa.array(names), mask=codes < 0)
            table = table.set_column(index, pa.field(name, column.type, True, CLASS_LABEL), column)
    return table


def find_column(names: Sequence[str], name: str) -> str | None:
    """`name`, or else the only one of `names` that differs from it in letter case."""
    if name in names:
        return name
    key = normalize_text(name).casefold()
    matches = [item for item in names if normalize_text(item).casefold() == key]
    return matches[0] if len(matches) == 1 else None


def check_column_names(names: Sequence[str], source: object) -> None:
    """Raises if a name is repeated."""
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(f"{source} has several columns named {format_values(repeated)}.")


def is_string_type(data_type: pa.DataType) -> bool:
    """Whether it is any of Arrow's string types."""
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def is_categorical_type(data_type: pa.DataType) -> bool:
    """Whether it is a string or a dictionary type."""
    return is_string_type(data_type) or pa.types.is_dictionary(data_type)


def is_list_type(data_type: pa.DataType) -> bool:
    """Whether each cell is a list or a tensor."""
    data_type = getattr(data_type, "storage_type", data_type)
    return pa.types.is_nested(data_type) and hasattr(data_type, "value_type")


def is_scalar_type(data_type: pa.DataType) -> bool:
    """Whether each cell is one value, and no list, tensor or struct."""
    return not pa.types.is_nested(getattr(data_type, "storage_type", data_type))


def is_image_type(data_type: pa.DataType) -> bool:
    """Whether it has the fields of `IMAGE_TYPE`."""
    return pa.types.is_struct(data_type) and {field.name for field in data_type} == {
        "bytes",
        "path",
    }


def _split_columns(data: Any) -> Mapping[str, Any]:
    if hasattr(data, "columns"):
        import narwhals

        check_column_names(names := list(map(str, data.columns)), "features")
        series = narwhals.from_native(data, eager_only=True).iter_columns()
        return dict(zip(names, series, strict=True))
    if not forms.is_table(data):
        return {UNNAMED_COLUMN: data}
    named = data if isinstance(data, Mapping) else transpose_records(data)
    return {str(name): values for name, values in named.items()}


def _convert_column(name: str, values: Any) -> pa.Array | pa.ChunkedArray:
    with contextlib.suppress(AttributeError, UnicodeEncodeError, *_CONVERSION_ERRORS):
        column = values.to_arrow()
        if pa.types.is_dictionary(column.type) and hasattr(column.type.value_type, "storage_type"):
            cells = list(map(str, values.to_list()))  # Such as the intervals of pandas.cut.
            return pa.array(cells, mask=values.is_null().to_numpy()).dictionary_encode()
        return column
    cells = to_list(values)
    if any(map(images.is_image, cells[:1000])):
        return pa.array(map(_convert_image, cells), IMAGE_TYPE)
    cells = [replace_surrogates(c) if isinstance(c, str) else c for c in cells]
    try:
        return pa.array(cells, from_pandas=True)
    except _CONVERSION_ERRORS as error:
        raise ValueError(f"Column {name!r} mixes types ({error}). Give it one type.") from None


def _convert_image(item: object) -> dict[str, Any]:
    if isinstance(item, str | os.PathLike):
        return {"path": os.fspath(item)}
    return {"bytes": item if isinstance(item, bytes) else images.encode_image(item)}
