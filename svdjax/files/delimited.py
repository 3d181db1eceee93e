"""Reading CSV and TSV files, and escaping the cells that a spreadsheet would run as formulas."""

import csv
import io
import itertools
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from svdjax.files.sources import get_suffix
from svdjax.inputs import parsing
from svdjax.inputs.parsing import NUMBER
from svdjax.inputs.strings import NUMERIC_NULL_TOKENS, format_values, normalize_text

HEADER_HINT = "The first row must be the header, with no title above it."
SAMPLE_LINES = 50
BLOCK_SIZE = 2**22
"""In bytes. A row cannot be longer."""
_FORMULA = r"^'*\s*[-=+@\t\r]"
_SIGNED_NUMBER = r"^[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_STRAY_QUOTE = r'^"(([^"]|"")*|([^"]|"")*"[^"].*)$'
_OUTPUT_COLUMNS = {"alternative_label", "cleaned_label", "probability"}


def read_delimited(path: Path, is_text: Callable[[str], bool]) -> pa.Table:
    """Columns of text, but of float64 where the cells are numbers and `is_text(name)` is false."""
    try:
        return _read_table(path, is_text)
    except (UnicodeDecodeError, csv.Error, pa.ArrowException, OSError) as error:
        if isinstance(error, PermissionError):
            raise
        if isinstance(error, UnicodeDecodeError) or "UTF8" in str(error):
            raise ValueError(f'{path} is not UTF-8 text. Save it as "CSV UTF-8".') from error
        raise ValueError(
            f"{path} is not a table ({str(error)[:160]}). {HEADER_HINT} Every row needs as many "
            "cells."
        ) from error


def open_text(path: Path) -> io.TextIOWrapper:
    """A UTF-8 file, which may be compressed."""
    return io.TextIOWrapper(pa.input_stream(path), "utf-8-sig", newline="")


def escape_formula(text: str) -> str:
    """Adds an apostrophe before a formula, or before a text that looks like an escaped one."""
    return (
        f"'{text}" if re.match(_FORMULA, text) and not re.fullmatch(_SIGNED_NUMBER, text) else text
    )


def _unescape_formulas(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The inverse of `escape_formula`, unless a bare formula shows that nothing was escaped."""
    is_formula = pc.match_substring_regex(column, _FORMULA)
    is_escaped = pc.and_(is_formula, pc.starts_with(column, "'"))
    if not pc.any(is_escaped).as_py():
        return column
    others = column.filter(pc.and_not(is_formula, is_escaped))
    if not pc.all(pc.match_substring_regex(others, _SIGNED_NUMBER), min_count=0).as_py():
        return column
    return pc.if_else(is_escaped, pc.utf8_slice_codeunits(column, 1), column)


def _read_table(path: Path, is_text: Callable[[str], bool]) -> pa.Table:
    with open_text(path) as file:
        lines = list(itertools.islice(file, SAMPLE_LINES))
    start, delimiter = _detect_dialect(lines, get_suffix(path).startswith(".tsv"))
    reader = csv.reader(lines[start:], delimiter=delimiter)
    names = [normalize_text(name) for name in next(reader, [])]
    body = start + reader.line_num
    while len(names) > 1 and body < len(lines) and not lines[body].strip():
        body += 1
    if body >= len(lines):
        raise ValueError(f"{path} has no rows. {HEADER_HINT}")

    def parse(quote: str | bool) -> pa.Table:
        options = pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            quote_char=quote,
            newlines_in_values=True,
            ignore_empty_lines=len(names) > 1,
            invalid_row_handler=lambda row: "error" if row.text.strip(" ,;\t") else "skip",
        )
        return _parse_body(path, body, names, options, is_text)

    table = None
    # Many TSV files quote nothing, and then a text may start with a quotation mark.
    if delimiter == "\t" and not lines[start].startswith('"'):
        try:
            table = parse(False)
            if _matches_any(table, '^"') and not _matches_any(table, _STRAY_QUOTE):
                table = None
        except pa.ArrowInvalid:
            pass  # Quoted cells hold tabs or line breaks.
    if table is None:
        try:
            table = parse('"')
        finally:
            if table is None or _matches_any(table, "[\r\n]"):
                _check_quotes(path, delimiter)

    # Rows may end before the header does, as in the exports of Mechanical Turk.
    columns = [*table.columns, *[pa.nulls(len(table))] * (len(names) - table.num_columns)]
    names += [""] * (len(columns) - len(names))
    is_quoted = re.fullmatch(r'("([^"]|"")*",?)+\r?\n', lines[start])
    if is_quoted or _OUTPUT_COLUMNS.intersection(names):  # svdjax may have written it.
        columns = [_unescape_formulas(c) if c.type == pa.string() else c for c in columns]
        names = _unescape_formulas(pa.chunked_array([names])).to_pylist()
    table = pa.table(columns, names)
    if _is_data_row(names, table[:SAMPLE_LINES]):
        raise ValueError(f"{path} starts with the numbers {format_values(names, 3)}. {HEADER_HINT}")
    return table


def _detect_dialect(lines: list[str], is_tsv: bool) -> tuple[int, str]:
    """The index of the header's line, and the delimiter."""
    start = next((index for index, line in enumerate(lines) if line.strip(" ,;\t\r\n")), 0)
    first = "".join(lines[start : start + 1])
    if declared := re.fullmatch(r'"?sep=(.)"?[,;\t]*\r?\n?', first, re.IGNORECASE):
        return start + 1, declared[1]

    def score(delimiter: str) -> tuple[bool, int]:
        rows = [r for r in csv.reader(map(_strip_content, lines[start:]), delimiter=delimiter) if r]
        if rows and len(rows[0]) > 1:
            return True, sum(len(row) == len(rows[0]) for row in rows)
        return False, delimiter == ("\t" if is_tsv else ",")

    return start, "\t" if is_tsv and "\t" in first else max("\t;,", key=score)


def _parse_body(
    path: Path, start: int, names: list[str], options: pyarrow.csv.ParseOptions, is_text: Callable
) -> pa.Table:
    """Arrow converts the columns that begin with numbers, which saves time and memory."""
    read_options = pyarrow.csv.ReadOptions(
        skip_rows=start, autogenerate_column_names=True, block_size=BLOCK_SIZE
    )
    strings = {f"f{index}": pa.string() for index in range(len(names))}

    def call(read: Callable, types: dict[str, pa.DataType]) -> pa.Table:
        convert = pyarrow.csv.ConvertOptions(column_types=types, null_values=NUMERIC_NULL_TOKENS)
        return read(path, read_options, options, convert)

    with call(pyarrow.csv.open_csv, strings) as reader:
        sample = reader.read_next_batch()[:1000]
    columns = zip(strings, names, sample.columns, strict=False)
    numbers = {
        key: pa.float64() for key, n, cells in columns if not is_text(n) and _is_numeric(cells)
    }
    try:
        return call(pyarrow.csv.read_csv, strings | numbers)
    except pa.ArrowInvalid:
        return call(pyarrow.csv.read_csv, strings)


def _is_numeric(cells: pa.Array) -> bool:
    parsed = parsing.try_parse_numbers(cells)
    is_float = (
        parsed is not None and parsed.type == pa.float64() and parsed.null_count < len(parsed)
    )
    return is_float and not parsing.has_leading_zeros(cells)


def _is_data_row(names: list[str], sample: pa.Table) -> bool:
    """Whether the first row is mostly numbers that do not name columns, as wavelengths would."""
    numeric = [index for index, name in enumerate(names) if NUMBER.fullmatch(name)]
    if 2 * len(numeric) <= len(names) or [names[k] for k in numeric] == [
        *map(str, range(len(numeric)))
    ]:
        return False
    cells = [parsing.parse_names("", column).to_pylist() for column in sample.columns]
    for index in set(range(len(names))) - set(numeric):
        below = set(cells[index])
        is_title = all(map(NUMBER.fullmatch, below)) or 2 * len(below) <= len(sample)
        if names[index] and is_title and names[index] not in below:
            return False
    rows = [[c if NUMBER.fullmatch(c) else "0" for c in (names[k], *cells[k])] for k in numeric]
    steps = np.diff(np.strings.replace(rows, ",", ".").astype(float), axis=0)
    is_monotonic = (steps > 0).all(axis=0) | (steps < 0).all(axis=0)
    is_even = len(steps) > 1 and np.allclose(steps[:, 0], steps[0, 0])
    return not (
        is_monotonic[0] and (is_even or (len(steps) > 4 and is_monotonic[1:].mean() <= 0.1))
    )


def _strip_content(line: str) -> str:
    """With only the punctuation, so that no cell passes the csv module's limit on length."""
    return re.sub(r'[^\t;,"\r\n]+', "x", line)


def _matches_any(table: pa.Table, pattern: str) -> bool:
    columns = (column for column in table.columns if column.type == pa.string())
    return any(pc.any(pc.match_substring_regex(column, pattern)).as_py() for column in columns)


def _check_quotes(path: Path, delimiter: str) -> None:
    """Arrow would let an unclosed quotation mark swallow the rows after it."""
    with open_text(path) as file:
        lines = (_strip_content(line.replace(delimiter, "\t")) for line in file)
        reader, start = csv.reader(lines, delimiter="\t", strict=True), 1
        try:
            for _ in reader:
                start = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"In {path}, a quotation mark in line {start} is not closed at the end of its "
                "cell. Put that cell in quotation marks, and double those inside it."
            ) from error
