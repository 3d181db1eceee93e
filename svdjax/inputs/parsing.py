"""Arrow columns as numbers, vectors or normalised strings, and the type of a column of text."""

import contextlib
import itertools
import re
from collections.abc import Generator
from typing import NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from svdjax.inputs.strings import NUMERIC_NULL_TOKENS, format_values, normalize_text
from svdjax.inputs.tables import is_categorical_type, is_list_type

type Column = pa.Array | pa.ChunkedArray

NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
MAX_NUMERIC_CATEGORIES = 20
"""Beside more distinct numbers than this, a few other cells are typos and not categories."""
_FORMATTED_NUMBER = re.compile(r"[-+(]?[$€£¥]? ?[-+]?\d[\d.,'/:\s-]*[%$€£¥)]?")
_DATE_FORMATS = (
    "%Y/%m/%d",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%d.%m.%Y",
    "%d %b %Y",
    "%d-%b-%Y",
    "%b %d, %Y",
)
_TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


def infer_type(name: str, column: Column) -> Column:
    """Text as numbers, booleans or timestamps if every cell is one or is missing; else unchanged.

    Integers with leading zeros are codes, and stay text. A stray cell among numbers is an error.
    """
    if (numbers := try_parse_numbers(column)) is not None:
        return column if has_leading_zeros(column) else numbers
    if (timestamps := try_parse_timestamps(name, column)) is not None:
        return timestamps
    distinct = pc.unique(_mask_null_tokens(column)).drop_null().to_pylist()
    numeric = [c for c in distinct if NUMBER.fullmatch(c) or _FORMATTED_NUMBER.fullmatch(c)]
    has_fractions = any(re.search(r"\d[.,]\d", cell) for cell in numeric)
    is_measure = has_fractions or len(numeric) > MAX_NUMERIC_CATEGORIES
    if is_measure and 2 * len(numeric) > len(distinct):
        _raise_cell_error(name, column)
    return column


def try_parse_numbers(column: Column) -> Column | None:
    """Text as float64 or as booleans; None if some cell is neither, and is not missing."""
    cells = _mask_null_tokens(column)
    for data_type in pa.float64(), pa.bool_():
        with contextlib.suppress(pa.ArrowInvalid):
            return cells.cast(data_type)
    return None


def has_leading_zeros(column: Column) -> bool:
    """Whether some cell is an integer such as 007."""
    return bool(pc.any(pc.match_substring_regex(column, r"^\s*0\d+\s*$")).as_py())


def try_parse_timestamps(name: str, column: Column) -> Column | None:
    """Text as timestamps; None if no format fits. An ambiguous day and month is an error."""
    cells = _mask_null_tokens(column)
    # strptime would read the 24 of 01/02/24 as a year of the first century.
    if not pc.all(pc.match_substring_regex(cells, r"\d{4}")).as_py():
        return None
    for time_zone in None, "UTC":
        for unit in "us", "ns":
            with contextlib.suppress(pa.ArrowInvalid):
                return cells.cast(pa.timestamp(unit, time_zone))
    readings = []
    for date, time in itertools.product(_DATE_FORMATS, ("", " %H:%M", " %H:%M:%S")):
        with contextlib.suppress(pa.ArrowInvalid):
            readings.append(pc.strptime(cells, date + time, "s"))
    if not all(reading.equals(readings[0]) for reading in readings):
        _raise_cell_error(name, cells)
    return readings[0] if readings else None


def parse_numbers(name: str, column: Column, is_temporal: bool | None = None) -> np.ndarray:
    """[n] floats, with NaN for a missing value. Times are in seconds.

    Args:
        name: The column's, for errors.
        column: Numbers, booleans, times, or text that holds one of those.
        is_temporal: Whether the column must hold times, or must not; None allows both.
    """
    if is_categorical_type(column.type):
        text = column.cast(pa.string())
        if (column := try_parse_numbers(text)) is None:
            column = try_parse_timestamps(name, text)
        if column is None:
            _raise_cell_error(name, text)
    data_type = column.type
    is_mismatch = is_temporal not in (None, pa.types.is_temporal(data_type))
    if (is_mismatch or pa.types.is_nested(data_type)) and len(present := column.drop_null()):
        raise ValueError(
            f"Column {name!r} must hold {'dates or times' if is_temporal else 'numbers'}, but has "
            f"{format_values([present[0].as_py()])}.{' Write a date as 2024-12-31.' * is_mismatch}"
        )
    if pa.types.is_date(data_type):
        column = column.cast(data_type := pa.timestamp("ms"))
    if pa.types.is_temporal(data_type):
        ticks = column.cast(pa.int64() if data_type.bit_width == 64 else pa.int32())
        column = pc.divide(ticks.cast(pa.float64(), safe=False), _TICKS_PER_SECOND[data_type.unit])
    is_narrow = data_type in (pa.float32(), pa.float16(), pa.bool_())
    with _describe_cast_errors(name, "numbers"):
        values = np.asarray(column.cast(pa.float32() if is_narrow else pa.float64(), safe=False))
    if (is_infinite := np.isinf(values)).any():
        raise ValueError(f"Column {name!r} is infinite at row index {is_infinite.argmax()}.")
    return values


def parse_vectors(name: str, column: Column) -> np.ndarray:
    """[n, k] finite numbers, from lists or tensors of one shape, or with k = 1 from scalars."""
    row_count = len(column)
    while is_list_type(column.type):
        column = get_storage(column)
        if column.null_count or len(pc.unique(pc.list_value_length(column))) > 1:
            raise ValueError(f"The lists in column {name!r} differ in length.")
        column = pc.list_flatten(column)
    values = parse_numbers(name, column).reshape(row_count, -1)
    if (is_missing := np.isnan(values).any(axis=1)).any():
        raise ValueError(f"Column {name!r} is empty or NaN at row index {is_missing.argmax()}.")
    return values


def parse_text(name: str, column: Column) -> Column:
    """Each cell as a string, with "" for a missing value and "1" for 1.0."""
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
        with contextlib.suppress(pa.ArrowInvalid):
            column = column.cast(pa.int64())
    with _describe_cast_errors(name, "text"):
        return column.cast(pa.large_string()).fill_null("")


def parse_names(name: str, column: Column) -> Column:
    """`parse_text`, with `normalize_text` applied to each cell."""
    cells = pc.utf8_trim_whitespace(parse_text(name, column))
    if pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        return cells
    codes, values = factorize(cells)
    return pa.array(map(normalize_text, values), cells.type).take(codes)


def factorize(column: Column) -> tuple[np.ndarray, list]:
    """The index [n] of each cell among the distinct values, and those values."""
    values = pc.unique(column)
    return np.asarray(pc.index_in(column, values)), values.to_pylist()


def get_storage(column: Column) -> Column:
    """Without any extension type, such as a tensor's."""
    return column.cast(getattr(column.type, "storage_type", column.type))


def _mask_null_tokens(column: Column) -> Column:
    cells = pc.utf8_trim_whitespace(column.cast(pa.large_string()))
    return pc.if_else(pc.is_in(cells, pa.array(NUMERIC_NULL_TOKENS, cells.type)), None, cells)


@contextlib.contextmanager
def _describe_cast_errors(name: str, expected: str) -> Generator[None]:
    try:
        yield
    except pa.ArrowException as error:
        raise ValueError(f"Column {name!r} must hold {expected} ({error}).") from None


def _raise_cell_error(name: str, column: Column) -> NoReturn:
    cells = _mask_null_tokens(column).to_pylist()
    invalid = (row for row, c in enumerate(cells) if c and ("," in c or not NUMBER.fullmatch(c)))
    cell = cells[row := next(invalid, 0)] or ""
    advice = "Correct it, leave it empty, or leave the column out."
    if "," in cell and re.fullmatch(r"[-+\d.,eE]+", cell):
        advice = "Save numbers with a decimal point, not a comma, and no thousands separator."
    elif _FORMATTED_NUMBER.fullmatch(cell):
        advice = "Save numbers without units or separators, and dates as 2024-12-31."
    raise ValueError(
        f"Column {name!r} must hold numbers or dates, but has {format_values([cell])} at row index "
        f"{row}. {advice}"
    )
