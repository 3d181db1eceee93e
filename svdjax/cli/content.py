"""The cells, texts and images by which a reader recognises a row."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from svdjax import files
from svdjax.files.sources import Source
from svdjax.fit.head import Head
from svdjax.inputs import tables

MAX_DISPLAYED_COLUMNS = 100


def list_cells(rows: files.Examples, selected: np.ndarray) -> dict[str, list[Any]]:
    """Returns the features that a person can read, for the review page."""
    if not isinstance(table := rows.inputs, pa.Table):
        return {}
    names = [name for name in table.column_names if tables.is_scalar_type(table[name].type)]
    return table.select(names[:MAX_DISPLAYED_COLUMNS]).take(selected).to_pydict()


def get_embedded_content(
    fit: Head, rows: files.Examples, source: str
) -> tuple[dict[str, np.ndarray], Any]:
    """Returns the embedded columns, to show beside each row; and the paths of any images."""
    displayed, image_items, location = {}, None, Source.parse(source).path
    directory = location if location.is_dir() else location.parent
    for name, encoder in fit.encoding.embedded_fields if fit.encoding else ():
        column: Any = rows.inputs[name]
        items = column.to_pylist()
        paths = (
            (item and item["path"] for item in items)
            if tables.is_image_type(column.type)
            else items
        )
        cells = np.array([cell or "" for cell in paths], object)
        if encoder.is_image:
            # Whoever gets the files need not learn where the images are kept.
            image_items = tables.to_list(column)
            cells = np.array([_make_relative(path, directory) for path in cells], object)
        if not np.array_equal(cells, rows.details.get("id", ())):
            displayed[name] = cells
    return displayed, image_items


def _make_relative(path: str, directory: Path) -> str:
    inside = path and Path(path).is_relative_to(directory)
    return Path(path).relative_to(directory).as_posix() if inside else path
