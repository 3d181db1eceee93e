"""Checks for columns that give the labels away, and for a row of totals.

A classifier learns such a column in place of the features, and then agrees with every wrong label.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from svdjax.inputs import parsing, tables

MIN_ROWS_PER_CLASS = 10
"""With fewer, a column could match the labels by chance."""
SAMPLE_SIZE = 1000


def check_table(table: pa.Table, labels: np.ndarray) -> None:
    """Raises if a table of features ends in totals, or leaks its labels [n] or [n, c]."""
    check_totals(table)
    is_single = labels.sum(axis=1) == 1 if labels.ndim == 2 else np.ones(len(labels), bool)
    rows = np.flatnonzero(is_single)
    codes = labels[rows].argmax(axis=1) if labels.ndim == 2 else labels
    class_count = len(pc.unique(pa.array(codes)))
    if class_count < 2 or len(rows) < MIN_ROWS_PER_CLASS * class_count:
        return
    for name, column in zip(table.column_names, table.columns, strict=True):
        if not tables.is_scalar_type(column.type):
            continue
        sample = parsing.parse_text(name, column.take(rows[:SAMPLE_SIZE]))
        distinct_count = len(pc.unique(sample))
        if distinct_count <= class_count + 1:
            if _is_copy(parsing.parse_text(name, column.take(rows)), codes):
                raise ValueError(
                    f"Column {name!r} is a copy of the labels, perhaps under other names, and "
                    "would hide every wrong label. Leave it out of the features."
                )
        elif _is_counter(name, column) and _is_sorted_by(name, column.take(rows), codes):
            raise ValueError(
                f"Column {name!r} counts or times rows that are sorted by their labels, and would "
                "hide every wrong label. Leave it out of the features."
            )


def check_targets(table: pa.Table, targets: np.ndarray) -> None:
    """Raises if a table of features ends in totals, or holds a column of the targets [n, c]."""
    if len(table) != len(targets):
        raise ValueError(f"features has {len(table)} rows, but there are {len(targets)} targets.")
    check_totals(table)
    rows = np.flatnonzero(~np.isnan(targets).any(axis=1))[:SAMPLE_SIZE]
    sample = targets[rows]
    # A rare tag could equal a rare flag by chance.
    sample = sample[:, (sample != np.median(sample, axis=0)).sum(axis=0) >= MIN_ROWS_PER_CLASS]
    for name, column in zip(table.column_names, table.columns, strict=True):
        if tables.is_scalar_type(column.type) and not tables.is_categorical_type(column.type):
            values = parsing.parse_numbers(name, column.take(rows))[:, None]
            if np.isclose(values, sample, rtol=1e-6, atol=0).all(axis=0).any():
                raise ValueError(
                    f"Column {name!r} is a copy of a target, and would hide every wrong one. "
                    "Leave it out of the features."
                )


def _is_copy(cells: parsing.Column, labels: np.ndarray) -> bool:
    """Whether most cells are filled, and their values correspond one to one with the classes."""
    codes, values = parsing.factorize(cells)
    classes, labels = np.unique(labels, return_inverse=True)
    is_filled = np.array(list(map(bool, values)))[codes]
    codes, labels = codes[is_filled], labels[is_filled]
    counts = (len(np.unique(item)) for item in (codes, labels, labels * len(values) + codes))
    return 2 * len(codes) > len(cells) and set(counts) == {len(classes)}


def _is_counter(name: str, column: parsing.Column) -> bool:
    """Whether it holds times, or integers that are monotonic or fill a range."""
    if pa.types.is_temporal(column.type) or tables.is_categorical_type(column.type):
        return pa.types.is_temporal(column.type)
    if (parsing.parse_numbers(name, column[:SAMPLE_SIZE]) % 1 != 0).any():
        return False
    values = parsing.parse_numbers(name, column)
    steps = np.diff(values)
    return bool((steps >= 0).all() or (steps <= 0).all() or np.ptp(values) == len(steps))


def _is_sorted_by(name: str, column: parsing.Column, labels: np.ndarray) -> bool:
    """Whether each class forms at most two runs along the column, far fewer than by chance."""
    values = parsing.parse_numbers(name, column)
    # Ties are broken at random, since the rows' own order is no feature.
    order = np.lexsort((np.random.default_rng(0).random(len(values)), values))
    counts = np.unique(labels, return_counts=True)[1]
    expected = len(labels) - (counts**2).sum() / len(labels)
    return bool(np.count_nonzero(np.diff(labels[order])) < min(2 * len(counts), expected / 5))


def check_totals(table: pa.Table) -> None:
    """Raises if the last row holds the sum of the others in most numeric columns."""
    numeric = (
        c for c in table.columns if pa.types.is_floating(c.type) or pa.types.is_integer(c.type)
    )
    matches = []
    for column in numeric:
        if last := column[-1].as_py():
            remainder = column[:-1].cast(pa.float64(), safe=False)
            is_total = abs((pc.sum(remainder).as_py() or 0) - last) <= 1e-5 * abs(last)
            matches.append(is_total and np.count_nonzero(remainder) >= MIN_ROWS_PER_CLASS)
    if 2 * sum(matches) > len(matches):
        raise ValueError("The last row holds the totals of the columns above it. Delete that row.")
