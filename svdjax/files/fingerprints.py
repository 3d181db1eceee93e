"""Hashes of a row's features, which identify it wherever it stands in a file."""

import hashlib
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from svdjax.inputs import images, parsing, tables

BLOCK_ROWS = 8192


def hash_rows(features: np.ndarray | pa.Table, rows: np.ndarray) -> list[str]:
    """16 hexadecimal digits for each of these `rows`. Review files store them, so never change it.

    Numbers count to float32's precision, so that saving the data in another format keeps them.
    """
    digests = []
    for block in np.split(rows, range(BLOCK_ROWS, len(rows), BLOCK_ROWS)):
        parts = zip(*_serialize_columns(features, block), strict=True)
        digests += [hashlib.blake2b(b"\0".join(part), digest_size=8).hexdigest() for part in parts]
    return digests


def _serialize_columns(features: np.ndarray | pa.Table, rows: np.ndarray) -> Iterator[list[bytes]]:
    """The bytes of each row: for each column of text or images, and then for all numbers."""
    numbers = [features[rows]] if isinstance(features, np.ndarray) else [np.zeros((len(rows), 0))]
    for name in sorted(getattr(features, "column_names", ()), key=str.casefold):
        column = features[name].take(rows)
        if tables.is_list_type(column.type):
            numbers.append(parsing.parse_vectors(name, column))
        elif tables.is_image_type(column.type):
            yield list(map(images.compute_digest, tables.to_list(column)))
        elif tables.is_categorical_type(column.type):
            yield list(map(_serialize_text, parsing.parse_text(name, column).to_pylist()))
        else:
            numbers.append(parsing.parse_numbers(name, column)[:, None])
    with np.errstate(over="ignore"):
        matrix = np.hstack(numbers).astype("<f4")
    # Adding 0 turns -0.0 into 0.0, and NaN has several encodings.
    yield list(map(np.ndarray.tobytes, np.where(np.isnan(matrix), np.inf, matrix + 0)))


def _serialize_text(text: str) -> bytes:
    content = images.compute_digest(text) if text.lower().endswith(images.SUFFIXES) else b""
    return content or " ".join(text.split()).encode()
