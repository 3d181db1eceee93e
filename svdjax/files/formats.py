"""Parquet, JSON, Excel and directories, each as one Arrow table."""

import contextlib
import json
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.json
import pyarrow.parquet

from svdjax.files import delimited, exports
from svdjax.files.sources import TABLE_SUFFIXES, get_suffix
from svdjax.inputs import images, tables
from svdjax.inputs.strings import format_values, normalize_text

UNTYPED = {b"svdjax": b"untyped"}
"""The metadata of a field whose cells were of several types, and are now text."""
_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation", "dev", "eval"}
_SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")


def read_table(path: Path, is_text: Callable[[str], bool]) -> pa.Table:
    """Any table. A CSV's columns for which `is_text(name)` holds stay text.

    The schema's metadata "features" and "labels" name the default columns, if the format has any.
    """
    if path.is_dir():
        return _read_directory(path)
    if (kind := get_suffix(path).removesuffix(".gz")) in (".csv", ".tsv"):
        return delimited.read_delimited(path, is_text)
    try:
        return _READERS[kind](path)
    except (PermissionError, MemoryError):
        raise
    except Exception as error:  # A damaged archive can raise nearly any type.
        raise ValueError(
            f"{path} is truncated or cannot be read as {kind}: {str(error)[:300]}"
        ) from error


def _read_parquet(path: Path) -> pa.Table:
    with pyarrow.parquet.ParquetFile(path) as file:
        return tables.decode_class_labels(file.read())


def _read_json_lines(path: Path) -> pa.Table:
    options = pyarrow.json.ReadOptions(block_size=delimited.BLOCK_SIZE)
    # Arrow's streaming reader needs the same types throughout, and refuses the NaN of Python.
    with contextlib.suppress(pa.ArrowInvalid):
        with pyarrow.json.open_json(path, options) as reader:
            fields = list(reader.schema)
        # It would read some strings as timestamps, and so change their text.
        fields = [f.with_type(pa.string()) if pa.types.is_timestamp(f.type) else f for f in fields]
        explicit = pyarrow.json.ParseOptions(explicit_schema=pa.schema(fields))
        return pyarrow.json.open_json(path, options, explicit).read_all()
    with delimited.open_text(path) as file:
        return _convert_records([json.loads(line) for line in file if line.strip()])


def _read_json(path: Path) -> pa.Table:
    with delimited.open_text(path) as file:
        text = file.read()
    # Hugging Face datasets writes JSON Lines under this suffix too.
    return (
        _convert_records(json.loads(text))
        if text.lstrip().startswith("[")
        else _read_json_lines(path)
    )


def _convert_records(records: list[Any]) -> pa.Table:
    if not all(isinstance(record, dict) for record in records):
        raise ValueError("each row must be an object.")
    records, metadata = exports.flatten_label_studio(records)
    columns = tables.transpose_records(records)
    return _build_table(list(columns), list(columns.values())).replace_schema_metadata(metadata)


def _read_workbook(path: Path) -> pa.Table:
    import openpyxl
    from openpyxl.utils.escape import unescape

    def read_cells(*, data_only: bool) -> list[tuple[Any, ...]]:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            sheets = {}
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=data_only):
                sheet.reset_dimensions()  # Some programs record a wrong size.
                sheets[sheet.title] = list(sheet.rows)
        used = [
            n for n, rows in sheets.items() if any(c.value is not None for r in rows for c in r)
        ]
        if len(used) != 1:
            raise ValueError(f"it must have one sheet with data, but has {format_values(used)}.")
        return sheets[used[0]]

    rows = read_cells(data_only=False)
    if formulas := [cell for row in rows for cell in row if cell.data_type == "f"]:
        rows = read_cells(data_only=True)
        if not any(rows[cell.row - 1][cell.column - 1].value for cell in formulas):
            raise ValueError(
                f"cell {formulas[0].coordinate} is the formula {formulas[0].value!r}, which was "
                "never calculated. Store it as text, or save the file from a spreadsheet."
            )
    width, values = max(map(len, rows)), [[cell.value for cell in row] for row in rows]
    values = [[unescape(v) if isinstance(v, str) else v for v in row] for row in values]
    start = next(index for index, row in enumerate(values) if any(v is not None for v in row))
    columns = list(zip(*(row + [None] * (width - len(row)) for row in values[start:]), strict=True))
    names = [normalize_text("" if column[0] is None else str(column[0])) for column in columns]
    return _build_table(names, [column[1:] for column in columns])


def _build_table(names: Sequence[str], columns: Sequence[Sequence[Any]]) -> pa.Table:
    fields, arrays = [], []
    for name, cells in zip(names, columns, strict=True):
        try:
            array, metadata = pa.array(cells, from_pandas=True), None
        except (pa.ArrowException, OverflowError):
            array, metadata = pa.array(map(format_cell, cells), pa.string()), UNTYPED
        fields.append(pa.field(name, array.type, metadata=metadata))
        arrays.append(array)
    return pa.table(arrays, pa.schema(fields))


def format_cell(cell: object) -> str | None:
    """A value as text, with JSON for a list or a mapping."""
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return None if cell is None else str(cell)


_READERS = {
    ".parquet": _read_parquet,
    ".jsonl": _read_json_lines,
    ".json": _read_json,
    ".xlsx": _read_workbook,
}


def _read_directory(directory: Path) -> pa.Table:
    if (directory / "dataset_dict.json").exists():
        splits = sorted(path.parent.name for path in directory.glob("*/state.json"))
        raise ValueError(
            f"{directory} holds the splits {format_values(splits)}. Name one inside it."
        )
    if (directory / "state.json").exists() and (directory / "dataset_info.json").exists():
        return _read_saved_dataset(directory)
    for path in (directory / f"metadata{suffix}" for suffix in TABLE_SUFFIXES):
        if path.exists():
            table = read_table(path, lambda _: True)
            if not (name := tables.find_column(table.column_names, "file_name")):
                raise ValueError(f"{path} needs a column file_name, with the path of each image.")
            return table.replace_schema_metadata({"features": name})
    return _read_class_directories(directory)


def _read_saved_dataset(directory: Path) -> pa.Table:
    """What `datasets.Dataset.save_to_disk` wrote."""
    try:
        shards = json.loads((directory / "state.json").read_bytes())["_data_files"]
        paths = (directory / Path(shard["filename"]).name for shard in shards)
        table = pa.concat_tables(
            pa.ipc.open_stream(pa.memory_map(str(p))).read_all() for p in paths
        )
    except (KeyError, TypeError, ValueError, OSError) as error:
        raise ValueError(f"The dataset in {directory} is damaged ({error}).") from error
    return tables.decode_class_labels(table)


def _read_class_directories(directory: Path) -> pa.Table:
    """The columns id, label, and path or text. A file at the top level has no label."""
    result = _list_files(directory)
    image_paths = [path for path in result if path.suffix.lower() in images.SUFFIXES]
    if not (paths := image_paths or [path for path in result if path.suffix.lower() == ".txt"]):
        raise ValueError(f"The directory {directory} holds no images and no .txt files.")
    labels = [path.parts[0] if len(path.parts) > 1 else "" for path in paths]
    if (classes := set(labels) - {""}) and {name.lower() for name in classes} <= _SPLITS:
        raise ValueError(
            f"{format_values(sorted(classes))} in {directory} are splits, not classes. Name one, "
            f"such as {directory / max(classes, key=labels.count)}."
        )
    if others := sorted(set(result) - set(paths)):
        warnings.warn(
            f"{len(others):,} other files were ignored: {format_values(others, 3)}.", stacklevel=2
        )
    ids = [path.as_posix() for path in paths]
    content = {"path": ids} if image_paths else {"text": [read_text(directory / p) for p in paths]}
    try:
        return pa.table({"id": ids, "label": labels, **content})
    except UnicodeEncodeError as error:
        raise ValueError(
            f"The name {error.object!r} in {directory} is not UTF-8. Rename it."
        ) from None


def _list_files(directory: Path) -> list[Path]:
    def select_visible(names: list[str]) -> list[str]:
        return sorted(n for n in names if not n.startswith(".") and n.lower() not in _SYSTEM_FILES)

    def raise_error(error: OSError) -> None:
        raise error

    paths, visited = [], set()
    for parent, children, names in os.walk(directory, onerror=raise_error, followlinks=True):
        if (real_path := os.path.realpath(parent)) in visited:  # A link may form a cycle.
            children.clear()
            continue
        visited.add(real_path)
        children[:] = select_visible(children)
        paths += [Path(parent, name).relative_to(directory) for name in select_visible(names)]
    return paths


def read_text(path: Path) -> str:
    """A whole UTF-8 file."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
